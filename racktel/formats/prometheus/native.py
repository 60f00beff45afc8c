"""OTLP's exponential histograms as Prometheus's native ones."""

import struct
from collections import Counter
from typing import NamedTuple

import numpy as np
from opentelemetry.proto.metrics.v1.metrics_pb2 import ExponentialHistogramDataPoint

from racktel.formats.prometheus.write_format import STALE_MARKER
from racktel.model import wire
from racktel.model.layout import Frame
from racktel.model.series import COUNT, FIRST_BUCKET, HAS_SUM, SUM

_FINEST_SCALE, _COARSEST_SCALE = 8, -4
_DEFAULT_ZERO_THRESHOLD = 1e-128
_MAX_ADDED_BUCKETS = 1024  # a sum of deltas loses resolution rather than grow without end
_MAX_INDEX = 2**30


class Native(NamedTuple):
    """Buckets are counts by OTLP's index."""

    observations: int = 0
    total: float = 0.0
    scale: int = _FINEST_SCALE
    zero_threshold: float = 0.0
    zeros: int = 0
    negative: dict[int, int] = {}
    positive: dict[int, int] = {}

    @staticmethod
    def of(frame: Frame, index: int) -> "Native | None":
        """None if Prometheus cannot hold the point."""
        series = frame.layout.series[index]
        point = ExponentialHistogramDataPoint.FromString(series.rest)
        if point.scale < _COARSEST_SCALE or not series.optional & HAS_SUM:
            return None
        cells = frame.values[frame.layout.first_cell[index] :]
        negative, positive = (
            {side.offset + at: count for at, count in enumerate(side.bucket_counts) if count}
            for side in (point.negative, point.positive)
        )
        observations, zeros = int(cells[COUNT]), int(cells[FIRST_BUCKET])
        counted = zeros + sum(negative.values()) + sum(positive.values())
        if counted != observations or any(abs(at) >= _MAX_INDEX for at in (*negative, *positive)):
            return None  # the store would refuse the whole request
        total = float(cells.view(np.float64)[SUM])
        native = Native(
            observations, total, point.scale, point.zero_threshold, zeros, negative, positive
        )
        return native._at_scale(min(point.scale, _FINEST_SCALE))

    def _at_scale(self, scale: int) -> "Native":
        if scale == self.scale:
            return self
        negative: Counter[int] = Counter()
        positive: Counter[int] = Counter()
        for merged, side in (negative, self.negative), (positive, self.positive):
            for index, count in side.items():
                merged[index >> (self.scale - scale)] += count
        return self._replace(scale=scale, negative=negative, positive=positive)

    def plus(self, other: "Native") -> "Native":
        scale = min(self.scale, other.scale)
        one, two = self._at_scale(scale), other._at_scale(scale)
        both = Native(
            one.observations + two.observations,
            one.total + two.total,
            scale,
            max(one.zero_threshold, two.zero_threshold),
            one.zeros + two.zeros,
            Counter(one.negative) + Counter(two.negative),
            Counter(one.positive) + Counter(two.positive),
        )
        while both.buckets > _MAX_ADDED_BUCKETS and both.scale > _COARSEST_SCALE:
            both = both._at_scale(both.scale - 1)
        return both

    @property
    def buckets(self) -> int:
        return len(self.negative) + len(self.positive)

    def encode(self, labels: bytes, time_ns: int, ended: bool) -> bytes:
        """A TimeSeries, as a field of the request."""
        total = struct.pack("<Q", STALE_MARKER) if ended else struct.pack("<d", self.total)
        fields = (
            _number(1, self.observations),
            bytes([wire.tag(3, wire.FIXED64)]) + total,
            _number(4, _zigzag(self.scale)),
            bytes([wire.tag(5, wire.FIXED64)]),
            struct.pack("<d", self.zero_threshold or _DEFAULT_ZERO_THRESHOLD),
            _number(6, self.zeros),
            _spans_and_deltas(8, self.negative),
            _spans_and_deltas(11, self.positive),
            _number(15, time_ns // 10**6),
        )
        return wire.delimited(1, labels + wire.delimited(4, b"".join(fields)))


def _number(field: int, number: int) -> bytes:
    return bytes([wire.tag(field, wire.VARINT)]) + wire.varint(number % 2**64)


def _zigzag(number: int) -> int:
    return (2 * number if number >= 0 else -2 * number - 1) % 2**64


def _spans_and_deltas(field: int, buckets: dict[int, int]) -> bytes:
    spans: list[list[int]] = []
    deltas = bytearray()
    expected = before = 0
    for index, count in sorted(buckets.items()):
        index += 1  # Prometheus numbers a bucket by its upper bound, OTLP by its lower
        if not spans or index != expected:
            spans.append([index - expected, 0])
        spans[-1][1] += 1
        deltas += wire.varint(_zigzag(count - before))
        expected, before = index + 1, count
    encoded = (wire.delimited(field, _number(1, _zigzag(at)) + _number(2, n)) for at, n in spans)
    return b"".join(encoded) + (wire.delimited(field + 1, bytes(deltas)) if deltas else b"")
