"""Which records were delivered ahead of a log's head, so that a restart repeats none. No I/O.

It is only a hint: without it they are sent again. So it skips nothing that it cannot recognise.
"""

import struct
import zlib
from itertools import islice, starmap

from racktel.engine.delivery.records import QueueRecord

_HEADER = struct.Struct("<II")  # the length and checksum of the stretches
_STRETCH = struct.Struct("<3Q")  # offsets of its start and end, and the time of its first record
_MOST_STRETCHES = 2**15


class PassedRecords:
    def __init__(self, saved: bytes, tail: int) -> None:
        # Each stretch by its start: its end, and its first record's time.
        self._stretches: dict[int, tuple[int, int]] = {}
        self._start_by_end: dict[int, int] = {}
        found = _decode(saved)
        self._unread = {start: (end, time_ns) for start, end, time_ns in found if end <= tail}
        self._skip_until = 0
        self.is_unsaved = len(self._unread) < len(found)  # those offsets will be used again

    def __len__(self) -> int:
        return len(self._stretches) + len(self._unread)

    def add(self, start: int, end: int, time_ns: int) -> None:
        if start in self._start_by_end:
            start = self._start_by_end.pop(start)
            time_ns = self._stretches[start][1]
        if end in self._stretches:
            end = self._stretches.pop(end)[0]
        self._stretches[start], self._start_by_end[end] = (end, time_ns), start
        self.is_unsaved = True

    def was_delivered(self, record: QueueRecord) -> bool:
        """Before this start. Ask for each record in its turn."""
        start = record.start.offset
        if (found := self._unread.pop(start, None)) and found[1] == record.payload.time_ns:
            self._skip_until = found[0]
            self.add(start, *found)
        return start < self._skip_until

    def encode(self, head: int) -> bytes:
        """Also forgets what the head has reached."""
        self.is_unsaved = False
        self._stretches, self._unread = (
            dict(islice((one for one in table.items() if one[1][0] > head), _MOST_STRETCHES))
            for table in (self._stretches, self._unread)
        )
        self._start_by_end = {end: start for start, (end, _) in self._stretches.items()}
        stretches = ((start, *rest) for start, rest in (self._stretches | self._unread).items())
        content = b"".join(starmap(_STRETCH.pack, stretches))
        return _HEADER.pack(len(content), zlib.crc32(content)) + content


def _decode(saved: bytes) -> list[tuple[int, ...]]:
    try:
        length, checksum = _HEADER.unpack_from(saved)
        content = saved[_HEADER.size :][:length]
        return [*_STRETCH.iter_unpack(content)] if zlib.crc32(content) == checksum else []
    except struct.error:
        return []
