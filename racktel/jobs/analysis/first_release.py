"""Outages in a track that the store of the release 61cba75 has thinned.

It kept the first sample in each bucket of time, and no note of the others. Where that one is late,
the sender was away. Such buckets are as common as its outages.
"""

import math
from typing import NamedTuple

import numpy as np

from racktel.jobs.analysis.timers import USUAL_SHARE, clock_step, local_steps
from racktel.jobs.intervals import ALIKE, MISSED
from racktel.jobs.stretches import Floats, Stretches, united
from racktel.jobs.tracks import BUCKETS

_PUNCTUAL_SHARE, _OVER_CHANCE = 0.6, 0.25  # of the samples; either shows that they are such
_LATE = 1.2  # intervals after a bucket's start


class LateBuckets(NamedTuple):
    width: float
    certain: Stretches  # from a bucket's start to its first sample
    likely: Stretches  # as long as the buckets that begin in an outage, and near those


def late_buckets(times: Floats, interval: float = 0) -> LateBuckets | None:
    """None unless those are the first samples of such buckets. `interval` is 0 if unknown."""
    if len(times) < BUCKETS // 4 or not (width := _bucket_width(times[1:-1])):
        return None
    delays = times[1:] % width
    delays[-1] = 0  # a run's last sample was kept as well
    # With no other clue: a bucket begins anywhere between two samples.
    interval = interval or clock_step(times) or np.quantile(delays, USUAL_SHARE) / USUAL_SHARE
    punctual = interval * (1 + ALIKE)
    least = min(punctual / width + _OVER_CHANCE, _PUNCTUAL_SHARE)
    if width <= 2 * interval or (delays <= punctual).mean() < least:
        return None
    empty = np.maximum(np.diff(times // width) - 1, 0)
    unheard, intervals = empty * width + delays, np.maximum(local_steps(times), interval)
    is_gap = unheard > MISSED * intervals
    # With no longer outage in sight, a late sample is a turn that was skipped.
    is_late = (delays > _LATE * intervals) & is_gap.any()
    # One that begins just before an outage's end looks punctual, as often as one is just late.
    counts_twice = is_late & (delays <= 2 * _LATE * intervals)
    likely: list[tuple[float, float]] = []
    seconds, free_from = (empty * is_gap + is_late + counts_twice) * width, -math.inf
    for place in np.flatnonzero(seconds).tolist():
        begin = max(times.item(place + 1) - seconds.item(place), times.item(place), free_from)
        free_from = min(begin + seconds.item(place), times.item(-1))
        likely.append((begin, free_from))
    ends = times[1:][is_gap]
    certain = zip((ends - unheard[is_gap]).tolist(), ends.tolist(), strict=True)
    return LateBuckets(width, united(certain), united(likely))


def _bucket_width(times: Floats) -> float:
    """The largest power of two for which no bucket has two samples; 0 if that is under 2 s."""
    width = 2.0 ** math.ceil(math.log2(np.ptp(times) / len(times) + 1))
    while width >= 2 and not np.diff(times // width).all():
        width /= 2
    return width * (width >= 2)
