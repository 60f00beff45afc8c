"""The `journald` receiver."""

import asyncio
import contextlib
import os
import re
import shutil
import subprocess
from typing import IO, Any

import msgspec

from racktel.api import Context, RacktelError, Signal, run_command, setting
from racktel.logs.follower import LogFollower
from racktel.logs.operators.entry import LogEntry, ReadFrom
from racktel.logs.operators.parsers import with_floats
from racktel.logs.parsing import Parsing, ParsingSettings
from racktel.logs.positions import SAVE_SECONDS, Positions
from racktel.logs.severity import SYSLOG

MAX_ENTRY_BYTES = 2 * 2**20
_READ_BYTES = 256 * 2**10
_BEGINNING = ""  # as a cursor
_CURSOR = re.compile(r"[a-z]=[0-9a-f]+(;[a-z]=[0-9a-f]+)*")
_SEVERITIES = {str(priority): severity for priority, severity in enumerate(SYSLOG)}
_ATTRIBUTES = {
    "CODE_FILE": "code.file.path", "CODE_FUNC": "code.function.name",
    "CODE_LINE": "code.line.number", "SYSLOG_FACILITY": "syslog.facility.code",
    "SYSLOG_IDENTIFIER": "syslog.identifier", "SYSLOG_PID": "syslog.pid",
    "SYSLOG_TIMESTAMP": "syslog.timestamp",
}  # fmt: skip
_RESOURCE = {
    "_HOSTNAME": "host.name", "_PID": "process.pid", "_EXE": "process.executable.path",
    "_CMDLINE": "process.command_line",
}  # fmt: skip
_NUMBERS = {"CODE_LINE", "SYSLOG_FACILITY", "SYSLOG_PID", "_PID"}


class JournaldSettings(ParsingSettings):
    directory: str = setting("Read the journal files in this folder.", default="")
    files: list[str] = setting("Or these files.", default=[])
    namespace: str = setting("Or this journal namespace.", default="")
    merge: bool = setting("Read other machines' journals too.", default=False)
    units: list[str] = setting("Only entries of these units.", default=[])
    identifiers: list[str] = setting("Only these syslog identifiers.", default=[])
    matches: list[dict[str, str]] = setting(
        "Only entries that have all the fields of one of these.", default=[]
    )
    priority: str = setting("The least severe to read, or a range.", default="info")
    grep: str = setting("Only messages that match this.", default="")
    dmesg: bool = setting("Only the kernel's log.", default=False)
    all: bool = setting("Keep fields over 4,096 bytes, which are otherwise null.", default=False)
    convert_message_bytes: bool = setting("Make a message of bytes text.", default=False)
    convert_to_semantic_conventions: bool = setting(
        "Make the message the body, and the other fields attributes.", default=False
    )
    include_log_record_original: bool = setting("Add `log.record.original`.", default=False)
    journalctl_path: str = setting("The program.", default="journalctl")
    root_path: str = setting("Run it with this as its root; needs root.", default="")

    def check(self) -> None:
        super().check()
        level = f"([0-7]|{'|'.join(name for _, name in SYSLOG)})"
        if not re.fullmatch(rf"{level}(\.\.{level})?", self.priority):
            raise ValueError("`priority` is a level such as `info` or `3`, or a range: `0..4`")
        for name in (name for match in self.matches for name in match):
            if not re.fullmatch("[A-Z_][A-Z0-9_]*", name):
                raise ValueError(f"`{name}` is not the name of a journal field, such as _UID")
        if self.root_path and not self.root_path[0] == self.journalctl_path[:1] == "/":
            raise ValueError("`root_path` and then `journalctl_path` must be absolute")
        if "\0" in "".join(self.command() + self.filters()):
            raise ValueError("an argument of journalctl cannot hold a NUL character")

    def command(self) -> list[str]:
        """Up to the choice of journal."""
        words = ["chroot", self.root_path] if self.root_path else []
        words += [self.journalctl_path, "--utc", "--output=json"]
        if self.directory:
            words.append(f"--directory={self.directory}")
        else:
            words += [f"--file={name}" for name in self.files]
        words += [f"--namespace={self.namespace}"] if self.namespace else []
        return words + ["--merge"] * self.merge

    def filters(self) -> list[str]:
        words = [f"--priority={self.priority}", *["--dmesg"] * self.dmesg, *["--all"] * self.all]
        words += [f"--unit={unit}" for unit in self.units]
        words += [f"--identifier={name}" for name in self.identifiers]
        words += [f"--grep={self.grep}"] if self.grep else []
        for place, match in enumerate(filter(None, self.matches)):
            words += ["+"] * bool(place) + [f"{key}={match[key]}" for key in sorted(match)]
        return words


class JournaldReceiver(LogFollower[JournaldSettings]):
    """Follows systemd's journal through `journalctl`.

    With `storage`, the cursor is saved once the entries before it are safe. See [Logs](logs.md).
    """

    def __init__(self, settings: JournaldSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._parsing = Parsing("journald", settings, self.stats)
        self._positions = Positions(self, settings.storage, str)
        self._safe: str | None = None
        self._read = _BEGINNING
        self._pieces = 0

    def validate(self) -> None:
        self._positions.storage()

    async def start(self) -> None:
        if not shutil.which(program := self.settings.command()[0]):
            raise RacktelError(f"`{program}` was not found; set `journalctl_path`")
        cursor = self._positions.load()
        if cursor is None and self.settings.start_at == "end" and not self._positions.is_damaged:
            cursor = await self._last_cursor()
        self._safe = cursor if cursor and _CURSOR.fullmatch(cursor) else _BEGINNING
        await self.close()
        await super().start()

    async def close(self) -> None:
        if self._safe is not None:
            await self._positions.save(self._safe)

    async def _last_cursor(self) -> str:
        """The end is fixed now, so that a kill before the first entry loses none."""
        command = [*self.settings.command(), "--lines=1", "--output-fields=PRIORITY"]
        done = await run_command(command, max_bytes=MAX_ENTRY_BYTES, seconds=60)
        if done.status:
            raise RacktelError(f"journalctl failed: {_said(done.stderr)}")
        found = re.search(r'"__CURSOR" *: *"([^"]+)"', done.stdout)
        return found[1] if found else _BEGINNING

    async def follow(self) -> None:
        self._parsing.released(everything=True)  # after an error; they are read again
        self._read = self._safe or _BEGINNING
        # Not --after-cursor: with a filter, systemd before 255 then skips an entry too many.
        start = [f"--cursor={self._read}"] if self._read else []
        settings = self.settings
        command = [*settings.command(), "--follow", "--no-tail", *start, *settings.filters()]
        # Not asyncio's subprocess: uvloop's forks, which crashes under grpcio.
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
        )
        assert process.stdout and process.stderr
        complaints = asyncio.create_task(self._report(process.stderr))
        try:
            await self._consume(process.stdout)
            await self._make_safe([], everything=True)
            if not self.stopping:
                await asyncio.wait([complaints], timeout=1)
                said = complaints.result() if complaints.done() else ""
                raise RacktelError(f"journalctl ended: {said}".removesuffix(": "))
        finally:
            complaints.cancel()
            process.kill()
            process.stdout.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.2)

    async def _report(self, stderr: IO[bytes]) -> str:
        """Such as the hint that this user sees only its own entries. Returns the last."""
        reader, text = asyncio.StreamReader(), ""
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), stderr
        )
        try:
            while piece := await reader.read(4096):
                text = _said(piece.decode(errors="replace"))
                self.stats.error("journalctl", f"journalctl says: {text}")
        finally:
            transport.close()
        return text

    async def _consume(self, stdout: IO[bytes]) -> None:
        descriptor, rest, is_skipping = stdout.fileno(), b"", False
        os.set_blocking(descriptor, False)
        while not self.stopping:
            piece = _available(descriptor)
            if piece is None:
                await self._make_safe([])
                await self.until_readable(descriptor, SAVE_SECONDS)
                continue
            if not piece:
                return
            *lines, rest = (rest + piece).split(b"\n")
            if is_skipping and lines:
                del lines[0]
                is_skipping = False
            if len(rest) > MAX_ENTRY_BYTES:
                if not is_skipping:
                    self.stats.drop("too_large", Signal.LOGS, 1, "an entry is over 2 MiB")
                rest, is_skipping = b"", True
            self._pieces += 1
            start = ReadFrom(self, self._pieces, self._read)
            await self._make_safe([e for line in lines if (e := self._entry(line, start))])
            await asyncio.sleep(0)

    async def _make_safe(self, entries: list[LogEntry], everything: bool = False) -> None:
        await self.hand_on(self._parsing.batches(entries) + self._parsing.released(everything))
        held = self._parsing.chain.held().get(self)
        self._safe = held.position if held else self._read
        if self._positions.is_due:
            await self.close()

    def _entry(self, line: bytes, start: ReadFrom) -> LogEntry | None:
        try:
            fields = msgspec.json.decode(text := line.decode(errors="replace"))
            cursor, microseconds = fields["__CURSOR"], int(fields.pop("__REALTIME_TIMESTAMP"))
            if not _CURSOR.fullmatch(cursor):
                raise ValueError
        except (ValueError, LookupError, TypeError, RecursionError):
            if line.strip() and not line.startswith(b"-- "):  # as in "-- No entries --"
                self.stats.drop("malformed", Signal.LOGS, 1, "journalctl printed no entry")
            return None
        if cursor == self._read:
            return None
        self._read, settings = cursor, self.settings
        if settings.convert_message_bytes and type(message := fields.get("MESSAGE")) is list:
            with contextlib.suppress(TypeError, ValueError):  # a field given twice is a list too
                fields["MESSAGE"] = bytes(message).decode(errors="replace")
        entry = LogEntry(
            with_floats(fields), self._parsing.attributes, self._parsing.resource, start
        )
        entry.time_ns = microseconds * 1000
        if settings.convert_to_semantic_conventions:
            _convert(entry, fields)
        if settings.include_log_record_original:
            entry.attributes = entry.attributes | {"log.record.original": text.strip()}
        return entry


def _said(stderr: str) -> str:
    text = " ".join(stderr.split())[:500]
    is_denied = re.search("[Pp]ermission|systemd-journal", text)
    return f"{text} (systemd: the drop-in journal.conf)" if is_denied else text


def _available(descriptor: int) -> bytes | None:
    """What the pipe holds, which can be more than one read gives. None if nothing yet."""
    data = b""
    try:
        while len(data) < _READ_BYTES and (piece := os.read(descriptor, _READ_BYTES)):
            data += piece
    except BlockingIOError:
        return data or None
    return data


def _convert(entry: LogEntry, fields: dict[str, Any]) -> None:
    entry.body = fields.pop("MESSAGE", None)
    entry.severity = _SEVERITIES.get(str(fields.pop("PRIORITY", "")))
    attributes, resource = dict(entry.attributes), dict(entry.resource)
    for key, value in fields.items():
        if key in _NUMBERS and type(value) is str and re.fullmatch("[+-]?[0-9]{1,18}", value):
            value = int(value)
        is_fit = key not in _NUMBERS or type(value) is int
        if key in _RESOURCE and is_fit:
            resource[_RESOURCE[key]] = value
        else:
            attributes[is_fit and _ATTRIBUTES.get(key) or f"journald.{key}"] = value
    if (path := resource.get("process.executable.path")) and type(path) is str:
        resource["process.executable.name"] = os.path.basename(path)
    entry.attributes, entry.resource = attributes, resource
