"""The receiving side of any broker: a message is settled only once the next stage has it."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from racktel.component import Context, Receiver
from racktel.component.budget import BUDGET, Claim
from racktel.component.headroom import OverShare
from racktel.component.senders import sender_of
from racktel.config.settings import Duration
from racktel.engine.delivery.backoff import Backoff
from racktel.engine.delivery.exporter import RetrySettings
from racktel.errors import BadData, RacktelError, TooLarge, TryAgain, describe
from racktel.model.batch import Batch, Chunk
from racktel.model.signal import Signal
from racktel.net.compression import decompress_in_turn

from .settings import ConsumerSettings

S = TypeVar("S", bound=ConsumerSettings)

_JOINED_BYTES = 2**20  # messages are passed on together until they reach this
_BYTES_PER_POINT = 100
_MOST_WAITING_BYTES = 256 * 2**20
_PARTING_SECONDS = 2
_STEADY_SECONDS = 10  # a connection that ends sooner counts as a failed attempt
_RETRY = RetrySettings(initial_interval=Duration(0.2), max_interval=Duration(10))
_MAGIC = {b"\x28\xb5\x2f\xfd": "zstd", b"\x1f\x8b": "gzip"}  # neither can begin OTLP or text


async def unpacked(body: bytes, limit: int, claim: Claim) -> bytes:
    if len(body) > limit:
        raise TooLarge(f"it is larger than `max_message_bytes`, {limit:,}")
    encoding = next((name for magic, name in _MAGIC.items() if body.startswith(magic)), "")
    return await decompress_in_turn(encoding, body, limit, claim)


def most_waiting_bytes() -> int:
    """Of the messages that one receiver has fetched and not yet settled."""
    return min(BUDGET.pool.capacity // 8, _MOST_WAITING_BYTES)


def _rough_size(chunk: Chunk) -> int:
    """The true size of a frame that was built here takes long to find out."""
    return chunk.size if chunk.is_encoded else _BYTES_PER_POINT * chunk.items


class Message(NamedTuple):
    source: str  # for the log
    decode: Callable[[Claim], Awaitable[Batch]]
    settle: Callable[[bool], Awaitable[None]]  # with whether it was taken
    can_return: bool = False  # whether to leave it to another replica, if we are stuck
    author: str = ""  # what the broker tells of its publisher


class Inbox:
    """The messages of one connection. It is filled on the event loop."""

    def __init__(self) -> None:
        self.messages: deque[Message] = deque()
        self.lost = ""
        self._changed = asyncio.Event()

    def put(self, message: Message) -> None:
        self.messages.append(message)
        self._changed.set()

    def lose(self, reason: str) -> None:
        self.lost = self.lost or reason
        self._changed.set()

    async def wait(self) -> None:
        while not (self.messages or self.lost):
            self._changed.clear()
            await self._changed.wait()


class BrokerReceiver(Receiver[S]):
    """Keeps a connection, and passes its messages on in order."""

    give_back_after = 10.0  # seconds

    def __init__(self, settings: S, context: Context) -> None:
        super().__init__(settings, context)
        self.connected = False
        self._task: asyncio.Task[None] | None = None
        self._idle = asyncio.Event()
        self._stopping = False

    def session(self, inbox: Inbox) -> contextlib.AbstractAsyncContextManager[Any]:
        """Connected, and filling `inbox`. What is unsettled at its end goes back to the broker."""
        raise NotImplementedError

    async def start(self) -> None:
        self._idle.set()
        self._task = asyncio.create_task(self._keep_connected())

    async def stop(self) -> None:
        if self._task is None:
            return
        self._stopping = True
        with contextlib.suppress(TimeoutError):  # or the messages in hand would come twice
            async with asyncio.timeout(_PARTING_SECONDS):
                await self._idle.wait()
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _keep_connected(self) -> None:
        backoff, failures = Backoff(_RETRY), 0
        while not self._stopping:
            began, inbox = time.monotonic(), Inbox()
            try:
                async with self.session(inbox):
                    self.connected, self.stats.failing, failures = True, "", 0
                    self.log.info("connected to the broker")
                    await self._consume(inbox)
            except Exception as error:
                if not isinstance(error, RacktelError):
                    self.log.debug("failed", exc_info=True)
                self.stats.error("connection", describe(error))
                if (failures := failures + 1) > 1:
                    self.stats.failing = self.stats.last_error
            self.connected = False
            if time.monotonic() - began > _STEADY_SECONDS:
                backoff.reset()
            await asyncio.sleep(backoff.next_wait())

    async def _consume(self, inbox: Inbox) -> None:
        while not self._stopping:
            await inbox.wait()
            if inbox.lost:
                raise TryAgain(inbox.lost)
            self._idle.clear()
            try:
                await self._pass_on(await self._take(inbox), inbox)
            finally:
                self._idle.set()

    async def _take(self, inbox: Inbox) -> list[tuple[Message, Batch | None]]:
        taken: list[tuple[Message, Batch | None]] = []
        size = 0
        while inbox.messages and size < _JOINED_BYTES and len(taken) < self.settings.prefetch:
            message = inbox.messages.popleft()
            try:
                batch = await self._decoded(message, inbox)
            except (ImportError, MemoryError, TryAgain):
                raise  # no fault of the message, so the broker keeps it
            except Exception as error:  # it would only come back and block the rest
                reason = "too_large" if isinstance(error, TooLarge) else "malformed"
                detail = f"dropped a message {message.source}: {describe(error)}"
                self.stats.error(reason, detail)
                self.stats.losses.refused(message.author or self.id, reason, detail)
                self.stats.note_loss(reason, message.author)
                taken.append((message, None))
            else:
                size += sum(_rough_size(chunk) for _, chunk in batch.parts)
                taken.append((message, batch))
        return taken

    async def _decoded(self, message: Message, inbox: Inbox) -> Batch:
        while True:
            try:
                with Claim(self.id) as claim:
                    claim.sender = message.author or self.id
                    return await message.decode(claim)
            except TryAgain as error:
                if inbox.lost:
                    raise
                self.stats.error("held", f"messages stay with the broker: {error}")
                await asyncio.sleep(1)

    async def _pass_on(self, taken: list[tuple[Message, Batch | None]], inbox: Inbox) -> None:
        can_return = all(message.can_return for message, _ in taken)
        refused: set[Batch | None] = {None}
        for signal in Signal:
            if batches := [batch for _, batch in taken if batch and batch.signal is signal]:
                refused.update(await self._deliver(batches, can_return, inbox))
        for message, batch in taken:
            await message.settle(batch not in refused)

    async def _deliver(self, batches: list[Batch], can_return: bool, inbox: Inbox) -> list[Batch]:
        """Returns those that are refused for good."""
        joined, backoff, began = Batch.join(batches), Backoff(_RETRY), time.monotonic()
        while True:
            try:
                with Claim(self.id):
                    await self.context.outlet.deliver(joined, self.settings.ack_timeout)
                return []
            except (BadData, OverShare) as error:  # to wait would hold up all other publishers
                if len(batches) == 1:
                    sender = sender_of(joined.parts[0][0])
                    self.stats.drop("rejected", joined.signal, joined.items, str(error), sender)
                    return batches
                return [b for one in batches for b in await self._deliver([one], can_return, inbox)]
            except TryAgain as error:
                if can_return and (inbox.lost or time.monotonic() - began > self.give_back_after):
                    raise TryAgain(f"gave messages back to the broker: {error}") from None
                self.stats.error("held", f"messages stay with the broker: {error}")
                await asyncio.sleep(backoff.next_wait(min(error.retry_after, 5)))
