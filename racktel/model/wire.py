"""The little of protobuf's wire format that joining and patching messages needs."""

from collections.abc import Iterator

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5

_SMALL = [bytes([n]) for n in range(128)]


class Irregular(ValueError):
    """Valid protobuf that no OTLP library writes; it must be normalised before it is walked."""


def varint(number: int) -> bytes:
    if number < 128:
        return _SMALL[number]
    out = bytearray()
    while number >= 128:
        out.append(number & 127 | 128)
        number >>= 7
    out.append(number)
    return bytes(out)


def tag(field: int, wire_type: int = DELIMITED) -> int:
    return field << 3 | wire_type


def header(field: int, length: int) -> bytes:
    """What precedes `length` bytes of a string or message field."""
    if field < 16 and 128 <= length < 2**14:
        return bytes((field << 3 | DELIMITED, length & 127 | 128, length >> 7))
    return varint(field << 3 | DELIMITED) + varint(length)


def delimited(field: int, payload: bytes) -> bytes:
    return header(field, len(payload)) + payload


def text(field: int, value: str) -> bytes:
    """A string field, left out when empty. Lone surrogates (undecodable file names) are escaped."""
    return delimited(field, value.encode(errors="backslashreplace")) if value else b""


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The varint at `at`, and the position after it."""
    number = shift = 0
    while True:
        byte = data[at]
        at += 1
        number |= (byte & 127) << shift
        if byte < 128:
            return number & 0xFFFF_FFFF_FFFF_FFFF, at
        shift += 7


def fields(data: bytes, at: int = 0, end: int | None = None) -> Iterator[tuple[int, int, int]]:
    """Tag, start and end of each field's payload in an already validated message."""
    end = len(data) if end is None else end
    while at < end:
        key = data[at]
        at += 1
        if key > 127:
            key, at = read_varint(data, at - 1)
        wire_type = key & 7
        if wire_type == DELIMITED:
            length = data[at]
            at += 1
            if length > 127:
                length, at = read_varint(data, at - 1)
        elif wire_type == FIXED64:
            length = 8
        elif wire_type == VARINT:
            length = read_varint(data, at)[1] - at
        elif wire_type == FIXED32:
            length = 4
        else:
            raise Irregular("group field")
        yield key, at, at + length
        at += length


def whole_field(data: bytes, key: int, start: int, end: int) -> bytes:
    """A field that `fields` yielded, with its tag and length again."""
    length = varint(end - start) if key & 7 == DELIMITED else b""
    return varint(key) + length + data[start:end]
