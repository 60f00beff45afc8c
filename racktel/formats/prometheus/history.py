"""What was lately written to each series, so that none gets two values for one time."""

import itertools
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from racktel.caching import BoundedCache
from racktel.model.template import Indices, Words

_CAPACITY = 64 * 2**20
_DEPTH, _CROWDED_DEPTH = 64, 8  # frames kept for each resource
_MAX_RESOURCE_BYTES = 4 * 2**20
_MS = 10**6
_serials = itertools.count()


class SeriesSet:
    """Series that are written together, as hashes of their names and own labels."""

    __slots__ = ("ids", "serial")

    def __init__(self, ids: NDArray[np.int64]) -> None:
        self.ids = ids
        self.serial = next(_serials)


@dataclass(slots=True)
class Written:
    """One sample of each series of a set. Only a checksum of the values is kept."""

    series: SeriesSet
    oldest: int  # milliseconds, as the store keeps them
    newest: int
    times: Words | None  # None if all are equal
    checksum: int
    weight: int = 0
    is_void: bool = False  # the store did not take it after all

    @staticmethod
    def of(series: SeriesSet, values: NDArray[np.float64], times_ns: Words) -> "Written":
        oldest = times_ns.item(times_ns.argmin()) // _MS
        newest = times_ns.item(times_ns.argmax()) // _MS
        if oldest == newest:
            return Written(series, oldest, oldest, None, zlib.crc32(values.data))
        times = times_ns // np.uint64(_MS)
        return Written(
            series, oldest, newest, times, zlib.crc32(times.data, zlib.crc32(values.data))
        )

    def times_of(self, rows: Indices) -> Words | int:
        return self.oldest if self.times is None else self.times[rows]


class _Recent:
    """Those of one resource, in the order they were written."""

    __slots__ = ("kept", "newest", "weight")

    def __init__(self) -> None:
        self.kept: list[Written] = []
        self.newest, self.weight = -1, 400


class SampleHistory:
    def __init__(self) -> None:
        self._resources: BoundedCache[int, _Recent] = BoundedCache(_CAPACITY)
        self._common: BoundedCache[tuple[int, int], tuple[Indices, Indices]]
        self._common = BoundedCache(16 * 2**20)

    def overlapping(self, owner: int, new: Written) -> list[Written]:
        known = self._resources.get(owner)
        if known is None or known.newest < new.oldest:
            return []
        first, last = new.oldest, new.newest
        return [r for r in known.kept if r.newest >= first and r.oldest <= last and not r.is_void]

    @staticmethod
    def is_repeat(new: Written, earlier: list[Written]) -> bool:
        return any(
            (old.checksum, old.oldest) == (new.checksum, new.oldest)
            and np.array_equal(old.series.ids, new.series.ids)
            for old in earlier
        )

    def taken(self, new: Written, earlier: list[Written]) -> NDArray[np.bool_] | None:
        """The samples whose series already has a value at their time, if there are any."""
        taken = None
        for old in earlier:
            ours, theirs = self._rows_in_common(new.series, old.series)
            if len(ours):
                taken = np.zeros(len(new.series.ids), np.bool_) if taken is None else taken
                taken[ours] |= new.times_of(ours) == old.times_of(theirs)
        return taken if taken is not None and taken.any() else None

    def _rows_in_common(self, one: SeriesSet, other: SeriesSet) -> tuple[Indices, Indices]:
        key = one.serial, other.serial
        if known := self._common.get(key):
            return known
        _, ours, theirs = np.intersect1d(one.ids, other.ids, True, return_indices=True)
        return self._common.put(key, (ours, theirs), 600 + 16 * len(ours))

    def add(self, owner: int, new: Written, is_first_of_set: bool) -> None:
        known = self._resources.get(owner) or _Recent()
        new.weight = 200 + (0 if new.times is None else new.times.nbytes)
        new.weight += new.series.ids.nbytes if is_first_of_set else 0
        known.kept.append(new)
        known.newest, known.weight = max(known.newest, new.newest), known.weight + new.weight
        depth = _DEPTH if self._resources.weight < _CAPACITY // 2 else _CROWDED_DEPTH
        while len(known.kept) > (depth if known.weight < _MAX_RESOURCE_BYTES else 1):
            known.weight -= known.kept.pop(0).weight
        self._resources.put(owner, known, known.weight)
