"""What is kept of members that were forgotten, so that one that returns is not counted twice."""

import numpy as np


class ForgottenMembers:
    """The horizon of each, by its hash, oldest first.

    They are in an array because small objects that outlive a job keep its freed memory resident.
    """

    def __init__(self, capacity: int) -> None:
        self._rows = np.zeros((2, capacity + 1), np.int64)
        self._count = 0

    def horizon_ns(self, member_hash: int) -> int:
        hashes, horizons = self._rows[:, : self._count]
        return int(horizons[hashes == member_hash].max(initial=0))

    def add(self, member_hash: int, horizon_ns: int) -> int:
        """Returns the horizon of the one that had to make room, or 0."""
        for earlier in np.flatnonzero(self._rows[0, : self._count] == member_hash).tolist():
            horizon_ns = max(horizon_ns, self._pop(earlier))
        self._rows[:, self._count] = member_hash, horizon_ns
        self._count += 1
        return self._pop(0) if self._count == self._rows.shape[1] else 0

    def _pop(self, index: int) -> int:
        horizon_ns = int(self._rows[1, index])
        self._count -= 1
        for row in self._rows:
            row[index : self._count] = row[index + 1 : self._count + 1]
        return horizon_ns
