"""Which pauses between a host's samples are gaps."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from racktel.jobs.intervals import (
    ALIKE,
    MISSED,
    OLDER_NODE,
    SHOWN_BY_TWO,
    SLOWEST,
    TACC_STATS,
    SenderKind,
    is_proven,
)
from racktel.jobs.stretches import Floats, Stretches, overlaps, united, where
from racktel.jobs.thinning import HANDOVER
from racktel.jobs.tracks import Stay

if TYPE_CHECKING:
    from racktel.jobs.analysis.points import Points

_FEW = 8  # intervals, from which the usual one can be told
_USUAL_SHARE = 0.25  # of its pauses, which a sender's interval must be
_REMEMBERED_POINTS = 1024


class Reporting(NamedTuple):
    """What follows from how often a node reports a job."""

    missed: Stretches = ()  # pauses that are too long for that
    former_interval: float = 0.0  # the longest, if it was changed during the run
    interval: float = 0.0  # if it is known
    # Without that, some pauses are gaps under one likely interval and not under another.
    doubtful: Stretches = ()
    slowest: float = 0.0  # of those intervals


UNSTATED = Reporting()


def reporting_of(reports: "Points | None", stay: Stay, intervals: Floats) -> Reporting:
    """`intervals` are those that it has stated."""
    times, lengths = _pauses(reports, stay)
    interval = usual = float(intervals.max())
    # A tier on the way may pass on only some reports, which many of them show.
    if len(regular := lengths[lengths > HANDOVER]) >= _FEW:
        usual = max(interval, float(np.median(regular)))
    return Reporting(_missed(times, lengths, usual), interval * (intervals.min() < interval), usual)


def likely_reporting(
    reports: "Points", stay: Stay, kind: SenderKind, known: float | None, changes: Sequence[float]
) -> Reporting:
    """Of a sender that states no interval, which may be `known` from the site or its past.

    It samples also when other jobs make `changes`.
    """
    times, lengths = _pauses(reports, stay)
    own = [stay.start] * stay.began + [stay.finish] * (stay.end is not None)
    moments = np.sort([*own, *changes])
    is_timed = moments.searchsorted(times - HANDOVER) == moments.searchsorted(times + HANDOVER)
    whole = np.sort(lengths[is_timed[1:] & is_timed[:-1] & (lengths > HANDOVER)])
    expected = known or kind.shipped
    # A daemon's timer may begin with the job, and then its first pause is a whole one too.
    candidates = whole if len(whole) else lengths[1:2] * (kind is TACC_STATS)
    shown, repeats = _recurring(candidates[candidates > HANDOVER], np.sort(lengths), expected)
    if not shown and (reports.longest is not None or len(whole) >= _FEW):
        return UNSTATED  # it keeps to no timer, and its many samples show their gaps
    if interval := shown * is_proven(shown, repeats, known) if shown else known:
        interval = max(interval, OLDER_NODE.shipped)
        return Reporting(_missed(times, lengths, interval), interval=interval)
    # TACC Stats' intervals differ so much between sites that one cannot allow for a missed sample.
    longest = expected * (1 + ALIKE) if kind is TACC_STATS and not known else np.inf
    return Reporting(
        _missed(times, lengths, expected),
        doubtful=where(lengths > longest, times),
        slowest=max(shown, known or kind.slowest),
    )


def _recurring(lengths: Floats, every: Floats, expected: float) -> tuple[float, int]:
    """Which of `lengths` is commonest in `every` pause, sorted, and how often. Zeros if none is."""
    lows, highs = lengths * (1 - ALIKE), lengths * (1 + ALIKE)
    counts = every.searchsorted(highs, "right") - every.searchsorted(lows)
    counts += (lows <= expected) & (expected <= highs)
    counts *= counts >= np.maximum(2 + (lengths > SHOWN_BY_TWO), _USUAL_SHARE * len(lengths))
    return (float(lengths[counts.argmax()]), int(counts.max())) if counts.any() else (0.0, 0)


def _pauses(reports: "Points | None", stay: Stay) -> tuple[Floats, Floats]:
    """Their edges and lengths. Thinned reports show their gaps themselves, and have length 0."""
    times = np.concatenate(((stay.start,), reports.times if reports else (), (stay.finish,)))
    lengths = np.diff(times)
    if reports and reports.longest is not None:
        lengths[1:-1] *= reports.longest[1:] == 0
    return times, lengths


def _missed(times: Floats, lengths: Floats, interval: float) -> Stretches:
    late = np.flatnonzero(lengths > max(MISSED * interval, 2 * HANDOVER))
    return [*zip(times[late].tolist(), times[late + 1].tolist(), strict=True)]


def gaps_in(points: "Points", reporting: Reporting = UNSTATED) -> tuple[Stretches, float]:
    """And the usual interval between samples.

    A few samples cannot tell a gap from a slow source, but the node's `reporting` can.
    """
    if points.longest is None and len(points.times) <= _REMEMBERED_POINTS:
        gaps, usual = _gaps_between(points.times.tobytes())
    else:
        gaps, usual = _gaps(points.times, points.longest)
    if reporting.former_interval:
        gaps = [one for one in gaps if one[1] - one[0] > MISSED * reporting.former_interval]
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
        limit = max(MISSED * usual, 2 * HANDOVER)
    else:
        is_steady = len(regular) > 2 and regular[-1] < MISSED * regular[len(regular) // 2]
        limit = np.inf if is_steady else SLOWEST
        if len(regular) > 3:  # if three or more, and half, are alike, that is the interval
            middle = regular[len(regular) // 2]
            if np.count_nonzero(abs(regular - middle) <= ALIKE * middle) >= max(
                len(regular) / 2, 3
            ):
                limit = min(limit, max(MISSED * middle, 2 * HANDOVER))
        usual = float(regular[regular <= limit].max(initial=60.0))
    missing = lengths > limit
    ends = times[1:][missing]
    return [*zip((ends - lengths[missing]).tolist(), ends.tolist(), strict=True)], usual
