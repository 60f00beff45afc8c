"""OTLP's exponential histograms as Prometheus's native ones."""

import struct
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from opentelemetry.proto.metrics.v1.metrics_pb2 import ExponentialHistogramDataPoint

from racktel.formats import varints
from racktel.model import wire
from racktel.model.layout import Frame
from racktel.model.series import COUNT, FIRST_BUCKET, SUM
from racktel.model.template import Indices, Words
from racktel.model.views import view

_FINEST_SCALE, _COARSEST_SCALE = 8, -4
_DEFAULT_ZERO_THRESHOLD = 1e-128
_MAX_ADDED_BUCKETS = 1024  # a sum of deltas loses resolution rather than grow without end
_MAX_INDEX = 2**30
_SPANS_FIELD = 8, 11  # of negative and of positive buckets; their deltas are the next field
_DOUBLES = struct.Struct("<BQBd")  # the sum's bits and the zero threshold, each after its tag
_SUM_TAG, _THRESHOLD_TAG = wire.tag(3, wire.FIXED64), wire.tag(5, wire.FIXED64)
_VARINT_TAGS = [wire.tag(field, wire.VARINT) for field in (1, 4, 6, 15)]
# Counts stay bytes, since most are 0 and protobuf's parser would make each a number.
_SIDES = {8: "positive Side", 9: "negative Side"}
_POINT = view(
    "Point",
    Point=_SIDES | {6: "scale sint32", 14: "zero_threshold double"},
    Side={1: "offset sint32", 2: "counts *bytes"},
)
_UNPACKED = view("Point", Point=_SIDES, Side={2: "count uint64"})


def _points(rests: Sequence[bytes]) -> list[Any]:
    merged = _UNPACKED.FromString(b"".join(rests))
    if merged.positive.HasField("count") or merged.negative.HasField("count"):
        rests = [ExponentialHistogramDataPoint.FromString(one).SerializeToString() for one in rests]
    return list(map(_POINT.FromString, rests))


class Native(NamedTuple):
    """One histogram, for adding up deltas. Buckets are counts by OTLP's index."""

    observations: int = 0
    total: float = 0.0
    scale: int = _FINEST_SCALE
    zero_threshold: float = 0.0
    zeros: int = 0
    negative: dict[int, int] = {}
    positive: dict[int, int] = {}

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


class _Buckets(NamedTuple):
    """The filled ones, in order. Side 2n is histogram n's negative, 2n + 1 its positive."""

    sides: Indices
    places: NDArray[np.int64]  # OTLP's index
    counts: Words

    @staticmethod
    def of(points: Sequence[Any]) -> "_Buckets":
        each = [side for point in points for side in (point.negative, point.positive)]
        packed = [b"".join(side.counts) for side in each]
        text = b"".join(packed)
        numbers = varints.decode(text)
        edges = np.cumsum([0, *map(len, packed)])
        # Bytes that end no number are few, so a side's first number is found by them.
        firsts = edges - np.searchsorted(np.flatnonzero(np.frombuffer(text, np.uint8) > 127), edges)
        filled = np.flatnonzero(numbers != 0)
        sides = np.repeat(np.arange(len(each)), np.diff(np.searchsorted(filled, firsts)))
        shifts = np.array([side.offset for side in each], np.int64) - firsts[:-1]
        return _Buckets(sides, filled + shifts[sides], numbers[filled])

    def coarser(self, steps: NDArray[np.int64]) -> "_Buckets":
        """`steps` has, for each histogram, how many times to halve its resolution."""
        if not (len(self.sides) and steps.any()):
            return self
        places = self.places >> np.minimum(steps, 63)[self.sides >> 1]
        firsts = np.flatnonzero(_differs(places) | _differs(self.sides))
        return _Buckets(self.sides[firsts], places[firsts], np.add.reduceat(self.counts, firsts))

    def encode(self, histograms: int) -> list[bytes]:
        """Each histogram's spans and deltas."""
        found = [b""] * histograms
        if not len(self.sides):
            return found
        begins_side = _differs(self.sides)
        places = self.places + 1  # Prometheus numbers a bucket by its top, OTLP by its bottom
        gaps = places - np.where(begins_side, 0, _before(places) + 1)
        counts = self.counts.view(np.int64)
        deltas = varints.zigzag(counts - np.where(begins_side, 0, _before(counts)))
        firsts = np.flatnonzero(begins_side | (gaps != 0))
        table = np.empty((len(firsts), 6), np.uint64)  # a span, as the varints that it is made of
        table[:, 0] = np.where(self.sides[firsts] & 1, *map(wire.tag, _SPANS_FIELD[::-1]))
        table[:, 2], table[:, 3] = wire.tag(1, wire.VARINT), varints.zigzag(gaps[firsts])
        table[:, 4] = wire.tag(2, wire.VARINT)
        table[:-1, 5], table[-1, 5] = firsts[1:] - firsts[:-1], len(counts) - firsts[-1]
        table[:, 1] = 2 + varints.sizes(table[:, 3]) + varints.sizes(table[:, 5])
        text, edges = varints.encode(np.concatenate((table.ravel(), deltas)))
        starts = np.flatnonzero(np.append(begins_side, True))
        span_edges = edges[6 * np.searchsorted(firsts, starts)].tolist()
        delta_edges = edges[table.size + starts].tolist()
        sides = self.sides[starts[:-1]].tolist()
        for side, (a, b), (c, d) in zip(
            sides, pairwise(span_edges), pairwise(delta_edges), strict=True
        ):
            found[side >> 1] += text[a:b] + wire.delimited(_SPANS_FIELD[side & 1] + 1, text[c:d])
        return found


def _before(numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate((numbers[:1], numbers[:-1]))


def _differs(numbers: NDArray[np.int64]) -> NDArray[np.bool_]:
    """From the one before it; the first always does."""
    found: NDArray[np.bool_] = numbers != _before(numbers)
    found[0] = True
    return found


class Natives(NamedTuple):
    """Several histograms, as columns."""

    observations: Words
    totals: NDArray[np.float64]
    scales: NDArray[np.int64]
    zero_thresholds: list[float]
    zeros: Words
    buckets: _Buckets

    @staticmethod
    def of(
        frame: Frame, indices: Indices, rests: Sequence[bytes]
    ) -> tuple["Natives", NDArray[np.bool_]]:
        """Also gives those for which a store would refuse the request."""
        points = _points(rests)
        cells, values = frame.layout.first_cell[indices], frame.values
        observations, zeros = values[cells + COUNT], values[cells + FIRST_BUCKET]
        scales = np.array([point.scale for point in points], np.int64)
        buckets = _Buckets.of(points)
        owners, counted = buckets.sides >> 1, zeros.copy()
        np.add.at(counted, owners, buckets.counts)
        would_wrap = np.bincount(owners, buckets.counts, len(points)) + zeros >= 2**63
        unfit = (counted != observations) | would_wrap | (scales < _COARSEST_SCALE)
        unfit[owners[np.abs(buckets.places) >= _MAX_INDEX]] = True
        kept = np.minimum(scales, _FINEST_SCALE)
        totals = values[cells + SUM].view(np.float64)
        thresholds = [point.zero_threshold for point in points]
        buckets = buckets.coarser(scales - kept)
        return Natives(observations, totals, kept, thresholds, zeros, buckets), unfit

    @staticmethod
    def joined(each: Sequence[Native]) -> "Natives":
        observations, totals, scales, thresholds, zeros, _, _ = zip(*each, strict=True)
        rows = [
            (side, place, count % 2**63)
            for number, one in enumerate(each)
            for side, counts in enumerate((one.negative, one.positive), 2 * number)
            for place, count in sorted(counts.items())
        ]
        sides, places, counts = np.array(rows, np.int64).reshape(-1, 3).T.copy()
        return Natives(
            np.array([count % 2**63 for count in observations], np.uint64),
            np.array(totals),
            np.array(scales),
            list(thresholds),
            np.array([count % 2**63 for count in zeros], np.uint64),
            _Buckets(sides, places, counts.view(np.uint64)),
        )

    def each(self) -> list[Native]:
        sides: list[dict[int, int]] = [{} for _ in range(2 * len(self.totals))]
        for side, place, count in zip(*(column.tolist() for column in self.buckets), strict=True):
            sides[side][place] = count
        columns = self.observations.tolist(), self.totals.tolist(), self.scales.tolist()
        others = self.zero_thresholds, self.zeros.tolist(), sides[::2], sides[1::2]
        return list(map(Native, *columns, *others))

    def encode(self, times_ns: Words) -> list[bytes]:
        """Each as a TimeSeries's field."""
        count = len(self.totals)
        table = np.empty((count, 8), np.uint64)
        table[:, ::2] = _VARINT_TAGS
        table[:, 1], table[:, 3] = self.observations, varints.zigzag(self.scales)
        table[:, 5], table[:, 7] = self.zeros, times_ns // np.uint64(10**6)
        text, edges = varints.encode(table.ravel())
        pack, totals = _DOUBLES.pack, self.totals.view(np.uint64).tolist()
        return [
            wire.delimited(
                4,
                text[start:end]
                + pack(_SUM_TAG, total, _THRESHOLD_TAG, threshold or _DEFAULT_ZERO_THRESHOLD)
                + buckets,
            )
            for (start, end), total, threshold, buckets in zip(
                pairwise(edges[::8].tolist()),
                totals,
                self.zero_thresholds,
                self.buckets.encode(count),
                strict=True,
            )
        ]
