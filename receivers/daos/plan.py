"""Compiles a process's metrics once into a layout and the array steps that fill it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from racktel.api import Layout, Metric, Scope, Series
from racktel.model.layout import order_by_metric
from racktel.model.series import FIRST_BUCKET, PROMETHEUS_NAME, Kind
from racktel.model.template import Indices, Words
from racktel.shm.format import NodeType

from .names import Version
from .tree import Leaf

SCOPE = Scope("racktel.daos")

# A leaf's words, as `tree` lists them.
_VALUE, _NANOSECONDS, _MIN, _MAX, _SUM, _SQUARES, _SAMPLES, _BUCKETS = range(8)


class ExportedLeaf(NamedTuple):
    """A leaf as it is exported. It has no path, so that threads and processes are alike."""

    name: str
    labels: tuple[tuple[str, str], ...]
    leaf: Leaf


class _Cell(NamedTuple):
    """Where a value comes from: `word` of the input, passed through a step of `Plan.fill`."""

    step: str
    word: int


class ExportPlan:
    """`fill` takes the members' words, in order, for any number of processes at once."""

    def __init__(self, members: Sequence[ExportedLeaf], version: Version) -> None:
        self._version = version
        self._series: list[Series] = []
        self._cells: list[list[_Cell]] = []
        self._metrics: dict[str, Metric] = {}
        self._taken: set[tuple[str, tuple[tuple[str, str], ...]]] = set()
        self.clashes = 0  # series left out, because another path gives the same name
        word = 0
        for member in members:
            self._add(member, word)
            word += member.leaf.words
        order = order_by_metric(self._series)
        self.layout = Layout(SCOPE, (self._series[i] for i in order))
        cells = [cell for index in order for cell in self._cells[index]]
        self._source: Indices = np.array([cell.word for cell in cells], np.intp)
        self._steps = {
            step: np.flatnonzero([cell.step == step for cell in cells])
            for step in ("nanoseconds", "float", "mean", "stddev", "zero")
        }
        self._counts = [
            (int(first), int(end))
            for one, first, end in zip(
                self.layout.series, self.layout.first_cell, self.layout.first_cell[1:], strict=False
            )
            if one.metric.kind is Kind.HISTOGRAM
        ]
        del self._series, self._cells, self._metrics, self._taken

    def _add(self, member: ExportedLeaf, word: int) -> None:
        leaf, is_new = member.leaf, self._version == "2.8"
        if leaf.type is NodeType.MEMINFO:
            return
        if leaf.bounds and is_new:
            cells = [_Cell("zero", word), _Cell("float", word), *[_Cell("zero", word)] * 2]
            cells += [_Cell("copy", word + _BUCKETS + i) for i in range(len(leaf.bounds))]
            self._put(member, "", "", Kind.HISTOGRAM, cells)
            return
        is_time = leaf.type in (NodeType.SNAPSHOT, NodeType.DURATION)
        kind = Kind.SUM if leaf.type is NodeType.COUNTER else Kind.GAUGE
        self._put(member, "", "", kind, [_Cell("nanoseconds" if is_time else "copy", word)])
        if not leaf.has_stats:
            return
        totals = Kind.SUM if is_new else Kind.GAUGE
        for suffix, note, kind, step, place in (
            ("_min", "min value", Kind.GAUGE, "copy", _MIN),
            ("_max", "max value", Kind.GAUGE, "copy", _MAX),
            ("_mean", "mean", Kind.GAUGE, "mean", _SUM),
            ("_stddev", "std dev", Kind.GAUGE, "stddev", _SUM),
            ("_sum", "sum", totals, "copy", _SUM),
            ("_sumsquares", "sum of squares", totals, "bits", _SQUARES),
            ("_samples", "samples", Kind.SUM, "copy", _SAMPLES),
        ):
            self._put(member, suffix, f" ({note})", kind, [_Cell(step, word + place)])

    def _put(
        self, member: ExportedLeaf, suffix: str, note: str, kind: Kind, cells: list[_Cell]
    ) -> None:
        name = member.name + suffix
        metric = self._metrics.get(name)
        if metric is None:
            # Other names pass the usual translation unchanged, so they need not carry themselves.
            exact = kind is Kind.SUM or "__" in name or name.endswith("_")
            metadata = ((PROMETHEUS_NAME, name),) if exact else ()
            description = member.leaf.description + note
            metric = Metric(name, kind, "", description, kind is Kind.SUM, False, metadata)
            self._metrics[name] = metric
        if metric.kind is not kind or (name, member.labels) in self._taken:
            self.clashes += 1
            return
        self._taken.add((name, member.labels))
        if kind is Kind.HISTOGRAM:
            bounds = tuple(map(float, member.leaf.bounds[:-1]))
            self._series.append(Series.histogram(metric, member.labels, bounds))
        else:
            is_float = cells[0].step in ("mean", "stddev", "bits")
            self._series.append(Series.number(metric, member.labels, is_float))
        self._cells.append(cells)

    def fill(self, words: Words) -> Words:
        """A row of cells for each row of words."""
        cells = words[:, self._source]
        floats, steps = cells.view(np.float64), self._steps
        at = steps["nanoseconds"]
        cells[:, at] = cells[:, at] * np.uint64(10**9) + words[:, self._source[at] + _NANOSECONDS]
        floats[:, steps["float"]] = cells[:, steps["float"]].astype(np.float64)
        cells[:, steps["zero"]] = 0
        # Every mean has its deviation, but a clash may have taken either, so each finds its words.
        floats[:, steps["mean"]] = self._moments(words, steps["mean"])[0]
        floats[:, steps["stddev"]] = self._deviation(words, steps["stddev"])
        for first, end in self._counts:
            # Under a busy writer `samples` seldom equals the buckets' total; a histogram must.
            cells[:, first] = cells[:, first + FIRST_BUCKET : end].sum(axis=1)
        return cells

    def _moments(self, words: Words, at: Indices) -> tuple[np.ndarray, np.ndarray]:
        sums = self._source[at]
        samples = words[:, sums + (_SAMPLES - _SUM)].astype(np.float64)
        return words[:, sums] / np.maximum(samples, 1) * (samples > 0), samples

    def _deviation(self, words: Words, at: Indices) -> np.ndarray:
        mean, samples = self._moments(words, at)
        squares = words[:, self._source[at] + (_SQUARES - _SUM)].view(np.float64)
        with np.errstate(all="ignore"):
            spread = np.where(samples > 1, squares - samples * mean * mean, 0)
            deviation: np.ndarray = np.sqrt(np.fmax(spread, 0) / np.maximum(samples - 1, 1))
        return deviation
