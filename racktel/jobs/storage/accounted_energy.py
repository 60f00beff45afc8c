"""Slurm gives each job the whole energy of its nodes. This finds the jobs that must divide it,
where accounting is all that is known of them.
"""

from collections.abc import Iterable

import sqlalchemy as sa

from racktel.jobs.analysis.attribution import Tenancy, mean_share
from racktel.jobs.identity import hosts_of
from racktel.jobs.records import Record, same_cluster
from racktel.jobs.storage.neighbours import Lodger, others_within
from racktel.jobs.storage.schema import tenancies
from racktel.jobs.storage.writing import ask_for_summaries
from racktel.jobs.thinning import HANDOVER


def lodgers_of(record: Record) -> list[Lodger]:
    """None unless it has ended, and has an energy to divide."""
    if not (record.energy_joules and record.start and record.end and record.raw_id):
        return []
    hosts = sorted(hosts_of(record.nodelist))
    cpus = record.cpus / len(hosts) if record.cpus and hosts else None
    times = record.start, record.end, cpus, record.end
    return [Lodger(record.raw_id, record.cluster, host, *times) for host in hosts]


def share_of(connection: sa.Connection, record: Record) -> float:
    """Its mean part of its nodes; 1 if it had them alone."""
    lodgers = lodgers_of(record)
    found = others_within(connection, record.raw_id, {n.host: (n.since, n.until) for n in lodgers})
    parts = [
        mean_share(
            Tenancy(*own[3:]),
            [
                Tenancy(*n[3:])
                for n in found.get(own.host, ())
                if same_cluster(n.cluster, own.cluster)
            ],
        )
        for own in lodgers
    ]
    return sum(parts) / len(parts) if parts else 1.0


def note_tenancies(connection: sa.Connection, records: Iterable[Record]) -> None:
    """Of runs that have no samples. Those that overlap another are worked out again."""
    lodgers = [lodger for record in records for lodger in lodgers_of(record)]
    if not lodgers:
        return
    own = tenancies.c
    stale = (own.raw_id == sa.bindparam("id")) & (own.since == sa.bindparam("start"))
    runs = {(one.raw_id, one.since) for one in lodgers}
    connection.execute(tenancies.delete().where(stale), [{"id": i, "start": t} for i, t in runs])
    connection.execute(tenancies.insert(), [one._asdict() for one in lodgers])
    window = min(one.since for one in lodgers), max(one.until for one in lodgers)
    asked = set()
    for there in others_within(connection, "", {one.host: window for one in lodgers}).values():
        present: list[Lodger] = []
        for one in sorted(there, key=lambda one: one.since):
            present = [other for other in present if other.until > one.since + HANDOVER]
            for other in present:
                if runs & {(one.raw_id, one.since), (other.raw_id, other.since)}:
                    asked |= {one.raw_id, other.raw_id}
            present.append(one)
    ask_for_summaries(connection, asked)
