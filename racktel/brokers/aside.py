"""Messages that wait for memory beside a broker's one line, so that other publishers' go on."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from operator import attrgetter

from racktel.component.budget import Claim
from racktel.component.headroom import Misfit
from racktel.model.batch import Batch, Chunk

_BYTES_PER_POINT = 100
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
        return sum(_rough_size(chunk) for _, chunk in self.batch.parts) if self.batch else 0


def _rough_size(chunk: Chunk) -> int:
    """The true size of a frame that was built here takes long to find out."""
    return chunk.size if chunk.is_encoded else _BYTES_PER_POINT * chunk.items


@dataclass(slots=True)
class _Held:
    size: int
    senders: set[object]
    why: str  # empty unless waiting is unlikely to help


class Aside:
    """They stay unsettled, so they may take only a part of what the broker sends at once."""

    def __init__(self, most_messages: int, most_bytes: int) -> None:
        self._most_messages, self._most_bytes = most_messages, most_bytes
        self._held: dict[Message, _Held] = {}
        self._retry_at = self._patience_ends = 0.0

    def __contains__(self, message: Message) -> bool:
        return message in self._held

    @property
    def is_full(self) -> bool:
        size = sum(held.size for held in self._held.values())
        return len(self._held) > self._most_messages or size > self._most_bytes

    @property
    def seconds_to_retry(self) -> float | None:
        return max(self._retry_at - time.monotonic(), 0) if self._held else None

    def add(self, message: Message, refusal: Misfit | None = None) -> None:
        now = time.monotonic()
        if not self._held:
            if now > self._retry_at + _PATIENCE_SECONDS:  # else the same shortage goes on
                self._patience_ends = now + _PATIENCE_SECONDS
            self._retry_at = now + _RETRY_SECONDS
        why = str(refusal) if refusal and refusal.will_last else ""
        self._held[message] = _Held(message.size + message.decoded_size, _senders(message), why)

    def add_if_following(self, message: Message) -> bool:
        """A sender's messages stay in order, as far as they could be decoded."""
        senders = _senders(message) if self._held else set()
        if follows := any(not senders.isdisjoint(held.senders) for held in self._held.values()):
            self.add(message)
        return follows

    def take_due(self) -> list[Message]:
        if self.seconds_to_retry != 0:
            return []
        due, self._held = sorted(self._held, key=attrgetter("arrived")), {}
        return due

    def take_hopeless(self) -> tuple[Message, str] | None:
        """The one to give up, with the reason, if the line has been stopped for long enough."""
        if self.is_full and time.monotonic() >= self._patience_ends:
            refused = [message for message, held in self._held.items() if held.why]
            if largest := max(refused, key=lambda one: self._held[one].size, default=None):
                return largest, self._held.pop(largest).why
        return None


def _senders(message: Message) -> set[object]:
    batch = message.batch
    return {(batch.signal, resource.author) for resource, _ in batch.parts} if batch else set()
