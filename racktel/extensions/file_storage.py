"""The `file_storage` extension."""

import asyncio
import contextlib
import errno
import json
import os
import re
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

from racktel.api import (
    Context,
    Duration,
    RacktelError,
    Settings,
    Signal,
    describe,
    setting,
    state_directory,
    unhonoured,
)
from racktel.engine.delivery import control
from racktel.engine.delivery.queue_files import QueueFiles, perform, queue_folder, queues_in
from racktel.engine.delivery.storage import QueueStorage
from racktel.system.state_files import is_at, make_folder, require_device

SMALL_MAX_BYTES = 32 * 2**20
_IN_MEMORY = {"tmpfs", "ramfs", "rootfs", "devtmpfs"}
_ON_NETWORK = {"nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "beegfs", "ceph", "wekafs"}
_ON_NETWORK |= {"panfs", "9p", "afs", "fuse.sshfs", "fuse.glusterfs", "fuse.daos", "fuse.ceph-fuse"}


class FileStorageSettings(Settings):
    directory: str = setting(
        "Where queues are kept. By default `queue` in the state directory.", default=""
    )
    subdirectory: str = setting(
        "A folder within `directory`, so that each tier on a machine has its own.", default=""
    )
    create_directory: bool = setting("Create the folder if it is missing.", default=True)
    directory_permissions: str = setting("The mode of a created folder.", default="0700")
    timeout: Duration = setting("How long to wait for the folder's lock.", default=Duration(1))
    fsync: bool = unhonoured(
        "data is always synced before it is acknowledged", default=True, unless=[True]
    )
    recreate: bool = unhonoured(
        "a damaged queue always opens, and only the damaged records are lost", default=False
    )
    compaction: dict[str, Any] = unhonoured(
        "files are deleted as their data is delivered, so there is nothing to compact", default={}
    )

    def check(self) -> None:
        inner = Path(self.subdirectory)
        if inner.is_absolute() or ".." in inner.parts:
            raise ValueError("`subdirectory` must be a folder within `directory`, such as `node`")
        if "\0" in self.directory + self.subdirectory:
            raise ValueError("a folder's name cannot hold a NUL character")
        if not re.fullmatch(r"(0o?)?7[0-7]{2}", self.directory_permissions):
            raise ValueError("`directory_permissions` is an octal mode from 0700 to 0777")

    def folder(self) -> Path:
        chosen = os.path.expanduser(self.directory.strip())
        return (
            Path(chosen) if chosen else state_directory() / "queue"
        ).absolute() / self.subdirectory


class FileStorage(QueueStorage[FileStorageSettings]):
    """Keeps the disk queues of the exporters that name it in `sending_queue.storage`."""

    def __init__(self, settings: FileStorageSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.folder = settings.folder()
        self._lock: int | None = None
        self._server: asyncio.Server | None = None
        self._listening: asyncio.Task[None] | None = None
        self._answering = asyncio.Lock()
        self._relocking = threading.Lock()

    def claim(self) -> None:
        if self._lock is not None:
            return
        try:
            if self.settings.create_directory:
                make_folder(self.folder, int(self.settings.directory_permissions, 8))
            self._take_lock()
        except OSError as error:
            raise RacktelError(
                f"cannot keep queues in {self.folder}: {error.strerror}; set `directory`, "
                "or RACKTEL_STATE_DIR, to a local folder that this user can write"
            ) from None
        self._device, self._loop = self.folder.stat().st_dev, asyncio.get_running_loop()
        self._check_file_system()
        self._report_unused_queues()
        self._listening = asyncio.create_task(self._listen())

    def check_place(self) -> None:
        """A folder that has vanished is made and locked again, if that gives the same safety."""
        with self._relocking:
            if self._lock is None or is_at(self._lock, self.folder / control.LOCK_NAME):
                return
            require_device(self.folder, self._device)
            if self.settings.create_directory:
                make_folder(self.folder, int(self.settings.directory_permissions, 8))
            if (lock := control.try_lock(self.folder)) is None:
                raise OSError(errno.EBUSY, f"{control.lock_holder(self.folder)} has its folder")
            os.close(self._lock)
            self._lock = lock
        self._loop.call_soon_threadsafe(self._note_new_folder)

    def _note_new_folder(self) -> None:
        what = f"{self.folder} was moved or deleted, with all that waited there"
        self.stats.error("folder_lost", f"{what}; it has been made again")
        if self._server:
            self._server.close()
            self._listening = asyncio.create_task(self._listen())

    async def stop(self) -> None:
        if self._listening:
            await self._listening
        if self._server:
            self._server.close()
            self._server = None
            with contextlib.suppress(OSError):
                (self.folder / control.SOCKET_NAME).unlink()
        async with self._answering:
            if self._lock is not None:
                os.close(self._lock)
                self._lock = None

    def _take_lock(self) -> None:
        deadline = time.monotonic() + self.settings.timeout
        while (lock := control.try_lock(self.folder)) is None:
            if time.monotonic() >= deadline:
                raise RacktelError(
                    f"{self.folder} is in use by {control.lock_holder(self.folder)}; each "
                    "collector needs its own `directory`, `subdirectory` or RACKTEL_STATE_DIR"
                )
            time.sleep(0.05)
        self._lock = lock

    def _check_file_system(self) -> None:
        try:
            mounts = Path("/proc/self/mounts").read_text(errors="surrogateescape")
        except OSError:
            return
        kind = file_system_of(self.folder.resolve(), mounts)
        if kind in _IN_MEMORY:
            risk = (
                "which is memory: a reboot loses all that waits there, though it was acknowledged"
            )
        elif kind in _ON_NETWORK:
            risk = (
                "a network file system: senders wait for its server, and a reboot loses what waits "
                "unless this node gets the same folder back, and has it to itself"
            )
        else:
            return
        self.default_max_bytes, self.is_small = SMALL_MAX_BYTES, True
        self.log.warning(
            "%s is on %s, %s. Queues there hold %d MiB unless `sending_queue.max_bytes` is set",
            *(self.folder, kind, risk, SMALL_MAX_BYTES // 2**20),
        )

    def _report_unused_queues(self) -> None:
        for key in set(queues_in(self.folder)) - self.configured:
            folder = queue_folder(self.folder, *key)
            try:
                files = QueueFiles(folder)
            except (RacktelError, OSError) as error:
                self.log.warning("%s", describe(error))
                continue
            if batches := files.waiting.batches:
                self.log.warning(
                    "%d batches wait in %s, but no pipeline has the exporter `%s` for %s; "
                    "restore it, or see `racktel queue --help`",
                    *(batches, folder, *key),
                )

    async def _listen(self) -> None:
        path = self.folder / control.SOCKET_NAME
        try:
            path.unlink(missing_ok=True)
            with socket.socket(socket.AF_UNIX) as listener:
                with control.socket_address(self.folder) as address:
                    listener.bind(address)
                path.chmod(0o600)  # before it listens
                # asyncio would look for the file under `address`, which no longer leads there.
                own: Any = {"cleanup_socket": False} if sys.version_info >= (3, 13) else {}
                self._server = await asyncio.start_unix_server(
                    self._answer, sock=listener.dup(), limit=control.MAX_MESSAGE_BYTES, **own
                )
        except OSError as error:
            self.log.warning("`racktel queue` can change nothing until a stop: %s", describe(error))

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        reply: dict[str, Any]
        try:
            async with asyncio.timeout(10):
                request = json.loads(await reader.readline())
            key = str(request["exporter"]), Signal(request["signal"])
            async with self._answering:
                reply = {"result": await self._perform(key, request["action"])}
        except (RacktelError, OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            reply = {"error": describe(error)}
        if not writer.is_closing():
            writer.write(json.dumps(reply).encode() + b"\n")
        writer.close()

    async def _perform(self, key: tuple[str, Signal], action: str) -> object:
        if self._lock is None:
            raise RacktelError("the collector is shutting down; try again")
        if key in self.open_queues:
            return await self.open_queues[key].perform(action)
        if key not in queues_in(self.folder):
            raise RacktelError("there is no such queue")
        return perform(queue_folder(self.folder, *key), action)  # on the loop: no reload opens it


def file_system_of(path: Path, mounts: str) -> str:
    """The type of the file system that takes writes to `path`, from the text of /proc/mounts."""
    kind, options, depth = "", "", -1
    for line in mounts.splitlines():
        fields = [_unescape(field) for field in line.split(" ")]
        if len(fields) >= 4 and path.is_relative_to(fields[1]):
            if len(Path(fields[1]).parts) >= depth:  # a later mount hides an earlier one
                kind, options, depth = fields[2], fields[3], len(Path(fields[1]).parts)
    # A diskless node's root is often an overlay whose upper layer is in memory.
    if kind == "overlay" and (upper := re.search(r"upperdir=([^,]+)", options)):
        others = "\n".join(line for line in mounts.splitlines() if " overlay " not in line)
        return file_system_of(Path(upper[1]), others) or kind
    return kind


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
