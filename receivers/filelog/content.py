"""An open log file, plain or gzip."""

import gzip
import os
import re
import stat
import zlib

_GZIP_MAGIC = b"\x1f\x8b"
_OTHER_ARCHIVE = re.compile(rb"\xfd7zXZ\0|BZh[1-9]1AY&SY|\x28\xb5\x2f\xfd")  # xz, bzip2, zstd


class LogFile:
    """Calls block, and raise OSError."""

    def __init__(self, path: str, *, unpack: bool, follow_link: bool = True) -> None:
        # Without O_NONBLOCK, a pipe put in the file's place would never open.
        flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | (0 if follow_link else os.O_NOFOLLOW)
        self._file = open(os.open(path, flags), "rb", buffering=0)
        self.is_other_archive, self._is_undecided = False, unpack
        self._unpacked: gzip.GzipFile | None = None
        self._window = 0, b""  # gzip can only go back by starting again
        try:
            self.status = os.fstat(self._file.fileno())
            if not stat.S_ISREG(self.status.st_mode):
                raise OSError(0, "it is not a regular file")
            self._decide()
        except OSError:
            self._file.close()
            raise

    def _decide(self) -> bool:
        """Whether its kind is known: an empty file may yet become an archive."""
        if self._is_undecided:
            magic = os.pread(self._file.fileno(), 10, 0)
            self._is_undecided = magic in (b"", _GZIP_MAGIC[:1])
            self.is_other_archive = bool(_OTHER_ARCHIVE.match(magic))
            if magic.startswith(_GZIP_MAGIC):
                self._unpacked = gzip.GzipFile(fileobj=self._file)
        return not self._is_undecided

    @property
    def is_packed(self) -> bool:
        return self._unpacked is not None

    def refresh(self) -> os.stat_result:
        self.status = os.fstat(self._file.fileno())
        return self.status

    def read(self, offset: int, size: int) -> bytes:
        """Raises EOFError for a gzip file that is still being written."""
        if not self._decide():
            return b""
        if self._unpacked is None:
            return os.pread(self._file.fileno(), size, offset)
        start, kept = self._window
        try:
            if start <= offset <= start + len(kept):
                kept = kept[offset - start :]
            elif self._unpacked.seek(offset) == offset:
                kept = b""
            else:
                self._window = self._unpacked.tell(), b""
                return b""
            kept += self._unpacked.read(max(size - len(kept), 0))
        except (EOFError, OSError, zlib.error) as error:
            self._file.seek(0)
            self._unpacked, self._window = gzip.GzipFile(fileobj=self._file), (0, b"")
            if isinstance(error, EOFError):
                raise
            raise OSError(0, "it is not valid gzip") from None
        self._window = offset, kept
        return kept[:size]

    def start_of_text(self) -> int:
        """After a copy and truncate, a writer that does not append leaves a hole of NULs."""
        if self.is_packed or self.read(0, 8) != bytes(8):
            return 0
        try:
            offset = os.lseek(self._file.fileno(), 0, os.SEEK_DATA)
        except OSError:
            return 0
        block = self.read(offset, 2**20)
        return offset + len(block) - len(block.lstrip(b"\0"))

    def close(self) -> None:
        self._file.close()
