"""Reads the files in turns of a bounded size, so that a flooding one cannot starve the others."""

import time
import zlib
from typing import NamedTuple

from .rotation import unrotated
from .settings import FilelogSettings
from .splitting import Cut
from .tail import CHECKED_BYTES, FileMark, Tail
from .tracker import FileTracker

TURN_BYTES = 256 * 2**10
ROUND_BYTES = 2 * 2**20
_LEAST_COST = 4096  # of a turn, so that a round has a bounded number of them


class Turn(NamedTuple):
    tail: Tail
    before: bytes  # what precedes `data`, for the next mark's checksum
    data: bytes
    is_at_end: bool
    flush: bool

    def advance(self, cut: Cut) -> None:
        tail, used = self.tail, cut.used
        last = (self.before + self.data[max(used - CHECKED_BYTES, 0) : used])[-CHECKED_BYTES:]
        records = tail.read.records + len(cut.bodies)
        if used:
            tail.read = FileMark(tail.read.offset + used, zlib.crc32(last), records, cut.skipping)
        tail.has_more = cut.is_full or not self.is_at_end
        tail.has_unfinished = used < len(self.data)
        tail.needs_long_read = not used and tail.has_more
        tail.served_at = time.monotonic()


class TurnReader:
    def __init__(
        self, settings: FilelogSettings, tracker: FileTracker, longest_record: int
    ) -> None:
        self._flush_after = settings.force_flush_period
        self._tracker = tracker
        self._long_read = longest_record + TURN_BYTES

    def round(self) -> list[Turn]:
        """It blocks. The files that have waited longest come first."""
        turns, room = [], ROUND_BYTES
        for tail in sorted(self._due(), key=lambda tail: tail.served_at):
            if room <= 0:
                break
            try:
                turn = self._read(tail)
            except (OSError, EOFError) as error:
                turn = None
                if not isinstance(error, FileNotFoundError | EOFError):
                    self._tracker.complain(f"cannot read {tail.location}: {error.strerror}")
                    self._tracker.release(tail)
            if turn:
                turns.append(turn)
                room -= max(len(turn.data), _LEAST_COST)
            else:
                tail.is_suspect = not tail.read.is_end  # the next scan finds out what happened
                tail.has_more = tail.has_unfinished = False
        return turns

    def _due(self) -> list[Tail]:
        """Of one log's generations, only the oldest with lines left: they keep their order."""
        tails = self._tracker.tails
        due = [t for t in tails if t.has_more or (t.has_unfinished and self._may_flush(t))]
        if len(due) < 2:
            return due
        paths, first = {tail.path for tail in tails} | self._tracker.rotated.keys(), {}
        for tail in sorted(due, key=lambda t: (-t.modified_ns, len(t.location), t.location)):
            first[family if (family := unrotated(tail.path)) in paths else tail.path] = tail
        return list(first.values())[::-1]

    def _may_flush(self, tail: Tail) -> bool:
        is_quiet = 0 < self._flush_after < time.monotonic() - tail.changed_at
        return is_quiet or self._tracker.is_abandoned(tail)

    def _read(self, tail: Tail) -> Turn | None:
        """None if the file no longer holds what was read before."""
        mark = tail.read
        if mark.is_end:
            return None
        file = self._tracker.file_of(tail)
        size = self._long_read if tail.needs_long_read else TURN_BYTES
        content = file.read(mark.offset - mark.checked, mark.checked + size)
        before, data = content[: mark.checked], content[mark.checked :]
        if zlib.crc32(before) != mark.check or not (mark.offset or tail.begins(data)):
            return None
        if data and not tail.head_size:
            return None  # until a scan has seen how it begins
        is_at_end = len(data) < size
        is_unchanged = file.is_packed or mark.offset + len(data) == tail.size
        return Turn(
            tail, before, data, is_at_end, is_at_end and is_unchanged and self._may_flush(tail)
        )
