"""One file's content as it is followed: how to recognise it, and how far it has been read."""

import os
import zlib
from dataclasses import dataclass, field
from typing import Any

import msgspec

from .content import LogFile

CHECKED_BYTES = 256

Inode = tuple[int, int]


class FileMark(msgspec.Struct, frozen=True):
    """A place in a file. Checksums stand for the text, so that no log is copied into the state."""

    offset: int = 0
    check: int = 0  # of the bytes just before
    records: int = 0
    skipping: bool = False
    is_end: bool = False  # of an archive that is passed over

    @property
    def checked(self) -> int:
        return min(self.offset, CHECKED_BYTES)


class SavedTail(msgspec.Struct):
    path: bytes  # a name need not be UTF-8
    inode: Inode
    head_size: int
    head_check: int
    modified_ns: int
    mark: FileMark
    is_retired: bool = False


@dataclass(eq=False, slots=True)
class Tail:
    path: str  # the name that `include` matched, which records bear
    inode: Inode
    location: str = ""  # where the content is now; after a rotation it can differ
    head: bytes = b""  # empty if it was restored and has not been found yet
    head_size: int = 0
    head_check: int = 0
    read: FileMark = FileMark()
    safe: FileMark = FileMark()
    file: LogFile | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    size: int = -1
    modified_ns: int = 0
    changed_at: float = 0.0  # monotonic, as are the next two
    served_at: float = 0.0
    is_matched: bool = True
    is_suspect: bool = False  # a read found other content than before
    has_more: bool = True
    has_unfinished: bool = False  # the last read ended within a record
    needs_long_read: bool = False

    def note(self, status: os.stat_result, now: float) -> None:
        self.size, self.modified_ns = status.st_size, status.st_mtime_ns
        self.changed_at, self.has_more, self.is_suspect = now, True, False

    def is_as_noted(self, status: os.stat_result) -> bool:
        is_same = (self.size, self.modified_ns) == (status.st_size, status.st_mtime_ns)
        return is_same and not self.is_suspect

    def set_head(self, head: bytes) -> None:
        self.head, self.head_size, self.head_check = head, len(head), zlib.crc32(head)

    def begins(self, head: bytes) -> bool:
        """Whether a file with these first bytes starts as this content did."""
        return zlib.crc32(head[: self.head_size]) == self.head_check

    def continues_in(self, file: LogFile) -> bool:
        """Whether what was read last is there too, at the same place."""
        mark = self.read
        before = file.read(mark.offset - mark.checked, mark.checked)
        return len(before) == mark.checked and zlib.crc32(before) == mark.check

    def move_to(self, file: LogFile, offset: int) -> None:
        checked = min(offset, CHECKED_BYTES)
        check = zlib.crc32(file.read(offset - checked, checked))
        self.read = FileMark(offset, check, self.read.records)

    def close(self) -> None:
        if self.file:
            self.file.close()
            self.file = None

    def saved(self, is_retired: bool) -> SavedTail:
        return SavedTail(
            os.fsencode(self.path),
            self.inode,
            self.head_size,
            self.head_check,
            self.modified_ns,
            self.safe,
            is_retired,
        )

    @staticmethod
    def restored(saved: SavedTail) -> "Tail":
        return Tail(
            os.fsdecode(saved.path),
            saved.inode,
            head_size=saved.head_size,
            head_check=saved.head_check,
            modified_ns=saved.modified_ns,
            read=saved.mark,
            safe=saved.mark,
        )


def inode_of(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino
