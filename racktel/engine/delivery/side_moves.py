"""Moves the data that is about to be sent to a side line, if it belongs in one."""

import contextlib
from collections.abc import Collection, Container, Hashable

from racktel.engine.delivery.attempts import Attempts
from racktel.engine.delivery.disk_queue import DiskQueue
from racktel.engine.delivery.flights import Flights
from racktel.engine.delivery.line_choice import COSTLY_LINES, SIDE_LINES
from racktel.engine.delivery.lines import SendingLine
from racktel.engine.delivery.planning import Plan
from racktel.engine.delivery.queue import ENTRY_OVERHEAD, Entry
from racktel.errors import TryAgain
from racktel.model.batch import Part, part_size

_MOST_MOVED_BYTES = 2**20  # in one step, which compresses them on the loop


class SideMoves:
    def __init__(self, queue: DiskQueue, attempts: Attempts, flights: Flights) -> None:
        self._queue, self._attempts, self._flights = queue, attempts, flights
        self.is_moving = False  # if that were cut short, the data would be in both lines

    async def move(self, entries: list[Entry], line: SendingLine) -> Collection[int] | None:
        """None if some was moved. Else the order keys of data that must not be sent yet."""
        number = entries[0].line
        ahead = self._queue.stuck_keys() if number in COSTLY_LINES else set()
        if not (sides := self._sides(entries, line)):
            return ahead
        # If a request that is on its way fails, its data must still come first.
        ahead |= {resource.order_key for resource, _ in self._flights.parts(number)}
        free = {key: side for key, side in sides.items() if key not in ahead}
        if not free or self._queue.disk_error:
            return ahead.union(sides)
        first = min(free.values())
        plan = _plan(entries, {key for key, side in free.items() if side == first})
        self.is_moving = True
        try:
            with contextlib.suppress(TryAgain):  # the queue reports it
                await self._attempts.move_aside(plan, first)
        finally:
            self.is_moving = False
        return None

    def _sides(self, entries: list[Entry], line: SendingLine) -> dict[int, int]:
        number, side_lines = entries[0].line, self._queue.side_lines
        is_benching = not number and line.suspects.is_benching  # a costly flood is apart already
        at_fault = line.triage.at_fault
        if self._queue.disk_error:  # they are retried where they are, or the disk would stay full
            is_benching, at_fault = False, set()
        if number in SIDE_LINES or not (at_fault or is_benching or side_lines):
            return {}

        def party_of(part: Part) -> Hashable:
            if part[0].author in at_fault:
                return part[0].author
            return is_benching and line.suspects.is_benched(part)

        parts = [part for entry in entries for part in entry.free_parts]
        return side_lines.lines_for(parts, party_of)


def _plan(waiting: list[Entry], keys: Container[int]) -> Plan:
    """One request with the first parts that have such a `Resource.order_key`."""
    plan, size = Plan([{}]), 0
    for entry in waiting:
        if own := [part for part in entry.free_parts if part[0].order_key in keys]:
            plan.requests[0][entry] = own
            if left := [part for part in entry.free_parts if part[0].order_key not in keys]:
                plan.left[entry] = left
            if (size := size + sum(map(part_size, own)) + ENTRY_OVERHEAD) > _MOST_MOVED_BYTES:
                break
    return plan
