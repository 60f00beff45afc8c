"""How long the pauses between dropped samples were, so that thinning hides no outage."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.jobs.stretches import Floats

GRAIN = 1 / 8  # sums of multiples of this come out the same in any order, and compress well
# Lengths share a row within a fifth. Hooks make many that are too short for a gap, and those
# share one within a factor of two.
_BOUNDS = 2.0 ** np.concatenate((np.arange(-0.5, 2.5), np.arange(2.5, 32, 0.25)))
_CLASSES = len(_BOUNDS) + 1
_MOST_LISTED = 1024

Places = NDArray[np.intp]


class Pauses(NamedTuple):
    """A histogram for each of some points. Rows are sorted by place, then length."""

    places: Places  # of the point that they lead up to
    counts: Floats
    seconds: Floats  # their sum

    @staticmethod
    def single(places: Places, lengths: Floats) -> "Pauses":
        return Pauses(places, np.ones(len(places)), lengths)

    @staticmethod
    def together(parts: Iterable["Pauses"]) -> "Pauses":
        """Their rows, one part after the other."""
        places, counts, seconds = map(np.concatenate, zip(*parts, strict=True))
        return Pauses(places, counts, seconds)

    @property
    def lengths(self) -> Floats:
        return self.seconds / self.counts

    def only(self, rows: NDArray[np.bool_] | Places | slice) -> "Pauses":
        return Pauses(self.places[rows], self.counts[rows], self.seconds[rows])

    def shifted(self, by: int) -> "Pauses":
        return Pauses(self.places + by, self.counts, self.seconds)

    def between(self, first: int, end: int) -> "Pauses":
        return self.only(slice(*self.places.searchsorted((first, end)).tolist()))

    def of_points(self, taken: Places, holds: NDArray[np.bool_]) -> "Pauses":
        """For the points that were at those places. Those for which it `holds` keep their rows."""
        if not len(self.places):
            return self
        moved = np.full(max(self.places.max(), taken.max(initial=0)) + 1, -1)
        moved[taken[holds]] = np.flatnonzero(holds)
        places = moved[self.places]
        rest = self._replace(places=places).only(places >= 0)
        return rest.only(rest.places.argsort(kind="stable"))

    def merged(self) -> "Pauses":
        """Sorted, with one row for each place and class of length."""
        rounded = self._replace(seconds=np.round(self.seconds / GRAIN) * GRAIN)
        keys = self.places * _CLASSES + _BOUNDS.searchsorted(rounded.lengths, "right")
        keys, rows = np.unique(keys, return_inverse=True)
        counts, seconds = (np.bincount(rows, column).astype(np.float64) for column in rounded[1:])
        return Pauses(keys // _CLASSES, counts, seconds)

    def listed(self) -> Floats:
        """Each pause's length, sorted. Of very many, an even sample."""
        lengths = self.lengths
        order = lengths.argsort()
        passed = self.counts[order].cumsum()
        total = float(passed[-1]) if len(passed) else 0.0
        ranks = np.arange(0, total, max(total / _MOST_LISTED, 1))
        found: Floats = lengths[order][passed.searchsorted(ranks, "right")]
        return found


NO_PAUSES = Pauses.single(np.empty(0, np.intp), np.empty(0))
