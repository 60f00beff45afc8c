"""The lock on a storage folder, and the socket by which `racktel queue` reaches its holder."""

import contextlib
import errno
import fcntl
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from racktel.errors import RacktelError

LOCK_NAME = "racktel.lock"
SOCKET_NAME = "racktel.sock"
MAX_MESSAGE_BYTES = 2**16


def try_lock(folder: Path) -> int | None:
    """A descriptor that holds the lock until it is closed, or None if someone else has it."""
    descriptor = os.open(folder / LOCK_NAME, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return None
        raise
    with contextlib.suppress(OSError):  # only for messages, and the disk may be full
        os.pwrite(
            descriptor, f"process {os.getpid()} on {socket.gethostname()}".ljust(99).encode(), 0
        )
    return descriptor


def is_locked(folder: Path) -> bool:
    with (folder / LOCK_NAME).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def lock_holder(folder: Path) -> str:
    with contextlib.suppress(OSError), (folder / LOCK_NAME).open(errors="replace") as file:
        if (holder := file.read(99).strip()) and holder.isprintable():
            return holder
    return "another process"


@contextlib.contextmanager
def socket_address(folder: Path) -> Iterator[str]:
    """A short name for the socket, since an address has room for only 107 bytes."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET_NAME}"
    finally:
        os.close(descriptor)


def ask(folder: Path, request: dict[str, Any]) -> Any:
    """The running collector's answer. Raises RacktelError."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, socket_address(folder) as address:
            connection.settimeout(300)
            connection.connect(address)
            connection.sendall(json.dumps(request).encode() + b"\n")
            with connection.makefile("rb") as replies:
                reply = json.loads(replies.readline(MAX_MESSAGE_BYTES))
    except (OSError, ValueError):
        raise RacktelError(
            f"{folder} is in use by {lock_holder(folder)}, which does not answer; "
            "try again, or stop it first"
        ) from None
    if "error" in reply:
        raise RacktelError(reply["error"])
    return reply["result"]
