"""One job id's tracks, with its waiting samples merged in. It reads, and writes only when told."""

import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from racktel.jobs.analysis.runs import Placed
from racktel.jobs.packing import unpack
from racktel.jobs.records import same_cluster
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.schema import dropped_samples, inbox, tracks
from racktel.jobs.terms import without_pieces
from racktel.jobs.thinning import joined, thinned
from racktel.jobs.tracks import SERVER_PREFIX, Arrivals, Stay, StoredSamples, Track

_INBOX_BYTES = 8 * 2**20  # compressed; this much is unpacked at a time
_INBOX_ROWS = 5000
_MOST_DROPPED = 4_000_000  # of one track; more would not fit in memory to make it again
_Place = tuple[str, str]  # cluster and host


class JobTracks:
    """`ends` are those of the id's runs in accounting. With `always`, it reads without news too."""

    def __init__(
        self, connection: sa.Connection, raw_id: str, ends: Sequence[float], always: bool = False
    ) -> None:
        self.raw_id, self._ends = raw_id, ends
        self.lost = 0  # points over the limit on channels
        self.arrived: dict[str, tuple[float, float]] = {}  # by host, the times of the new samples
        self._packed: dict[_Place, bytes] = {}  # a large job's tracks stay compressed in memory
        self._stays: dict[_Place, list[Stay]] = {}
        self._named: dict[_Place, _Place] = {}  # by the names that `stays` gave
        self._changed: set[_Place] = set()
        self._dropped: dict[_Place, list[bytes]] = {}  # to add to those that are stored
        self._remade: set[_Place] = set()  # whose stored dropped samples no longer hold
        # The inbox comes first: whoever changes the tracks after this empties some of it.
        self._taken = [*self._waiting(connection)]
        self.has_news = bool(self._taken)
        self._checksums: dict[_Place, int] | None = None
        if not (self.has_news or always):
            return
        self._packed = self._stored(connection)
        if always:
            self._checksums = {place: zlib.crc32(data) for place, data in self._packed.items()}
        for keys in self._taken:
            self._absorb(connection, self._inbox_rows(connection, [*keys]))
        self._unite_spellings(connection)
        for place in self._packed.keys() - self._stays.keys():
            track = Track.unpack(self._packed[place])
            if track.dropped and ends:  # an end that is only now known may lie in what was thinned
                self._update(connection, place, [])
            else:
                self._stays[place] = track.stays(ends)

    def __bool__(self) -> bool:
        return bool(self._on_nodes())

    def _on_nodes(self) -> list[_Place]:
        return [place for place in self._packed if not place[1].startswith(SERVER_PREFIX)]

    def of_servers(self, cluster: str) -> Iterator[tuple[str, str, Track]]:
        """With each server's name, and the uid."""
        for (name, host), data in sorted(self._packed.items()):
            if host.startswith(SERVER_PREFIX) and same_cluster(name, cluster):
                server, _, uid = host.removeprefix(SERVER_PREFIX).rpartition("\t")
                yield server, uid, Track.unpack(data)

    def track(self, cluster: str, host: str) -> Track:
        return Track.unpack(self._packed[self._named[cluster, host]])

    def stays(self) -> list[Placed]:
        """A cluster's name has one spelling, and no name stands for the id's only cluster."""
        places = self._on_nodes()
        names = {name.lower(): name for name in sorted(name for name, _ in places if name)}
        names[""] = next(iter(names.values())) if len(names) == 1 else ""
        self._named = {(names[name.lower()], host): (name, host) for name, host in places}
        return [(*shown, stay) for shown, own in self._named.items() for stay in self._stays[own]]

    def is_current(self, connection: sa.Connection) -> bool:
        """Whether nobody else has taken these samples. SQLite gives a deleted row's key again."""
        if self._checksums is not None:
            stored = self._stored(connection)
            if self._checksums != {place: zlib.crc32(data) for place, data in stored.items()}:
                return False
        return all(
            _checksums(self._inbox_rows(connection, [*keys])) == keys for keys in self._taken
        )

    def save(self, database: Database, connection: sa.Connection) -> None:
        for keys in self._taken:
            connection.execute(inbox.delete().where(inbox.c.key.in_(keys)))
        for place in self._remade:
            connection.execute(dropped_samples.delete().where(self._at(dropped_samples, place)))
        for place in self._remade - self._packed.keys():
            connection.execute(tracks.delete().where(self._at(tracks, place)))
        now = time.time()
        dropped = [
            self._key(place) | {"stored": now, "data": data}
            for place, own in self._dropped.items()
            for data in own
        ]
        if dropped:
            connection.execute(dropped_samples.insert(), dropped)
        changed = [
            self._key(place) | {"latest": self._stays[place][-1].last, "data": self._packed[place]}
            for place in sorted(self._changed & self._packed.keys())
        ]
        if changed:
            insert = database.upsert(tracks)
            insert = insert.on_conflict_do_update(
                index_elements=["raw_id", "cluster", "host"],
                set_={"latest": insert.excluded.latest, "data": insert.excluded.data},
            )
            connection.execute(insert, changed)

    def _key(self, place: _Place) -> dict[str, object]:
        return {"raw_id": self.raw_id, "cluster": place[0], "host": place[1]}

    def _at(self, table: sa.Table, place: _Place) -> sa.ColumnElement[bool]:
        return sa.and_(*(table.c[name] == value for name, value in self._key(place).items()))

    def _stored(self, connection: sa.Connection) -> dict[_Place, bytes]:
        query = sa.select(tracks.c.cluster, tracks.c.host, tracks.c.data)
        found = connection.execute(query.where(tracks.c.raw_id == self.raw_id))
        return {(row.cluster, row.host): row.data for row in found}

    def _waiting(self, connection: sa.Connection) -> Iterator[dict[int, int]]:
        """Groups of inbox keys, each key with its row's checksum."""
        query = sa.select(inbox.c.key, inbox.c.data).where(inbox.c.raw_id == self.raw_id)
        query = query.order_by(inbox.c.key)
        group: dict[int, int] = {}
        size = 0
        for key, data in connection.execute(query.execution_options(yield_per=100)):
            if size > _INBOX_BYTES or len(group) >= _INBOX_ROWS:
                yield group
                group, size = {}, 0
            group[key] = zlib.crc32(data or b"")
            size += len(data or b"")
        if group:
            yield group

    def _inbox_rows(self, connection: sa.Connection, keys: list[int]) -> dict[int, bytes]:
        query = sa.select(inbox.c.key, inbox.c.raw_id, inbox.c.data).where(inbox.c.key.in_(keys))
        found = connection.execute(query)
        return {row.key: row.data or b"" for row in found if row.raw_id == self.raw_id}

    def _absorb(self, connection: sa.Connection, rows: dict[int, bytes]) -> None:
        arrived: dict[_Place, Arrivals] = defaultdict(Arrivals)
        homes = self._homes()
        for data in filter(None, rows.values()):
            for samples in unpack(data, list[StoredSamples]):
                place = samples.cluster, samples.host
                if place not in self._packed:
                    place = homes.get((samples.cluster.lower(), samples.host), place)
                arrived[place].add(samples)
        for place, points in arrived.items():
            new = points.track()
            since, until = self.arrived.get(place[1], (new.times[0], new.times[0]))
            self.arrived[place[1]] = (
                float(new.times.min(initial=since)),
                float(new.times.max(initial=until)),
            )
            self._update(connection, place, [new])

    def _update(self, connection: sa.Connection, place: _Place, new: list[Track]) -> None:
        old = [Track.unpack(self._packed[place])] if place in self._packed else []
        union = joined([*old, *new])
        result = thinned(without_pieces(union.track), self._ends)
        if old and (union.is_late or result.is_stale):
            if every := self._unthinned(connection, place, old[0]):
                result = thinned(without_pieces(joined([*every, *new]).track), self._ends)
                self._remade.add(place)
                self._dropped.pop(place, None)
        if result.dropped and result.track.dropped <= _MOST_DROPPED:
            self._dropped.setdefault(place, []).append(result.dropped.pack())
        self.lost += union.lost
        packed = result.track.pack()
        if packed != self._packed.get(place):
            self._changed.add(place)
        self._packed[place], self._stays[place] = packed, result.track.stays(self._ends)

    def _unthinned(self, connection: sa.Connection, place: _Place, track: Track) -> list[Track]:
        """All the samples that went into a track; or nothing, if some are no longer kept."""
        parts = [*self._dropped.get(place, ())]
        if track.dropped and place not in self._remade:
            query = sa.select(dropped_samples.c.data).where(self._at(dropped_samples, place))
            parts += connection.scalars(query)
        dropped = [Track.unpack(data) for data in parts]
        if sum(len(part.times) for part in dropped) != track.dropped:
            return []
        return [Track(track.channels, track.index, track.times, track.values), *dropped]

    def _homes(self) -> dict[_Place, _Place]:
        """Where a host's samples belong, by their cluster's name in lower case, or by none."""
        homes = {(name.lower(), host): (name, host) for name, host in sorted(self._packed) if name}
        named: dict[str, list[_Place]] = {}
        for place in homes.values():
            named.setdefault(place[1], []).append(place)
        return homes | {("", host): own[0] for host, own in named.items() if len(own) == 1}

    def _unite_spellings(self, connection: sa.Connection) -> None:
        """One host may have reported under its cluster's name, in any case, and under none."""
        if len({name for name, _ in self._packed}) < 2:
            return
        homes = self._homes()
        for place in sorted(self._packed):
            home = homes.get((place[0].lower(), place[1]), place)
            if home != place:
                track = Track.unpack(self._packed.pop(place))
                self._update(connection, home, self._unthinned(connection, place, track) or [track])
                self._remade.add(place)
                self._stays.pop(place, None)
                self._dropped.pop(place, None)


def _checksums(rows: dict[int, bytes]) -> dict[int, int]:
    return {key: zlib.crc32(data) for key, data in rows.items()}
