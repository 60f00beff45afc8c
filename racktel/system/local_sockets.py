"""How a command finds a tier on this machine, and the tier learns which user asks.

The sockets are abstract: they need no folder and leave nothing behind. Any user can connect to
one, or make one, so each end asks the kernel who the other is.
"""

import asyncio
import contextlib
import os
import pwd
import re
import socket
import struct
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from racktel.system.paths import state_directory

CONNECTIONS_A_USER = 8
MAX_CONNECTIONS = 256  # of ordinary users together
_LAST_SYSTEM_UID = 999
_LENGTH, _CREDENTIALS = struct.Struct("!I"), struct.Struct("iII")

Answer: TypeAlias = Callable[[int, asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


def state_key(state: Path) -> str:
    return f"{zlib.crc32(os.fsencode(os.path.realpath(state))):08x}"


def is_own_or_root(uid: int) -> bool:
    return uid in (0, os.geteuid())


def _peer(connection: Any) -> tuple[int, int]:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(raw)
    return pid, uid


class LocalServer:
    """`answer` gets each connection, with the user id at its other end."""

    def __init__(self, purpose: str, label: str, answer: Answer) -> None:
        # With a random part, nobody can take the name first.
        label = re.sub(r"[^\w.+-]", "_", label, flags=re.ASCII)[:48]
        self._name = (
            f"\0racktel/{purpose}/{label}/{state_key(state_directory())}/{os.urandom(6).hex()}"
        )
        self._answer = answer
        self._server: asyncio.Server | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._open: Counter[int] = Counter()

    async def start(self) -> None:
        """Raises OSError."""
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._name)
            self._server = await asyncio.start_unix_server(self._accept, sock=listener.dup())

    async def stop(self) -> None:
        if self._server:
            self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        uid = _peer(writer.get_extra_info("socket"))[1]
        is_full = len(self._tasks) >= MAX_CONNECTIONS and not is_own_or_root(uid)
        if is_full or self._open[uid] >= CONNECTIONS_A_USER:
            writer.close()
            return
        self._open[uid] += 1
        task = asyncio.create_task(self._serve(uid, reader, writer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(
        self, uid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        try:
            with contextlib.suppress(OSError, EOFError, ValueError):
                writer.transport.set_write_buffer_limits(0)  # so that `drain` leaves nothing unsent
                await self._answer(uid, reader, writer)
        finally:
            self._open -= Counter([uid])
            writer.transport.abort()


async def read_message(reader: asyncio.StreamReader, limit: int) -> bytes:
    """Raises EOFError or ValueError."""
    return await reader.readexactly(_checked(await reader.readexactly(_LENGTH.size), limit))


async def write_message(writer: asyncio.StreamWriter, data: bytes) -> None:
    if writer.is_closing():
        raise ConnectionResetError
    writer.write(_LENGTH.pack(len(data)) + data)
    await writer.drain()


def _checked(head: bytes, limit: int) -> int:
    if (size := int(_LENGTH.unpack(head)[0])) > limit:
        raise ValueError(f"a message is over {limit:,} bytes")
    return size


def send(connection: socket.socket, data: bytes) -> None:
    connection.sendall(_LENGTH.pack(len(data)) + data)


def receive(connection: socket.socket, limit: int) -> bytes:
    """Raises OSError, EOFError or ValueError."""

    def exactly(size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (piece := connection.recv(min(size - len(data), 2**20))):
                raise EOFError("it has closed the connection")
            data += piece
        return bytes(data)

    return exactly(_checked(exactly(_LENGTH.size), limit))


class LocalListener(NamedTuple):
    name: str
    label: str
    state: str  # stands for its state directory
    pid: int
    uid: int
    is_trusted: bool  # this user, a system account or the owner of RACKTEL_STATE_DIR runs it

    def connect(self) -> socket.socket:
        connection = _connected(self.name)
        if _peer(connection)[1] != self.uid:
            connection.close()
            raise ConnectionRefusedError("another user has taken its place")
        return connection


def _connected(name: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(120)
        connection.connect(f"\0{name}")
    except OSError:
        connection.close()
        raise
    return connection


def listeners(purpose: str) -> Iterator[LocalListener]:
    """Those of this machine's tiers; if RACKTEL_STATE_DIR is set, of the tiers that use it."""
    chosen = state_directory() if os.environ.get("RACKTEL_STATE_DIR") else None
    trusted = {os.geteuid(), *range(_LAST_SYSTEM_UID + 1)}
    with contextlib.suppress(KeyError):
        trusted.add(pwd.getpwnam("racktel").pw_uid)
    with contextlib.suppress(OSError):
        trusted.add(chosen.stat().st_uid if chosen else 0)
    table = Path("/proc/net/unix").read_text(errors="replace")
    shape = rf" @(racktel/{purpose}/([\w.+-]*)/([0-9a-f]{{8}})/[0-9a-f]{{12}})$"
    for name, label, state in sorted(set(re.findall(shape, table, re.M | re.ASCII))):
        if chosen is None or state == state_key(chosen):
            try:
                with _connected(name) as connection:
                    pid, uid = _peer(connection)
            except OSError:
                continue
            yield LocalListener(name, label, state, pid, uid, uid in trusted)
