"""An append-only log of records in segment files. It blocks, and belongs to one thread.

- A record is synced before `append` returns, and no synced byte is written again.
- Each record has checksums and says where it stands, so reading resumes right after damage.
- The ledger holds the head (delivered up to here) and the tail (synced up to here). It is written
  after the data, so it can lag but never lead. A lagging head repeats data; a tail beyond the
  data proves a loss. The log opens without it.
"""

import contextlib
import errno
import os
import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from racktel.engine.delivery.records import (
    HEADER_BYTES,
    RECORD_MAGIC,
    Mark,
    Payload,
    QueueRecord,
    RecordHeader,
    decode_ledger,
    encode_ledger,
)
from racktel.errors import RacktelError
from racktel.system.state_files import is_at, make_folder, sync_folder, write_atomically

MAX_SEGMENT_BYTES = 8 * 2**20
_SEGMENT_NAME = re.compile(r"([0-9a-f]{15,16})-([0-9a-f]{1,15})-([0-9a-f]{1,15})\.seg")
_READ_BUFFER = 2**18
_BLOCK = 4096
_HOLDERS, _SENDERS, _LEFTOVERS = "holders", "senders", "leftovers"
_MAX_HINT_BYTES = 2**24


class SegmentLog:
    """Making one only reads, so it is safe beside a running collector. Writers call `recover`."""

    def __init__(self, folder: Path, segment_bytes: int = MAX_SEGMENT_BYTES) -> None:
        self.folder = folder
        self.problems: list[str] = []  # damage that was seen while opening
        self.segment_bytes = segment_bytes
        self.check_place: Callable[[], None] = lambda: None  # before a new file; raises OSError
        self._active = self._ledger = -1
        ledger = self.read_ledger()
        self._segments = self._list_segments()
        first = self._segments[0] if self._segments else Mark()
        self.head, self.tail = ledger or (first, first)
        if ledger is None and self._segments:
            self.problems.append(
                f"{folder / 'ledger'} is missing or damaged: delivered data may be sent again, "
                "and a loss at the end of the queue cannot be counted"
            )
        self._check_lengths()
        found = self._find_end()
        if found < self.tail and self.head < self.tail:
            lost = self.tail.minus(max(found, self.head))
            self.problems.append(
                f"{folder} is truncated or damaged: its last {lost.batches:,} batches "
                f"({lost.items:,} items) are lost"
            )
        self.tail = max(self.tail, found)

    def read_ledger(self) -> tuple[Mark, Mark] | None:
        try:
            with (self.folder / "ledger").open("rb") as file:
                return decode_ledger(file.read(_BLOCK))
        except RacktelError as error:
            raise RacktelError(f"cannot open the queue in {self.folder}: {error}") from None
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EIO):
                return None
            raise

    def read_holders(self) -> bytes:
        return self._read_hint(_HOLDERS)

    def read_senders(self) -> bytes:
        return self._read_hint(_SENDERS)

    def _read_hint(self, name: str) -> bytes:
        try:
            with (self.folder / name).open("rb") as file:
                return file.read(_MAX_HINT_BYTES)
        except OSError:
            return b""

    def read_leftovers(self) -> bytes:
        return self._read_hint(_LEFTOVERS)

    def write_holders(self, content: bytes) -> None:
        self._write_hint(_HOLDERS, content)

    def write_leftovers(self, content: bytes) -> None:
        self._write_hint(_LEFTOVERS, content)

    def _write_hint(self, name: str, content: bytes) -> None:
        """No data depends on it, so it is not synced and may fail. A kill never finds it empty."""
        with contextlib.suppress(OSError):
            flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
            with open(os.open(self.folder / name, flags, 0o600), "wb") as file:
                file.write(content)
                file.truncate()

    def write_senders(self, content: bytes, is_whole: bool) -> None:
        """Their order depends on it, so it is synced. Raises OSError."""
        self.check_place()
        make_folder(self.folder)
        if is_whole:
            write_atomically(self.folder / _SENDERS, content, mode=0o600)
            return
        # A file that was deleted stays so until it is written whole, or it would pass for sound.
        flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW
        with open(os.open(self.folder / _SENDERS, flags), "wb") as file:
            file.write(content)
            file.flush()
            os.fdatasync(file.fileno())

    def _list_segments(self) -> list[Mark]:
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        matches = filter(None, map(_SEGMENT_NAME.fullmatch, names))
        return sorted(Mark(*(int(part, 16) for part in match.groups())) for match in matches)

    def _path(self, segment: Mark) -> Path:
        return self.folder / "{:016x}-{:x}-{:x}.seg".format(*segment)

    def _stored_end(self, segment: Mark) -> int:
        try:
            return segment.offset + self._path(segment).stat().st_size
        except FileNotFoundError:
            return segment.offset

    def _check_lengths(self) -> None:
        """Finds a cut or missing file now. Other damage shows when its record is read."""
        reached = self.head.offset
        for segment in self._segments:
            if reached < segment.offset:
                self.problems.append(
                    f"{self.folder} is truncated or lacks a file: {segment.offset - reached:,} "
                    f"bytes before {self._path(segment).name} are lost"
                )
            reached = max(reached, self._stored_end(segment))

    def _find_end(self) -> Mark:
        if not self._segments:
            return Mark()
        end = last = self._segments[-1]
        if self._stored_end(last) == self.tail.offset:
            return self.tail
        for record in self._segment_records(last, last.offset, 2**64):
            if record.payload.intact:
                end = record.end
        return end

    def recover(self) -> None:
        """Cut off what a crash left half written, and sync what it left unsynced."""
        if not self._segments:
            return
        path, length = self._path(self._segments[-1]), self.tail.offset - self._segments[-1].offset
        try:
            with path.open("r+b") as file:
                if (extra := os.fstat(file.fileno()).st_size - length) > 0:
                    self.problems.append(
                        f"{path} ends in {extra:,} bytes that are no whole record, "
                        "as after a crash during a write; they are discarded"
                    )
                    file.truncate(length)
                os.fdatasync(file.fileno())
            self._write_ledger()
        except OSError as error:
            self.problems.append(f"cannot write in {self.folder}: {error.strerror}")

    @property
    def waiting(self) -> Mark:
        return self.tail.minus(self.head)

    def append(self, payloads: Sequence[Payload]) -> list[QueueRecord]:
        """All of them, with one sync, or none. Raises OSError."""
        records, end = [], self.tail
        for payload in payloads:
            records.append(QueueRecord(end, payload))
            end = end.plus(payload.extent)
        try:
            self._prepare_segment()
            rest = memoryview(b"".join(record.encode() for record in records))
            while rest:
                rest = rest[os.write(self._active, rest) :]
            os.fdatasync(self._active)
            if not is_at(self._active, self._active_path):
                raise OSError(errno.ESTALE, "its folder was moved or deleted")
        except OSError:
            # After a failed sync the file's cached pages cannot be trusted, so it is left for good.
            if self._active >= 0:
                with contextlib.suppress(OSError):
                    os.ftruncate(self._active, self.tail.offset - self._segments[-1].offset)
            self._close_segment()
            raise
        self.tail = end
        with contextlib.suppress(OSError):  # the data is safe, and the ledger may lag
            self._write_ledger()
        return records

    def _prepare_segment(self) -> None:
        if self._active >= 0:
            status, length = os.fstat(self._active), self.tail.offset - self._segments[-1].offset
            # Someone may have deleted or shortened it, and new data must not go the same way.
            if status.st_size == length < self.segment_bytes and status.st_nlink:
                return
        self.close()
        self.check_place()
        make_folder(self.folder)
        self._write_ledger()
        os.fdatasync(self._ledger)
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
        self._active_path = self._path(self.tail)
        self._active = os.open(self._active_path, flags, 0o600)
        if self.tail not in self._segments[-1:]:
            self._segments.append(self.tail)
        sync_folder(self.folder)

    def _write_ledger(self) -> None:
        content = encode_ledger(self.head, self.tail)
        if self._ledger < 0:
            self._ledger = os.open(self.folder / "ledger", os.O_WRONLY | os.O_CREAT, 0o600)
            os.ftruncate(self._ledger, len(content))
        os.pwrite(self._ledger, content, 0)

    def release(self, head: Mark) -> None:
        """Forget all before `head`. It needs no free space, so a full disk can drain."""
        self.head = max(self.head, head)
        ends = self._segments[1:]
        if self._segments and (self._active < 0 or self._active_is_full()):
            ends.append(self.tail)
        spent = bisect_right(ends, self.head)
        with contextlib.suppress(OSError):
            self._write_ledger()
            if spent:  # or after a power cut the deleted files would look like a loss
                os.fdatasync(self._ledger)
        if spent == len(self._segments):
            self._close_segment()
        for _ in range(spent):
            self._path(self._segments[0]).unlink(missing_ok=True)
            del self._segments[0]

    def _active_is_full(self) -> bool:
        return self.tail.offset - self._segments[-1].offset >= self.segment_bytes

    def append_and_release(self, payloads: Sequence[Payload], head: Mark) -> list[QueueRecord]:
        """Both in one trip to the thread, and usually with one write of the ledger."""
        self.head = max(self.head, head)
        if self._active < 0 or (len(self._segments) > 1 and self._segments[1] <= self.head):
            self.release(head)
        return self.append(payloads)

    def records(self, start: Mark) -> Iterator[QueueRecord]:
        """From `start` on, less those that cannot be found. Check each one's `payload.intact`."""
        first = max(bisect_right(self._segments, start) - 1, 0)
        segments = self._segments[first:]
        for segment, end in zip(segments, [*segments[1:], self.tail], strict=False):
            yield from self._segment_records(segment, max(start, segment).offset, end.offset)

    def read(
        self, start: Mark, plain_bytes: int, overhead: int = 0
    ) -> tuple[list[QueueRecord], Mark]:
        """Records of about that much data, and the mark up to which the log was searched."""
        found = []
        for record in self.records(start):
            found.append(record)
            plain_bytes -= record.payload.plain_size + overhead
            if plain_bytes <= 0:
                return found, record.end
        return found, self.tail

    def mark_after(self, start: Mark, amount: Mark) -> Mark:
        """The first end of a record that is at least `amount` past `start` in every measure."""
        wanted = start.plus(amount)
        for record in self.records(start):
            if min(record.end.minus(wanted)) >= 0:
                return record.end
        return self.tail

    def _segment_records(self, segment: Mark, offset: int, end: int) -> Iterator[QueueRecord]:
        try:
            file = self._path(segment).open("rb", buffering=_READ_BUFFER)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EIO):
                return
            raise
        with file:
            end = min(end, segment.offset + os.fstat(file.fileno()).st_size)
            while offset + HEADER_BYTES <= end:
                place = offset - segment.offset
                header = RecordHeader.decode(_read_at(file, place, HEADER_BYTES), offset)
                length = header.note_bytes + header.body_bytes if header else 0
                if header and offset + HEADER_BYTES + length <= end:
                    content = _read_at(file, place + HEADER_BYTES, length)
                    yield header.record(content[: header.note_bytes], content[header.note_bytes :])
                    offset += HEADER_BYTES + length
                else:
                    ahead = _read_at(file, place + 1, _BLOCK + len(RECORD_MAGIC))
                    distance = ahead.find(RECORD_MAGIC)
                    offset += 1 + (_BLOCK if distance < 0 else distance)

    def _close_segment(self) -> None:
        active, self._active = self._active, -1
        if active >= 0:
            with contextlib.suppress(OSError):
                os.close(active)

    def close(self) -> None:
        self._close_segment()
        ledger, self._ledger = self._ledger, -1
        if ledger >= 0:
            with contextlib.suppress(OSError):
                os.close(ledger)

    def finish(self, head: Mark) -> None:
        """Close for good: delete what is delivered and sync the ledger."""
        self._close_segment()
        with contextlib.suppress(OSError):
            self.release(head)
            if self._ledger >= 0:
                os.fdatasync(self._ledger)
        self.close()


def _read_at(file: BinaryIO, place: int, length: int) -> bytes:
    """A bad sector reads as zeros, which the checksums then treat like any other damage."""
    try:
        file.seek(place)
        return file.read(length)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return bytes(length)


def probe(folder: Path) -> None:
    """Raises OSError unless a little can be written there."""
    path = folder / f"probe-{threading.get_native_id()}"
    try:
        with path.open("wb") as file:
            file.write(os.urandom(16 * _BLOCK))
            file.flush()
            os.fdatasync(file.fileno())
    finally:
        path.unlink(missing_ok=True)
