"""Reads /proc, /sys and cgroups with few system calls. Parsing is left to each source."""

import os
import re
import resource
from typing import TypeAlias

from racktel.errors import TooLarge

AnyPath: TypeAlias = str | os.PathLike[str]

MAX_FILE_BYTES = 64 * 2**20

_FLAGS = os.O_RDONLY | os.O_NONBLOCK
_PIECE = 2**16
# The kernel hands a table over a page at a time, so only half a page proves that it has ended.
_SURELY_ALL = 2048
_NUMBER = re.compile(rb"\s*-?[0-9]{1,20}\s*")


def read_once(path: AnyPath) -> bytes:
    """The whole file. Raises OSError or TooLarge."""
    descriptor = os.open(path, _FLAGS)
    try:
        return _read_to_end(descriptor, 0, path)
    finally:
        os.close(descriptor)


def read_start(path: AnyPath, limit: int = 2**20) -> bytes:
    """Empty if it cannot be read: processes, cgroups and devices go at any moment."""
    try:
        with open(path, "rb", opener=lambda name, _: os.open(name, _FLAGS)) as file:
            return file.read(limit) or b""
    except OSError:
        return b""


def text(path: AnyPath) -> str:
    """Without the white space around it; empty if it cannot be read."""
    return read_start(path).decode(errors="replace").strip()


def number(path: AnyPath) -> int | None:
    content = read_start(path, 64)
    return int(content) if _NUMBER.fullmatch(content) else None


def decoded(raw: bytes) -> str:
    """For names, which must stay different from each other even if they are not UTF-8."""
    return raw.decode(errors="backslashreplace")


def names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def numbered(folder: str, prefix: str) -> list[str]:
    """The numbers of entries such as cpu0 and cpu12, in order. They can have gaps."""
    found = (re.fullmatch(f"{prefix}([0-9]+)", name) for name in names(folder))
    return sorted((match[1] for match in found if match), key=int)


class KernelFile:
    """Stays open: opening a file in /proc costs more than reading most of them."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor = -1
        self._is_live = False

    def read(self) -> bytes:
        try:
            if self._descriptor < 0:
                self._descriptor = os.open(self.path, _FLAGS)
                # An ordinary file, as in a captured tree, may be replaced under us.
                self._is_live = os.fstat(self._descriptor).st_size == 0
            content = os.pread(self._descriptor, _PIECE, 0)
            if len(content) >= _SURELY_ALL:
                content += _read_to_end(self._descriptor, len(content), self.path)
        except (OSError, TooLarge):
            self.close()
            raise
        if not (self._is_live and content):
            self.close()
        return content

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1


class OpenFiles:
    """Many files that stay open. It takes at most a sixteenth of what the process may open."""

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
        return read_once(path) if descriptor is None else _read_to_end(descriptor, 0, path)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


def _read_to_end(descriptor: int, offset: int, path: AnyPath) -> bytes:
    pieces = []
    while piece := os.pread(descriptor, _PIECE, offset):
        pieces.append(piece)
        offset += len(piece)
        if offset > MAX_FILE_BYTES:
            raise TooLarge(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes")
    return b"".join(pieces)
