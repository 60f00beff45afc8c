"""The running totals of one resource and scope, in one array."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from racktel.api import Frame, Layout, Series
from racktel.model.series import HAS_START, MAX, MIN, Kind
from racktel.model.subsets import subset
from racktel.model.template import Indices

from .exponential import merged_buckets

# A stream's words. Its totals follow, in the order of its cells in a frame.
_START, _TIME, _SEEN_MS, _LAST_DELTA, _TOTALS = range(5)
_NO_ROOM = -1


class _Turn:
    """Series that are all different. One that comes twice in a frame is added in two turns."""

    def __init__(self, layout: Layout, chosen: list[int]) -> None:
        self.series = np.array(chosen, np.intp)
        self.first_cells = layout.first_cell[self.series]
        self.cells = layout.cells_of(chosen)
        widths = layout.first_cell[self.series + 1] - self.first_cells
        self.owner = np.repeat(np.arange(len(chosen)), widths)  # of each cell
        self.within = self.cells - self.first_cells[self.owner]
        self.floats = np.flatnonzero(layout.float_cells[self.cells])
        self.lows = np.flatnonzero(self.within == MIN)
        self.highs = np.flatnonzero(self.within == MAX)


class DeltaSeries:
    """What is known of a layout's deltas, whoever sends them."""

    def __init__(self, layout: Layout) -> None:
        self.keys: dict[int, object] = {}
        self.exponential: list[int] = []
        turns: dict[int, list[int]] = {}
        seen: Counter[object] = Counter()
        for index, one in enumerate(layout.series):
            metric = one.metric
            if metric.delta and not one.ended:
                identity = metric.name, metric.unit, metric.kind, metric.monotonic
                key = self.keys[index] = *identity, frozenset(one.attributes)
                turns.setdefault(seen[key], []).append(index)
                seen[key] += 1
                if metric.kind is Kind.EXPONENTIAL_HISTOGRAM:
                    self.exponential.append(index)
        self.turns = [_Turn(layout, chosen) for chosen in turns.values()]
        deltas = {one.metric for one in layout.series if one.metric.delta}
        metrics = {metric: replace(metric, delta=False) for metric in deltas}
        series = (
            one._replace(metric=metrics[one.metric], optional=one.optional | HAS_START)
            if one.metric.delta
            else one
            for one in layout.series
        )
        self.cumulative = Layout(layout.scope, series) if deltas else None


@dataclass(slots=True)
class _Stream:
    place: int
    size: int
    shape: object  # deltas of another shape cannot be added, so they start it afresh
    optional: int  # a sum, min or max is known only if every delta had it
    buckets: bytes = b""  # of an exponential histogram


class _Placed(NamedTuple):
    places: Indices  # of each series' stream
    layout: Layout
    streams: dict[int, _Stream]


class RunningTotals:
    def __init__(self, author: object) -> None:
        self.author = author
        self._streams: dict[object, _Stream] = {}
        self._words = np.zeros(0, np.uint64)
        self._used = 0
        self._placed: WeakKeyDictionary[Layout, _Placed] = WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self._streams)

    def add(
        self, frame: Frame, deltas: DeltaSeries, room: int, now: float
    ) -> tuple[Frame, dict[str, int]]:
        """The frame with totals for its deltas, and how many points were dropped, by reason."""
        places, layout, streams = self._placed.get(frame.layout) or self._place(
            frame.layout, deltas, room
        )
        result = Frame(layout, frame.row.copy())
        keep, added = np.ones(layout.count, np.bool_), np.zeros(layout.count, np.bool_)
        for turn in deltas.turns:
            if (homeless := places[turn.series] == _NO_ROOM).any():
                keep[turn.series[homeless]] = False
                turn = _Turn(layout, turn.series[~homeless].tolist())
            added[turn.series], keep[turn.series] = self._add(result, turn, places, now)
        if deltas.exponential:
            series = list(layout.series)
            for index in (index for index in deltas.exponential if keep[index]):
                stream = streams[index]
                if added[index]:
                    stream.buckets, zeros = merged_buckets(stream.buckets, series[index].rest)
                    self._words[stream.place + stream.size - 1] += zeros
                    result.values[layout.first_cell[index + 1] - 1] += zeros
                series[index] = series[index]._replace(rest=stream.buckets)
            result = Frame(Layout(layout.scope, series), result.row)
        refused = int(np.count_nonzero(places == _NO_ROOM))
        late = layout.count - int(np.count_nonzero(keep)) - refused
        return subset(result, keep), {"stream_limit": refused, "out_of_order": late}

    def forget_before(self, moment: float) -> None:
        streams = self._streams.items()
        kept = {k: one for k, one in streams if self._words[one.place + _SEEN_MS] >= moment * 1000}
        if sum(one.size for one in kept.values()) == self._used:
            return
        old, self._words, self._used = self._words, np.zeros(0, np.uint64), 0
        for one in kept.values():
            words, one.place = old[one.place : one.place + one.size], self._reserve(one.size)
            self._words[one.place : one.place + one.size] = words
        self._streams = kept
        self._placed.clear()

    def _add(
        self, frame: Frame, turn: _Turn, places: Indices, now: float
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Puts totals in the place of the frame's deltas. Which were added, and which go on?"""
        words, at = self._words, places[turn.series]
        start, time = frame.starts[turn.series], frame.times[turn.series]
        first, last = frame.values[turn.first_cells], words[at + _TIME]
        is_new = last == 0
        in_series = start >= words[at + _START]
        added = is_new | (in_series & (time > last))
        # A sender that was told to retry brings the same delta, and its total must still get out.
        repeated = in_series & (time == last) & (first == words[at + _LAST_DELTA])
        cells = at[turn.owner] + _TOTALS + turn.within
        given, total = frame.values[turn.cells], words[cells]
        summed = total + given
        with np.errstate(all="ignore"):
            for combine, chosen in zip(
                (np.add, np.minimum, np.maximum), (turn.floats, turn.lows, turn.highs), strict=True
            ):
                pair = total[chosen].view(np.float64), given[chosen].view(np.float64)
                summed[chosen] = combine(*pair).view(np.uint64)
        total = np.where(is_new[turn.owner], given, np.where(added[turn.owner], summed, total))
        words[cells] = frame.values[turn.cells] = total
        words[at[is_new] + _START] = start[is_new]
        words[at[added] + _TIME] = time[added]
        words[at[added] + _LAST_DELTA] = first[added]
        words[at + _SEEN_MS] = int(now * 1000) + 1
        frame.starts[turn.series] = words[at + _START]
        return added, added | repeated

    def _place(self, layout: Layout, deltas: DeltaSeries, room: int) -> _Placed:
        assert deltas.cumulative
        series, places = list(deltas.cumulative.series), np.zeros(layout.count, np.intp)
        streams, most, lasts, narrowed = {}, len(self) + room, True, False
        for index, key in deltas.keys.items():
            if key not in self._streams and len(self) >= most:
                places[index], lasts = _NO_ROOM, False
                continue
            stream = streams[index] = self._stream(key, series[index])
            places[index] = stream.place
            if stream.optional != series[index].optional:
                series[index], narrowed = series[index]._replace(optional=stream.optional), True
        result = Layout(layout.scope, series) if narrowed else deltas.cumulative
        placed = _Placed(places, result, streams if deltas.exponential else {})
        if lasts:
            self._placed[layout] = placed
        return placed

    def _stream(self, key: object, series: Series) -> _Stream:
        known, shape = self._streams.get(key), (series.is_float, series.bounds, series.buckets)
        if known and (known.shape != shape or known.optional & ~series.optional):
            self._placed.clear()
        if known and known.shape == shape:
            known.optional &= series.optional
            return known
        size = _TOTALS + series.cells
        place = known.place if known and known.size == size else self._reserve(size)
        self._words[place : place + size] = 0
        self._streams[key] = _Stream(place, size, shape, series.optional)
        return self._streams[key]

    def _reserve(self, size: int) -> int:
        self._used += size
        if self._used > len(self._words):
            self._words = np.pad(self._words, (0, 2 * self._used - len(self._words)))
        return self._used - size
