"""Walks a validated ScopeMetrics message to find its layout and where its numbers stand."""

import struct

import numpy as np
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope

from racktel.model import wire
from racktel.model.attributes import Value, decode_pair, value_of
from racktel.model.layout import Layout
from racktel.model.series import (
    COUNT,
    FIRST_BUCKET,
    HAS_MAX,
    HAS_MIN,
    HAS_START,
    HAS_SUM,
    MAX,
    MIN,
    SUM,
    Kind,
    Metric,
    Scope,
    Series,
)
from racktel.model.template import ATTRIBUTES_FIELD, FLAGS_FIELD, MIN_FIELD, Indices
from racktel.model.wire import FIXED64, VARINT, Irregular, fields, tag
from racktel.system.turns import Steps, finish

_KINDS = {tag(kind): kind for kind in Kind}
_FIRST, _SECOND, _THIRD, _METADATA = tag(1), tag(2), tag(3), tag(12)
_START, _TIME = tag(2, FIXED64), tag(3, FIXED64)
_AS_DOUBLE, _AS_INT, _NUMBER_ATTRIBUTE = tag(4, FIXED64), tag(6, FIXED64), tag(7)
_COUNT, _SUM = tag(4, FIXED64), tag(5, FIXED64)
_BYTES_PER_STEP = 2**13


def learn(encoded: bytes) -> tuple[Layout, Indices]:
    """The layout, and a template's offsets for this very message. Raises Irregular."""
    return finish(learning(encoded))


def learning(encoded: bytes) -> Steps[tuple[Layout, Indices]]:
    walk = _Walk(encoded)
    identity, schema_url = InstrumentationScope(), ""
    for key, start, end in fields(encoded):
        if key == _SECOND:
            yield from walk.metric(start, end)
        elif key == _FIRST:
            identity.MergeFromString(encoded[start:end])
        elif key == _THIRD:
            schema_url = encoded[start:end].decode()
        if walk.is_due_to_pause(end):
            yield
    attributes = tuple((pair.key, value_of(pair.value)) for pair in identity.attributes)
    scope = Scope(identity.name, identity.version, attributes, schema_url)
    layout = Layout(scope, walk.series)
    yield
    return layout, np.array(walk.starts + walk.times + walk.cells, np.intp)


class _Walk:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.absent = len(data)  # the offset of a template's spare bytes
        self.series: list[Series] = []
        self.starts: list[int] = []
        self.times: list[int] = []
        self.cells: list[int] = []
        self._pause_at = _BYTES_PER_STEP

    def is_due_to_pause(self, at: int) -> bool:
        if is_due := at > self._pause_at:
            self._pause_at = at + _BYTES_PER_STEP
        return is_due

    def metric(self, at: int, stop: int) -> Steps[None]:
        data = self.data
        texts = {_FIRST: "", _SECOND: "", _THIRD: ""}
        metadata = []
        body: tuple[Kind, int, int] | None = None
        for key, start, end in fields(data, at, stop):
            if key in texts:
                texts[key] = data[start:end].decode()
            elif key in _KINDS:
                if body:
                    raise Irregular("a metric with two bodies")
                body = _KINDS[key], start, end
            elif key == _METADATA:
                metadata.append(decode_pair(data[start:end]))
        if body is None:
            return
        kind = body[0]
        points, delta, monotonic = [], False, False
        for key, start, end in fields(data, body[1], body[2]):
            if key == _FIRST:
                points.append((start, end))
            elif key == tag(2, VARINT) and kind not in (Kind.GAUGE, Kind.SUMMARY):
                delta = wire.read_varint(data, start)[0] == 1
            elif key == tag(3, VARINT) and kind is Kind.SUM:
                monotonic = wire.read_varint(data, start)[0] != 0
        name, description, unit = texts.values()
        metric = Metric(name, kind, unit, description, monotonic, delta, tuple(metadata))
        read = self._number if kind <= Kind.SUM else self._distribution
        for start, end in points:
            read(metric, start, end)
            if end > self._pause_at and self.is_due_to_pause(end):
                yield

    def _number(self, metric: Metric, at: int, stop: int) -> None:
        data = self.data
        start_at = time_at = value_at = self.absent
        attributes, is_float, optional, flags, rest = [], False, 0, 0, bytearray()
        for key, start, end in fields(data, at, stop):
            if key == _NUMBER_ATTRIBUTE:
                attributes.append(decode_pair(data[start:end]))
            elif key == _TIME:
                time_at = start
            elif key == _START:
                start_at, optional = start, HAS_START
            elif key in (_AS_DOUBLE, _AS_INT):
                value_at, is_float = start, key == _AS_DOUBLE
            elif key == tag(8, VARINT):
                flags = wire.read_varint(data, start)[0] & 0xFFFF_FFFF
            else:
                rest += wire.whole_field(data, key, start, end)
        if value_at == self.absent:
            flags |= 1  # a point with no value must not turn into a zero
        self.series.append(
            Series(metric, tuple(attributes), is_float, optional, (), 0, flags, bytes(rest))
        )
        self.starts.append(start_at)
        self.times.append(time_at)
        self.cells.append(value_at)

    def _distribution(self, metric: Metric, at: int, stop: int) -> None:
        data, kind = self.data, metric.kind
        places = {_COUNT: (COUNT, 0), _SUM: (SUM, HAS_SUM)}
        cells = [self.absent] * FIRST_BUCKET
        if kind is not Kind.SUMMARY:
            places[tag(MIN_FIELD[kind], FIXED64)] = MIN, HAS_MIN
            places[tag(MIN_FIELD[kind] + 1, FIXED64)] = MAX, HAS_MAX
        if kind is Kind.EXPONENTIAL_HISTOGRAM:
            places[tag(7, FIXED64)] = FIRST_BUCKET, 0
            cells.append(self.absent)
        start_at = time_at = self.absent
        optional = HAS_SUM if kind is Kind.SUMMARY else 0  # a summary leaves out a sum of zero
        attributes: list[tuple[str, Value]] = []
        bounds: list[float] = []
        flags, rest = 0, bytearray()
        for key, start, end in fields(data, at, stop):
            if key == tag(ATTRIBUTES_FIELD[kind]):
                attributes.append(decode_pair(data[start:end]))
            elif key == _TIME:
                time_at = start
            elif key == _START:
                start_at, optional = start, optional | HAS_START
            elif key in places:
                cells[places[key][0]] = start
                optional |= places[key][1]
            elif key == tag(FLAGS_FIELD[kind], VARINT):
                flags = wire.read_varint(data, start)[0] & 0xFFFF_FFFF
            elif kind is Kind.HISTOGRAM and key in (tag(6), tag(6, FIXED64)):
                cells += range(start, end, 8)
            elif kind is Kind.HISTOGRAM and key in (tag(7), tag(7, FIXED64)):
                bounds += struct.unpack_from(f"<{(end - start) // 8}d", data, start)
            elif kind is Kind.SUMMARY and key == tag(6):
                entry = {inner: place for inner, place, _ in fields(data, start, end)}
                place = entry.get(tag(1, FIXED64))
                bounds.append(0.0 if place is None else struct.unpack_from("<d", data, place)[0])
                cells.append(entry.get(tag(2, FIXED64), self.absent))
            else:
                rest += wire.whole_field(data, key, start, end)
        buckets = len(cells) - FIRST_BUCKET
        self.series.append(
            Series(
                metric, tuple(attributes), False, optional, (*bounds,), buckets, flags, bytes(rest)
            )
        )
        self.starts.append(start_at)
        self.times.append(time_at)
        self.cells += cells
