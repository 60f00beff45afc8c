"""Which pauses between a host's samples are gaps."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from racktel.jobs.stretches import Floats, Stretches, overlaps, united, where
from racktel.jobs.thinning import HANDOVER, SHORTEST_INTERVAL
from racktel.jobs.tracks import Stay

if TYPE_CHECKING:
    from racktel.jobs.analysis.points import Points

# As they are shipped, for those that state no interval: nodes of 61cba75, and TACC Stats' daemon.
NODE_INTERVAL, TACC_INTERVAL = 10.0, 300.0
SLOWEST = 900.0  # of a source with few samples, a gap is what is longer than any sender's interval
_MISSED = 2.5  # this many times the usual interval is a gap
_FEW = 8  # intervals, from which the usual one can be told
_ALIKE = 0.02
_REMEMBERED_POINTS = 1024


class Reporting(NamedTuple):
    """What follows from how often a node reports a job."""

    missed: Stretches = ()  # pauses that are too long for that
    former_interval: float = 0.0  # the longest, if it was changed during the run


UNSTATED = Reporting()


def reporting_of(reports: "Points | None", stay: Stay, intervals: Floats) -> Reporting:
    times = np.concatenate(((stay.start,), reports.times if reports else (), (stay.finish,)))
    lengths, interval = np.diff(times), float(intervals.max())
    if reports and reports.longest is not None:  # thinned ones are many enough to show their gaps
        lengths[1:-1] *= reports.longest[1:] == 0
    regular = lengths[lengths > HANDOVER]
    # A tier on the way may pass on only some reports, which many of them show.
    usual = max(interval, float(np.median(regular))) if len(regular) >= _FEW else interval
    late = np.flatnonzero(lengths > max(_MISSED * usual, 2 * HANDOVER))
    missed = [*zip(times[late].tolist(), times[late + 1].tolist(), strict=True)]
    return Reporting(missed, interval if intervals.min() < interval else 0.0)


def likely_reporting(
    reports: "Points", stay: Stay, shipped: float, changes: Sequence[float]
) -> Reporting:
    """Of a sender that states no interval. It samples also when other jobs make `changes`.

    One long pause may as well be an outage, so a longer interval than `shipped` has to recur.
    """
    lengths = np.diff(reports.times)
    if reports.longest is not None or np.count_nonzero(lengths > HANDOVER) >= _FEW:
        return UNSTATED  # they are many enough to show their gaps
    is_timed = np.ones(len(reports.times), bool)  # taken by its timer, and not for a change
    for moment in stay.start, stay.finish, *changes:
        is_timed &= abs(reports.times - moment) > SHORTEST_INTERVAL
    is_whole = is_timed[1:] & is_timed[:-1] & (lengths > HANDOVER)
    longest_possible = lengths[is_whole].min(initial=np.inf)
    possible = lengths[(lengths > HANDOVER) & (lengths <= longest_possible * (1 + _ALIKE))]
    recurring = [one for one in possible if np.isclose(possible, one, _ALIKE).sum() > 1]
    interval = max(min(shipped, longest_possible), NODE_INTERVAL, *recurring)
    return reporting_of(reports, stay, np.array([interval]))


def gaps_in(points: "Points", reporting: Reporting = UNSTATED) -> tuple[Stretches, float]:
    """And the usual interval between samples.

    A few samples cannot tell a gap from a slow source, but the node's `reporting` can.
    """
    if points.longest is None and len(points.times) <= _REMEMBERED_POINTS:
        gaps, usual = _gaps_between(points.times.tobytes())
    else:
        gaps, usual = _gaps(points.times, points.longest)
    if reporting.former_interval:
        gaps = [one for one in gaps if one[1] - one[0] > _MISSED * reporting.former_interval]
    if (missed := reporting.missed) and len(points.times) > 1:
        lengths = np.diff(points.times)
        unseen = overlaps(missed, points.times)
        # Most of a whole pause, with no sample in it: a source that went on has no gap there.
        is_gap = unseen > 0.75 * min(until - since for since, until in missed)
        if points.longest is not None:
            is_gap &= points.longest[1:] == 0
        gaps = united(gaps, where(is_gap, points.times))
        usual = min(usual, float(lengths[~is_gap].max(initial=0)))
    return gaps, usual


@lru_cache(maxsize=16)
def _gaps_between(times: bytes) -> tuple[Stretches, float]:
    """Most of a host's channels are sampled together."""
    gaps, usual = _gaps(np.frombuffer(times), None)
    return tuple(gaps), usual


def _gaps(times: Floats, longest: Floats | None) -> tuple[Stretches, float]:
    lengths = times[1:] - times[:-1]
    if longest is not None:
        lengths = np.where(longest[1:] > 0, longest[1:], lengths)
    if len(lengths) >= _FEW and (most := lengths.max()) * len(lengths) < 2 * lengths.sum():
        return (), float(most)
    # Further samples come whenever a job begins or ends, so most may be closer than the interval.
    regular = np.sort(lengths[lengths > HANDOVER])
    if len(regular) < _FEW and len(lengths) > 3 * _FEW:
        regular = np.sort(lengths)
    if len(regular) >= _FEW:
        usual = float(regular[len(regular) * 17 // 20 - 1])
        limit = max(_MISSED * usual, 2 * HANDOVER)
    else:
        is_steady = len(regular) > 2 and regular[-1] < _MISSED * regular[len(regular) // 2]
        limit = np.inf if is_steady else SLOWEST
        if len(regular) > 3:  # if three or more, and half, are alike, that is the interval
            middle = regular[len(regular) // 2]
            if np.count_nonzero(abs(regular - middle) <= 0.05 * middle) >= max(len(regular) / 2, 3):
                limit = min(limit, max(_MISSED * middle, 2 * HANDOVER))
        usual = float(regular[regular <= limit].max(initial=60.0))
    missing = lengths > limit
    ends = times[1:][missing]
    return [*zip((ends - lengths[missing]).tolist(), ends.tolist(), strict=True)], usual
