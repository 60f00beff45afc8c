"""Where the messages of those who crowd a broker's line wait, so that all others pass them.

A broker hands out its messages in one order, and only a few before the first is settled. So the
crowd's are synced to disk undecoded, which is cheap, and settled at once.
"""

import asyncio
import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from racktel.component import Component
from racktel.engine.delivery.queue_files import segment_size
from racktel.engine.delivery.segments import SegmentLog
from racktel.engine.delivery.storage import QueueStorage
from racktel.errors import describe
from racktel.system.turns import Steps

from .backlogs import NEARLY_FULL, Backlogs
from .bystanders import Bystanders
from .crowding import Crowding, Party
from .data_times import DataPaces
from .portions import packing, packing_whole, surveying
from .settings import ConsumerSettings
from .siding_line import LINE_NUMBERS, Arrival, SidingLine, order_keys
from .unsettled import Author, Envelope, Message, Portion, Unsettled

Run = Callable[[Steps[Any]], Awaitable[Any]]
Drop = Callable[[Message, set[Author]], Awaitable[None]]  # counts those senders' data in it

_FOR_THE_CROWD = 3 / 4  # of the room; the rest is for those who only follow their earlier data
_GREEDY_SHARE = 1 / 8  # of the room; a party with less excess has nothing dropped
_LARGE_SHARE = 1 / 16  # of the room; at least one party has that much of a full siding
_LEAST_EXCESS_BYTES = 32 * 2**20  # a backlog's last seconds look live, and come all at once
_WORKING_SECONDS = 5  # a pipeline that keeps anybody waiting longer may itself be at fault
_NEIGHBOURS_SECONDS = 600  # after the last message of anybody else, there is nobody to drop for
_STUCK_SECONDS = 60  # with nothing taken, the destination is at fault and no sender
_DISK_RETRY_SECONDS = 5
_QUIET_SECONDS = 60
_DEFAULT_MAX_BYTES = ConsumerSettings().max_siding_bytes
_DROPPED = 0  # in place of a line


class _Move(NamedTuple):
    message: Message
    parts: dict[int, list[Portion]]  # by line
    rest: list[Portion]
    must_wait: bool  # some of the rest is to come here later


class Siding:
    def __init__(self, owner: Component[Any], storage: QueueStorage[Any], max_bytes: int) -> None:
        self._owner, self._storage, self._max_bytes = owner, storage, max_bytes
        self._limit: int = owner.settings.max_message_bytes
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="siding")
        self.lines: dict[int, SidingLine] = {}
        self.crowding, self._paces = Crowding(), DataPaces()
        self._backlogs = Backlogs(owner.settings.max_backlog_bytes)
        self._bystanders = Bystanders()
        self._new_homes: dict[Party, int] = {}  # lines chosen since the last write
        self._is_short_of_room = False
        self._last_answer = time.monotonic()  # of the pipeline, other than to try again
        self._deliveries: dict[object, float] = {}  # since when each in hand has been tried
        self._last_neighbour = self._disk_retry_at = self._quiet_until = -math.inf

    async def open(self) -> None:
        """The storage must be claimed. Raises RacktelError or OSError."""
        if self._storage.is_small and self._max_bytes == _DEFAULT_MAX_BYTES:
            self._max_bytes = 0  # the broker's disk is safer
        folder = self._storage.folder / "sidings" / ("of-" + quote(self._owner.id, safe="")[:240])
        loop = asyncio.get_running_loop()
        for number in LINE_NUMBERS:
            line = await loop.run_in_executor(self._thread, self._open_line, folder / str(number))
            self.lines[number] = line
            for problem in line.log.problems:
                self._owner.stats.error("siding", problem)
        if self.waiting_bytes:  # there were neighbours, who may now be far back in the line
            self.crowding.has_neighbours, self._last_neighbour = True, time.monotonic()

    def status(self) -> dict[str, Any]:
        lines = [line for line in self.lines.values() if line.waiting.offset]
        held = sum((line.accounts.held for line in lines), Counter[str]())
        oldest_ns = min((line.oldest_ns for line in lines if line.oldest_ns), default=0)
        return {
            "messages": sum(line.waiting.batches for line in lines),
            "bytes": self.waiting_bytes,
            "capacity_bytes": self._max_bytes,
            "oldest_at": oldest_ns / 1e9 or None,
            "most_of": max(held, key=held.__getitem__, default="").rpartition(" ")[0],
            "is_full": bool(lines) and self.waiting_bytes >= NEARLY_FULL * self._max_bytes > 0,
        }

    def _open_line(self, folder: Path) -> SidingLine:
        log = SegmentLog(folder, segment_size(self._max_bytes or _DEFAULT_MAX_BYTES))
        log.check_place = self._storage.check_place
        return SidingLine(log, self._thread)

    async def close(self) -> None:
        for line in self.lines.values():
            await line.close()
        self._thread.shutdown(wait=False)

    @property
    def waiting_bytes(self) -> int:
        return sum(line.tail.offset - line.head.offset for line in self.lines.values())

    @property
    def is_alert(self) -> bool:
        """Else no message need be looked at."""
        crowding = self.crowding
        is_wanted = bool(self._max_bytes) and (crowding.is_crowded or crowding.has_marks)
        return is_wanted or self.waiting_bytes > 0

    @property
    def is_pressed(self) -> bool:
        """Messages come here as fast as they can be read, and others may wait behind them."""
        crowding = self.crowding
        return crowding.has_marks and crowding.is_crowded and not self._is_short_of_room

    @property
    def is_stuck(self) -> bool:
        return time.monotonic() > self._last_answer + _STUCK_SECONDS

    @contextlib.contextmanager
    def delivering(self) -> Iterator[None]:
        """Around all tries of one delivery, from any line."""
        self._deliveries[key := object()] = time.monotonic()
        try:
            yield
            self._last_answer = time.monotonic()
        finally:
            del self._deliveries[key]

    async def survey(self, message: Message, run: Run, is_new: bool = True) -> bool:
        """Returns whether any of it is likely to come here."""
        if message.envelope is None:
            return False
        steps = message.survey() if message.survey else surveying(message.envelope, self._limit)
        message.portions = await run(steps)
        assert message.portions is not None
        for portion in message.portions:
            message.senders.add(portion.author)
            if is_new:
                self.crowding.sample(portion)
                if party := self.crowding.marked_party(portion):
                    self._bystanders.note(party, portion)
        is_likely = bool(self._party_of(message.portions) or self._held_in(message.portions))
        if not is_likely and self.crowding.has_marks:
            self._backlogs.note_neighbours(
                message.portions, self.waiting_bytes / (self._max_bytes or 1)
            )
        return is_likely

    async def take(
        self, unsettled: Unsettled, run: Run, drop: Drop
    ) -> list[tuple[Message, Envelope]]:
        """What belongs here. Returns the messages that it took only a part of, with their rest."""
        moves = await self._plan(unsettled, run)
        if not moves:
            return []
        arrivals: dict[int, list[Arrival]] = defaultdict(list)
        for move in moves:
            for number, portions in move.parts.items():
                if number != _DROPPED:
                    envelope = await run(self._packing(move.message, portions))
                    arrivals[number].append(self._arrival(envelope, portions))
        try:
            for number, own in arrivals.items():
                await self.lines[number].append(own)
        except OSError as error:
            self._disk_retry_at = time.monotonic() + _DISK_RETRY_SECONDS
            detail = f"cannot write the siding, so all wait in the broker's line: {describe(error)}"
            self._owner.stats.error("siding", detail)
            return []
        rests = []
        for message, parts, rest, must_wait in moves:
            message.is_for_siding = must_wait
            if lost := parts.get(_DROPPED):
                await drop(message, {portion.author for portion in lost})
            if rest:
                rests.append((message, await run(self._packing(message, rest))))
            else:
                message.was_taken = _DROPPED not in parts
        return rests

    def _packing(self, message: Message, portions: list[Portion]) -> Steps[Envelope]:
        assert message.envelope and message.portions
        body = message.envelope.body
        if len(portions) < len(message.portions):
            body = yield from packing(body, portions, self._limit)
        elif len(body) <= self._limit:
            body = yield from packing_whole(body)
        return message.envelope._replace(body=body)

    async def _plan(self, unsettled: Unsettled, run: Run) -> list[_Move]:
        """A portion goes only after its sender's earlier ones, and its later ones follow it."""
        moves: list[_Move] = []
        staying: set[Author] = set()
        planned: dict[Author, int] = {}
        if self._is_short_of_room and not self.crowding.has_marks:  # no new ones can come to show
            for message in unsettled:
                for portion in message.portions or ():
                    self.crowding.sample(portion)
        self.crowding.judge()
        self._is_short_of_room, self._new_homes = False, {}
        for message in list(unsettled):
            if message.portions is None and not message.is_in_hand:
                await self.survey(message, run)
            portions = message.portions or []
            if message.is_in_hand or message.was_cut or not portions:
                staying |= {one.author for one in portions} or message.senders
                continue
            units = [[one] for one in portions] if portions[0].spans else [portions]
            parts: dict[int, list[Portion]] = defaultdict(list)
            rest: list[Portion] = []
            message.is_for_siding = False
            for unit in units:
                number = self._place(message, unit, staying, planned)
                if number is None:
                    rest += unit
                    staying.update(one.author for one in unit)
                else:
                    parts[number] += unit
                    planned |= {one.author: number for one in unit if number != _DROPPED}
            if parts:
                moves.append(_Move(message, parts, rest, message.is_for_siding))
                message.is_for_siding = True  # also if the write fails
        return moves

    def _party_of(self, portions: list[Portion]) -> Party | None:
        return next(filter(None, map(self.crowding.marked_party, portions)), None)

    def _held_in(self, portions: Iterable[Portion]) -> list[int]:
        keys = order_keys(portion.author for portion in portions) if self.waiting_bytes else set()
        return [number for number, line in self.lines.items() if keys and line.holds_any(keys)]

    def _place(
        self,
        message: Message,
        unit: list[Portion],
        staying: set[Author],
        planned: dict[Author, int],
    ) -> int | None:
        """Its line, or None if it stays: for good, unless the message `is_for_siding`."""
        held_in = self._held_in(unit) + [planned[p.author] for p in unit if p.author in planned]
        party = self._party_of(unit)
        now, used = time.monotonic(), self.waiting_bytes
        if not (party or held_in):
            self._last_neighbour = now
            return None
        is_next = not any(one.author in staying for one in unit)
        if used >= _FOR_THE_CROWD * self._max_bytes and self._must_lose(party, unit):
            message.is_for_siding |= not is_next
            return _DROPPED if is_next else None
        has_room = used < self._max_bytes and now > self._disk_retry_at and not self.is_stuck
        if not (has_room and is_next):
            self._is_short_of_room |= not has_room
            message.is_for_siding |= has_room or bool(held_in)
            return None
        if held_in or not party:
            return max(held_in, key=lambda number: self.lines[number].waiting)
        if now > self._quiet_until:
            self._quiet_until = now + _QUIET_SECONDS
            self._owner.log.warning("messages of %s crowd the line, and wait on disk", party.name)
        return self._home_of(party)

    def _home_of(self, party: Party) -> int:
        """Where it has data already, or else a line of its own, while there are enough."""
        lines, new, label = self.lines, self._new_homes, party.label
        if party not in new:
            home = next((n for n, line in lines.items() if label in line.accounts.held), None)
            new[party] = home or min(
                lines, key=lambda n: (lines[n].waiting.offset, n in new.values())
            )
        return new[party]

    def _is_all_of(self, party: Party, portions: list[Portion]) -> bool:
        """In a message that cannot be cut, sizes are only guesses."""
        is_clear = len(portions) == 1 or bool(portions[0].spans)
        return is_clear and self._is_marked_whole(party, portions)

    def _is_marked_whole(self, party: Party, portions: list[Portion]) -> bool:
        return all(self.crowding.marked_party(one) == party for one in portions)

    def _held_by(self, party: Party) -> int:
        label = party.label
        return sum(line.accounts.held[label] for line in self.lines.values())

    def _arrival(self, envelope: Envelope, portions: list[Portion]) -> Arrival:
        """Excess is what is made now, faster than a working pipeline takes it. A backlog ends."""
        authors = [portion.author for portion in portions]
        if (party := self._party_of(portions)) is None:
            return Arrival(envelope, authors, "", False)
        is_working = (
            time.monotonic()
            < min([self._last_answer, *self._deliveries.values()]) + _WORKING_SECONDS
        )
        if self._held_by(party) < _LARGE_SHARE * self._max_bytes:
            self._backlogs.forget(party, portions)
        elif is_working and self._is_marked_whole(party, portions):
            self._backlogs.add(party, portions, len(envelope.body))
        is_its_own = self._is_all_of(party, portions) and not self.crowding.may_be_the_fleet(party)
        arrived = envelope.arrived_ns / 1e9
        is_live = time.time() - arrived <= _WORKING_SECONDS and all(
            one.is_live or self._paces.keeps_pace(party, arrived, one.time) for one in portions
        )
        return Arrival(envelope, authors, party.label, is_working and is_its_own and is_live)

    def _must_lose(self, party: Party | None, unit: list[Portion]) -> bool:
        """Only to keep the line open for others, and only who is known to flood."""
        has_neighbours = time.monotonic() < self._last_neighbour + _NEIGHBOURS_SECONDS
        if not (party and self._max_bytes and has_neighbours) or self.is_stuck:
            return False
        is_blocked = self.waiting_bytes >= self._max_bytes and self._bystanders.are_many(party)
        if self._bystanders.includes_any(party, unit) and not is_blocked:
            return False
        is_large = self._held_by(party) >= _LARGE_SHARE * self._max_bytes
        if is_large and self._backlogs.is_endless(party, unit):
            return self._is_marked_whole(party, unit)
        return party.is_narrow and self._is_all_of(party, unit) and self._floods(party)

    def _floods(self, party: Party) -> bool:
        label = party.label
        excess = sum(line.accounts.excess[label] for line in self.lines.values())
        if excess and self._paces.has_kept_pace(party):  # so did what came while it was watched
            excess = self._held_by(party)
        return excess >= max(_GREEDY_SHARE * self._max_bytes, _LEAST_EXCESS_BYTES)
