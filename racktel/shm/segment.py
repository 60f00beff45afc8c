"""Builds a tree of metrics in one segment."""

import platform
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from racktel.shm import format as layout
from racktel.shm import sysv
from racktel.shm.format import Architecture, NodeType

NATIVE = layout.AARCH64 if platform.machine() in ("aarch64", "arm64") else layout.X86_64
_LAST_BOUND = 2**64 - 1


class SegmentFull(MemoryError):
    """Space in a segment is never freed; ask for a larger one."""


@dataclass(slots=True)
class Slots:
    """Where a metric's numbers are, as indices into `SegmentWriter.words`."""

    value: int
    stats: int
    buckets: tuple[int, ...]

    def move_to(self, other: "Slots") -> None:
        self.value, self.stats, self.buckets = other.value, other.stats, other.buckets


class SegmentWriter:
    """Not thread-safe. A node is linked in only once it is whole, so readers need no lock."""

    def __init__(
        self,
        key: int,
        root_name: str,
        size: int = layout.CLIENT_SEGMENT_BYTES,
        mode: int = 0o660,
        architecture: Architecture = NATIVE,
    ) -> None:
        self.key = key
        self._size = size = size // 8 * 8
        self._architecture = architecture
        self.shmid = sysv.create(key, size, mode)
        self.memory, self._base = sysv.attach(self.shmid, size, writable=True)
        self.words = self.memory.cast("Q")
        self.doubles = self.memory.cast("d")
        self._used = architecture.header_bytes
        self._last_child: dict[int, int] = {}
        self._directories: dict[tuple[str, ...], int] = {}
        self._metrics: set[tuple[str, ...]] = set()
        root = self._directories[()] = self._node(root_name, NodeType.DIRECTORY, 0)
        free, first_free = size - self._used, self._base + self._used
        header = layout.HEADER.pack(self._base, key, 0, size, free, first_free, self._base + root)
        self.memory[: len(header)] = header

    def directory(self, path: Sequence[str]) -> int:
        path = tuple(path)
        if path in self._metrics:
            raise ValueError(f"`{'/'.join(path)}` is a metric, so nothing can go below it")
        if path not in self._directories:
            parent = self.directory(path[:-1])
            self._directories[path] = self._node(path[-1], NodeType.DIRECTORY, 0)
            self._adopt(parent, self._directories[path])
        return self._directories[path]

    def metric(
        self,
        path: Sequence[str],
        kind: NodeType,
        description: str = "",
        unit: str = "",
        bounds: Sequence[int] = (),
    ) -> Slots:
        """`bounds` are a histogram's inclusive upper bounds; one more bucket takes the rest."""
        path = tuple(path)
        if path in self._metrics or path in self._directories:
            raise ValueError(f"`{'/'.join(path)}` exists already")
        parent = self.directory(path[:-1])
        has_stats = kind in (NodeType.STATS_GAUGE, NodeType.DURATION)
        stats = self._allocate(layout.STATS_BYTES) if has_stats else 0
        histogram, counters = self._histogram(bounds) if bounds else (0, [])
        record = self._record(stats, histogram, description, unit)
        node = self._node(path[-1], kind, record)
        for counter, _ in counters:
            self._adopt(node, counter)
        self._adopt(parent, node)
        self._metrics.add(path)
        return Slots(record // 8, stats // 8, tuple(value // 8 for _, value in counters))

    def link(self, path: Sequence[str], key: int) -> Slots:
        """Put the segment with that key at `path`, under the name of its own root."""
        slots = self.metric(path, NodeType.LINK)
        self.words[slots.value] = key
        return slots

    def remove(self) -> None:
        """Readers that are attached still see the final values."""
        self.memory[layout.FLAGS_AT] |= layout.DELETED
        sysv.remove(self.shmid)

    def detach(self) -> None:
        """Carry on in a private copy, so that late writes do no harm."""
        copy = bytearray(self._size)
        copy[: self._used] = self.memory[: self._used]
        self.memory = memoryview(copy)
        self.words, self.doubles = self.memory.cast("Q"), self.memory.cast("d")

    def _histogram(self, bounds: Sequence[int]) -> tuple[int, list[tuple[int, int]]]:
        highs = [*bounds, _LAST_BOUND]
        table, counters = self._allocate(layout.BUCKET.size * len(highs)), []
        for index, high in enumerate(highs):
            low = highs[index - 1] + 1 if index else 0
            record = self._record(0, 0, "", "")
            name = f"{low}_{'inf' if high == _LAST_BOUND else high}"
            node = self._node(name, NodeType.COUNTER, record)
            at = table + index * layout.BUCKET.size
            layout.BUCKET.pack_into(self.memory, at, low, high, self._base + node)
            counters.append((node, record))
        histogram, width = self._allocate(layout.HISTOGRAM.size), min(highs[0] + 1, 2**31 - 1)
        layout.HISTOGRAM.pack_into(
            self.memory, histogram, self._base + table, 0, len(highs), width, 2
        )
        return histogram, counters

    def _record(self, stats: int, histogram: int, description: str, unit: str) -> int:
        texts = self._text(description, layout.MAX_DESCRIPTION), self._text(unit, layout.MAX_UNIT)
        record = self._allocate(layout.METRIC.size)
        layout.METRIC.pack_into(
            self.memory, record, *map(self._pointer, (stats, histogram, *texts))
        )
        return record

    def _node(self, name: str, kind: NodeType, record: int) -> int:
        if not name:
            raise ValueError("a name is empty")
        node = self._allocate(self._architecture.node_bytes)
        text = self._text(name, layout.MAX_NAME)
        layout.NODE.pack_into(self.memory, node, 0, 0, self._base + text, kind, self.key)
        self.words[(node + self._architecture.metric_at) // 8] = self._pointer(record)
        self.memory[node + self._architecture.readable_at] = kind != NodeType.DIRECTORY
        return node

    def _adopt(self, parent: int, child: int) -> None:
        last = self._last_child.get(parent)
        at = parent + layout.CHILD_AT if last is None else last + layout.SIBLING_AT
        self.words[at // 8] = self._base + child
        self._last_child[parent] = child

    def _text(self, text: str, limit: int) -> int:
        raw = text.encode(errors="surrogateescape")
        if len(raw) >= limit or b"\0" in raw:
            raise ValueError(f"`{text[:40]}` must be under {limit} bytes and hold no NUL")
        if not raw:
            return 0
        at = self._allocate(len(raw) + 1)
        self.memory[at : at + len(raw)] = raw
        return at

    def _pointer(self, offset: int) -> int:
        return self._base + offset if offset else 0

    def _allocate(self, size: int) -> int:
        at, used = self._used, self._used + (size + 7) // 8 * 8
        if used > self._size:
            raise SegmentFull(f"the segment's {self._size:,} bytes are used up")
        self._used = used
        counts = struct.pack("<QQ", self._size - used, self._base + used)
        self.memory[layout.FREE_BYTES_AT : layout.FREE_BYTES_AT + 16] = counts
        return at
