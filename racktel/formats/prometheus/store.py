"""The latest value of every series, for scraping. Updates and scrapes work on arrays."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from racktel.caching import BoundedCache
from racktel.component.stats import Stats
from racktel.formats.labels import Labeller, Labels, MappingSettings, ResourceLabels, beside
from racktel.formats.prometheus import text
from racktel.formats.samples import Compiled, Family, compile_samples, info_layout
from racktel.model.batch import Batch
from racktel.model.layout import Frame, Layout, PerLayout
from racktel.model.resource import Resource
from racktel.model.signal import Signal
from racktel.model.template import Indices

_LINES_PER_CHUNK = 2000  # joining takes 320 bytes a line, besides the text
_BYTES_PER_CHUNK = 2**20
# Labels can be of any length, so a limit on series alone would not bound memory or a scrape.
_TEXT_PER_SERIES = 1024
_LEAST_TEXT = 64 * 2**20
_COLUMNS: dict[str, Any] = {
    "id": np.int64,  # hash of the head and the type; rows are sorted by it
    "born": np.int64,  # order of arrival, which keeps a histogram's lines together
    "head": object,
    "family": object,
    "value": np.float64,
    "time": np.uint64,
    "seen": np.float64,  # our own clock, for expiry; -inf once ended
}


class _Lines:
    """Samples of one layout that take the same resource labels, as text."""

    def __init__(self, compiled: Compiled, chosen: Indices, more_follow: bool) -> None:
        samples = [compiled.samples[i] for i in chosen.tolist()]
        heads = [text.line_head(sample.name, sample.labels, more_follow) for sample in samples]
        self.chosen = chosen
        self.series = compiled.values.series[chosen]
        # With the type, or a gauge x_count would be written into the row of a histogram x.
        kinds = (sample.family.type for sample in samples)
        self.ids = np.array([hash(pair) for pair in zip(heads, kinds, strict=True)], np.int64)
        self.heads = np.fromiter(heads, object, len(heads))
        self.families = np.fromiter((sample.family for sample in samples), object, len(heads))
        self.delta = compiled.values.delta[chosen]
        self.ended = compiled.values.ended[chosen]
        self.plain = not (self.delta.any() or self.ended.any())


class _Group(NamedTuple):
    clashing: Labels  # names that the resource has too; the value is empty where it differs
    occupied: tuple[str, ...]
    variants: list[_Lines]


class _Plan:
    def __init__(self, compiled: Compiled) -> None:
        self.compiled = compiled
        self._shared: BoundedCache[frozenset[str], set[tuple[str, str]]] = BoundedCache(16)
        self._groups: BoundedCache[tuple[frozenset[str], Labels], list[_Group]] = BoundedCache(32)

    def groups(self, resource: ResourceLabels) -> Iterator[tuple[Labels, _Lines]]:
        names = resource.names
        shared = self._shared.get(names)
        if shared is None:
            pairs = (pair for sample in self.compiled.samples for pair in sample.labels)
            shared = self._shared.put(names, {pair for pair in pairs if pair[0] in names})
        key = names, tuple(pair for pair in resource.labels if pair in shared) if shared else ()
        groups = self._groups.get(key)
        if groups is None:
            groups = self._groups.put(key, list(self._partition(*key, bool(shared))))
        for clashing, occupied, variants in groups:
            labels = beside(resource.labels, clashing, occupied) if clashing else resource.labels
            yield labels, variants[0 if labels else 1]

    def _partition(self, names: frozenset[str], equal: Labels, clash: bool) -> Iterator[_Group]:
        """By the resource labels that samples take. A repeated series falls into later groups.

        Only whether a value equals the resource's matters, so points that name a thousand other
        hosts are one group and not a thousand.
        """
        groups: dict[tuple[int, Labels, tuple[str, ...]], list[int]] = {}
        turns: dict[tuple[str, Labels], int] = {}
        for index, (_, name, labels) in enumerate(self.compiled.samples):
            turn = turns[name, labels] = turns.get((name, labels), -1) + 1
            clashing: Labels = ()
            occupied: tuple[str, ...] = ()
            if clash:
                clashing = tuple((n, v if (n, v) in equal else "") for n, v in labels if n in names)
                occupied = tuple(n for n, _ in labels if n.startswith("resource_"))
            groups.setdefault((turn, clashing, occupied), []).append(index)
        for (_, clashing, occupied), indices in groups.items():
            # Whether any resource label is left can depend on the values only if all clash.
            endings = (True, False) if len(clashing) == len(names) else (True,)
            chosen = np.array(indices, np.intp)
            yield _Group(clashing, occupied, [_Lines(self.compiled, chosen, e) for e in endings])


class _Table:
    """The series that share one set of resource labels."""

    def __init__(self, labels: Labels) -> None:
        self.middle = text.line_middle(labels)
        self.columns: dict[str, NDArray[Any]] = {n: np.empty(0, t) for n, t in _COLUMNS.items()}
        self.rows: WeakKeyDictionary[_Lines, Indices] = WeakKeyDictionary()
        self.longest_line = 0

    def __len__(self) -> int:
        return len(self.columns["id"])

    def text_size(self, heads: NDArray[Any]) -> int:
        return sum(map(len, heads.tolist())) + len(heads) * len(self.middle)

    def find(self, lines: _Lines) -> Indices:
        """The row of each line, or -1."""
        ids = self.columns["id"]
        if not len(ids):
            return np.full(len(lines.ids), -1, np.intp)
        rows = np.minimum(np.searchsorted(ids, lines.ids), len(ids) - 1)
        return np.where(ids[rows] == lines.ids, rows, -1)

    def insert(self, lines: _Lines, new: Indices, births: int) -> None:
        order = np.argsort(lines.ids[new])
        new = new[order]
        places = np.searchsorted(self.columns["id"], lines.ids[new])
        added: dict[str, Any] = {
            "id": lines.ids[new],
            "born": births + order,
            "seen": -np.inf,
        }
        added |= {"head": lines.heads[new], "family": lines.families[new], "value": 0, "time": 0}
        self.columns = {n: np.insert(c, places, added[n]) for n, c in self.columns.items()}
        longest = max(map(len, added["head"].tolist())) + len(self.middle)
        self.longest_line = max(self.longest_line, longest)
        self.rows.clear()

    def keep(self, wanted: NDArray[np.bool_]) -> None:
        self.columns = {name: column[wanted] for name, column in self.columns.items()}
        self.rows.clear()


class SeriesStore:
    def __init__(self, labeller: Labeller, stats: Stats, expiry: float, max_series: int) -> None:
        self.series = 0
        self._labeller = labeller
        self._stats = stats
        self._expiry = expiry
        self._max_series = max_series
        self._text_room = max(max_series * _TEXT_PER_SERIES, _LEAST_TEXT)
        self._plans = PerLayout(lambda layout: _Plan(compile_samples(layout, labeller)))
        self._info: BoundedCache[Labels, Layout] = BoundedCache(128 * 2**20)
        self._tables: dict[Labels, _Table] = {}
        self._order: _Order | None = None
        self._expired_at = 0.0
        self._births = 0

    def update(self, batch: Batch, now: float) -> None:
        if now - self._expired_at > self._expiry / 4:
            self._expire(now)
        for resource, frame in batch.frames():
            self._update(resource, frame, now)

    def _update(self, resource: Resource, frame: Frame, now: float) -> None:
        labels = self._labeller.of_resource(resource)
        self._record(labels, frame, now)
        if labels.info and frame.items and not frame.layout.series[0].ended:
            layout = self._info.get(labels.info)
            if layout is None:
                weight = 4000 + 4 * len(resource.fields)
                layout = self._info.put(labels.info, info_layout(labels.info), weight)
            self._record(labels, layout.frame(np.ones(1, np.uint64), int(frame.times[0])), now)

    def _record(self, resource: ResourceLabels, frame: Frame, now: float) -> None:
        plan = self._plans(frame.layout)
        if unusable := plan.compiled.unusable:
            why = "they have no Prometheus name, too much text, or buckets that misfit their bounds"
            self._stats.drop("untranslatable", Signal.METRICS, unusable, why)
        values = plan.compiled.values.of(frame)
        for labels, lines in plan.groups(resource):
            table = self._tables.get(labels)
            if table is None:
                table = self._tables[labels] = _Table(labels)
            rows = table.rows.get(lines)
            usable: Any = slice(None)
            if rows is None:
                rows = self._place(table, lines)
                if rows.min() < 0:
                    usable = rows >= 0
                else:
                    table.rows[lines] = rows
            chosen = values[lines.chosen][usable]
            if late := _write(table, rows[usable], lines, usable, chosen, frame, now):
                why = "a newer delta of the series came first, so these may be repeats"
                self._stats.drop("late_delta", Signal.METRICS, late, why)
            if not len(table):
                del self._tables[labels]

    def _place(self, table: _Table, lines: _Lines) -> Indices:
        rows = table.find(lines)
        new = np.flatnonzero((rows < 0) & ~lines.ended)
        size = table.text_size(lines.heads[new])
        if len(new) and (self.series + len(new) > self._max_series or size > self._text_room):
            full = (
                "their labels are too long for the room left by" if size > self._text_room else ""
            )
            why = f"{full or 'there are already'} {self.series:,} series; raise `max_series`"
            self._stats.drop("max_series", Signal.METRICS, len(set(lines.series[new])), why)
        elif len(new):
            table.insert(lines, new, self._births)
            self._births += len(new)
            self.series += len(new)
            self._text_room -= size
            self._order = None
            rows = table.find(lines)
        return rows

    def _expire(self, now: float) -> None:
        self._expired_at = now
        for labels, table in list(self._tables.items()):
            alive = table.columns["seen"] > now - self._expiry
            if not alive.all():
                self.series -= len(alive) - int(alive.sum())
                self._text_room += table.text_size(table.columns["head"][~alive])
                table.keep(alive)
                self._order = None
            if not len(table):
                del self._tables[labels]

    def render(self, now: float, timestamps: bool = False) -> Iterator[bytes]:
        """The text in chunks. It is a snapshot: updates between chunks do not disturb it."""
        self._expire(now)
        if not self._tables:
            return iter(())
        if self._order is None:
            self._order = _Order(list(self._tables.values()), self._stats)
        return self._order.chunks(timestamps)


def _write(
    table: _Table,
    rows: Indices,
    lines: _Lines,
    usable: Any,
    values: NDArray[np.float64],
    frame: Frame,
    now: float,
) -> int:
    """Returns how many delta points were older than their series."""
    columns, late = table.columns, 0
    times, known = frame.times[lines.series[usable]], columns["time"][rows]
    current = times >= known
    seen: Any = now
    if not lines.plain:
        delta, ended = lines.delta[usable], lines.ended[usable]
        # Delivery is at least once: a delta that is not newer has been added already.
        current &= ~delta | (times > known) | (times == 0)
        if (older := delta & ~ended & (times < known)).any():
            late = len(np.unique(lines.series[usable][older]))
        alive = columns["seen"][rows] > -np.inf
        values = values + np.where(delta & alive, columns["value"][rows], 0)
        seen = np.where(ended, -np.inf, now)[current]
    rows = rows[current]
    columns["value"][rows] = values[current]
    columns["time"][rows] = times[current]
    columns["seen"][rows] = seen
    return late


class _Order:
    """The lines of a scrape, by family. It holds until a series comes or goes."""

    def __init__(self, tables: list[_Table], stats: Stats) -> None:
        self._tables = tables
        born, column = self._column("born"), self._column("family")
        ranks, headers = _rank_families(dict.fromkeys(column[np.argsort(born)].tolist()), stats)
        families = column.tolist()
        rank = np.fromiter(map(ranks.__getitem__, families), np.int64, len(families))
        owner = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
        rows = np.lexsort((born, owner, rank))
        self._rows = rows[rank[rows] >= 0]
        self._heads = self._column("head")[self._rows]
        self._middles = np.fromiter((table.middle for table in tables), object)[owner[self._rows]]
        rank = rank[self._rows]
        for first in np.flatnonzero(np.diff(rank, prepend=-1)).tolist():
            self._heads[first] = headers[rank[first]] + self._heads[first]

    def _column(self, name: str) -> NDArray[Any]:
        return np.concatenate([table.columns[name] for table in self._tables])

    def chunks(self, timestamps: bool) -> Iterator[bytes]:
        values = self._column("value")[self._rows]
        times = self._column("time")[self._rows] // 10**6 if timestamps else None
        longest = max(1, *(table.longest_line for table in self._tables))
        step = max(1, min(_LINES_PER_CHUNK, _BYTES_PER_CHUNK // longest))
        starts = range(0, len(values), step)
        return (self._chunk(slice(at, at + step), values, times) for at in starts)

    def _chunk(self, span: slice, values: NDArray[np.float64], times: NDArray[Any] | None) -> bytes:
        pieces = [b"\n"] * (4 * len(values[span]))
        pieces[0::4] = self._heads[span].tolist()
        pieces[1::4] = self._middles[span].tolist()
        pieces[2::4] = text.value_texts(values[span])
        if times is not None:
            pieces[3::4] = [b" %d\n" % ms if ms else b"\n" for ms in times[span].tolist()]
        return b"".join(pieces)


def _rank_families(
    families: dict[Family, None], stats: Stats
) -> tuple[dict[Family, int], list[bytes]]:
    """A name has one type in a scrape. The first to claim it wins; the others rank -1."""
    owners: dict[str, Family] = {}
    winners: dict[Family, Family] = {}
    for family in families:
        suffixes = {"histogram": ("_sum", "_count", "_bucket"), "summary": ("_sum", "_count")}
        names = [family.name + suffix for suffix in ("", *suffixes.get(family.type, ()))]
        rival = next((owners[n] for n in names if owners.get(n, family)[:2] != family[:2]), None)
        if rival:
            clash = f"the {family.type} {family.name} clashes with the {rival.type} {rival.name}"
            stats.error("type_conflict", f"{clash} and is left out")
        else:
            winners[family] = owners.get(family.name, family)
            owners |= dict.fromkeys(names, winners[family])
    ordered = sorted(set(winners.values()))
    place = {family: index for index, family in enumerate(ordered)}
    ranks = {family: place[winners[family]] if family in winners else -1 for family in families}
    return ranks, [text.family_header(family) for family in ordered]


def render_batch(batch: Batch) -> Iterator[bytes]:
    """One batch as a scrape would show it, with the default names."""
    stats = Stats(logging.getLogger("racktel.prometheus"))
    store = SeriesStore(Labeller(MappingSettings(), {}), stats, expiry=1, max_series=2**62)
    store.update(batch, 0)
    return store.render(0)
