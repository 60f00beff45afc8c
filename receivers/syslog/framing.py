"""Cuts a TCP stream into messages (RFC 6587). No I/O."""

import re
from collections.abc import Iterator

from racktel.api import BadData

_COUNT = re.compile(rb"([1-9][0-9]{0,8}) ")
_COUNT_BEFORE_PRIORITY = re.compile(rb"([1-9][0-9]{0,8}) (?=<)")
_UNFINISHED_COUNT = re.compile(rb"[0-9]{1,9} ?\Z")
_BETWEEN_MESSAGES = re.compile(rb"[\r\n\0]*")


class Framer:
    """Each message shows its framing: a counted one starts with a digit, any other with `<`.

    Where messages need no `<priority>`, only `counting` can tell that a number is a length.
    """

    def __init__(self, max_line: int, max_counted: int, trailer: bytes, counting: bool) -> None:
        self._max_line = max_line
        self._max_counted = max_counted
        self._trailer = trailer
        self._count = _COUNT if counting else _COUNT_BEFORE_PRIORITY
        self._buffer = bytearray()
        self._searched = 0  # so that a message that arrives in drips is searched once
        self._bytes_to_skip = 0
        self._skipping_line = False

    @property
    def held(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> Iterator[bytes | BadData]:
        """Messages, and the cause for each that is refused. The stream goes on after those."""
        buffer = self._buffer
        buffer += data
        while self._skip() and not _UNFINISHED_COUNT.match(buffer):
            if counted := self._count.match(buffer):
                start, length = counted.end(), int(counted[1])
                if length > self._max_counted:
                    self._bytes_to_skip = start + length
                    yield BadData(
                        f"its {length:,} bytes are over the limit of {self._max_counted:,}"
                    )
                    continue
                if len(buffer) < start + length:
                    return
                end = start + length
            else:
                start, end = 0, buffer.find(self._trailer, self._searched)
                if (end if end >= 0 else len(buffer)) > self._max_line:
                    self._skipping_line, self._searched = True, 0
                    yield BadData(f"it is longer than the limit of {self._max_line:,} bytes")
                    continue
                if end < 0:
                    self._searched = len(buffer)
                    return
            message = bytes(buffer[start:end])
            del buffer[:end]
            self._searched = 0
            yield message

    def finish(self) -> Iterator[bytes | BadData]:
        """At the end of the stream, where the last trailer may be missing."""
        if counted := self._count.match(self._buffer):
            yield BadData(f"the connection closed before its {int(counted[1]):,} bytes had come")
        elif self._buffer:
            yield bytes(self._buffer)
        self._buffer.clear()

    def _skip(self) -> bool:
        """Drop what belongs to no message. Returns whether anything is left."""
        buffer = self._buffer
        if self._bytes_to_skip:
            skipped = min(self._bytes_to_skip, len(buffer))
            self._bytes_to_skip -= skipped
            del buffer[:skipped]
        if self._skipping_line:
            end = buffer.find(self._trailer)
            self._skipping_line = end < 0
            del buffer[: len(buffer) if end < 0 else end]
        between = _BETWEEN_MESSAGES.match(buffer)
        del buffer[: between.end() if between else 0]
        return bool(buffer)
