"""Makes a report's rows from the sums: their keys, the period before, utilisation and order."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import tzinfo
from itertools import product
from typing import TypeAlias

import numpy as np
import sqlalchemy as sa

from racktel.errors import ConfigError
from racktel.jobs.model import WELL_COVERED, JobFilter
from racktel.jobs.periods import LAST_MOMENT, Calendar, start_of_previous
from racktel.jobs.storage import finding_codes, tally
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.utilisation import Place, Supply, recorded_clusters
from racktel.jobs.stretches import Floats
from racktel.jobs.totals import FIGURES, KEYS, PERIODS, PREVIOUS, UTILISATION, Report, Row
from racktel.jobs.units import counted

_Key: TypeAlias = tuple[str, ...]
_COLUMNS = {"finding": "finding_codes"}
_ANY_CASE = ("cluster", "application")
_CORE_HOURS = tally.SUMS.index("core_hours")
_NOTHING = np.zeros(len(tally.SUMS))


@dataclass
class _Sum:
    sums: Floats = field(default_factory=_NOTHING.copy)
    places: set[Place] = field(default_factory=set)  # whose hours it had, or might have had


def report(
    database: Database,
    filter: JobFilter,
    by: Sequence[str],
    order: str,
    zone: tzinfo | None,
    compare: bool,
    now: float,
) -> Report:
    by = tuple(dict.fromkeys(by))
    _check(filter, by, order, compare)
    with database.snapshot() as connection:
        has_index = database.is_sqlite and database.is_current
        maker = _Maker(connection, filter, by, zone, now, has_index)
        rows, total = maker.rows(compare)
    _sort(rows, by, order)
    return Report(by, rows, total, filter.since, filter.until, [*maker.notes])


def _check(filter: JobFilter, by: Sequence[str], order: str, compare: bool) -> None:
    for key in by:
        _check_name(key, KEYS, "key")
    periods = [key for key in by if key in PERIODS]
    if len(periods) > 1:
        raise ConfigError(f"a report is by one period, not by both {periods[0]} and {periods[1]}")
    figures = [*FIGURES, *UTILISATION]
    figures += [PREVIOUS + name for name in figures if compare]
    if order:
        _check_name(order.removeprefix("-"), [*by, *figures], "column")
    if compare and not periods and filter.since is None:
        raise ConfigError("a comparison needs a start (`since`), or a key day, week or month")
    if filter.since is not None and filter.until is not None and filter.since >= filter.until:
        raise ConfigError("`since` must be before `until`")


def _check_name(name: str, known: Sequence[str], what: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(name[:100], known, 1)
        hint = f"did you mean `{close[0]}`?" if close else f"there are {', '.join(known)}"
        raise ConfigError(f"a report has no {what} `{name[:100]}`; {hint}")


class _Maker:
    def __init__(
        self,
        connection: sa.Connection,
        filter: JobFilter,
        by: Sequence[str],
        zone: tzinfo | None,
        now: float,
        has_index: bool,
    ) -> None:
        self.notes: list[str] = []
        self._connection, self._filter, self._by = connection, filter, by
        self._zone, self._now, self._has_index = zone, now, has_index
        self._period = next((key for key in by if key in PERIODS), "")
        self._calendar = Calendar(self._period, zone) if self._period else None
        self._extent = tally.extent(connection, now)
        self._clusters = recorded_clusters(connection, filter, by)
        self._spellings: dict[tuple[str, str], str] = {}

    def rows(self, compare: bool) -> tuple[list[Row], Row]:
        since, until = self._filter.since, self._filter.until
        first = _on_the_calendar(self._extent[0] if since is None else since)
        edges = self._edges(first, _on_the_calendar(self._extent[1] if until is None else until))
        rows, total, found = self._totals(edges)
        self.notes += _doubts(found)
        if self._clusters and any(row["utilisation"] is None for row in (total, *rows.values())):
            self.notes.append(
                "Utilisation is given only where the scheduler's state was recorded "
                f"for {WELL_COVERED:.0%} of the time."
            )
        if not (rows or self._by):
            rows[()] = dict(total)
        if compare:
            before: dict[_Key, Row] = {}
            if self._calendar:
                before = self._periods_before(self._calendar, rows, edges)
            if since is not None:
                last = max(_on_the_calendar(self._now if until is None else until), first)
                earlier = [start_of_previous(first, last, self._zone), first]
                stretch, previous_total, _ = self._totals(earlier)
                before = before if self._calendar else stretch
                total |= _as_previous(previous_total)
            else:
                total |= _as_previous(dict.fromkeys(total))
            nothing = self._figures(_Sum(), None)
            rows = {
                key: rows.get(key, nothing) | _as_previous(before.get(key, nothing))
                for key in rows.keys() | before.keys()
            }
        return [dict(zip(self._by, key, strict=True)) | row for key, row in rows.items()], total

    def _edges(self, since: float, until: float) -> list[float]:
        if self._calendar and not self._clusters:  # no row can come of the time beyond the jobs
            since = max(since, self._calendar.start(_on_the_calendar(self._extent[0])))
        until = min(until, max(self._extent[1], since + 1))
        if since >= until:
            return [since]
        return self._calendar.edges(since, until) if self._calendar else [since, until]

    def _periods_before(
        self, calendar: Calendar, rows: dict[_Key, Row], edges: list[float]
    ) -> dict[_Key, Row]:
        """By the key of the row that each stands beside. Each is whole, whatever the dates cut."""
        starts = [calendar.start(edges[0], later) for later in (-1, 0, 1)]
        whole = self._totals(starts)[0]
        labels = [calendar.label(start) for start in (starts[0], *edges[:-1])]
        following, at = dict(zip(labels, labels[1:], strict=False)), self._by.index(self._period)
        return {
            (*key[:at], following[key[at]], *key[at + 1 :]): row
            for key, row in (rows | whole).items()
            if key[at] in following
        }

    def _totals(self, edges: list[float]) -> tuple[dict[_Key, Row], Row, tally.Tally]:
        """The rows, the total, and what they are made of."""
        keys = [key for key in self._by if key not in PERIODS]
        keys += ["cluster"] if self._clusters and "cluster" not in keys else []
        columns = [_COLUMNS.get(key, key) for key in keys]
        found = tally.Tally(
            self._connection, self._filter, columns, edges, self._now, self._has_index
        )
        labels = [self._calendar.label(edge) if self._calendar else "" for edge in edges]
        supply = whole = None
        if self._clusters:
            arguments = self._connection, self._filter, self._clusters
            supply = Supply(*arguments, edges, self._now, "queue" in keys)
            whole = Supply(*arguments, [edges[0], edges[-1]], self._now, False)
        rows: dict[_Key, _Sum] = {}
        total = _Sum(found.total, set(whole.hours if whole else ()))
        # The largest first, so that a name is spelt as most of its jobs spell it.
        for (period, *texts), sums in sorted(found.cells.items(), key=lambda c: -c[1][_CORE_HOURS]):
            own = dict(zip(keys, texts, strict=True)) | {self._period: labels[period]}
            for key in self._keys_of(own):
                row = rows.get(key) or rows.setdefault(key, _Sum())
                row.sums += sums
                if supply and whole and sums[_CORE_HOURS]:
                    queue = own.get("queue", self._filter.queue)
                    row.places.add(supply.place_of(period, own["cluster"], queue))
                    total.places.add(whole.place_of(0, own["cluster"], self._filter.queue))
        for place in supply.hours if supply else ():  # an idle queue or period has a row too
            own = {self._period: labels[place[0]], "cluster": place[1], "queue": place[2]}
            for key in self._keys_of(own):
                rows.setdefault(key, _Sum()).places.add(place)
        figures = {key: self._figures(row, supply) for key, row in rows.items()}
        return figures, self._figures(total, whole), found

    def _keys_of(self, texts: dict[str, str]) -> Iterable[_Key]:
        """Jobs with several findings are in the row of each."""
        parts = []
        for key in self._by:
            text = texts[key] or ""
            if key in _ANY_CASE:
                text = self._spellings.setdefault((key, text.lower()), text)
            parts.append((finding_codes.split(text) or [""]) if key == "finding" else [text])
        return product(*parts)

    def _figures(self, row: _Sum, supply: Supply | None) -> Row:
        sums = dict(zip(tally.SUMS, row.sums.tolist(), strict=True))
        wait = sums["wait"] / 3600
        figures: Row = sums | {
            "jobs": round(sums["jobs"]),
            "failed_jobs": round(sums["failed_jobs"]),
            "energy_kwh": sums["energy_kwh"] if sums["with_energy"] else None,
            "jobs_with_energy": round(sums["with_energy"]),
            "wait_hours": wait,
            "mean_wait_hours": wait / sums["started"] if sums["started"] else None,
        }
        cores, gpus = (supply and supply.total(row.places)) or (None, None)
        figures |= {
            "available_core_hours": cores,
            "utilisation": sums["core_hours"] / cores if cores else None,
            "available_gpu_hours": gpus,
            "gpu_utilisation": sums["gpu_hours"] / gpus if gpus else None,
        }
        names = (*FIGURES, *UTILISATION) if self._clusters else FIGURES
        return {name: figures[name] and round(figures[name], 9) for name in names}


def _on_the_calendar(moment: float) -> float:
    return min(max(moment, 1.0), LAST_MOMENT)


def _as_previous(row: Row) -> Row:
    return {PREVIOUS + name: value for name, value in row.items()}


def _doubts(found: tally.Tally) -> Iterator[str]:
    sums = dict(zip(tally.SUMS, found.total.tolist(), strict=True), unbounded=found.unbounded)

    def some(name: str) -> str:
        return f"{sums[name]:,.0f} of {counted(round(sums['jobs']), 'job')}"

    if sums["simulated"]:
        yield f"Simulated: {some('simulated')}."
    if 0 < sums["with_energy"] < sums["jobs"]:
        yield f"Energy is known for {some('with_energy')}."
    if sums["lacks_energy"]:
        yield f"Energy covers only a part of the run for {some('lacks_energy')}."
    if sums["without_cpus"]:
        yield f"The number of CPUs is unknown for {some('without_cpus')}, which add no core hours."
    if sums["unbounded"]:
        yield (
            f"Counted up to now with no time limit and no recent sample: {some('unbounded')}. "
            "If they have ended (`racktel jobs list --state running`), import newer accounting."
        )
    if sums["outdated"]:
        yield (
            f"An earlier release stored {some('outdated')}. Their hours count as unmeasured "
            "until `racktel jobs reanalyse --outdated` has run."
        )


def _sort(rows: list[Row], by: Sequence[str], order: str) -> None:
    rows.sort(key=lambda row: [row[key] for key in by])
    periods = [key for key in by if key in PERIODS]
    for one in [order] if order else ["-core_hours", *periods]:
        name = one.removeprefix("-")
        known = [row for row in rows if row.get(name) is not None]
        known.sort(key=lambda row: row[name], reverse=one != name)
        rows[:] = known + [row for row in rows if row.get(name) is None]
