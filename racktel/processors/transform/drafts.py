"""A layout's metrics and series while statements change them."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from racktel.api import Layout, Metric, Series
from racktel.model.series import HAS_START, PROMETHEUS_NAME

from .values import frozen_pairs, thawed_pairs


class NeedsNumbers(Exception):
    """A statement has asked for a number while only the layout was known."""


@dataclass(slots=True)
class PointNumbers:
    """Of one point, or arrays of those of many."""

    start: Any = 0
    time: Any = 0
    value: Any = 0
    count: int = 0
    sum: float = 0.0


@dataclass(slots=True)
class PointDraft:
    series: Series
    source: int  # the series that gives its times
    cells: list[int]  # and the cells that give its values
    attributes: dict[str, Any]
    is_float: bool
    flags: int
    has_start: bool
    factors: list[float] = field(default_factory=list)
    known: PointNumbers | None = None

    @property
    def numbers(self) -> PointNumbers:
        if self.known is None:
            raise NeedsNumbers
        return self.known

    def finished(self, metric: Metric) -> Series:
        return self.series._replace(
            metric=metric,
            attributes=frozen_pairs(self.attributes),
            is_float=self.is_float,
            flags=self.flags,
            optional=self.series.optional | HAS_START * self.has_start,
        )


class MetricDraft:
    def __init__(self, metric: Metric, siblings: "list[MetricDraft]") -> None:
        self.name, self.unit, self.description = metric.name, metric.unit, metric.description
        self.kind, self.monotonic, self.delta = metric.kind, metric.monotonic, metric.delta
        self.metadata = thawed_pairs(metric.metadata)
        self.points: list[PointDraft] = []
        self.siblings = siblings
        self._first_name = metric.name
        siblings.append(self)

    def finished(self) -> Metric:
        if self.name != self._first_name:  # or Prometheus would still get the old name
            self.metadata.pop(PROMETHEUS_NAME, None)
        described = self.name, self.kind, self.unit, self.description
        return Metric(*described, self.monotonic, self.delta, frozen_pairs(self.metadata))


def drafts_of(layout: Layout) -> list[MetricDraft]:
    metrics: list[MetricDraft] = []
    first = layout.first_cell.tolist()
    for metric, run in groupby(enumerate(layout.series), lambda entry: entry[1].metric):
        MetricDraft(metric, metrics).points = [
            PointDraft(
                one,
                index,
                list(range(first[index], first[index + 1])),
                thawed_pairs(one.attributes),
                one.is_float,
                one.flags,
                bool(one.optional & HAS_START),
            )
            for index, one in run
        ]
    return metrics
