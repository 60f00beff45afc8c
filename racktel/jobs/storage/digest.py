"""Works out jobs' summaries again after new samples or accounting.

The analysis holds no lock. Its result is saved only if what it read is unchanged; otherwise the
samples stay in the inbox for the next turn.
"""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from racktel.jobs.analysis.analyse import analyse_record, analyse_run
from racktel.jobs.analysis.findings.rule import Rules
from racktel.jobs.analysis.runs import Run, pair, runs_of
from racktel.jobs.model import Job
from racktel.jobs.packing import unpack
from racktel.jobs.records import Record, same_cluster
from racktel.jobs.storage import rows, writing
from racktel.jobs.storage.absorbing import JobTracks
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.schema import inbox, jobs, timelines


class Digested(NamedTuple):
    runtime: float  # of the id's newest run
    seconds: float  # that the work took
    lost: int  # points over the limit on channels


class _Summary(NamedTuple):
    job: Job
    record: Record | None
    old: Job | None
    timelines: dict[str, bytes]


def waiting(database: Database) -> dict[str, bool]:
    """The raw ids that have something in the inbox, and whether that is an end or accounting."""
    query = sa.select(inbox.c.raw_id, sa.func.max(inbox.c.urgent)).group_by(inbox.c.raw_id)
    with database.reading() as connection:
        return {raw_id: bool(urgent) for raw_id, urgent in connection.execute(query)}


def digest(
    database: Database, raw_ids: Sequence[str], rules: Rules, now: float
) -> dict[str, Digested]:
    """Saves them in one transaction. An id that another writer got to first is left out."""
    database.prepare()
    with np.errstate(all="ignore"):
        drafts = [_Draft(database, raw_id, rules, now) for raw_id in raw_ids]
    saved = {}
    with database.writing() as connection:
        database.lock_jobs(connection, raw_ids)
        for draft in drafts:
            if draft.is_current(connection):
                saved[draft.raw_id] = draft.save(connection)
    return saved


class _Draft:
    def __init__(self, database: Database, raw_id: str, rules: Rules, now: float) -> None:
        began = time.monotonic()
        self.raw_id, self._database = raw_id, database
        self._summaries: list[_Summary] = []
        self._obsolete: dict[int, str] = {}  # keys and node lists of jobs to delete
        self._runtime = 0.0
        with database.reading() as connection:
            self._tracks = JobTracks(connection, raw_id)
            self._rows = self._job_rows(connection)
        if self._tracks.has_news:
            self._summarise(rules, now)
        self._seconds = time.monotonic() - began

    def is_current(self, connection: sa.Connection) -> bool:
        return self._tracks.is_current(connection) and self._job_rows(connection) == self._rows

    def save(self, connection: sa.Connection) -> Digested:
        began = time.monotonic()
        self._tracks.save(self._database, connection)
        for job, record, old, plots in self._summaries:
            key = writing.save(connection, job, record, old)
            connection.execute(timelines.delete().where(timelines.c.job == key))
            if plots:
                values = [{"job": key, "signal": name, "data": one} for name, one in plots.items()]
                connection.execute(timelines.insert(), values)
        if self._obsolete:
            writing.delete(connection, self._obsolete)
        return Digested(self._runtime, self._seconds + time.monotonic() - began, self._tracks.lost)

    def _job_rows(self, connection: sa.Connection) -> list[dict[str, Any]]:
        query = jobs.select().where(jobs.c.raw_id == self.raw_id).order_by(jobs.c.key)
        return [dict(row) for row in connection.execute(query).mappings()]

    def _summarise(self, rules: Rules, now: float) -> None:
        runs = runs_of(self._tracks.stays())
        stored = {row["key"]: rows.job_in(row) for row in self._rows}
        records = {row["key"]: unpack(row["record"], Record) for row in self._rows if row["record"]}
        pairs = pair(runs, records)
        for index, run in enumerate(runs):
            earlier = (k for k, job in stored.items() if k not in records and _is_from(job, run))
            key = pairs.get(index) or next(earlier, 0)
            record = records.get(key)
            track_of = partial(self._tracks.track, run.cluster)
            job, plots = analyse_run(
                record or Record(self.raw_id, self.raw_id), run, track_of, rules, now
            )
            packed = {name: rows.pack_timeline(plot) for name, plot in plots.items()}
            self._summaries.append(_Summary(job, record, stored.pop(key, None), packed))
            self._runtime = run.last - run.start
        for key, job in stored.items():  # made from samples that now belong to another row
            if any(_is_from(job, run) for run in runs):
                if record := records.get(key):
                    self._summaries.append(_Summary(analyse_record(record, rules), record, job, {}))
                else:
                    self._obsolete[key] = job.nodelist


def _is_from(job: Job, run: Run) -> bool:
    """Whether the job's summary was made from samples of that run."""
    if job.last_seen is None or not same_cluster(job.cluster, run.cluster):
        return False
    return run.start <= job.last_seen <= run.last
