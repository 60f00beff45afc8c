"""Outages in a track that the store of the release 61cba75 has thinned.

It kept the first sample in each bucket of time, and no note of the others. Where that one is late,
the sender was away. Such buckets are as common as its outages.
"""

import math

import numpy as np

from racktel.jobs.intervals import ALIKE
from racktel.jobs.stretches import Floats, Stretches, united
from racktel.jobs.tracks import BUCKETS

_PUNCTUAL_SHARE = 0.6  # by chance, under half are
_LATE = 1.5  # intervals after a bucket's start


def bucket_width(times: Floats, interval: float) -> float:
    """0 unless those are the first samples of such buckets, from a sender with that interval."""
    if len(times) < BUCKETS // 4:
        return 0.0
    width = 2.0 ** round(math.log2(np.median(np.diff(times)) + 1))
    is_punctual = times[1:-1] % width <= interval * (1 + ALIKE)
    return width if width > 2 * interval and is_punctual.mean() >= _PUNCTUAL_SHARE else 0.0


def late_buckets(times: Floats, interval: float, width: float) -> Stretches:
    """Each bucket that begins in an outage stands for its own length of outages."""
    is_late = np.append(times[1:-1] % width > _LATE * interval, False)
    begun_in_one = np.maximum(np.diff(times // width) - 1 + is_late, 0)
    ends, seconds = times[1:], np.minimum(begun_in_one * width, np.diff(times))
    return united(zip((ends - seconds).tolist(), ends.tolist(), strict=True))
