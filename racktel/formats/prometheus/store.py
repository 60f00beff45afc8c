"""The latest value of every series, for scraping. Updates and scrapes work on arrays."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from racktel.caching import BoundedCache
from racktel.component import Rejected
from racktel.component.contenders import NameSource
from racktel.component.passing_names import PassingNames, kin_of
from racktel.component.senders import holder_of, sender_of
from racktel.component.stats import Stats
from racktel.formats.labels import Labeller, Labels, MappingSettings, ResourceLabels
from racktel.formats.prometheus import text
from racktel.formats.prometheus.deltas import Deltas, SeenDeltas
from racktel.formats.prometheus.exemplars import Exemplars
from racktel.formats.prometheus.exposition import Exposition
from racktel.formats.prometheus.line_plan import LinePlans, SampleLines
from racktel.formats.prometheus.shares import Author, Shares
from racktel.formats.samples import info_layout
from racktel.model.batch import Batch
from racktel.model.layout import Frame, Layout
from racktel.model.resource import Resource
from racktel.model.signal import Signal
from racktel.model.template import Indices, Words
from racktel.model.varying import Varying, rests_of, steadied, steady_frame
from racktel.system.turns import Steps, finish

# Labels can be of any length, so a limit on series alone would not bound memory or a scrape.
_TEXT_PER_SERIES = 1024
_LEAST_TEXT = 64 * 2**20
_BYTES_PER_TABLE, _BYTES_PER_ROW = 6000, 120  # beside their text
_TABLES_PER_STEP = 200
_CLOCK_SLACK_NS = 10**9
_COLUMNS: dict[str, Any] = {
    "id": np.int64,  # hash of the head and the type; rows are sorted by it
    "born": np.int64,  # order of arrival, which keeps a histogram's lines together
    "head": object,
    "family": object,
    "value": np.float64,
    "time": np.uint64,
    "seen": np.float64,  # our own clock, for expiry; -inf once ended
}


class _Table:
    """The series that share one set of resource labels."""

    def __init__(self, labels: Labels, author: Author, with_exemplars: bool) -> None:
        self.labels = labels
        self.author = author
        self.user: int | None = None  # who brought most of its series
        self.deltas = SeenDeltas()
        # Of the last data that was not the newest: its time, when it came, and the newest time.
        self._behind = 0, 0.0, 0
        self.middle = text.line_middle(labels)
        self.columns: dict[str, NDArray[Any]] = {n: np.empty(0, t) for n, t in _COLUMNS.items()}
        if with_exemplars:
            self.columns["exemplar"] = np.empty(0, object)  # the end of its line
        self.rows: WeakKeyDictionary[SampleLines, Indices] = WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self.columns["id"])

    def text_size(self, heads: NDArray[Any]) -> int:
        return sum(map(len, heads.tolist())) + len(heads) * len(self.middle)

    def find(self, lines: SampleLines) -> Indices:
        """The row of each line, or -1."""
        ids = self.columns["id"]
        if not len(ids):
            return np.full(len(lines.ids), -1, np.intp)
        rows = np.minimum(np.searchsorted(ids, lines.ids), len(ids) - 1)
        return np.where(ids[rows] == lines.ids, rows, -1)

    def insert(self, lines: SampleLines, new: Indices, births: int) -> None:
        order = np.argsort(lines.ids[new])
        new = new[order]
        places = np.searchsorted(self.columns["id"], lines.ids[new])
        added: dict[str, Any] = {
            "id": lines.ids[new],
            "born": births + order,
            "seen": -np.inf,
            "exemplar": b"\n",
        }
        added |= {"head": lines.heads[new], "family": lines.families[new], "value": 0, "time": 0}
        self.columns = {n: np.insert(c, places, added[n]) for n, c in self.columns.items()}
        self.rows.clear()

    def note_exemplars(self, rows: Indices, found: Exemplars) -> None:
        """A line shows one, the last to come. `rows` has the row of each sample, or -1."""
        newest = {row: at for at, row in enumerate(rows[found.samples].tolist()) if row >= 0}
        values, times = found.values.tolist(), found.times.tolist()
        for row, at in newest.items():
            if text.takes_exemplars(self.columns["family"][row]):
                ending = text.exemplar_text(found.pairs(at), values[at], times[at])
                self.columns["exemplar"][row] = ending

    def keep(self, wanted: NDArray[np.bool_]) -> None:
        self.columns = {name: column[wanted] for name, column in self.columns.items()}
        self.rows.clear()

    def oldest(self, share: float) -> NDArray[np.bool_]:
        """At most that share of the rows, and never all. No histogram is left in part."""
        born, families = self.columns["born"], self.columns["family"]
        edge = np.argsort(born)[min(max(int(share * len(self)), 0), len(self) - 1)]
        wanted: NDArray[np.bool_] = born < born[edge]
        if families[edge].type in ("histogram", "summary"):
            wanted &= np.array([family != families[edge] for family in families.tolist()])
        return wanted

    def follow_clock(self, times: Words, known: Words, now: float) -> bool:
        """For data older than what is served: whether its sender's clock has been set back.

        It has if what is served is from the future, or if old data keeps coming at the pace of a
        clock. A backlog comes faster, a repeat does not advance, and between two stragglers their
        series have moved on.
        """
        newest = int(times.max())
        before, came_at, served = self._behind
        self._behind = newest, now, int(self.columns["time"].max())
        advance = (newest - before) / 1e9 if int(known.max()) <= served else 0
        was_ahead = int(known.max()) > time.time_ns() + _CLOCK_SLACK_NS >= newest
        if not (was_ahead or (before and 0 < advance <= 2 * (now - came_at))):
            return False
        self.columns["time"][self.columns["time"] > times.min()] = 0
        self._behind = 0, 0.0, 0
        return True


class _Arrival(NamedTuple):
    """One part of a batch, and what has been refused of the whole."""

    author: Author
    user: int | None
    sender: str
    origin: Mapping[str, str]
    now: float
    refused: list[Rejected]


class SeriesStore:
    def __init__(
        self,
        labeller: Labeller,
        stats: Stats,
        expiry: float,
        max_series: int,
        exemplars: bool = False,
    ) -> None:
        self._with_exemplars = exemplars
        self._labeller = labeller
        self._stats = stats
        self._expiry = expiry
        self._series = Shares(max_series)
        self._text = Shares(max(max_series * _TEXT_PER_SERIES, _LEAST_TEXT))
        self._plans = LinePlans(labeller)
        self._info: BoundedCache[Labels, Layout] = BoundedCache(128 * 2**20)
        self._tables: dict[Labels, _Table] = {}
        self._owned: dict[Author, dict[Labels, None]] = {}  # oldest first
        self._passing: PassingNames[_Table] = PassingNames()
        self._expositions: dict[bool, Exposition] = {}  # by whether it is OpenMetrics
        self._changes = 0
        self._expired_at = self._rendered_at = 0.0
        self._births = 0

    @property
    def series(self) -> int:
        return self._series.used

    def update(self, batch: Batch, now: float) -> Rejected | None:
        """Returns what there was no room for, or could not be served."""
        if now - self._expired_at > self._expiry:  # the owner normally does it sooner, in steps
            finish(self.expire(now))
        refused: list[Rejected] = []
        for resource, chunk in batch.parts:
            author = holder_of(resource, batch.origin)
            arrival = _Arrival(
                author, resource.user, sender_of(resource, batch.origin), batch.origin, now, refused
            )
            self._update(resource, steadied(chunk), arrival)
        for table, why in self._passing.over_memory(now):
            self._give_up(table, why)
        return Rejected(sum(r.items for r in refused), refused[-1].message) if refused else None

    def _update(self, resource: Resource, chunk: Frame | Varying, arrival: _Arrival) -> None:
        labels, frame = self._labeller.of_resource(resource), steady_frame(chunk)
        lost = self._record(labels, frame, rests_of(chunk), arrival)
        for (reason, why), points in lost.items():
            self._stats.drop(reason, Signal.METRICS, points, why, arrival.sender)
            arrival.refused.append(Rejected(points, f"not served at /metrics: {why}"))
        if labels.info and sum(lost.values()) < frame.items and not frame.layout.series[0].ended:
            layout = self._info.get(labels.info)
            if layout is None:
                weight = 4000 + 4 * len(resource.fields)
                layout = self._info.put(labels.info, info_layout(labels.info), weight)
            info = layout.frame(np.ones(1, np.uint64), int(frame.times[0]))
            self._record(labels, info, (), arrival)

    def _record(
        self, resource: ResourceLabels, frame: Frame, rests: Sequence[bytes], arrival: _Arrival
    ) -> dict[tuple[str, str], int]:
        """Returns the number of points lost, by reason and explanation."""
        layout, lost = frame.layout, Counter[tuple[str, str]]()
        plan = self._plans.of(layout)
        if unusable := plan.compiled.unusable:
            why = "they have no Prometheus name, too much text, or buckets that misfit their bounds"
            lost["untranslatable", why] = unusable
        values = plan.compiled.values.of(frame, rests)
        has_exemplars = rests and self._with_exemplars
        exemplars = plan.exemplars(layout, rests, self._stats) if has_exemplars else []
        for labels, lines in plan.groups(resource):
            table = self._tables.get(labels)
            if table is None:
                table = _Table(labels, arrival.author, self._with_exemplars)
                self._hold_against(arrival, table, layout)
            elif arrival.user != table.user and len(lines.ids) > 2 * len(table):
                self._hold_against(arrival, table, layout)  # two users can claim the same name
            self._passing.hear(table, arrival.now)
            rows = table.rows.get(lines)
            usable: Any = slice(None)
            if rows is None:
                rows = self._place(table, lines, arrival, lost)
                if not len(table):
                    self._passing.remove(table)
                if rows.min() < 0:
                    usable = rows >= 0
                else:
                    table.rows[lines] = rows
            chosen = values[lines.chosen][usable]
            if late := self._write(table, rows[usable], lines, usable, chosen, frame, arrival):
                why = "a newer delta of the series came first, so these may be repeats"
                lost["late_delta", why] += late
            for found in exemplars:
                table.note_exemplars(rows, found.among(lines.chosen))
        return lost

    def _hold_against(self, arrival: _Arrival, table: _Table, layout: Layout) -> None:
        source, table.user = NameSource(table.author, arrival.user, kin_of(layout)), arrival.user
        self._passing.remove(table)
        self._passing.add(table, hash(table.labels), source, arrival.origin, arrival.now)
        if rows := len(table):
            size = _BYTES_PER_TABLE + _BYTES_PER_ROW * rows + table.text_size(table.columns["head"])
            self._passing.grow(table, rows, size)

    def _write(
        self,
        table: _Table,
        rows: Indices,
        lines: SampleLines,
        usable: Any,
        values: NDArray[np.float64],
        frame: Frame,
        arrival: _Arrival,
    ) -> int:
        """Returns how many delta points came too late to be told from repeats."""
        columns, late = table.columns, 0
        times, known = frame.times[lines.series[usable]], columns["time"][rows]
        current = times >= known
        if not current.all():
            current |= times == 0
            older = ~current & ~lines.delta[usable]
            if older.any() and table.follow_clock(times[older], known[older], arrival.now):
                why = "its clock was set back, or its data was delivered again"
                self._stats.error("clock_step", f"the times of {arrival.sender} went back: {why}")
                current |= older
        seen: Any = arrival.now
        if not lines.plain:
            ended = lines.ended[usable]
            if len(at := np.flatnonzero(lines.delta[usable] & ~ended)):
                points = lines.series[usable][at]
                deltas = Deltas.of(frame, points, lines.ids[usable][at])
                current[at], unsure, table.deltas = table.deltas.judge(
                    deltas, known[at], len(table)
                )
                late = len(np.unique(points[unsure]))
                alive = columns["seen"][rows[at]] > -np.inf
                values[at] += np.where(alive, columns["value"][rows[at]], 0)
                times[at] = np.maximum(times[at], known[at])
            seen = np.where(ended, -np.inf, arrival.now)[current]
        rows = rows[current]
        columns["value"][rows] = values[current]
        columns["time"][rows] = times[current]
        columns["seen"][rows] = seen
        return late

    def _place(
        self, table: _Table, lines: SampleLines, arrival: _Arrival, lost: Counter[tuple[str, str]]
    ) -> Indices:
        rows = table.find(lines)
        new = np.flatnonzero((rows < 0) & ~lines.ended)
        if not len(new):
            return rows
        author, size = table.author, table.text_size(lines.heads[new])
        for shares, wanted in (self._series, len(new)), (self._text, size):
            if not self._make_room(shares, author, wanted, arrival.now):
                held = f"{arrival.sender} has {self._series.held_by(author):,} series"
                what = "them" if shares is self._series else "their labels"
                why = f"{held}, and its fair share of `max_series` has no room for more of {what}"
                lost["max_series", why] += len(np.unique(lines.series[new]))
                return rows
        self._passing.grow(table, 0, 0 if len(table) else _BYTES_PER_TABLE)
        table.insert(lines, new, self._births)
        self._tables[table.labels] = table
        self._owned.setdefault(author, {})[table.labels] = None
        self._births += len(new)
        self._account(table, len(new), size)
        return table.find(lines)

    def _account(self, table: _Table, series: int, text_bytes: int) -> None:
        self._series.add(table.author, series)
        self._text.add(table.author, text_bytes)
        self._passing.grow(table, series, _BYTES_PER_ROW * series + text_bytes)
        self._expositions = {}
        self._changes += 1

    def _make_room(self, shares: Shares, author: Author, wanted: int, now: float) -> bool:
        """Those who hold more lose their newest series, and are refused when they send them."""
        while shares.lacking(wanted) and (
            passing := self._passing.over_places(self._series.capacity, now)
        ):
            self._give_up(*passing)
        for donor, spare in shares.donors(author, wanted, now) if shares.lacking(wanted) else ():
            goal = shares.used - min(spare, shares.lacking(wanted) + shares.capacity // 100)
            before = self._series.held_by(donor)
            while shares.used > goal and donor in self._owned:
                table = self._tables[next(reversed(self._owned[donor]))]
                heads = table.columns["head"]
                whole = len(table) if shares is self._series else table.text_size(heads)
                self._keep(table, table.oldest(1 - (shares.used - goal) / whole))
            what = f"{'/'.join(filter(None, donor))} held {before:,} series, more than its share"
            self._stats.error("max_series", f"{what} of `max_series`; its newest made way")
            if not shares.lacking(wanted):
                break
        return not shares.lacking(wanted)

    def _give_up(self, table: _Table, why: str) -> None:
        """Before it expires. What a scrape has had is no loss."""
        if unseen := int((table.columns["seen"] > self._rendered_at).sum()):
            sender, why = "/".join(filter(None, table.author)), f"not kept until a scrape: {why}"
            self._stats.drop("passing_name", Signal.METRICS, unseen, why, sender)
        else:
            self._stats.error("passing_name", f"series end early: {why}")
        self._keep(table, np.zeros(len(table), np.bool_))

    def _keep(self, table: _Table, wanted: NDArray[np.bool_]) -> None:
        gone = table.columns["head"][~wanted]
        self._account(table, -len(gone), -table.text_size(gone))
        table.keep(wanted)
        if not len(table):
            self._passing.remove(table)
            del self._tables[table.labels], self._owned[table.author][table.labels]
            if not self._owned[table.author]:
                del self._owned[table.author]

    def expire(self, now: float) -> Steps[None]:
        self._expired_at = now
        for number, labels in enumerate(list(self._tables)):
            if (table := self._tables.get(labels)) is not None:
                if not (alive := table.columns["seen"] > now - self._expiry).all():
                    self._keep(table, alive)
                    yield
            if not number % _TABLES_PER_STEP:
                yield

    def render(self, now: float, timestamps: bool = False) -> Iterator[bytes]:
        """The text in chunks. It is a snapshot: updates between chunks do not disturb it."""
        return finish(self.render_in_steps(now, timestamps))()

    def render_in_steps(
        self, now: float, timestamps: bool, open_metrics: bool = False
    ) -> Steps[Callable[[], Iterator[bytes]]]:
        """`open_metrics` is for a store with `exemplars`."""
        yield from self.expire(now)
        self._rendered_at = now
        ending = [b"# EOF\n"] if open_metrics else []
        if not (tables := self._tables.values()):
            return lambda: iter(ending)
        if (exposition := self._expositions.get(open_metrics)) is None:
            changes = self._changes
            columns = [(table.columns, table.middle) for table in tables]
            exposition = Exposition(columns, open_metrics)
            yield from exposition.arrange(self._stats)
            if changes == self._changes:
                self._expositions[open_metrics] = exposition
        snapshot = exposition.snapshot(timestamps)
        return lambda: chain(snapshot(), ending)


def render_batch(batch: Batch) -> Iterator[bytes]:
    """One batch as a scrape would show it, with the default names."""
    stats = Stats(logging.getLogger("racktel.prometheus"))
    store = SeriesStore(Labeller(MappingSettings(), {}), stats, expiry=1, max_series=2**62)
    store.update(batch, 0)
    return store.render(0)
