"""Remote write 1.0's WriteRequest, built from pieces that are encoded once.

A TimeSeries is its sample's own labels, interleaved by name with its resource's. The first kind is
kept for each layout and the second for each resource, so nothing is kept for a pair of them.
Lengths and times are varints padded to a fixed width, so arrays fill them in for a whole request.
A large layout that comes often also gets a form: its series, joined, with blanks to fill in.
"""

import struct
import sys
import time
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain, count, pairwise, repeat
from typing import Any, NamedTuple

import cramjam
import numpy as np
from numpy.typing import NDArray

from racktel.caching import BoundedCache
from racktel.formats.labels import Labels
from racktel.formats.prometheus.exemplars import SPAN_BYTES, TRACE_BYTES, Exemplars
from racktel.formats.samples import Family, Sample
from racktel.model import wire
from racktel.model.template import Indices, Words, words_at_every_byte

STALE_MARKER = 0x7FF0_0000_0000_0002  # the bits of the NaN that ends a series

_HEAD = b"\x0a" + bytes(4)  # a TimeSeries and its length
_TAIL = b"\x12\x11\x09" + bytes(16)  # a Sample: its value, then the tag and 7 bytes of its time
SAMPLE_BYTES = len(_TAIL)
_FORM_SAMPLES, _FORM_USES = 200, 4  # with fewer, a form does not pay
_METADATA_TYPES = {"counter": 1, "gauge": 2, "histogram": 3, "summary": 5}

# Hosts that differ in one device have different layouts, made of nearly the same pieces.
_pieces: BoundedCache[bytes, bytes] = BoundedCache(16 * 2**20)


def encode_label(name: str, value: str) -> bytes:
    return wire.delimited(1, wire.text(1, name) + wire.text(2, value))


_SPAN_DIGITS, _TRACE_DIGITS = 2 * SPAN_BYTES, 2 * TRACE_BYTES
_ID_LABELS = np.frombuffer(
    encode_label("span_id", "#" * _SPAN_DIGITS) + encode_label("trace_id", "#" * _TRACE_DIGITS),
    np.uint8,
)
_DIGITS_AT = np.flatnonzero(_ID_LABELS == ord("#"))
# An Exemplar with those labels begins with as many bytes as a Sample has, so it can take its place.
_EXEMPLAR_START = int.from_bytes([0x1A, len(_TAIL) - 2 + len(_ID_LABELS), 0x11], "little")
MAX_EXEMPLAR_BYTES = 1000


def encode_labels(labels: Labels) -> bytes:
    return b"".join(encode_label(*pair) for pair in sorted(labels))


def encode_series(labels: bytes, value: float, time_ns: int) -> bytes:
    """One TimeSeries as a field of the request, for the few that no template covers."""
    sample = b"\x09" + struct.pack("<d", value) + b"\x10" + wire.varint(time_ns // 10**6)
    return wire.delimited(1, labels + wire.delimited(2, sample))


def compress(plain: bytes | bytearray | memoryview) -> bytes:
    return bytes(cramjam.snappy.compress_raw(plain))


def encode_metadata(family: Family) -> bytes:
    kind = bytes([wire.tag(1, wire.VARINT), _METADATA_TYPES[family.type]])
    return _shared(wire.delimited(3, kind + wire.text(2, family.name) + wire.text(4, family.help)))


def _shared(piece: bytes) -> bytes:
    return _pieces.get(piece) or _pieces.put(piece, piece, 200 + len(piece))


def _padded_varints(numbers: Words, width: int) -> Words:
    """Each number as a varint of exactly `width` bytes, in the low bytes of a word."""
    spread = np.full(len(numbers), int.from_bytes(b"\x80" * (width - 1), "little"), np.uint64)
    for place in range(width):
        spread |= (numbers & np.uint64(127 << 7 * place)) << np.uint64(place)
    return spread


def _fill_lengths(body: bytearray, lengths: Indices) -> Indices:
    """Of the TimeSeries with which `body` begins. Returns where each ends."""
    ends = np.cumsum(lengths)
    quads: NDArray[Any] = np.ndarray((len(body) - 3,), "<u4", body, 0, (1,))
    quads[ends - lengths + 1] = _padded_varints((lengths - len(_HEAD)).view(np.uint64), 4)
    return ends


def _fill_numbers(
    body: bytearray, ends: Indices, values: NDArray[np.float64], times_ns: Words, time_field: int
) -> None:
    pairs, tag = np.empty((len(ends), 2), np.uint64), wire.tag(time_field, wire.VARINT)
    pairs[:, 0] = values.view(np.uint64)
    if len(ends) and not np.count_nonzero(times_ns != times_ns[0]):
        pairs[:, 1] = _padded_time(times_ns.item(0) // 10**6) << 8 | tag
    else:
        milliseconds = _padded_varints(times_ns // np.uint64(10**6), 7)
        pairs[:, 1] = milliseconds << np.uint64(8) | np.uint64(tag)
    _at_every_byte(body, 16)[ends - 16] = pairs.view("V16").ravel()


@lru_cache(maxsize=256)
def _padded_time(milliseconds: int) -> int:
    return sum((milliseconds >> 7 * at & 127 | 128 * (at < 6)) << 8 * at for at in range(7))


def _at_every_byte(body: bytearray, width: int) -> NDArray[np.void]:
    return np.ndarray((max(len(body) - width + 1, 0),), f"V{width}", body, 0, (1,))


def _encode_exemplar(found: Exemplars, row: int) -> bytes:
    numbers = struct.pack("<cdc", b"\x11", found.values[row], b"\x18")
    time_ms = wire.varint(int(found.times[row]) // 10**6)
    return wire.delimited(3, encode_labels(found.pairs(row)) + numbers + time_ms)


class _Form(NamedTuple):
    """A template's TimeSeries, for any resource whose labels have the same lengths."""

    blank: bytes
    gaps: list[Indices]  # where each begins, in each TimeSeries
    ends: Indices

    def filled(
        self, fillings: Sequence[bytes], values: NDArray[np.float64], times_ns: Words
    ) -> bytearray:
        body = bytearray(self.blank)
        for places, filling in zip(self.gaps, fillings, strict=True):
            if filling:
                _at_every_byte(body, len(filling))[places] = np.void(filling)
        _fill_numbers(body, self.ends, values, times_ns, time_field=2)
        return body


class _Forms:
    """With more layouts than fit, most go without: making forms in turn would cost more."""

    def __init__(self) -> None:
        self.kept: BoundedCache[tuple[int, ...], _Form] = BoundedCache(48 * 2**20)
        self._next_swap = 0.0

    def admits(self, size: int) -> bool:
        if self.kept.weight + size <= self.kept.capacity:
            return True
        if (now := time.monotonic()) < self._next_swap or size > self.kept.capacity // 8:
            return False
        self._next_swap = now + 1
        return True


_forms, _serials = _Forms(), count()


class SeriesTemplate:
    """Samples as TimeSeries, with gaps for resource labels of the given (sorted) names."""

    __slots__ = ("_pieces", "_serial", "_spans", "_stride", "_uses", "lengths", "size")

    def __init__(self, samples: Sequence[Sample], names: Sequence[str]) -> None:
        own = {name for sample in samples for name, _ in sample.labels} | {"__name__"}
        # Resource labels with no sample's label between them fill one gap together.
        cuts = sorted({bisect(names, name) for name in own} | {0, len(names)})
        segment_of = {name: cuts.index(bisect(names, name)) for name in own}
        self._spans = tuple(slice(*span) for span in pairwise(cuts))
        self._stride = 2 * len(cuts) - 1
        self._pieces: list[bytes] = []
        encoded: dict[tuple[str, str], bytes] = {}
        lengths = []
        for sample in samples:
            row = [_HEAD] + [b""] * (self._stride - 1)
            for pair in sorted((("__name__", sample.name), *sample.labels)):
                label = encoded.get(pair) or encoded.setdefault(pair, encode_label(*pair))
                row[2 * segment_of[pair[0]]] += label
            row[-1] += _TAIL
            self._pieces += [piece and _shared(piece) for piece in row]
            lengths.append(sum(map(len, row)))
        self.lengths = np.array(lengths, np.uint32)
        self.size = sum(lengths)
        self._serial, self._uses = next(_serials), 0

    def finished(
        self, labels: Sequence[bytes], values: NDArray[np.float64], times_ns: Words
    ) -> bytearray | None:
        """All its TimeSeries, if it has a form for such labels."""
        self._uses += 1
        if len(self.lengths) < _FORM_SAMPLES or self._uses < _FORM_USES:
            return None
        fillings = [b"".join(labels[span]) for span in self._spans]
        key = self._serial, *map(len, fillings)
        if (form := _forms.kept.get(key)) is None:
            weight = self.size + len(self.lengths) * (sum(key[1:]) + 8 * len(key))
            if not _forms.admits(weight):
                return None
            form = _forms.kept.put(key, self._form(labels), weight)
        return form.filled(fillings, values, times_ns)

    def _form(self, labels: Sequence[bytes]) -> _Form:
        pieces = self.pieces(labels, 0, len(self.lengths))
        blank = bytearray().join(pieces)
        ends = _fill_lengths(blank, self.lengths + np.int64(sum(map(len, labels))))
        piece_ends = np.cumsum([*map(len, pieces)]).reshape(-1, self._stride)
        gaps = [piece_ends[:, 2 * gap].copy() for gap in range(len(self._spans))]
        return _Form(bytes(blank), gaps, ends)

    def pieces(self, labels: Sequence[bytes], start: int, end: int) -> list[bytes]:
        """Samples `start` to `end`. `labels` has an encoded label, or nothing, for each name."""
        pieces = self._pieces[start * self._stride : end * self._stride]
        for gap, span in enumerate(self._spans):
            pieces[2 * gap + 1 :: self._stride] = [b"".join(labels[span])] * (end - start)
        return pieces

    def labels(self, labels: Sequence[bytes], rows: Sequence[int]) -> list[bytes]:
        """All the labels of some samples, for a TimeSeries that holds something else."""
        inner, columns = slice(len(_HEAD), -len(_TAIL)), self._columns(labels, rows)
        return [b"".join(pieces)[inner] for pieces in zip(*columns, strict=False)]

    def exemplars(self, labels: Sequence[bytes], found: Exemplars) -> bytes | bytearray:
        """A TimeSeries for each, with the labels of its sample."""
        rows = found.samples.tolist()
        if not found.have_only_ids:
            return b"".join(
                wire.delimited(1, own + _encode_exemplar(found, row))
                for row, own in enumerate(self.labels(labels, rows))
            )
        ids = np.tile(_ID_LABELS, (len(rows), 1))
        digits = np.frombuffer(found.labels.tobytes().hex().encode(), np.uint8)
        ids[:, _DIGITS_AT] = digits.reshape(len(rows), -1)
        columns = *self._columns(labels, rows), ids.view(f"V{len(_ID_LABELS)}").ravel().tolist()
        body = bytearray().join(chain.from_iterable(zip(*columns, strict=False)))
        lengths = self.lengths[found.samples] + np.int64(sum(map(len, labels)) + len(_ID_LABELS))
        tails = _fill_lengths(body, lengths) - len(_ID_LABELS)
        words_at_every_byte(body)[tails - len(_TAIL)] = _EXEMPLAR_START
        _fill_numbers(body, tails, found.values, found.times, time_field=3)
        return body

    def _columns(self, labels: Sequence[bytes], rows: Sequence[int]) -> list[Iterable[bytes]]:
        own, stride = self._pieces, self._stride
        columns: list[Iterable[bytes]] = [[own[row * stride] for row in rows]]
        for gap, span in enumerate(self._spans, 1):
            columns += repeat(b"".join(labels[span])), [own[row * stride + 2 * gap] for row in rows]
        return columns


class _Unfinished(NamedTuple):
    """TimeSeries that still lack their lengths and numbers."""

    lengths: NDArray[np.uint32]
    resource_bytes: int
    values: NDArray[np.float64]
    times_ns: Words


class _Finished(NamedTuple):
    compressed: bytes
    size: int
    place: int  # among the bytes of those that are unfinished


class WriteRequest:
    """Collects samples, then encodes all that had no form with one pass over arrays."""

    def __init__(self) -> None:
        self.size = 0
        self._pieces: list[bytes] = []
        self._lengths: list[tuple[NDArray[np.uint32], int]] = []  # with the resource's bytes
        self._unfinished: list[_Unfinished] = []
        self._unfinished_bytes = 0
        self._finished: list[_Finished] = []
        self._others: list[bytes] = []

    def add(
        self,
        template: SeriesTemplate,
        labels: Sequence[bytes],
        values: NDArray[np.float64],
        times_ns: Words,
        start: int = 0,
        room: int = sys.maxsize,
    ) -> int:
        """Add the samples from `start` that fit in `room` bytes. Returns the first one left.

        The arrays may stop short of the template's last sample.
        """
        end, lengths = len(values), template.lengths
        each = sum(map(len, labels))
        size = template.size + each * end
        if start or size > room or end < len(lengths):
            sizes = np.cumsum(lengths[start:end] + np.int64(each))
            fitting = max(int(np.searchsorted(sizes, room, "right")), 0 if self.size else 1)
            if not fitting:
                return start
            end, size = start + fitting, int(sizes[fitting - 1])
            lengths, values, times_ns = lengths[start:end], values[start:end], times_ns[start:end]
        self.size += size
        self._lengths.append((lengths, each))
        is_whole = len(lengths) == len(template.lengths)
        if is_whole and (finished := template.finished(labels, values, times_ns)):
            # Now, while it is in the CPU's cache, and so that its memory serves the next.
            self._finished.append(_Finished(compress(finished), size, self._unfinished_bytes))
            return end
        # Joined now, while the pieces are in the CPU's cache: a join also takes 80 bytes a piece.
        self._pieces.append(b"".join(template.pieces(labels, start, end)))
        self._unfinished.append(_Unfinished(lengths, each, values, times_ns))
        self._unfinished_bytes += size
        return end

    def add_encoded(self, field: bytes) -> None:
        """A whole field of the request: a TimeSeries, or metadata."""
        self.size += len(field)
        self._others.append(field)

    def fields(self) -> list[bytes]:
        """Each by itself: the samples of every `add`, then those of `add_encoded`."""
        body = self.encode()
        lengths = (length + each for own, each in self._lengths for length in own.tolist())
        return [body[a:b] for a, b in pairwise(accumulate(lengths, initial=0))] + self._others

    def encode(self) -> bytes:
        return bytes(cramjam.snappy.decompress_raw(self.compressed()))

    def compressed(self) -> bytes:
        """Snappy's format is a length and then elements, and those of several can be joined."""
        elements = (memoryview(own)[len(wire.varint(size)) :] for own, size in self._stretches())
        return b"".join((wire.varint(self.size), *elements))

    def _stretches(self) -> Iterator[tuple[bytes, int]]:
        """Each compressed, with its plain size."""
        rest, start = memoryview(self._without_forms()), 0
        for compressed, size, place in self._finished:
            if start < place:
                yield compress(rest[start:place]), place - start
            yield compressed, size
            start = place
        if start < len(rest):
            yield compress(rest[start:]), len(rest) - start

    def _without_forms(self) -> bytearray:
        body = bytearray().join(self._pieces + self._others)
        if self._unfinished:
            own, resource_bytes, values, times = zip(*self._unfinished, strict=True)
            lengths = np.repeat(resource_bytes, [*map(len, own)]) + np.concatenate(own)
            ends = _fill_lengths(body, lengths)
            _fill_numbers(body, ends, np.concatenate(values), np.concatenate(times), time_field=2)
        return body
