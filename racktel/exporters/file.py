"""The `file` exporter."""

import asyncio
import contextlib
import errno
import glob
import os
import stat
import struct
import threading
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from racktel.api import (
    Batch,
    Context,
    Duration,
    Exporter,
    RacktelError,
    SerialSettings,
    Settings,
    setting,
    unhonoured,
)
from racktel.model.otlp_json import to_json
from racktel.net.compression import compress


class RotationSettings(Settings):
    max_megabytes: float = setting("Start a new file past this size.", default=100)
    max_days: int = setting("Delete older files; 0 keeps them.", default=0)
    max_backups: int = setting("Old files to keep; 0 keeps all.", default=100)
    localtime: bool = setting("Name old files by local time, not UTC.", default=False)

    def check(self) -> None:
        if self.max_megabytes <= 0 or min(self.max_days, self.max_backups) < 0:
            raise ValueError("`max_megabytes` must be above 0, and the other limits at least 0")


class FileSettings(SerialSettings):
    path: str = setting("The file to write.")
    format: Literal["json", "proto"] = setting(
        "An OTLP/JSON request a line, or protobuf after a 4-byte length.", default="json"
    )
    append: bool = setting("Keep what the file holds at start.", default=False)
    compression: Literal["none", "zstd"] = setting(
        "With zstd, each request is packed and follows a 4-byte length.", default="none"
    )
    rotation: RotationSettings | None = setting("Off unless the key is there.", default=None)
    flush_interval: Duration = unhonoured(
        "each write is synced before it is acknowledged", default=Duration(1)
    )


class FileExporter(Exporter[FileSettings]):
    """Writes OTLP to a file, in the Collector's formats."""

    def __init__(self, settings: FileSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.reads_items = settings.format != "proto"
        self._path = Path(settings.path)
        self._descriptor = -1
        self._is_lines = settings.format == "json" and settings.compression == "none"
        self._writing = threading.Lock()  # each signal has its own sender

    async def start(self) -> None:
        keep = self.settings.append or self.settings.rotation
        self._open(0 if keep else os.O_TRUNC)
        if keep:
            await asyncio.to_thread(self._mend)

    async def stop(self) -> None:
        if self._descriptor >= 0 and self._writing.acquire(timeout=1):
            os.close(self._descriptor)
            self._descriptor = -1
            self._writing.release()

    async def send(self, batch: Batch) -> None:
        settings = self.settings
        if settings.format == "json":  # seconds for a large batch, so not on the event loop
            record = await asyncio.to_thread(to_json, batch.message())
        else:
            record = batch.encode()
        if self._is_lines:
            record += b"\n"
        else:
            record = compress(settings.compression, record)
            record = struct.pack(">I", len(record)) + record
        await asyncio.to_thread(self._write, record)

    def _open(self, flags: int) -> None:
        # Without O_NONBLOCK, opening a pipe would wait for its reader.
        flags |= os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK
        try:
            self._descriptor = os.open(self._path, flags, 0o640)
        except OSError as error:
            if error.errno == errno.ENXIO and self._path.is_fifo():
                raise RacktelError(f"nothing reads the pipe {self._path}") from None
            raise
        os.set_blocking(self._descriptor, True)

    def _mend(self) -> None:
        """Half a record, left by a crash, must not spoil those that follow."""
        status = os.fstat(self._descriptor)
        if not (stat.S_ISREG(status.st_mode) and status.st_size and os.access(self._path, os.R_OK)):
            return
        with self._path.open("rb", buffering=0) as file:
            if self._is_lines:
                if os.pread(file.fileno(), 1, status.st_size - 1) != b"\n":
                    os.write(self._descriptor, b"\n")
                return
            end = 0
            while end < status.st_size:
                end += 4 + int.from_bytes(os.pread(file.fileno(), 4, end))
        if end != status.st_size:
            self.log.warning("%s ends in half a record, so it is set aside", self._path)
            self._rotate(self.settings.rotation or RotationSettings(max_backups=0))

    def _write(self, record: bytes) -> None:
        with self._writing:
            status, rotation = os.fstat(self._descriptor), self.settings.rotation
            size, is_file = status.st_size, stat.S_ISREG(status.st_mode)
            if (
                rotation
                and is_file
                and size
                and size + len(record) > rotation.max_megabytes * 2**20
            ):
                self._rotate(rotation)
                size = 0
            try:
                rest = memoryview(record)
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
                if is_file:
                    os.fdatasync(self._descriptor)
            except OSError:
                with contextlib.suppress(OSError):  # half a record would spoil the next one
                    os.ftruncate(self._descriptor, size)
                raise

    def _rotate(self, rotation: RotationSettings) -> None:
        path, full = self._path, self._descriptor
        now = datetime.now(None if rotation.localtime else UTC)
        with contextlib.suppress(FileNotFoundError):
            path.rename(path.with_stem(f"{path.stem}-{now:%Y-%m-%dT%H-%M-%S.%f}"))
        self._open(0)
        os.close(full)
        pattern = f"{glob.escape(path.stem)}-????-??-??T??-??-??.*{glob.escape(path.suffix)}"
        for place, old in enumerate(sorted(path.parent.glob(pattern), reverse=True)):
            days = (time.time() - old.stat().st_mtime) / 86400
            if 0 < rotation.max_backups <= place or 0 < rotation.max_days < days:
                old.unlink()
