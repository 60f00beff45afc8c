"""Runs another program, with limits on its time and its output."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

from racktel.errors import TooLarge


class Finished(NamedTuple):
    status: int
    stdout: str
    stderr: str


async def run_command(
    arguments: Sequence[str],
    *,
    max_bytes: int,
    seconds: float | None = None,
    environment: Mapping[str, str] | None = None,
) -> Finished:
    """Raises TimeoutError, TooLarge or OSError. Then, or if cancelled, it kills what it began."""
    # Not asyncio's subprocess: uvloop's forks, which crashes under grpcio.
    process = subprocess.Popen(
        arguments,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    assert process.stdout and process.stderr
    reads = [asyncio.create_task(_read(s, max_bytes)) for s in (process.stdout, process.stderr)]
    try:
        async with asyncio.timeout(seconds):
            stdout, stderr = await asyncio.gather(*reads)
            while process.poll() is None:
                await asyncio.sleep(0.005)
        return Finished(process.returncode, stdout, stderr)
    finally:
        if process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the kernel
                process.wait(0.02)
        for read in reads:
            read.cancel()


async def _read(stream: IO[bytes], max_bytes: int) -> str:
    reader, output = asyncio.StreamReader(), bytearray()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), stream
    )
    try:
        while piece := await reader.read(2**16):
            output += piece
            if len(output) > max_bytes:
                raise TooLarge(f"it printed more than {max_bytes:,} bytes")
    finally:
        transport.close()
    return output.decode(errors="replace")
