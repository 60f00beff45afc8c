"""How often a host reports on a run, as it states or as its reports show."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.jobs.analysis.first_release import LateBuckets, late_buckets
from racktel.jobs.analysis.stated import Stated
from racktel.jobs.analysis.steps import Steps, ThinnedGaps, longest_pauses
from racktel.jobs.analysis.timers import (
    LEAST_IN_A_ROW,
    USUAL_SHARE,
    clock_step,
    in_a_row,
    is_like_a_bucket,
    is_on_multiples,
    local_steps,
    lower_quartile,
    step_among_hooks,
)
from racktel.jobs.intervals import (
    ALIKE,
    CONVINCING,
    MISSED,
    OLDER_NODE,
    SHOWN_BY_TWO,
    TACC_STATS,
    SenderKind,
    is_proven,
)
from racktel.jobs.stretches import Floats, Stretches, rows_of, where
from racktel.jobs.thinning import HANDOVER
from racktel.jobs.tracks import Stay

if TYPE_CHECKING:
    from racktel.jobs.analysis.points import Points


class Reporting(NamedTuple):
    """What follows from how often a node reports a job."""

    missed: Stretches = ()  # pauses that are too long for that
    least_interval: float = 0.0  # of any of its series
    interval: float = 0.0  # if it is known
    # Without that, some pauses are gaps under one likely interval and not under another.
    doubtful: Stretches = ()
    slowest: float = 0.0  # that is likely, unless the sender is seen to keep to its interval
    unproven: float = 0.0  # a longer pause that recurs, and may be a timer's
    thinned: ThinnedGaps = ThinnedGaps()
    late_buckets: LateBuckets | None = None
    stated: Stated | None = None  # by the node, or by the source of the series at hand
    true_times_only: bool = False  # leave out the gaps that stand for a sum of outages
    trusted: float = 0.0  # an interval that is stated, or is the default, and so needs no proof


UNSTATED = Reporting()


def reporting_of(
    reports: "Points | None", stay: Stay, intervals: "Points", passed_on: float
) -> Reporting:
    """`intervals` are those that it has stated. `passed_on` is that of a tier on the way, or 0."""
    times, lengths = _pauses(reports, stay)
    stated = Stated.of([intervals]).at_least(passed_on)
    missed = _missed(times, lengths, stated.between(times))
    return Reporting(missed, passed_on, stated.longest, stated=stated, trusted=stated.longest)


def likely_reporting(
    reports: "Points",
    stay: Stay,
    kind: SenderKind,
    changes: Sequence[float],
    stated: float | None,
    earlier: float | None,
) -> Reporting:
    """Of a sender that states no interval, though the site may, or its `earlier` records show it.

    It samples also when other jobs make `changes`.
    """
    step = clock_step(reports.times) if kind is OLDER_NODE and not stated else 0.0
    timer = stated or step or kind.shipped
    if reports.longest is None and (buckets := late_buckets(reports.times, timer)):
        return Reporting((), buckets.width, buckets.width, late_buckets=buckets)
    if step and is_on_multiples(reports.times, step):
        if reports.longest is None or not is_like_a_bucket(step):
            return _on_the_clock(reports, stay, step)
    if kind is OLDER_NODE and not stated and reports.longest is None:
        if 0 < (step := step_among_hooks(reports.times, LEAST_IN_A_ROW)) <= kind.slowest:
            return _on_the_clock(reports, stay, step)
    times, lengths = _pauses(reports, stay)
    own = [stay.start] * stay.began + [stay.finish] * (stay.end is not None)
    moments = np.sort([*own, *changes])
    is_timed = moments.searchsorted(times - HANDOVER) == moments.searchsorted(times + HANDOVER)
    trusted = earlier or kind.shipped
    if len(whole := np.sort(_whole(lengths, is_timed))) >= LEAST_IN_A_ROW:
        trusted = min(trusted, lower_quartile(whole))  # its timer may be faster than is usual
    by_pauses = _by_pauses(reports, stay, kind, is_timed, stated, earlier)
    return by_pauses._replace(trusted=stated or trusted)


def _whole(lengths: Floats, is_timed: NDArray[np.bool_]) -> Floats:
    """The pauses between two samples of the timer."""
    return lengths[is_timed[1:] & is_timed[:-1] & (lengths > HANDOVER)]


def _by_pauses(
    reports: "Points",
    stay: Stay,
    kind: SenderKind,
    is_timed: NDArray[np.bool_],
    stated: float | None,
    earlier: float | None,
) -> Reporting:
    times, lengths = _pauses(reports, stay)
    whole = _whole(lengths, is_timed)
    interval, unproven = stated or earlier, 0.0
    # A daemon's timer may begin with the job, and then its first pause is a whole one too.
    candidates = whole if len(whole) else lengths[1:2] * (kind is TACC_STATS)
    if reports.longest is not None:  # long pauses outlast thinning, and would seem common
        candidates = candidates[:0]
    recurring = _recurring(candidates[candidates > HANDOVER], lengths, interval or kind.shipped)
    timed = np.diff(times[is_timed])
    between = {one: _between_outages(one[0], timed) for one in recurring}
    for pause, repeats in sorted((*recurring, *in_a_row(lengths))):
        shorter = between.get((pause, repeats), 0)
        if not interval and repeats >= CONVINCING and 0 < MISSED * shorter < pause:
            interval = shorter  # its jitter hides that it recurs
        is_gap_so_far = pause > MISSED * max(interval or kind.shipped, OLDER_NODE.shipped)
        is_timers = not (stated or (is_gap_so_far and shorter))
        if is_timers and is_proven(pause, repeats, kind, interval):
            interval = max(interval or 0, pause)
        else:
            unproven = pause
    if not interval and reports.longest is None and len(whole) >= CONVINCING:
        # No pause is proven, as with much jitter. Outages make none shorter.
        interval = max(float(np.quantile(whole, USUAL_SHARE)), kind.shipped)
    if interval:
        interval = max(interval, OLDER_NODE.shipped)
        late = rows_of(lengths > MISSED * interval)  # a slower timer may have much jitter
        rows = (lengths[first:end] for first, end in late if end - first >= LEAST_IN_A_ROW)
        likely = (unproven, *(float(row.max()) for row in rows))
        unproven = max((one for one in likely if one <= kind.slowest * (1 + ALIKE)), default=0)
        is_kept = stated or _keeps_to(interval, lengths, whole, earlier)
        slowest = 0 if is_kept else _with_jitter(interval, whole, reports, kind)
        missed = _missed(times, lengths, interval)
        return Reporting(missed, interval, interval, slowest=slowest, unproven=unproven)
    if not unproven and reports.longest is not None:
        return UNSTATED  # its many samples show their gaps
    # TACC Stats' intervals differ so much between sites that one cannot allow for a missed sample.
    doubtful = where(lengths > kind.shipped * (1 + ALIKE), times) if kind is TACC_STATS else ()
    missed = _missed(times, lengths, kind.shipped)
    return Reporting(missed, doubtful=doubtful, slowest=kind.slowest, unproven=unproven)


def _on_the_clock(reports: "Points", stay: Stay, step: float) -> Reporting:
    """An older node's reports fall on multiples of its interval, however many are lost."""
    times, lengths = _pauses(reports, stay)
    turns = Steps.of(reports.times, reports.longest, reports.pauses).slower_turns(step)
    intervals = np.pad(np.maximum(turns, local_steps(reports.times)), 1, "edge")
    return Reporting(_missed(times, lengths, intervals), step, step, trusted=step)


def longest_kept(intervals: "Points") -> float:
    """Of those that a host's records showed. One from before the run may be outdated at once."""
    for interval in np.unique(intervals.values)[::-1].tolist():
        least = interval * (1 - ALIKE)
        if np.ptp(intervals.times[intervals.values >= least]) >= least:
            return float(interval)
    return float(intervals.values[-1])


def _recurring(lengths: Floats, every: Floats, expected: float) -> list[tuple[float, int]]:
    """Those of `lengths` that are common among `every` pause, and how often each comes."""
    count, lengths, every = len(lengths), np.unique(lengths.round(1)), np.sort(every)
    lows, highs = lengths * (1 - ALIKE), lengths * (1 + ALIKE)
    counts = every.searchsorted(highs, "right") - every.searchsorted(lows)
    counts += (lows <= expected) & (expected <= highs)
    is_common = counts >= np.maximum(2 + (lengths > SHOWN_BY_TWO), USUAL_SHARE * count)
    return [*zip(lengths[is_common].tolist(), counts[is_common].tolist(), strict=True)]


def _between_outages(pause: float, timed: Floats) -> float:
    """The usual shorter pause that follows it. 0 if another as long does, as with a timer."""
    is_long = timed > pause / 2
    following = timed[1:][is_long[:-1]]
    is_fitful = len(following) > 1 and (following > pause / 2).mean() < 0.5
    return float(np.median(following)) if is_fitful else 0.0


def _keeps_to(interval: float, lengths: Floats, whole: Floats, earlier: float | None) -> bool:
    """Where a timer has much jitter, a few pauses are alike by chance."""
    alike = int((abs(lengths - interval) <= ALIKE * interval).sum())
    others = (abs(whole - interval) > ALIKE * interval) & (whole <= MISSED * interval)
    if earlier and interval <= earlier and not others.any():
        return True
    return alike >= max(LEAST_IN_A_ROW, 2 * int(others.sum()))


def _with_jitter(interval: float, whole: Floats, reports: "Points", kind: SenderKind) -> float:
    """The longest pause that is likely of a timer which does not keep to its interval."""
    pauses = whole if reports.longest is None else reports.longest[reports.longest > 0]
    regular = pauses[pauses <= MISSED * interval]
    return min(float(regular.max()), kind.slowest) if len(regular) >= CONVINCING else kind.slowest


def _pauses(reports: "Points | None", stay: Stay) -> tuple[Floats, Floats]:
    """Their edges and lengths. Thinned reports show their gaps themselves, and have length 0."""
    times = np.concatenate(((stay.start,), reports.times if reports else (), (stay.finish,)))
    lengths = np.diff(times)
    if reports and reports.longest is not None:
        lengths[1:-1] *= reports.longest[1:] == 0
    return times, lengths


def _missed(times: Floats, lengths: Floats, intervals: Floats | float) -> Stretches:
    late = np.flatnonzero(lengths > longest_pauses(intervals))
    return [*zip(times[late].tolist(), times[late + 1].tolist(), strict=True)]
