"""Known ScopeMetrics messages, grouped by where their times and values stand."""

import zlib
from dataclasses import dataclass, field

from racktel.model.layout import Frame, Layout
from racktel.model.template import Indices, take_apart


@dataclass(eq=False, slots=True)
class Known:
    shape: "Shape"
    checksum: int
    blank: bytes
    layout: Layout


@dataclass(eq=False, slots=True)
class Shape:
    """Messages of one length with holes in the same places, such as hosts with other devices."""

    length: int
    offsets: Indices
    members: dict[int, Known] = field(default_factory=dict)

    def add(self, blank: bytes, layout: Layout) -> Known:
        known = Known(self, zlib.crc32(blank), blank, layout)
        self.members[known.checksum] = known
        return known

    def find(self, encoded: bytes) -> tuple[Known, Frame] | None:
        blank, row = take_apart(encoded, self.offsets)
        # The checksum only picks a candidate; every byte is compared.
        if len(self.members) == 1:
            known: Known | None = next(iter(self.members.values()))
        else:
            known = self.members.get(zlib.crc32(blank))
        if known and blank == known.blank:
            return known, Frame(known.layout, row, encoded)
        return None
