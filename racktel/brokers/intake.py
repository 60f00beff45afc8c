"""The receiving side of any broker: a message is settled only once the next stage has it."""

import asyncio
import contextlib
import time
from collections import deque
from itertools import count
from typing import Any, TypeVar

from racktel.component import Context, Receiver
from racktel.component.budget import BUDGET, Claim
from racktel.component.headroom import InVain, Misfit, OverShare
from racktel.component.senders import sender_of
from racktel.config.settings import Duration
from racktel.engine.delivery.backoff import Backoff
from racktel.engine.delivery.exporter import RetrySettings
from racktel.engine.delivery.halving import halves_by_sender, halves_by_size
from racktel.errors import BadData, RacktelError, TooLarge, TryAgain, describe
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.net.compression import decompress_in_turn
from racktel.system.turns import take_turn

from .aside import Aside, Message, rough_size
from .settings import ConsumerSettings

S = TypeVar("S", bound=ConsumerSettings)

_JOINED_BYTES = 2**20  # messages are passed on together until they reach this
_MOST_WAITING_BYTES = 256 * 2**20
# In search of parts that fit. A message far over what a tier sends is cut only between senders.
_MOST_HALVINGS, _LEAST_CUT_BYTES, _MOST_CUT_BYTES = 128, 2**14, 8 * 2**20
_MOST_CUT_SCOPES = 10_000  # cutting more would hold the loop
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

    async def wait(self) -> None:
        while not (self.messages or self.lost):
            self._changed.clear()
            await self._changed.wait()

    def check(self) -> None:
        if self.lost:
            raise TryAgain(self.lost)


class BrokerReceiver(Receiver[S]):
    """Keeps a connection, and passes each sender's messages on in order."""

    give_back_after = 10.0  # seconds

    def __init__(self, settings: S, context: Context) -> None:
        super().__init__(settings, context)
        self.connected = False
        self._task: asyncio.Task[None] | None = None
        self._in_line, self._in_aside = asyncio.Lock(), asyncio.Lock()  # held for messages in hand

    def session(self, inbox: Inbox) -> contextlib.AbstractAsyncContextManager[Any]:
        """Connected, and filling `inbox`. What is unsettled at its end goes back to the broker."""
        raise NotImplementedError

    async def start(self) -> None:
        self._task = asyncio.create_task(self._keep_connected())

    async def stop(self) -> None:
        if self._task is None:
            return
        with contextlib.suppress(TimeoutError):  # or the messages in hand would come twice
            async with asyncio.timeout(_PARTING_SECONDS), self._in_line, self._in_aside:
                pass
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _keep_connected(self) -> None:
        backoff, failures = Backoff(_RETRY), 0
        while True:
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
        aside = Aside(inbox.window // 2, most_waiting_bytes() // 2)
        tasks = [
            asyncio.create_task(work(inbox, aside)) for work in (self._work_line, self._work_aside)
        ]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _work_line(self, inbox: Inbox, aside: Aside) -> None:
        while True:
            await aside.wait_for_room()
            await inbox.wait()
            inbox.check()
            async with self._in_line:
                await self._pass_on(inbox.messages, inbox, aside)
            aside.note_line_is_past()

    async def _work_aside(self, inbox: Inbox, aside: Aside) -> None:
        while True:
            message = await aside.next_due()
            inbox.check()
            async with self._in_aside:
                if message:
                    await self._pass_on(deque([message]), inbox, aside)
                    aside.release(message)
                while hopeless := aside.take_hopeless():
                    await self._stop_waiting(*hopeless, inbox)
                    aside.release(hopeless[0])

    async def _pass_on(self, line: deque[Message], inbox: Inbox, aside: Aside) -> None:
        """The first of them, as many as are worth joining."""
        taken: list[Message] = []
        size = 0
        while line and size < _JOINED_BYTES and len(taken) < self.settings.prefetch:
            message = line.popleft()
            try:
                message.batch = message.batch or await self._decoded(message, inbox)
            except Misfit as error:
                self._set_aside(message, error, aside)
            except (ImportError, MemoryError, TryAgain):
                raise  # no fault of the message, so the broker keeps it
            except Exception as error:  # it would only come back and block the rest
                self._count_unreadable(message, error)
                taken.append(message)
            else:
                size += message.decoded_size
                taken.append(message)
        can_return = all(message.can_return for message in taken)
        outcomes = {message: False for message in taken if not message.batch}
        for signal in Signal:
            if own := [one for one in taken if one.batch and one.batch.signal is signal]:
                outcomes |= await self._deliver(own, can_return, inbox, aside)
        for message in taken:
            if message in outcomes:
                await message.settle(outcomes[message])

    async def _decoded(self, message: Message, inbox: Inbox) -> Batch:
        while True:
            try:
                with Claim(self.id) as claim:
                    # Only once it is decoded can it be kept in order, or passed on in parts.
                    claim.sender, claim.may_borrow = message.author or self.id, True
                    batch = await message.decode(claim)
                    for resource, _ in batch.parts:
                        resource.author  # noqa: B018  # it is kept: `Aside` would parse all at once
                        await claim.turn()
                    return batch
            except TryAgain as error:
                if inbox.lost or isinstance(error, Misfit):
                    raise
                self.stats.error("held", f"messages stay with the broker: {error}")
                await asyncio.sleep(1)

    async def _deliver(
        self, messages: list[Message], can_return: bool, inbox: Inbox, aside: Aside
    ) -> dict[Message, bool]:
        """Whether each was taken. Those that are set aside are left out."""
        if not (messages := [one for one in messages if not aside.add_unless_free(one)]):
            return {}
        joined = Batch.join([one.batch for one in messages if one.batch])
        if (refusal := await self._send(joined, can_return, inbox)) is None:
            return dict.fromkeys(messages, True)
        if len(messages) > 1:
            outcomes: dict[Message, bool] = {}
            for message in messages:
                outcomes |= await self._deliver([message], can_return, inbox, aside)
            return outcomes
        if isinstance(refusal, BadData | OverShare):
            return {messages[0]: await self._send_in_parts(joined, refusal, can_return, inbox)}
        self._set_aside(messages[0], refusal, aside)
        return {}

    async def _send(self, batch: Batch, can_return: bool, inbox: Inbox) -> BadData | Misfit | None:
        """Returns a refusal for which to wait here would hold up all other publishers."""
        backoff, began = Backoff(_RETRY), time.monotonic()
        while True:
            try:
                with Claim(self.id):
                    await self.context.outlet.deliver(batch, self.settings.ack_timeout)
                return None
            except (BadData, Misfit) as error:
                return error.with_traceback(None)  # or it would keep the work in memory
            except TryAgain as error:
                if can_return and (inbox.lost or time.monotonic() - began > self.give_back_after):
                    raise TryAgain(f"gave messages back to the broker: {error}") from None
                self.stats.error("held", f"messages stay with the broker: {error}")
                await asyncio.sleep(backoff.next_wait(min(error.retry_after, 5)))

    async def _send_in_parts(
        self, batch: Batch, refusal: BadData | Misfit | None, can_return: bool, inbox: Inbox
    ) -> bool:
        """As a tier does after a 413, which no publisher gets. Returns whether all were taken."""
        parts, halvings, is_whole = [batch], _MOST_HALVINGS, True
        while True:
            part = parts.pop(0)
            if refusal and halvings and (halves := await _halves(part, refusal)):
                parts[:0], halvings = halves, halvings - 1
            elif refusal:
                self._count_refused(part, str(refusal))
                is_whole = False
            if not parts:
                return is_whole
            await take_turn()
            refusal = await self._send(parts[0], can_return, inbox)

    def _set_aside(self, message: Message, why: Misfit, aside: Aside) -> None:
        self.stats.error("held", f"a message {message.source} stays with the broker: {why}")
        aside.add(message, why)

    async def _stop_waiting(self, message: Message, why: str, inbox: Inbox) -> None:
        if batch := message.batch:
            await message.settle(
                await self._send_in_parts(batch, InVain(why), message.can_return, inbox)
            )
        else:
            self._count_unreadable(message, TooLarge(why))
            await message.settle(False)

    def _count_refused(self, batch: Batch, why: str) -> None:
        self.stats.drop("rejected", batch.signal, batch.items, why, sender_of(batch.parts[0][0]))

    def _count_unreadable(self, message: Message, error: Exception) -> None:
        reason = "too_large" if isinstance(error, TooLarge) else "malformed"
        detail = f"dropped a message {message.source}: {describe(error)}"
        self.stats.error(reason, detail)
        self.stats.losses.refused(message.author or self.id, reason, detail)
        self.stats.note_loss(reason, message.author)


async def _halves(batch: Batch, refusal: BadData | Misfit) -> list[Batch]:
    """Empty if smaller parts would fare no better."""
    if not isinstance(refusal, Misfit | InVain) or len(batch.parts) > _MOST_CUT_SCOPES:
        return []
    if (halves := halves_by_sender(batch)) or isinstance(refusal, OverShare):
        return halves
    if batch.items > 1 and _LEAST_CUT_BYTES < rough_size(batch) <= _MOST_CUT_BYTES:
        return await halves_by_size(batch)
    return []
