"""Puts the scheduler's records into the store."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from racktel.jobs.analysis.analyse import VERSION, analyse_record
from racktel.jobs.analysis.findings.evidence import Circumstances
from racktel.jobs.analysis.findings.rule import Rules
from racktel.jobs.catalog import COLUMN_FIGURES
from racktel.jobs.identity import hosts_of
from racktel.jobs.model import Job
from racktel.jobs.packing import unpack
from racktel.jobs.records import Record, merged, same_cluster, same_run
from racktel.jobs.storage import circumstances, rows
from racktel.jobs.storage.accounted_energy import note_tenancies
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.digest import renewed
from racktel.jobs.storage.schema import inbox, job_hosts, jobs, tracks
from racktel.jobs.storage.writing import ask_for_summaries, chunks, save

_LINKS_AT_ONCE = 50_000
_SAME_START = 60.0


class _Change(NamedTuple):
    job: Job
    record: Record
    old: Job
    version: int | None  # of the analysis that made its figures


def add_records(database: Database, records: Sequence[Record], rules: Rules) -> int:
    """Returns how many runs were new."""
    if records:
        database.prepare()
    return sum(_add_chunk(database, chunk, rules) for chunk in chunks(records))


def _add_chunk(database: Database, records: Sequence[Record], rules: Rules) -> int:
    """What to analyse depends on what is stored, but no analysis may hold the write lock."""
    # A run that only its nodes know of goes by its raw id.
    ids = {name for record in records for name in (record.id, record.raw_id) if name}
    raw_ids = {record.raw_id for record in records if record.raw_id}
    query = jobs.select().where(jobs.c.id.in_(ids) | jobs.c.raw_id.in_(raw_ids))
    query = query.order_by(jobs.c.key)
    while True:
        with database.reading() as connection:
            stored = [dict(row) for row in connection.execute(query).mappings()]
        new, changed = _news(stored, records)
        changed |= (adopted := _adoptions(stored, new))
        taken = set(map(id, adopted.values()))
        news = *new, *changed.values()
        with database.reading() as connection:
            known = circumstances.of_records(connection, news)
        around = dict(zip(map(id, news), known, strict=True))
        added = [(analyse_record(r, rules, around[id(r)]), r) for r in new if id(r) not in taken]
        changes = [
            _change(row, one, rules, around[id(one)])
            for row in stored
            if (one := changed.get(row["key"]))
        ]
        if not (added or changes):
            return 0
        with database.writing() as connection:
            database.lock_all_jobs(connection)
            if _unchanged(connection, query, stored):
                _insert(connection, added)
                for change in changes:
                    save(connection, *change)
                now_known = circumstances.of_records(connection, news)
                late = (r.raw_id for r, a, b in zip(news, known, now_known, strict=True) if a != b)
                ask_for_summaries(connection, set(late) - {""})
                sampled = _ask_for_new_summaries(connection, {one.raw_id for one in news})
                note_tenancies(connection, (one for one in news if one.raw_id not in sampled))
                return len(new)


def _unchanged(
    connection: sa.Connection, query: sa.Select[Any], stored: list[dict[str, Any]]
) -> bool:
    """Running jobs get new summaries all the time. Those are redone after this anyway."""
    now = connection.execute(query.with_only_columns(jobs.c.key, jobs.c.record, jobs.c.nodelist))
    before = [(row["key"], row["record"], row["nodelist"]) for row in stored]
    return [tuple(row) for row in now] == before


def _news(
    stored: list[dict[str, Any]], records: Sequence[Record]
) -> tuple[list[Record], dict[int, Record]]:
    """The runs that the store lacks; and, by key, those that it knows less about."""
    known: dict[str, list[tuple[int | None, Record]]] = {}
    for row in stored:
        if row["record"]:
            known.setdefault(row["id"], []).append((row["key"], unpack(row["record"], Record)))
    before = {key: record for runs in known.values() for key, record in runs}
    names = {_identity(run): run.id for runs in known.values() for _, run in runs}
    for record in records:
        runs = known.setdefault(names.setdefault(_identity(record), record.id), [])
        alike = [place for place, (_, run) in enumerate(runs) if same_run(run, record)]
        if alike:
            place = max(alike, key=lambda place: runs[place][1].start == record.start)
            runs[place] = runs[place][0], merged(runs[place][1], record)
        else:
            runs.append((None, record))
    every = [run for runs in known.values() for run in runs]
    new = [record for key, record in every if key is None]
    changed = {key: record for key, record in every if key is not None and record != before[key]}
    return new, changed


def _identity(record: Record) -> tuple[object, ...]:
    """For a moment slurmdbd can show an array's task under its raw id, before it learns better."""
    if record.raw_id and record.start is not None:
        return record.raw_id, record.cluster.lower(), record.start
    return (record.id,)


def _adoptions(stored: list[dict[str, Any]], new: list[Record]) -> dict[int, Record]:
    """By key, the new records of runs that are plainly there already, from their samples.

    The others get rows of their own, which the next summary joins to their samples'.
    """
    unaccounted: dict[str, list[dict[str, Any]]] = {}
    for row in stored:
        if not row["record"]:
            unaccounted.setdefault(row["raw_id"], []).append(row)
    found = {}
    for record in new:
        for row in unaccounted.get(record.raw_id, ()):
            is_near = record.start and abs(row["began"] - record.start) < _SAME_START
            if is_near and same_cluster(row["cluster"], record.cluster) and row["key"] not in found:
                found[row["key"]] = record
                break
    return found


def _change(row: dict[str, Any], record: Record, rules: Rules, around: Circumstances) -> _Change:
    """What was made of its samples stands until its next summary."""
    old = rows.job_in(row)
    version = VERSION if old.last_seen is None else row["analysis_version"]
    return _Change(renewed(old, record, rules, around), record, old, version)


def _ask_for_new_summaries(connection: sa.Connection, raw_ids: set[str]) -> set[str]:
    """Of those that have samples, which it returns."""
    query = sa.select(tracks.c.raw_id).where(tracks.c.raw_id.in_(raw_ids)).distinct()
    if sampled := set(connection.scalars(query)):
        connection.execute(inbox.insert(), [{"raw_id": one, "urgent": 1} for one in sampled])
    return sampled


def _insert(connection: sa.Connection, pairs: list[tuple[Job, Record]]) -> None:
    if not pairs:
        return
    used = {name for job, _ in pairs for name in job.metrics}.intersection(COLUMN_FIGURES)
    values = [rows.row_of(job, record, used) for job, record in pairs]
    # Each column costs time in every row, so leave out those that none of them has.
    for name in [name for name in values[0] if all(row[name] is None for row in values)]:
        for row in values:
            del row[name]
    # Asking for the new keys back would cost a statement a row.
    last = connection.scalar(sa.select(sa.func.max(jobs.c.key))) or 0
    connection.execute(jobs.insert().values(analysis_version=VERSION), values)
    added = connection.execute(sa.select(jobs.c.key, jobs.c.nodelist).where(jobs.c.key > last))
    links: list[dict[str, Any]] = []
    for key, nodelist in added.all():
        links += [{"host": host, "job": key} for host in hosts_of(nodelist)]
        if len(links) >= _LINKS_AT_ONCE:
            connection.execute(job_hosts.insert(), links)
            links = []
    if links:
        connection.execute(job_hosts.insert(), links)
