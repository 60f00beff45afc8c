"""The receiving side of any broker: a message is settled only once the next stage has it."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from racktel.component import Context, Receiver
from racktel.component.budget import BUDGET, Claim
from racktel.component.headroom import InVain, Misfit, OverShare
from racktel.component.senders import sender_of
from racktel.config.settings import Duration
from racktel.engine.delivery.backoff import Backoff
from racktel.engine.delivery.exporter import RetrySettings
from racktel.engine.delivery.storage import QueueStorage
from racktel.errors import BadData, ConfigError, RacktelError, TryAgain, describe
from racktel.model.batch import Batch

from .in_parts import InParts, Refusal, count_unreadable, is_worth_cutting
from .inbox import Inbox
from .pacing import BriefClaim, LinePace, NotBrief
from .settings import DEFAULT_STORAGE, ConsumerSettings
from .siding import Siding
from .siding_feed import SidingFeed
from .unsettled import Envelope, Message, Portion, Unsettled

S = TypeVar("S", bound=ConsumerSettings)

_GATHERING_SECONDS, _ROUND_SECONDS = 0.001, 0.1
_MOST_WAITING_BYTES = 256 * 2**20
_COUNTING_BYTES = 32 * 2**20  # enough to decode a tier's largest message
_PARTING_SECONDS = 2
_LOOK_SECONDS = 0.1  # how often a line that does not move is looked at for the siding
_STEADY_SECONDS = 10  # a connection that ends sooner counts as a failed attempt
_RETRY = RetrySettings(initial_interval=Duration(0.2), max_interval=Duration(10))


def most_waiting_bytes() -> int:
    """Of the messages that one receiver has fetched and not yet settled."""
    return min(BUDGET.pool.capacity // 8, _MOST_WAITING_BYTES)


def _claim_of(peer: str, inbox: Inbox) -> Claim:
    claim = Claim(peer)
    claim.takes_turns_as = inbox.crowd or peer
    return claim


class BrokerReceiver(Receiver[S]):
    """Keeps a connection, and passes each sender's messages on in order.

    Messages pass one line only to learn their senders. All long work is done beside it.
    """

    give_back_after = 10.0  # seconds

    def __init__(self, settings: S, context: Context) -> None:
        super().__init__(settings, context)
        self.connected = False
        self._task: asyncio.Task[None] | None = None
        self._inbox, self._is_stopping = Inbox(0), False
        self._siding: Siding | None = None
        self._feed: SidingFeed | None = None
        self._last_taken = 0.0

    def session(self, inbox: Inbox) -> contextlib.AbstractAsyncContextManager[Any]:
        """Connected, and filling `inbox`. What is unsettled at its end goes back to the broker."""
        raise NotImplementedError

    def message_of(self, envelope: Envelope, settle: Callable[[bool], Awaitable[None]]) -> Message:
        """Needed if its messages have envelopes."""
        raise NotImplementedError

    def validate(self) -> None:
        self._storage()

    def _storage(self) -> QueueStorage[Any] | None:
        name = self.settings.storage.strip()
        try:
            return self.context.extension(name, QueueStorage) if name else None
        except ConfigError:
            if name != DEFAULT_STORAGE:
                raise
            return None

    async def start(self) -> None:
        self._is_stopping = False
        if storage := self._storage():
            await self._open_siding(storage)
        self._task = asyncio.create_task(self._keep_connected())

    async def _open_siding(self, storage: QueueStorage[Any]) -> None:
        try:
            storage.claim()
        except RacktelError as error:
            if self.settings.storage.strip() != DEFAULT_STORAGE:
                raise
            self.log.warning("there is no siding, so all wait in the broker's line: %s", error)
            return
        self._siding = Siding(self, storage, self.settings.max_siding_bytes)
        await self._siding.open()
        self.stats.siding = self._siding.status
        consume = partial(self._consume, most_bytes=most_waiting_bytes() // 16)
        self._feed = SidingFeed(self, self._siding, self.message_of, consume)

    async def stop(self) -> None:
        self._is_stopping = True
        with contextlib.suppress(TimeoutError):  # or the messages in hand would come twice
            async with asyncio.timeout(_PARTING_SECONDS):
                for inbox in self._inbox, *(self._feed.inboxes if self._feed else ()):
                    await inbox.is_idle.wait()
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        if self._feed:
            await self._feed.stop()
        if self._siding:
            await self._siding.close()
        self._siding = self._feed = None

    async def _keep_connected(self) -> None:
        backoff, failures = Backoff(_RETRY), 0
        while True:
            began = time.monotonic()
            inbox = self._inbox = Inbox(self.settings.prefetch)
            try:
                async with self.session(inbox):
                    self.connected, self.stats.failing, failures = True, "", 0
                    self.log.info("connected to the broker")
                    await self._consume(inbox, most_waiting_bytes() // 2, self._siding)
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

    async def _consume(self, inbox: Inbox, most_bytes: int, siding: Siding | None = None) -> None:
        unsettled = Unsettled(inbox.window, most_bytes)
        look_again: asyncio.TimerHandle | None = None
        pass_on = partial(self._pass_on, inbox=inbox, unsettled=unsettled)
        work: set[asyncio.Task[None]] = set()
        try:
            # Work in hand outlasts a loss, or a message that takes long might never be finished.
            while work or not inbox.lost:
                await inbox.changed.wait()
                if len(inbox.messages) < inbox.window // 2:  # a delivery costs as much as several
                    await asyncio.sleep(_GATHERING_SECONDS)
                inbox.changed.clear()
                inbox.is_idle.clear()
                if not (inbox.lost or self._is_stopping):
                    if siding:
                        siding.crowding.note_line(unsettled.is_crowded(inbox.messages))
                    await self._take_in(inbox, unsettled, siding)
                    if siding:
                        await self._shunt(inbox, unsettled, siding)
                    if groups := unsettled.take_groups():
                        new = [asyncio.create_task(pass_on(group)) for group in groups]
                        work.update(new)
                        # Meanwhile more arrive to be joined, and these can be settled in order.
                        await asyncio.wait(new, timeout=_ROUND_SECONDS)
                work = {task for task in work if not task.done()}
                await self._settle(inbox, unsettled)
                if not work:
                    inbox.is_idle.set()
                if look_again:
                    look_again.cancel()
                if siding and any(unsettled):
                    loop = asyncio.get_running_loop()
                    look_again = loop.call_later(_LOOK_SECONDS, inbox.changed.set)
            raise TryAgain(inbox.lost)
        finally:
            inbox.is_idle.set()
            for task in work:
                task.cancel()

    async def _settle(self, inbox: Inbox, unsettled: Unsettled) -> None:
        for message in unsettled.take_finished():
            await message.settle(bool(message.was_taken))
            inbox.changed.set()

    async def _shunt(self, inbox: Inbox, unsettled: Unsettled, siding: Siding) -> None:
        if not (siding.is_alert or any(one.is_for_siding for one in unsettled)):
            return
        pace = LinePace()
        for message, rest in await siding.take(unsettled, pace.run, self._count_overflow):
            message.become(self.message_of(rest, message.settle))
            await siding.survey(message, pace.run, is_new=False)
            if unsettled.may_decode(message) and not message.is_for_siding:
                with contextlib.suppress(NotBrief, TryAgain):
                    await self._decode_once(message, BriefClaim(self.id))
            unsettled.count_batch(message)
        assert self._feed
        self._feed.wake()
        await self._settle(inbox, unsettled)  # so that the broker sends more meanwhile
        if siding.is_stuck and any(one.is_for_siding and one.can_return for one in unsettled):
            inbox.lose("gave messages back to the broker: their earlier ones are not taken")

    async def _count_overflow(self, message: Message, lost: list[Portion]) -> None:
        """In items if that is quick, as it is for OTLP of a usual size; else in messages."""
        why = "it comes faster than it can be taken, and has filled its share of the siding"
        if message.batch is None and message.envelope and message.envelope.signal:
            with contextlib.suppress(NotBrief, TryAgain):
                await self._decode_once(message, BriefClaim(self.id, _COUNTING_BYTES))
        if batch := message.batch:
            whose = {(portion.author, portion.user): portion.answerable for portion in lost}
            counts = Counter[str]()
            for resource, chunk in batch.parts:
                if (key := ((batch.signal, resource.author), resource.user)) in whose:
                    counts[whose[key] or sender_of(resource)] += chunk.items
            for sender, items in counts.items():
                self.stats.drop("overflow", batch.signal, items, why, sender)
            return
        for sender in {portion.answerable or message.author for portion in lost}:
            self.stats.error("overflow", f"dropped a message of {sender} {message.source}: {why}")
            self.stats.losses.refused(sender, "overflow", self.stats.last_error)
            self.stats.note_loss("overflow", sender)

    async def _take_in(self, inbox: Inbox, unsettled: Unsettled, siding: Siding | None) -> None:
        ends, pace = time.monotonic() + _ROUND_SECONDS, LinePace()
        while inbox.messages and not unsettled.is_full:
            if time.monotonic() > ends:
                inbox.changed.set()
                return
            message = inbox.messages.popleft()
            message.author = message.author or self.id
            if message.needs_earlier:
                await self._glance(message, pace)
            fault, may_leave = None, False
            if siding and siding.is_alert:
                may_leave = await siding.survey(message, pace.run)
            if unsettled.may_decode(message) and not may_leave:
                with contextlib.suppress(NotBrief, TryAgain):
                    fault = await self._decode_once(message, BriefClaim(self.id))
            if message.batch is None and message.portions is None:
                await self._glance(message, pace)
            if siding:
                await siding.hear(message, pace.run)
            if fault and not is_worth_cutting(message, fault):
                self._drop_unreadable(message, fault)
            unsettled.add(message)
            await pace.rest()

    async def _glance(self, message: Message, pace: LinePace) -> None:
        try:
            for found in message.glance():
                if found:
                    message.senders.add(found)
                await pace.rest()
        except Exception:  # decoding will judge it
            self.log.debug("failed", exc_info=True)

    async def _decode_once(self, message: Message, claim: Claim) -> BadData | None:
        """Returns what is wrong with it."""
        try:
            with claim:
                # Only once it is decoded can it be passed on in parts.
                claim.sender, claim.may_borrow = message.author, True
                await claim.run(message.learning(await message.decode(claim)))
        except (ImportError, MemoryError, TryAgain, NotBrief):
            raise  # no fault of the message
        except Exception as error:  # it would only come back and block the rest
            fault = error if isinstance(error, BadData) else BadData(describe(error))
            return fault.with_traceback(None)  # or it would keep the work in memory
        return None

    async def _decode_in_time(self, message: Message, peer: str, inbox: Inbox) -> Refusal | None:
        """Returns a refusal that is this message's own, and waits out any other."""
        while True:
            try:
                return await self._decode_once(message, _claim_of(peer, inbox))
            except Misfit as error:
                return error.with_traceback(None)
            except TryAgain as error:
                self.stats.error("held", f"messages stay with the broker: {error}")
            await inbox.wait(1)

    async def _decode_piece(
        self, message: Message, peer: str, inbox: Inbox, plain: bytes
    ) -> Batch | Refusal:
        assert message.decode_sections
        piece = replace(message, decode=partial(message.decode_sections, plain))
        refusal = await self._decode_in_time(piece, peer, inbox)
        return refusal or piece.batch or BadData("it is empty")

    async def _pass_on(self, group: list[Message], inbox: Inbox, unsettled: Unsettled) -> None:
        """Those that it does not finish wait for another try."""
        first = group[0]
        peer = f"{self.id} {next(iter(first.senders), '')}"  # peers take turns on the loop
        send = partial(self._send, peer, all(one.can_return for one in group), inbox)
        try:
            refusal: Refusal | None = None
            if first.batch is None:
                refusal = await self._decode_in_time(first, peer, inbox)
            if first.batch:
                refusal = await send(Batch.join([one.batch for one in group if one.batch]))
            if refusal and len(group) == 1:
                decode = partial(self._decode_piece, first, peer, inbox)
                parts = InParts(self.stats, send, decode, inbox.wait)
                await self._after_refusal(first, refusal, parts, inbox, unsettled)
            elif first.batch and not refusal:
                for message in group:
                    message.was_taken = True
            for message in group:
                message.goes_alone = True  # if it is not finished
                message.is_in_hand = False
        except Exception as error:  # they stay in hand, so nothing overtakes them
            if not isinstance(error, RacktelError):
                self.log.debug("failed", exc_info=True)
            inbox.lose(describe(error))
        inbox.changed.set()

    async def _after_refusal(
        self,
        message: Message,
        refusal: Refusal,
        parts: InParts,
        inbox: Inbox,
        unsettled: Unsettled,
    ) -> None:
        if isinstance(refusal, Misfit) and not (message.batch and isinstance(refusal, OverShare)):
            if not unsettled.is_hopeless(message, refusal):
                detail = f"a message {message.source} stays with the broker: {refusal}"
                self.stats.error("held", detail)
                unsettled.put_off(message, inbox.changed.set)
                return
            refusal = InVain(str(refusal))
        if message.batch:
            await parts.send(message.batch, refusal)
        elif is_worth_cutting(message, refusal):
            await parts.decode_and_send(message)
        else:
            self._drop_unreadable(message, refusal)
            return
        message.was_taken = parts.is_whole

    async def _send(
        self, peer: str, can_return: bool, inbox: Inbox, batch: Batch
    ) -> Refusal | None:
        """Returns a refusal that is this batch's own, and waits out any other."""
        with self._siding.delivering() if self._siding else contextlib.nullcontext():
            return await self._send_in_time(peer, can_return, inbox, batch)

    async def _send_in_time(
        self, peer: str, can_return: bool, inbox: Inbox, batch: Batch
    ) -> Refusal | None:
        backoff, began = Backoff(_RETRY), time.monotonic()
        while True:
            try:
                with _claim_of(peer, inbox) as claim:
                    claim.address = self.id
                    await self.context.outlet.deliver(batch, self.settings.ack_timeout)
                self._last_taken = time.monotonic()
                return None
            except (BadData, Misfit) as error:
                return error.with_traceback(None)  # or it would keep the work in memory
            except TryAgain as error:
                is_stuck = time.monotonic() - max(began, self._last_taken) > self.give_back_after
                # Until the work in hand ends, no new connection is made for anybody.
                if (inbox.lost or is_stuck) if can_return else (inbox.lost and is_stuck):
                    raise TryAgain(f"gave messages back to the broker: {error}") from None
                self.stats.error("held", f"messages stay with the broker: {error}")
                await asyncio.sleep(backoff.next_wait(min(error.retry_after, 5)))

    def _drop_unreadable(self, message: Message, error: Exception) -> None:
        count_unreadable(self.stats, message, error)
        message.was_taken = False
