"""Reads the kernel's files with as few system calls as it can."""

import os

from racktel.errors import TooLarge

MAX_FILE_BYTES = 64 * 2**20
IFF_UP, IFF_LOOPBACK = 0x1, 0x8

_PIECE = 2**16
# The kernel hands a table over a page at a time, so only half a page proves that it has ended.
_SURELY_ALL = 2048


class KernelFile:
    """Stays open: opening a file in /proc costs more than reading most of them."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor = -1
        self._is_live = False

    def read(self) -> bytes:
        try:
            if self._descriptor < 0:
                self._descriptor = os.open(self.path, os.O_RDONLY | os.O_CLOEXEC)
                # An ordinary file, as in a captured tree, may be replaced under us.
                self._is_live = os.fstat(self._descriptor).st_size == 0
            content = os.pread(self._descriptor, _PIECE, 0)
            if len(content) >= _SURELY_ALL:
                content = self._with_rest(content)
        except (OSError, TooLarge):
            self.close()
            raise
        if not (self._is_live and content):
            self.close()
        return content

    def _with_rest(self, start: bytes) -> bytes:
        pieces, size = [start], len(start)
        while piece := os.pread(self._descriptor, _PIECE, size):
            pieces.append(piece)
            size += len(piece)
            if size > MAX_FILE_BYTES:
                raise TooLarge(f"{self.path} is over the limit of {MAX_FILE_BYTES:,} bytes")
        return b"".join(pieces)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1


def read_once(path: str) -> bytes:
    file = KernelFile(path)
    try:
        return file.read()
    finally:
        file.close()


def text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


def is_up_and_not_loopback(sys_class_net: str, name: str) -> bool:
    try:
        flags = int(read_once(f"{sys_class_net}/{name}/flags"), 16)
    except (OSError, ValueError):  # /sys may be of another network namespace
        return name != "lo"
    return flags & (IFF_UP | IFF_LOOPBACK) == IFF_UP
