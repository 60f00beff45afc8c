"""Which segments exist, and reading one. Always read-only, and never touching a mutex."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from racktel.caching import BoundedCache
from racktel.errors import Absent, BadData
from racktel.model.template import Words
from racktel.shm import format as layout
from racktel.shm import sysv

from .tree import Leaf, Path, parse_header, parse_tree

LISTING = "/proc/sysvipc/shm"
MAX_USED_BYTES = 64 * 2**20
MAX_CLIENT_NODES = 20_000  # a full client segment has about 3,500
MAX_ENGINE_NODES = 200_000
_PARSING_SECONDS = 2.0  # in one poll

Problem = Callable[[str, str], None]


class Listed(NamedTuple):
    """A line of the kernel's listing."""

    key: int
    shmid: int
    size: int
    creator_pid: int


def list_segments() -> list[Listed]:
    try:
        with open(LISTING, "rb") as listing:
            rows = [line.split(None, 5) for line in listing.read().splitlines()[1:]]
    except FileNotFoundError:
        raise Absent("this kernel has no System V shared memory") from None
    return [Listed(int(r[0]) & 0xFFFF_FFFF, int(r[1]), int(r[3]), int(r[4])) for r in rows]


class Leaves:
    """A tree's metrics. Processes that registered the same ones share one of these."""

    def __init__(self, items: tuple[Leaf, ...]) -> None:
        self.items = items


class Segment:
    """An attached segment. Its tree is parsed again only when its structure has changed."""

    def __init__(self, listed: Listed) -> None:
        self.listed = listed
        self._memory, _ = sysv.attach(listed.shmid, listed.size)
        self._words = np.frombuffer(self._memory, np.uint64, listed.size // 8)
        self._structure_words = np.empty(0, np.intp)
        self._structure: bytes | None = None
        self._value_words = np.empty(0, np.intp)
        self._refused_at: bytes | None = None  # its header when it was found to be malformed
        self.parse_seconds = 0.0
        self.root_name = ""
        self.job: str | None = None
        self.links: list[tuple[Path, int]] = []
        self.leaves = Leaves(())
        self.unfinished = 0
        self.fault = ""

    def is_current(self) -> bool:
        return self._words[self._structure_words].tobytes() == self._structure

    def values(self) -> Words:
        """Each leaf's words. One aligned load each, so no single value is torn."""
        return self._words[self._value_words]

    def parse(self, max_nodes: int, shared: BoundedCache[tuple[Leaf, ...], Leaves]) -> bool:
        """Whether it is DAOS telemetry. If it is but cannot be read, `fault` says why."""
        start = bytes(self._memory[: layout.HEADER.size])
        header = parse_header(start, self.listed.key, self.listed.size)
        if header is None:
            return False
        if start == self._refused_at:
            return True
        began = time.monotonic()
        self._structure = self._refused_at = None
        try:
            if header.used > MAX_USED_BYTES:
                raise BadData(f"it uses more than {MAX_USED_BYTES:,} bytes")
            # Only the used part: touching the rest would make the kernel allocate it.
            data = start + self._memory[len(start) : header.used]
            tree = parse_tree(data, header, max_nodes)
        except BadData as error:
            self.fault, self._refused_at = str(error), start
            return True
        finally:
            self.parse_seconds = time.monotonic() - began
        items = tuple(tree.leaves)
        self.leaves = shared.get(items) or shared.put(items, Leaves(items), 1 + len(items))
        self.root_name, self.job, self.links = tree.root_name, tree.job, tree.links
        self.unfinished, self.fault = tree.unfinished, ""
        self._value_words = np.array(tree.value_words, np.intp)
        self._structure_words = np.array(tree.structure_words, np.intp)
        if not tree.unfinished:  # or a watched word may not be the one that is set last
            self._structure = np.frombuffer(data, np.uint64)[self._structure_words].tobytes()
        return True


class Segments:
    """The attached segments, by key. Keys are reused, so each is checked against its shmid."""

    def __init__(self) -> None:
        self.listed: dict[int, Listed] = {}
        self.denied: list[Listed] = []
        self._attached: dict[Listed, Segment] = {}
        self._opened: dict[int, Segment | None] = {}
        self._shared: BoundedCache[tuple[Leaf, ...], Leaves] = BoundedCache(200_000)
        self._problem: Problem = lambda reason, detail: None
        self._parsing_left = 0.0

    def begin(self, problem: Problem) -> None:
        """Start a pass."""
        self.listed = {listed.key: listed for listed in list_segments() if listed.key}
        self.denied, self._opened, self._problem = [], {}, problem
        self._parsing_left = _PARSING_SECONDS

    def end(self) -> None:
        """Detach from all that this pass did not use: a removed segment lives while attached."""
        used = {self.listed[key] for key in self._opened}
        self._attached = {one: kept for one, kept in self._attached.items() if one in used}
        self._opened = {}

    def close(self) -> None:
        self._attached, self._opened = {}, {}

    def cost(self, key: int) -> float:
        """Seconds that its last parse took."""
        segment = self._attached.get(self.listed[key])
        return segment.parse_seconds if segment else 0.0

    def open(self, key: int, max_nodes: int = MAX_CLIENT_NODES) -> Segment | None:
        """The segment with an up-to-date tree, or None if it is gone, foreign or malformed."""
        if key not in self._opened and key in self.listed:
            self._opened[key] = self._open(self.listed[key], max_nodes)
        return self._opened.get(key)

    def _open(self, listed: Listed, max_nodes: int) -> Segment | None:
        segment = self._attached.get(listed)
        if segment and segment.is_current():
            return segment
        name = f"segment 0x{listed.key:08x} of pid {listed.creator_pid}"
        if self._parsing_left <= 0:
            self._problem("deferred", f"too many trees changed at once; {name} waits a poll")
            return segment if segment and segment.root_name and not segment.fault else None
        try:
            segment = segment or Segment(listed)
        except PermissionError:
            self.denied.append(listed)
            return None
        except OSError:  # removed since it was listed
            return None
        began = time.monotonic()
        is_daos = segment.parse(max_nodes, self._shared)
        self._parsing_left -= time.monotonic() - began
        if not is_daos:
            self._attached.pop(listed, None)
            return None
        self._attached[listed] = segment
        if segment.fault:
            self._problem("malformed_segment", f"skipping {name}: {segment.fault}")
            return None
        if segment.unfinished:
            count = segment.unfinished
            self._problem("unfinished_node", f"{name}: skipping {count} half-built or wild nodes")
        return segment
