"""Names are free to invent, so what is kept under those that do not last has one share of the room.

Nobody is refused for a new name, as it may be a new job's. Past the share, silent ones make way.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from racktel.caching import LASTING_SECONDS, has_passed
from racktel.component.budget import BUDGET, current_claim
from racktel.component.contenders import MOST_TRIED, Circle, Contenders, NameSource
from racktel.component.known_names import FirstHeard
from racktel.component.senders import source_of_polled

if TYPE_CHECKING:  # it loads NumPy
    from racktel.model.layout import Layout

K = TypeVar("K")

_PLACES_SHARE = 1 / 4  # of a limit on series
# An account's names that stay in any case: when a tier starts, every node's are new.
_SPARED_IF_SMALL, _SPARED, _SMALL_SHARE = 16, 2, 1 / 16
_NODE_SILENCE_SECONDS = 30  # a real node has reported again by then
_LARGEST_SHARE = 1 / 4  # one name counts for no more, or one large sender would push out the small


def kin_of(layout: Layout) -> str:
    """What tends to stay the same when one program changes its name."""
    return f"{layout.scope.name[:100]}/{layout.series[0].metric.name[:100]}" if layout.count else ""


@dataclass(slots=True)
class _Young:
    peer: str
    first_heard: float
    last_heard: float
    series: int = 0
    size: int = 0


class PassingNames(Generic[K]):
    """The young among one component's tables. It must `remove` each that it is told to give up."""

    def __init__(self) -> None:
        self._young: OrderedDict[K, _Young] = OrderedDict()
        self._crowd: Contenders[K] = Contenders()
        self._first_heard = FirstHeard()  # outlives a table, so that a name that returns can last
        self._series = self._added = 0

    def add(
        self, key: K, name: int, source: NameSource, origin: Mapping[str, str], now: float
    ) -> None:
        """For a new table; `name` is a hash. The collector's own readings never make way."""
        claim = current_claim()
        peer = source_of_polled(origin) or (claim.address if claim else "")
        if not peer or now - (first := self._first_heard.note(name, now)) >= LASTING_SECONDS:
            return
        if claim and claim.user is not None:
            peer = f"{peer} (uid {claim.user})"
        self._young[key] = _Young(peer, first, now)
        self._crowd.add(key, peer, source)

    def grow(self, key: K, series: int, size: int) -> None:
        """`size` is about the memory that they take. Both may be negative."""
        if young := self._young.get(key):
            largest = int(BUDGET.room_for_passing_names * _LARGEST_SHARE)
            size = max(min(size, largest - young.size), -young.size)
            young.series, young.size = young.series + series, young.size + size
            self._series += series
            self._added += max(size, 0)
            self._crowd.grow(key, size)

    def hear(self, key: K, now: float) -> None:
        if young := self._young.get(key):
            young.last_heard = now
            self._crowd.hear(key)
            if now - young.first_heard >= LASTING_SECONDS:
                self.remove(key)

    def remove(self, key: K) -> None:
        if young := self._young.pop(key, None):
            self._series -= young.series
            self._crowd.remove(key)

    def over_memory(self, now: float) -> Iterator[tuple[K, str]]:
        """Those to give up, each with why. Twice what was just added, so that no step is long."""
        added, self._added = self._added, 0
        if added and BUDGET.is_half_full:
            share = BUDGET.room_for_passing_names
            goal = max(share, self._crowd.size - 2 * added)
            while self._crowd.size > goal and (found := self._next(now, share * _SMALL_SHARE)):
                yield found

    def over_places(self, max_series: int, now: float) -> tuple[K, str] | None:
        """For a limit that is reached: one to give up before any sender that lasts loses series."""
        return (
            self._next(now, self._crowd.size) if self._series > max_series * _PLACES_SHARE else None
        )

    def _next(self, now: float, small: float) -> tuple[K, str] | None:
        crowd = self._crowd

        def is_overdue(key: K) -> bool:
            return has_passed(self._young[key].first_heard, self._young[key].last_heard, now)

        def has_many(whose: tuple[str, ...]) -> bool:
            spared = _SPARED_IF_SMALL if crowd.size_of(whose) <= small else _SPARED
            return crowd.number_of(whose) > spared

        if (circle := crowd.largest()) is None:
            return None
        whose: tuple[str, ...] = circle[:2]
        if has_many(whose):
            key = crowd.choose(circle, is_overdue)
        # Many nodes can come through one peer, but a sender can also pose as many.
        elif BUDGET.is_nearly_full and has_many(whose := circle[:1]):
            key = next(filter(is_overdue, self._silent_of(circle.peer, now)), None)
            circle = Circle(circle.peer)
        else:
            return None
        why = circle.blame(f"brought {crowd.number_of(whose):,} names that did not last")
        return None if key is None else (key, why)

    def _silent_of(self, peer: str, now: float) -> Iterator[K]:
        """Among the first few, which then move to the back."""
        for _ in range(MOST_TRIED):
            self._young.move_to_end(key := next(iter(self._young)))
            young = self._young[key]
            if young.peer == peer and now - young.last_heard > _NODE_SILENCE_SECONDS:
                yield key
