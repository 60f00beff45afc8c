"""The `amqp` exporter."""

import asyncio
from typing import Literal

from aio_pika import DeliveryMode, Message
from aio_pika.abc import AbstractConnection, AbstractExchange
from aio_pika.exceptions import DeliveryError, PublishError

from racktel.api import (
    Batch,
    Context,
    Exporter,
    SerialSettings,
    TryAgain,
    setting,
)
from racktel.brokers import amqp
from racktel.brokers.provenance import COLLECTOR_PROPERTY, own_collector
from racktel.brokers.settings import AmqpSettings
from racktel.net.compression import compress


class AmqpExporterSettings(AmqpSettings, SerialSettings):
    compression: Literal["zstd", "gzip", "none"] = setting("Of each message.", default="zstd")


class AmqpExporter(Exporter[AmqpExporterSettings]):
    """Publishes OTLP to a durable RabbitMQ queue, and waits for the broker to confirm it."""

    reads_items = False

    def __init__(self, settings: AmqpExporterSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._tls = settings.tls_context()
        self._connection: AbstractConnection | None = None
        self._exchange: AbstractExchange | None = None
        self._turn = asyncio.Lock()

    async def stop(self) -> None:
        connection, self._connection, self._exchange = self._connection, None, None
        if connection:
            await amqp.close(connection)

    async def send(self, batch: Batch) -> None:
        settings = self.settings
        message = Message(
            compress(settings.compression, batch.encode()),
            headers={COLLECTOR_PROPERTY: own_collector()},
            type=amqp.MESSAGE_TYPES[batch.signal],
            content_type="application/x-protobuf",
            content_encoding=None if settings.compression == "none" else settings.compression,
            delivery_mode=DeliveryMode.PERSISTENT,
        )
        async with self._turn:
            with amqp.explained(settings):
                exchange, self._exchange = self._exchange or await self._connect(), None
                try:
                    await exchange.publish(message, settings.queue, mandatory=True)
                except PublishError:
                    raise TryAgain(f"the broker has no route to `{settings.queue}`") from None
                except DeliveryError:
                    self._exchange = exchange
                    raise TryAgain(f"the broker refused: is `{settings.queue}` full?") from None
                self._exchange = exchange  # after any other outcome, connect and declare afresh

    async def _connect(self) -> AbstractExchange:
        await self.stop()
        self._connection = await amqp.connect(self.settings, self._tls, self.id)
        channel = await self._connection.channel(publisher_confirms=True, on_return_raises=True)
        await amqp.queue_on(channel, self.settings)
        if not self.settings.exchange:
            return channel.default_exchange
        return await channel.get_exchange(self.settings.exchange, ensure=False)
