"""Finds jobs by filter without reading more of a large table than the answer needs."""

import difflib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa
from sqlalchemy.sql.operators import custom_op

from racktel.errors import ConfigError
from racktel.jobs.catalog import COLUMN_FIGURES, METRICS, NUMBERS
from racktel.jobs.identity import short_host, storable
from racktel.jobs.model import RUNNING, Histogram, Job, JobFilter, Page, Rights
from racktel.jobs.storage import finding_codes
from racktel.jobs.storage.rows import job_in
from racktel.jobs.storage.schema import job_hosts, jobs

MAX_COUNT = 10_000
MAX_PAGE = 10_000
HISTOGRAM_JOBS = 5_000
_FEW = 30_000  # rows that can be fetched through an index and sorted at once
_BINS = 20
_OWNED = ("cluster", "user", "account", "queue", "state", "name", "application")
_IN_ANY_CASE = ("cluster", "application")


class _Condition(NamedTuple):
    indexed: sa.ColumnElement[bool]
    unindexed: sa.ColumnElement[bool]  # the same, spelt so that SQLite uses no index for it
    in_start_order: bool = False  # whether its index gives jobs by start


def number_column(name: str) -> sa.ColumnElement[Any]:
    if name not in NUMBERS:
        close = difflib.get_close_matches(name[:100], NUMBERS, 1)
        hint = f"did you mean `{close[0]}`?" if close else f"there are {', '.join(NUMBERS)}"
        raise ConfigError(f"there is no metric `{name[:100]}`; {hint}")
    if name in METRICS and name not in COLUMN_FIGURES:
        figure: sa.ColumnElement[Any] = jobs.c.figures[name].as_float()
        return figure
    return jobs.c[name]


def unindexed(connection: sa.Connection, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    """The column, spelt so that SQLite chooses no index by it."""
    if connection.dialect.name != "sqlite":
        return column
    return sa.UnaryExpression(column, operator=custom_op("+"), type_=column.type)


class Search:
    def __init__(self, connection: sa.Connection, filter: JobFilter, order: str) -> None:
        self._connection = connection
        self._is_sqlite = connection.dialect.name == "sqlite"
        self._filter = filter
        name = self._ordered_by = order.removeprefix("-")
        column: sa.ColumnElement[Any] = jobs.c.began if name == "start" else number_column(name)
        conditions = [*self._conditions(filter)]
        self.is_narrow = False  # whether an index of SQLite's leaves few rows; `where` uses it
        self.unindexed = [c.unindexed for c in conditions]
        driver = self._driver(conditions, name == "start") if self._is_sqlite else None
        self.where = [c.indexed if c is driver else c.unindexed for c in conditions]
        if driver and not (driver.in_start_order and name == "start"):
            column = self._hidden(column)
        if name != "start":
            self.where.append(column.is_not(None))
        self._order = [c.desc() if order.startswith("-") else c for c in (column, jobs.c.key)]

    def page(self, limit: int, offset: int) -> Page:
        if not (0 <= limit <= MAX_PAGE and 0 <= offset < 2**31):
            raise ConfigError(f"a page has at most {MAX_PAGE:,} jobs, from an offset of 0 or more")
        most = max(MAX_COUNT, offset + limit)
        if self._ordered_by == "start":  # one pass gives both the count and the page
            keys = self.keys(most + 1)
            wanted = keys[offset : offset + limit]
        else:  # rows lie in the order of their starts, so counting in that order is far quicker
            ranges = {self._ordered_by: (None, None), **self._filter.ranges}
            counting = Search(self._connection, replace(self._filter, ranges=ranges), "-start")
            keys = counting.keys(most + 1)
            query = self._select(jobs.c.key)
            if len(keys) <= MAX_COUNT:  # these are all, so do not search for them again
                query = sa.select(jobs.c.key).where(jobs.c.key.in_(keys)).order_by(*self._order)
            wanted = self._connection.scalars(query.limit(limit).offset(offset)).all()
        return Page(by_key(self._connection, wanted), min(len(keys), most), len(keys) > most)

    def keys(self, limit: int | None = None) -> Sequence[int]:
        return self._connection.scalars(self._select(jobs.c.key).limit(limit)).all()

    def each(self, limit: int | None) -> Iterator[Job]:
        query = self._select(*jobs.c).limit(limit).execution_options(yield_per=1000)
        return map(job_in, self._connection.execute(query).mappings())

    def histograms(self, names: list[str]) -> list[Histogram]:
        query = self._select(*map(number_column, names)).limit(HISTOGRAM_JOBS)
        rows = [tuple(row) for row in self._connection.execute(query)]
        table = np.array(rows, np.float64).reshape(-1, len(names))
        columns = ((name, v[np.isfinite(v)]) for name, v in zip(names, table.T, strict=True))
        return [_histogram(name, values) for name, values in columns if len(values)]

    def _select(self, *columns: sa.ColumnElement[Any]) -> sa.Select[Any]:
        return sa.select(*columns).where(*self.where).order_by(*self._order)

    def _driver(self, conditions: list[_Condition], by_start: bool) -> _Condition | None:
        """SQLite keeps no statistics on values, so count what each condition leaves.

        A narrow one is fetched and sorted. If all are wide, reading in the order asked for
        soon fills a page.
        """
        counts = []
        for condition in conditions:
            matches = sa.select(sa.literal(1)).select_from(jobs).where(condition.indexed)
            query = sa.select(sa.func.count()).select_from(matches.limit(_FEW).subquery())
            counts.append(self._connection.scalar(query) or 0)
        if counts and min(counts) < _FEW:
            self.is_narrow = True
            return conditions[counts.index(min(counts))]
        ordered = [c for c in conditions if c.in_start_order and by_start]
        return min(ordered, key=self._reach) if len(ordered) > 1 else next(iter(ordered), None)

    def _reach(self, condition: _Condition) -> float:
        """How far back its newest matches go: the further, the rarer they are."""
        query = sa.select(jobs.c.began).where(condition.indexed).order_by(jobs.c.began.desc())
        return self._connection.scalar(query.offset(_FEW - 1).limit(1)) or 0.0

    def _hidden(self, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
        return unindexed(self._connection, column)

    def earliest_start(self, since: float) -> float:
        """Of any job that was running at `since`. It turns dates into a range of one index."""
        runtime, began = jobs.c.runtime, jobs.c.began
        longest = self._connection.scalar(sa.select(sa.func.max(runtime)).where(runtime >= 0))
        paused = jobs.c.suspended
        pause = self._connection.scalar(sa.select(sa.func.max(paused)).where(paused >= 0))
        oldest = self._connection.scalar(
            sa.select(sa.func.min(began)).where(jobs.c.state == RUNNING)
        )
        return float(min(since - (longest or 0) - (pause or 0) - 1, oldest or since))

    def _spellings(self, column: sa.ColumnElement[str], text: str) -> list[str]:
        """Of a cluster's or an application's name. There are few, so it steps through the index."""
        is_there = sa.select(sa.exists().where(column == text))
        if column is jobs.c.application and self._connection.scalar(is_there):
            return [text]  # with every user's own programs, these can be many after all
        names, following = [""], sa.select(sa.func.min(column))
        while name := self._connection.scalar(following.where(column > names[-1])):
            names.append(name)
        return [name for name in names if name.lower() == text.lower()] or [text]

    def _conditions(self, filter: JobFilter) -> Iterator[_Condition]:
        c, hidden = jobs.c, self._hidden
        if rights := filter.rights:
            by_name_alone = rights.uid is None and not rights.accounts
            yield _Condition(
                covered(rights, lambda column: column), covered(rights, hidden), by_name_alone
            )
        if filter.since is not None or filter.until is not None:
            earliest = None if filter.since is None else self.earliest_start(filter.since)
            latest = None if filter.until is None else math.nextafter(filter.until, 0)
            yield _Condition(
                _between(c.began, earliest, latest),
                _between(hidden(c.began), earliest, latest),
                True,
            )
        for name in _OWNED:
            if text := storable(getattr(filter, name)):
                texts = [text.upper() if name == "state" else text]
                texts = self._spellings(c[name], text) if name in _IN_ANY_CASE else texts
                yield _Condition(c[name].in_(texts), hidden(c[name]).in_(texts), len(texts) == 1)
        if text := storable(filter.id):
            either = (c.id == text) | (c.raw_id == text)
            yield _Condition(either, either)
        if text := storable(filter.parts_of):
            parts = sa.or_(*(c.id.startswith(text + mark, autoescape=True) for mark in "_+"))
            # LIKE uses no index. This range holds the parts in any collation.
            yield _Condition(c.id.between(text, f"{text}z") & parts, parts)
        if filter.host:
            on_host = sa.select(job_hosts.c.job).where(job_hosts.c.host == short_host(filter.host))
            yield _Condition(c.key.in_(on_host), hidden(c.key).in_(on_host))
        if filter.since is not None:
            yield _Condition(
                (c.latest >= filter.since) | (c.state == RUNNING),
                (hidden(c.latest) >= filter.since) | (hidden(c.state) == RUNNING),
            )
        if filter.with_findings:
            yield _Condition(c.severity > 0, hidden(c.severity) > 0)
        if text := storable(filter.finding):
            has = finding_codes.having(self._connection, text)
            yield _Condition(
                finding_codes.HAS_FINDINGS & has,
                hidden(c.severity).is_not(None) & has,
            )
        for name, (low, high) in filter.ranges.items():
            column = number_column(name)
            yield _Condition(_between(column, low, high), _between(hidden(column), low, high))


def by_key(connection: sa.Connection, keys: Sequence[int]) -> list[Job]:
    rows = connection.execute(jobs.select().where(jobs.c.key.in_(keys))).mappings()
    found = {row["key"]: job_in(row) for row in rows}
    return [found[key] for key in keys if key in found]


def covered(
    rights: Rights, spelt: Callable[[sa.ColumnElement[Any]], sa.ColumnElement[Any]]
) -> sa.ColumnElement[bool]:
    """`Rights.covers` in SQL."""
    user, uid, account = spelt(jobs.c.user), spelt(jobs.c.uid), spelt(jobs.c.account)
    ways = [user == storable(rights.user)] if rights.user else []
    if rights.uid is not None:
        ways.append((user == "") & (uid == rights.uid) if rights.user else uid == rights.uid)
    if accounts := [storable(name) for name in rights.accounts if name]:
        ways.append(account.in_(accounts))
    return sa.or_(sa.false(), *ways)


def _between(
    column: sa.ColumnElement[Any], low: float | None, high: float | None
) -> sa.ColumnElement[bool]:
    bounds = [] if low is None else [column >= sa.literal(float(low))]
    bounds += [] if high is None else [column <= sa.literal(float(high))]
    return sa.and_(*bounds) if bounds else column.is_not(None)


def _histogram(name: str, values: np.ndarray[Any, Any]) -> Histogram:
    low, high = float(values.min()), float(values.max())
    logarithmic = name in ("runtime", "nodes", "wait", "node_hours") and high > 50 * max(low, 1)
    if logarithmic:
        edges = 2.0 ** np.arange(np.floor(np.log2(max(low, 1))), np.floor(np.log2(high)) + 2)
    elif name == "nodes":
        step = (high - low) // _BINS + 1
        edges = np.arange(low, high + step + 0.5, step)
    else:
        edges = np.linspace(low, max(high, low + max(abs(low), 1) * 1e-3), _BINS + 1)
    counts, _ = np.histogram(np.maximum(values, edges[0]), edges)
    return Histogram(NUMBERS[name], edges.tolist(), counts.tolist(), logarithmic)
