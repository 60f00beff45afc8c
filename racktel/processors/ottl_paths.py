"""The paths and constants that conditions may name."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from racktel.api import Series
from racktel.model.attributes import value_of
from racktel.model.series import COUNT, HAS_SUM, SUM, Kind
from racktel.processors.conditions import Item

Level = Literal["resource", "scope", "metric", "datapoint", "log", "span", "spanevent"]
Getter = Callable[[Item], Any]

_METRIC_TYPES = (Kind.GAUGE, Kind.SUM, Kind.HISTOGRAM, Kind.EXPONENTIAL_HISTOGRAM, Kind.SUMMARY)
SEVERITIES = {
    f"{name}{step + 1 if step else ''}": 4 * place + step + 1
    for place, name in enumerate(("TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL"))
    for step in range(4)
}


def _numbered(prefix: str, names: str) -> dict[str, int]:
    return {prefix + name: number for number, name in enumerate(names.split())}


SPAN_KINDS = _numbered("SPAN_KIND_", "UNSPECIFIED INTERNAL SERVER CLIENT PRODUCER CONSUMER")
CONSTANTS: dict[str, Any] = {
    "true": True,
    "false": False,
    "nil": None,
    "SEVERITY_NUMBER_UNSPECIFIED": 0,
    **{f"SEVERITY_NUMBER_{name}": number for name, number in SEVERITIES.items()},
    **SPAN_KINDS,
    **_numbered("STATUS_CODE_", "UNSET OK ERROR"),
    **_numbered("AGGREGATION_TEMPORALITY_", "UNSPECIFIED DELTA CUMULATIVE"),
    **_numbered("METRIC_DATA_TYPE_", "NONE GAUGE SUM HISTOGRAM EXPONENTIAL_HISTOGRAM SUMMARY"),
}


def _temporality(item: Item) -> int | None:
    metric = item.subject.metric
    return None if metric.kind in (Kind.GAUGE, Kind.SUMMARY) else 1 if metric.delta else 2


def _fields(level: str, holder: str, names: str) -> dict[str, Getter]:
    return {f"{level}.{name}": attrgetter(f"{holder}.{name}") for name in names.split()}


def _id_text(path: str) -> Getter:
    return lambda item: attrgetter(path)(item).hex()


PATHS: dict[str, Getter] = {
    "resource.attributes": attrgetter("resource"),
    **_fields("scope", "scope", "name version"),
    "scope.attributes": lambda item: dict(item.scope.attributes),
    **_fields("metric", "subject.metric", "name description unit"),
    "metric.type": lambda item: _METRIC_TYPES.index(item.subject.metric.kind) + 1,
    "metric.is_monotonic": attrgetter("subject.metric.monotonic"),
    "metric.aggregation_temporality": _temporality,
    "datapoint.attributes": attrgetter("attributes"),
    "datapoint.flags": attrgetter("subject.flags"),
    **_fields("log", "subject", "severity_number severity_text event_name flags"),
    **_fields("log", "subject", "time_unix_nano observed_time_unix_nano"),
    "log.attributes": attrgetter("attributes"),
    "log.body": lambda item: value_of(item.subject.body),
    "log.trace_id.string": _id_text("subject.trace_id"),
    "log.span_id.string": _id_text("subject.span_id"),
    **_fields("span", "span", "name kind status.code status.message trace_state"),
    **_fields("span", "span", "start_time_unix_nano end_time_unix_nano"),
    "span.attributes": lambda item: Item(item.resource, item.scope, item.span).attributes,
    "span.trace_id.string": _id_text("span.trace_id"),
    "span.span_id.string": _id_text("span.span_id"),
    "span.parent_span_id.string": _id_text("span.parent_span_id"),
    **_fields("spanevent", "subject", "name time_unix_nano"),
    "spanevent.attributes": attrgetter("attributes"),
}

# A point's numbers: which series have it, its cell, and its type.
NUMBERS: dict[str, tuple[Callable[[Series], bool], int, type[np.generic]]] = {
    "datapoint.value_int": (lambda s: s.cells == 1 and not s.is_float, 0, np.int64),
    "datapoint.value_double": (lambda s: s.cells == 1 and s.is_float, 0, np.float64),
    "datapoint.count": (lambda s: s.cells > 1, COUNT, np.uint64),
    "datapoint.sum": (lambda s: s.cells > 1 and bool(s.optional & HAS_SUM), SUM, np.float64),
}

VISIBLE: dict[Level, tuple[Level, ...]] = {
    "resource": ("resource",),
    "scope": ("scope", "resource"),
    "metric": ("metric", "scope", "resource"),
    "datapoint": ("datapoint", "metric", "scope", "resource"),
    "log": ("log", "scope", "resource"),
    "span": ("span", "scope", "resource"),
    "spanevent": ("spanevent", "span", "scope", "resource"),
}
