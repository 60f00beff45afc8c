"""Metrics as one object a point: for printing and tests, never for the data path."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from racktel.model.attributes import Value
from racktel.model.batch import Batch
from racktel.model.series import COUNT, FIRST_BUCKET, HAS_SUM, SUM, Kind, Metric


class Distribution(NamedTuple):
    observations: int
    total: float | None
    bounds: tuple[float, ...]  # or a summary's quantiles
    buckets: tuple[float, ...]  # or its quantile values


class Point(NamedTuple):
    resource: Mapping[str, Value]
    metric: Metric
    attributes: dict[str, Value]
    value: float | Distribution | None  # None: the series has ended
    time_ns: int
    start_ns: int


def points(batch: Batch) -> Iterator[Point]:
    for resource, frame in batch.frames():
        layout = frame.layout
        floats = frame.values.view(np.float64).tolist()
        signed, unsigned = frame.values.view(np.int64).tolist(), frame.values.tolist()
        columns = layout.first_cell.tolist(), frame.times.tolist(), frame.starts.tolist()
        for series, cell, time_ns, start_ns in zip(layout.series, *columns, strict=False):
            value: float | Distribution | None
            if series.ended:
                value = None
            elif series.metric.kind <= Kind.SUM:
                value = floats[cell] if series.is_float else signed[cell]
            else:
                source = floats if series.metric.kind is Kind.SUMMARY else unsigned
                value = Distribution(
                    unsigned[cell + COUNT],
                    floats[cell + SUM] if series.optional & HAS_SUM else None,
                    series.bounds,
                    tuple(source[cell + FIRST_BUCKET : cell + series.cells]),
                )
            attributes = dict(series.attributes)
            yield Point(resource.attributes, series.metric, attributes, value, time_ns, start_ns)
