"""The layouts that waiting batches keep alive. They take some twenty times their series' bytes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING

from racktel.component.budget import BUDGET
from racktel.model.batch import Batch, Chunk, Encoded

if TYPE_CHECKING:  # it loads NumPy
    from racktel.model.layout import Layout

_BYTES_PER_SERIES = 800  # with what is compiled for it
_SHARE = 1 / 16  # of the memory budget
_FLYING_SHARE, _LEAST_FLYING_SHARE = 1 / 8, 1 / 32  # of what is free; of the budget


def bare(chunk: Chunk) -> Encoded:
    return Encoded(bytes(chunk.encode()), chunk.items)


def most_flying_series() -> int:
    """In one exporter's costly requests. What was kept bare is compiled again to be sent."""
    room = max(BUDGET.free_bytes * _FLYING_SHARE, BUDGET.pool.capacity * _LEAST_FLYING_SHARE)
    return int(room / _BYTES_PER_SERIES)


class HeldLayouts:
    """One that many batches share counts once."""

    def __init__(self) -> None:
        self._series = 0
        self._by_holder: dict[Hashable, set[Layout]] = {}
        self._holders: Counter[Layout] = Counter()

    def add_if_room(self, holder: Hashable, batch: Batch) -> bool:
        layouts = {layout for _, chunk in batch.parts if (layout := _layout_of(chunk)) is not None}
        series = self._series + sum(one.count for one in layouts if one not in self._holders)
        if series * _BYTES_PER_SERIES > BUDGET.pool.capacity * _SHARE:
            return False
        self._series, self._by_holder[holder] = series, layouts
        self._holders.update(layouts)
        return True

    def remove(self, holder: Hashable) -> None:
        for layout in self._by_holder.pop(holder, ()):
            self._holders[layout] -= 1
            if not self._holders[layout]:
                del self._holders[layout]
                self._series -= layout.count


def _layout_of(chunk: Chunk) -> Layout | None:
    if not isinstance(chunk, Encoded):
        return chunk.layout
    if chunk.is_framed:
        return chunk.frame().layout
    steady = chunk.steady or (chunk.steadied and chunk.steadied.steady)
    return steady.layout if steady else None
