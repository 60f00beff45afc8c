"""Keeps each run's use of file systems, and notes which surveys a change bears on."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from racktel.jobs.analysis.contention.use import FileSystemUse, UseRow
from racktel.jobs.packing import pack, unpack
from racktel.jobs.storage.schema import file_system_uses, surveys_due

# A survey is of one block of time, and looks this far before and after it.
BLOCK, LOOK_BACK, LOOK_AHEAD = 7200, 3600, 14_400
_MOST_BLOCKS = 5000  # over a year
_NEGLIGIBLE = 0.2  # thinning shifts old steps a little at each summary
_c = file_system_uses.c


class _Packed(NamedTuple):
    host: str
    edges: bytes
    values: bytes
    resolution: float
    usual_latency: tuple[float, ...]
    usual_load: tuple[float, ...]
    servers: tuple[str, ...]


def _packed(use: FileSystemUse) -> bytes:
    arrays = use.edges.astype("<f8").tobytes(), use.values.astype("<f4").tobytes()
    return pack((use.host, *arrays, use.resolution, use.usual_latency, use.usual_load, use.servers))


def use_in(file_system: str, data: bytes) -> FileSystemUse:
    host, edges, values, *rest = unpack(data, _Packed)
    table = np.frombuffer(values, "<f4").reshape(len(UseRow), -1)
    return FileSystemUse(file_system, host, np.frombuffer(edges, "<f8"), table, *rest)  # type: ignore[arg-type]


def replace_uses(connection: sa.Connection, key: int, uses: Sequence[FileSystemUse]) -> None:
    query = sa.select(_c.file_system, _c.data).where(_c.job == key)
    old = {row.file_system: row.data for row in connection.execute(query)}
    new = {use.file_system: _packed(use) for use in uses}
    if old == new:
        return
    connection.execute(file_system_uses.delete().where(_c.job == key))
    if uses:
        rows = [
            {"job": key, "file_system": use.file_system, "data": new[use.file_system]}
            | {"since": float(use.edges[0]), "until": float(use.edges[-1])}
            for use in uses
        ]
        connection.execute(file_system_uses.insert(), rows)
    ask_for_surveys(
        connection,
        (
            (name, *stretch)
            for name in old.keys() | new.keys()
            for stretch in _changes([use_in(name, own[name]) for own in (old, new) if name in own])
        ),
    )


def _changes(versions: list[FileSystemUse]) -> Iterator[tuple[float, float]]:
    """The times at which the second differs from the first."""
    old, new = versions[0], versions[-1]
    whole = min(old.edges[0], new.edges[0]), max(old.edges[-1], new.edges[-1])
    before, after = ([*use.usual_latency, *use.usual_load] for use in (old, new))
    if old is new or old.host != new.host or not np.array_equal(before, after, equal_nan=True):
        yield whole
        return
    count = min(len(old.edges), len(new.edges)) - 1
    same = np.isclose(old.values[:, :count], new.values[:, :count], _NEGLIGIBLE, equal_nan=True)
    is_same = same.all(axis=0) & (old.edges[1 : count + 1] == new.edges[1 : count + 1])
    if len(old.edges) != len(new.edges) or not is_same.all():
        first = int(np.append(is_same, False).argmin())
        yield min(old.edges[first], new.edges[first]), whole[1]


def ask_for_surveys(connection: sa.Connection, changes: Iterable[tuple[str, float, float]]) -> None:
    """Each change is of a file system, between two times."""
    due = {
        (name, block)
        for name, since, until in changes
        for block in range(
            int((since - LOOK_AHEAD) // BLOCK), int((until + LOOK_BACK) // BLOCK) + 1
        )[-_MOST_BLOCKS:]
    }
    if due:
        rows = [{"file_system": name, "block": block} for name, block in sorted(due)]
        connection.execute(surveys_due.insert(), rows)
