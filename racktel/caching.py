"""The one bounded cache."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from weakref import WeakSet

K = TypeVar("K")
V = TypeVar("V")

LASTING_SECONDS = 60  # a name or a value that is in use for that long is taken to be steady

_SILENCE = 1.5
_LITTLE_SHARE = 1 / 16
_LARGE = 10_000  # a cache of less capacity holds too little to be worth shrinking
_IDLE_SECONDS = 600
_IN_USE_SECONDS = 2 * LASTING_SECONDS
_SEVERAL_THREADS = -1


def has_passed(first: float, last: float, now: float) -> bool:
    """Whether what was first and last used then has not lasted, and is overdue."""
    return last - first < LASTING_SECONDS and now - last > _SILENCE * (last - first)


@dataclass(slots=True)
class _Entry(Generic[V]):
    value: V
    weight: int
    used_at: float
    put_at: float


class BoundedCache(Generic[K, V]):
    """Keeps the most recently used values, up to a total weight.

    A new value also pushes out those long unused, or ended jobs would slowly fill every cache.
    It takes no lock, so only one thread at a time may use it.

    When memory is short, values that have not lasted go first. Those that cannot be computed
    again need a `patience`: so many seconds in which to be used again. Such a cache is left alone
    while it holds little.
    """

    def __init__(
        self,
        capacity: int,
        evicted: Callable[[V], None] | None = None,
        idle_seconds: float = _IDLE_SECONDS,
        patience: float = 0,
    ) -> None:
        self.capacity = capacity
        self.weight = 0
        self._evicted = evicted
        self._idle_seconds = idle_seconds
        self._patience = patience
        self._entries: OrderedDict[K, _Entry[V]] = OrderedDict()
        self._owner: int | None = None  # the thread that puts values in
        self._share_to_keep = 1.0  # under 1, another thread has asked it to shrink
        self._spares_steady = True
        if capacity >= _LARGE:
            with _large_lock:
                _large.add(self)

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        if self._share_to_keep < 1:
            self._shrink_as_asked()
        entry = self._entries.get(key)
        if entry is None:
            return None
        self._entries.move_to_end(key)
        entry.used_at = time.monotonic()
        return entry.value

    def put(self, key: K, value: V, weight: int = 1) -> V:
        if self._owner != (thread := threading.get_ident()):
            self._owner = thread if self._owner is None else _SEVERAL_THREADS
        if self._share_to_keep < 1:
            self._shrink_as_asked()
        now, replaced = time.monotonic(), self._entries.pop(key, None)
        self._entries[key] = _Entry(value, weight, now, replaced.put_at if replaced else now)
        self.weight += weight - (replaced.weight if replaced else 0)
        while now - next(iter(self._entries.values())).used_at > self._idle_seconds:
            self._evict_oldest()
        self.shrink(self.capacity)
        return value

    def discard(self, key: K) -> None:
        if key in self._entries:
            self._push_out(key)

    def shrink(self, weight: int) -> None:
        """Evict the least recently used values until at most `weight` is left."""
        while self.weight > weight and self._entries:
            self._evict_oldest()

    def ask_to_shrink(self, share: float, at_once: bool = True, spare_steady: bool = False) -> None:
        """From any thread. Unless that one owns it, it shrinks when it is next used."""
        if self._owner is not None:
            self._share_to_keep *= share
            self._spares_steady &= spare_steady
        if at_once and self._owner == threading.get_ident():
            self._shrink_as_asked()

    def _shrink_as_asked(self) -> None:
        goal, self._share_to_keep = int(self.weight * self._share_to_keep), 1.0
        spares_steady, self._spares_steady, now = self._spares_steady, True, time.monotonic()
        if not self._is_spared:
            for key, _ in self._passed(now):
                if self.weight <= goal:
                    break
                self._push_out(key)
            while self.weight > goal:
                key, oldest = next(iter(self._entries.items()))
                if spares_steady and now - oldest.used_at < _IN_USE_SECONDS:
                    break
                self._push_out(key)

    def halving_passed(self) -> Generator[None, None, None]:
        """The older half of the values that have not lasted goes. It may be used at each pause."""
        if self._owner == threading.get_ident() and not self._is_spared:
            found = self._passed(due := time.monotonic() - self._patience)
            left = sum(entry.weight for _, entry in found) // 2
            found.reverse()  # so that each is freed in its own step
            while left > 0:
                yield
                key, entry = found.pop()
                left -= entry.weight
                if self._entries.get(key) is entry and entry.used_at <= due:
                    self._push_out(key)

    @property
    def _is_spared(self) -> bool:
        return self._patience > 0 and self.weight < self.capacity * _LITTLE_SHARE

    def _passed(self, by: float) -> list[tuple[K, _Entry[V]]]:
        pairs = dict.items(self._entries)  # in order of arrival; its own `items` hashes each key
        return [pair for pair in pairs if has_passed(pair[1].put_at, pair[1].used_at, by)]

    def _push_out(self, key: K) -> None:
        self._release(self._entries.pop(key))

    def _evict_oldest(self) -> None:
        self._release(self._entries.popitem(last=False)[1])

    def _release(self, entry: _Entry[V]) -> None:
        self.weight -= entry.weight
        if self._evicted:
            self._evicted(entry.value)


_large: "WeakSet[BoundedCache[Any, Any]]" = WeakSet()
_large_lock = threading.Lock()


def shrink_caches(share: float, seconds: float = math.inf, spare_steady: bool = False) -> None:
    """Cut each large cache of the process to this share of what it holds.

    Those that are not reached within so many `seconds` of CPU shrink when they are next used.
    With `spare_steady`, values that are in steady use stay, since they would only be made again.
    """
    deadline = time.thread_time() + seconds
    for cache in _large_caches():
        cache.ask_to_shrink(share, time.thread_time() < deadline, spare_steady)


def forgetting_passed() -> Generator[None, None, None]:
    """Halves what has not lasted in this thread's large caches. Steady senders lose nothing."""
    for cache in _large_caches():
        yield from cache.halving_passed()
        yield


def _large_caches() -> list[BoundedCache[Any, Any]]:
    with _large_lock:
        return list(_large)
