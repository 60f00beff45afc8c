"""Finds a node's outages among reports that were thinned out.

One outage shows as a pause that is longer than the others. Where they recur, most kept points have
one before them, or several, and only the number of reports tells how much is missing.
"""

from typing import NamedTuple

import numpy as np

from racktel.jobs.intervals import ALIKE, MISSED, OLDER_NODE
from racktel.jobs.stretches import Stretches, where
from racktel.jobs.thinning import HANDOVER
from racktel.jobs.tracks import END, END_SLACK, Channel, Stay, Track

# Times the mean pause. A tier that passes on only some reports leaves even ones. Where the interval
# is unknown, so do a slow timer's, but the hooks of other jobs add reports in between.
_UNEVEN, _UNEVEN_IF_UNKNOWN = 1.5, 6
_USUAL_SHARE = 0.25  # of the kept points, which must show the shipped interval
_LIKELY_SHIPPED = 4  # with a mean pause of up to so many shipped intervals, a node keeps to that


class ThinnedGaps(NamedTuple):
    """Their lengths are true. Their places are known only to within two kept points."""

    longest: Stretches = ()  # the one pause before each kept point
    whole: Stretches = ()  # that, and the others with it
    possible: Stretches = ()  # from one kept point to the next, around those


def thinned_gaps(track: Track, reports: Channel, stay: Stay, interval: float) -> ThinnedGaps:
    """`interval` is 0 if it is not known."""
    if not len(track.counts):
        return ThinnedGaps()
    own = track.points(reports)
    times, longest, counts = track.times[own], track.longest[own][1:], track.counts[own][1:]
    ends, lengths = times[1:], np.diff(times)
    is_inside = (times[:-1] >= stay.start) & (ends <= stay.finish + HANDOVER)
    is_thinned = is_inside & (counts > 0)
    if not is_thinned.any():
        return ThinnedGaps()
    mean = float(np.median(lengths[is_thinned] / counts[is_thinned]))
    is_as_shipped = (
        np.isclose(longest[is_thinned], OLDER_NODE.shipped, ALIKE).mean() >= _USUAL_SHARE
    )
    if interval := interval or OLDER_NODE.shipped * bool(is_as_shipped):
        limit = max(MISSED * interval, _UNEVEN * mean, 2 * HANDOVER)
    else:
        limit = max(MISSED * OLDER_NODE.shipped, _UNEVEN_IF_UNKNOWN * mean)
        interval = OLDER_NODE.shipped if mean <= _LIKELY_SHIPPED * OLDER_NODE.shipped else mean
    # Between two steps a job may not be reported, and the samples on both sides are kept.
    step_ends = np.array(track.marks(END)) + END_SLACK
    is_plain = is_inside & (longest == 0) & ~np.diff(step_ends.searchsorted(times)).astype(bool)
    longest, counts = np.where(is_plain, lengths, longest), np.where(is_plain, 1, counts)
    has_gap = (is_thinned | is_plain) & (longest > limit)
    if (rest := is_thinned & ~has_gap).any():  # these show how often reports do arrive
        interval = max(interval, float(np.median(lengths[rest] / counts[rest])))
    missing = lengths - (counts - 1) * interval
    # Less than one more gap is only the timer's jitter.
    missing = np.where(missing > longest + limit, missing, longest)
    one, every = (
        [*zip((ends - seconds)[has_gap].tolist(), ends[has_gap].tolist(), strict=True)]
        for seconds in (longest, missing)
    )
    return ThinnedGaps(one, every, where(has_gap, times))
