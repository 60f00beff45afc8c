"""What a statement can name, and how each is read and set."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from racktel.model.series import HAS_SUM, Kind

from .values import Moment, StatementError, expect, storable


@dataclass(slots=True)
class Focus:
    """Where a statement stands in the data. Only the levels down to its context are filled."""

    resource: Any
    scope: Any = None
    metric: Any = None
    datapoint: Any = None
    log: Any = None
    span: Any = None
    spanevent: Any = None
    cache: dict[str, Any] = field(default_factory=dict)


class Accessor(NamedTuple):
    get: Callable[[Focus], Any]
    set: Callable[[Focus, Any], None] | None = None


def _field(route: str, kind: type | None = None, bits: int = 64) -> Accessor:
    """`route` leads from a Focus. Without a `kind` it holds any value."""
    holder_route, _, name = route.rpartition(".")
    holder: Callable[[Focus], Any] = attrgetter(holder_route) if holder_route else lambda at: at

    def set_(at: Focus, value: Any) -> None:
        value = storable(expect(value, kind) if kind else value)
        setattr(holder(at), name, value % 2**bits if kind is int else value)

    return Accessor(attrgetter(route), set_)


def _as_time(number: Accessor) -> Accessor:
    def set_(at: Focus, value: Any) -> None:
        assert number.set
        number.set(at, expect(value, Moment).ns)

    return Accessor(lambda at: Moment(number.get(at)), set_)


def _times(level: str, holder: str, names: str) -> dict[str, Accessor]:
    numbers = {name: _field(f"{holder}.{name}_unix_nano", int) for name in names.split()}
    return {f"{level}.{name}_unix_nano": one for name, one in numbers.items()} | {
        f"{level}.{name}": _as_time(one) for name, one in numbers.items()
    }


def _ids(level: str, **sizes: int) -> dict[str, Accessor]:
    found = {}
    for name, size in sizes.items():
        found[f"{level}.{name}"], found[f"{level}.{name}.string"] = _id(level, name, size)
    return found


def _id(level: str, name: str, size: int) -> tuple[Accessor, Accessor]:
    def get(at: Focus) -> bytes:
        return getattr(getattr(at, level).message, name) or bytes(size)

    def set_(at: Focus, value: Any) -> None:
        if len(expect(value, bytes)) != size:
            raise StatementError(f"`{name}` has {size} bytes")
        setattr(getattr(at, level).message, name, value if any(value) else b"")

    def set_text(at: Focus, value: Any) -> None:
        set_(at, from_hex(expect(value, str)))

    return Accessor(get, set_), Accessor(lambda at: get(at).hex(), set_text)


def from_hex(text: str) -> bytes:
    try:
        return bytes.fromhex(text)
    except ValueError:
        raise StatementError("an id must be hexadecimal") from None


def _texts(level: str, holder: str, names: str) -> dict[str, Accessor]:
    return {f"{level}.{name}": _field(f"{holder}.{name}", str) for name in names.split()}


def _enums(level: str, names: str) -> dict[str, Accessor]:
    return {f"{level}.{n}": _field(f"{level}.message.{n}", int, 31) for n in names.split()}


def _value(kind: type) -> Accessor:
    """As in the Collector, a point of the other type reads as 0, and takes the type that is set."""

    def get(at: Focus) -> Any:
        point = at.datapoint
        if point.series.metric.kind > Kind.SUM:
            return None
        return point.numbers.value if point.is_float == (kind is float) else kind()

    def set_(at: Focus, value: Any) -> None:
        point = at.datapoint
        if point.series.metric.kind <= Kind.SUM:
            expect(value.item(0) if isinstance(value, np.ndarray) else value, kind)
            point.numbers.value, point.is_float = value, kind is float

    return Accessor(get, set_)


def _total(at: Focus, name: str) -> Any:
    series = at.datapoint.series
    if series.metric.kind <= Kind.SUM:
        return None
    return (
        0.0
        if name == "sum" and not series.optional & HAS_SUM
        else getattr(at.datapoint.numbers, name)
    )


def _point_time(name: str) -> Accessor:
    def set_(at: Focus, value: Any) -> None:
        expect(value.item(0) if isinstance(value, np.ndarray) else value, int)
        setattr(at.datapoint.numbers, name, value)
        at.datapoint.has_start |= name == "start"

    return Accessor(attrgetter(f"datapoint.numbers.{name}"), set_)


def _temporality(at: Focus) -> int | None:
    return None if at.metric.kind in (Kind.GAUGE, Kind.SUMMARY) else 2 - bool(at.metric.delta)


def _set_temporality(at: Focus, value: Any) -> None:
    at.metric.delta = _temporality(at) is not None and expect(value, int) == 1


def _set_monotonic(at: Focus, value: Any) -> None:
    at.metric.monotonic = expect(value, bool) and at.metric.kind is Kind.SUM


_SPAN_KINDS = "Unspecified", "Internal", "Server", "Client", "Producer", "Consumer"
_WITH_ATTRIBUTES = "resource", "scope", "datapoint", "log", "span", "spanevent"

# The numbers of a point that statements can work on as arrays.
COLUMNS = {
    "datapoint.value_double": _value(float),
    "datapoint.value_int": _value(int),
    "datapoint.time_unix_nano": _point_time("time"),
    "datapoint.start_time_unix_nano": _point_time("start"),
}
ACCESSORS: dict[str, Accessor] = {
    **{f"{level}.attributes": _field(f"{level}.attributes", dict) for level in _WITH_ATTRIBUTES},
    **{f"{level}.cache": _field("cache", dict) for level in (*_WITH_ATTRIBUTES, "metric")},
    **_texts("resource", "resource", "schema_url"),
    **_texts("scope", "scope", "name version schema_url"),
    **_texts("metric", "metric", "name description unit"),
    "metric.metadata": _field("metric.metadata", dict),
    "metric.type": Accessor(lambda at: list(Kind).index(at.metric.kind) + 1),
    "metric.aggregation_temporality": Accessor(_temporality, _set_temporality),
    "metric.is_monotonic": Accessor(
        lambda at: at.metric.monotonic if at.metric.kind is Kind.SUM else None, _set_monotonic
    ),
    **COLUMNS,
    "datapoint.time": _as_time(COLUMNS["datapoint.time_unix_nano"]),
    "datapoint.start_time": _as_time(COLUMNS["datapoint.start_time_unix_nano"]),
    "datapoint.count": Accessor(lambda at: _total(at, "count")),
    "datapoint.sum": Accessor(lambda at: _total(at, "sum")),
    "datapoint.flags": _field("datapoint.flags", int, 32),
    "log.body": _field("log.body"),
    "log.body.string": Accessor(lambda at: at.log.body_text(), _field("log.body", str).set),
    **_texts("log", "log.message", "severity_text event_name"),
    **_enums("log", "severity_number flags dropped_attributes_count"),
    **_times("log", "log.message", "time observed_time"),
    **_ids("log", trace_id=16, span_id=8),
    **_texts("span", "span.message", "name status.message trace_state"),
    **_enums("span", "kind status.code flags dropped_attributes_count"),
    "span.kind.string": Accessor(
        lambda at: dict(enumerate(_SPAN_KINDS)).get(at.span.message.kind, "")
    ),
    **_times("span", "span.message", "start_time end_time"),
    **_ids("span", trace_id=16, span_id=8, parent_span_id=8),
    **_texts("spanevent", "spanevent.message", "name"),
    **_times("spanevent", "spanevent.message", "time"),
}
