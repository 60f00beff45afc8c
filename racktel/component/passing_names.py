"""Names are free to invent, so what is kept under those that do not last has one share of the room.

Nobody is refused for a new name, as it may be a new job's. Past the share the silent ones make way:
those of the peer that has most, and there those that report the same thing.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from racktel.caching import LASTING_SECONDS, has_passed
from racktel.component.budget import BUDGET, current_claim
from racktel.component.holdings import Holdings
from racktel.component.known_names import FirstHeard
from racktel.component.senders import source_of_polled

if TYPE_CHECKING:  # it loads NumPy
    from racktel.model.layout import Layout

K = TypeVar("K")

_PLACES_SHARE = 1 / 4  # of a limit on series
# A peer's names that stay in any case: when a tier starts, every node's are new.
_SPARED_IF_SMALL, _SPARED, _SMALL_SHARE = 16, 2, 1 / 16
_LARGEST_SHARE = 1 / 4  # one name counts for no more, or one large sender would push out the small
_MOST_TRIED = 64
_UNRELATED = ""


def kin_of(layout: Layout) -> str:
    """What tends to stay the same when one program changes its name."""
    return f"{layout.scope.name[:100]}/{layout.series[0].metric.name[:100]}" if layout.count else ""


@dataclass(slots=True)
class _Young:
    group: tuple[str, str]  # a peer and a kin
    first_heard: float
    last_heard: float
    series: int = 0
    size: int = 0


class PassingNames(Generic[K]):
    """The young among one component's tables. It must `remove` each that it is told to give up."""

    def __init__(self) -> None:
        self._young: dict[K, _Young] = {}
        self._groups: dict[tuple[str, str], OrderedDict[K, None]] = {}  # longest silent first
        self._sizes = Holdings()
        self._names_by_peer: Counter[str] = Counter()
        self._first_heard = FirstHeard()  # outlives a table, so that a name that returns can last
        self._series = self._size = self._added = 0

    def add(self, key: K, name: int, kin: str, origin: Mapping[str, str], now: float) -> None:
        """For a new table; `name` is a hash. The collector's own readings never make way."""
        claim = current_claim()
        peer = source_of_polled(origin) or (claim.address if claim else "")
        if not peer or now - (first := self._first_heard.note(name, now)) >= LASTING_SECONDS:
            return
        is_familiar = hash((peer, kin)) in self._first_heard
        self._first_heard.note(hash((peer, kin)), now)
        group = peer, kin if is_familiar else _UNRELATED
        self._young[key] = _Young(group, first, now)
        self._groups.setdefault(group, OrderedDict())[key] = None
        self._names_by_peer[peer] += 1

    def grow(self, key: K, series: int, size: int) -> None:
        """`size` is about the memory that they take. Both may be negative."""
        if young := self._young.get(key):
            largest = int(BUDGET.room_for_passing_names * _LARGEST_SHARE)
            size = max(min(size, largest - young.size), -young.size)
            young.series, young.size = young.series + series, young.size + size
            self._series, self._size = self._series + series, self._size + size
            self._added += max(size, 0)
            self._sizes.add(young.group, size)

    def hear(self, key: K, now: float) -> None:
        if young := self._young.get(key):
            young.last_heard = now
            self._groups[young.group].move_to_end(key)
            if now - young.first_heard >= LASTING_SECONDS:
                self.remove(key)

    def remove(self, key: K) -> None:
        if young := self._young.pop(key, None):
            self._series, self._size = self._series - young.series, self._size - young.size
            self._sizes.add(young.group, -young.size)
            del self._groups[young.group][key]
            if not self._groups[young.group]:
                del self._groups[young.group]
            self._names_by_peer[peer := young.group[0]] -= 1
            if not self._names_by_peer[peer]:
                del self._names_by_peer[peer]

    def over_memory(self, now: float) -> Iterator[tuple[K, str]]:
        """Those to give up, each with why. Twice what was just added, so that no step is long."""
        added, self._added = self._added, 0
        if added and BUDGET.is_half_full:
            share = BUDGET.room_for_passing_names
            goal = max(share, self._size - 2 * added)
            while self._size > goal and (found := self._next(now, share * _SMALL_SHARE)):
                yield found

    def over_places(self, max_series: int, now: float) -> tuple[K, str] | None:
        """For a limit that is reached: one to give up before any sender that lasts loses series."""
        return self._next(now, self._size) if self._series > max_series * _PLACES_SHARE else None

    def _next(self, now: float, small: float) -> tuple[K, str] | None:
        if (group := self._sizes.largest()) is None:
            return None
        peer, keys = group[0], self._groups[group]
        names = self._names_by_peer[peer]
        if names <= (_SPARED_IF_SMALL if self._sizes.of_host(peer) <= small else _SPARED):
            return None
        for _ in range(min(len(keys), _MOST_TRIED)):
            young = self._young[key := next(iter(keys))]
            if has_passed(young.first_heard, young.last_heard, now):
                what = f", most with `{group[1]}`," if group[1] else ""
                return key, f"{peer} has brought {names:,} names{what} that did not last"
            keys.move_to_end(key)  # or an honest job would shield all behind it
        return None
