"""Works out jobs' summaries again after new samples or accounting.

The analysis holds no lock. Its result is saved only if what it read is unchanged; otherwise the
samples stay in the inbox for the next turn.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import sqlalchemy as sa

from racktel.jobs.analysis.analyse import analyse_record, analyse_run, analyse_summary, with_share
from racktel.jobs.analysis.contention.use import FileSystemUse
from racktel.jobs.analysis.findings.evidence import UNEVENTFUL, Circumstances
from racktel.jobs.analysis.findings.rule import Rules
from racktel.jobs.analysis.peers import Comparison
from racktel.jobs.analysis.runs import Run, may_be, runs_of
from racktel.jobs.analysis.served import ServedCurve, WatchedTargets, served_curves
from racktel.jobs.model import WELL_COVERED, Job
from racktel.jobs.packing import unpack
from racktel.jobs.records import Record, same_cluster
from racktel.jobs.storage import circumstances, comparisons, lustre_targets, rows, writing
from racktel.jobs.storage.absorbing import JobTracks
from racktel.jobs.storage.accounted_energy import share_of
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.file_system_uses import replace_uses
from racktel.jobs.storage.neighbours import Lodger, Neighbourhood, tell_tenants
from racktel.jobs.storage.pacing import Backlog
from racktel.jobs.storage.schema import inbox, jobs, timelines
from racktel.jobs.tracks import NODE_PREFIX

T = TypeVar("T")


class Digested(NamedTuple):
    runtime: float  # of the id's newest run
    seconds: float  # that the work took
    lost: int  # points over the limit on channels


class Summary(NamedTuple):
    job: Job
    record: Record | None
    old: Job | None
    timelines: dict[str, bytes] | None  # None leaves them as they are
    comparison: Comparison | None = None  # of its nodes with each other
    uses: Sequence[FileSystemUse] = ()  # they go with the timelines


def waiting(database: Database) -> dict[str, bool]:
    """The raw ids that have something in the inbox, and whether that should not wait its turn."""
    return {raw_id: backlog.is_urgent for raw_id, backlog in backlogs(database).items()}


def backlogs(database: Database) -> dict[str, Backlog]:
    query = sa.select(inbox.c.raw_id, sa.func.min(inbox.c.key), sa.func.max(inbox.c.urgent))
    with database.reading() as connection:
        found = connection.execute(query.group_by(inbox.c.raw_id))
        return {raw_id: Backlog(oldest, bool(urgent)) for raw_id, oldest, urgent in found}


def digest(
    database: Database, raw_ids: Sequence[str], rules: Rules, now: float
) -> dict[str, Digested]:
    """Saves them in one transaction. An id that another writer got to first is left out."""
    database.prepare()
    return save(database, [Draft(database, raw_id, rules, now) for raw_id in raw_ids])


def save(database: Database, drafts: Sequence["Draft"]) -> dict[str, Digested]:
    saved = {}
    with database.writing() as connection:
        database.lock_jobs(connection, [draft.raw_id for draft in drafts])
        # A node's own samples come last, so that they reach the jobs that are saved here too.
        for draft in sorted(drafts, key=lambda draft: draft.raw_id.startswith(NODE_PREFIX)):
            if draft.is_current(connection):
                saved[draft.raw_id] = draft.save(connection)
    return saved


class Draft:
    """What an id's rows should become. With `always`, it is worked out without news too."""

    def __init__(
        self, database: Database, raw_id: str, rules: Rules, now: float, always: bool = False
    ) -> None:
        began = time.monotonic()
        self.raw_id, self._database, self._rules = raw_id, database, rules
        self.summaries: list[Summary] = []
        self._obsolete: dict[int, str] = {}  # keys and node lists of jobs to delete
        self._lodgers: list[Lodger] = []
        self._neighbourhood: Neighbourhood | None = None
        self._runtime = 0.0
        self._plotted: set[int] = set()
        # How it read what went on around its runs, and what it found.
        self._consulted: list[tuple[Callable[[sa.Connection], Any], Any]] = []
        with np.errstate(all="ignore"):
            with database.reading() as connection:
                self._rows = self._job_rows(connection)
                self._stored = {row["key"]: rows.job_in(row) for row in self._rows}
                self._records = {
                    row["key"]: unpack(row["record"], Record) for row in self._rows if row["record"]
                }
                ends = [one.end for one in self._records.values() if one.start and one.end]
                self._tracks = JobTracks(connection, raw_id, ends, always)
                if self._tracks and not raw_id.startswith(NODE_PREFIX):
                    stays = self._tracks.stays()
                    self._neighbourhood = Neighbourhood(database, connection, raw_id, stays)
                    plotted = sa.select(timelines.c.job).where(timelines.c.job.in_(self._stored))
                    self._plotted = set(connection.scalars(plotted.distinct()))
                elif self._tracks:
                    self._runtime = max(stay.last - stay.start for *_, stay in self._tracks.stays())
                elif self._tracks.has_news:
                    self._divide_energy(connection)
            if self._neighbourhood:
                self._summarise(runs_of(stays, self._records), self._neighbourhood, now)
        if always:
            for key, old in self._stored.items():
                job = renewed(old, self._records.get(key), rules, self._around(key))
                self.summaries.append(Summary(job, self._records.get(key), old, None))
        self._seconds = time.monotonic() - began

    def is_current(self, connection: sa.Connection) -> bool:
        return self._tracks.is_current(connection) and self._job_rows(connection) == self._rows

    def save(self, connection: sa.Connection) -> Digested:
        began = time.monotonic()
        self._tracks.save(self._database, connection)
        for job, record, old, plots, comparison, uses in self.summaries:
            key = writing.save(connection, job, record, old)
            if plots is not None:
                connection.execute(timelines.delete().where(timelines.c.job == key))
                replace_uses(connection, key, uses)
            if plots:
                values = [{"job": key, "signal": name, "data": one} for name, one in plots.items()]
                connection.execute(timelines.insert(), values)
            # One that has outlived its samples is kept.
            if comparison or (plots is not None and key in self._plotted):
                comparisons.save(connection, key, job, comparison)
        # Whoever brought news meanwhile may not yet have found the run's row.
        if any(read(connection) != found for read, found in self._consulted):
            writing.ask_for_summaries(connection, [self.raw_id])
        if self._obsolete:
            writing.delete(connection, self._obsolete)
        if self._neighbourhood:
            self._neighbourhood.save(connection, self._lodgers)
        elif self._tracks.arrived:
            tell_tenants(connection, self._tracks.arrived)
        return Digested(self._runtime, self._seconds + time.monotonic() - began, self._tracks.lost)

    def _consult(self, read: Callable[[sa.Connection], T]) -> T:
        with self._database.reading() as connection:
            self._consulted.append((read, found := read(connection)))
        return found

    def _watched(self, served: list[ServedCurve], run: Run) -> WatchedTargets | None:
        if not (names := {one.file_system for one in served}):
            return None
        return self._consult(lambda reading: lustre_targets.watched(reading, names, *run.span))

    def _around(self, key: int) -> Circumstances:
        """For a run that has no samples."""
        records = [self._records[key]] if key in self._records else []
        found = self._consult(partial(circumstances.of_records, records=records))
        return found[0] if found else UNEVENTFUL

    def _job_rows(self, connection: sa.Connection) -> list[dict[str, Any]]:
        query = jobs.select().where(jobs.c.raw_id == self.raw_id).order_by(jobs.c.key)
        return [dict(row) for row in connection.execute(query).mappings()]

    def _divide_energy(self, connection: sa.Connection) -> None:
        for key, record in self._records.items():
            if self._stored[key].last_seen is None:
                old = self._stored.pop(key)
                job = analyse_record(record, self._rules, self._around(key))
                job = replace(job, former_keys=old.former_keys)
                job = self._rules.finished(with_share(job, record, share_of(connection, record)))
                self.summaries.append(Summary(job, record, old, None))

    def _summarise(self, runs: list[Run], neighbourhood: Neighbourhood, now: float) -> None:
        """Rows that it deals with are taken out of `_stored`."""
        stored, records = self._stored, self._records
        homes: dict[int, list[int]] = {index: [] for index in range(len(runs))}
        for key, job in stored.items():
            if key not in records and (sources := _sources(job, runs)):
                homes[sources[0]].append(key)
        for index, run in enumerate(runs):
            record = None if run.record is None else records[run.record]
            keys = sorted(filter(None, (run.record, *homes[index])))
            served = served_curves(self._tracks.of_servers(run.cluster), run, runs)
            job, plots, tenancies, comparison, uses = analyse_run(
                record or Record(self.raw_id, self.raw_id),
                run,
                partial(self._tracks.track, run.cluster),
                partial(neighbourhood.around, run.cluster, run.stays),
                self._rules,
                now,
                served,
                self._consult(partial(circumstances.of_run, run=run, record=record, keys=keys)),
                self._watched(served, run),
            )
            packed = {name: rows.pack_timeline(plot) for name, plot in plots.items()}
            self._add(job, record, [stored.pop(key) for key in keys], packed, comparison, uses)
            self._lodgers += [
                Lodger(self.raw_id, run.cluster, host, *tenancy)
                for host, own in tenancies.items()
                for tenancy in own
            ]
            self._runtime = run.last - run.start
        for key, job in [*stored.items()]:  # made from samples that now belong to another row
            # A record may have been taken for a run on hosts that it does not name.
            was_paired = key in records and any(may_be(records[key], run) for run in runs)
            if key in self._plotted and (was_paired or _sources(job, runs)):
                alone = analyse_record(records[key], self._rules, self._around(key))
                self.summaries.append(Summary(alone, records[key], stored.pop(key), {}))
            elif job.last_seen is None and key in records:  # a run that no node reported
                again = renewed(job, records[key], self._rules, self._around(key))
                if again.findings != job.findings:
                    self.summaries.append(Summary(again, records[key], stored.pop(key), None))

    def _add(
        self,
        job: Job,
        record: Record | None,
        olds: list[Job],
        plots: dict[str, bytes],
        comparison: Comparison | None,
        uses: list[FileSystemUse],
    ) -> None:
        """The oldest of the run's rows stays, and the others' addresses lead to it."""
        old, merged = next(iter(olds), None), olds[1:]
        self._obsolete |= {one.key: one.nodelist for one in merged}
        expired = (one for one in olds if one.last_seen and one.key not in self._plotted)
        if fuller := next((one for one in expired if _saw_more(one, job)), None):
            job = analyse_summary(record, fuller, self._rules)
            plots, comparison, uses = {}, None, []
        former = (*(key for one in olds for key in one.former_keys), *(one.key for one in merged))
        job = replace(job, former_keys=former)
        self.summaries.append(Summary(job, record, old, plots, comparison, uses))


def renewed(old: Job, record: Record | None, rules: Rules, around: Circumstances) -> Job:
    """A stored run by today's rules, where the store has none of its samples."""
    if record and old.last_seen is None:
        job = replace(analyse_record(record, rules, around), former_keys=old.former_keys)
        if old.shared and (own := old.metrics.get("energy_kwh")):  # it was divided already
            metrics = {**job.metrics, "energy_kwh": own}
            job = replace(
                job, shared=True, metrics=metrics, coverage={**job.coverage, **old.coverage}
            )
        return rules.finished(job)
    return analyse_summary(record, old, rules)


def _sources(job: Job, runs: list[Run]) -> list[int]:
    """The places of the runs from whose samples the job's summary may be, the likeliest first."""
    if job.last_seen is None:
        return []
    hosts, start = set(job.hosts), job.start or 0.0
    found = []
    for index, run in enumerate(runs):
        since, until = run.span
        if same_cluster(job.cluster, run.cluster) and hosts & run.stays.keys():
            if run.start <= job.last_seen <= run.last or since <= job.last_seen <= until:
                found.append((min(abs(start - run.start), abs(start - since)), index))
            elif run.start <= start <= run.last:
                found.append((float("inf"), index))
    return [index for _, index in sorted(found)]


def _saw_more(old: Job, new: Job) -> bool:
    """Whether a summary whose samples have expired is better than one of what has come since."""

    def seconds(job: Job) -> float:
        shares = [one.sampled for one in job.coverage.values()] or [WELL_COVERED]
        return max(shares) * (job.node_hours or 0) * bool(job.metrics)

    return seconds(old) > seconds(new)
