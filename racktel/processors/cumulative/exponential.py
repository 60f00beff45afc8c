"""Adds the buckets of two exponential histograms."""

import math
from collections import Counter
from typing import Any

from opentelemetry.proto.metrics.v1.metrics_pb2 import ExponentialHistogramDataPoint

MAX_BUCKETS = 160  # of each sign; beyond it the scale is lowered, as by the SDKs

_SIDES = "positive", "negative"


def merged_buckets(total: bytes, delta: bytes) -> tuple[bytes, int]:
    """From and to a point's `Series.rest`; also how many observations moved to the zero bucket."""
    if not total:
        return delta, 0
    points = [ExponentialHistogramDataPoint.FromString(rest) for rest in (total, delta)]
    scale = min(point.scale for point in points)
    threshold = max(point.zero_threshold for point in points)
    sides, zeros = [Counter[int]() for _ in _SIDES], 0
    for point in points:
        widened = 0 <= point.zero_threshold < threshold < math.inf and abs(scale) <= 20
        last_zero = math.ceil(math.log2(threshold) * 2.0**scale) - 1 if widened else -math.inf
        for name, counts in zip(_SIDES, sides, strict=True):
            for index, count in _counts(getattr(point, name)):
                if (index := index >> (point.scale - scale)) <= last_zero:
                    zeros += count
                else:
                    counts[index] += count
    shift = 0
    while any(
        side and (max(side) >> shift) - (min(side) >> shift) >= MAX_BUCKETS for side in sides
    ):
        shift += 1
    result = points[1]  # it has the newest exemplars
    result.scale, result.zero_threshold = max(scale - shift, -(2**31)), threshold
    for name, counts in zip(_SIDES, sides, strict=True):
        result.ClearField(name)  # type: ignore[arg-type]
        if counts:
            buckets, offset = getattr(result, name), min(counts) >> shift
            dense = [0] * ((max(counts) >> shift) - offset + 1)
            for index, count in counts.items():
                dense[(index >> shift) - offset] += count
            buckets.offset = min(offset, 2**31 - 1)
            buckets.bucket_counts.extend(count % 2**64 for count in dense)
    return result.SerializeToString(), zeros % 2**64


def _counts(buckets: Any) -> list[tuple[int, int]]:
    return [pair for pair in enumerate(buckets.bucket_counts, buckets.offset) if pair[1]]
