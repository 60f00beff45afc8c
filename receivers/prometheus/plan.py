"""Gathers a page's samples into OTLP series, and notes which line fills each cell."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from racktel.api import Frame, Layout, Metric, Scope, Series
from racktel.model.layout import order_by_metric
from racktel.model.series import FIRST_BUCKET, HAS_START, HAS_SUM, PROMETHEUS_NAME, Kind

Labels: TypeAlias = tuple[tuple[str, str], ...]

_SCOPE = Scope("racktel.prometheus")
_BOUND_LABELS = {"histogram": "le", "summary": "quantile"}
_ZERO = -1  # as a line: the 0 that follows the page's values


class ScrapedSample(NamedTuple):
    line: int
    name: str
    labels: Labels


class _Built(NamedTuple):
    series: Series
    lines: list[int]  # of its cells
    less: list[int]  # what to subtract from each: Prometheus's buckets include those below


class _Group:
    """The samples of one histogram or summary."""

    def __init__(self) -> None:
        self.samples: list[ScrapedSample] = []
        self.totals: dict[str, int] = {}  # the lines of `_count` and `_sum`
        self.bounds: dict[float, int] = {}


class ScrapePlan:
    """Each metric keeps its exact name. A distribution that lacks a part stays plain gauges."""

    def __init__(
        self, samples: list[ScrapedSample], types: Mapping[str, str], helps: Mapping[str, str]
    ) -> None:
        self._helps = helps
        self._metrics: dict[tuple[str, Kind], Metric] = {}
        plain, groups = _grouped(samples, types)
        built = []
        for (name, labels), group in groups.items():
            if distribution := self._distribution(name, types[name], labels, group):
                built.append(distribution)
            else:
                plain += group.samples
        for line, name, labels in plain:
            family = name if name in types else name.removesuffix("_total")
            kind = Kind.SUM if types.get(family) == "counter" else Kind.GAUGE
            series = Series.number(self._metric(name, kind), labels, True)
            built.append(_Built(series, [line], [_ZERO]))
        built = [built[i] for i in order_by_metric([one.series for one in built])]
        self.layout = Layout(_SCOPE, (one.series for one in built))
        self._lines = np.array([line for one in built for line in one.lines], np.intp)
        self._less = np.array([line for one in built for line in one.less], np.intp)
        self._first_lines = self._lines[self.layout.first_cell[:-1]]
        self._counts = np.flatnonzero(~self.layout.float_cells)

    def without_whole_counts(self, values: NDArray[np.float64]) -> set[str]:
        """The distributions with a count that is fractional, negative or no number."""
        counts = self._bucket_counts(np.append(values, 0.0))
        unfit = ~((counts >= 0) & (counts <= 2.0**63) & (counts == np.floor(counts)))
        owners = np.searchsorted(self.layout.first_cell, self._counts[unfit], "right") - 1
        return {self.layout.series[owner].metric.name for owner in owners.tolist()}

    def frame(self, values: NDArray[np.float64], times: NDArray[np.uint64]) -> Frame:
        """From each line's value and time. Every count must be whole."""
        values = np.append(values, 0.0)
        words = values[self._lines].view(np.uint64)
        words[self._counts] = self._bucket_counts(values).astype(np.uint64)
        return self.layout.frame(words, times[self._first_lines])

    def _bucket_counts(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        with np.errstate(invalid="ignore", over="ignore"):
            return values[self._lines[self._counts]] - values[self._less[self._counts]]

    def _metric(self, name: str, kind: Kind) -> Metric:
        if (name, kind) not in self._metrics:
            exact, is_counter = ((PROMETHEUS_NAME, name),), kind is Kind.SUM
            # OpenMetrics describes a family, whose name lacks its samples' ending.
            family = name.removesuffix("_total").removesuffix("_info")
            description = self._helps.get(name) or self._helps.get(family, "")
            self._metrics[name, kind] = Metric(
                name, kind, "", description, is_counter, False, exact
            )
        return self._metrics[name, kind]

    def _distribution(self, name: str, kind: str, labels: Labels, group: _Group) -> _Built | None:
        count, total = group.totals.get("count"), group.totals.get("sum", _ZERO)
        if count is None or len(group.samples) != len(group.totals) + len(group.bounds):
            return None
        bounds = tuple(sorted(group.bounds))
        lines = [group.bounds[bound] for bound in bounds]
        less = [_ZERO] * FIRST_BUCKET
        if kind == "histogram" and bounds[-1:] == (math.inf,):
            metric = self._metric(name, Kind.HISTOGRAM)
            series = Series.histogram(metric, labels, bounds[:-1], total != _ZERO)
            less += [_ZERO, *lines[:-1]]
        elif kind == "summary" and total != _ZERO and all(0 <= bound <= 1 for bound in bounds):
            metric = self._metric(name, Kind.SUMMARY)
            series = Series(metric, labels, False, HAS_START | HAS_SUM, bounds, len(bounds))
            less += [_ZERO] * len(bounds)
        else:
            return None
        return _Built(series, [count, total, _ZERO, _ZERO, *lines], less)


def _grouped(
    samples: list[ScrapedSample], types: Mapping[str, str]
) -> tuple[list[ScrapedSample], dict[tuple[str, Labels], _Group]]:
    plain = []
    groups: dict[tuple[str, Labels], _Group] = {}
    for sample in samples:
        family, _, part = sample.name.rpartition("_")
        if types.get(sample.name) == "summary":
            family, part = sample.name, "bucket"
        elif sample.name in types or (part == "bucket" and types.get(family) != "histogram"):
            part = ""
        bound_label = _BOUND_LABELS.get(types.get(family, ""))
        if not bound_label or part not in ("count", "sum", "bucket"):
            plain.append(sample)
            continue
        labels = dict(sample.labels)
        bound = _number(labels.pop(bound_label, "")) if part == "bucket" else math.nan
        group = groups.setdefault((family, tuple(labels.items())), _Group())
        group.samples.append(sample)
        if part != "bucket":
            group.totals[part] = sample.line
        elif not math.isnan(bound):
            group.bounds[bound] = sample.line
    return plain, groups


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
