"""One line of a siding: messages in a log on disk, and who has any there.

A record's body is the message, compressed; its note is `1 <signal or "lines"> <publisher>`.
"""

import asyncio
import contextlib
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from racktel.engine.delivery.costly_senders import MOST_NAMES, CostlySenders
from racktel.engine.delivery.records import Mark, Payload, QueueRecord
from racktel.engine.delivery.segments import SegmentLog
from racktel.errors import RacktelError
from racktel.model.signal import Signal
from racktel.system.state_files import make_folder, write_atomically

from .backlogs import NEARLY_FULL
from .line_accounts import LineAccounts
from .unsettled import Author, Envelope

T = TypeVar("T")

LINE_NUMBERS = range(1, 9)
_FORMAT = "1"
_LINES = "lines"
_GATE_FILE, _MOST_GATE_BYTES = "gate", 1000
_RECORD_BYTES = 2**15  # what the smallest counts for, so that few are read at once


class Arrival(NamedTuple):
    envelope: Envelope
    authors: list[Author]
    party: str  # empty if it only follows its senders' earlier ones
    is_excess: bool
    provenance: str = ""  # of most of it


class LineGate(msgspec.Struct, frozen=True):
    """A line that has one is not read until another has been delivered up to an offset."""

    line: int
    offset: int
    format: Literal[1] = 1


def order_keys(authors: Iterable[Author]) -> set[int]:
    """The same after a restart."""
    names = (f"{signal}\0{host}\0{part}" for signal, (host, part) in authors)
    digests = (hashlib.blake2b(one.encode(errors="replace"), digest_size=8) for one in names)
    return {int.from_bytes(one.digest()) for one in digests}


def _payload_of(envelope: Envelope) -> Payload:
    note = f"{_FORMAT} {envelope.signal or _LINES} {envelope.publisher}"
    return Payload.of(envelope.body, len(envelope.body), 1, envelope.arrived_ns, note)


def _envelope_of(payload: Payload) -> Envelope:
    version, _, rest = payload.note.decode(errors="ignore").partition(" ")
    if version != _FORMAT:
        raise RacktelError("the siding was written by a newer racktel; drain it with that one")
    kind, _, publisher = rest.partition(" ")
    signal = None if kind == _LINES else Signal(kind)
    return Envelope(signal, publisher, payload.time_ns, payload.body)


class SidingLine:
    """For the event loop. All of its I/O is done on `thread`, where it is also made."""

    def __init__(self, log: SegmentLog, thread: Executor) -> None:
        log.recover()
        self.log, self._thread = log, thread
        self.head, self.tail = log.head, log.tail
        self._read = log.head
        self._senders = CostlySenders(log.read_senders(), log.tail.offset)
        self._in_hand: OrderedDict[Mark, QueueRecord | None] = OrderedDict()  # None: finished
        self.accounts = LineAccounts(log.read_holders(), log.segment_bytes)
        self.accounts.forget_before(log.head.offset, log.tail.offset)
        self.oldest_ns = 0  # when the first in hand arrived
        self.gate: LineGate | None = None
        with contextlib.suppress(OSError, ValueError), (log.folder / _GATE_FILE).open("rb") as file:
            self.gate = msgspec.json.decode(file.read(_MOST_GATE_BYTES), type=LineGate)

    @property
    def waiting(self) -> Mark:
        return self.tail.minus(self.head)

    @property
    def has_unread(self) -> bool:
        return self._read < self.tail and not self.gate

    @property
    def in_hand(self) -> list[Payload]:
        return [record.payload for record in self._in_hand.values() if record]

    def holds_any(self, keys: set[int], after: int = 0) -> bool:
        offset = max(self.head.offset, after)
        return offset < self.tail.offset and bool(self._senders.waiting(keys, offset))

    async def shut(self, gate: LineGate) -> None:
        """Raises OSError."""
        await self._call(self._write_gate, gate)
        self.gate = gate

    def _write_gate(self, gate: LineGate) -> None:
        self.log.check_place()
        make_folder(self.log.folder)
        write_atomically(self.log.folder / _GATE_FILE, msgspec.json.encode(gate), mode=0o600)

    def open_gate(self) -> None:
        self.gate = None
        self._thread.submit((self.log.folder / _GATE_FILE).unlink)  # if it stays, it is past due

    async def _call(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    async def append(self, arrivals: Sequence[Arrival]) -> None:
        """They are synced when it returns. Raises OSError."""
        payloads, start = [_payload_of(one.envelope) for one in arrivals], self.log.tail.offset
        keys = order_keys(author for one in arrivals for author in one.authors)
        if self.head >= self.tail:
            self._senders.forget_all()
        self._senders.forget_before(self.head.offset)
        end = start + sum(payload.extent.offset for payload in payloads)
        self._senders.add(keys, end, MOST_NAMES // len(LINE_NUMBERS))
        try:
            if update := self._senders.take_update():
                await self._call(self.log.write_senders, *update)
            await self._call(self.log.append, payloads)
        except OSError:
            self._senders.note_unsaved()
            raise
        self.accounts.forget_before(self.head.offset, self.tail.offset)
        for one, payload in zip(arrivals, payloads, strict=True):
            if one.party:
                self.accounts.add(start, one.party, payload.extent.offset, one.is_excess)
                self.accounts.add_provenance(one.provenance, payload.extent.offset)
        self.tail = self.log.tail
        if self.accounts.is_worth_saving:
            await self._call(self.log.write_holders, self.accounts.encode())

    async def read(self, most_bytes: int) -> tuple[list[tuple[Mark, Envelope]], int]:
        """The next ones, each with what `finish` takes; and how many were lost to damage."""
        records, end = await self._call(self.log.read, self._read, most_bytes, _RECORD_BYTES)
        sound = [record for record in records if record.payload.intact]
        found = [(record.end, _envelope_of(record.payload)) for record in sound]
        self._in_hand.update((record.end, record) for record in sound)
        self._in_hand.setdefault(end, None)
        lost, self._read = end.batches - self._read.batches - len(sound), end
        self.tail = max(self.tail, end)
        self._advance()
        return found, lost

    def finish(self, end: Mark) -> None:
        self._in_hand[end] = None
        self._advance()

    def _advance(self) -> None:
        while self._in_hand:
            end, record = next(iter(self._in_hand.items()))
            if record:
                self.oldest_ns = record.payload.time_ns
                return
            self.head = end
            del self._in_hand[end]

    def rewind(self) -> None:
        self._read = self.head
        self._in_hand.clear()

    async def release(self) -> None:
        """Until then, what is finished would come again after a kill."""
        self.accounts.forget_before(self.head.offset, self.tail.offset)
        if self.head >= self.tail:
            await self._call(self.log.finish, self.head)  # an idle line holds no descriptors
        elif self.head > self.log.head:
            await self._call(self.log.release, self.head)

    async def close(self) -> None:
        if self.log.tail.offset:
            await self._call(self.log.write_holders, self.accounts.encode())
            await self._call(self.log.finish, self.head)


def waiting_bytes(lines: Mapping[int, SidingLine]) -> int:
    return sum(line.tail.offset - line.head.offset for line in lines.values())


def is_full(lines: Mapping[int, SidingLine], room: int) -> bool:
    return waiting_bytes(lines) >= NEARLY_FULL * room
