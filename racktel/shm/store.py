"""The memory behind one Publisher. A forked child gets its own, when it first needs it."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from racktel.shm.format import NodeType
from racktel.shm.segment import SegmentWriter, Slots


class Definition(NamedTuple):
    path: tuple[str, ...]
    kind: NodeType
    description: str
    unit: str
    bounds: Sequence[int]


class Store:
    """Hold `lock` for any other use."""

    def __init__(self, create: Callable[[], SegmentWriter]) -> None:
        self.lock = threading.RLock()  # a signal handler may count while its thread does
        self.metrics: list[tuple[Definition, Slots]] = []
        self.own: SegmentWriter | None = None  # None in a child that has not used it yet
        self._create = create
        _stores.add(self)

    @property
    def segment(self) -> SegmentWriter:
        if self.own is None:
            segment = self._create()
            for definition, slots in self.metrics:
                slots.move_to(segment.metric(*definition))
            self.own = segment
        return self.own

    def add(self, definition: Definition) -> Slots:
        slots = self.segment.metric(*definition)
        self.metrics.append((definition, slots))
        return slots


def _leave_to_parent() -> None:
    """Another thread may have held a lock at the fork, and will never release it here."""
    for store in _stores:
        store.lock, store.own = threading.RLock(), None


_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_leave_to_parent)
