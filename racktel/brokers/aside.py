"""A broker has one line. Messages that take long, or wait for memory, step aside for the others."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from racktel.component.budget import Claim
from racktel.component.headroom import Misfit
from racktel.component.senders import sender_of
from racktel.model.batch import Batch
from racktel.model.workload import SCOPE_WORK

_LONG_WORK = 20_000  # in units of a new series
_BYTES_PER_POINT = 100
_MOST_KEPT_DECODED = 8 * 2**20  # a larger one is decoded again, as memory is short already
_RETRY_SECONDS = 1
_PATIENCE_SECONDS = 5  # the longest that they stop the line, where no more can be set aside


@dataclass(eq=False, slots=True)
class Message:
    source: str  # for the log
    size: int
    decode: Callable[[Claim], Awaitable[Batch]]
    settle: Callable[[bool], Awaitable[None]]  # with whether it was taken
    can_return: bool = False  # whether to leave it to another replica, if we are stuck
    author: str = ""  # what the broker tells of its publisher
    arrived: int = field(default=0, init=False)  # its place in the line
    batch: Batch | None = field(default=None, init=False)

    @property
    def decoded_size(self) -> int:
        return rough_size(self.batch) if self.batch else 0

    @property
    def takes_long(self) -> bool:
        batch = self.batch
        return batch is not None and batch.items + SCOPE_WORK * len(batch.parts) > _LONG_WORK


def rough_size(batch: Batch) -> int:
    """The true size of a frame that was built here takes long to find out."""
    chunks = (chunk for _, chunk in batch.parts)
    return sum(one.size if one.is_encoded else _BYTES_PER_POINT * one.items for one in chunks)


@dataclass(slots=True)
class _Held:
    size: int
    senders: set[object]
    due: float  # infinite while it is tried
    why: str  # empty unless waiting is unlikely to help


class Aside:
    """They stay unsettled, so they may take only a part of what the broker sends at once."""

    def __init__(self, most_messages: int, most_bytes: int) -> None:
        self._most_messages, self._most_bytes = most_messages, most_bytes
        self._held: dict[Message, _Held] = {}
        self._added, self._has_room = asyncio.Event(), asyncio.Event()
        self._last_refusal = self._patience_ends = -math.inf
        self._line_is_past = -1  # a place in the line

    @property
    def _is_full(self) -> bool:
        size = sum(held.size for held in self._held.values())
        return len(self._held) > self._most_messages or size > self._most_bytes

    async def wait_for_room(self) -> None:
        while self._is_full:
            self._has_room.clear()
            await self._has_room.wait()

    def add(self, message: Message, refusal: Misfit | None = None) -> None:
        due = now = time.monotonic()
        earlier = self._held.get(message)
        senders = _senders(message) or (earlier.senders if earlier else set())
        if refusal:
            if now > self._last_refusal + _PATIENCE_SECONDS:  # else the same shortage goes on
                self._patience_ends = now + _PATIENCE_SECONDS
            self._last_refusal, due = now, now + _RETRY_SECONDS
        if message.batch and message.decoded_size > _MOST_KEPT_DECODED and self._has_shortage:
            message.author, message.batch = sender_of(message.batch.parts[0][0]), None
        why = str(refusal) if refusal and refusal.will_last else ""
        self._held[message] = _Held(message.size + message.decoded_size, senders, due, why)
        self._has_room.set()

    @property
    def _has_shortage(self) -> bool:
        return time.monotonic() < self._last_refusal + _PATIENCE_SECONDS

    def note_line_is_past(self) -> None:
        """Call when the line has nothing in hand, which those added since could overtake."""
        if self._held:
            self._line_is_past = max(message.arrived for message in self._held)
            self._added.set()

    def add_unless_free(self, message: Message) -> bool:
        """Returns whether it was added: it takes long, or follows one that is here."""
        is_new_and_long = message.takes_long and message not in self._held
        if added := is_new_and_long or (
            bool(self._held) and self._follows(message, _senders(message))
        ):
            self.add(message)
        return added

    def _follows(self, message: Message, senders: set[object]) -> bool:
        """A sender's messages stay in order, as far as they could be decoded."""
        earlier = (held for one, held in self._held.items() if one.arrived < message.arrived)
        return any(not senders.isdisjoint(held.senders) for held in earlier)

    async def next_due(self) -> Message | None:
        """One to try and then to `release`, or None after a change or a wait."""
        free = [
            one
            for one, held in self._held.items()
            if one.arrived <= self._line_is_past and not self._follows(one, held.senders)
        ]
        first = min(free, key=lambda one: self._held[one].due, default=None)
        wait = self._held[first].due - time.monotonic() if first else None
        if first and wait is not None and wait <= 0:
            self._held[first].due = math.inf
            return first
        self._added.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait):
                await self._added.wait()
        return None

    def release(self, message: Message) -> None:
        """Unless it was added again."""
        if self._held[message].due == math.inf:
            del self._held[message]
            self._has_room.set()

    def take_hopeless(self) -> tuple[Message, str] | None:
        """One that must wait no more, and why, if the line has stopped for long. `release` it."""
        if self._is_full and time.monotonic() >= self._patience_ends:
            for message, held in self._held.items():
                if held.why and not self._follows(message, held.senders):
                    held.due = math.inf
                    return message, held.why
        return None


def _senders(message: Message) -> set[object]:
    batch = message.batch
    return {(batch.signal, resource.author) for resource, _ in batch.parts} if batch else set()
