"""Running totals of delta series, which change only once the store has taken them."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.caching import BoundedCache
from racktel.formats.prometheus.native import Native
from racktel.model.template import Words


class _Sums(NamedTuple):
    ids: NDArray[np.int64]  # sorted
    totals: NDArray[np.float64]
    times: Words


_NO_SUMS = _Sums(np.empty(0, np.int64), np.empty(0), np.empty(0, np.uint64))
_MAX_SERIES_OF_RESOURCE = 200_000


class Totals:
    """Changes to `kept` that wait for `commit`, so that a retry computes the same values again.

    Delivery is at least once, so a point no newer than its series' last has been added already.
    A total that is evicted starts again from zero, which queries read as a counter's reset.
    """

    def __init__(
        self, kept: BoundedCache[Hashable, Any], sent: BoundedCache[Hashable, int]
    ) -> None:
        self._kept = kept
        self._sent = sent
        self._staged: dict[Hashable, tuple[Any, int]] = {}
        self._sending: dict[Hashable, int] = {}

    def commit(self) -> None:
        for key, (state, weight) in self._staged.items():
            self._kept.put(key, state, weight)
        for key, time_ns in self._sending.items():
            self._sent.put(key, time_ns, 300)
        self._staged.clear()
        self._sending.clear()

    def _get(self, key: Hashable) -> Any:
        return self._staged[key][0] if key in self._staged else self._kept.get(key)

    def add(
        self, owner: Hashable, ids: NDArray[np.int64], deltas: NDArray[np.float64], times: Words
    ) -> tuple[NDArray[np.float64], Words]:
        """The total of each series and its time. No id may come twice."""
        sums: _Sums = self._get(owner) or _NO_SUMS
        if len(sums.ids) > _MAX_SERIES_OF_RESOURCE:
            newest = np.sort(np.argsort(sums.times)[-_MAX_SERIES_OF_RESOURCE // 2 :])
            sums = _Sums(sums.ids[newest], sums.totals[newest], sums.times[newest])
        known = np.union1d(sums.ids, ids)
        totals, latest = np.zeros(len(known)), np.zeros(len(known), np.uint64)
        rows = np.searchsorted(known, sums.ids)
        totals[rows], latest[rows] = sums.totals, sums.times
        rows = np.searchsorted(known, ids)
        totals[rows] += np.where((times > latest[rows]) & np.isfinite(deltas), deltas, 0)
        latest[rows] = np.maximum(latest[rows], times)
        self._staged[owner] = _Sums(known, totals, latest), 1000 + 24 * len(known)
        return totals[rows], latest[rows]

    def add_native(self, labels: bytes, delta: Native, time_ns: int) -> tuple[Native, int]:
        total, latest = self._get(labels) or (Native(), 0)
        if time_ns > latest:
            total, latest = total.plus(delta), time_ns
            self._staged[labels] = (total, latest), 1000 + len(labels) + 100 * total.buckets
        return total, latest

    def is_due(self, key: Hashable, time_ns: int, every_ns: int) -> bool:
        """Whether something that is sent now and then should go with data of this time."""
        if time_ns < (self._sending.get(key) or self._sent.get(key) or 0) + every_ns:
            return False
        self._sending[key] = time_ns
        return True
