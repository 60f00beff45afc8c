"""Which Lustre targets there were in each hour, and whose `job_stats` were read."""

from collections import Counter
from collections.abc import Collection, Sequence

import sqlalchemy as sa

from racktel.jobs.analysis.served import WatchedTargets
from racktel.jobs.file_systems import TargetHour
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.schema import lustre_targets

_c = lustre_targets.c


def add(database: Database, seen: Sequence[TargetHour]) -> None:
    """One server reads a target, and others only know of it."""
    if not seen:
        return
    insert = database.upsert(lustre_targets)
    latest = {one[:3]: one._asdict() for one in sorted(seen)}  # in one order, against deadlocks
    with database.writing() as connection:
        connection.execute(
            insert.on_conflict_do_update(
                index_elements=["file_system", "hour", "target"],
                set_={"is_watched": True},
                where=insert.excluded.is_watched & ~_c.is_watched,
            ),
            [*latest.values()],
        )


def watched(
    connection: sa.Connection, file_systems: Collection[str], since: float, until: float
) -> WatchedTargets:
    """Of the file system that was watched least."""
    kind = sa.func.substr(_c.target, 1, 3).label("kind")
    wanted = _c.file_system.in_(file_systems), _c.hour.between(_hour(since), _hour(until))
    rows = sa.select(_c.file_system, kind, _c.is_watched).where(*wanted).subquery()
    query = sa.select(*rows.c, sa.func.count()).group_by(*rows.c)
    counts = Counter({tuple(row[:3]): row[3] for row in connection.execute(query)})

    def share(name: str, kind: str) -> float:
        read, unread = counts[name, kind, True], counts[name, kind, False]
        return round(read / (read + unread), 4) if unread else 1.0

    return WatchedTargets(
        min(share(name, "OST") for name in file_systems),
        min(share(name, "MDT") for name in file_systems),
        all(counts[name, "MDT", True] for name in file_systems),
    )


def expire(connection: sa.Connection, before: float) -> None:
    connection.execute(lustre_targets.delete().where(_c.hour < _hour(before)))


def _hour(time: float) -> int:
    return int(time // 3600)
