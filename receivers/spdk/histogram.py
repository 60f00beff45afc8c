"""Folds SPDK's thousands of latency buckets, in ticks, into a fixed few in seconds."""

import base64
from typing import Any

import numpy as np
from numpy.typing import NDArray

BOUNDS = (*(float(f"{digit}e{power}") for power in range(-6, 1) for digit in (1, 2, 5)), 10.0)


def fold(reply: dict[str, Any]) -> NDArray[np.uint64]:
    """A count for each of BOUNDS and one above. A bucket goes where its upper end does."""
    counts = np.frombuffer(base64.b64decode(reply["histogram"]), "<u8")
    shift = int(reply["granularity" if "granularity" in reply else "bucket_shift"])
    if not 0 <= shift <= 32:
        raise ValueError("the histogram's granularity is out of range")
    used = np.flatnonzero(counts)
    ranges = int(reply.get("min_range", 0)) + (used >> shift)
    within = used % 2**shift + 1.0
    ends = np.where(ranges == 0, within, (2**shift + within) * 2.0 ** np.minimum(ranges - 1, 64))
    places = np.searchsorted(BOUNDS, ends / float(reply["tsc_rate"]))
    places[used == len(counts) - 1] = len(BOUNDS)  # the last bucket also takes all that is slower
    folded = np.zeros(len(BOUNDS) + 1, np.uint64)
    np.add.at(folded, places, counts[used])
    return folded


class RisingHistogram:
    """SPDK's counts vanish when a channel closes. This adds up only the rises."""

    def __init__(self) -> None:
        self.counts: NDArray[Any] = np.zeros(len(BOUNDS) + 1, np.uint64)
        self._last: NDArray[Any] = self.counts.copy()

    def update(self, counts: NDArray[np.uint64]) -> None:
        self.counts += np.maximum(counts, self._last) - self._last
        self._last = counts
