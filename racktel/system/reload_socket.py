"""Asks a running collector to reload, and brings back how it went, which a signal cannot."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from racktel.errors import RacktelError

_MAX_MESSAGE_BYTES = 4 * 2**20
_REQUEST_SECONDS = 5

# Takes the variables that a new start would have, if known. Returns the error, or "".
Reloader = Callable[[Mapping[str, str] | None], Awaitable[str]]


def socket_path() -> Path | None:
    """In the unit's RuntimeDirectory=, which only the service's user and root can enter."""
    folder = os.environ.get("RUNTIME_DIRECTORY", "").split(":")[0]
    return Path(folder, "reload.sock") if folder else None


async def serve_reloads(path: Path, reload: Reloader) -> asyncio.Server:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, LookupError):
            request = json.loads(await asyncio.wait_for(reader.readline(), _REQUEST_SECONDS))
            writer.write(json.dumps({"error": await reload(request["variables"])}).encode() + b"\n")
            await writer.drain()

    server = await asyncio.start_unix_server(answer, path, limit=_MAX_MESSAGE_BYTES)
    path.chmod(0o600)
    return server


def request_reload(path: Path, variables: Mapping[str, str] | None, seconds: float) -> None:
    """Returns once the new configuration runs. Raises RacktelError."""
    try:
        with socket.socket(socket.AF_UNIX) as channel, channel.makefile("rb") as replies:
            channel.settimeout(seconds)
            channel.connect(str(path))
            channel.sendall(json.dumps({"variables": variables}).encode() + b"\n")
            error = json.loads(replies.readline(_MAX_MESSAGE_BYTES))["error"]
    except TimeoutError:
        raise RacktelError(f"the reload has not ended after {seconds:g}s") from None
    except OSError as failure:
        raise RacktelError(f"cannot reach the service at {path}: {failure.strerror}") from None
    except ValueError:
        raise RacktelError("the service stopped during the reload; see its log") from None
    if error:
        raise RacktelError(f"reload failed; the old configuration runs on: {error}")
