"""The `amqp` receiver."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

from aio_pika.abc import AbstractIncomingMessage

from racktel.api import BadData, Batch, Context, setting
from racktel.brokers import amqp
from racktel.brokers.intake import BrokerReceiver, Inbox, Message, unpacked
from racktel.brokers.settings import AmqpSettings, ConsumerSettings

if TYPE_CHECKING:
    from racktel.jobs.ingest.tacc_messages import TaccMessages

_SIGNALS = {name: signal for signal, name in amqp.MESSAGE_TYPES.items()}


class AmqpReceiverSettings(AmqpSettings, ConsumerSettings):
    tacc_cluster: str = setting("The `cluster.name` to give TACC Stats' samples.", default="")


class AmqpReceiver(BrokerReceiver[AmqpReceiverSettings]):
    """Takes OTLP, and the samples of TACC Stats daemons, from a queue that replicas can share."""

    def __init__(self, settings: AmqpReceiverSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._tls = settings.tls_context()

    @cached_property
    def _tacc(self) -> "TaccMessages":
        from racktel.jobs.ingest.tacc_messages import TaccMessages

        return TaccMessages(self.settings.tacc_cluster)

    @contextlib.asynccontextmanager
    async def session(self, inbox: Inbox) -> AsyncIterator[None]:
        settings = self.settings

        async def arrive(message: AbstractIncomingMessage) -> None:
            # TACC's samples are decoded against earlier ones, which only this replica has seen.
            is_ours = message.type in _SIGNALS
            work = partial(self._decode, message), partial(_settle, message)
            inbox.put(Message(f"in `{settings.queue}`", *work, can_return=is_ours))

        with amqp.explained(settings):
            connection = await amqp.connect(settings, self._tls, self.id)
            try:
                async with asyncio.timeout(amqp.ANSWER_SECONDS):
                    channel = await connection.channel(publisher_confirms=False)
                    lost = f"lost the connection to {settings.where}"
                    channel.close_callbacks.add(lambda *_: inbox.lose(lost))
                    (await channel.get_underlay_channel()).on_consumer_cancel_callbacks.add(
                        lambda _: inbox.lose(f"the queue `{settings.queue}` was deleted")
                    )
                    await channel.set_qos(prefetch_count=settings.prefetch)
                    await (await amqp.queue_on(channel, settings)).consume(arrive)
                yield
            finally:
                await amqp.close(connection)

    async def _decode(self, message: AbstractIncomingMessage) -> Batch:
        body = unpacked(message.body, self.settings.max_message_bytes)
        kind = message.type or ""
        if kind in _SIGNALS:
            return Batch.decode(_SIGNALS[kind], body)
        if kind.startswith("otlp."):
            raise BadData(f"its type `{kind[:40]}` is unknown; is it from a newer racktel?")
        return self._tacc.decode(body)


async def _settle(message: AbstractIncomingMessage, taken: bool) -> None:
    """One that is refused goes to the queue's dead-letter exchange, if it has one."""
    await (message.ack() if taken else message.reject(requeue=False))
