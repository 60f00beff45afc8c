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

from .crowding import Crowding, Party
from .detours import Detours
from .floods import Floods
from .known_hosts import KnownHosts, save_hosts
from .portions import packing, packing_whole, surveying
from .provenance import Provenance
from .settings import ConsumerSettings
from .siding_line import LINE_NUMBERS, Arrival, SidingLine, is_full, order_keys, waiting_bytes
from .unsettled import Author, Envelope, Message, Portion, Unsettled

Run = Callable[[Steps[Any]], Awaitable[Any]]
Drop = Callable[[Message, list[Portion]], Awaitable[None]]  # counts that part of it

_FOR_THE_CROWD = 3 / 4  # of the room; the rest is for those who only follow their earlier data
_NEIGHBOURS_SECONDS = 600  # after the last message of anybody else, there is nobody to drop for
_STUCK_SECONDS = 60  # with nothing taken, the destination is at fault and no sender
_DISK_RETRY_SECONDS = 5
_LONG_WAIT_SECONDS = 2
_QUIET_SECONDS = 60
_DEFAULT_MAX_BYTES = ConsumerSettings().max_siding_bytes
_HOSTS_FILE = "hosts"
_DROPPED = 0  # in place of a line


class _Move(NamedTuple):
    message: Message
    parts: dict[int, list[Portion]]  # by line
    rest: list[Portion]
    must_wait: bool  # some of the rest is to come here later


class Siding:
    def __init__(self, owner: Component[Any], storage: QueueStorage[Any], max_bytes: int) -> None:
        """The storage must be claimed."""
        if storage.is_small and max_bytes == _DEFAULT_MAX_BYTES:
            max_bytes = 0  # the broker's disk is safer
        self._owner, self._storage, self._max_bytes = owner, storage, max_bytes
        self._limit: int = owner.settings.max_message_bytes
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="siding")
        self.lines: dict[int, SidingLine] = {}
        self.crowding, self._hosts = Crowding(), KnownHosts()
        self.detours = Detours(self.lines)
        backlog_bytes = owner.settings.max_backlog_bytes
        self._floods = Floods(self.crowding, self.lines, max_bytes, backlog_bytes)
        self._folder = storage.folder / "sidings" / ("of-" + quote(owner.id, safe="")[:240])
        self._new_homes: dict[Party, int] = {}  # lines chosen since the last write
        self._planned_bytes = 0  # likewise
        self._is_short_of_room = False
        self._last_answer = time.monotonic()  # of the pipeline, other than to try again
        self._deliveries: dict[object, float] = {}  # since when each in hand has been tried
        self._last_neighbour = self._disk_retry_at = self._quiet_until = -math.inf

    async def open(self) -> None:
        """Raises RacktelError or OSError."""
        loop, folder = asyncio.get_running_loop(), self._folder
        await loop.run_in_executor(self._thread, self._hosts.load, folder / _HOSTS_FILE)
        for number in LINE_NUMBERS:
            line = await loop.run_in_executor(self._thread, self._open_line, folder / str(number))
            self.lines[number] = line
            for problem in line.log.problems:
                self._owner.stats.error("siding", problem)
        self.detours.open_those_due()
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
            "is_full": bool(lines and self._max_bytes) and is_full(self.lines, self._max_bytes),
        }

    def _open_line(self, folder: Path) -> SidingLine:
        log = SegmentLog(folder, segment_size(self._max_bytes or _DEFAULT_MAX_BYTES))
        log.check_place = self._storage.check_place
        return SidingLine(log, self._thread)

    async def close(self) -> None:
        if hosts := self._hosts.take_update(at_once=True):
            await asyncio.get_running_loop().run_in_executor(self._thread, self._save, hosts)
        for line in self.lines.values():
            await line.close()
        self._thread.shutdown(wait=False)

    @property
    def waiting_bytes(self) -> int:
        return waiting_bytes(self.lines)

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
            self._floods.overruns.note_answer()
        finally:
            del self._deliveries[key]

    async def hear(self, message: Message, run: Run) -> None:
        """Of each message, once its senders are known."""
        envelope, hosts = message.envelope, self._hosts
        self.crowding.hear(message.senders, envelope.collector if envelope else "")
        if envelope and self._max_bytes and hosts.wants_to_see(message.senders):
            portions = message.portions or await self._portions_of(message, run)
            hosts.note(one for one in portions if not self._is_suspect(one))
        if update := hosts.take_update():
            self._thread.submit(self._save, update)

    def _is_suspect(self, portion: Portion) -> bool:
        return bool(self._floods.party_of([portion]) or self._held_in([portion]))

    def _save(self, hosts: dict[str, int]) -> None:
        with contextlib.suppress(OSError):  # the lines report a disk that fails
            self._storage.check_place()
            save_hosts(self._folder / _HOSTS_FILE, hosts)

    async def _portions_of(self, message: Message, run: Run) -> list[Portion]:
        envelope = message.envelope
        assert envelope
        steps = message.survey() if message.survey else surveying(envelope, self._limit)
        portions: list[Portion] = await run(steps)
        for one in portions:
            _, (host, _) = one.author
            one.provenance = Provenance.of(envelope.collector, one.user, host, host in self._hosts)
            one.publisher = envelope.publisher
        return portions

    async def survey(self, message: Message, run: Run, is_new: bool = True) -> bool:
        """Returns whether any of it is likely to come here."""
        if message.envelope is None:
            return False
        message.portions = await self._portions_of(message, run)
        message.senders.update(portion.author for portion in message.portions)
        if is_new:
            self._floods.note_new(message.portions)
        is_marked = bool(self._floods.party_of(message.portions))
        if not is_marked and self.crowding.has_marks:
            self._floods.note_neighbours(message.portions, self.waiting_bytes)
        return is_marked or bool(self._held_in(message.portions))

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
                    answered_at = min([self._last_answer, *self._deliveries.values()])
                    arrivals[number].append(self._floods.arrival(envelope, portions, answered_at))
        try:
            await self.detours.shut_planned()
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
                await drop(message, lost)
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
        self._floods.judge()
        self._is_short_of_room, self._new_homes, self._planned_bytes = False, {}, 0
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
                else:
                    parts[number] += unit
                    planned |= {one.writer: number for one in unit if number != _DROPPED}
            staying.update(one.author for one in rest)
            if parts:
                moves.append(_Move(message, parts, rest, message.is_for_siding))
                message.is_for_siding = True  # also if the write fails
        return moves

    def _held_in(self, portions: Iterable[Portion]) -> list[int]:
        keys = order_keys(portion.writer for portion in portions) if self.waiting_bytes else set()
        return [number for number, line in self.lines.items() if keys and line.holds_any(keys)]

    def _place(
        self,
        message: Message,
        unit: list[Portion],
        staying: set[Author],
        planned: dict[Author, int],
    ) -> int | None:
        """Its line, or None if it stays: for good, unless the message `is_for_siding`."""
        held_in = self._held_in(unit) + [planned[p.writer] for p in unit if p.writer in planned]
        party = self._floods.party_of(unit)
        now, used = time.monotonic(), self.waiting_bytes
        if not (party or held_in):
            self._last_neighbour = now
            return None
        is_next = not any(one.author in staying for one in unit)
        if used >= _FOR_THE_CROWD * self._max_bytes and self._must_lose(party, unit):
            message.is_for_siding |= not is_next
            return _DROPPED if is_next else None
        can_write = now > self._disk_retry_at and not self.is_stuck
        has_room = can_write and used + self._planned_bytes < self._max_bytes
        if not (has_room and is_next):
            self._is_short_of_room |= not has_room
            message.is_for_siding |= has_room or bool(held_in)
            return None
        self._planned_bytes += min(sum(one.size for one in unit), message.size)
        if held_in or not party:
            return self._following(unit, held_in, planned, party)
        if now > self._quiet_until:
            self._quiet_until = now + _QUIET_SECONDS
            self._owner.log.warning("messages of %s crowd the line, and wait on disk", party.name)
        return self._home_of(party)

    def _following(
        self,
        unit: list[Portion],
        held_in: list[int],
        planned: dict[Author, int],
        party: Party | None,
    ) -> int:
        """The line for what follows earlier data. Who is of no party need not stay in a crowd's."""
        number, writers = self.detours.last_of(held_in), {one.writer for one in unit}
        line = self.lines[number]
        is_a_crowds = self.crowding.has_marks and line.accounts.held
        is_long = 0 < line.oldest_ns < time.time_ns() - _LONG_WAIT_SECONDS * 10**9
        if party or not (is_a_crowds and is_long) or not writers.isdisjoint(planned):
            return number
        return self.detours.around(number, order_keys(writers), {*planned.values()})

    def _home_of(self, party: Party) -> int:
        """Where it has data already, or else a line of its own, while there are enough."""
        lines, new, label = self.lines, self._new_homes, party.label
        if party not in new:
            home = next((n for n, line in lines.items() if label in line.accounts.held), None)
            unshut = lines.keys() - self.detours.gates.keys()
            new[party] = home or min(
                sorted(unshut), key=lambda n: (lines[n].waiting.offset, n in new.values())
            )
        return new[party]

    def _must_lose(self, party: Party | None, unit: list[Portion]) -> bool:
        """Only to keep the line open for others, and only who is known to flood."""
        has_neighbours = time.monotonic() < self._last_neighbour + _NEIGHBOURS_SECONDS
        if not (party and self._max_bytes and has_neighbours) or self.is_stuck:
            return False
        return self._floods.is_flood(party, unit, self.waiting_bytes >= self._max_bytes)
