"""Compiles a layout into Prometheus samples, whose values then come from array operations."""

import bisect
import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from opentelemetry.proto.metrics.v1.metrics_pb2 import ExponentialHistogramDataPoint

from racktel.formats.labels import Labeller, Labels
from racktel.model.layout import Frame, Layout
from racktel.model.series import COUNT, FIRST_BUCKET, HAS_SUM, SUM, Kind, Metric, Scope, Series
from racktel.model.template import Indices

# Classic buckets must not change between points, so exponential ones fold into a fixed set.
_FOLDED_POWERS = np.arange(-20, 41)
FOLDED_BOUNDS = 0.0, *(2.0**_FOLDED_POWERS).tolist()
# Names and scope labels stand once in OTLP but in every sample here, so a small request can swell.
MAX_LAYOUT_TEXT = 128 * 2**20
_LABEL_OVERHEAD = 16
_SAMPLE_OVERHEAD = 64
_TYPES = {Kind.SUMMARY: "summary", Kind.HISTOGRAM: "histogram"}
_TYPES[Kind.EXPONENTIAL_HISTOGRAM] = "histogram"


class Family(NamedTuple):
    name: str
    type: str
    help: str


class Sample(NamedTuple):
    family: Family
    name: str
    labels: Labels  # the point's and the scope's, but not the resource's


class _Recipe(NamedTuple):
    """A sample is one cell, or the sum of the cells from `cell` up to `end`."""

    suffix: str
    cell: int
    label: tuple[str, str] | None = None
    end: int = -1


class Values:
    """How to get the samples' values and times from a frame."""

    def __init__(self, series: list[int], recipes: list[_Recipe], layout: Layout) -> None:
        self.series: Indices = np.array(series, np.intp)  # the series that each sample is of
        first = layout.first_cell[self.series]
        self._cells = first + np.array([recipe.cell for recipe in recipes], np.intp)
        self._summed = np.flatnonzero([recipe.end >= 0 for recipe in recipes])
        self._ends = first[self._summed] + np.array([recipes[i].end for i in self._summed], np.intp)
        self._folded = [row for row, one in enumerate(recipes) if one.label is _FOLDED_LABELS[0]]
        self.delta = np.array([layout.series[i].metric.delta for i in series], np.bool_)
        self.ended = np.array([layout.series[i].ended for i in series], np.bool_)

    def of(self, frame: Frame, rests: Sequence[bytes] = ()) -> NDArray[np.float64]:
        """`rests` are needed for a steady frame."""
        values = frame.numbers()[self._cells]
        if len(self._summed):
            # Wrapping integer sums: a difference is exact whatever the other cells hold.
            running = np.zeros(frame.layout.cells + 1, np.uint64)
            np.cumsum(frame.values, out=running[1:])
            totals = running[self._ends] - running[self._cells[self._summed]]
            values[self._summed] = totals
        if self._folded and (rests := rests or frame.layout.rests):
            for row in self._folded:
                values[row : row + len(_FOLDED_LABELS)] += _folded_counts(rests[self.series[row]])
        return values


class Compiled(NamedTuple):
    samples: list[Sample]
    values: Values
    unusable: int  # points with no possible name, with unfitting bounds, or past MAX_LAYOUT_TEXT


def compile_samples(layout: Layout, labeller: Labeller, fold: bool = True) -> Compiled:
    """Exponential histograms are folded into classic ones, or without `fold` left out."""
    scope_labels = labeller.of_scope(layout.scope)
    families: dict[Metric, Family] = {}
    shared: dict[Labels, Labels] = {}
    samples, owners, recipes, unusable = [], [], [], 0
    room, scope_text = MAX_LAYOUT_TEXT, _text_size(scope_labels)
    for index, series in enumerate(layout.series):
        metric = series.metric
        if not fold and metric.kind is Kind.EXPONENTIAL_HISTOGRAM:
            continue
        family = families.get(metric)
        if family is None:
            kind = _TYPES.get(metric.kind, "counter" if metric.monotonic else "gauge")
            family = Family(labeller.naming.metric(metric), kind, metric.description)
            families[metric] = family
        own = list(_recipes(series)) if family.name else []
        labels = labeller.of_attributes(series.attributes)
        text = len(own) * (_SAMPLE_OVERHEAD + len(family.name) + _text_size(labels) + scope_text)
        if not own or text > room:
            unusable += 1
            continue
        room -= text
        labels |= scope_labels
        reserved = {"histogram": "le", "summary": "quantile"}.get(family.type)
        if reserved in labels:
            labels[f"exported_{reserved}"] = labels.pop(reserved)
        plain = tuple(sorted(labels.items()))
        at = bisect.bisect(plain, (reserved,)) if reserved else 0
        before, after = plain[:at], plain[at:]
        for recipe in own:
            pairs = (*before, recipe.label, *after) if recipe.label else plain
            name = family.name + recipe.suffix
            samples.append(Sample(family, name, shared.setdefault(pairs, pairs)))
            owners.append(index)
            recipes.append(recipe)
    return Compiled(samples, Values(owners, recipes, layout), unusable)


def _text_size(labels: dict[str, str]) -> int:
    return sum(map(len, (*labels, *labels.values()))) + _LABEL_OVERHEAD * len(labels)


def info_layout(labels: Labels) -> Layout:
    """A resource's `target_info`, whose value is always 1."""
    return Layout(Scope(), [Series(Metric.gauge("target_info", "", "Target metadata"), labels)])


def _recipes(series: Series) -> Iterator[_Recipe]:
    kind = series.metric.kind
    if kind <= Kind.SUM:
        yield _Recipe("", 0)
        return
    if kind is Kind.SUMMARY:
        for index, quantile in enumerate(series.bounds):
            yield _Recipe("", FIRST_BUCKET + index, ("quantile", format_bound(quantile)))
    elif kind is Kind.EXPONENTIAL_HISTOGRAM:
        for label in _FOLDED_LABELS:
            yield _Recipe("_bucket", FIRST_BUCKET, label, FIRST_BUCKET + 1)
    elif series.buckets == len(series.bounds) + 1 and _ascending(series.bounds):
        for index, bound in enumerate(filter(lambda bound: bound != math.inf, series.bounds)):
            label = "le", format_bound(bound)
            yield _Recipe("_bucket", FIRST_BUCKET, label, FIRST_BUCKET + index + 1)
    elif series.buckets or series.bounds:
        return
    if kind is not Kind.SUMMARY:
        yield _Recipe("_bucket", COUNT, ("le", "+Inf"), COUNT + 1)
    if series.optional & HAS_SUM:
        yield _Recipe("_sum", SUM)
    yield _Recipe("_count", COUNT, None, COUNT + 1)


def _ascending(bounds: tuple[float, ...]) -> bool:
    return all(low < high for low, high in zip(bounds, bounds[1:], strict=False))


def _folded_counts(rest: bytes) -> list[float]:
    """For each folded bound, how many observations outside the zero bucket are at or below it."""
    point = ExponentialHistogramDataPoint.FromString(rest)
    negative = float(sum(point.negative.bucket_counts))
    running = np.cumsum([0.0, *point.positive.bucket_counts]) + negative
    # Bucket i ends at 2 ** ((i + 1) / 2 ** scale).
    ending_below = np.floor(_FOLDED_POWERS * 2.0 ** max(-30, min(point.scale, 30)))
    included = np.clip(ending_below - point.positive.offset, 0, len(running) - 1)
    return [negative, *running[included.astype(np.intp)].tolist()]


def format_bound(bound: float) -> str:
    """As Go writes it, because `le` is compared as text: 255, 0.5, 1.048575e+06."""
    if not math.isfinite(bound):
        return "NaN" if math.isnan(bound) else "+Inf" if bound > 0 else "-Inf"
    number = Decimal(repr(bound)).normalize()
    if -4 <= number.adjusted() < 6:
        return f"{number:f}"
    mantissa, _, exponent = f"{number:e}".partition("e")
    return f"{mantissa}e{int(exponent):+03d}"


_FOLDED_LABELS = [("le", format_bound(bound)) for bound in FOLDED_BOUNDS]


def partition(samples: list[Sample], names: frozenset[str]) -> list[tuple[Labels, Indices]]:
    """Group samples by their labels that are among a resource's `names`.

    A series that comes several times falls into later groups, so each group has it once.
    """
    groups: dict[tuple[int, Labels], list[int]] = {}
    seen: dict[tuple[str, Labels], int] = {}
    for index, sample in enumerate(samples):
        turn = seen[sample[1:]] = seen.get(sample[1:], -1) + 1
        clashing = tuple(pair for pair in sample.labels if pair[0] in names)
        groups.setdefault((turn, clashing), []).append(index)
    return [(clashing, np.array(group, np.intp)) for (_, clashing), group in groups.items()]
