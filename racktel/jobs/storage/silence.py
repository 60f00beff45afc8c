"""Makes events of hosts that stop reporting. A host cannot say that of itself."""

from collections.abc import Mapping

import sqlalchemy as sa

from racktel.jobs.events.kinds import event_of
from racktel.jobs.events.model import Event
from racktel.jobs.storage import events
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.schema import heartbeats

SOURCE = "job_store"
_FORGET_SECONDS = 30 * 86400
_FEWEST_TOGETHER = 3  # so many hosts that all fall silent at once suggest a fault on this side
_c = heartbeats.c


class SilenceWatch:
    def __init__(self, database: Database, silent_after: float) -> None:
        self._database, self._after = database, silent_after
        # Only time in which this tier could have heard a host counts against it.
        self._listening_since = self._last_look = self._last_heard = 0.0

    def look(self, heard: Mapping[tuple[str, str], float], now: float) -> None:
        """`heard` says when each host and cluster reported, if it did since the last look."""
        was_deaf = bool(heard) and now - self._last_heard > self._after
        if was_deaf or now - self._last_look > self._after:
            self._listening_since = now
        self._note(heard)
        self._last_look, self._last_heard = now, now if heard else self._last_heard
        with self._database.reading() as connection:
            back = connection.execute(heartbeats.select().where(_c.heard > _c.silent_since)).all()
            silent = self._silent(connection, now)
        # Their times make their ids, so replicas that see the same write the same.
        found = [_event("host_back", row) for row in back]
        found += [_event("host_silent", row) for row in silent]
        if not found:
            return
        events.add(self._database, found)
        changes = [(row, None) for row in back] + [(row, row.heard) for row in silent]
        with self._database.writing() as connection:
            for row, since in sorted(changes, key=lambda change: change[0][:2]):
                same = _c.host == row.host, _c.cluster == row.cluster
                connection.execute(heartbeats.update().where(*same), {"silent_since": since})
            connection.execute(heartbeats.delete().where(_c.heard < now - _FORGET_SECONDS))

    def _silent(self, connection: sa.Connection, now: float) -> list[sa.Row[tuple[object, ...]]]:
        if now - self._listening_since < self._after:
            return []
        query = heartbeats.select().where(_c.silent_since.is_(None), _c.heard < now - self._after)
        rows = list(connection.execute(query))
        is_deaf = now - self._last_heard > self._after / 2
        reporting = sa.select(sa.func.count()).where(_c.silent_since.is_(None))
        is_many = is_deaf and (connection.scalar(reporting) or 0) >= _FEWEST_TOGETHER
        return [] if is_many else rows

    def _note(self, heard: Mapping[tuple[str, str], float]) -> None:
        if not heard:
            return
        insert = self._database.upsert(heartbeats)
        newer = insert.excluded.heard
        with self._database.writing() as connection:
            connection.execute(
                insert.on_conflict_do_update(
                    index_elements=["host", "cluster"],
                    set_={"heard": newer},
                    where=newer > _c.heard,
                ),
                # In one order, or replicas could deadlock.
                [{"host": h, "cluster": c, "heard": at} for (h, c), at in sorted(heard.items())],
            )


def _event(kind: str, row: sa.Row[tuple[object, ...]]) -> Event:
    id = f"{kind} {row.silent_since or row.heard}"
    return event_of(kind, row.heard, row.host, cluster=row.cluster, source=SOURCE, id=id)
