"""The one bounded cache."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

K = TypeVar("K")
V = TypeVar("V")

_LARGE = 10_000  # a cache of less capacity holds too little to be worth shrinking


class BoundedCache(Generic[K, V]):
    """Keeps the most recently used values, up to a total weight."""

    def __init__(self, capacity: int, evicted: Callable[[V], None] | None = None) -> None:
        self.capacity = capacity
        self.weight = 0
        self._evicted = evicted
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        if capacity >= _LARGE:
            _large.add(self)

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: K, value: V, weight: int = 1) -> V:
        replaced = self._entries.pop(key, None)
        self._entries[key] = value, weight
        self.weight += weight - (replaced[1] if replaced else 0)
        self.shrink(self.capacity)
        return value

    def shrink(self, weight: int) -> None:
        """Evict the least recently used values until at most `weight` is left."""
        while self.weight > weight and self._entries:
            _, (value, freed) = self._entries.popitem(last=False)
            self.weight -= freed
            if self._evicted:
                self._evicted(value)


_large: "WeakSet[BoundedCache[Any, Any]]" = WeakSet()


def shrink_caches(share: float) -> None:
    """Cut each large cache of the process to this share of what it holds."""
    for cache in list(_large):
        cache.shrink(int(cache.weight * share))
