"""Moves the data that is about to be sent to a side line, if it belongs in one."""

import contextlib
import math
import time
from collections.abc import Collection, Container, Hashable, Iterable
from itertools import islice

from racktel.engine.delivery.attempts import Attempts
from racktel.engine.delivery.disk_queue import DiskQueue
from racktel.engine.delivery.flights import Flights
from racktel.engine.delivery.line_choice import COSTLY_LINES, SIDE_LINES
from racktel.engine.delivery.lines import SendingLine
from racktel.engine.delivery.planning import Plan
from racktel.engine.delivery.queue import ENTRY_OVERHEAD, MOST_PLANNED_PARTS, Entry
from racktel.errors import TryAgain
from racktel.model.batch import Part, part_size

_MOST_MOVED_BYTES = 2**20  # in one step, which compresses them on the loop
# Between two emptyings, each of which writes a backlog anew. It grows while nobody recovers.
_LEAST_PAUSE, _PAUSE_PER_SECOND_MOVED, _LONGEST_PAUSE = 5.0, 4, 900.0
_MOST_FRUITLESS = 64


class SideMoves:
    def __init__(
        self, queue: DiskQueue, attempts: Attempts, flights: Flights, longest_rest: float
    ) -> None:
        self._queue, self._attempts, self._flights = queue, attempts, flights
        self._longest_rest = longest_rest  # between two tries of a sender
        self.is_moving = False  # if that were cut short, the data would be in both lines
        self._emptying_since = self._emptied_at = -math.inf
        self._seconds_moved, self._fruitless = 0.0, 0
        self._due: list[int] = []  # side lines that hide a sender

    def should_make_way(self, number: int) -> bool:
        """Whether one who keeps failing in that line is moved, though nobody fares better."""
        side_lines = self._queue.side_lines
        if number in SIDE_LINES:
            return number in (side_lines.emptying, *self._due)
        return side_lines.hides_data(number)

    def note_recovery(self) -> None:
        """A side line's request was taken."""
        self._fruitless = 0

    async def move(self, entries: list[Entry], line: SendingLine) -> Collection[int] | None:
        """None if some was moved. Else the order keys of data that must not be sent yet."""
        number, side_lines = entries[0].line, self._queue.side_lines
        if side_lines.emptying:
            side_lines.end_emptying_if_done()
            self._emptied_at = time.monotonic()
        if number in SIDE_LINES and line.bad_answers and number != side_lines.emptying:
            self._note_hidden_senders(entries)
            if not side_lines.emptying and await self._begin_emptying():
                return None
        ahead = self._queue.stuck_keys() if number in COSTLY_LINES else set()
        if not (sides := self._sides(entries, line)):
            return ahead
        # If a request that is on its way fails, its data must still come first.
        ahead |= _keys(self._flights.parts(number))
        free = {key: side for key, side in sides.items() if key not in ahead}
        if number in SIDE_LINES and side_lines.is_wasteful(number):
            free = {key: free[key] for key in _keys(entries[0].free_parts) & free.keys()}
        if not free or self._queue.disk_error:
            return ahead.union(sides)
        first = min(free.values())
        plan = _plan(entries, {key for key, side in free.items() if side == first})
        self.is_moving, began = True, time.monotonic()
        try:
            with contextlib.suppress(TryAgain):  # the queue reports it
                await self._attempts.move_aside(plan, first)
        finally:
            self.is_moving = False
        if number in SIDE_LINES:
            self._seconds_moved += time.monotonic() - began
        return None

    def _note_hidden_senders(self, entries: list[Entry]) -> None:
        parts = (part for entry in entries for part in entry.unsent_parts)
        number, in_view = entries[0].line, _keys(islice(parts, MOST_PLANNED_PARTS))
        if number not in self._due and self._queue.side_lines.hides_senders(number, in_view):
            self._due.append(number)

    async def _begin_emptying(self) -> bool:
        """Of the line that has waited longest for it, once the pause is over."""
        self._due = [*filter(self._queue.side_lines.hides_data, self._due)]
        pause = max(_LEAST_PAUSE, _PAUSE_PER_SECOND_MOVED * self._seconds_moved)
        pause *= 2 ** (self._fruitless // len(SIDE_LINES))
        if not self._due or time.monotonic() < self._emptied_at + min(pause, _LONGEST_PAUSE):
            return False
        self._emptying_since = self._emptied_at = time.monotonic()
        self._seconds_moved, self._fruitless = 0.0, min(self._fruitless + 1, _MOST_FRUITLESS)
        with contextlib.suppress(OSError):  # then it is tried again after the pause
            await self._queue.begin_emptying(self._due.pop(0))
        return True

    def _sides(self, entries: list[Entry], line: SendingLine) -> dict[int, int]:
        number, side_lines = entries[0].line, self._queue.side_lines
        # A costly flood is apart already.
        is_benching = number not in COSTLY_LINES and line.suspects.is_benching
        # Who is moved on for an old failure might never be tried again.
        since = self._emptying_since - self._longest_rest if number in SIDE_LINES else -math.inf
        at_fault = line.triage.at_fault_since(since)
        if self._queue.disk_error:  # they are retried where they are, or the disk would stay full
            is_benching, at_fault = False, set()
        is_staying = number in SIDE_LINES and number != side_lines.emptying
        if is_staying or not (at_fault or is_benching or side_lines):
            return {}

        def party_of(part: Part) -> Hashable:
            if part[0].author in at_fault:
                return part[0].author
            return is_benching and line.suspects.is_benched(part)

        parts = [part for entry in entries for part in entry.free_parts]
        return side_lines.lines_for(parts, party_of, number)


def _keys(parts: Iterable[Part]) -> set[int]:
    return {resource.order_key for resource, _ in parts}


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
