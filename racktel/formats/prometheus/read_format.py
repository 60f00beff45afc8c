"""As much of Prometheus's remote read as it takes to ask which samples a store has."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import cramjam

from racktel.model import wire

EncodedPairs: TypeAlias = frozenset[bytes]  # a series' labels, each as a Label message

MAX_REPLY_BYTES = 16 * 2**20
_FIRST, _SAMPLE, _HISTOGRAM = wire.tag(1), wire.tag(2), wire.tag(4)
# The fields with the time and the value of a Sample, and with the time and the sum of a Histogram.
_TIME_AND_VALUE = {
    _SAMPLE: (wire.tag(2, wire.VARINT), wire.tag(1, wire.FIXED64)),
    _HISTOGRAM: (wire.tag(15, wire.VARINT), wire.tag(3, wire.FIXED64)),
}
_BY_PATTERN = bytes((wire.tag(1, wire.VARINT), 2))
_SPECIAL = re.compile(rb"[\\.+*?()|\[\]{}^$]")


class StoredSample(NamedTuple):
    time_ms: int
    bits: bytes
    is_histogram: bool


class TimeSeries(NamedTuple):
    data: bytes
    start: int
    end: int

    @staticmethod
    def of(field: bytes) -> "TimeSeries":
        """From a whole field of a WriteRequest."""
        return TimeSeries(field, *next(wire.fields(field))[1:])

    def labels(self) -> EncodedPairs:
        found = []
        for key, start, end in wire.fields(*self):
            if key != _FIRST:
                break
            found.append(self.data[start:end])
        return frozenset(found)

    def samples(self) -> Iterator[StoredSample]:
        data = self.data
        for key, start, end in wire.fields(*self):
            if tags := _TIME_AND_VALUE.get(key):
                time_ms, bits = 0, bytes(8)  # a zero is left out
                for tag, first, last in wire.fields(data, start, end):
                    if tag == tags[0]:
                        time_ms = wire.read_varint(data, first)[0]
                    elif tag == tags[1]:
                        bits = data[first:last]
                yield StoredSample(time_ms, bits, key == _HISTOGRAM)


def name_and_value(label: bytes) -> tuple[bytes, bytes]:
    name, value, *_ = [label[start:end] for _, start, end in wire.fields(label)] + [b"", b""]
    return name, value


def encode_query(wanted: Mapping[bytes, Iterable[bytes]], first_ms: int, last_ms: int) -> bytes:
    """A field of a ReadRequest, for the series whose labels each have one of the wanted values.

    All are patterns: Prometheus takes a plain match of an external label for that label's absence.
    """
    query = b"\x08" + wire.varint(first_ms) + b"\x10" + wire.varint(last_ms)
    for name, values in wanted.items():
        pattern = b"|".join(_SPECIAL.sub(rb"\\\g<0>", value) for value in values)
        query += wire.delimited(
            3, _BY_PATTERN + wire.delimited(2, name) + wire.delimited(3, pattern)
        )
    return wire.delimited(1, query)


def read_reply(body: bytes, queries: int) -> Iterator[tuple[int, TimeSeries]]:
    """Each series, with the number of its query. Any other text gives ValueError or IndexError."""
    if wire.read_varint(body[:10], 0)[0] > MAX_REPLY_BYTES:
        raise ValueError(f"the reply is over {MAX_REPLY_BYTES:,} bytes")
    try:
        data = bytes(cramjam.snappy.decompress_raw(body))
    except cramjam.DecompressionError:
        raise ValueError("the reply is not remote read's") from None
    results = wire.fields(data)
    for number in range(queries):
        key, start, end = next(results, (0, 0, 0))
        if key != _FIRST:
            raise ValueError("the reply is not remote read's")
        for key, first, last in wire.fields(data, start, end):
            if key == _FIRST:
                yield number, TimeSeries(data, first, last)
