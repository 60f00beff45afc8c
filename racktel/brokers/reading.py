"""Unpacks a message, or finds its senders with little time and memory and without decoding it."""

import contextlib
import re
import sys
import zlib
from collections.abc import Iterator
from itertools import chain, islice

import zstandard
from google.protobuf.message import DecodeError

from racktel.component.budget import Claim
from racktel.errors import BadData, TooLarge
from racktel.model import wire
from racktel.model.pieces import runs
from racktel.model.resource import HOST, Resource
from racktel.model.signal import Signal
from racktel.net.compression import decompress_in_turn

from .unsettled import Glance

_MAGIC = {b"\x28\xb5\x2f\xfd": "zstd", b"\x1f\x8b": "gzip"}  # neither can begin OTLP or text
_PIECE_BYTES = 2**16
_MOST_SEEN, _MOST_SEEN_BYTES = 10_000, 2 * 2**20  # of one message's resources or hosts
_MOST_LINES = 200_000  # twice what the parser takes
_FIELDS_TRIED = 8  # of an entry; libraries write its resource first
_HOST_TAG = re.compile(rb",host(?:name)?=((?:[^ ,\n]++|(?<=\\)[ ,])++)")
_NAMELESS_LINE = re.compile(rb"\n(?!.*,host=|(?=.*,hostname=).*,type=|[ \t\r]*+(?:#|\n|\Z))")
_ESCAPE = re.compile(rb"\\([ ,=])")


def _encoding(body: bytes) -> str:
    return _MAGIC.get(body[:4]) or _MAGIC.get(body[:2], "")


async def unpacked(body: bytes, limit: int, claim: Claim) -> bytes:
    if len(body) > limit:
        raise TooLarge(f"it is larger than `max_message_bytes`, {limit:,}")
    return await decompress_in_turn(_encoding(body), body, limit, claim)


def senders_of_otlp(signal: Signal, body: bytes, limit: int) -> Glance:
    plain, at, seen, seen_bytes = b"", 0, 0, 0
    with contextlib.suppress(BadData, DecodeError):  # decoding will say what is wrong
        for piece in chain(plain_pieces(body, limit), [b""]):
            plain, at = plain[at:] + piece, max(at - len(plain), 0)
            while at < len(plain) - (_PIECE_BYTES if piece else 0):  # so a resource is all there
                if (seen := seen + 1) > _MOST_SEEN or seen_bytes > _MOST_SEEN_BYTES:
                    return
                entry = next(runs(plain, at, sys.maxsize, max_bytes=0))
                if entry.key == wire.tag(1):
                    resource = _resource(plain, entry.payload, entry.end)
                    yield signal, resource.author
                    seen_bytes += len(resource.encoded)
                at = entry.end
            yield None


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
            break
        yield None
    for host in hosts:
        name = _ESCAPE.sub(rb"\1", host[:1000]).decode(errors="replace")
        yield Signal.METRICS, Resource.of({HOST: name}).author


def plain_pieces(body: bytes, limit: int) -> Iterator[bytes]:
    """None is empty. They end early where the data is damaged, or over the limit."""
    size, encoding = 0, _encoding(body)
    pieces: Iterator[bytes] = (
        body[at : at + _PIECE_BYTES] for at in range(0, len(body), _PIECE_BYTES)
    )
    if encoding == "gzip":
        pieces = _inflated(pieces)
    elif encoding == "zstd":
        unpacker = zstandard.ZstdDecompressor(max_window_size=32 * 2**20)
        pieces = unpacker.read_to_iter(body, write_size=_PIECE_BYTES)
    with contextlib.suppress(zlib.error, zstandard.ZstdError):
        for piece in pieces:
            if (size := size + len(piece)) > limit:
                return
            yield piece


def _inflated(pieces: Iterator[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(31)
    for packed in pieces:
        while plain := inflater.decompress(packed, _PIECE_BYTES):
            yield plain
            packed = inflater.unconsumed_tail
        if inflater.eof:
            return
