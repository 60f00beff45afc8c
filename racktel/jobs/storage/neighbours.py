"""Who else was on a job's hosts. When that changes, the jobs concerned are worked out again."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import sqlalchemy as sa

from racktel.jobs.analysis.attribution import Surroundings, Tenancy
from racktel.jobs.analysis.runs import Placed
from racktel.jobs.packing import unpack
from racktel.jobs.records import same_cluster
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.schema import inbox, tenancies, tracks
from racktel.jobs.storage.writing import ask_for_summaries, chunks
from racktel.jobs.stretches import Stretches, common, outside, united
from racktel.jobs.tracks import NODE_PERIOD, Arrivals, Stay, StoredSamples, Track, node_id

_NEAR = 120.0  # a node's sample bears on jobs this close to it
_MOST_PERIODS = 5000  # over a year
_MOST_WAITING = 2000  # inbox rows of one node; the rest counts after its own turn


class Lodger(NamedTuple):
    """A row of `tenancies`."""

    raw_id: str
    cluster: str
    host: str
    since: float
    until: float
    cpus: float | None
    reported_until: float


_LODGERS = sa.select(*(tenancies.c[name] for name in Lodger._fields))


class Neighbourhood:
    def __init__(
        self, database: Database, connection: sa.Connection, raw_id: str, stays: Sequence[Placed]
    ) -> None:
        self._database, self._raw_id = database, raw_id
        self._windows: dict[str, tuple[float, float]] = {}
        for _, host, stay in stays:
            since, until = self._windows.get(host, (stay.start, stay.last))
            self._windows[host] = min(since, stay.start), max(until, stay.last)
        self._others = others_within(connection, raw_id, self._windows)

    def around(self, cluster: str, stays: Mapping[str, Stay], host: str) -> Surroundings:
        stay = stays[host]
        neighbours = [
            Tenancy(one.since, one.until, one.cpus, one.reported_until)
            for one in self._others.get(host, ())
            if same_cluster(one.cluster, cluster)
            and one.since < stay.last
            and one.reported_until > stay.start
        ]
        return Surroundings(neighbours, partial(self._node_tracks, cluster, host, stay))

    def save(self, connection: sa.Connection, own: Iterable[Lodger]) -> None:
        mine = tenancies.c.raw_id == self._raw_id
        old, new = {Lodger(*row) for row in connection.execute(_LODGERS.where(mine))}, set(own)
        others = others_within(connection, self._raw_id, self._windows)
        asked = {self._raw_id} if others != self._others else set()  # one came in meanwhile
        if old != new:
            connection.execute(tenancies.delete().where(mine))
            if new:
                connection.execute(tenancies.insert(), [one._asdict() for one in new])
            changes = _changes(old - new, new - old, others.keys())
            asked |= {
                one.raw_id
                for host, changed in changes.items()
                for one in others[host]
                if common(changed, [(one.since, one.reported_until)])
            }
        ask_for_summaries(connection, asked)

    def _node_tracks(self, cluster: str, host: str, stay: Stay) -> list[Track]:
        first, last = (int(t // NODE_PERIOD) for t in (stay.start - _NEAR, stay.finish + _NEAR))
        ids = [node_id(host, n * NODE_PERIOD) for n in range(first, last + 1)[-_MOST_PERIODS:]]
        query = sa.select(tracks.c.cluster, tracks.c.data).where(tracks.c.raw_id.in_(ids))
        with self._database.reading() as connection:
            # The node's own turn may be minutes away, and an ended job's mail goes out now.
            waiting = _waiting(connection, cluster, ids) if stay.end is not None else []
            found = connection.execute(query.order_by(tracks.c.latest)).all()
        stored = [Track.unpack(data) for name, data in found if same_cluster(name, cluster)]
        return stored + waiting


def _waiting(connection: sa.Connection, cluster: str, ids: Sequence[str]) -> list[Track]:
    """What the inbox has for those ids. It stays there."""
    query = sa.select(inbox.c.data).where(inbox.c.raw_id.in_(ids)).order_by(inbox.c.key)
    arrivals = Arrivals()
    for data in filter(None, connection.scalars(query.limit(_MOST_WAITING))):
        for samples in unpack(data, list[StoredSamples]):
            if same_cluster(samples.cluster, cluster):
                arrivals.add(samples)
    return [track] if (track := arrivals.track()).channels else []


def tell_tenants(connection: sa.Connection, arrived: Mapping[str, tuple[float, float]]) -> None:
    """Of samples that are their node's. `arrived` has the first and last time for each host."""
    windows = {host: (since - _NEAR, until + _NEAR) for host, (since, until) in arrived.items()}
    found = others_within(connection, "", windows).values()
    ask_for_summaries(connection, {one.raw_id for own in found for one in own})


def others_within(
    connection: sa.Connection, raw_id: str, windows: Mapping[str, tuple[float, float]]
) -> dict[str, list[Lodger]]:
    """By host, the tenancies of other ids within its window of time."""
    found: dict[str, list[Lodger]] = {}
    for hosts in chunks([*windows]):
        query = _LODGERS.where(
            tenancies.c.host.in_(hosts),
            tenancies.c.reported_until > min(windows[host][0] for host in hosts),
            tenancies.c.since < max(windows[host][1] for host in hosts),
            tenancies.c.raw_id != raw_id,
        )
        for one in sorted((Lodger(*row) for row in connection.execute(query)), key=lambda r: r[:5]):
            found.setdefault(one.host, []).append(one)
    return found


def _changes(gone: set[Lodger], added: set[Lodger], hosts: Iterable[str]) -> dict[str, Stretches]:
    """For each of those hosts, the times about which the new rows say otherwise than the old."""
    rows: dict[str, tuple[list[Lodger], list[Lodger]]] = {host: ([], []) for host in hosts}
    for side, own in enumerate((gone, added)):
        for one in own:
            if one.host in rows:
                rows[one.host][side].append(one)
    changes = {}
    for host, sides in rows.items():
        every = [*sides[0], *sides[1]]
        changes[host] = united((one.since, one.reported_until) for one in every)
        if len({one.cpus for one in every}) == 1:
            before, after = (united((one.since, one.until) for one in own) for own in sides)
            changes[host] = outside(changes[host], common(before, after))
    return changes
