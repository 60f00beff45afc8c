"""Sums jobs by group and period.

The database sums the jobs that lie within one period, which is nearly all. Only those that cross
an edge or still run are fetched, and divided by time here.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import sqlalchemy as sa

from racktel.errors import ConfigError
from racktel.jobs.model import ENDED, FAILURES, RUNNING, JobFilter
from racktel.jobs.storage import finding_codes
from racktel.jobs.storage.queries import Search, unindexed
from racktel.jobs.storage.schema import TOTALS_BLOCK, TOTALS_ORDERS, TOTALS_SECONDS, jobs
from racktel.jobs.stretches import Floats

MAX_CELLS = 500_000
# A job whose end never arrived, as in an old export, must not gather hours for ever.
OVERDUE_SECONDS = 86400.0

_AT_ONCE = 2_000
_ONGOING = (RUNNING, "SUSPENDED")
_FAILED_ON_THE_NODES = ("%,failed,%", "%,out_of_memory,%")  # with no accounting to give a state
_Sql: TypeAlias = sa.ColumnElement[Any]
Cell: TypeAlias = tuple[Any, ...]  # the period's place, then the group's texts

_c, _ONE = jobs.c, sa.literal_column("1", sa.Integer)


def _hours(unit: str, count: _Sql) -> dict[str, _Sql]:
    """The first release stored none. Its jobs were given theirs, and nobody measured the use."""
    given = count * _c.runtime * (1 / 3600)
    return {
        f"{unit}_hours": sa.func.coalesce(_c[f"{unit}_hours"], given),
        f"wasted_{unit}_hours": _c[f"wasted_{unit}_hours"],
        f"unmeasured_{unit}_hours": sa.func.coalesce(_c[f"unmeasured_{unit}_hours"], given),
    }


# What a job adds, or NULL. These are spread evenly over its time,
_SPREAD = {
    **_hours("core", _c.cpus),
    **_hours("gpu", _c.gpus),
    "energy_kwh": _c.energy_kwh,
    "lost_core_hours": _c.lost_core_hours,
}
# these belong to its start and to its end,
_AT_START = {"wait": _c.wait, "started": sa.case((_c.wait.is_not(None), _ONE))}
_AT_END = {
    "failed_jobs": sa.case(
        (_c.state == "COMPLETED", sa.null()),  # most are, which spares the rest
        (_c.state.in_(sorted(FAILURES)), _ONE),
        ((_c.state == ENDED) & sa.or_(*map(_c.finding_codes.like, _FAILED_ON_THE_NODES)), _ONE),
    )
}
# and these to each period that it ran in.
_THROUGHOUT = {
    "jobs": _ONE,
    "with_energy": sa.case((_c.energy_kwh.is_not(None), _ONE)),
    "lacks_energy": sa.case((_c.lacks_energy, _ONE)),
    "simulated": sa.case((_c.simulated, _ONE)),
    "without_cpus": sa.case((_c.cpus.is_(None) & (_c.runtime > 0), _ONE)),
    "outdated": sa.case((_c.core_hours.is_(None) & (_c.cpus * _c.runtime > 0), _ONE)),
}
_ADDED = _SPREAD | _AT_START | _AT_END | _THROUGHOUT
SUMS = tuple(_ADDED)

_SUMMED = [sa.func.sum(value).label(f"sum_{name}") for name, value in _ADDED.items()]
_TIMES = _c.began, _c.latest
_WHILE_ONGOING = _c.end, _c.time_limit, _c.suspended, _c.cpus, _c.gpus
_IS_SPREAD, _IS_AT_START, _IS_AT_END, _IS_THROUGHOUT = (
    np.isin(SUMS, [*kind]) for kind in (_SPREAD, _AT_START, _AT_END, _THROUGHOUT)
)


def extent(connection: sa.Connection, now: float) -> tuple[float, float]:
    """A stretch that holds all of every job."""
    first = connection.scalar(sa.select(sa.func.min(_c.began)).where(_c.began > 0))
    lasts = [connection.scalar(sa.select(sa.func.max(column))) for column in _TIMES]
    return min(first or now, now), max(now, *(last + 1 for last in lasts if last), 0)


class Tally:
    """Of the jobs that the filter matches, whatever its dates. `keys` are names of columns.

    `has_index` says that the store has TOTALS_ORDERS. `cells` and `total` hold SUMS.
    """

    def __init__(
        self,
        connection: sa.Connection,
        filter: JobFilter,
        keys: Sequence[str],
        edges: Sequence[float],
        now: float,
        has_index: bool,
    ) -> None:
        self.cells: dict[Cell, Floats] = {}
        self.total = np.zeros(len(SUMS))
        self.unbounded = 0  # running jobs with no time limit, and no sample for a day
        self._connection, self._keys, self._edges, self._now = connection, keys, edges, now
        self._columns = [self._hidden(_c[key]).label(key) for key in keys]
        if len(edges) < 2:
            return
        search = Search(connection, replace(filter, since=None, until=None), "-start")
        self._earliest = search.earliest_start(edges[0])
        self._add_ongoing(search.unindexed)
        over: list[_Sql] = [self._hidden(_c.state) != state for state in _ONGOING]
        if "finding_codes" in keys:
            self._add_uncoded([*search.unindexed, *over])
            over.append(~finding_codes.LACKS_CODES)
        if has_index and not search.is_narrow:
            self._add_from_index([*search.unindexed, *over])
        else:
            self._add_in_one_pass(
                [*(search.where if search.is_narrow else search.unindexed), *over]
            )

    def _hidden(self, column: _Sql) -> _Sql:
        return unindexed(self._connection, column)

    def _add_in_one_pass(self, where: list[_Sql]) -> None:
        began, latest = map(self._hidden, _TIMES)
        since, until = self._edges[0], self._edges[-1]
        end = sa.literal_column(self._end_of_period(), sa.Double)
        within = (began >= since) & (began < until) & (latest <= end)
        groups = [end.label("period_end"), *self._columns]
        query = sa.select(*groups, *_SUMMED).where(*where, within)
        query = query.group_by(*groups[len(self._edges) == 2 :])  # never by a constant
        places = {edge: place for place, edge in enumerate(self._edges[1:])}
        self._add_sums([(places.get(float(end)), *rest) for end, *rest in self._rows(query)])
        # Apart, each can use an index.
        before = (began >= self._earliest) & (began < since) & (latest > since)
        beyond = (began >= since) & (began < until) & (latest > end)
        for crosses in before, beyond:
            self._add_ended(self._rows(self._singly().where(*where, crosses)))

    def _end_of_period(self) -> str:
        """SQL for the first edge after a job's start."""
        ends = [repr(float(edge)) for edge in self._edges[1:]]
        if len(ends) > 1 and self._connection.dialect.name == "postgresql":
            inner, every = (f"'{{{','.join(some)}}}'::float8[]" for some in (ends[:-1], ends))
            return f"({every})[width_bucket(jobs.began, {inner}) + 1]"

        def among(ends: list[str]) -> str:
            if not (half := len(ends) // 2):
                return ends[0]
            earlier, later = among(ends[:half]), among(ends[half:])
            return f"CASE WHEN jobs.began < {ends[half - 1]} THEN {earlier} ELSE {later} END"

        return among(ends)

    def _add_from_index(self, where: list[_Sql]) -> None:
        """Unless an index has the order, SQLite sorts to group, which takes most of the time."""
        began, latest = map(self._hidden, _TIMES)
        since, until = (
            sa.bindparam("since", type_=sa.Double),
            sa.bindparam("until", type_=sa.Double),
        )
        blocks = TOTALS_BLOCK.between(sa.bindparam("first"), sa.bindparam("last"))
        begins = [blocks, began >= since, began < until]
        sums = sa.select(*self._columns, *_SUMMED).where(*begins, latest <= until, *where)
        if self._keys:
            starts = (o[: max(map(o.index, self._keys)) + 1] for o in TOTALS_ORDERS.values())
            leading = min(starts, key=len)
            parts = sums.group_by(TOTALS_BLOCK, *(_c[key] for key in leading)).subquery()
            groups = [parts.c[key] for key in self._keys]
            sums = sa.select(*groups, *(sa.func.sum(parts.c[one.name]) for one in _SUMMED))
            sums = sums.group_by(*groups)
        crossing = self._singly().where(latest > until, *begins, *where)

        def rows(query: sa.Select[Any], since: float, until: float) -> Iterator[Any]:
            first, last = int(since / TOTALS_SECONDS), int(until / TOTALS_SECONDS)
            return self._rows(query, since=since, until=until, first=first, last=last)

        periods = [*zip(self._edges, self._edges[1:], strict=False)]
        for place, period in enumerate(periods):
            self._add_sums([(place, *row) for row in rows(sums, *period)])
        periods.append((self._earliest, self._edges[0]))
        self._add_ended(row for period in periods for row in rows(crossing, *period))

    def _add_uncoded(self, where: list[_Sql]) -> None:
        """Their findings are where SQL cannot see them."""
        at = self._keys.index("finding_codes")
        query = self._singly(_c.report).where(finding_codes.LACKS_CODES, *where)
        query = query.order_by(_c.finding_codes)  # or PostgreSQL scans the table, not the index
        self._add_ended(
            (*row[:at], finding_codes.in_report(row[-1]), *row[at + 1 : -1])
            for row in self._rows(query)
        )

    def _singly(self, *more: _Sql) -> sa.Select[Any]:
        values = (value.label(f"own_{name}") for name, value in _ADDED.items())
        return sa.select(*self._columns, *_TIMES, *values, *more)

    def _rows(self, query: sa.Select[Any], **parameters: float) -> Iterator[Any]:
        for some in self._connection.execute(query, parameters).partitions(_AT_ONCE):
            yield from some

    def _add_sums(self, rows: list[Cell]) -> None:
        width = 1 + len(self._keys)
        sums = _numbers(rows, width, len(SUMS))
        self.total += sums.sum(axis=0)
        for row, own, count in zip(rows, sums, sums[:, SUMS.index("jobs")].tolist(), strict=True):
            if count:
                self._add(row[:width], own)

    def _add(self, cell: Cell, sums: Floats) -> None:
        known = self.cells.get(cell)
        self.cells[cell] = sums if known is None else known + sums
        if len(self.cells) > MAX_CELLS:
            raise ConfigError(
                f"that makes more than {MAX_CELLS:,} rows; ask for fewer keys or a shorter time"
            )

    def _add_ended(self, rows: Iterator[Any]) -> None:
        for some in _batches(rows):
            table = _numbers(some, len(self._keys), 2 + len(SUMS))
            began, latest, values = table[:, 0], table[:, :2].max(axis=1), table[:, 2:]
            self._divide(some, began, latest, values, latest, np.zeros_like(values))

    def _add_ongoing(self, where: list[_Sql]) -> None:
        """What is stored covers a job up to its last sample. From then on it is unmeasured."""
        query = self._singly(*_WHILE_ONGOING, _c.report).where(_c.state.in_(_ONGOING), *where)
        rows = (self._with_codes(row) for row in self._rows(query))
        for some in _batches(rows):
            table = _numbers(some, len(self._keys), 2 + len(SUMS) + len(_WHILE_ONGOING))
            began, latest = table[:, 0], table[:, :2].max(axis=1)
            values = table[:, 2 : 2 + len(SUMS)]
            end, limit, suspended, cpus, gpus = table[:, 2 + len(SUMS) :].T
            due = began + limit + suspended
            is_overdue = (limit > 0) & (self._now > np.maximum(due, latest) + OVERDUE_SECONDS)
            finish = np.maximum(np.select([end > 0, is_overdue], [end, due], self._now), latest)
            is_unbounded = (limit == 0) & (end == 0) & (self._now > latest + OVERDUE_SECONDS)
            is_inside = (began < self._edges[-1]) & (finish > self._edges[0])
            self.unbounded += int((is_unbounded & is_inside).sum())
            unseen = np.zeros_like(values)
            for unit, count in ("core", cpus), ("gpu", gpus):
                given, unmeasured = (SUMS.index(f"{n}{unit}_hours") for n in ("", "unmeasured_"))
                more = count * (finish - began - suspended) / 3600 - values[:, given]
                unseen[:, given] = unseen[:, unmeasured] = np.maximum(more, 0) * (finish > latest)
            values[:, SUMS.index("without_cpus")] = cpus == 0
            self._divide(some, began, latest, values, finish, unseen)

    def _with_codes(self, row: Sequence[Any]) -> Sequence[Any]:
        """From a row that ends with the job's `report`."""
        *cells, report = row
        if report and "finding_codes" in self._keys:
            at = self._keys.index("finding_codes")
            cells[at] = cells[at] or finding_codes.in_report(report)
        return cells

    def _divide(
        self,
        rows: Sequence[Sequence[Any]],
        began: Floats,
        latest: Floats,
        values: Floats,
        finish: Floats,
        unseen: Floats,
    ) -> None:
        """`values` are of the time from `began` to `latest`; `unseen` from then to `finish`."""
        edges = np.array(self._edges)
        starts_in = np.searchsorted(edges, began, "right") - 1
        ends_in = np.maximum(np.searchsorted(edges, finish, "left") - 1, starts_in)
        first, last = np.maximum(starts_in, 0), np.minimum(ends_in, len(edges) - 2)
        counts = np.maximum(last - first + 1, 0)
        # One piece for each job and period.
        job = np.repeat(np.arange(len(rows)), counts)
        period = first[job] + np.arange(len(job)) - (np.cumsum(counts) - counts)[job]
        is_start, is_end = period == starts_in[job], period == ends_in[job]

        def share(since: Floats, until: Floats) -> Floats:
            inside = np.minimum(until, edges[period + 1]) - np.maximum(since, edges[period])
            shares: Floats = is_start.astype(np.float64)  # for a stretch of no length
            np.divide(np.maximum(inside, 0), until - since, shares, where=until > since)
            return shares

        # Accounting gives a running job's energy so far, with no time to it.
        seen_to = np.where(latest > began, latest, finish)
        weights = (
            np.outer(share(began[job], seen_to[job]), _IS_SPREAD)
            + np.outer(is_start, _IS_AT_START)
            + np.outer(is_end, _IS_AT_END)
            + _IS_THROUGHOUT
        )
        pieces = values[job] * weights + unseen[job] * share(latest[job], finish[job])[:, None]
        self.total += np.where(_IS_THROUGHOUT, values[counts > 0].sum(axis=0), pieces.sum(axis=0))
        width, groups = len(self._keys), dict[Cell, int]()
        group_of = np.array([groups.setdefault(tuple(row[:width]), len(groups)) for row in rows])
        cells, cell_of = np.unique(period * len(groups) + group_of[job], return_inverse=True)
        sums = np.stack([np.bincount(cell_of, one, len(cells)) for one in pieces.T], axis=1)
        texts = [*groups]
        for cell, own in zip(cells.tolist(), sums, strict=True):
            self._add((cell // len(groups), *texts[cell % len(groups)]), own)


def _numbers(rows: Sequence[Sequence[Any]], first: int, count: int) -> Floats:
    table = np.array([row[first:] for row in rows], np.float64).reshape(len(rows), count)
    return np.where(np.isfinite(table), table, 0.0)


def _batches(rows: Iterator[Any]) -> Iterator[list[Any]]:
    while some := [*itertools.islice(rows, _AT_ONCE)]:
        yield some
