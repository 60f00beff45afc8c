"""The steps from each of a series' points to the next, and how much of each is gap.

A step is one pause, or all those between the samples that were thinned out there.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.jobs.analysis.timers import (
    LEAST_IN_A_ROW,
    USUALLY,
    are_turns,
    lower_quartile,
    shortest_common,
)
from racktel.jobs.intervals import CONVINCING, MISSED
from racktel.jobs.pauses import Pauses
from racktel.jobs.stretches import Floats, Stretches, rows_of
from racktel.jobs.thinning import HANDOVER

_JITTER = 1.75  # the most by which a timer's usual pauses differ, as a factor


class Outages(NamedTuple):
    """The steps that have gaps. Their lengths are true, and they are placed at a step's end."""

    begins: Floats
    ends: Floats
    longest: Floats
    seconds: Floats  # of all a step's gaps

    def only(self, chosen: NDArray[np.bool_]) -> "Outages":
        return Outages(*(column[chosen] for column in self))

    def stretches(self, longest_only: bool = False) -> Stretches:
        since = np.maximum(
            self.ends - (self.longest if longest_only else self.seconds), self.begins
        )
        return [*zip(since.tolist(), self.ends.tolist(), strict=True)]

    def touching(self, other: "Outages") -> NDArray[np.bool_]:
        """A row for each of these, and a column for each of the others."""
        touches = (self.begins[:, None] < other.ends) & (self.ends[:, None] > other.begins)
        return np.asarray(touches)


class ThinnedGaps(NamedTuple):
    """A node's, whose reports were thinned."""

    outages: Outages = Outages(*[np.empty(0)] * 4)
    interval: float = 0.0
    is_one_timer: bool = False  # all series are sampled together, with its jitter


class Steps(NamedTuple):
    times: Floats
    longest: Floats  # pause of each
    pauses: Pauses  # their places are those of the steps

    @staticmethod
    def of(times: Floats, longest: Floats | None, pauses: Pauses) -> "Steps":
        """From the columns of those points."""
        lengths = np.diff(times)
        if longest is None:
            return Steps(times, lengths, Pauses.single(np.arange(len(lengths)), lengths))
        longest, counted = np.where(longest[1:] > 0, longest[1:], lengths), pauses.shifted(-1)
        plain = np.flatnonzero(np.bincount(counted.places, minlength=len(lengths)) == 0)
        every = Pauses.together((counted, Pauses.single(plain, longest[plain])))
        return Steps(times, longest, every.only(every.places.argsort(kind="stable")))

    @property
    def counts(self) -> Floats:
        return self.sums(self.pauses.counts)

    @property
    def is_thinned(self) -> bool:
        return bool(self.pauses.counts.sum() > len(self.longest))

    def seconds_over(self, interval: float) -> float:
        """Of the pauses that would be gaps at that interval."""
        return float(self.pauses.seconds[self.pauses.lengths > longest_pauses(interval)].sum())

    def slower_turns(self, interval: float) -> Floats:
        """For each step, that interval; or a longer one where the timer was changed for a while."""
        intervals, limit = np.full(len(self.longest), interval), longest_pauses(interval)
        if self.longest.max(initial=0) <= limit:
            return intervals
        counts = self.counts
        for first, end in rows_of(self.sums(self.pauses.lengths <= limit) == 0):
            if counts[first:end].sum() >= LEAST_IN_A_ROW and (
                slower := _kept_to(self.pauses.between(first, end).listed())
            ):
                # It may have changed within the thinned steps on either side.
                first -= bool(first and counts[first - 1] > 1)
                end += bool(end < len(counts) and counts[end] > 1)
                intervals[first:end] = slower
        return intervals

    def outages(self, intervals: Floats, are_stated: bool = False) -> Outages:
        places, _, seconds = self.pauses
        lengths = self.pauses.lengths
        if (is_gap := lengths > longest_pauses(intervals)[places]).any() and not are_stated:
            is_gap &= ~are_turns(lengths, self.times[1:][places], self.times)
        missing = self.sums(seconds * is_gap)
        every = Outages(self.times[:-1], self.times[1:], self.longest, missing.clip(self.longest))
        return every.only(missing > 0)

    def sums(self, weights: Floats | NDArray[np.bool_]) -> Floats:
        """For each step, over its rows."""
        return np.bincount(self.pauses.places, weights, len(self.longest)).astype(np.float64)


def longest_pauses(intervals: Floats | float) -> Floats:
    """For those intervals, the longest pauses that are no gaps."""
    return np.asarray(np.maximum(MISSED * intervals, 2 * HANDOVER))


def _kept_to(lengths: Floats) -> float:
    """The timer of long pauses in a row, sorted. 0 if they may be outages with a sample between."""
    if len(lengths) >= CONVINCING:
        usual = lower_quartile(lengths)
        return usual * (lengths.item(int(len(lengths) * USUALLY)) <= _JITTER * usual)
    return shortest_common(lengths, max(LEAST_IN_A_ROW, len(lengths) - 2) - 1)
