"""Running totals of delta series, which change only once the store has taken them."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.caching import BoundedCache
from racktel.component.contenders import NameSource
from racktel.formats.prometheus.deltas import Deltas, Mask, SeenDeltas
from racktel.formats.prometheus.kept_totals import KeptTotals, Total
from racktel.formats.prometheus.native import Native
from racktel.model.template import Words


class _Sums(NamedTuple):
    ids: NDArray[np.int64]  # sorted
    totals: NDArray[np.float64]
    times: Words  # of the newest delta
    written: Words  # the time that the total was given


_NO_SUMS = _Sums(np.empty(0, np.int64), np.empty(0), np.empty(0, np.uint64), np.empty(0, np.uint64))
_MAX_SERIES_OF_RESOURCE = 200_000
_MS = np.uint64(10**6)


class Totals:
    """Changes to `kept` that wait for `commit`, so that a retry computes the same values again.

    Each new total gets a later millisecond than the last, even if its delta came late.
    """

    def __init__(self, kept: KeptTotals, sent: BoundedCache[Hashable, int]) -> None:
        self._kept = kept
        self._sent = sent
        self._staged: dict[Hashable, tuple[NameSource, Total]] = {}
        self._sending: dict[Hashable, int] = {}

    def commit(self) -> None:
        for key, (source, total) in self._staged.items():
            self._kept.put(key, source, total)
        for key, time_ns in self._sending.items():
            self._sent.put(key, time_ns, 300)
        self._kept.tidy()
        self._staged.clear()
        self._sending.clear()

    def _get(self, key: Hashable, source: NameSource) -> Total:
        return self._staged[key][1] if key in self._staged else self._kept.use(key, source)

    def add(
        self,
        owner: Hashable,
        source: NameSource,
        ids: NDArray[np.int64],
        amounts: NDArray[np.float64],
        deltas: Deltas,
    ) -> tuple[NDArray[np.float64], Words, Mask]:
        """Each series' total, its time, and which deltas were too late. No id may come twice."""
        before = self._get(owner, source)
        sums: _Sums = before.state or _NO_SUMS
        if len(sums.ids) > _MAX_SERIES_OF_RESOURCE:
            newest = np.sort(np.argsort(sums.times)[-_MAX_SERIES_OF_RESOURCE // 2 :])
            sums = _Sums(*(column[newest] for column in sums))  # type: ignore[arg-type]
        known = np.union1d(sums.ids, ids)
        totals = np.zeros(len(known))
        latest, written = np.zeros((2, len(known)), np.uint64)
        rows = np.searchsorted(known, sums.ids)
        totals[rows], latest[rows], written[rows] = sums[1:]
        rows = np.searchsorted(known, ids)
        fresh, late, seen = _judge(before.seen, deltas, latest[rows], latest)
        totals[rows] += np.where(fresh & np.isfinite(amounts), amounts, 0)
        latest[rows] = np.maximum(latest[rows], deltas.times)
        written[rows] = np.where(fresh, _after(written[rows], deltas.times), written[rows])
        self._staged[owner] = (
            source,
            Total(_Sums(known, totals, latest, written), 32 * len(known), seen),
        )
        return totals[rows], written[rows], late

    def add_native(
        self, labels: bytes, source: NameSource, amount: Native, delta: Deltas
    ) -> tuple[Native, int, bool]:
        """As `add`, for one histogram."""
        before, never = self._get(labels, source), np.zeros(1, np.uint64)
        total, latest, written = before.state or (Native(), never, never)
        fresh, late, seen = _judge(before.seen, delta, latest, latest)
        if fresh[0]:
            total, written = total.plus(amount), _after(written, delta.times)
            latest = np.maximum(latest, delta.times)
        size = 300 + len(labels) + 100 * total.buckets
        self._staged[labels] = source, Total((total, latest, written), size, seen)
        return total, int(written[0]), bool(late[0])

    def is_due(self, key: Hashable, time_ns: int, every_ns: int) -> bool:
        """Whether something that is sent now and then should go with data of this time."""
        if time_ns < (self._sending.get(key) or self._sent.get(key) or 0) + every_ns:
            return False
        self._sending[key] = time_ns
        return True


def _judge(
    seen: SeenDeltas | None, deltas: Deltas, latest: Words, of_owner: Words
) -> tuple[Mask, Mask, SeenDeltas]:
    seen = seen or SeenDeltas(forgotten_until=int(of_owner.max()))
    return seen.judge(deltas, latest, len(of_owner))


def _after(written: Words, times: Words) -> Words:
    """`times`, or the next millisecond where that is not past `written`."""
    return np.where(written, np.maximum(times, (written // _MS + np.uint64(1)) * _MS), times)
