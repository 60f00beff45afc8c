"""The one bounded cache."""

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from weakref import WeakSet

K = TypeVar("K")
V = TypeVar("V")

_LARGE = 10_000  # a cache of less capacity holds too little to be worth shrinking
_IDLE_SECONDS = 600


@dataclass(slots=True)
class _Entry(Generic[V]):
    value: V
    weight: int
    used_at: float


class BoundedCache(Generic[K, V]):
    """Keeps the most recently used values, up to a total weight.

    A new value also pushes out those long unused, or ended jobs would slowly fill every cache.
    """

    def __init__(
        self,
        capacity: int,
        evicted: Callable[[V], None] | None = None,
        idle_seconds: float = _IDLE_SECONDS,
    ) -> None:
        self.capacity = capacity
        self.weight = 0
        self._evicted = evicted
        self._idle_seconds = idle_seconds
        self._entries: OrderedDict[K, _Entry[V]] = OrderedDict()
        if capacity >= _LARGE:
            _large.add(self)

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        self._entries.move_to_end(key)
        entry.used_at = time.monotonic()
        return entry.value

    def put(self, key: K, value: V, weight: int = 1) -> V:
        now, replaced = time.monotonic(), self._entries.pop(key, None)
        self._entries[key] = _Entry(value, weight, now)
        self.weight += weight - (replaced.weight if replaced else 0)
        while now - next(iter(self._entries.values())).used_at > self._idle_seconds:
            self._evict_oldest()
        self.shrink(self.capacity)
        return value

    def shrink(self, weight: int) -> None:
        """Evict the least recently used values until at most `weight` is left."""
        while self.weight > weight and self._entries:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        _, entry = self._entries.popitem(last=False)
        self.weight -= entry.weight
        if self._evicted:
            self._evicted(entry.value)


_large: "WeakSet[BoundedCache[Any, Any]]" = WeakSet()


def shrink_caches(share: float) -> None:
    """Cut each large cache of the process to this share of what it holds."""
    for cache in list(_large):
        cache.shrink(int(cache.weight * share))
