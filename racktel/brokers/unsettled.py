"""Which of a broker's messages can go on now. One waits only for those of its own senders."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, TypeAlias

from racktel.component.budget import Claim
from racktel.component.headroom import Misfit
from racktel.component.senders import printable, sender_of
from racktel.model.batch import Batch, Chunk, Encoded
from racktel.model.signal import Signal
from racktel.model.workload import SCOPE_WORK
from racktel.system.turns import Steps

from .provenance import Provenance

Author: TypeAlias = tuple[Signal, tuple[str, str]]  # with `Resource.author`
Glance: TypeAlias = Iterator[Author | None]  # a message's senders, and None at each other pause
# Checksums of a first scope and metric, which tend to stay when one program changes its name.
Kin: TypeAlias = tuple[int, int]

UNREAD = "", "(unread)"  # in a glance, for the senders that it could not make out

_JOINED_BYTES = 2**20  # messages are passed on together until they reach this
_SHARED_WORK = 40_000  # of different senders in one delivery, in new series: a second or two
_UNSEEN_WORK = 40  # a point may be a histogram of that many series
_PARTS_PER_STEP = 64
_MOST_LARGE = 4  # decoded and passed on side by side
_BYTES_PER_POINT, _BYTES_PER_SCOPE = 100, 300
_MOST_KEPT_DECODED = 8 * 2**20  # a larger one is decoded again, as memory is short already
_RETRY_SECONDS = 1
_PATIENCE_SECONDS = 5  # the longest that those without memory may crowd out the others


class Section(NamedTuple):
    """A stretch of a message that can be decoded without the rest."""

    plain: bytes | None  # None if it is too large to hold
    sender: Callable[[], str]  # empty if it may have several


class Envelope(NamedTuple):
    """All that it takes to make a message again."""

    signal: Signal | None  # None for the broker's text: line protocol, or TACC Stats' messages
    publisher: str
    arrived_ns: int
    body: bytes
    collector: str = ""  # that published it, if it says; the siding does not keep this


@dataclass(eq=False, slots=True)
class Portion:
    """What one sender, and of it one user, has in a message."""

    author: Author
    kin: Kin
    job: str = ""
    user: int | None = None
    size: int = 0
    is_live: bool = False  # it is of the last few seconds, and so no backlog
    time: float | None = None  # of its first item; may be left unread if it is live
    spans: list[tuple[int, int]] = field(default_factory=list)  # in the unpacked message
    provenance: Provenance = Provenance()
    publisher: str = ""  # its topic or login

    @property
    def answerable(self) -> str:
        """For people. A node's user is named as such, since its names may be anybody's."""
        origin, (_, (host, part)) = self.provenance, self.author
        sender = printable("/".join(filter(None, (host, part))))
        if not origin.is_a_nodes_user:
            return sender
        return f"{sender} (uid {origin.user})" if origin.is_from(host) else origin.name

    @property
    def writer(self) -> Author:
        """Whose order it keeps in the siding. One user's data need not follow a namesake's."""
        signal, (host, part) = self.author
        origin = self.provenance
        return (
            (signal, (host, f"{part}\0{origin.label}")) if origin.is_a_nodes_user else self.author
        )


@dataclass(eq=False, slots=True)
class Message:
    source: str  # for the log
    size: int
    decode: Callable[[Claim], Awaitable[Batch]]
    settle: Callable[[bool], Awaitable[None]]  # with whether it was taken
    glance: Callable[[], Glance]  # far cheaper than decoding
    can_return: bool = False  # whether to leave it to another replica, if we are stuck
    needs_earlier: bool = False  # it cannot be decoded before its senders' earlier ones are
    author: str = ""  # what the broker tells of its publisher
    # With None at each pause. It raises BadData where no more can be found.
    sections: Callable[[], Iterator[Section | None]] | None = None
    decode_sections: Callable[[bytes, Claim], Awaitable[Batch]] | None = None
    envelope: Envelope | None = None  # without one it never goes to the siding
    survey: Callable[[], Steps[list[Portion]]] | None = None  # if it is neither OTLP nor lines

    portions: list[Portion] | None = field(default=None, init=False)  # once it is surveyed
    is_for_siding: bool = field(default=False, init=False)  # some of it, as soon as it can go
    senders: set[Author] = field(default_factory=set, init=False)
    after: set["Message"] = field(default_factory=set, init=False)  # the last of each sender
    batch: Batch | None = field(default=None, init=False)
    work: int = field(default=0, init=False)  # what its batch may take, in new series
    kept_bytes: int = field(default=0, init=False)  # of its batch, against the limit
    is_in_hand: bool = field(default=False, init=False)
    goes_alone: bool = field(default=False, init=False)
    was_put_off: bool = field(default=False, init=False)  # as memory was short for it
    was_cut: bool = field(default=False, init=False)  # into its sections
    was_taken: bool | None = field(default=None, init=False)  # None until it can be settled

    def become(self, rest: "Message") -> None:
        """What is left of it. It keeps its place, and its count against the memory."""
        self.decode, self.glance, self.sections = rest.decode, rest.glance, rest.sections
        self.envelope, self.batch, self.portions = rest.envelope, None, None

    def learning(self, batch: Batch) -> Steps[None]:
        """Takes note of what it has been decoded to."""
        work, is_metrics = 0, batch.signal is Signal.METRICS
        for count, (resource, chunk) in enumerate(batch.parts, 1):
            self.senders.add((batch.signal, resource.author))
            work += SCOPE_WORK + (_series_at_most(chunk) if is_metrics else chunk.items)
            if not count % _PARTS_PER_STEP:
                yield
        self.batch, self.work = batch, work


def _series_at_most(chunk: Chunk) -> int:
    if isinstance(chunk, Encoded):
        return _UNSEEN_WORK * chunk.items + chunk.size // 8
    return chunk.layout.samples


def rough_size(batch: Batch) -> int:
    """The true size of a frame that was built here takes long to find out."""
    chunks = (chunk for _, chunk in batch.parts)
    return sum(one.size if one.is_encoded else _BYTES_PER_POINT * one.items for one in chunks)


@dataclass(eq=False, slots=True)
class _Strand:
    """Decoded messages of one signal that can be passed on as one batch."""

    signal: Signal
    messages: list[Message] = field(default_factory=list)
    size: int = 0
    work: int = 0


class Unsettled:
    """The messages that have left the inbox and are not yet settled, oldest first."""

    def __init__(self, window: int, most_bytes: int) -> None:
        self._window, self._most_bytes = window, most_bytes
        self._messages: list[Message] = []
        self._last: dict[object, Message] = {}  # by sender
        self._resting: set[Message] = set()
        self._kept_bytes = 0
        self._last_refusal = self._patience_ends = -math.inf

    @property
    def is_full(self) -> bool:
        return len(self._messages) >= self._window

    def __iter__(self) -> Iterator[Message]:
        return (one for one in self._messages if one.was_taken is None)

    def is_crowded(self, arrived: Collection[Message]) -> bool:
        """With those that have not left the inbox."""
        if 2 * (len(self._messages) + len(arrived)) > self._window:
            return True
        return sum(one.size for one in chain(self._messages, arrived)) > self._most_bytes

    def may_decode(self, message: Message) -> bool:
        """Ahead of its turn."""
        return self._kept_bytes <= self._most_bytes and not (
            message.needs_earlier and any(one.batch is None for one in self._ahead_of(message))
        )

    def _ahead_of(self, message: Message) -> set[Message]:
        return {self._last[sender] for sender in message.senders if sender in self._last}

    def add(self, message: Message) -> None:
        self._messages.append(message)
        if message.was_taken is None:
            message.after = self._ahead_of(message)
            self._last |= dict.fromkeys(message.senders, message)
            self.count_batch(message)

    def count_batch(self, message: Message) -> None:
        batch = message.batch
        size = rough_size(batch) + _BYTES_PER_SCOPE * len(batch.parts) if batch else 0
        self._kept_bytes += size - message.kept_bytes
        message.kept_bytes = size

    def take_finished(self) -> list[Message]:
        finished = [one for one in self._messages if one.was_taken is not None]
        self._messages = [one for one in self._messages if one.was_taken is None]
        for message in finished:
            self._kept_bytes -= message.kept_bytes
            message.batch = None
            message.after.clear()
            for sender in message.senders:
                if self._last.get(sender) is message:
                    del self._last[sender]
        return finished

    def take_groups(self) -> list[list[Message]]:
        """Each is for one delivery, and shares no sender with another. Clear `is_in_hand` after."""
        # Their batches are not counted, so their number bounds the memory.
        large = sum(one.is_in_hand and not one.kept_bytes for one in self._messages)
        groups: list[list[Message]] = []
        strands: list[_Strand] = []
        strand_of: dict[Message, _Strand] = {}
        for message in self._messages:
            if message.was_taken is not None or message.is_in_hand or message in self._resting:
                continue
            if message.is_for_siding:
                continue
            ahead = {strand_of.get(one) for one in message.after if one.was_taken is None}
            if (batch := message.batch) is None or message.goes_alone:
                if not ahead and (batch or (large := large + 1) <= _MOST_LARGE):
                    groups.append([message])
                continue
            if not ahead:
                strands.append(_Strand(batch.signal))
            strand = ahead.pop() if ahead else strands[-1]
            if strand and not ahead and strand.size < _JOINED_BYTES:
                strand.messages.append(message)
                strand.size += message.kept_bytes
                strand.work += message.work
                strand_of[message] = strand
        groups += _small_ones_joined(strands)
        for group in groups:
            for message in group:
                message.is_in_hand = True
        return groups

    def is_hopeless(self, message: Message, refusal: Misfit) -> bool:
        """Whether it must wait no more, as those without memory have long taken half the room."""
        now = time.monotonic()
        if now > self._last_refusal + _PATIENCE_SECONDS:  # else the same shortage goes on
            self._patience_ends = now + _PATIENCE_SECONDS
        self._last_refusal = now
        if not refusal.will_last or now < self._patience_ends:
            return False
        stuck = {message}
        for one in self._messages:
            if one.was_taken is None and (one.was_put_off or not stuck.isdisjoint(one.after)):
                stuck.add(one)
        size = sum(one.size + one.kept_bytes for one in stuck)
        return len(stuck) > self._window // 2 or size > self._most_bytes

    def put_off(self, message: Message, when_due: Callable[[], None]) -> None:
        message.was_put_off = True
        self._resting.add(message)
        self.count_batch(message)
        is_much = message.kept_bytes > _MOST_KEPT_DECODED or self._kept_bytes > self._most_bytes
        if is_much and (batch := message.batch) and batch.parts:
            message.author, message.batch = sender_of(batch.parts[0][0]), None
            self.count_batch(message)

        def wake() -> None:
            self._resting.remove(message)
            when_due()

        asyncio.get_running_loop().call_later(_RETRY_SECONDS, wake)


def _small_ones_joined(strands: list[_Strand]) -> Iterator[list[Message]]:
    """A delivery costs as much as a small message does. But in one, all wait for the slowest."""
    filling: dict[Signal, _Strand] = {}
    for strand in strands:
        other = filling.get(strand.signal)
        if other and other.work + strand.work <= _SHARED_WORK and other.size < _JOINED_BYTES:
            other.messages += strand.messages
            other.work, other.size = other.work + strand.work, other.size + strand.size
        elif strand.work > _SHARED_WORK // 2:
            yield strand.messages
        else:
            filling[strand.signal] = strand
            if other:
                yield other.messages
    yield from (strand.messages for strand in filling.values())
