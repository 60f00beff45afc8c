"""Counters, gauges and histograms whose numbers live in shared memory."""

from bisect import bisect_left
from collections.abc import Sequence

from racktel.shm.format import STATS_MAX, STATS_MIN, STATS_SAMPLES, STATS_SQUARES, STATS_SUM
from racktel.shm.segment import SegmentWriter, Slots
from racktel.shm.store import Store

_WRAP = 2**64


class _Instrument:
    def __init__(self, store: Store, slots: Slots) -> None:
        self._store = store
        self._slots = slots

    @property
    def value(self) -> int:
        with self._store.lock:
            return self._store.segment.words[self._slots.value]

    def _sample(self, segment: SegmentWriter, value: int) -> None:
        words, stats = segment.words, self._slots.stats
        first = not words[stats + STATS_SAMPLES]
        words[stats + STATS_MIN] = value if first else min(value, words[stats + STATS_MIN])
        words[stats + STATS_MAX] = max(value, words[stats + STATS_MAX])
        words[stats + STATS_SUM] = (words[stats + STATS_SUM] + value) % _WRAP
        segment.doubles[stats + STATS_SQUARES] += value * value
        words[stats + STATS_SAMPLES] += 1


def _checked(value: int) -> int:
    if not 0 <= value < _WRAP or value != int(value):
        raise ValueError(f"a value must be a whole number from 0 to 2**64 - 1, not {value}")
    return int(value)


class Counter(_Instrument):
    def add(self, amount: int = 1) -> None:
        amount = _checked(amount)
        with self._store.lock:
            words, at = self._store.segment.words, self._slots.value
            words[at] = (words[at] + amount) % _WRAP


class Gauge(_Instrument):
    def set(self, value: int) -> None:
        value = _checked(value)
        with self._store.lock:
            segment = self._store.segment
            segment.words[self._slots.value] = value
            if self._slots.stats:
                self._sample(segment, value)


class Histogram(_Instrument):
    """Its `value` is the total of all observations, which DAOS exports as `_sum`."""

    def __init__(self, store: Store, slots: Slots, bounds: Sequence[int]) -> None:
        super().__init__(store, slots)
        self._bounds = bounds

    def observe(self, value: int) -> None:
        value = _checked(value)
        with self._store.lock:
            segment, slots = self._store.segment, self._slots
            segment.words[slots.value] = (segment.words[slots.value] + value) % _WRAP
            segment.words[slots.buckets[bisect_left(self._bounds, value)]] += 1
            self._sample(segment, value)
