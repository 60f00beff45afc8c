"""Moves a job's samples from the inbox to its tracks, and works out its summary again."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from racktel.jobs import rows, writing
from racktel.jobs.curves import HostCurves
from racktel.jobs.database import Database
from racktel.jobs.findings import findings
from racktel.jobs.model import ENDED, RUNNING, UNKNOWN, Job
from racktel.jobs.names import nodelist_of
from racktel.jobs.packing import unpack
from racktel.jobs.records import Record, same_cluster
from racktel.jobs.runs import Run, pair, runs_of
from racktel.jobs.schema import inbox, jobs, timelines, tracks
from racktel.jobs.tracks import Arrivals, Samples, Stay, Track, merge
from racktel.jobs.usage import Usage

_INBOX_BYTES = 8 * 2**20  # compressed; this much is unpacked at a time
_Place = tuple[str, str]  # cluster and host


class Outcome(NamedTuple):
    runtime: float  # of the id's newest run
    seconds: float  # that the work took
    lost: int  # points over the limit on channels


def waiting(database: Database) -> dict[str, bool]:
    """The raw ids that have something in the inbox, and whether that is an end or accounting."""
    query = sa.select(inbox.c.raw_id, sa.func.max(inbox.c.urgent)).group_by(inbox.c.raw_id)
    with database.reading() as connection:
        return {raw_id: bool(urgent) for raw_id, urgent in connection.execute(query)}


def digest(database: Database, raw_ids: Sequence[str], now: float) -> dict[str, Outcome]:
    """In one transaction."""
    outcomes = {}
    with database.writing() as connection, np.errstate(all="ignore"):
        database.lock_jobs(connection, raw_ids)
        for raw_id in raw_ids:
            began = time.monotonic()
            job = _Digest(database, connection, raw_id, now)
            runs = job.summarise() if job.absorb() else []
            runtime = runs[-1].last - runs[-1].start if runs else 0.0
            outcomes[raw_id] = Outcome(runtime, time.monotonic() - began, job.lost)
    return outcomes


class _Digest:
    def __init__(self, database: Database, connection: sa.Connection, raw_id: str, now: float):
        self._database, self._connection, self._raw_id, self._now = (
            database,
            connection,
            raw_id,
            now,
        )
        self._packed: dict[_Place, bytes] = {}  # a large job's tracks stay compressed in memory
        self._stays: dict[_Place, list[Stay]] = {}
        self.lost = 0

    def absorb(self) -> bool:
        """False if another replica has just done it."""
        execute = self._connection.execute
        query = sa.select(inbox.c.key, sa.func.length(inbox.c.data))
        sizes = execute(query.where(inbox.c.raw_id == self._raw_id)).all()
        if not sizes:
            return False
        query = sa.select(tracks.c.cluster, tracks.c.host, tracks.c.data)
        for row in execute(query.where(tracks.c.raw_id == self._raw_id)):
            self._packed[row.cluster, row.host] = row.data
        groups: list[list[int]] = [[]]
        total = 0
        for key, size in sizes:
            if total > _INBOX_BYTES or len(groups[-1]) >= 5000:
                groups.append([])
                total = 0
            groups[-1].append(key)
            total += size or 0
        for keys in groups:
            self._absorb(keys)
        insert = self._database.upsert(tracks)
        insert = insert.on_conflict_do_update(
            index_elements=["raw_id", "cluster", "host"],
            set_={"latest": insert.excluded.latest, "data": insert.excluded.data},
        )
        changed = [
            {
                "raw_id": self._raw_id,
                "cluster": cluster,
                "host": host,
                "latest": stays[-1].last,
                "data": self._packed[cluster, host],
            }
            for (cluster, host), stays in self._stays.items()
        ]
        if changed:
            execute(insert, changed)
        return True

    def _absorb(self, keys: list[int]) -> None:
        arrived: dict[_Place, Arrivals] = {}
        query = sa.select(inbox.c.data).where(inbox.c.key.in_(keys), inbox.c.data.is_not(None))
        for data in self._connection.scalars(query).all():
            for samples in unpack(data, list[Samples]):
                arrived.setdefault((samples.cluster, samples.host), Arrivals()).add(samples)
        for place, points in arrived.items():
            parts = [points.track()]
            if place in self._packed:
                parts.append(Track.unpack(self._packed[place]))
            track, lost = merge(parts)
            self.lost += lost
            self._packed[place], self._stays[place] = track.pack(), track.stays()
        self._connection.execute(inbox.delete().where(inbox.c.key.in_(keys)))

    def summarise(self) -> list[Run]:
        self._adopt_unnamed_cluster()
        for place, data in self._packed.items():
            if place not in self._stays:
                self._stays[place] = Track.unpack(data).stays()
        runs = runs_of([(*place, stay) for place, own in self._stays.items() for stay in own])
        found = self._connection.execute(jobs.select().where(jobs.c.raw_id == self._raw_id))
        stored, records = {}, {}
        for row in found.mappings().all():
            stored[row["key"]] = rows.job_in(row)
            if row["record"]:
                records[row["key"]] = unpack(row["record"], Record)
        pairs = pair(runs, records)
        for index, run in enumerate(runs):
            earlier = (k for k, job in stored.items() if k not in records and _is_from(job, run))
            key = pairs.get(index) or next(earlier, 0)
            self._save(run, records.get(key), stored.pop(key, None))
        for key, job in stored.items():  # made from samples that now belong to another row
            if any(_is_from(job, run) for run in runs):
                if key in records:
                    writing.save(
                        self._connection, writing.accounted_job(records[key]), records[key], job
                    )
                    self._connection.execute(timelines.delete().where(timelines.c.job == key))
                else:
                    writing.delete(self._connection, {key: job.nodelist})
        return runs

    def _adopt_unnamed_cluster(self) -> None:
        named = {cluster for cluster, _ in self._packed if cluster}
        if len(named) != 1:
            return
        cluster = named.pop()
        for host in [host for own, host in self._packed if not own]:
            both = (self._packed.pop((name, host), None) for name in ("", cluster))
            track, _ = merge([Track.unpack(data) for data in both if data])
            self._stays.pop(("", host), None)
            self._packed[cluster, host], self._stays[cluster, host] = track.pack(), track.stays()

    def _save(self, run: Run, record: Record | None, old: Job | None) -> None:
        end = run.end
        usage = Usage(run.start, run.last if end is None else end)
        longest_first = sorted(
            run.stays.items(),
            key=lambda item: (item[1].start - (item[1].end or item[1].last), item[0]),
        )
        for host, stay in longest_first:
            usage.add(host, HostCurves(Track.unpack(self._packed[run.cluster, host]), stay))
        plots = usage.timelines()
        job = rows.job_of(record or Record(self._raw_id, self._raw_id), self._seen(run, usage))
        job = replace(job, findings=findings(job, usage, plots))
        key = writing.save(self._connection, job, record, old)
        self._connection.execute(timelines.delete().where(timelines.c.job == key))
        if plots:
            packed = ((name, rows.pack_timeline(plot)) for name, plot in plots.items())
            values = [{"job": key, "signal": name, "data": data} for name, data in packed]
            self._connection.execute(timelines.insert(), values)

    def _seen(self, run: Run, usage: Usage) -> Job:
        facts, end = usage.facts, run.end
        silent = run.last < self._now - writing.SILENT_SECONDS
        uid = facts.get("uid", "")
        return Job(
            0,
            self._raw_id,
            cluster=run.cluster,
            name=facts.get("name", ""),
            user=facts.get("user", ""),
            uid=int(uid) if uid.isascii() and uid.isdigit() and len(uid) < 18 else None,
            account=facts.get("account", ""),
            queue=facts.get("queue", ""),
            state=ENDED if end is not None else UNKNOWN if silent else RUNNING,
            start=run.start,
            end=end,
            last_seen=run.last,
            nodes=len(run.stays),
            cpus=_whole(sum(usage.cpus.values())),
            gpus=len(usage.gpus) or None,
            memory=_whole(sum(usage.memory_limits.values())),
            nodelist=nodelist_of(run.stays),
            shared=facts.get("shared") == "true",
            simulated=facts.get("simulated") == "true",
            metrics=usage.metrics(),
            daos_io=usage.daos_io(),
        )


def _whole(value: float) -> int | None:
    return round(value) if 0 < value < 2**62 else None


def _is_from(job: Job, run: Run) -> bool:
    """Whether the job's summary was made from samples of that run."""
    if job.last_seen is None or not same_cluster(job.cluster, run.cluster):
        return False
    return run.start <= job.last_seen <= run.last
