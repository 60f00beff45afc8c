"""The receiving side of any broker: a message is settled only once the next stage has it."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from racktel.component import Context, Receiver
from racktel.config.settings import Duration
from racktel.engine.delivery.backoff import Backoff
from racktel.engine.delivery.exporter import RetrySettings
from racktel.errors import BadData, RacktelError, TooLarge, TryAgain, describe
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.net.compression import decompress

from .settings import ConsumerSettings

S = TypeVar("S", bound=ConsumerSettings)

_JOINED_BYTES = 2**20  # messages are passed on together until they reach this
_PARTING_SECONDS = 2
_STEADY_SECONDS = 10  # a connection that ends sooner counts as a failed attempt
_RETRY = RetrySettings(initial_interval=Duration(0.2), max_interval=Duration(10))
_MAGIC = {b"\x28\xb5\x2f\xfd": "zstd", b"\x1f\x8b": "gzip"}  # neither can begin OTLP or text


def unpacked(body: bytes, limit: int) -> bytes:
    if len(body) > limit:
        raise TooLarge(f"it is larger than `max_message_bytes`, {limit:,}")
    encoding = next((name for magic, name in _MAGIC.items() if body.startswith(magic)), "")
    return decompress(encoding, body, limit)


class Message(NamedTuple):
    source: str  # for the log
    decode: Callable[[], Awaitable[Batch]]
    settle: Callable[[bool], Awaitable[None]]  # with whether it was taken
    can_return: bool = False  # whether to leave it to another replica, if we are stuck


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
        backoff = Backoff(_RETRY)
        while not self._stopping:
            began, inbox = time.monotonic(), Inbox()
            try:
                async with self.session(inbox):
                    self.connected = True
                    self.log.info("connected to the broker")
                    await self._consume(inbox)
            except Exception as error:
                if not isinstance(error, RacktelError):
                    self.log.debug("failed", exc_info=True)
                self.stats.error("connection", describe(error))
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
                batch = await message.decode()
            except (ImportError, MemoryError):
                raise  # no fault of the message, so the broker keeps it
            except Exception as error:  # it would only come back and block the rest
                reason = "too_large" if isinstance(error, TooLarge) else "malformed"
                self.stats.error(reason, f"dropped a message {message.source}: {describe(error)}")
                taken.append((message, None))
            else:
                size += batch.size
                taken.append((message, batch))
        return taken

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
                await self.context.outlet.deliver(joined, self.settings.ack_timeout)
                return []
            except BadData as error:
                if len(batches) == 1:
                    self.stats.drop("rejected", joined.signal, joined.items, describe(error))
                    return batches
                return [b for one in batches for b in await self._deliver([one], can_return, inbox)]
            except TryAgain as error:
                if can_return and (inbox.lost or time.monotonic() - began > self.give_back_after):
                    raise TryAgain(f"gave messages back to the broker: {error}") from None
                self.stats.error("held", f"messages stay with the broker: {error}")
                await asyncio.sleep(backoff.next_wait(min(error.retry_after, 5)))
