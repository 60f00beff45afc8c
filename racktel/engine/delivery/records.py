"""The bytes of the disk queue: records, and the ledger. No I/O."""

import struct
import zlib
from typing import NamedTuple

from racktel.errors import RacktelError

VERSION = 1
RECORD_MAGIC = b"\xffRTQ" + bytes([VERSION])
_LEDGER_MAGIC = b"RTLEDGER"
# Magic; the start mark; time; items; plain size; lengths of note and body; checksum of both.
_HEADER = struct.Struct("<5s3QQIIHII")
_LEDGER = struct.Struct("<8sI3Q3Q")
_CHECKSUM = struct.Struct("<I")
HEADER_BYTES = _HEADER.size + _CHECKSUM.size
LEDGER_BYTES = _LEDGER.size + _CHECKSUM.size
MAX_NOTE_BYTES = 1000


class Mark(NamedTuple):
    """A place in a log, as all that was written before it. So a gap says exactly what it cost."""

    offset: int = 0
    batches: int = 0
    items: int = 0

    def plus(self, other: "Mark") -> "Mark":
        return Mark(self[0] + other[0], self[1] + other[1], self[2] + other[2])

    def minus(self, other: "Mark") -> "Mark":
        return Mark(self[0] - other[0], self[1] - other[1], self[2] - other[2])


class Payload(NamedTuple):
    body: bytes  # an OTLP export request, compressed with zstd
    plain_size: int
    items: int
    time_ns: int
    note: bytes  # why a dead letter is one
    checksum: int

    @staticmethod
    def of(body: bytes, plain_size: int, items: int, time_ns: int, note: str = "") -> "Payload":
        text = note.encode(errors="replace")[:MAX_NOTE_BYTES]
        return Payload(body, plain_size, items, time_ns, text, zlib.crc32(body, zlib.crc32(text)))

    @property
    def intact(self) -> bool:
        return zlib.crc32(self.body, zlib.crc32(self.note)) == self.checksum

    @property
    def extent(self) -> Mark:
        return Mark(HEADER_BYTES + len(self.note) + len(self.body), 1, self.items)


class QueueRecord(NamedTuple):
    start: Mark
    payload: Payload

    @property
    def end(self) -> Mark:
        return self.start.plus(self.payload.extent)

    def encode(self) -> bytes:
        body, plain_size, items, time_ns, note, checksum = self.payload
        header = _HEADER.pack(
            RECORD_MAGIC, *self.start, time_ns, items, plain_size, len(note), len(body), checksum
        )
        return b"".join((_sealed(header), note, body))


class RecordHeader(NamedTuple):
    start: Mark
    time_ns: int
    items: int
    plain_size: int
    note_bytes: int
    body_bytes: int
    checksum: int

    @staticmethod
    def decode(data: bytes, offset: int) -> "RecordHeader | None":
        """A header names its own offset, so one that is quoted inside a body is not mistaken."""
        if len(data) != HEADER_BYTES or _sealed(data[: _HEADER.size]) != data:
            return None
        magic, own_offset, batches, items, *rest = _HEADER.unpack_from(data)
        if magic != RECORD_MAGIC or own_offset != offset:
            return None
        return RecordHeader(Mark(own_offset, batches, items), *rest)

    def record(self, note: bytes, body: bytes) -> QueueRecord:
        payload = Payload(body, self.plain_size, self.items, self.time_ns, note, self.checksum)
        return QueueRecord(self.start, payload)


def encode_ledger(head: Mark, tail: Mark) -> bytes:
    return _sealed(_LEDGER.pack(_LEDGER_MAGIC, VERSION, *head, *tail))


def decode_ledger(data: bytes) -> tuple[Mark, Mark] | None:
    """Head and tail, or None if it is damaged. Raises RacktelError for another version."""
    content = data[: -_CHECKSUM.size]
    if not content.startswith(_LEDGER_MAGIC) or _sealed(content) != data:
        return None
    version = int.from_bytes(content[8:12], "little")
    if version != VERSION:
        raise RacktelError(
            f"it has format {version} and this racktel reads format {VERSION}; "
            "drain it with the racktel that wrote it, or move it away"
        )
    if len(data) != LEDGER_BYTES:
        return None
    numbers = _LEDGER.unpack(content)[2:]
    return Mark(*numbers[:3]), Mark(*numbers[3:])


def _sealed(content: bytes) -> bytes:
    return content + _CHECKSUM.pack(zlib.crc32(content))
