"""The `kernel_log` receiver."""

import contextlib
import os
import re
import time
from pathlib import Path

import msgspec

from racktel.api import (
    Batch,
    ConfigError,
    Context,
    RacktelError,
    Resource,
    Signal,
    describe,
    setting,
)
from racktel.jobs.node.machine import boot_id
from racktel.logs import marks
from racktel.logs.follower import FollowerSettings, LogFollower
from racktel.logs.positions import SAVE_SECONDS, Positions
from racktel.logs.severity import SYSLOG
from racktel.model.attributes import Value
from racktel.model.logs import LogRecord, SeverityNumber, log_batch
from racktel.model.resource import HOST, local_host_name

from .events.witness import witness

SCOPE = "racktel.kernel_log"
_READ_BYTES = 2**14  # the device gives one record a read, of at most 8 KiB
_MOST_READS = 2048  # for one batch
_GATHER_SECONDS = 0.05  # messages come in bursts
_RECORD = re.compile(rb"^(\d{1,4}),(\d{1,18}),(\d{1,18}),[^;\n]*;(.*)\n((?: .*\n)*)", re.M)
# The rest of a line that another interrupted. It can begin with a name that a user chose.
_FRAGMENT = re.compile(rb"\d+,\d+,\d+,[c+]")
_ESCAPED_UTF8 = re.compile(rb"\\x([89a-f][0-9a-f])")
_DETAILS = {b"SUBSYSTEM": "kernel.subsystem", b"DEVICE": "kernel.device"}


class KernelLogSettings(FollowerSettings):
    root_path: str = setting("Where the host's / is, in a container.", default="/")


class _KernelPosition(msgspec.Struct):
    boot: str
    sequence: int  # of the last record that is safe; -1 is before the first


class KernelLogReceiver(LogFollower[KernelLogSettings]):
    """Reads /dev/kmsg, if this user may. After a reboot it starts with the first message.

    The resource has `racktel.log.writer: kernel`, or `user` for lines that a process wrote there.
    """

    def __init__(self, settings: KernelLogSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._positions = Positions(self, settings.storage, _KernelPosition)
        self._descriptor: int | None = None
        self._boot = ""
        self._safe = self._read = -1
        self._unsent: list[Batch] = []

    def validate(self) -> None:
        with contextlib.suppress(ConfigError):  # a site's file may drop the tier's `file_storage`
            self._positions.storage()

    async def start(self) -> None:
        root = Path(self.settings.root_path)
        try:
            self._descriptor = os.open(root / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            is_denied = isinstance(error, PermissionError)
            hint = "; it needs CAP_SYSLOG (systemd: the drop-in kernel-log.conf)" * is_denied
            self.stats.skipped = f"cannot read {root / 'dev/kmsg'}: {error.strerror}{hint}"
            self.log.info("skipped: %s", self.stats.skipped)
            return
        self._boot, saved = boot_id(root), None
        try:
            saved = self._positions.load(lock=False)
        except (RacktelError, OSError) as error:  # a node with no disk must still start
            self.log.warning("its position is not kept: %s", describe(error))
        if saved and saved.boot == self._boot:
            self._read = saved.sequence
        elif not saved and self.settings.start_at == "end" and not self._positions.is_damaged:
            while data := self._available():
                self._read = max([self._read, *(int(r[2]) for r in _RECORD.finditer(data))])
        self._safe = self._read
        await self._save()
        await super().start()

    async def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
            await self._save()

    async def _save(self) -> None:
        await self._positions.save(_KernelPosition(self._boot, self._safe))

    async def follow(self) -> None:
        saved = self._safe
        while not self.stopping and self._descriptor is not None:
            data = b"" if self._unsent else self._available()
            self._unsent += [self._batch(data)] if data else []
            await self.hand_on(self._unsent)
            self._unsent, self._safe = [], self._read
            if saved != self._safe and self._positions.is_due:
                saved = self._safe
                await self._save()
            if data is None:
                is_unsaved = saved != self._safe and self.settings.storage
                await self.until_readable(self._descriptor, SAVE_SECONDS if is_unsaved else None)
            await self.rest(1 if data == b"" else _GATHER_SECONDS)

    def _available(self) -> bytes | None:
        """None if there is nothing yet; empty at the end, where it is a captured file."""
        assert self._descriptor is not None
        pieces: list[bytes] = []
        while len(pieces) < _MOST_READS or not pieces[-1].endswith(b"\n"):
            try:
                if not (piece := os.read(self._descriptor, _READ_BYTES)):
                    break
                pieces.append(piece)
            except BrokenPipeError:
                continue  # records were overwritten; their numbers show how many
            except BlockingIOError:
                return b"".join(pieces) or None
        return b"".join(pieces)

    def _batch(self, data: bytes) -> Batch:
        now_ns, records = time.time_ns(), []
        booted_ns = now_ns - time.monotonic_ns()
        host, events = local_host_name(), witness(self.context)
        writers = {w: Resource.of({HOST: host, marks.WRITER: w}) for w in (marks.KERNEL, "user")}
        for found in _RECORD.finditer(data):
            priority, sequence, microseconds = map(int, found.group(1, 2, 3))
            if sequence <= self._read:
                continue
            if self._read >= 0 and (missed := sequence - self._read - 1):
                detail = "the kernel overwrote them before they were read"
                self.stats.drop("overwritten", Signal.LOGS, missed, detail)
            self._read = sequence
            facility, (number, name) = priority >> 3, SYSLOG[priority & 7]
            attributes: list[tuple[str, Value]] = [("kernel.sequence", sequence)]
            attributes += [("kernel.boot_id", self._boot)] if self._boot else []
            attributes += [("syslog.facility.code", facility)] if facility else []
            for line in found[5].split(b"\n"):
                key, _, value = line[1:].partition(b"=")
                attributes += [(_DETAILS[key], _text(value))] if key in _DETAILS else []
            time_ns = min(booted_ns + microseconds * 1000, now_ns)
            record = LogRecord(
                _text(found[4]), time_ns, SeverityNumber(number), name, (*attributes,)
            )
            # The kernel turns facility 0, its own, into 1 in whatever a process writes.
            records.append((writers["user" if facility else marks.KERNEL], record))
            if not facility and not _FRAGMENT.match(found[0]):
                events.see_kernel_line(str(record.body), time_ns / 1e9, sequence)
        return log_batch(SCOPE, records, now_ns, marks.FROM_KERNEL_LOG)


def _text(escaped: bytes) -> str:
    """Control characters stay escaped, so that a process's name cannot pass for a new line."""
    plain = _ESCAPED_UTF8.sub(lambda found: bytes.fromhex(found[1].decode()), escaped)
    return plain.decode(errors="backslashreplace")
