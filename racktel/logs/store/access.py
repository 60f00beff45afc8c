"""Who reads a store, and how. Its files are the tier's; other users ask the running tier."""

import asyncio
import contextlib
import os
import pwd
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from racktel.errors import RacktelError, describe
from racktel.logs.store.database import FILE_NAME, LogDatabase, LogRights
from racktel.logs.store.selection import BlockPage, BlockSelection, BlockSource
from racktel.system import local_sockets
from racktel.system.paths import state_directory

PURPOSE = "logs-v1"
MAX_REQUEST_BYTES = 2**20
MAX_REPLY_BYTES = 300 * 2**20
_REST_FACTOR = 4  # readers take a fifth of a core at most
_SYSTEM_STATE = Path("/var/lib/racktel")


class LogDesk:
    """Answers one request a connection, and one at a time.

    `rights_of` takes a uid and its name, which may be empty, and gives None for all.
    """

    def __init__(self, folder: Path, rights_of: Callable[[int, str], LogRights | None]) -> None:
        self._folder, self._rights_of = folder, rights_of
        self._thread = ThreadPoolExecutor(1, "racktel-log-readers")
        self._turn = asyncio.Lock()

    async def answer(
        self, uid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(10):
            request = await local_sockets.read_message(reader, MAX_REQUEST_BYTES)
        async with self._turn:
            began = loop.time()
            reply = await loop.run_in_executor(self._thread, self._reply, uid, request)
            await asyncio.sleep((loop.time() - began) * _REST_FACTOR)
        async with asyncio.timeout(60):
            await local_sockets.write_message(writer, reply)

    def _reply(self, uid: int, request: bytes) -> bytes:
        reply: BlockPage | str = BlockPage([], 0)
        try:
            selection = msgspec.json.decode(request, type=BlockSelection)
            if (self._folder / FILE_NAME).exists():
                with contextlib.closing(LogDatabase(self._folder)) as database:
                    reply = database.page(selection, self._rights(uid))
        except (RacktelError, OSError, ValueError, RecursionError) as error:
            reply = describe(error)
        return msgspec.msgpack.encode(reply)

    def _rights(self, uid: int) -> LogRights | None:
        if local_sockets.is_own_or_root(uid):
            return None
        try:
            user = pwd.getpwuid(uid).pw_name
        except KeyError:
            user = ""
        return self._rights_of(uid, user)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


class RemoteStore:
    def __init__(self, listener: local_sockets.LocalListener) -> None:
        self._listener = listener

    def page(self, selection: BlockSelection) -> BlockPage:
        try:
            with self._connect() as connection:
                local_sockets.send(connection, msgspec.json.encode(selection))
                data = local_sockets.receive(connection, MAX_REPLY_BYTES)
            reply: BlockPage | str = msgspec.msgpack.decode(data, type=BlockPage | str)
        except (OSError, EOFError, ValueError) as error:
            raise RacktelError(f"the tier does not answer: {describe(error)}") from None
        if isinstance(reply, str):
            raise RacktelError(ascii(reply)[1:-1])
        return reply

    def _connect(self) -> socket.socket:
        """A tier that was restarted or reloaded has a new socket."""
        known = self._listener
        for other in local_sockets.listeners(PURPOSE):
            if (other.label, other.state, other.uid) == (known.label, known.state, known.uid):
                return other.connect()
        raise ConnectionRefusedError("it is not running")


def find_stores(tier: str = "") -> list[BlockSource]:
    """This machine's: the files that this user may open, and else the tiers that keep them."""
    stores: list[BlockSource] = []
    read_directly = set()
    is_chosen = bool(os.environ.get("RACKTEL_STATE_DIR"))
    for state in dict.fromkeys([state_directory(), *[_SYSTEM_STATE] * (not is_chosen)]):
        with contextlib.suppress(OSError):
            for folder in sorted((state / "logs").iterdir()):
                if tier in ("", folder.name) and os.access(folder / FILE_NAME, os.R_OK | os.W_OK):
                    stores.append(LogDatabase(folder))
                    read_directly.add((folder.name, local_sockets.state_key(state)))
    asked = {
        (one.label, one.state): one
        for one in local_sockets.listeners(PURPOSE)
        if one.is_trusted
        and tier in ("", one.label)
        and (one.label, one.state) not in read_directly
    }
    return stores + [RemoteStore(one) for one in asked.values()]
