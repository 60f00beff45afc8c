"""Keeps slow and silent HTTP connections from crowding out the ones that work."""

import asyncio
import time
from typing import Any

from aiohttp import web

from racktel.component.stats import Stats
from racktel.net.acceptor import Accepted, Phase
from racktel.net.repeats import Repeats

_SWEEPS_PER_TIMEOUT = 4
_LAST_SECONDS = 0.1  # to aiohttp, 0 would mean no limit
_MAX_STREAMS = 16  # replies written piece by piece; each holds a snapshot of what it shows
_LEAST_BYTES_PER_SECOND = 1024  # of a reply that waits to be read


class GuardedServer(web.Server):
    """aiohttp closes the idle connections that it served last; this adds the other limits."""

    def __init__(
        self,
        handler: Any,
        *,
        header_timeout: float,
        write_timeout: float,
        idle_timeout: float,
        stats: Stats,
        takes_repeats: bool = False,
        **options: Any,
    ) -> None:
        self._idle_timeout = idle_timeout or 86400
        super().__init__(handler, keepalive_timeout=self._idle_timeout, **options)
        self._takes_repeats = takes_repeats
        self.repeats: dict[web.RequestHandler, Repeats] = {}  # by aiohttp's protocol
        self._answering: set[asyncio.Task[None]] = set()
        self._header_timeout = header_timeout or float("inf")
        self._write_timeout = write_timeout or float("inf")
        self._stats = stats
        self._open: dict[object, Accepted] = {}
        self._unread: dict[Accepted, tuple[int, float]] = {}  # bytes, and when last they fell
        self._streams: dict[Accepted, None] = {}  # oldest first
        self._sweeping: asyncio.TimerHandle | None = None

    def protocol_for(self, connection: Accepted) -> asyncio.BaseProtocol:
        return _Greeter(self, connection)

    def adopt(self, connection: Accepted, transport: asyncio.Transport) -> None:
        handler = self()
        connection.transport, connection.since = transport, time.monotonic()
        self._open[handler] = connection
        if self._takes_repeats:
            self.repeats[handler] = Repeats(handler, connection, transport, self._answering)
        transport.set_protocol(self.repeats.get(handler, handler))
        handler.connection_made(transport)
        self._sweep_later()

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self.repeats.pop(handler, None)
        if connection := self._open.pop(handler, None):
            connection.forget()
            self._streams.pop(connection, None)

    async def finish(self, seconds: float) -> None:
        """Takes no more requests. Those in progress get twice so long, as in aiohttp."""
        began, self._takes_repeats = time.monotonic(), False
        self.pre_shutdown()
        while self.repeats:
            self.repeats.popitem()[1].stand_aside()
        if self._answering:
            for late in (await asyncio.wait(self._answering, timeout=2 * seconds))[1]:
                late.cancel()
        await self.shutdown(max(seconds - (time.monotonic() - began) / 2, _LAST_SECONDS))

    def begin(self, request: web.BaseRequest) -> None:
        if repeats := self.repeats.get(request.protocol):
            repeats.idle_since = 0.0
        if connection := self._open.get(request.protocol):
            connection.enter(Phase.BUSY if request.content.is_eof() else Phase.RECEIVING)
            if connection.phase is Phase.RECEIVING:
                request.content.on_eof(lambda: _has_received(connection))

    def end(self, request: web.BaseRequest) -> None:
        if connection := self._open.get(request.protocol):
            connection.enter(Phase.IDLE)
            self._streams.pop(connection, None)

    def begin_stream(self, request: web.BaseRequest) -> None:
        """Past the limit, the oldest stream that its client is not keeping up with ends."""
        if connection := self._open.get(request.protocol):
            self._streams[connection] = None
        if len(self._streams) > _MAX_STREAMS:
            slow = next(filter(_unsent, self._streams), None)
            if slow is None and len(self._streams) > 4 * _MAX_STREAMS:
                raise web.HTTPServiceUnavailable(headers={"Retry-After": "1"})
            if slow:
                del self._streams[slow]
                self._close_slow(slow)

    def _close_slow(self, connection: Accepted) -> None:
        connection.close()
        why = "closed a connection that stopped reading its reply"
        self._stats.refuse("slow_client", connection.peer, why)

    def _sweep_later(self) -> None:
        if self._open and self._sweeping is None:  # with no connections, no wake-ups
            shortest = min(self._header_timeout, self._write_timeout, self._idle_timeout, 60)
            pause = shortest / _SWEEPS_PER_TIMEOUT
            self._sweeping = asyncio.get_running_loop().call_later(pause, self._sweep)

    def _sweep(self) -> None:
        self._sweeping, now = None, time.monotonic()
        earlier, self._unread = self._unread, {}
        for connection in list(self._open.values()):
            if connection.phase is Phase.STRANGER and now - connection.since > self._header_timeout:
                connection.close()  # browsers open spare connections, so this is no error
            elif unsent := _unsent(connection):
                before, since = earlier.get(connection, (0, now))
                if abs(unsent - before) > _LEAST_BYTES_PER_SECOND * (now - since):
                    before, since = unsent, now
                self._unread[connection] = before, since
                if now - since > self._write_timeout:
                    self._close_slow(connection)
        for handler, repeats in list(self.repeats.items()):
            if 0 < repeats.idle_since < now - self._idle_timeout:
                handler.force_close()
        self._sweep_later()


class _Greeter(asyncio.Protocol):
    """Stands in until any handshake is over, so that one that fails leaves nothing behind."""

    def __init__(self, server: GuardedServer, connection: Accepted) -> None:
        self._server = server
        self._connection = connection

    def connection_made(self, transport: Any) -> None:
        self._server.adopt(self._connection, transport)


def _has_received(connection: Accepted) -> None:
    if connection.phase is Phase.RECEIVING:
        connection.enter(Phase.BUSY)


def _unsent(connection: Accepted) -> int:
    transport = connection.transport
    try:
        return transport.get_write_buffer_size() if transport else 0
    except (AttributeError, RuntimeError):  # it is closed, and the protocol is yet to be told
        return 0
