"""Puts accounting and samples into the store, and takes old jobs out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import sqlalchemy as sa

from racktel.jobs import rows
from racktel.jobs.database import Database
from racktel.jobs.findings import findings
from racktel.jobs.model import RUNNING, UNKNOWN, Job
from racktel.jobs.names import hosts_of
from racktel.jobs.packing import pack, unpack
from racktel.jobs.records import Record, merged, same_run
from racktel.jobs.schema import hosts, inbox, job_hosts, jobs, timelines, tracks
from racktel.jobs.tracks import END, Samples

T = TypeVar("T")

SILENT_SECONDS = 2 * 3600  # then a job with no end and no accounting is no longer called running
_HOSTS_KEPT = 30 * 86400
_CHUNK = 5000
_UNLINK = job_hosts.delete().where(
    job_hosts.c.host == sa.bindparam("name"), job_hosts.c.job == sa.bindparam("key")
)


def chunks(items: Sequence[T], size: int = _CHUNK) -> Iterator[Sequence[T]]:
    return (items[first : first + size] for first in range(0, len(items), size))


def add_samples(
    database: Database, samples: Sequence[Samples], seen: Mapping[tuple[str, str], float]
) -> None:
    by_job: dict[str, list[Samples]] = {}
    for one in samples:
        if one.channels:
            by_job.setdefault(one.raw_id, []).append(one)
    waiting = [
        {"raw_id": raw_id, "urgent": int(any(END in s.channels for s in own)), "data": pack(own)}
        for raw_id, own in by_job.items()
    ]
    if not waiting and not seen:
        return
    with database.writing() as connection:
        if waiting:
            connection.execute(inbox.insert(), waiting)
        if seen:
            insert = database.upsert(hosts)
            newer = insert.excluded.last_seen
            connection.execute(
                insert.on_conflict_do_update(
                    index_elements=["name", "cluster"],
                    set_={"last_seen": newer},
                    where=newer > hosts.c.last_seen,
                ),
                # In one order, or replicas could deadlock.
                [{"name": n, "cluster": c, "last_seen": t} for (n, c), t in sorted(seen.items())],
            )


def add_records(database: Database, records: Sequence[Record]) -> int:
    added = 0
    for chunk in chunks(records):
        with database.writing() as connection:
            database.lock_all_jobs(connection)
            added += _add_records(connection, chunk)
    return added


def _add_records(connection: sa.Connection, records: Sequence[Record]) -> int:
    known: dict[str, list[tuple[int | None, Record]]] = {}
    query = sa.select(jobs.c.key, jobs.c.record).where(jobs.c.id.in_({r.id for r in records}))
    for key, data in connection.execute(query):
        if data:
            stored = unpack(data, Record)
            known.setdefault(stored.id, []).append((key, stored))
    before = {key: record for runs in known.values() for key, record in runs}
    for record in records:
        runs = known.setdefault(record.id, [])
        alike = [place for place, (_, run) in enumerate(runs) if same_run(run, record)]
        if alike:
            place = max(alike, key=lambda place: runs[place][1].start == record.start)
            runs[place] = runs[place][0], merged(runs[place][1], record)
        else:
            runs.append((None, record))
    every = [run for runs in known.values() for run in runs]
    new = [record for key, record in every if key is None]
    changed = {key: record for key, record in every if key is not None and record != before[key]}
    _insert(connection, new)
    _update(connection, changed)
    raw_ids = {record.raw_id for record in (*new, *changed.values())}
    sampled = sa.select(tracks.c.raw_id, sa.literal(1)).where(tracks.c.raw_id.in_(raw_ids))
    connection.execute(inbox.insert().from_select(["raw_id", "urgent"], sampled.distinct()))
    return len(new)


def accounted_job(record: Record) -> Job:
    job = rows.job_of(record)
    found = findings(job)
    return replace(job, findings=found) if found else job


def _insert(connection: sa.Connection, records: list[Record]) -> None:
    if not records:
        return
    values = [rows.row_of(accounted_job(r), r, rows.ACCOUNTED_METRICS) for r in records]
    # Asking for the new keys back would cost a statement a row.
    last = connection.scalar(sa.select(sa.func.max(jobs.c.key))) or 0
    connection.execute(jobs.insert(), values)
    added = connection.execute(sa.select(jobs.c.key, jobs.c.nodelist).where(jobs.c.key > last))
    links: list[dict[str, Any]] = []
    for key, nodelist in added.all():
        links += [{"host": host, "job": key} for host in hosts_of(nodelist)]
        if len(links) >= 10 * _CHUNK:
            connection.execute(job_hosts.insert(), links)
            links = []
    if links:
        connection.execute(job_hosts.insert(), links)


def _update(connection: sa.Connection, records: dict[int, Record]) -> None:
    found = connection.execute(jobs.select().where(jobs.c.key.in_(records))).mappings().all()
    for old in map(rows.job_in, found):
        record = records[old.key]
        job = accounted_job(record) if old.last_seen is None else rows.job_of(record, old)
        save(connection, job, record, old)


def save(connection: sa.Connection, job: Job, record: Record | None, old: Job | None) -> int:
    """Insert the job, or put it in place of `old`. Returns its key."""
    row = rows.row_of(job, record)
    if old:
        key = old.key
        connection.execute(jobs.update().where(jobs.c.key == key), row)
    else:
        key = connection.execute(jobs.insert().returning(jobs.c.key), row).scalar_one()
    if not old or old.nodelist != job.nodelist:
        before, now = hosts_of(old.nodelist if old else ""), hosts_of(job.nodelist)
        if before - now:
            connection.execute(_UNLINK, [{"name": host, "key": key} for host in before - now])
        if now - before:
            connection.execute(job_hosts.insert(), [{"host": h, "job": key} for h in now - before])
    return key


def delete(connection: sa.Connection, nodelists: Mapping[int, str]) -> None:
    """The jobs with those keys."""
    for key, nodelist in nodelists.items():
        if nodelist:
            connection.execute(_UNLINK, [{"name": h, "key": key} for h in hosts_of(nodelist)])
    connection.execute(timelines.delete().where(timelines.c.job.in_(nodelists)))
    connection.execute(jobs.delete().where(jobs.c.key.in_(nodelists)))


def expire(database: Database, jobs_before: float, timelines_before: float) -> int:
    timelines_before = max(jobs_before, timelines_before)
    old = sa.select(jobs.c.key, jobs.c.nodelist).where(jobs.c.latest < jobs_before)
    deleted = 0
    while True:  # in pieces, so that other writers get their turns
        with database.writing() as connection:
            database.lock_all_jobs(connection)
            found = connection.execute(old.where(jobs.c.state != RUNNING).limit(1000))
            nodelists = {row.key: row.nodelist for row in found}
            delete(connection, nodelists)
        deleted += len(nodelists)
        if not nodelists:
            break
    with database.writing() as connection:
        database.lock_all_jobs(connection)
        plotted = sa.select(jobs.c.key).where(jobs.c.raw_id.in_(_older_tracks(timelines_before)))
        plotted = plotted.where(jobs.c.latest < timelines_before)
        connection.execute(timelines.delete().where(timelines.c.job.in_(plotted)))
        connection.execute(
            tracks.delete().where(tracks.c.raw_id.in_(_older_tracks(timelines_before)))
        )
    return deleted


def _older_tracks(before: float) -> sa.Select[Any]:
    """The ids that have no later sample on any host."""
    other = tracks.alias()
    later = sa.exists().where(other.c.raw_id == tracks.c.raw_id, other.c.latest >= before)
    return sa.select(tracks.c.raw_id).where(tracks.c.latest < before, ~later).correlate(None)


def note_silence(database: Database, now: float) -> None:
    silent = jobs.update().where(
        jobs.c.state == RUNNING, jobs.c.record.is_(None), jobs.c.last_seen < now - SILENT_SECONDS
    )
    with database.writing() as connection:
        database.lock_all_jobs(connection)
        connection.execute(silent.values(state=UNKNOWN))
    with database.writing() as connection:
        connection.execute(hosts.delete().where(hosts.c.last_seen < now - _HOSTS_KEPT))
