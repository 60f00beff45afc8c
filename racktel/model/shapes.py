"""Known ScopeMetrics messages, grouped by where their times and values stand."""

import zlib
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from racktel.model.layout import Frame, Layout
from racktel.model.template import SPARE, Indices, Words, take_apart

_MASKED_FROM = 4096  # bytes; a mask blanks a long message faster than its holes can be visited


@dataclass(eq=False, slots=True)
class Known:
    shape: "Shape"
    checksum: int
    blank: bytes
    layout: Layout
    first_checksum: int | None  # of the message that it was learnt from, until another has come


@dataclass(eq=False, slots=True)
class Shape:
    """Messages of one length with holes in the same places, such as hosts with other devices."""

    length: int
    offsets: Indices
    members: dict[int, Known] = field(default_factory=dict)
    _mask: NDArray[np.uint8] | None = None

    def add(self, blank: bytes, layout: Layout, first: bytes) -> Known:
        known = Known(self, zlib.crc32(blank), blank, layout, zlib.crc32(first))
        self.members[known.checksum] = known
        return known

    def find(self, encoded: bytes) -> tuple[Known, Frame] | None:
        blank, row = self._take_apart(encoded)
        # The checksum only picks a candidate; every byte is compared.
        if len(self.members) == 1:
            known: Known | None = next(iter(self.members.values()))
        else:
            known = self.members.get(zlib.crc32(blank))
        if known and blank == known.blank:
            return known, Frame(known.layout, row, encoded)
        return None

    def _take_apart(self, encoded: bytes) -> tuple[bytearray, Words]:
        if self.length < _MASKED_FROM:
            return take_apart(encoded, self.offsets)
        if self._mask is None:
            self._mask = np.frombuffer(take_apart(b"\xff" * self.length, self.offsets)[0], np.uint8)
        buffer = bytearray().join((encoded, SPARE))
        # As bytes, since NumPy is slow to gather integers that are not aligned.
        row = np.ndarray((self.length + 1,), "V8", buffer, 0, (1,))[self.offsets].view(np.uint64)
        every = np.frombuffer(buffer, np.uint8)
        every &= self._mask
        return buffer, row
