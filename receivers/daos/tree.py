"""Parses a copy of one segment. Any local user can write these bytes, so trust none of them."""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from racktel.api import BadData
from racktel.shm import format as layout
from racktel.shm.format import Architecture, NodeType

MAX_DEPTH = 32
MAX_BUCKETS = 256

Path = tuple[str, ...]
_ARCHITECTURES = {one.header_bytes: one for one in (layout.X86_64, layout.AARCH64)}
_TYPES = {int(kind): kind for kind in NodeType}
_POINTER = struct.Struct("<Q")


class SegmentHeader(NamedTuple):
    base: int
    key: int
    deleted: bool
    used: int
    architecture: Architecture


class Leaf(NamedTuple):
    """A metric, apart from where it is: equal in all processes that registered the same one."""

    path: Path  # below the segment's root
    type: NodeType
    description: str
    unit: str
    has_stats: bool
    bounds: tuple[int, ...]  # each bucket's inclusive upper bound

    @property
    def words(self) -> int:
        """Two of data (four for meminfo), five of stats, then the buckets."""
        return (4 if self.type is NodeType.MEMINFO else 2) + 5 * self.has_stats + len(self.bounds)


@dataclass
class Tree:
    root_name: str
    leaves: list[Leaf] = field(default_factory=list)
    links: list[tuple[Path, int]] = field(default_factory=list)  # the link's directory, its key
    job: str | None = None  # as racktel.shm names it
    value_words: list[int] = field(default_factory=list)  # each leaf's words, in order
    # While these words stay the same, so does the tree.
    structure_words: list[int] = field(default_factory=list)
    unfinished: int = 0  # nodes that were half built, or point outside the segment


class _Outside(Exception):
    """A pointer beyond the used part: wild, or to something that is still being built."""


def parse_header(start: bytes, key: int, size: int) -> SegmentHeader | None:
    """None unless this is DAOS telemetry. A removed segment is listed with key 0."""
    if len(start) < layout.HEADER.size:
        return None
    base, own_key, flags, total, free, first_free, root = layout.HEADER.unpack_from(start)
    used, architecture = first_free - base, _ARCHITECTURES.get(root - base)
    # The two counts are updated one after the other, so they may differ by one allocation.
    balanced = abs(used + free - total) <= 2**16
    if key not in (0, own_key) or total != size or not balanced or architecture is None:
        return None
    if not architecture.header_bytes + architecture.node_bytes <= used <= size:
        return None
    return SegmentHeader(base, own_key, bool(flags & layout.DELETED), used // 8 * 8, architecture)


def parse_tree(data: bytes, header: SegmentHeader, max_nodes: int) -> Tree:
    """`data` is the used part of the segment. Raises BadData for a loop or too large a tree."""
    try:
        return _Parser(data, header, max_nodes).parse()
    except _Outside:
        raise BadData("its root has no name") from None


class _Parser:
    def __init__(self, data: bytes, header: SegmentHeader, max_nodes: int) -> None:
        self._data = data
        self._base = header.base
        self._architecture = header.architecture
        self._budget = max_nodes
        self._max_nodes = max_nodes
        self._seen: set[int] = set()
        self._found: list[tuple[Leaf, list[int], bool]] = []
        self._readable_is_used = False
        self._tree = Tree("")

    def parse(self) -> Tree:
        tree, root = self._tree, self._architecture.header_bytes
        child, _, name, _, _ = layout.NODE.unpack_from(self._data, root)
        tree.root_name = self._text(name, layout.MAX_NAME)
        tree.structure_words += [0, layout.FIRST_FREE_AT // 8, root // 8]
        self._seen.add(root)
        self._children(child, ())
        for leaf, words, readable in self._found:
            # Before 2.6.2 the byte is never set, so it counts only if some node has it.
            if readable or not self._readable_is_used:
                tree.leaves.append(leaf)
                tree.value_words += words
            else:
                tree.unfinished += 1
        return tree

    def _children(self, pointer: int, path: Path) -> None:
        if pointer and len(path) >= MAX_DEPTH:
            raise BadData(f"its tree is more than {MAX_DEPTH} levels deep")
        tree, architecture = self._tree, self._architecture
        while pointer:
            try:
                node = self._offset(pointer, architecture.node_bytes)
            except _Outside:
                tree.unfinished += 1
                return
            if node in self._seen:
                raise BadData("its tree has a loop")
            self._seen.add(node)
            self._spend(1)
            word, metric_word = node // 8, (node + architecture.metric_at) // 8
            tree.structure_words += word, word + 1, word + 2, word + 3, metric_word, metric_word + 1
            child, pointer, name, kind, _ = layout.NODE.unpack_from(self._data, node)
            try:
                self._visit(node, child, name, _TYPES.get(kind & ~layout.CLOCK_BITS), path)
            except _Outside:
                tree.unfinished += 1

    def _visit(self, node: int, child: int, name: int, kind: NodeType | None, path: Path) -> None:
        if kind is NodeType.LINK:
            record = self._record(node)
            self._tree.structure_words.append(record // 8)
            if key := _POINTER.unpack_from(self._data, record)[0] & 0xFFFF_FFFF:
                self._tree.links.append((path, key))
            return
        if kind is None:
            raise _Outside
        path = (*path, self._text(name, layout.MAX_NAME))
        if kind is NodeType.DIRECTORY:
            if len(path) == 2 and path[0] == layout.JOB_DIRECTORY:
                self._tree.job = path[1]
        elif self._metric(node, kind, path).bounds:
            return  # its children are its buckets again
        self._children(child, path)

    def _metric(self, node: int, kind: NodeType, path: Path) -> Leaf:
        record = self._record(node)
        stats, histogram, description, unit = layout.METRIC.unpack_from(self._data, record)
        word = record // 8
        # Stats, buckets and texts can be attached after the node itself is readable.
        self._tree.structure_words += word + 4, word + 5, word + 6, word + 7
        words = [word, word + 1, word + 2, word + 3][: 4 if kind is NodeType.MEMINFO else 2]
        has_stats = kind in (NodeType.STATS_GAUGE, NodeType.DURATION)
        bounds: list[int] = []
        if has_stats:
            first = self._offset(stats, layout.STATS_BYTES) // 8
            words += first, first + 1, first + 2, first + 5, first + 6
            if histogram:
                self._buckets(histogram, bounds, words)
        texts = (
            self._optional(description, layout.MAX_DESCRIPTION),
            self._optional(unit, layout.MAX_UNIT),
        )
        leaf = Leaf(path, kind, *texts, has_stats, tuple(bounds))
        readable = bool(self._data[node + self._architecture.readable_at])
        self._readable_is_used |= readable
        self._found.append((leaf, words, readable))
        return leaf

    def _buckets(self, histogram: int, bounds: list[int], words: list[int]) -> None:
        at = self._offset(histogram, layout.HISTOGRAM.size)
        table, old_count, new_count, _, _ = layout.HISTOGRAM.unpack_from(self._data, at)
        count = old_count if old_count >= 2 else new_count
        if not 0 < count <= MAX_BUCKETS:
            raise _Outside
        self._spend(count)
        at = self._offset(table, count * layout.BUCKET.size)
        for _, high, node in layout.BUCKET.iter_unpack(
            self._data[at : at + count * layout.BUCKET.size]
        ):
            if bounds and float(high) <= float(bounds[-1]):
                raise _Outside
            bounds.append(high)
            words.append(self._record(self._offset(node, self._architecture.node_bytes)) // 8)

    def _spend(self, nodes: int) -> None:
        self._budget -= nodes
        if self._budget < 0:
            raise BadData(f"its tree has more than {self._max_nodes:,} nodes")

    def _record(self, node: int) -> int:
        pointer = _POINTER.unpack_from(self._data, node + self._architecture.metric_at)[0]
        return self._offset(pointer, layout.METRIC.size)

    def _offset(self, pointer: int, size: int) -> int:
        offset = pointer - self._base
        if offset % 8 or not self._architecture.header_bytes <= offset <= len(self._data) - size:
            raise _Outside
        return offset

    def _text(self, pointer: int, limit: int) -> str:
        start = self._offset(pointer, 1)
        end = self._data.find(0, start, start + limit)
        if end < 0:
            raise _Outside
        return self._data[start:end].decode(errors="backslashreplace")

    def _optional(self, pointer: int, limit: int) -> str:
        return self._text(pointer, limit) if pointer else ""
