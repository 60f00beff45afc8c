"""Finds jobs by filter without reading more of a large table than the answer needs."""

import difflib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import sqlalchemy as sa
from sqlalchemy.sql.operators import custom_op

from racktel.errors import ConfigError
from racktel.jobs.catalog import COLUMN_FIGURES, METRICS, NUMBERS
from racktel.jobs.identity import short_host, storable
from racktel.jobs.model import RUNNING, Job, JobFilter, Page, Rights
from racktel.jobs.storage import finding_codes, names
from racktel.jobs.storage.rows import job_in
from racktel.jobs.storage.schema import job_hosts, jobs

MAX_COUNT = 10_000
MAX_PAGE = 10_000
_FEW = 30_000  # rows that can be fetched through an index and sorted at once
_OWNED = ("cluster", "user", "account", "queue", "state", "name", "application")
_IN_ANY_CASE = ("cluster", "application")
_MAY_BE_NULL = ("application", "finding")
_HAS_BEGUN_RUNNING = (jobs.c.state == RUNNING) & jobs.c.start.is_not(None)

_Columns: TypeAlias = Sequence[sa.ColumnElement[Any]]
_Query: TypeAlias = "sa.Select[Any] | sa.CompoundSelect[Any]"


class _Condition(NamedTuple):
    indexed: sa.ColumnElement[bool]
    unindexed: sa.ColumnElement[bool]  # the same, spelt so that SQLite uses no index for it
    in_start_order: bool = False  # whether its index gives jobs by start


_NOTHING = _Condition(sa.false(), sa.false())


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
    """Jobs that lack the figure of the order come last, whichever its direction."""

    def __init__(self, connection: sa.Connection, filter: JobFilter, order: str) -> None:
        self._connection = connection
        self._is_sqlite = connection.dialect.name == "sqlite"
        self._filter, self._now = filter, time.time()
        name = self._ordered_by = order.removeprefix("-")
        self._descends = order.startswith("-")
        column: sa.ColumnElement[Any] = jobs.c.began if name == "start" else number_column(name)
        conditions = [*self._conditions(filter)]
        self.is_narrow = False  # whether an index of SQLite's leaves few rows; `where` uses it
        self.unindexed = [c.unindexed for c in conditions]
        driver = self._driver(conditions, name == "start") if self._is_sqlite else None
        self.where = [c.indexed if c is driver else c.unindexed for c in conditions]
        is_in_order = not driver or (driver.in_start_order and name == "start")
        self._column = column if is_in_order else self._hidden(column)

    def figure(self, name: str) -> sa.ColumnElement[Any]:
        """As of now, for any job. No index has it."""
        column, growing = number_column(name), self._growing(name)
        if self._is_sqlite:  # which would see through `unindexed`, and walk the whole of its index
            column = sa.cast(column, sa.Double)
        if growing is None:
            return column
        return sa.func.coalesce(column, sa.case((_HAS_BEGUN_RUNNING, growing)))

    def _growing(self, name: str) -> sa.ColumnElement[Any] | None:
        """Nothing is stored for a running job that only accounting knows."""
        elapsed = sa.case((jobs.c.start < self._now, self._now - jobs.c.start), else_=0.0)
        return {"runtime": elapsed, "node_hours": elapsed * jobs.c.nodes / 3600}.get(name)

    def page(self, limit: int, offset: int, total: int | None = None) -> Page:
        """Unless it is told the `total`, it counts only some way past the page."""
        if not (0 <= limit <= MAX_PAGE and 0 <= offset < 2**31):
            raise ConfigError(f"a page has at most {MAX_PAGE:,} jobs, from an offset of 0 or more")
        most = max(MAX_COUNT, offset + limit) if total is None else total
        if total is None:
            total = self.count(most + 1)
        size = total if total <= most else None
        wanted = self._keys(offset, limit, size) if offset < total else []
        return Page(by_key(self._connection, wanted), min(total, most), total > most)

    def keys(self, limit: int | None = None) -> Sequence[int]:
        if limit is not None:
            return self._keys(0, limit, None)
        return self._connection.scalars(self._sorted(jobs.c.key)).all()

    def each(self, limit: int | None) -> Iterator[Job]:
        if limit is not None and limit <= MAX_PAGE:
            return iter(by_key(self._connection, self.keys(limit)))
        query = self._sorted(*jobs.c).limit(limit).execution_options(yield_per=1000)
        return map(job_in, self._connection.execute(query).mappings())

    def count(self, most: int | None = None) -> int:
        matches = sa.select(sa.literal(1)).select_from(jobs).where(*self.where).limit(most)
        counting = sa.select(sa.func.count()).select_from(matches.subquery())
        return self._connection.scalar(counting) or 0

    def _count_having(self, name: str) -> int:
        having = replace(self._filter, ranges={name: (None, None), **self._filter.ranges})
        return Search(self._connection, having, name).count()

    def _sorted(self, *columns: sa.ColumnElement[Any]) -> sa.Select[Any]:
        """All matches in one statement. By a figure, that reads and sorts them all."""
        if self._ordered_by == "start":
            order = _directed((self._column, jobs.c.key), self._descends)
        else:
            value, key = _directed((self.figure(self._ordered_by), jobs.c.key), self._descends)
            order = [value.nulls_last(), key]
        return sa.select(*columns).where(*self.where).order_by(*order)

    def _keys(self, offset: int, limit: int, size: int | None) -> list[int]:
        """`size` is the number of matches, if known."""
        name, matches = self._ordered_by, sa.select(jobs.c.key).where(*self.where)
        figure = jobs.c.began if name == "start" else self.figure(name)
        is_planned = self.is_narrow or (self._is_sqlite and name == "start")  # by `_driver`
        if size is not None and size < _FEW and not is_planned:
            # Find them first, or the whole index of the order might be walked for a few.
            few = matches.add_columns(figure.label("value")).limit(_FEW).subquery()
            value, key = _directed((few.c.value, few.c.key), self._descends)
            query = sa.select(few.c.key).order_by(value.nulls_last(), key)
            return [*self._connection.scalars(query.limit(limit).offset(offset))]
        if name == "start":
            return self._some(matches, (self._column, jobs.c.key), offset, limit, size)
        if self.is_narrow:
            return [*self._connection.scalars(self._sorted(jobs.c.key).limit(limit).offset(offset))]
        # The figure's index has only the jobs that have it, and the others follow.
        having: _Query = matches.add_columns(self._column.label("value")).where(
            self._column.is_not(None)
        )
        if (growing := self._growing(name)) is not None:
            running = matches.add_columns(growing.label("value"))
            running = running.where(self._is_untimed(name), growing.is_not(None))
            having = sa.union_all(having, running)
        known = self._count_having(name) if offset > MAX_COUNT else None
        order: _Columns = sa.literal_column("value"), sa.literal_column("key")
        keys = self._some(having, order, offset, limit, known)
        if len(keys) == limit or (size is not None and offset + len(keys) >= size):
            return keys
        if known is None:
            is_past = offset and not keys
            known = self._count_having(name) if is_past else offset + len(keys)
        others = None if size is None else size - known
        lacking, skipped = matches.where(figure.is_(None)), max(offset - known, 0)
        return keys + self._some(lacking, [jobs.c.key], skipped, limit - len(keys), others)

    def _some(
        self, query: _Query, order: _Columns, offset: int, limit: int, size: int | None
    ) -> list[int]:
        """The last pages are read from the far end."""
        from_end = False
        if size is not None:
            limit = min(limit, size - offset)
            if from_end := offset > size // 2:
                offset = size - offset - limit
        if limit <= 0:
            return []
        query = query.order_by(*_directed(order, self._descends != from_end))
        keys = [*self._connection.scalars(query.limit(limit).offset(offset))]
        return keys[::-1] if from_end else keys

    def _is_untimed(self, name: str) -> sa.ColumnElement[bool]:
        return _HAS_BEGUN_RUNNING & self._hidden(number_column(name)).is_(None)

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

    def _word(self, word: str, rights: Rights | None) -> _Condition:
        c = jobs.c
        is_it = (c.id == word) | (c.raw_id == word) | _is_part_of(word)
        visible = [covered(rights, self._hidden)] if rights else []
        if self._connection.scalar(sa.select(sa.exists().where(is_it, *visible))):
            return _Condition(is_it, is_it)  # or job 12 would drown in the names that hold 12
        ways = [self._name_part(word), self._on_host(word)]
        for name in "user", "account", "queue", "application":
            ways.append(self._among(name, names.spellings(self._connection, c[name], word)))
        ways = [way for way in ways if way is not _NOTHING] or [_NOTHING]
        if len(ways) == 1:
            return ways[0]
        return _Condition(sa.or_(*(w.indexed for w in ways)), sa.or_(*(w.unindexed for w in ways)))

    def _among(self, name: str, texts: Sequence[str]) -> _Condition:
        column = jobs.c[name]
        if not texts:
            return _NOTHING
        return _Condition(column.in_(texts), self._hidden(column).in_(texts), len(texts) == 1)

    def _name_part(self, part: str) -> _Condition:
        if (few := names.job_names(self._connection, part)) is not None:
            return self._among("name", few)
        holds = names.holds(self._connection, part)
        return _Condition(holds, holds)

    def _on_host(self, host: str) -> _Condition:
        on_host = sa.select(job_hosts.c.job).where(job_hosts.c.host == short_host(host))
        if self._connection.scalar(on_host.limit(1)) is None:
            return _NOTHING
        return _Condition(jobs.c.key.in_(on_host), self._hidden(jobs.c.key).in_(on_host))

    def _lacks(self, name: str) -> _Condition:
        if name not in (*_OWNED, "finding"):
            raise ConfigError(f"a job cannot be without `{name[:100]}`")
        column = self._hidden(jobs.c.severity if name == "finding" else jobs.c[name])
        lacks = column.is_(None) if name == "finding" else column.is_(None) | (column == "")
        return _Condition(lacks, lacks) if name in _MAY_BE_NULL else self._among(name, [""])

    def _range(self, name: str, low: float | None, high: float | None) -> _Condition:
        within = _between(number_column(name), low, high)
        if (growing := self._growing(name)) is not None:
            within |= self._is_untimed(name) & _between(growing, low, high)
        if not self._is_sqlite:
            return _Condition(within, within)
        return _Condition(within, _between(self.figure(name), low, high))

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
                if name in _IN_ANY_CASE:
                    texts = names.spellings(self._connection, c[name], text)
                elif filter.any_case and name in ("user", "account", "queue"):
                    texts = names.best_spellings(self._connection, c[name], text)
                yield self._among(name, texts)
        if text := storable(filter.name_part):
            yield self._name_part(text)
        yield from (self._word(storable(word), rights) for word in filter.words)
        yield from map(self._lacks, filter.lacking)
        if text := storable(filter.id):
            either = (c.id == text) | (c.raw_id == text)
            yield _Condition(either, either)
        if text := storable(filter.parts_of):
            yield _Condition(_is_part_of(text), _is_part_of(text))
        if filter.host:
            yield self._on_host(filter.host)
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
            yield self._range(name, low, high)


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


def _is_part_of(whole: str) -> sa.ColumnElement[bool]:
    parts = sa.or_(*(jobs.c.id.startswith(whole + mark, autoescape=True) for mark in "_+"))
    # LIKE uses no index. This range holds the parts in any collation.
    return jobs.c.id.between(whole, f"{whole}z") & parts


def _directed(columns: _Columns, descends: bool) -> list[sa.UnaryExpression[Any]]:
    return [column.desc() if descends else column.asc() for column in columns]
