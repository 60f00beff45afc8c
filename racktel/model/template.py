"""A ScopeMetrics message with holes where its times and values go."""

import struct
from collections.abc import Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from racktel.model import wire
from racktel.model.attributes import encode_attributes
from racktel.model.series import (
    COUNT,
    FIRST_BUCKET,
    HAS_MAX,
    HAS_MIN,
    HAS_START,
    HAS_SUM,
    MAX,
    MIN,
    SUM,
    Kind,
    Metric,
    Scope,
    Series,
)

Words = NDArray[np.uint64]
Indices = NDArray[np.intp]

SPARE = bytes(8)
ATTRIBUTES_FIELD = {
    Kind.GAUGE: 7,
    Kind.SUM: 7,
    Kind.HISTOGRAM: 9,
    Kind.EXPONENTIAL_HISTOGRAM: 1,
    Kind.SUMMARY: 7,
}
FLAGS_FIELD = {
    Kind.GAUGE: 8,
    Kind.SUM: 8,
    Kind.HISTOGRAM: 10,
    Kind.EXPONENTIAL_HISTOGRAM: 10,
    Kind.SUMMARY: 8,
}
MIN_FIELD = {Kind.HISTOGRAM: 11, Kind.EXPONENTIAL_HISTOGRAM: 12}  # max is the next field


def words_at_every_byte(buffer: bytearray) -> Words:
    """A view in which element i is the 8 bytes from byte i on, so one index reaches any field."""
    return np.ndarray((len(buffer) - 7,), np.uint64, buffer, strides=(1,))


class Template:
    """`blank` is the message with zeros in the holes, then 8 spare bytes.

    `offsets` has one entry for each word of a frame's row. A word that the message does not
    carry points at the spare bytes, so reading and writing need no second index.
    """

    __slots__ = ("blank", "offsets", "size")

    def __init__(self, blank: bytes, offsets: Indices) -> None:
        self.blank = blank
        self.offsets = offsets
        self.size = len(blank) - len(SPARE)

    def fill(self, row: Words) -> memoryview:
        buffer = bytearray(self.blank)
        words_at_every_byte(buffer)[self.offsets] = row
        return memoryview(buffer)[: self.size]


def take_apart(encoded: bytes, offsets: Indices) -> tuple[bytearray, Words]:
    """Split a message into its blank and the words at `offsets`: the reverse of `fill`."""
    buffer = bytearray().join((encoded, SPARE))
    words = words_at_every_byte(buffer)
    row = words[offsets]
    words[offsets] = 0
    return buffer, row


class _Piece:
    """Part of a message, and which word of the row each of its holes takes."""

    def __init__(self, start: bytes = b"") -> None:
        self.data = bytearray(start)
        self.holes: list[tuple[int, int]] = []

    def hole(self, field: int, word: int) -> None:
        self.data.append(wire.tag(field, wire.FIXED64))
        self.packed_hole(word)

    def packed_hole(self, word: int) -> None:
        self.holes.append((word, len(self.data)))
        self.data += SPARE

    def embed(self, field: int, inner: "_Piece") -> None:
        self.data += wire.header(field, len(inner.data))
        shift = len(self.data)
        self.holes += [(word, at + shift) for word, at in inner.holes]
        self.data += inner.data


def lay_out(scope: Scope, series: Sequence[Series]) -> Template:
    identity = wire.text(1, scope.name) + wire.text(2, scope.version)
    message = _Piece(wire.delimited(1, identity + encode_attributes(3, scope.attributes)))
    count = len(series)
    cell = 2 * count
    for metric, run in groupby(enumerate(series), lambda entry: entry[1].metric):
        points = _Piece()
        for index, one in run:
            points.embed(1, _point(one, index, count + index, cell))
            cell += one.cells
        message.embed(2, _metric(metric, points))
    message.data += wire.text(3, scope.schema_url)
    offsets = np.full(cell, len(message.data), np.intp)
    if message.holes:
        holes = np.array(message.holes)
        offsets[holes[:, 0]] = holes[:, 1]
    return Template(bytes(message.data + SPARE), offsets)


def _metric(metric: Metric, points: _Piece) -> _Piece:
    if metric.kind not in (Kind.GAUGE, Kind.SUMMARY):
        points.data += b"\x10\x01" if metric.delta else b"\x10\x02"
    if metric.monotonic:
        points.data += b"\x18\x01"
    piece = _Piece(
        wire.text(1, metric.name) + wire.text(2, metric.description) + wire.text(3, metric.unit)
    )
    piece.embed(metric.kind, points)
    piece.data += encode_attributes(12, metric.metadata)
    return piece


def _point(series: Series, start_word: int, time_word: int, cell: int) -> _Piece:
    kind = series.metric.kind
    point = _Piece(encode_attributes(ATTRIBUTES_FIELD[kind], series.attributes))
    if series.optional & HAS_START:
        point.hole(2, start_word)
    point.hole(3, time_word)
    if kind <= Kind.SUM:
        point.hole(4 if series.is_float else 6, cell)
    else:
        _distribution(point, series, cell)
    if series.flags:
        point.data += bytes([wire.tag(FLAGS_FIELD[kind], wire.VARINT)]) + wire.varint(series.flags)
    point.data += series.rest
    return point


def _distribution(point: _Piece, series: Series, cell: int) -> None:
    kind = series.metric.kind
    point.hole(4, cell + COUNT)
    if series.optional & HAS_SUM:
        point.hole(5, cell + SUM)
    if series.optional & HAS_MIN:
        point.hole(MIN_FIELD[kind], cell + MIN)
    if series.optional & HAS_MAX:
        point.hole(MIN_FIELD[kind] + 1, cell + MAX)
    first = cell + FIRST_BUCKET
    if kind is Kind.EXPONENTIAL_HISTOGRAM:
        point.hole(7, first)
    elif kind is Kind.SUMMARY:
        for index, quantile in enumerate(series.bounds):
            entry = _Piece(b"\x09" + struct.pack("<d", quantile))
            entry.hole(2, first + index)
            point.embed(6, entry)
    else:
        if series.buckets:
            point.data += wire.header(6, 8 * series.buckets)
            for index in range(series.buckets):
                point.packed_hole(first + index)
        if series.bounds:
            point.data += wire.delimited(7, struct.pack(f"<{len(series.bounds)}d", *series.bounds))
