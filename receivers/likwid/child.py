"""Keeps the one process in which liblikwid runs, and replaces it when it crashes or grows."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from racktel.api import Absent, RacktelError

from .settings import CollectorSettings

MAX_GROWTH_BYTES = 128 * 2**20
_MAX_REPLY_BYTES = 64 * 2**20
_EXIT_SECONDS = 3


class LikwidFailed(RacktelError):
    """A call failed or the process died. The next measurement has a new process."""


def summary(printed: str) -> str:
    """The library's first few distinct lines; it repeats them for each CPU."""
    printed = re.sub(r"ERROR - \[\S+\]", "", printed)
    lines = dict.fromkeys(" ".join(line.split()) for line in printed.splitlines() if line.strip())
    return " ".join(list(lines)[:3])[:400]


class Child:
    def __init__(self, settings: CollectorSettings) -> None:
        self._settings = settings
        self._process: subprocess.Popen[bytes] | None = None
        self._machine: dict[str, Any] = {}

    async def machine(self) -> dict[str, Any]:
        """Start it if need be. Returns its `threads`, `architecture`, `clock_hz` and `library`."""
        if self._process is not None and self._process.poll() is None:
            return self._machine
        settings = self._settings
        folders = settings.accessdaemon_path, os.environ.get("PATH"), "/usr/sbin"
        environment = os.environ | {"PATH": ":".join(filter(None, folders))}
        if settings.force_overwrite:
            environment["LIKWID_FORCE"] = "1"
        await self.close()
        ours, theirs = socket.socketpair()
        self._reader, self._writer = await asyncio.open_unix_connection(
            sock=ours, limit=_MAX_REPLY_BYTES
        )
        with theirs:  # not through the loop: uvloop forks, which crashes gRPC
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", Path(__file__).with_name("worker.py")],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                env=environment,
                start_new_session=True,  # so that Ctrl-C leaves it time to free the counters
            )
        usual = ["liblikwid.so", "liblikwid.so.5"]
        # cc-metric-collector's usual name is a link that only the development package has.
        given = settings.liblikwid_path not in ("", *usual)
        self._machine = await self._ask(
            libraries=[settings.liblikwid_path] if given else usual,
            access_mode=settings.access_mode,
            lock=settings.lockfile_path,
        )
        if reason := self._machine.get("missing"):
            await self.close()
            if given:
                raise RacktelError(f"cannot load `liblikwid_path`: {reason}")
            raise Absent(f"LIKWID is not installed: {reason}")
        return self._machine

    async def measure(self, events: str, count: int, seconds: float) -> dict[str, Any]:
        """Returns `counters`, their `counts`, `seconds` and `printed`; or `abandoned`."""
        reply = await self._ask(events=events, count=count, seconds=seconds)
        if reply["resident_bytes"] > self._machine["resident_bytes"] + MAX_GROWTH_BYTES:
            await self.close()
        return reply

    async def _ask(self, **request: object) -> dict[str, Any]:
        process = self._process
        assert process
        try:
            self._writer.write(json.dumps(request).encode() + b"\n")
            line = await self._reader.readline()
        except ConnectionError:
            line = b""
        except BaseException:  # also a timeout: the late answer must not meet the next question
            await self.close()
            raise
        if not line.endswith(b"\n"):
            await self.close()
            code = process.returncode or 0
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise LikwidFailed(f"LIKWID's process ended ({how})")
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            await self.close()  # the library does not recover from all its failures
            raise LikwidFailed(f"{reply['error']}: {summary(reply['printed'])}".removesuffix(": "))
        return reply

    async def close(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        self._writer.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        try:
            while process.poll() is None and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
        finally:
            process.kill()  # it does nothing to one that has ended
