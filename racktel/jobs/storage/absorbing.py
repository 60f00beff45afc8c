"""One job id's tracks, with its waiting samples merged in. It reads, and writes only when told."""

import zlib
from collections.abc import Iterator

import sqlalchemy as sa

from racktel.jobs.packing import unpack
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.schema import inbox, tracks
from racktel.jobs.tracks import Arrivals, Samples, Stay, Track, merge

_INBOX_BYTES = 8 * 2**20  # compressed; this much is unpacked at a time
_INBOX_ROWS = 5000
_Place = tuple[str, str]  # cluster and host


class JobTracks:
    def __init__(self, connection: sa.Connection, raw_id: str) -> None:
        self.raw_id = raw_id
        self.lost = 0  # points over the limit on channels
        self._packed: dict[_Place, bytes] = {}  # a large job's tracks stay compressed in memory
        self._stays: dict[_Place, list[Stay]] = {}
        self._changed: list[dict[str, object]] = []
        # The inbox comes first: whoever changes the tracks after this empties some of it.
        self._taken = [*self._waiting(connection)]
        self.has_news = bool(self._taken)
        if not self.has_news:
            return
        query = sa.select(tracks.c.cluster, tracks.c.host, tracks.c.data)
        for row in connection.execute(query.where(tracks.c.raw_id == raw_id)):
            self._packed[row.cluster, row.host] = row.data
        for keys in self._taken:
            self._absorb(self._inbox_rows(connection, [*keys]))
        self._changed = [
            {
                "raw_id": raw_id,
                "cluster": cluster,
                "host": host,
                "latest": stays[-1].last,
                "data": self._packed[cluster, host],
            }
            for (cluster, host), stays in self._stays.items()
        ]
        self._adopt_unnamed_cluster()

    def track(self, cluster: str, host: str) -> Track:
        return Track.unpack(self._packed[cluster, host])

    def stays(self) -> list[tuple[str, str, Stay]]:
        """Each with its cluster and host."""
        for place in self._packed:
            if place not in self._stays:
                self._stays[place] = self.track(*place).stays()
        return [(*place, stay) for place, own in self._stays.items() for stay in own]

    def is_current(self, connection: sa.Connection) -> bool:
        """Whether nobody else has taken these samples. SQLite gives a deleted row's key again."""
        return all(
            _checksums(self._inbox_rows(connection, [*keys])) == keys for keys in self._taken
        )

    def save(self, database: Database, connection: sa.Connection) -> None:
        for keys in self._taken:
            connection.execute(inbox.delete().where(inbox.c.key.in_(keys)))
        insert = database.upsert(tracks)
        insert = insert.on_conflict_do_update(
            index_elements=["raw_id", "cluster", "host"],
            set_={"latest": insert.excluded.latest, "data": insert.excluded.data},
        )
        if self._changed:
            connection.execute(insert, self._changed)

    def _waiting(self, connection: sa.Connection) -> Iterator[dict[int, int]]:
        """Groups of inbox keys, each key with its row's checksum."""
        query = sa.select(inbox.c.key, inbox.c.data).where(inbox.c.raw_id == self.raw_id)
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

    def _absorb(self, rows: dict[int, bytes]) -> None:
        arrived: dict[_Place, Arrivals] = {}
        for data in filter(None, rows.values()):
            for samples in unpack(data, list[Samples]):
                arrived.setdefault((samples.cluster, samples.host), Arrivals()).add(samples)
        for place, points in arrived.items():
            parts = [points.track()]
            if place in self._packed:
                parts.append(Track.unpack(self._packed[place]))
            track, lost = merge(parts)
            self.lost += lost
            self._packed[place], self._stays[place] = track.pack(), track.stays()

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


def _checksums(rows: dict[int, bytes]) -> dict[int, int]:
    return {key: zlib.crc32(data) for key, data in rows.items()}
