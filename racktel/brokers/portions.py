"""Finds each sender's portion of a message, and packs some of them, without decoding it."""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, pairwise

import zstandard

from racktel.errors import BadData
from racktel.model.signal import Signal
from racktel.system.turns import Steps

from .data_times import time_in_lines, time_in_scope, time_in_tacc
from .reading import (
    HEAD_BYTES,
    author_of_tag,
    entries_of_otlp,
    host_of_line,
    is_packed,
    plain_pieces,
    senders_of_lines,
    unpacking,
)
from .unsettled import UNREAD, Author, Envelope, Glance, Portion

_LIVE_SECONDS = -20, 10  # around a message's arrival
_LEVEL = 1
_PACKER = zstandard.ZstdCompressor(_LEVEL)  # to make one takes longer than a small message
_LEAST_PACKED_BYTES, _AT_ONCE_BYTES = 500, 2**19
_MOST_SPANS = 2000  # a message with more stays whole


def surveying(envelope: Envelope, limit: int) -> Steps[list[Portion]]:
    """If it cannot be cut between its senders, no portion has spans."""
    if envelope.signal is None:
        return (yield from _surveying_lines(envelope, limit))
    signal, body = envelope.signal, envelope.body
    found: dict[tuple[Author, int | None], Portion] = {}
    signs = _signs_of_time(envelope.arrived_ns)
    spans, unread = 0, (signal, UNREAD)
    try:
        for entry in entries_of_otlp(body, limit, unpacking):
            if entry:
                author = signal, entry.author
                if (portion := found.get((author, entry.user))) is None:
                    kin = entry.kin if signal is Signal.METRICS else (entry.kin[0], 0)
                    portion = Portion(author, kin, entry.job, entry.user)
                    found[author, entry.user] = portion
                    portion.is_live = any(sign in entry.head for sign in signs)
                    if len(found) == 1 or not portion.is_live:  # one tells a live message's pace
                        portion.time = time_in_scope(signal, entry.head)
                portion.size += entry.end - entry.start
                portion.spans.append((entry.start, entry.end))
                spans += 1
            yield
    except BadData:  # decoding will say what is wrong
        found.setdefault((unread, None), Portion(unread, (0, 0), size=len(body)))
    if spans > _MOST_SPANS or (unread, None) in found:
        for portion in found.values():
            portion.spans = []
    return list(found.values())


def _signs_of_time(now_ns: int) -> list[bytes]:
    """The upper half of each recent time in OTLP, which changes every 4 s."""
    first, last = (max(now_ns + seconds * 10**9, 0) >> 32 for seconds in _LIVE_SECONDS)
    return [upper.to_bytes(4, "little") for upper in range(first, last + 1)]


def _surveying_lines(envelope: Envelope, limit: int) -> Steps[list[Portion]]:
    body, kin = envelope.body, (0, zlib.crc32(envelope.publisher.encode(errors="replace")))
    authors = []
    for author in senders_of_lines(body, limit):
        authors += [author] if author else []
        yield
    spans = (yield from _finding_hosts_lines(body, limit)) if len(authors) > 1 else {}
    portions = [
        Portion(author, kin, size=sum(end - start for start, end in own), spans=own)
        for author, own in spans.items()
    ] or [Portion(author, kin, size=len(body) // len(authors)) for author in authors]
    # In any precision, a recent time begins with one of a few runs of nine digits.
    first, last = ((envelope.arrived_ns // 10**9 + seconds) // 10 for seconds in _LIVE_SECONDS)
    head = next(plain_pieces(body, limit), b"")[:HEAD_BYTES]
    is_live = any(b" %d" % tens in head for tens in range(first, last + 1))
    time = time_in_lines(head)
    for portion in portions:
        portion.is_live, portion.time = is_live, time
    return portions


def surveying_tacc(envelope: Envelope, limit: int, senders: Glance) -> Steps[list[Portion]]:
    """A daemon's message is of one host, and is never cut."""
    time = time_in_tacc(next(plain_pieces(envelope.body, limit), b""))
    age = (time or 0) - envelope.arrived_ns / 1e9
    is_live = _LIVE_SECONDS[0] <= age <= _LIVE_SECONDS[1]
    yield
    size = len(envelope.body)
    return [Portion(one, (0, 0), size=size, is_live=is_live, time=time) for one in senders if one]


def _finding_hosts_lines(body: bytes, limit: int) -> Steps[dict[Author, list[tuple[int, int]]]]:
    """Empty unless each line plainly has one host."""
    runs: list[tuple[bytes, int]] = []  # a host, and where its lines begin
    rest, at = b"", 0
    try:
        for piece in chain(unpacking(body, limit), [b"\n"]):
            *lines, rest = (rest + piece).split(b"\n")
            for line in lines:
                if line.strip() and not line.startswith(b"#"):
                    if (host := host_of_line(line)) is None:
                        return {}
                    if not runs or runs[-1][0] != host:
                        runs.append((host, at))
                at += len(line) + 1
            if len(runs) > _MOST_SPANS or len(rest) > _AT_ONCE_BYTES:
                return {}
            yield
    except BadData:
        return {}
    spans: dict[Author, list[tuple[int, int]]] = defaultdict(list)
    for (host, start), (_, end) in pairwise([*runs, (b"", at)]):
        spans[author_of_tag(host)].append((start, end))
        yield
    return spans


def packing_whole(body: bytes) -> Steps[bytes]:
    if is_packed(body) or len(body) < _LEAST_PACKED_BYTES:
        return body
    if len(body) <= _AT_ONCE_BYTES:
        return _PACKER.compress(body)
    packer, packed = zstandard.ZstdCompressor(_LEVEL).compressobj(len(body)), []
    for piece in unpacking(body, len(body)):
        packed.append(packer.compress(piece))
        yield
    return b"".join((*packed, packer.flush()))


def packing(body: bytes, portions: Iterable[Portion], limit: int) -> Steps[bytes]:
    """A message of just these."""
    wanted = sorted((span for one in portions for span in one.spans), reverse=True)
    packer, packed, at = zstandard.ZstdCompressor(_LEVEL).compressobj(), [], 0
    for piece in unpacking(body, limit):
        while wanted and wanted[-1][0] < at + len(piece):
            start, end = wanted[-1]
            packed.append(packer.compress(piece[max(start - at, 0) : end - at]))
            if end > at + len(piece):
                break
            wanted.pop()
        at += len(piece)
        yield
    return b"".join((*packed, packer.flush()))
