"""Counts all jobs of a search into bins, in one pass and with no Python object for a job."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray
from sqlalchemy.sql import visitors

from racktel.jobs.catalog import NUMBERS
from racktel.jobs.model import Histogram, JobFilter
from racktel.jobs.storage.bins import Bins, bins_of
from racktel.jobs.storage.queries import Search
from racktel.jobs.storage.schema import SURVEYED, jobs

_Sql: TypeAlias = sa.ColumnElement[Any]
_Counts: TypeAlias = dict[str, NDArray[np.int64]]


def count(
    connection: sa.Connection, search: Search, filter: JobFilter, names: Sequence[str] = ()
) -> tuple[int, list[Histogram]]:
    """How many jobs match; and run time, nodes, wait, the filter's ranges and `names`."""
    figures = {n: search.figure(n) for n in ("runtime", "nodes", "wait", *filter.ranges, *names)}
    bins = {name: bins_of(name, *filter.ranges.get(name, ())) for name in figures}
    counts = {name: np.zeros(len(one.edges) - 1, np.int64) for name, one in bins.items()}
    add = _add_from_sqlite if connection.dialect.name == "sqlite" else _add_from_postgres
    total = add(connection, search, figures, bins, counts)
    return total, [_trimmed(name, bins[name], own) for name, own in counts.items() if own.any()]


def _add_from_postgres(
    connection: sa.Connection,
    search: Search,
    figures: dict[str, _Sql],
    bins: dict[str, Bins],
    counts: _Counts,
) -> int:
    places = []
    for name, figure in figures.items():
        inner = ",".join(map(repr, bins[name].edges[1:-1]))
        edges: _Sql = sa.literal_column(f"'{{{inner}}}'::float8[]")
        places.append(sa.func.width_bucket(sa.cast(figure, sa.Double), edges).label(f"in_{name}"))
    query = sa.select(sa.func.count(), *places).where(*search.where).group_by(*places)
    rows = [tuple(row) for row in connection.execute(query)]
    sizes, *columns = np.array(rows, np.float64).reshape(-1, 1 + len(places)).T
    for own, column in zip(counts.values(), columns, strict=True):
        is_known = ~np.isnan(column)
        np.add.at(own, column[is_known].astype(np.int64), sizes[is_known].astype(np.int64))
    return int(sizes.sum())


def _add_from_sqlite(
    connection: sa.Connection,
    search: Search,
    figures: dict[str, _Sql],
    bins: dict[str, Bins],
    counts: _Counts,
) -> int:
    """SQLite sorts to group, which is slow. So it joins whole numbers into text, for numpy."""
    where = search.where if search.is_narrow else search.unindexed
    # The index that has all these columns is in the order of nodes, so that group costs nothing.
    by_nodes = not search.is_narrow and _columns_in(*where, *figures.values()) <= {*SURVEYED, "key"}
    whole = {name for name in figures if all(edge.is_integer() for edge in bins[name].edges)}
    joined = {
        name: sa.cast(figure, sa.Integer) if name in whole else _place(figure, bins[name].edges)
        for name, figure in figures.items()
        if not (by_nodes and name == "nodes")
    }
    query = sa.select(sa.func.count(), *map(sa.func.group_concat, joined.values())).where(*where)
    if by_nodes:
        query = query.add_columns(jobs.c.nodes).group_by(jobs.c.nodes)
    total = 0
    for size, *texts in connection.execute(query):
        total += size
        if by_nodes and (nodes := texts.pop()) is not None:
            counts["nodes"][np.searchsorted(bins["nodes"].edges[1:-1], nodes, "right")] += size
        for name, text in zip(joined, texts, strict=True):
            numbers = np.fromstring(text or "", np.int64, sep=",")
            if name in whole:
                inner = np.array(bins[name].edges[1:-1], np.int64)
                numbers = np.searchsorted(inner, numbers, "right")
            counts[name] += np.bincount(numbers, minlength=len(counts[name]))
    return total


def _place(figure: _Sql, edges: list[float]) -> _Sql:
    """The number of its bin, by halving."""

    def among(first: int, end: int) -> _Sql:
        if end - first == 1:
            return sa.literal_column(str(first))
        half = (first + end) // 2
        return sa.case((figure < edges[half], among(first, half)), else_=among(half, end))

    return sa.case((figure.is_not(None), among(0, len(edges) - 1)))


def _columns_in(*clauses: _Sql) -> set[str]:
    parts = (part for clause in clauses for part in visitors.iterate(clause))
    return {part.name for part in parts if isinstance(part, sa.Column) and part.table is jobs}


def _trimmed(name: str, bins: Bins, counts: NDArray[np.int64]) -> Histogram:
    first, last = np.flatnonzero(counts)[[0, -1]]
    edges, kept = bins.edges[first : last + 2], counts[first : last + 1].tolist()
    return Histogram(NUMBERS[name], edges, kept, bins.logarithmic)
