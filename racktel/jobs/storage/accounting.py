"""Puts the scheduler's records into the store."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from racktel.jobs.analysis.accounting import job_of
from racktel.jobs.analysis.analyse import VERSION, analyse_record
from racktel.jobs.analysis.findings.rule import Rules
from racktel.jobs.catalog import COLUMN_FIGURES
from racktel.jobs.identity import hosts_of
from racktel.jobs.model import Job
from racktel.jobs.packing import unpack
from racktel.jobs.records import Record, merged, same_run
from racktel.jobs.storage import rows
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.schema import inbox, job_hosts, jobs, tracks
from racktel.jobs.storage.writing import chunks, save

_LINKS_AT_ONCE = 50_000
_identity = msgspec.msgpack.encode  # of a record, which cannot be a key itself


def add_records(database: Database, records: Sequence[Record], rules: Rules) -> int:
    """Returns how many runs were new."""
    return sum(_add_chunk(database, chunk, rules) for chunk in chunks(records))


def _add_chunk(database: Database, records: Sequence[Record], rules: Rules) -> int:
    """What to analyse depends on what is stored, but no analysis may hold the write lock."""
    analysed: dict[bytes, Job] = {}
    while True:
        with database.writing() as connection:
            database.lock_all_jobs(connection)
            new, changed = _news(connection, records)
            wanted = {_identity(record): record for record in (*new, *changed.values())}
            if wanted.keys() <= analysed.keys():
                _insert(connection, new, analysed)
                _update(connection, changed, analysed)
                _ask_for_new_summaries(connection, {record.raw_id for record in wanted.values()})
                return len(new)
        analysed |= {
            k: analyse_record(one, rules) for k, one in wanted.items() if k not in analysed
        }


def _news(
    connection: sa.Connection, records: Sequence[Record]
) -> tuple[list[Record], dict[int, Record]]:
    """The runs that the store lacks; and, by key, those that it knows less about."""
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
    return new, changed


def _ask_for_new_summaries(connection: sa.Connection, raw_ids: set[str]) -> None:
    sampled = sa.select(tracks.c.raw_id, sa.literal(1)).where(tracks.c.raw_id.in_(raw_ids))
    connection.execute(inbox.insert().from_select(["raw_id", "urgent"], sampled.distinct()))


def _insert(
    connection: sa.Connection, records: list[Record], analysed: Mapping[bytes, Job]
) -> None:
    if not records:
        return
    pairs = [(analysed[_identity(record)], record) for record in records]
    used = {name for job, _ in pairs for name in job.metrics}.intersection(COLUMN_FIGURES)
    values = [rows.row_of(job, record, used) for job, record in pairs]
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


def _update(
    connection: sa.Connection, records: dict[int, Record], analysed: Mapping[bytes, Job]
) -> None:
    for row in connection.execute(jobs.select().where(jobs.c.key.in_(records))).mappings().all():
        old, record = rows.job_in(row), records[row["key"]]
        if old.last_seen is None:
            save(connection, analysed[_identity(record)], record, old)
        else:  # its samples' figures and findings stand until its next summary
            save(connection, job_of(record, old), record, old, row["analysis_version"])
