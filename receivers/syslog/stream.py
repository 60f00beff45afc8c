"""One TCP connection's bytes. They are read only when asked for, so waiting senders cost little."""

import asyncio
from collections.abc import Callable
from typing import Any

_READ_BYTES = 2**14


class Stream(asyncio.BufferedProtocol):
    _buffer = memoryview(bytearray(_READ_BYTES))  # shared: it is copied out at once

    def __init__(self, connected: Callable[["Stream"], None]) -> None:
        self.transport: asyncio.Transport
        self._connected = connected
        self._unread = b""
        self._has_ended = False
        self._changed = asyncio.Event()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self._connected(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._unread += self._buffer[:nbytes]
        if len(self._unread) >= _READ_BYTES:
            self.transport.pause_reading()
        self._changed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._has_ended = True
        self._changed.set()

    async def read(self) -> bytes:
        """Empty at the end."""
        while not (self._unread or self._has_ended):
            self._changed.clear()
            await self._changed.wait()
        data, self._unread = self._unread, b""
        if len(data) >= _READ_BYTES and not self._has_ended:
            self.transport.resume_reading()
        return data
