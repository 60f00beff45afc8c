"""Puts samples and jobs' rows into the store."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import sqlalchemy as sa

from racktel.jobs.analysis.analyse import VERSION
from racktel.jobs.identity import hosts_of
from racktel.jobs.model import Job
from racktel.jobs.packing import pack
from racktel.jobs.records import Record
from racktel.jobs.storage import rows
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.schema import (
    comparisons,
    file_system_uses,
    hosts,
    inbox,
    involvements,
    job_hosts,
    jobs,
    timelines,
)
from racktel.jobs.tracks import END, Samples

T = TypeVar("T")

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


def ask_for_summaries(
    connection: sa.Connection, raw_ids: Iterable[str], urgent: bool = False
) -> None:
    """Have those jobs worked out again, though they have no new samples."""
    if asked := [{"raw_id": raw_id, "urgent": int(urgent)} for raw_id in sorted(raw_ids)]:
        connection.execute(inbox.insert(), asked)


def save(
    connection: sa.Connection,
    job: Job,
    record: Record | None,
    old: Job | None,
    version: int | None = VERSION,
) -> int:
    """Insert the job, or put it in place of `old`. Returns its key.

    `version` is that of the analysis that made it.
    """
    row = rows.row_of(job, record) | {"analysis_version": version}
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
    for table in timelines, comparisons, file_system_uses, involvements:
        connection.execute(table.delete().where(table.c.job.in_(nodelists)))
    connection.execute(jobs.delete().where(jobs.c.key.in_(nodelists)))
