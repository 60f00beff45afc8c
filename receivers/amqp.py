"""The `amqp` receiver."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

from aio_pika.abc import AbstractIncomingMessage

from racktel.api import BadData, Batch, Context, Signal, setting
from racktel.brokers import amqp
from racktel.brokers.inbox import Inbox
from racktel.brokers.intake import BrokerReceiver, most_waiting_bytes
from racktel.brokers.portions import surveying_tacc
from racktel.brokers.provenance import COLLECTOR_PROPERTY, collector_in
from racktel.brokers.reading import plain_pieces, sections_of_otlp, senders_of_otlp, unpacked
from racktel.brokers.settings import AmqpSettings, ConsumerSettings
from racktel.brokers.unsettled import Envelope, Glance, Message
from racktel.component.budget import Claim
from racktel.model.decoding import decoding

if TYPE_CHECKING:
    from racktel.jobs.ingest.tacc_messages import TaccMessages

_SIGNALS = {name: signal for signal, name in amqp.MESSAGE_TYPES.items()}
_WARY_SECONDS = 600


class AmqpReceiverSettings(AmqpSettings, ConsumerSettings):
    tacc_cluster: str = setting("The `cluster.name` to give TACC Stats' samples.", default="")


class AmqpReceiver(BrokerReceiver[AmqpReceiverSettings]):
    """Takes OTLP, and the samples of TACC Stats daemons, from a queue that replicas can share."""

    def __init__(self, settings: AmqpReceiverSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._tls = settings.tls_context()
        self._largest, self._largest_at = 1, 0.0  # of the messages that were too much at once

    @cached_property
    def _tacc(self) -> "TaccMessages":
        from racktel.jobs.ingest.tacc_messages import TaccMessages

        return TaccMessages(self.settings.tacc_cluster)

    @contextlib.asynccontextmanager
    async def session(self, inbox: Inbox) -> AsyncIterator[None]:
        settings, room, waiting = self.settings, most_waiting_bytes(), 0
        if time.monotonic() - self._largest_at > _WARY_SECONDS:
            self._largest = 1
        prefetch = inbox.window = min(settings.prefetch, max(room // self._largest, 1))

        async def settle(message: AbstractIncomingMessage, taken: bool) -> None:
            """One that is refused goes to the queue's dead-letter exchange, if it has one."""
            nonlocal waiting
            waiting -= len(message.body)
            await (message.ack() if taken else message.reject(requeue=False))
            if prefetch < settings.prefetch and time.monotonic() - self._largest_at > _WARY_SECONDS:
                inbox.lose("connecting again, to take `prefetch` messages at once as before")

        async def arrive(message: AbstractIncomingMessage) -> None:
            nonlocal waiting
            # A broker counts messages, not bytes, and a consumer's count cannot be changed.
            if prefetch > 1 and waiting > room:
                self._largest = max(self._largest, len(message.body), 2 * waiting // prefetch)
                self._largest_at = time.monotonic()
                inbox.lose("messages are large: connecting again, to take fewer at once")
            if inbox.lost:
                return
            waiting += len(message.body)
            kind, author, body = message.type or "", message.user_id or "", message.body
            collector = collector_in(message.headers.get(COLLECTOR_PROPERTY))
            envelope = Envelope(_SIGNALS.get(kind), author, time.time_ns(), body, collector)
            made = self.message_of(envelope, partial(settle, message))
            if kind.startswith("otlp.") and not envelope.signal:  # it is only to be refused
                made.decode, made.envelope = partial(self._decode, kind, body), None
            inbox.put(made)

        with amqp.explained(settings):
            connection = await amqp.connect(settings, self._tls, self.id)
            try:
                async with asyncio.timeout(amqp.ANSWER_SECONDS):
                    channel = await connection.channel(publisher_confirms=False)
                    lost = f"lost the connection to {settings.where}"
                    channel.close_callbacks.add(lambda *_: inbox.lose(lost))
                    underlying = await channel.get_underlay_channel()
                    amqp.cut_bodies_past(underlying, settings.max_message_bytes)
                    underlying.on_consumer_cancel_callbacks.add(
                        lambda _: inbox.lose(f"the queue `{settings.queue}` was deleted")
                    )
                    await channel.set_qos(prefetch_count=prefetch)
                    await (await amqp.queue_on(channel, settings)).consume(arrive)
                yield
            finally:
                await amqp.close(connection)

    def message_of(self, envelope: Envelope, settle: Callable[[bool], Awaitable[None]]) -> Message:
        signal, author, body = envelope.signal, envelope.publisher, envelope.body
        if signal is None:
            return self._tacc_message_of(envelope, settle)
        decode, limit = (
            partial(self._decode, amqp.MESSAGE_TYPES[signal]),
            self.settings.max_message_bytes,
        )
        return Message(
            f"in `{self.settings.queue}`",
            len(body),
            partial(decode, body),
            settle,
            partial(senders_of_otlp, signal, body, limit),
            can_return=True,
            author=author,
            sections=partial(sections_of_otlp, body, limit),
            decode_sections=decode,
            envelope=envelope,
        )

    def _tacc_message_of(
        self, envelope: Envelope, settle: Callable[[bool], Awaitable[None]]
    ) -> Message:
        """Its samples are decoded against earlier ones, which only we have seen."""
        body, limit = envelope.body, self.settings.max_message_bytes
        glance = partial(self._senders_of_tacc, body, limit)
        return Message(
            f"in `{self.settings.queue}`",
            len(body),
            partial(self._decode, "", body),
            settle,
            glance,
            needs_earlier=True,
            author=envelope.publisher,
            envelope=envelope,
            survey=lambda: surveying_tacc(envelope, limit, glance()),
        )

    def _senders_of_tacc(self, body: bytes, limit: int) -> Glance:
        host = self._tacc.host_of(next(plain_pieces(body, limit), b""))
        yield Signal.METRICS, (host, "tacc")

    async def _decode(self, kind: str, packed: bytes, claim: Claim) -> Batch:
        body = await unpacked(packed, self.settings.max_message_bytes, claim)
        if kind in _SIGNALS:
            return await claim.run(decoding(_SIGNALS[kind], body, {}, claim.charge))
        if kind.startswith("otlp."):
            raise BadData(f"its type `{kind[:40]}` is unknown; is it from a newer racktel?")
        return await claim.run(self._tacc.decoding(body, claim.charge))
