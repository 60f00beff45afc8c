"""Unpacks a message, or finds its senders or its sections with little time and memory."""

import contextlib
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import zstandard
from google.protobuf.message import DecodeError

from racktel.component.budget import BUDGET, Claim
from racktel.component.senders import sender_of
from racktel.errors import BadData, TooLarge
from racktel.formats.influx.parser import MAX_LINES, host_in
from racktel.model import wire
from racktel.model.batch import MAX_SCOPES
from racktel.model.pieces import runs
from racktel.model.resource import HOST, JOB, SERVICE, Resource
from racktel.model.signal import Signal
from racktel.net.compression import decompress_in_turn

from .unsettled import UNREAD, Author, Glance, Kin, Section

_MAGIC = {b"\x28\xb5\x2f\xfd": "zstd", b"\x1f\x8b": "gzip"}  # neither can begin OTLP or text
_PIECE_BYTES = 2**16
_MOST_SEEN, _MOST_SEEN_BYTES = 10_000, 2 * 2**20  # of one message's resources or hosts
_MOST_HELD_BYTES = 4 * 2**20  # of one section, once memory is half full: a tier's largest message
_MOST_MEMBERS = 64
_ZSTD_STEP_BYTES = 256  # which can hold 8 MiB; the way that bounds the output misses a cut end
_MOST_LINES = 2 * MAX_LINES
_FIELDS_TRIED = 8  # of an entry; libraries write its resource first
_KIN_BYTES, HEAD_BYTES = 100, 4096
_HOST_TAG = re.compile(rb",host(?:name)?=((?:[^ ,\n]++|(?<=\\)[ ,])++)")
_NAMELESS_LINE = re.compile(rb"\n(?!.*,host=|(?=.*,hostname=).*,type=|[ \t\r]*+(?:#|\n|\Z))")
_ESCAPE = re.compile(rb"\\([ ,=])")


def _encoding(body: bytes) -> str:
    return _MAGIC.get(body[:4]) or _MAGIC.get(body[:2], "")


def _over(limit: int) -> TooLarge:
    return TooLarge(f"it is larger than `max_message_bytes`, {limit:,}")


async def unpacked(body: bytes, limit: int, claim: Claim) -> bytes:
    if len(body) > limit:
        raise _over(limit)
    return await decompress_in_turn(_encoding(body), body, limit, claim)


def is_packed(body: bytes) -> bool:
    return bool(_encoding(body))


class ResourceEntry(NamedTuple):
    """One resource's stretch of an unpacked message."""

    start: int
    end: int
    author: tuple[str, str] = UNREAD
    job: str = ""
    user: int | None = None
    kin: Kin = (0, 0)
    head: bytes = b""  # of its first scope


def senders_of_otlp(signal: Signal, body: bytes, limit: int) -> Glance:
    try:
        for entry in entries_of_otlp(body, limit, plain_pieces):
            yield entry and (signal, entry.author)
    except BadData:  # decoding will say what is wrong
        yield signal, UNREAD


def entries_of_otlp(
    body: bytes, limit: int, pieces: Callable[[bytes, int], Iterator[bytes]]
) -> Iterator[ResourceEntry | None]:
    """With None at each other pause. Raises BadData."""
    plain, at, passed, seen, seen_bytes = b"", 0, 0, 0, 0
    for piece in chain(pieces(body, limit), [b""]):
        passed += min(at, len(plain))
        plain, at = plain[at:] + piece, max(at - len(plain), 0)
        while at < len(plain) - (_PIECE_BYTES if piece else 0):  # so a resource is all there
            if (seen := seen + 1) > _MOST_SEEN or seen_bytes > _MOST_SEEN_BYTES:
                raise TooLarge
            run = next(runs(plain, at, sys.maxsize, max_bytes=0))
            if run.key == wire.tag(1):
                entry = ResourceEntry(passed + at, passed + run.end)
                with contextlib.suppress(BadData, DecodeError):
                    resource = _resource(plain, run.payload, run.end)
                    seen_bytes += len(resource.encoded)
                    scope = _field(plain, 2, run.payload, run.end)
                    entry = ResourceEntry(
                        entry.start,
                        entry.end,
                        resource.author,
                        resource.names[1],
                        resource.user,
                        _kin(plain, scope),
                        plain[scope[0] : min(scope[1], scope[0] + HEAD_BYTES)],
                    )
                yield entry
            at = run.end
        yield None
    if at > len(plain) and pieces is unpacking:  # the other way, an early end is no news
        raise BadData("it is cut short")


def _kin(plain: bytes, scope: tuple[int, int]) -> Kin:
    item = _field(plain, 2, *scope)
    names = _field(plain, 1, *scope), _field(plain, 1, *item)
    scope_name, item_name = (plain[start : min(stop, start + _KIN_BYTES)] for start, stop in names)
    return zlib.crc32(scope_name), zlib.crc32(item_name)


def _field(plain: bytes, number: int, at: int, end: int) -> tuple[int, int]:
    """Where its payload is, if it is among the first few. `plain` may stop before `end`."""
    with contextlib.suppress(BadData):
        for one in islice(
            runs(plain, at, end, max_bytes=0), _FIELDS_TRIED * (at < len(plain) - 10)
        ):
            if one.key == wire.tag(number):
                return one.payload, one.end
            if one.end >= min(end, len(plain) - 10):
                break
    return 0, 0


def _resource(plain: bytes, at: int, end: int) -> Resource:
    """Not a cached one, as the message may never find room."""
    for one in islice(runs(plain, at, end, max_bytes=0), _FIELDS_TRIED):
        if one.key == wire.tag(1):
            return Resource(plain[one.payload : one.end], "")
        if one.end >= min(end, len(plain) - 10):
            break
    return Resource(b"", "")


def senders_of_lines(body: bytes, limit: int) -> Glance:
    """It may name too many, such as a host that is quoted in a field."""
    hosts: set[bytes] = set()
    rest, lines = b"", 0
    for piece in chain(plain_pieces(body, limit), [b"\n"]):
        whole, _, rest = (rest + piece).rpartition(b"\n")
        if len(rest) > _PIECE_BYTES:  # a line's tags are no longer
            whole, rest = whole + b"\n" + rest, b""
        hosts.update(_HOST_TAG.findall(whole))
        if _NAMELESS_LINE.search(b"\n" + whole):
            hosts.add(b"")
        if len(hosts) > _MOST_SEEN or (lines := lines + piece.count(b"\n")) > _MOST_LINES:
            yield Signal.METRICS, UNREAD
            break
        yield None
    yield from map(author_of_tag, hosts)


def author_of_tag(host: bytes) -> Author:
    name = _ESCAPE.sub(rb"\1", host[:1000]).decode(errors="replace")
    return Signal.METRICS, Resource.of({HOST: name}).author


def host_of_line(line: bytes) -> bytes | None:
    """As it is written. None if that takes the parser: a string may go on in the next line."""
    found = _HOST_TAG.findall(line)
    is_plain = len(found) == 1 and not _NAMELESS_LINE.match(b"\n" + line)
    return found[0] if is_plain and b'"' not in line else None


def sections_of_otlp(body: bytes, limit: int) -> Iterator[Section | None]:
    """One for each resource."""
    yield from _checking(body, limit)
    pieces, ahead = unpacking(body, limit), bytearray()
    for _ in range(MAX_SCOPES):
        while len(ahead) < _PIECE_BYTES and (piece := next(pieces, b"")):
            ahead += piece
        if not ahead:
            return
        entry = next(runs(bytes(ahead[:32]), 0, sys.maxsize, max_bytes=0))
        head = bytes(ahead[: min(entry.end, _PIECE_BYTES)])
        is_held = entry.end <= _MOST_HELD_BYTES or not BUDGET.is_half_full
        left = entry.end
        while len(ahead) < left:
            if not (piece := next(pieces, b"")):
                raise BadData("it is not an OTLP message, or is cut short")
            if not is_held:
                left -= len(ahead)
                ahead.clear()
            ahead += piece
            yield None
        plain = bytes(ahead[:left]) if is_held else None
        del ahead[:left]
        yield Section(plain, partial(_sender_in, head, entry.payload, entry.end))
    if ahead or next(pieces, b""):
        raise TooLarge(f"it has more than {MAX_SCOPES:,} resources")


def _sender_in(head: bytes, at: int, end: int) -> str:
    """From the attributes that can be read, as it may be another that is wrong."""
    names, encoded = list[bytes](), b""
    with contextlib.suppress(BadData):
        encoded = _resource(head, at, end).encoded
    with contextlib.suppress(BadData):
        for field in islice(runs(encoded, 0, len(encoded), max_bytes=0), _MOST_SEEN):
            pair = encoded[field.start : field.end]
            if any(key.encode() in pair[:32] for key in (HOST, JOB, SERVICE)) and len(names) < 8:
                with contextlib.suppress(DecodeError):
                    names += [pair] if any(Resource(pair, "").author) else []
    resource = Resource(b"".join(names), "")
    return sender_of(resource) if any(resource.author) else ""


def sections_of_lines(body: bytes, limit: int) -> Iterator[Section | None]:
    """Whole lines, about a piece at a time."""
    yield from _checking(body, limit)
    rest, lines, is_skipping = b"", 0, False
    for piece in chain(unpacking(body, limit), [b"\n"]):
        if lines > MAX_LINES:
            raise TooLarge(f"it has more than {MAX_LINES:,} lines")
        if is_skipping:
            _, found, piece = piece.partition(b"\n")
            is_skipping = not found
        whole, end, rest = (rest + piece).rpartition(b"\n")
        lines += piece.count(b"\n")
        yield Section(whole + end, str) if whole else None
        if len(rest) > _MOST_HELD_BYTES:
            yield Section(None, partial(host_in, rest[:1000].decode(errors="replace")))
            rest, is_skipping = b"", True


def _checking(body: bytes, limit: int) -> Iterator[None]:
    """Before any of it is used: damage shows only at the end, and can change values before that."""
    return (None for _ in unpacking(body, limit))


def plain_pieces(body: bytes, limit: int) -> Iterator[bytes]:
    """None is empty. They end early where the data is damaged, or over the limit."""
    with contextlib.suppress(BadData):
        yield from unpacking(body, limit)


def unpacking(body: bytes, limit: int) -> Iterator[bytes]:
    """Raises BadData."""
    size, encoding = 0, _encoding(body)
    pieces = {"gzip": _inflated, "zstd": _from_zstd, "": _slices}[encoding](body)
    try:
        for piece in pieces:
            if (size := size + len(piece)) > limit:
                break
            yield piece
    except (zlib.error, zstandard.ZstdError) as error:
        raise BadData(f"it is not valid {encoding}: {error}") from None
    if max(size, len(body)) > limit:
        raise _over(limit)


def _slices(body: bytes) -> Iterator[bytes]:
    return (body[at : at + _PIECE_BYTES] for at in range(0, len(body), _PIECE_BYTES))


def _inflated(body: bytes) -> Iterator[bytes]:
    inflater, members = zlib.decompressobj(31), 1
    for packed in _slices(body):
        plain = b""
        while packed or (plain and not inflater.eof):
            if inflater.eof:
                if (members := members + 1) > _MOST_MEMBERS:
                    raise zlib.error(f"it has more than {_MOST_MEMBERS} members")
                inflater = zlib.decompressobj(31)
            if plain := inflater.decompress(packed, _PIECE_BYTES):
                yield plain
            packed = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    if not inflater.eof:
        raise zlib.error("it is cut short")


def _from_zstd(body: bytes) -> Iterator[bytes]:
    unpacker, plain = zstandard.ZstdDecompressor(max_window_size=32 * 2**20), b""
    frame, frames = unpacker.decompressobj(), 1
    for at in range(0, len(body), _ZSTD_STEP_BYTES):
        packed = body[at : at + _ZSTD_STEP_BYTES]
        while packed:
            if frame.eof:
                if (frames := frames + 1) > _MOST_MEMBERS:
                    raise zstandard.ZstdError(f"it has more than {_MOST_MEMBERS} frames")
                frame = unpacker.decompressobj()
            plain += frame.decompress(packed)
            packed = frame.unused_data
            if len(plain) >= _PIECE_BYTES or frame.eof:
                yield from _slices(plain)
                plain = b""
    if not frame.eof:
        raise zstandard.ZstdError("it is cut short")
