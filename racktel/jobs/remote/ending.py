"""The question behind `jobs mail`: the run that Slurm says has just ended.

Slurm tells of an end before the store hears of it, so the newest run with that id may be an
earlier one, or someone else's.
"""

import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from racktel.jobs.model import ENDED, RUNNING, UNKNOWN, Finding, Job, JobFilter, Rights, Severity
from racktel.jobs.records import same_cluster
from racktel.jobs.remote.question import Question
from racktel.jobs.remote.reading import ShownJob, shown_job

if TYPE_CHECKING:
    from racktel.jobs.store import JobStore

MAX_TASKS = 10_000
LISTED_TASKS = 20
_UNACCOUNTED = (RUNNING, ENDED, UNKNOWN)
_QUEUED_SECONDS = 4 * 3600  # how long after an end slurmctld may get round to its mail
_SLACK_SECONDS = 120  # between the run times that Slurm and the nodes see
_LAST_SAMPLE_SECONDS = 30  # by then it has come, if it ever will
_ACCOUNTING_SECONDS = 180  # likewise; or each mail of a long queue would wait out an outage
_SETTLED_SECONDS = 600


@dataclass(frozen=True)
class EndedJob:
    shown: ShownJob | None = None  # of an array, the task that ended last
    is_complete: bool = False  # nothing more is to be expected
    task_states: dict[str, int] = field(default_factory=dict)
    tasks: list[Job] = field(default_factory=list)  # some, those with the gravest findings first
    sees_all: bool = True


@dataclass(frozen=True, kw_only=True)
class WhichJobEnded(Question[EndedJob]):
    """`filter` has the `id`, or `parts_of` for a whole array. The rest is what Slurm said."""

    name = "ended"
    cluster: str = ""
    owner: Rights | None = None
    job_name: str = ""  # stands in for the owner, if Slurm names none
    state: str = ""
    runtime: float | None = None
    task_count: int = 0

    def answer(self, store: "JobStore") -> EndedJob:
        now, is_array = time.time(), bool(self.filter.parts_of)
        runs = [*filter(self._is_owners, store.each(self.filter, limit=MAX_TASKS))]
        newest = {run.id: run for run in reversed(runs)}.values() if is_array else runs[:1]
        last = max(newest, key=lambda run: run.end or now, default=None)
        if last is None or not self._has_just_ended(last, now):
            return EndedJob(sees_all=self.filter.rights is None)
        sources = self._usual_sources(store, last, now)
        is_complete = all(_has_all(run, now, *sources) for run in newest)
        shown = shown_job(store, last if is_array else self._with_state(last), self.filter.rights)
        if last.state in _UNACCOUNTED and self.state != "COMPLETED":
            shown = replace(shown, guidance=None)  # it would be advised as if it had finished
        if not is_array:
            return EndedJob(shown, is_complete)
        gravest = sorted(newest, key=lambda run: -run.findings[0].severity if run.findings else 0)
        return EndedJob(
            shown,
            is_complete and len(newest) >= min(self.task_count, MAX_TASKS),
            dict(Counter(run.state for run in newest).most_common()),
            gravest[:LISTED_TASKS],
        )

    def _is_owners(self, run: Job) -> bool:
        if not same_cluster(run.cluster, self.cluster):
            return False
        return self.owner.owns(run) if self.owner else bool(run.name) and run.name == self.job_name

    def _has_just_ended(self, run: Job, now: float) -> bool:
        latest = run.end or run.last_seen or (now if run.running else 0)
        if now - latest > _QUEUED_SECONDS:
            return False
        if self.filter.parts_of:
            return True
        if self.state and run.state not in (*_UNACCOUNTED, self.state):
            return False  # the run before a requeue
        if self.runtime is None or run.runtime is None or run.end is None:
            return True
        return abs(run.runtime - self.runtime) <= _SLACK_SECONDS + self.runtime / 20

    def _usual_sources(self, store: "JobStore", run: Job, now: float) -> tuple[bool, bool]:
        """Whether this cluster has accounting and samples. It is no use waiting for the other."""
        settled = now - _SETTLED_SECONDS
        earlier = JobFilter(cluster=run.cluster, until=settled, rights=self.filter.rights)
        ended = [job for job in store.each(earlier, limit=100) if job.end and job.end < settled]
        has_accounting = any(job.state not in _UNACCOUNTED for job in ended)
        return (has_accounting, any(job.last_seen for job in ended)) if ended else (True, True)

    def _with_state(self, run: Job) -> Job:
        """Or a job that failed could be called healthy."""
        if run.state not in _UNACCOUNTED or not self.state:
            return run
        if self.state == "COMPLETED":
            return replace(run, state=self.state)
        ending = Finding(
            "failed",
            Severity.NOTE if self.state == "CANCELLED" else Severity.WARNING,
            f"It ended as {self.state}",
            "Slurm says so. Its accounting of the job is not in this report.",
            "",
        )
        return replace(run, state=self.state, findings=(*run.findings, ending))


def _has_all(run: Job, now: float, has_accounting: bool, has_samples: bool) -> bool:
    if run.end is not None and now - run.end > _ACCOUNTING_SECONDS:
        return True
    if run.end is None or (has_accounting and run.state in _UNACCOUNTED):
        return False
    if not has_samples or run.start is None:
        return True
    is_overdue = now - run.end > _LAST_SAMPLE_SECONDS
    return (run.last_seen or 0) >= run.end - (_SLACK_SECONDS if is_overdue else 0)
