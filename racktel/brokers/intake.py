"""The receiving side of any broker: a message is settled only once the next stage has it."""

import asyncio
import contextlib
import time
from collections import deque
from itertools import count
from typing import Any, TypeVar

from racktel.component import Context, Receiver
from racktel.component.budget import BUDGET, Claim
from racktel.component.headroom import Misfit, OverShare
from racktel.component.senders import sender_of
from racktel.config.settings import Duration
from racktel.engine.delivery.backoff import Backoff
from racktel.engine.delivery.exporter import RetrySettings
from racktel.errors import BadData, RacktelError, TooLarge, TryAgain, describe
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.net.compression import decompress_in_turn

from .aside import Aside, Message
from .settings import ConsumerSettings

S = TypeVar("S", bound=ConsumerSettings)

_JOINED_BYTES = 2**20  # messages are passed on together until they reach this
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


class Inbox:
    """The messages of one connection. It is filled on the event loop."""

    def __init__(self, window: int) -> None:
        self.window = window  # how many the broker sends before any is settled
        self._arrivals = count()
        self.messages: deque[Message] = deque()
        self.lost = ""
        self._changed = asyncio.Event()

    def put(self, message: Message) -> None:
        message.arrived = next(self._arrivals)
        self.messages.append(message)
        self._changed.set()

    def lose(self, reason: str) -> None:
        self.lost = self.lost or reason
        self._changed.set()

    async def wait(self, seconds: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (self.messages or self.lost):
                    self._changed.clear()
                    await self._changed.wait()


class BrokerReceiver(Receiver[S]):
    """Keeps a connection, and passes each sender's messages on in order."""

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
            began, inbox = time.monotonic(), Inbox(self.settings.prefetch)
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
        aside = Aside(inbox.window // 4, most_waiting_bytes() // 2)
        while not self._stopping:
            if aside.is_full:
                await asyncio.sleep(aside.seconds_to_retry or 0)
            else:
                await inbox.wait(aside.seconds_to_retry)
            if inbox.lost:
                raise TryAgain(inbox.lost)
            self._idle.clear()
            try:
                for message in aside.take_due():
                    await self._pass_on(deque([message]), inbox, aside)
                if not aside.is_full:
                    await self._pass_on(inbox.messages, inbox, aside)
                while hopeless := aside.take_hopeless():
                    await self._drop(hopeless[0], TooLarge(hopeless[1]))
            finally:
                self._idle.set()

    async def _pass_on(self, line: deque[Message], inbox: Inbox, aside: Aside) -> None:
        """The first of them, as many as are worth joining."""
        taken: list[Message] = []
        refused: dict[Message, Exception] = {}
        size = 0
        while line and size < _JOINED_BYTES and len(taken) < self.settings.prefetch:
            message = line.popleft()
            try:
                message.batch = message.batch or await self._decoded(message, inbox)
            except Misfit as error:
                self._set_aside(message, error, aside)
                continue
            except (ImportError, MemoryError, TryAgain):
                raise  # no fault of the message, so the broker keeps it
            except Exception as error:  # it would only come back and block the rest
                refused[message] = error.with_traceback(None)
            size += message.decoded_size
            taken.append(message)
        for signal in Signal:
            if own := [one for one in taken if one.batch and one.batch.signal is signal]:
                refused |= await self._deliver(own, taken, inbox, aside)
        for message in taken:
            if message in refused:
                await self._drop(message, refused[message])
            elif message not in aside:
                await message.settle(True)

    async def _decoded(self, message: Message, inbox: Inbox) -> Batch:
        while True:
            try:
                with Claim(self.id) as claim:
                    claim.sender = message.author or self.id
                    return await message.decode(claim)
            except TryAgain as error:
                if inbox.lost or isinstance(error, Misfit):
                    raise
                self.stats.error("held", f"messages stay with the broker: {error}")
                await asyncio.sleep(1)

    async def _deliver(
        self, messages: list[Message], in_hand: list[Message], inbox: Inbox, aside: Aside
    ) -> dict[Message, Exception]:
        """Returns those that are refused for good."""
        if not (messages := [one for one in messages if not aside.add_if_following(one)]):
            return {}
        joined = Batch.join([one.batch for one in messages if one.batch])
        backoff, began = Backoff(_RETRY), time.monotonic()
        while True:
            try:
                with Claim(self.id):
                    await self.context.outlet.deliver(joined, self.settings.ack_timeout)
                return {}
            except (BadData, Misfit) as error:  # to wait would hold up all other publishers
                if len(messages) > 1:
                    break
                if isinstance(error, BadData | OverShare):
                    return {messages[0]: error.with_traceback(None)}
                self._set_aside(messages[0], error, aside)
                return {}
            except TryAgain as error:
                is_stuck = inbox.lost or time.monotonic() - began > self.give_back_after
                if is_stuck and all(one.can_return for one in in_hand):
                    raise TryAgain(f"gave messages back to the broker: {error}") from None
                self.stats.error("held", f"messages stay with the broker: {error}")
                await asyncio.sleep(backoff.next_wait(min(error.retry_after, 5)))
        refused: dict[Message, Exception] = {}
        for message in messages:
            refused |= await self._deliver([message], in_hand, inbox, aside)
        return refused

    def _set_aside(self, message: Message, why: Misfit, aside: Aside) -> None:
        self.stats.error("held", f"a message {message.source} stays with the broker: {why}")
        aside.add(message, why)

    async def _drop(self, message: Message, why: Exception) -> None:
        if batch := message.batch:
            sender = sender_of(batch.parts[0][0])
            self.stats.drop("rejected", batch.signal, batch.items, str(why), sender)
        else:
            reason = "too_large" if isinstance(why, TooLarge) else "malformed"
            detail = f"dropped a message {message.source}: {describe(why)}"
            self.stats.error(reason, detail)
            self.stats.losses.refused(message.author or self.id, reason, detail)
            self.stats.note_loss(reason, message.author)
        await message.settle(False)
