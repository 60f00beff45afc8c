"""The lanes of one kind of data in a disk queue, of which only those in use cost anything."""

import time
from collections.abc import Container, Sequence
from operator import attrgetter

from racktel.component.stats import Stats
from racktel.engine.delivery.holdings import (
    QueueHoldings,
)
from racktel.engine.delivery.lane import Lane
from racktel.engine.delivery.line_choice import COSTLY_LINES, SIDE_LINES
from racktel.engine.delivery.records import Mark, Payload
from racktel.engine.delivery.segments import SegmentLog
from racktel.model.signal import Signal

_IDLE_SECONDS = 5


class LaneSet:
    """Senders' data, or polled data: a lane for each line, so that one can pass another."""

    def __init__(
        self, logs: tuple[SegmentLog, ...], signal: Signal, stats: Stats, polled: bool, bound: Mark
    ) -> None:
        first = self.ordinary = Lane(logs[0], signal, stats, polled, bound)
        lines = *COSTLY_LINES, *SIDE_LINES
        others = (Lane(logs[n], signal, stats, polled, bound, n, first) for n in lines)
        self.by_line = first, *others
        self._use([lane for lane in self.by_line[1:] if lane.log.tail.offset])

    def _use(self, costly: list[Lane]) -> None:
        """Most queues have no costly data, and must not pay for the lanes. Side lanes count too."""
        self.costly = tuple(costly)
        self.in_use = self.ordinary, *costly
        for lane in costly:
            lane.sharers = len(costly)

    def open(self, line: int) -> Lane:
        """Call before anything is staged in a costly lane."""
        if (lane := self.by_line[line]) not in self.costly:
            self._use([*self.costly, lane])
        if not lane.batches:
            lane.senders.forget_all()
        lane.staged_at = time.monotonic()
        return lane

    def retire(self, lane: Lane) -> bool:
        """If it has been empty for a while. Its log is then to be closed."""
        if lane.batches or time.monotonic() < lane.staged_at + _IDLE_SECONDS:
            return False
        lane.release_holdings()
        lane.senders.forget_all()
        self._use([one for one in self.costly if one is not lane])
        return True

    @property
    def held(self) -> Mark:
        held = self.ordinary.held
        for lane in self.costly:
            held = held.plus(lane.held)
        return held

    @property
    def holdings(self) -> QueueHoldings:
        for lane in self.costly:
            lane.release_holdings()
        return self.ordinary.release_holdings()

    @property
    def staged_memory(self) -> int:
        memory = self.ordinary.staged_memory
        for lane in self.costly:
            memory += lane.staged_memory
        return memory

    def is_nearly_empty(self, more: Payload) -> bool:
        for lane in self.in_use:
            if not lane.is_nearly_empty(more):
                return False
        return True

    def shed(self, why: str) -> None:
        max(self.in_use, key=attrgetter("staged_memory")).shed(why)


def lanes_with_data(sets: Sequence[LaneSet], lines: Container[int]) -> list[Lane]:
    """Of those costly or side lines."""
    return [lane for own in sets for lane in own.costly if lane.line in lines and lane.batches]
