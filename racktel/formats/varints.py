"""Protobuf's varints, a whole array at a time."""

import numpy as np
from numpy.typing import NDArray

from racktel.model.template import Indices, Words

_SHIFTS = np.arange(0, 70, 7, dtype=np.uint64)
_LONGER_FROM = np.uint64(1) << _SHIFTS[1:]


def decode(data: bytes) -> Words:
    octets = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(octets < 128)
    numbers = octets[ends].astype(np.uint64)
    if len(ends) < len(octets):
        # From each one's last byte backwards. Before the first stands the last, which ends one.
        rows = np.flatnonzero(octets[ends - 1] > 127)
        at = ends[rows] - 1
        while len(rows):
            numbers[rows] = numbers[rows] << np.uint64(7) | octets[at] & 127
            goes_on = octets[at - 1] > 127
            rows, at = rows[goes_on], at[goes_on] - 1
    return numbers


def sizes(numbers: Words) -> Indices:
    return np.searchsorted(_LONGER_FROM, numbers, "right") + 1


def encode(numbers: Words) -> tuple[bytes, Indices]:
    """The bytes, and where each number begins in them; then their length."""
    lengths = sizes(numbers)
    edges = np.zeros(len(numbers) + 1, np.intp)
    np.cumsum(lengths, out=edges[1:])
    octets = np.empty(edges[-1], np.uint8)
    at = edges[:-1]
    while len(numbers):
        octets[at] = numbers.astype(np.uint8)
        longer = np.flatnonzero(numbers > 127)
        numbers, at = numbers[longer] >> np.uint64(7), at[longer]
        octets[at] |= 128
        at = at + 1
    return octets.tobytes(), edges


def zigzag(numbers: NDArray[np.int64]) -> Words:
    return (numbers << 1 ^ numbers >> 63).view(np.uint64)
