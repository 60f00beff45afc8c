"""Connects to an AMQP 0-9-1 broker, and sets up the queue."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

import aio_pika
from aio_pika.abc import AbstractChannel, AbstractConnection, AbstractQueue
from aio_pika.exceptions import AMQPError, ChannelInvalidStateError
from aiormq.abc import AbstractChannel as UnderlyingChannel
from pamqp.body import ContentBody
from pamqp.header import ContentHeader

from racktel.errors import TryAgain, describe
from racktel.model.resource import local_host_name
from racktel.model.signal import Signal
from racktel.net.tls import explain

from .settings import AmqpSettings

ANSWER_SECONDS = 15
_CLOSING_SECONDS = 2
# A message's `type` property says that it is ours, and which signal it holds.
MESSAGE_TYPES = {signal: f"otlp.v1.{signal}" for signal in Signal}

# They log each failure with a traceback; we report it in a line.
for _library in "aiormq", "aio_pika":
    logging.getLogger(_library).setLevel(logging.CRITICAL)


@contextlib.contextmanager
def explained(settings: AmqpSettings) -> Iterator[None]:
    """Turns the library's errors into TryAgain."""
    try:
        yield
    except (AMQPError, ChannelInvalidStateError, OSError) as error:
        cause = error.__cause__
        if isinstance(error, ChannelInvalidStateError):
            reason = "the connection was lost"
        else:
            reason = explain(cause) if isinstance(cause, OSError) else describe(error)
        raise TryAgain(f"{settings.where}: {reason}") from None
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        # The library cancels what waits on a connection that closes.
        raise TryAgain(f"{settings.where}: the connection was lost") from None


async def connect(
    settings: AmqpSettings, tls: ssl.SSLContext | None, name: str
) -> AbstractConnection:
    host, port = settings.address
    login = settings.username, settings.password.reveal()
    url = aio_pika.connection.make_url(
        host=host,
        port=port,
        login=login[0] or "guest",
        password=login[1] if login[0] else "guest",
        virtualhost=unquote(urlsplit(settings.endpoint.strip()).path[1:]) or "/",
        ssl=tls is not None,
    )
    options = {
        "heartbeat": str(round(settings.heartbeat)),
        "name": f"racktel {local_host_name()} {name}",
    }
    return await aio_pika.connect(
        url.update_query(options), ssl_context=tls, timeout=ANSWER_SECONDS
    )


async def queue_on(channel: AbstractChannel, settings: AmqpSettings) -> AbstractQueue:
    """Both sides declare it, as TACC's daemons do, so either may start first."""
    if not settings.declare:
        return await channel.get_queue(settings.queue, ensure=False)
    is_quorum = settings.queue_type == "quorum"
    queue = await channel.declare_queue(
        settings.queue, durable=True, arguments={"x-queue-type": "quorum"} if is_quorum else None
    )
    if settings.exchange:  # the nameless exchange reaches every queue already
        await queue.bind(settings.exchange, settings.queue)
    return queue


def cut_bodies_past(channel: UnderlyingChannel, size: int) -> None:
    """A longer body arrives cut to one byte more. The library would keep it whole, twice."""
    put, wanted = channel.frames.put, 0

    async def put_if_wanted(item: tuple[int, Any]) -> None:
        nonlocal wanted
        if isinstance(frame := item[1], ContentHeader):
            wanted = frame.body_size = min(frame.body_size, size + 1)
        elif isinstance(frame, ContentBody):
            if not wanted:
                return
            frame.value = frame.value[:wanted]
            wanted -= len(frame.value)
        await put(item)

    channel.frames.put = put_if_wanted  # type: ignore[method-assign]


async def close(connection: AbstractConnection) -> None:
    """A broker that hangs must not hold us up."""
    closing = asyncio.ensure_future(connection.close())
    closing.add_done_callback(lambda done: done.cancelled() or done.exception())
    loop = asyncio.get_running_loop()

    def give_up() -> None:
        # Cancelled once, the library waits on without a limit, and the process could not exit.
        if closing.cancel():
            loop.call_later(0.05, give_up)

    loop.call_later(_CLOSING_SECONDS, give_up)
    await asyncio.wait([closing], timeout=2 * _CLOSING_SECONDS)
