"""Describe once, move numbers: a layout is a scope's series, a frame one reading of them."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from racktel.caching import BoundedCache
from racktel.model.series import FIRST_BUCKET, NO_RECORDED_VALUE, SUM, Kind, Metric, Scope, Series
from racktel.model.template import Indices, Template, Words, lay_out

T = TypeVar("T")

_USUAL_BUCKETS = 40  # of an exponential histogram
_MANY_LABELS = 16


class Layout:
    """The series of one scope. It is immutable and compared by identity, so keep and reuse it.

    Series of one metric should stand together: each run of them becomes one OTLP Metric.
    """

    def __init__(self, scope: Scope, series: Iterable[Series]) -> None:
        self.scope = scope
        self.series = tuple(series)
        self.count = len(self.series)
        # Series i has the cells first_cell[i]:first_cell[i + 1] of a frame's values.
        self.first_cell: Indices = np.zeros(self.count + 1, np.intp)
        np.cumsum([one.cells for one in self.series], out=self.first_cell[1:])
        self.cells = int(self.first_cell[-1])

    @cached_property
    def template(self) -> Template:
        return lay_out(self.scope, self.series)

    @cached_property
    def can_recur(self) -> bool:
        """Not with exemplars or exponential buckets in it; see `varying` for a way round."""
        return not self.rests

    @cached_property
    def rests(self) -> Sequence[bytes]:
        """Each series' rest, or nothing if none has any."""
        return [one.rest for one in self.series] if any(one.rest for one in self.series) else ()

    @cached_property
    def has_exponentials(self) -> bool:
        return any(one.metric.kind is Kind.EXPONENTIAL_HISTOGRAM for one in self.series)

    @cached_property
    def samples(self) -> int:
        """About how many usual series it is to a store that takes each bucket as one."""
        return sum(
            (one.cells + _USUAL_BUCKETS * (one.metric.kind is Kind.EXPONENTIAL_HISTOGRAM))
            * (1 + len(one.attributes) // _MANY_LABELS)
            for one in self.series
        )

    @cached_property
    def float_cells(self) -> NDArray[np.bool_]:
        """Which cells hold the bits of a double. The others are integers."""
        floats = np.zeros(self.cells, np.bool_)
        for one, cell in zip(self.series, self.first_cell.tolist(), strict=False):
            if one.metric.kind <= Kind.SUM:
                floats[cell] = one.is_float
            else:
                end = one.cells if one.metric.kind is Kind.SUMMARY else FIRST_BUCKET
                floats[cell + SUM : cell + end] = True
        return floats

    @cached_property
    def signed_cells(self) -> NDArray[np.bool_]:
        """Which cells are an `as_int`. Counts of distributions are unsigned."""
        signed = np.zeros(self.cells, np.bool_)
        signed[self.first_cell[:-1]] = [
            one.metric.kind <= Kind.SUM and not one.is_float for one in self.series
        ]
        return signed

    @cached_property
    def ended(self) -> "Layout":
        """The same series, marked as having ended."""
        marked = (one._replace(flags=one.flags | NO_RECORDED_VALUE) for one in self.series)
        return Layout(self.scope, marked)

    def frame(self, values: Words, time_ns: int | Words, start_ns: int | Words = 0) -> "Frame":
        """A reading. `values` holds each cell's bits: view int64 and float64 arrays as uint64."""
        row = np.empty(2 * self.count + self.cells, np.uint64)
        row[: self.count] = start_ns
        row[self.count : 2 * self.count] = time_ns
        row[2 * self.count :] = values
        return Frame(self, row)

    def unsigned_frame(self, values: Words, time_ns: int, start_ns: int = 0) -> "Frame":
        """As `frame`, for unsigned integers: one from 2^63 up travels as a double."""
        too_big = (values.view(np.int64) < 0) & self.signed_cells
        if not too_big.any():
            return self.frame(values, time_ns, start_ns)
        values = np.where(too_big, values.astype(np.float64).view(np.uint64), values)
        key = too_big.tobytes()
        wider = self._wider.get(key)
        if wider is None:
            flags = too_big[self.first_cell[:-1]].tolist()
            pairs = zip(self.series, flags, strict=True)
            series = (one._replace(is_float=True) if big else one for one, big in pairs)
            wider = self._wider.put(key, Layout(self.scope, series))
        return wider.frame(values, time_ns, start_ns)

    @cached_property
    def _wider(self) -> "BoundedCache[bytes, Layout]":
        return BoundedCache(8)

    def cells_of(self, chosen: Sequence[int]) -> Indices:
        """The cells of the series with these indices, in that order."""
        indices = np.asarray(chosen, np.intp)
        first = self.first_cell[indices]
        widths = self.first_cell[indices + 1] - first
        within = np.arange(widths.sum()) - np.repeat(np.cumsum(widths) - widths, widths)
        cells: Indices = np.repeat(first, widths) + within
        return cells


class Frame:
    """The numbers of a layout: `row` is each series' start, each series' time, then the cells.

    Frames are shared between pipelines, so never change a row in place.
    """

    __slots__ = ("_encoded", "items", "layout", "row")

    def __init__(self, layout: Layout, row: Words, encoded: bytes | None = None) -> None:
        self.layout = layout
        self.items = layout.count
        self.row = row
        self._encoded = encoded  # as it arrived, so that relaying alters no byte

    @property
    def starts(self) -> Words:
        return self.row[: self.layout.count]

    @property
    def times(self) -> Words:
        return self.row[self.layout.count : 2 * self.layout.count]

    @property
    def values(self) -> Words:
        return self.row[2 * self.layout.count :]

    def numbers(self) -> NDArray[np.float64]:
        """Every cell as a double. Integers past 2^53 are rounded, so add up `values` instead."""
        values = self.values
        numbers = values.view(np.int64).astype(np.float64)
        np.putmask(numbers, self.layout.float_cells, values.view(np.float64))
        return numbers

    @property
    def is_encoded(self) -> bool:
        """If not, `size` and `encode` first have to lay out the layout's template."""
        return self._encoded is not None

    @property
    def size(self) -> int:
        return self.layout.template.size if self._encoded is None else len(self._encoded)

    def encode(self) -> bytes | memoryview:
        """The ScopeMetrics message."""
        return self.layout.template.fill(self.row) if self._encoded is None else self._encoded


class Selection:
    """Some series of a layout, perhaps described differently, compiled into one array index."""

    def __init__(
        self, source: Layout, chosen: Sequence[int], series: Iterable[Series] | None = None
    ) -> None:
        self.layout = Layout(
            source.scope, (source.series[i] for i in chosen) if series is None else series
        )
        indices = np.asarray(chosen, np.intp)
        cells = source.cells_of(chosen) + 2 * source.count
        self._words = np.concatenate((indices, indices + source.count, cells))
        self.chosen = self._words[: len(indices)]

    def apply(self, frame: Frame) -> Frame:
        return Frame(self.layout, frame.row[self._words])


def order_by_metric(series: Sequence[Series]) -> list[int]:
    """Indices that bring each metric's series together, in order of first appearance."""
    runs: dict[Metric, list[int]] = {}
    for index, one in enumerate(series):
        runs.setdefault(one.metric, []).append(index)
    return [index for run in runs.values() for index in run]


class PerLayout(Generic[T]):
    """Work compiled once a layout and freed with it. The result must not refer to that layout."""

    def __init__(self, compile_layout: Callable[[Layout], T]) -> None:
        self._compile = compile_layout
        self._compiled: WeakKeyDictionary[Layout, T] = WeakKeyDictionary()

    def __call__(self, layout: Layout) -> T:
        try:
            return self._compiled[layout]
        except KeyError:
            compiled = self._compiled[layout] = self._compile(layout)
            return compiled
