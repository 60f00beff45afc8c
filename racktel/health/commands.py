"""Runs DAOS's commands with a limit on time and output, and reads their JSON envelope."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import time
from typing import IO, Any, NamedTuple

from racktel.health.finding import number, text

MAX_OUTPUT_BYTES = 32 * 2**20
MISC = -1025  # DAOS's code for an error that has none
# Ours. DAOS's are negative.
HUNG, UNREADABLE, UNSUPPORTED, NOT_RUN = 1, 2, 3, 4

_AT_ONCE = 8
_CODE = re.compile(r"DER_[A-Z_]+\((-[0-9]{4})\)")
_UNKNOWN_COMMAND = re.compile(r"unknown (command|flag)", re.IGNORECASE)


class Answer(NamedTuple):
    command: str
    status: int  # 0 is success
    error: str = ""
    response: Any = None
    stdout: str = ""
    stderr: str = ""


def status_in(message: str) -> int:
    found = _CODE.search(message)
    return int(found[1]) if found else 0


class Commands:
    """All of them end by one deadline."""

    def __init__(self, seconds: float) -> None:
        self._ends = time.monotonic() + seconds
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def json(self, *arguments: str, share: float = 1.0) -> Answer:
        answer = await self.run(*arguments, "--json", share=share)
        if answer.status in (HUNG, NOT_RUN):
            return answer
        envelope = _envelope(answer.stdout)
        if envelope is None:
            error = answer.error or f"it printed no JSON: {answer.stdout.strip()[:200]!r}"
            status = answer.status or UNREADABLE
        else:
            error = text(envelope.get("error"))
            status = int(number(envelope.get("status"))) or (MISC if error else 0)
            answer = answer._replace(response=envelope.get("response"))
        if status and _UNKNOWN_COMMAND.search(error):
            status = UNSUPPORTED
        return answer._replace(status=status, error=error)

    async def run(self, *arguments: str, share: float = 1.0) -> Answer:
        """`share` is of the time left, so that what depends on this command still gets some."""
        command = shlex.join(arguments)
        async with self._slots:
            seconds = (self._ends - time.monotonic()) * share
            if seconds <= 0.05:
                return Answer(command, NOT_RUN, "there was no time left to run it")
            try:
                code, stdout, stderr = await _run(arguments, seconds)
            except TimeoutError:
                return Answer(command, HUNG, f"no answer within {seconds:.1f}s")
            except (OSError, ValueError) as error:
                return Answer(command, UNREADABLE, str(error))
        if not code:
            return Answer(command, 0, "", None, stdout, stderr)
        said = stderr.strip()[-500:] or f"exit status {code}"
        return Answer(command, status_in(said) or UNREADABLE, said, None, stdout, stderr)


def _envelope(stdout: str) -> dict[str, Any] | None:
    """Libraries sometimes print to stdout before it."""
    start = re.search(r"^\ufeff?\s?(\{)", stdout, re.MULTILINE)
    try:
        found = json.JSONDecoder().raw_decode(stdout, start.start(1))[0] if start else {}
    except (ValueError, RecursionError):
        return None
    return found if "status" in found or "response" in found else None


async def _run(arguments: tuple[str, ...], seconds: float) -> tuple[int, str, str]:
    # Not asyncio's subprocess: uvloop's forks, which crashes under grpcio.
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        arguments, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
    )
    assert process.stdout and process.stderr
    reads = [asyncio.create_task(_read(stream)) for stream in (process.stdout, process.stderr)]
    try:
        async with asyncio.timeout(seconds):
            stdout, stderr = await asyncio.gather(*reads)
            while process.poll() is None:
                await asyncio.sleep(0.005)
        return process.returncode, stdout, stderr
    finally:
        if process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the kernel
                process.wait(0.02)
        for read in reads:
            read.cancel()


async def _read(stream: IO[bytes]) -> str:
    reader, output = asyncio.StreamReader(), bytearray()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), stream
    )
    try:
        while piece := await reader.read(2**16):
            output += piece
            if len(output) > MAX_OUTPUT_BYTES:
                raise ValueError(f"it printed more than {MAX_OUTPUT_BYTES:,} bytes")
    finally:
        transport.close()
    return output.decode(errors="replace")
