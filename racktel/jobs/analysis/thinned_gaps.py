"""Finds outages among samples that were thinned out.

One outage shows as a pause that is longer than the others. Where they recur, most kept points have
one before them, or several, and only the number of samples tells how much is missing.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.jobs.analysis.timers import (
    USUAL_SHARE,
    are_turns,
    clock_step,
    is_like_a_bucket,
    local_steps,
)
from racktel.jobs.intervals import ALIKE, MISSED, OLDER_NODE
from racktel.jobs.stretches import Floats, Stretches, common, united
from racktel.jobs.thinning import HANDOVER, SHORTEST_INTERVAL
from racktel.jobs.tracks import END_SLACK, Stay

if TYPE_CHECKING:
    from racktel.jobs.analysis.points import Points

# Times the mean pause. A slow timer leaves even pauses, as does a tier that passes on only some
# reports. But the hooks of other jobs add samples in between.
_UNEVEN, _UNEVEN_WITH_HOOKS = 1.5, 6
_NEARLY = 0.75  # of the shortest gap
_LENGTH_BIAS = 4 / 3  # a moment is likelier to lie in a long pause than in a short one
_EVEN = 1.25  # a step's longest pause over its mean
_WHOLE = 0.1  # by which a number of pauses that is worked out may be off
_LIKELY_SHIPPED = 4  # with a mean pause of up to so many shipped intervals, a node keeps to that

_Choice = NDArray[np.bool_]


class _Steps(NamedTuple):
    """From each kept point to the next. A count is 0 where the store has none."""

    ends: Floats
    lengths: Floats
    longest: Floats  # pause
    counts: Floats  # of pauses
    squares: Floats  # the sum of theirs

    @staticmethod
    def of(points: "Points") -> "_Steps":
        ends, lengths = points.times[1:], np.diff(points.times)
        if points.longest is None or points.counts is None:
            return _Steps(ends, lengths, lengths, np.ones(len(ends)), lengths**2)
        _, longest, counts, squares = (column[1:] for column in points.summaries)
        is_plain = longest == 0
        counts = np.where(is_plain, 1, counts)
        return _Steps(ends, lengths, np.where(is_plain, lengths, longest), counts, squares)

    def only(self, chosen: _Choice) -> "_Steps":
        return _Steps(*(column[chosen] for column in self))

    def thinned(self) -> "_Steps":
        return self.only(self.counts > 1)

    def mean_pause(self) -> float:
        return float(np.median(self.lengths / self.counts))

    def ordinary_pause(self) -> float:
        """Of thinned steps. It is the timer's interval, unless most hold several outages."""
        return float(np.median((self.lengths - self.longest) / (self.counts - 1)))

    def shorter_pause(self) -> float:
        """Likewise, however many outages a step holds, if those are about equal."""
        pauses, _ = self._as_two_lengths()
        if 2 * len(pauses) < len(self.ends):
            return self.ordinary_pause()
        return min(max(float(np.median(pauses)), SHORTEST_INTERVAL), self.ordinary_pause())

    def has_two_lengths(self) -> bool:
        """Whether the pauses are a timer's and equal outages. Else `shorter_pause` may be none."""
        pauses, longer = self._as_two_lengths()
        shorter, is_whole = self.shorter_pause(), abs(longer - longer.round()) < _WHOLE
        fitting = np.sum(np.isclose(pauses, shorter, ALIKE) & is_whole)
        return bool(2 * (fitting + np.isclose(self.longest, shorter, ALIKE).sum()) > len(self.ends))

    def _as_two_lengths(self) -> tuple[Floats, Floats]:
        """For each uneven step, if it had only those: the shorter one, and how many are longer."""
        uneven = (self.longest.round() * self.counts > _EVEN * self.lengths) & (self.squares > 0)
        _, lengths, longest, counts, squares = self.only(uneven)
        longest = longest.round()  # as in the squares
        pauses = (longest * lengths - squares) / (longest * counts - lengths)
        return pauses, (lengths - counts * pauses) / np.maximum(longest - pauses, SHORTEST_INTERVAL)

    def alternates(self) -> bool:
        """Whether long pauses of one length come between short ones. Jitter's lengths vary."""
        longest = float(np.median(self.longest))
        is_equal = np.isclose(self.longest, longest, ALIKE).mean() >= _NEARLY
        return bool(is_equal) and longest > MISSED * self.shorter_pause()

    def steadiest_pause(self) -> float:
        """The longest that three steps in a row keep to, and which is therefore a timer's."""
        is_even = self.longest * self.counts <= _EVEN * self.lengths
        are_alike = np.isclose(self.longest[1:], self.longest[:-1], ALIKE)
        goes_on = is_even[1:] & is_even[:-1] & are_alike
        return float(self.longest[1:-1][goes_on[1:] & goes_on[:-1]].max(initial=0))

    def missing(self, interval: float, limit: float) -> Floats:
        """Seconds, for steps with a gap. Their other gaps are taken to be about as long."""
        excess = self.lengths - self.counts * interval
        by_count = excess * self.longest / (self.longest - interval)
        # Where hooks add samples, the count tells too little, but long pauses weigh in the squares.
        usual = 0.0
        if len((thinned := self.thinned()).ends):
            usual = min(_LENGTH_BIAS * thinned.shorter_pause(), interval)
        by_squares = (self.squares - usual * self.lengths) / (self.longest - usual)
        seconds = np.minimum(np.maximum(by_count, by_squares), self.lengths)
        # Less than one more gap is only the timer's jitter.
        return np.where(seconds > self.longest + _NEARLY * limit, seconds, self.longest)

    def last(self, seconds: Floats) -> Stretches:
        """So much of each, up to its end."""
        return [*zip((self.ends - seconds).tolist(), self.ends.tolist(), strict=True)]

    def touching(self, other: "_Steps") -> _Choice:
        """A row for each of these, and a column for each of the others."""
        begins, its_begins = self.ends - self.lengths, other.ends - other.lengths
        touches: _Choice = (begins[:, None] < other.ends) & (self.ends[:, None] > its_begins)
        return touches


class ThinnedGaps(NamedTuple):
    """A node's. Their lengths are true. Their places are known only to within two kept points."""

    is_alone: bool = False  # no hooks add samples
    longest: Stretches = ()  # the one pause before each kept point
    whole: Stretches = ()  # that, and the others with it
    steps: _Steps | None = None  # that have those
    interval: float = 0.0
    correction: float = 1.0  # from an ordinary pause to the interval
    is_one_timer: bool = False  # all series are sampled together, with its jitter


def node_gaps(
    reports: "Points",
    stay: Stay,
    step_ends: Sequence[float],
    interval: float,
    is_alone: bool,
    is_tacc_stats: bool,
) -> ThinnedGaps:
    """`interval` is 0 if it is not known."""
    steps = _Steps.of(reports)
    # Between two of its steps a job may not be reported, and the samples on both sides are kept.
    is_between = np.diff((np.array(step_ends) + END_SLACK).searchsorted(reports.times)) > 0
    is_inside = (reports.times[:-1] >= stay.start) & (steps.ends <= stay.finish + HANDOVER)
    steps = steps.only(is_inside & (steps.counts > is_between))
    if not len((thinned := steps.thinned()).ends):
        return ThinnedGaps(is_alone)
    mean, shipped = thinned.mean_pause(), OLDER_NODE.shipped
    if not interval and np.isclose(thinned.longest, shipped, ALIKE).mean() >= USUAL_SHARE:
        interval = shipped
    if not interval and is_tacc_stats and is_alone and thinned.alternates():
        interval = thinned.shorter_pause()
    if not (interval or is_like_a_bucket(step := clock_step(reports.times))):
        interval = step
    uneven = _UNEVEN if interval or (is_alone and not is_tacc_stats) else _UNEVEN_WITH_HOOKS
    interval = interval or (shipped if mean <= _LIKELY_SHIPPED * shipped else mean)
    limit = max(MISSED * interval, uneven * mean, 2 * HANDOVER)
    if len((rest := thinned.only(thinned.longest <= limit)).ends):
        interval = max(interval, rest.mean_pause())  # these show how often reports do arrive
    # The job's own steps add samples too.
    is_alone &= thinned.ordinary_pause() >= (1 - 2 * ALIKE) * interval
    found = ThinnedGaps(is_alone, interval=interval, is_one_timer=is_tacc_stats)
    if not len((broken := steps.only(steps.longest > limit)).ends):
        return found
    whole = broken.last(broken.missing(interval, limit))
    correction = min(interval / thinned.ordinary_pause(), 1.0)
    longest = broken.last(broken.longest)
    return found._replace(longest=longest, whole=whole, steps=broken, correction=correction)


def series_gaps(points: "Points", node: ThinnedGaps, found: Stretches) -> tuple[Stretches, float]:
    """By the series' own interval. `found` are those that stand out without a count of samples.

    With them comes the usual pause, which is infinite if that is not known.
    """
    steps = _Steps.of(points)
    steps = steps.only(steps.counts > 0)
    if steps.longest.max(initial=0) * steps.counts.sum() <= _UNEVEN * steps.lengths.sum():
        return found, math.inf
    if len((thinned := steps.thinned()).ends):
        mean, interval = thinned.mean_pause(), thinned.ordinary_pause() * node.correction
    else:
        mean = interval = steps.mean_pause()
    steadiest, step = steps.steadiest_pause(), clock_step(points.times)
    is_timed = node.is_alone
    if node.is_one_timer:
        interval = node.interval
    elif len(thinned.ends) and (is_timed := bool(step) or thinned.has_two_lengths()):
        interval = max(thinned.shorter_pause(), 0 if is_like_a_bucket(step) else step)
    interval = max(interval, steadiest)
    outages = node.steps or steps.only(np.zeros(len(steps.ends), np.bool_))
    touches = steps.touching(outages)
    uneven = np.where(
        bool(is_timed or steadiest) | touches.any(axis=1), _UNEVEN, _UNEVEN_WITH_HOOKS
    )
    limit = max(MISSED * interval, 2 * HANDOVER)
    has_gap = steps.longest > np.maximum(limit, uneven * mean)
    usual = float(steps.longest[~has_gap].max(initial=0)) or math.inf
    if step and not node.is_one_timer:
        has_gap &= ~are_turns(steps.longest, steps.ends, points.times)
        usual = max(interval, *local_steps(points.times)[[0, -1]].tolist())
    shared: Stretches = []
    if abs(interval - node.interval) <= 2 * ALIKE * interval:
        # Each series keeps other points, and would place the same outage a little differently.
        is_no_longer = steps.longest[:, None] <= outages.longest + interval
        is_shared = has_gap & (touches & is_no_longer).any(axis=1)
        shared = [node.whole[n] for n in np.flatnonzero(touches[is_shared].any(axis=0)).tolist()]
        shared = common(united(shared), [(float(points.times[0]), float(points.times[-1]))])
        placed = set(steps.ends[is_shared].tolist())
        found = [gap for gap in found if gap[1] not in placed]
        has_gap &= ~is_shared
    if step:
        found = [gap for gap in found if gap[1] - gap[0] > limit]
    own = steps.only(has_gap)
    return united(found, shared, own.last(own.missing(interval, limit))), usual
