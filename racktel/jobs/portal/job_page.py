"""All that a job's page shows beyond the job's own record."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from racktel.jobs.advice.model import Guidance
from racktel.jobs.catalog import EACH_GPU
from racktel.jobs.events.model import Event
from racktel.jobs.identity import host_order, hosts_of
from racktel.jobs.model import ENDED, UNKNOWN, Job, JobFilter, Page, Rights, Timeline
from racktel.jobs.portal import verdict
from racktel.jobs.portal.job_plots import event_tone, gravest_first, plots_of
from racktel.jobs.portal.plots import Plot
from racktel.jobs.records import same_cluster
from racktel.jobs.store import JobStore

MOST_RUNS = 100
MOST_PARTS = 200
MOST_EVENTS = 200
_EVENTS_READ = 1000  # the newest, among which the gravest are chosen
_PART = re.compile(r"(\d+)([_+]).+")
_LIVE_SECONDS, _SETTLED_SECONDS = 5, 60
_REQUEUED_WITHIN = 7 * 86400
_SETTLING = 600  # after its end: late samples, accounting or a requeue may still come


@dataclass(frozen=True)
class JobPage:
    headline: verdict.Remark | None
    seen: list[verdict.Remark]
    guidance: Guidance
    plots: list[Plot]
    why_no_plots: str
    events: list[tuple[Event, str]]  # with its tone
    has_more_events: bool
    hosts: list[str]
    runtime: float | None
    runs: list[Job]  # of this job, the oldest first
    has_more_runs: bool
    namesakes: list[Job]  # other jobs that had its id
    next_run: Job | None  # the newest, unless this is it
    whole: str  # the id of its array or heterogeneous job
    is_array: bool
    parts: Page
    follow_seconds: int


def in_order(runs: Sequence[Job], id: str) -> list[Job]:
    """The newest first, given so. One that waits is newer than any that ran, whatever its times."""
    return sorted(runs, key=lambda run: (run.id != id, not verdict.is_waiting(run)))


def job_page(
    store: JobStore,
    rights: Rights | None,
    job: Job,
    with_its_id: Sequence[Job],
    timelines: Mapping[str, Timeline],
    now: float,
) -> JobPage:
    hosts = sorted(hosts_of(job.nodelist), key=host_order)
    every_event = store.events_of(job, rights, _EVENTS_READ)
    events = sorted(gravest_first(every_event)[:MOST_EVENTS], key=lambda event: event.time)
    each_gpu = store.timelines(job, [EACH_GPU.name]) if "gpu" in timelines else {}
    runs = [run for run in with_its_id if _is_same_job(run, job)]
    has_newer = store.has_newer_samples(job)
    part = _PART.fullmatch(job.id)
    is_live = job.end is None or now - job.end < _SETTLING or job.state in (ENDED, "REQUEUED")
    is_untimed = job.runtime is None and job.running and job.start
    return JobPage(
        headline=verdict.headline(job, timelines, has_newer, now),
        seen=[*verdict.what_was_seen(job, timelines, has_newer, now)],
        guidance=store.guidance(job, rights),
        plots=plots_of(job, {**timelines, **each_gpu}, events, now),
        why_no_plots=""
        if timelines
        else verdict.why_no_plots(job, has_newer, store.last_report(hosts, job.cluster), now),
        events=[(event, event_tone(event)) for event in events],
        has_more_events=len(every_event) > MOST_EVENTS,
        hosts=hosts,
        runtime=max(round(now - (job.start or now)), 0) if is_untimed else job.runtime,
        runs=runs[::-1],
        has_more_runs=len(with_its_id) >= MOST_RUNS,
        namesakes=[run for run in with_its_id if not _is_same_job(run, job)],
        next_run=None if runs[0] is job else runs[0],
        whole=part[1] if part else "",
        is_array=bool(part and part[2] == "_"),
        parts=_parts(store, rights, job, part[1]) if part else Page([], 0, False),
        follow_seconds=_LIVE_SECONDS if is_live and job.state != UNKNOWN else _SETTLED_SECONDS,
    )


def _is_same_job(one: Job, other: Job) -> bool:
    """A requeued job keeps its owner, and is queued again at once. An id that is reused is not."""
    if not same_cluster(one.cluster, other.cluster) or len({one.user, other.user} - {""}) > 1:
        return False
    earlier, later = sorted((one, other), key=lambda run: run.start or run.submit or 0)
    runs_again = earlier.state in ("REQUEUED", "NODE_FAIL", "PREEMPTED") or earlier.end is None
    return runs_again or (later.submit or later.start or 0) - (earlier.end or 0) < _REQUEUED_WITHIN


def _parts(store: JobStore, rights: Rights | None, job: Job, whole: str) -> Page:
    """The newest run of each, in the order of their numbers."""
    wanted = JobFilter(parts_of=whole, cluster=job.cluster, user=job.user, rights=rights)
    found = store.search(wanted, MOST_PARTS)
    waiting = filter(verdict.is_waiting, found.jobs)  # newer than any run that has started
    newest = {part.id: part for part in (*reversed(found.jobs), *waiting, job)}
    parts = sorted(newest.values(), key=lambda part: host_order(part.id))
    return Page(parts, found.total, found.total > MOST_PARTS)
