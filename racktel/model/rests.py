"""Takes exemplars and exponential buckets out of a scope of metrics, and puts them back.

They change their width in every message. What is left, the steady part, repeats like any other
scope, so it has a layout that lasts. Each point's *rest* is as in `Series.rest`.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from racktel.model import wire
from racktel.model.series import Kind
from racktel.model.views import ONE_OF, view

# Twice what protobuf's parser gets elsewhere, as it takes half the memory here: attributes and
# exemplars stay bytes.
_MAX_BYTES = 2**19
_BODIES = {
    5: "gauge |Numbers",
    7: "sum |Numbers",
    9: "histogram |Histograms",
    10: "exponential |Exponentials",
}
_TIMES = {2: "start fixed64", 3: "time fixed64"}
_TOTALS = _TIMES | {4: "count fixed64", 5: "sum fixed64", 10: "flags uint64"}
_BODY_TAGS = frozenset(wire.tag(kind) for kind in Kind)


def _bodies(points: str, others: dict[int, str]) -> dict[str, dict[int, str]]:
    kinds = "Number", "Histogram", "Exponential"
    return {f"{kind}s": {1: f"points {points}{kind}"} | others for kind in kinds}


@cache
def _steady_class() -> Any:
    texts = {1: "name bytes", 2: "description bytes", 3: "unit bytes", 12: "metadata *bytes"}
    return view(
        "Scope",
        Scope={1: "identity *bytes", 2: "metrics *Metric", 3: "schema_url bytes"},
        Metric=_BODIES | {11: "summary |Summaries"} | texts,
        **_bodies("*", {2: "temporality uint64", 3: "monotonic uint64"}),
        Summaries={1: "points *bytes"},
        Number=_TIMES
        | {4: "double |fixed64", 6: "int |fixed64", 7: "attributes *bytes", 8: "flags uint64"},
        Histogram=_TOTALS
        | {6: "counts *fixed64", 7: "bounds *fixed64", 9: "attributes *bytes"}
        | {11: "min fixed64", 12: "max fixed64"},
        Exponential=_TOTALS
        | {1: "attributes *bytes", 7: "zeros fixed64", 12: "min fixed64", 13: "max fixed64"},
    )


def _rest_class(repeat: str) -> Any:
    return view(
        "Scope",
        Scope={2: f"metrics {repeat}Metric"},
        # Without repeats the parser merges all metrics, which must not make one replace another.
        Metric={
            number: text if repeat else text.replace("|", "")
            for number, text in (_BODIES | {11: "summary |Summaries"}).items()
        },
        **_bodies(repeat, {}),
        Summaries={1: f"points {repeat}Summary"},
        Summary={},
        Number={5: f"exemplars {repeat}bytes"},
        Histogram={8: f"exemplars {repeat}bytes"},
        Exponential={6: "scale uint64", 14: "zero_threshold fixed64"}
        | {8: f"positive {repeat}bytes", 9: f"negative {repeat}bytes"}
        | {11: f"exemplars {repeat}bytes"},
    )


@cache
def _each_rest_class() -> Any:
    return _rest_class("*")


@cache
def _any_rest_class() -> Any:
    return _rest_class("")


def can_take_out(scope: bytes) -> bool:
    """Whether a valid ScopeMetrics message has any rest, and is not too large."""
    if len(scope) > _MAX_BYTES:
        return False
    bodies = _any_rest_class().FromString(scope).metrics.ListFields()
    return any(body.points.ListFields() for _, body in bodies)


def take_out(scope: bytes) -> tuple[bytes, list[bytes]]:
    """The steady message and each point's rest. Fields that OTLP does not know are in neither."""
    steady, varying = _steady_class().FromString(scope), _each_rest_class().FromString(scope)
    steady.DiscardUnknownFields()
    varying.DiscardUnknownFields()
    rests = []
    for metric in varying.metrics:
        if body := metric.WhichOneof(ONE_OF):
            rests += [point.SerializeToString() for point in getattr(metric, body).points]
    return steady.SerializeToString(), rests


class _Metric(NamedTuple):
    own: bytes
    kind: int
    body: bytes  # but for its points
    points: list[slice]


class Joints:
    """Where the points of a steady message stand. It fits all that differ only in numbers."""

    def __init__(self, steady: bytes) -> None:
        self._scope = b""
        self._metrics: list[_Metric] = []
        for key, start, end in wire.fields(steady):
            if key == wire.tag(2):
                self._add_metric(steady, start, end)
            else:
                self._scope += wire.whole_field(steady, key, start, end)

    def _add_metric(self, steady: bytes, at: int, stop: int) -> None:
        own, kind, body, points = b"", 0, b"", []
        for key, start, end in wire.fields(steady, at, stop):
            if key not in _BODY_TAGS:
                own += wire.whole_field(steady, key, start, end)
                continue
            kind = key >> 3
            for inner, first, last in wire.fields(steady, start, end):
                if inner == wire.tag(1):
                    points.append(slice(first, last))
                else:
                    body += wire.whole_field(steady, inner, first, last)
        self._metrics.append(_Metric(own, kind, body, points))

    def put_back(self, steady: bytes, rests: Sequence[bytes]) -> bytes:
        pieces, each = [self._scope], iter(rests)
        for own, kind, body, places in self._metrics:
            points = [wire.delimited(1, steady[place] + next(each)) for place in places]
            pieces.append(wire.delimited(2, own + wire.delimited(kind, b"".join(points) + body)))
        return b"".join(pieces)
