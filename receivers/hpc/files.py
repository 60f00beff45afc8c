"""Reads kernel files cheaply: opening one costs several times more than reading it again."""

import os
import re
import resource

from racktel.errors import TooLarge

MAX_FILE_BYTES = 16 * 2**20
_FLAGS = os.O_RDONLY | os.O_NONBLOCK


def read_all(descriptor: int) -> bytes:
    """The kernel gives a long table a page at a time, so a short read is not its end."""
    pieces, size = [], 0
    while piece := os.pread(descriptor, 2**15, size):
        pieces.append(piece)
        size += len(piece)
        if size > MAX_FILE_BYTES:
            raise TooLarge(f"a file is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    return b"".join(pieces)


def read_once(path: str) -> bytes:
    descriptor = os.open(path, _FLAGS)
    try:
        return read_all(descriptor)
    finally:
        os.close(descriptor)


def text(path: str) -> str:
    """Empty if it cannot be read."""
    try:
        return read_once(path).decode(errors="replace").strip()
    except OSError:
        return ""


def number(path: str) -> int | None:
    try:
        return int(read_once(path))
    except (OSError, ValueError):
        return None


def names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def numbered(folder: str, prefix: str) -> list[str]:
    """The numbers of entries such as cpu0 and cpu12, in order. They can have gaps."""
    found = (re.fullmatch(f"{prefix}([0-9]+)", name) for name in names(folder))
    return sorted((match[1] for match in found if match), key=int)


class OpenFiles:
    """The descriptors of one part. It takes at most a sixteenth of what the process may open."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}
        self._most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16

    def keep(self, path: str) -> int | None:
        """The file's descriptor, or None if there is no room for it."""
        if path not in self._descriptors and len(self._descriptors) < self._most:
            self._descriptors[path] = os.open(path, _FLAGS)
        return self._descriptors.get(path)

    def read(self, path: str) -> bytes:
        descriptor = self.keep(path)
        return read_once(path) if descriptor is None else read_all(descriptor)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
