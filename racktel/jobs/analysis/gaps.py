"""Which pauses between a series' samples are gaps."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from racktel.jobs.analysis.first_release import LateBuckets, late_buckets
from racktel.jobs.analysis.reporting import UNSTATED, Reporting
from racktel.jobs.analysis.stated import Stated
from racktel.jobs.analysis.steps import Outages, Steps, ThinnedGaps
from racktel.jobs.analysis.timers import (
    USUALLY,
    interval_of,
    local_steps,
    lower_quartile,
    proven_interval,
)
from racktel.jobs.intervals import ALIKE, MISSED, OLDER_NODE
from racktel.jobs.pauses import NO_PAUSES
from racktel.jobs.stretches import Floats, Stretches, common, overlaps, united, where
from racktel.jobs.thinning import HANDOVER
from racktel.jobs.tracks import END_SLACK, Stay

if TYPE_CHECKING:
    from racktel.jobs.analysis.points import Points

_SLOWEST_SHIPPED = 30.0  # a BMC's interval, which is assumed until samples show another
_REMEMBERED_POINTS = 1024
_MOST_OF_IT = 0.75  # of a node's outage, for which a source must have paused to share it
_MOST_HELD = 1.5  # intervals, for which a sample speaks at a stay's ends
_NEGLIGIBLE = 0.02  # of a series' time


class Gaps(NamedTuple):
    stretches: Stretches
    reach: float  # for how long a sample speaks at a stay's ends: until the next was due
    is_rough: bool  # they follow from an interval that is only likely


class _Known(NamedTuple):
    """Of a series' interval, apart from its own pauses."""

    stated: Stated | None
    assumed: float  # if they are too few to show any
    least: float
    trusted: float  # up to this, an interval needs no proof


class _Found(NamedTuple):
    outages: Outages
    interval: float
    reach: float
    is_rough: bool


def gaps_in(points: "Points", reporting: Reporting = UNSTATED) -> Gaps:
    """A few samples cannot tell a gap from a slow source, but the node's `reporting` can."""
    node, times = reporting.thinned, points.times
    assumed = max(reporting.interval, reporting.slowest, _SLOWEST_SHIPPED)
    least = max(reporting.least_interval, node.interval * node.is_one_timer)
    known = _Known(reporting.stated, assumed, least, max(reporting.trusted, OLDER_NODE.shipped))
    if points.longest is None and len(times) <= _REMEMBERED_POINTS:
        found = _among_times(times.tobytes(), known)
    else:
        found = _among(Steps.of(times, points.longest, points.pauses), known)
    outages, interval, reach, is_rough = found
    if len(node.outages.ends) and abs(interval - node.interval) <= 2 * ALIKE * interval:
        gaps = common(_placed_like(node, outages), [(times.item(0), times.item(-1))])
    else:
        gaps = outages.stretches(reporting.true_times_only)
    if (missed := reporting.missed) and len(times) > 1:
        unseen = overlaps(missed, times)
        # Most of a whole pause, with no sample in it: a source that went on has no gap there.
        is_gap = unseen > _MOST_OF_IT * min(until - since for since, until in missed)
        if points.longest is not None:
            is_gap &= points.longest[1:] == 0
        gaps = united(gaps, where(is_gap, times))
        reach = min(reach, _MOST_HELD * float(np.diff(times)[~is_gap].max(initial=0)))
    if late := reporting.late_buckets:
        return Gaps(_by_late_buckets(times, gaps, late, reporting.true_times_only), reach, False)
    return Gaps(gaps, reach, is_rough)


def reaches(times: Floats, stay: Stay, reach: float, stated: Stated | None) -> tuple[float, float]:
    """At the stay's start and at its finish, where different intervals may hold."""
    if not (stated and stated.slower):
        return reach, reach
    first, end = times.searchsorted((stay.start, stay.finish)).tolist()
    lead, tail = (stated.at(one) for one in times.take((first, end - 1), mode="clip").tolist())
    return min(reach, _MOST_HELD * lead), min(reach, _MOST_HELD * tail)


def node_gaps(
    reports: "Points",
    stay: Stay,
    step_ends: Sequence[float],
    reporting: Reporting,
    is_one_timer: bool,
) -> ThinnedGaps:
    """Of thinned `reports`."""
    times = reports.times
    steps = Steps.of(times, reports.longest, reports.pauses)
    if stated := reporting.stated:
        interval, intervals = stated.shortest, stated.between(times)
    else:
        lengths = steps.pauses.listed()
        if interval := reporting.interval:  # a tier on the way may pass on only some reports
            interval = max(interval, lower_quartile(lengths))
        else:
            interval = interval_of(lengths, times, True, _SLOWEST_SHIPPED)
        intervals = steps.slower_turns(interval)
    # Between two of its steps a job may not be reported, and the samples on both sides are kept.
    is_between = np.diff((np.array(step_ends) + END_SLACK).searchsorted(times)) > 0
    is_inside = (times[:-1] >= stay.start) & (times[1:] <= stay.finish + HANDOVER)
    is_judged = is_inside & (steps.counts > is_between)
    outages = steps.outages(np.where(is_judged, intervals, np.inf), bool(stated))
    return ThinnedGaps(outages, interval, is_one_timer)


@lru_cache(maxsize=16)
def _among_times(times: bytes, known: _Known) -> _Found:
    """Most of a host's channels are sampled together."""
    return _among(Steps.of(np.frombuffer(times), None, NO_PAUSES), known)


def _among(steps: Steps, known: _Known) -> _Found:
    lengths = steps.pauses.listed()
    if stated := known.stated:
        outages = steps.outages(stated.between(steps.times), True)
        return _Found(outages, stated.shortest, _reach(lengths, stated.longest), False)
    likely = interval_of(lengths, steps.times, steps.is_thinned, known.assumed)
    shown = at_the_ends = max(likely, known.least)
    intervals = steps.slower_turns(shown)
    if steps.longest.max(initial=0) > MISSED * shown:
        at_the_ends = float(np.maximum(intervals, local_steps(steps.times))[[0, -1]].max())
    outages, reach = steps.outages(intervals), _reach(lengths, at_the_ends)
    proven, missing = proven_interval(lengths), float(outages.seconds.sum())
    sure = max(proven, known.trusted)
    # Its gaps may be more than they seem, or pauses that count as covered may be gaps.
    is_shown = proven or shown == known.trusted
    in_doubt = max(0 if is_shown else missing, steps.seconds_over(sure) - missing)
    if in_doubt > _NEGLIGIBLE * float(np.ptp(steps.times)):
        return _Found(outages, shown, reach, True)
    return _Found(outages, shown, min(reach, MISSED * sure), False)


def _reach(lengths: Floats, interval: float) -> float:
    """Jitter or a skipped turn delays the next sample, and one near a hook may be another job's."""
    ordinary = lengths[lengths <= MISSED * interval]
    usual = ordinary.item(int(len(ordinary) * USUALLY)) if len(ordinary) else 0.0
    return min(max(usual, interval) + HANDOVER, _MOST_HELD * interval)


def _placed_like(node: ThinnedGaps, own: Outages) -> Stretches:
    """Each series keeps other points, and would place the same outage a little differently."""
    touches = own.touching(node.outages)
    is_no_longer = own.longest[:, None] <= node.outages.longest + node.interval
    is_shared = (touches & is_no_longer).sum(axis=1) > 0
    placed = node.outages.only(touches[is_shared].sum(axis=0) > 0)
    # A source may have had short outages of its own among the node's.
    if placed.seconds.sum() < (1 - ALIKE) * own.seconds[is_shared].sum():
        return own.stretches()
    return united(placed.stretches(), own.only(~is_shared).stretches())


def _by_late_buckets(
    times: Floats, found: Stretches, of_the_node: LateBuckets, true_times_only: bool
) -> Stretches:
    """Of a peak, the highest sample was kept and not the first. Then the node's stand in."""
    if true_times_only:
        return of_the_node.certain
    if (own := late_buckets(times)) and own.width >= of_the_node.width / 2:
        return own.likely
    shared = common(of_the_node.likely, [(times.item(0), times.item(-1))])
    return united(shared, (gap for gap in found if not common([gap], shared)))
