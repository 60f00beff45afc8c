"""Reads what went on around a run, for its analysis."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import sqlalchemy as sa

from racktel.jobs.analysis.contention.model import Involvement
from racktel.jobs.analysis.findings.evidence import UNEVENTFUL, Circumstances
from racktel.jobs.analysis.runs import Run
from racktel.jobs.events.model import Event, EventFilter, Nature
from racktel.jobs.identity import hosts_of
from racktel.jobs.packing import unpack
from racktel.jobs.records import Record, same_cluster
from racktel.jobs.storage import events, schema
from racktel.jobs.storage.schema import involvements, tracks
from racktel.jobs.storage.writing import chunks

_MOST_EVENTS = 2000  # the newest, of one run and nature
_NATURES = Nature.HARDWARE, Nature.PROGRAM


def of_run(
    connection: sa.Connection, run: Run, record: Record | None, keys: Iterable[int]
) -> Circumstances:
    """`keys` are those of its rows."""
    cluster = (record and record.cluster) or run.cluster
    hosts = sorted(run.stays.keys() | hosts_of(record.nodelist if record else ""))
    times = [
        run.start,
        run.last,
        *run.span,
        *filter(None, (record.start, record.end) if record else ()),
    ]
    wanted = EventFilter(hosts, cluster, min(times) - events.LEEWAY, max(times) + events.LEEWAY)
    query = sa.select(involvements.c.data).where(involvements.c.job.in_([*keys]))
    involved = [unpack(data, Involvement) for data in sorted(connection.scalars(query))]
    return Circumstances(_bearing(connection, wanted), involved)


def _bearing(connection: sa.Connection, wanted: EventFilter) -> list[Event]:
    """A flood of one nature must not push out another."""
    if not (hosts := sorted(events.hosts_with(connection, wanted))):
        return []
    choices = [replace(wanted, hosts=hosts, natures=[nature]) for nature in _NATURES]
    choices.append(replace(wanted, hosts=hosts, kinds=["server_lost"]))
    return [event for one in choices for event in events.search(connection, one, _MOST_EVENTS)]


def of_records(connection: sa.Connection, records: Sequence[Record]) -> list[Circumstances]:
    """For each run that only accounting knows. An import has thousands, so hosts are read once."""
    found = zip(_events_of(connection, records), _were_watched(connection, records), strict=True)
    return [
        Circumstances(own, is_watched=is_watched) if own or is_watched else UNEVENTFUL
        for own, is_watched in found
    ]


def _were_watched(connection: sa.Connection, records: Sequence[Record]) -> list[bool]:
    """Whether each ended after the first run that has samples, on a host that reports."""
    since = connection.scalar(sa.select(sa.func.min(tracks.c.latest))) or math.inf
    used = [hosts_of(one.nodelist) if (one.end or 0) > since else set() for one in records]
    reporting: set[str] = set()
    for some in chunks(sorted(set().union(*used))):
        names = sa.select(schema.hosts.c.name).where(schema.hosts.c.name.in_(some))
        reporting.update(connection.scalars(names))
    return [not reporting.isdisjoint(own) for own in used]


def _events_of(connection: sa.Connection, records: Sequence[Record]) -> list[list[Event]]:
    starts = [record.start for record in records if record.start is not None]
    ends = [record.end for record in records if record.start is not None]
    until = None if None in ends else max(filter(None, ends), default=0.0) + events.LEEWAY
    # A few are looked up by their hosts; for many it is quicker to go through the events.
    few = {h for one in records for h in hosts_of(one.nodelist)} if len(records) < 20 else ()
    wanted = EventFilter(sorted(few), "", min(starts, default=0.0), until, (), [Nature.HARDWARE])
    faulty = events.hosts_with(connection, wanted) if starts else set()
    if not faulty:
        return [[] for _ in records]
    hosts = [sorted(faulty & hosts_of(record.nodelist)) for record in records]
    by_host: dict[str, list[Event]] = {}
    for host in {host for own in hosts for host in own}:
        by_host[host] = _bearing(connection, EventFilter([host], "", wanted.since, until))
    return [
        [
            event
            for host in own
            for event in by_host[host]
            if record.start is not None and same_cluster(event.cluster, record.cluster)
            if event.overlaps(record.start, (record.end or float("inf")) + events.LEEWAY)
        ]
        for record, own in zip(records, hosts, strict=True)
    ]
