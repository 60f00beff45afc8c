"""The editors of whole metrics. They change drafts, and never see a number."""

from dataclasses import replace
from typing import Literal

from racktel.api import Metric, Series
from racktel.model.series import COUNT, HAS_SUM, SUM, Kind

from .drafts import MetricDraft, PointDraft
from .functions import function
from .values import StatementError, storable


def _copied(point: PointDraft) -> PointDraft:
    return replace(point, attributes=storable(point.attributes), factors=list(point.factors))


@function(level="metric")
def convert_sum_to_gauge(metric: MetricDraft) -> None:
    if metric.kind is Kind.SUM:
        metric.kind, metric.monotonic, metric.delta = Kind.GAUGE, False, False


@function(level="metric")
def convert_gauge_to_sum(
    metric: MetricDraft, string_agg_temp: Literal["delta", "cumulative"], monotonic: bool
) -> None:
    if metric.kind is Kind.GAUGE:
        metric.kind, metric.monotonic = Kind.SUM, monotonic
        metric.delta = string_agg_temp == "delta"


@function(level="metric")
def scale_metric(metric: MetricDraft, multiplier: float, unit: str | None = None) -> None:
    if metric.kind is Kind.EXPONENTIAL_HISTOGRAM:
        raise StatementError("an exponential histogram cannot be scaled")
    metric.unit = metric.unit if unit is None else unit
    for point in metric.points:
        point.factors.append(multiplier)
        bounds = point.series.bounds
        if metric.kind is Kind.HISTOGRAM:
            bounds = tuple(bound * multiplier for bound in bounds)
        point.series = point.series._replace(bounds=bounds, rest=b"")  # exemplars would be wrong


@function(level="metric")
def copy_metric(
    metric: MetricDraft,
    name: str | None = None,
    description: str | None = None,
    unit: str | None = None,
) -> None:
    copy = MetricDraft(metric.finished(), metric.siblings)
    copy.points = list(map(_copied, metric.points))
    for key, value in {"name": name, "description": description, "unit": unit}.items():
        if value is not None:
            setattr(copy, key, value)


@function(level="metric")
def extract_count_metric(metric: MetricDraft, monotonic: bool, suffix: str = "_count") -> None:
    _extract(metric, COUNT, "1", monotonic, suffix)


@function(level="metric")
def extract_sum_metric(metric: MetricDraft, monotonic: bool, suffix: str = "_sum") -> None:
    _extract(metric, SUM, metric.unit, monotonic, suffix)


def _extract(metric: MetricDraft, cell: int, unit: str, monotonic: bool, suffix: str) -> None:
    if metric.kind <= Kind.SUM:
        raise StatementError("it needs a histogram or a summary")
    total = Metric(
        metric.name + suffix, Kind.SUM, unit, metric.description, monotonic, metric.delta
    )
    MetricDraft(total, metric.siblings).points = [
        replace(
            _copied(point),
            series=Series.number(total),
            cells=[point.cells[cell]],
            is_float=cell == SUM,
            factors=list(point.factors) if cell == SUM else [],
        )
        for point in metric.points
        if cell == COUNT or point.series.optional & HAS_SUM
    ]
