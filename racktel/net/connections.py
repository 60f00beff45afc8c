"""Keeps slow, silent and surplus connections from crowding out the ones that work."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiohttp import web

_SWEEPS_PER_TIMEOUT = 4


@dataclass(slots=True)
class _Connection:
    transport: asyncio.Transport
    unsent: int = 0
    moved_at: float = 0.0


class GuardedServer(web.Server):
    """aiohttp closes idle connections itself; this adds the other limits."""

    def __init__(
        self,
        handler: Any,
        *,
        max_connections: int,
        header_timeout: float,
        write_timeout: float,
        report: Callable[[str, str], None],
        **options: Any,
    ) -> None:
        super().__init__(handler, **options)
        self._max_connections = max_connections
        self._header_timeout = header_timeout or float("inf")
        self._write_timeout = write_timeout or float("inf")
        self._report = report
        self._open: dict[object, _Connection] = {}
        # Both are oldest first. A stranger has not yet made a request that was let in.
        self._strangers: dict[object, float] = {}
        self._idle: dict[object, None] = {}
        self._sweeping: asyncio.TimerHandle | None = None

    def connection_made(self, handler: Any, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._open[handler] = _Connection(transport)
        self._strangers[handler] = time.monotonic()
        if len(self._open) > self._max_connections:
            # Other strangers go first, then the longest idle; the newcomer only if all are busy.
            waiting = self._strangers if len(self._strangers) > 1 or not self._idle else self._idle
            self._close(next(iter(waiting)))
            limit = f"`max_connections` ({self._max_connections:,})"
            self._report("too_many_connections", f"closed a waiting connection: over {limit}")
        self._sweep_later()

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._forget(handler)

    def busy(self, handler: object) -> None:
        self._strangers.pop(handler, None)
        self._idle.pop(handler, None)

    def idle(self, handler: object) -> None:
        if handler in self._open:
            self._idle[handler] = None

    def _forget(self, handler: object) -> None:
        self.busy(handler)
        self._open.pop(handler, None)

    def _close(self, handler: object) -> None:
        transport = self._open[handler].transport
        self._forget(handler)
        transport.abort()

    def _sweep_later(self) -> None:
        if self._open and self._sweeping is None:  # with no connections, no wake-ups
            pause = min(self._header_timeout, self._write_timeout, 60) / _SWEEPS_PER_TIMEOUT
            self._sweeping = asyncio.get_running_loop().call_later(pause, self._sweep)

    def _sweep(self) -> None:
        self._sweeping, now = None, time.monotonic()
        for handler, since in list(self._strangers.items()):
            if now - since > self._header_timeout:
                self._close(handler)  # browsers open spare connections, so this is no error
        for handler, connection in list(self._open.items()):
            transport = connection.transport
            unsent = 0 if transport.is_closing() else transport.get_write_buffer_size()
            if not unsent or unsent != connection.unsent:
                connection.unsent, connection.moved_at = unsent, now
            elif now - connection.moved_at > self._write_timeout:
                self._close(handler)
                self._report("slow_client", "closed a connection that stopped reading its reply")
        self._sweep_later()
