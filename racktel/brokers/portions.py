"""Finds each sender's portion of a message, and packs some of them, without decoding it."""

from collections.abc import Iterable

import zstandard

from racktel.errors import BadData
from racktel.system.turns import Steps

from .reading import entries_of_otlp, is_packed, senders_of_lines, unpacking
from .unsettled import UNREAD, Author, Envelope, Portion

_LEVEL = 1
_PACKER = zstandard.ZstdCompressor(_LEVEL)  # to make one takes longer than a small message
_LEAST_PACKED_BYTES, _AT_ONCE_BYTES = 500, 2**19
_MOST_SPANS = 2000  # a message with more stays whole


def surveying(envelope: Envelope, limit: int) -> Steps[list[Portion]]:
    """If it cannot be cut between its senders, no portion has spans."""
    signal, body = envelope.signal, envelope.body
    found: dict[Author, Portion] = {}
    if signal is None:
        authors = []
        for author in senders_of_lines(body, limit):
            authors += [author] if author else []
            yield
        kin = 0, hash(envelope.publisher)
        return [Portion(one, kin, size=len(body) // len(authors)) for one in authors]
    spans = 0
    try:
        for entry in entries_of_otlp(body, limit, unpacking):
            if entry:
                author = signal, entry.author
                if (portion := found.get(author)) is None:
                    portion = found[author] = Portion(author, entry.kin, entry.job, entry.user)
                portion.size += entry.end - entry.start
                portion.spans.append((entry.start, entry.end))
                spans += 1
            yield
    except BadData:  # decoding will say what is wrong
        found.setdefault((signal, UNREAD), Portion((signal, UNREAD), (0, 0), size=len(body)))
    if spans > _MOST_SPANS or (signal, UNREAD) in found:
        for portion in found.values():
            portion.spans = []
    return list(found.values())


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
