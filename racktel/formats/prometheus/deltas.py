"""Tells a delta that comes late from one that comes again."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.model.layout import Frame
from racktel.model.template import Words

Mask = NDArray[np.bool_]

_REMEMBERED_NS = 120 * 10**9
_LEAST_REMEMBERED, _REMEMBERED_PER_SERIES = 16_384, 8
_ODD = np.uint64(0x9E37_79B9_7F4A_7C15)


class Deltas(NamedTuple):
    """Samples of different series, from one frame."""

    prints: Words  # equal only for the same series, interval and numbers
    times: Words
    has_start: Mask

    @staticmethod
    def of(frame: Frame, points: NDArray[np.intp], ids: NDArray[np.int64]) -> "Deltas":
        """All samples of a histogram stand or fall together, so each covers the whole point."""
        first = frame.layout.first_cell
        place = np.arange(frame.layout.cells) - np.repeat(first[:-1], np.diff(first))
        cells = _mixed(frame.values + _mixed(place.view(np.uint64)))
        numbers = np.add.reduceat(cells, first[:-1])[points]
        starts, times = frame.starts[points], frame.times[points]
        prints = _mixed(_mixed(_mixed(numbers ^ starts) ^ times) ^ ids.view(np.uint64))
        return Deltas(prints, times, starts > 0)


class SeenDeltas(NamedTuple):
    """The recent deltas of one resource. Delivery is at least once, and several processes may
    report one series, so a delta's time alone does not say whether it has been added.
    """

    prints: Words = np.empty(0, np.uint64)
    times: Words = np.empty(0, np.uint64)
    forgotten_until: int = 0

    def judge(self, deltas: Deltas, latest: Words, series: int) -> tuple[Mask, Mask, "SeenDeltas"]:
        """Those to add, those too late to tell, and what is seen then. The rest are repeats.

        `latest` is the newest time of each one's series, and `series` how many the resource has.
        """
        times = deltas.times
        fresh = (times > latest) | (times == 0)
        late = ~fresh
        if late.any():
            late &= ~np.isin(deltas.prints, self.prints)
            # With no start, an older delta may cover what a newer one has covered.
            placed = (deltas.has_start | (times == latest)) & (times > self.forgotten_until)
            fresh |= late & placed
            late &= ~placed
        prints = np.concatenate((self.prints, deltas.prints[fresh]))
        known = np.concatenate((self.times, times[fresh]))
        keep = known >= max(int(times.max()) - _REMEMBERED_NS, 0)
        keep[: -max(_LEAST_REMEMBERED, _REMEMBERED_PER_SERIES * series)] = False
        forgotten = max(self.forgotten_until, int(known[~keep].max(initial=0)))
        return fresh, late, SeenDeltas(prints[keep], known[keep], forgotten)


def _mixed(words: Words) -> Words:
    words = (words ^ words >> np.uint64(32)) * _ODD
    return words ^ words >> np.uint64(29)
