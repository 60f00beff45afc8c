"""Which segments exist, and reading one. Always read-only, and never touching a mutex."""

import time
from collections.abc import Callable
from weakref import WeakValueDictionary

import numpy as np

from racktel.api import Absent, BadData
from racktel.model.template import Indices, Words
from racktel.shm import format as layout
from racktel.shm import sysv
from racktel.shm.sysv import Listed

from .tree import Leaf, Path, parse_header, parse_tree

MAX_USED_BYTES = 64 * 2**20
MAX_CLIENT_NODES = 20_000  # a full client segment has about 3,500
MAX_ENGINE_NODES = 200_000
_HEADER_SECONDS = 10.0  # a segment is listed before its creator has written the header

Problem = Callable[[str, str], None]
Identity = tuple[int, int, int]


class Leaves:
    """A tree's metrics. Processes that registered the same ones share one of these."""

    def __init__(self, items: tuple[Leaf, ...]) -> None:
        self.items = items
        self.marks: dict[str, int] = {}  # the words of `started_at` and `rank`
        word = 0
        for leaf in items:
            if leaf.path in (("started_at",), ("rank",)):
                self.marks[leaf.path[0]] = word
            word += leaf.words


class SharedLeaves:
    def __init__(self) -> None:
        self._known: WeakValueDictionary[tuple[Leaf, ...], Leaves] = WeakValueDictionary()
        self._places: WeakValueDictionary[bytes, Indices] = WeakValueDictionary()

    def of(self, items: tuple[Leaf, ...]) -> Leaves:
        return self._known.get(items) or self._known.setdefault(items, Leaves(items))

    def places(self, words: list[int]) -> Indices:
        """Alike segments share one index, which then stays in the CPU's cache."""
        encoded = np.array(words, np.intp).tobytes()
        return self._places.setdefault(encoded, np.frombuffer(encoded, np.intp))


class Segment:
    """An attached segment. Its tree is parsed again only when its structure has changed."""

    def __init__(self, listed: Listed) -> None:
        self.listed = listed  # as it was first seen
        self._memory, _ = sysv.attach(listed.shmid, listed.size)
        header = parse_header(bytes(self._memory[: layout.HEADER.size]), listed.key, listed.size)
        self.key = header.key if header else 0  # 0 unless it is DAOS telemetry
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

    @property
    def is_deleted(self) -> bool:
        return bool(self._memory[layout.FLAGS_AT] & layout.DELETED)

    def is_current(self) -> bool:
        return self._words.take(self._structure_words).tobytes() == self._structure

    def values(self) -> Words:
        """Each leaf's words. One aligned load each, so no single value is torn."""
        return self._words.take(self._value_words)

    def parse(self, max_nodes: int, shared: SharedLeaves) -> None:
        """If it cannot be read, `fault` says why."""
        start = bytes(self._memory[: layout.HEADER.size])
        header = parse_header(start, self.key, self.listed.size)
        if start == self._refused_at:
            return
        began = time.monotonic()
        self._structure = self._refused_at = None
        try:
            if header is None:
                raise BadData("its header was overwritten")
            if header.used > MAX_USED_BYTES:
                raise BadData(f"it uses more than {MAX_USED_BYTES:,} bytes")
            # Only the used part: touching the rest would make the kernel allocate it.
            data = start + self._memory[len(start) : header.used]
            tree = parse_tree(data, header, max_nodes)
        except BadData as error:
            self.fault, self._refused_at = str(error), start
            return
        finally:
            self.parse_seconds = time.monotonic() - began
        self.leaves = shared.of(tuple(tree.leaves))
        self.root_name, self.job, self.links = tree.root_name, tree.job, tree.links
        self.unfinished, self.fault = tree.unfinished, ""
        self._value_words = shared.places(tree.value_words)
        self._structure_words = shared.places(tree.structure_words)
        if not tree.unfinished:  # or a watched word may not be the one that is set last
            self._structure = np.frombuffer(data, np.uint64)[self._structure_words].tobytes()


class Segments:
    """The attached segments. Whatever a pass does not use is detached at its end."""

    def __init__(self) -> None:
        self.listing = b""
        self.listed: dict[Identity, Listed] = {}
        self.by_key: dict[int, Listed] = {}
        self.denied: list[Listed] = []
        self.deferred = 0  # trees left unread, for lack of time
        self._attached: dict[Identity, Segment] = {}
        self._used: dict[Identity, Segment | None] = {}
        self._opened: dict[Identity, Segment | None] = {}
        self._foreign: dict[Identity, float] = {}  # since when it has not looked like telemetry
        self._shared = SharedLeaves()
        self._problem: Problem = lambda reason, detail: None
        self._parsing_left = 0.0
        self._is_settled = False  # the last pass tried to attach, parse and release nothing

    def _relist(self) -> None:
        try:
            listing = sysv.read_listing()
        except FileNotFoundError:
            raise Absent("this kernel has no System V shared memory") from None
        if listing != self.listing:
            self.listing = listing
            self.listed = {one.identity: one for one in sysv.parse_listing(listing)}
            self.by_key = {one.key: one for one in self.listed.values() if one.key}
            self._foreign = {one: at for one, at in self._foreign.items() if one in self.listed}

    def begin(self, problem: Problem, parsing_seconds: float) -> None:
        """Start a pass."""
        self._relist()
        self._is_settled = True
        self.denied, self.deferred, self._problem = [], 0, problem
        self._used, self._opened, self._parsing_left = {}, {}, parsing_seconds

    def are_unchanged(self) -> bool:
        """Whether another pass would find just what the last one did."""
        return (
            self._is_settled
            and sysv.read_listing() == self.listing
            and all(segment.is_current() for segment in self._attached.values())
        )

    def end(self) -> None:
        self._attached = {one: segment for one, segment in self._used.items() if segment}
        self._used, self._opened = {}, {}

    def release(self, identity: Identity) -> None:
        """Detach when the pass ends, unless a process that shares the segment still holds it."""
        if self._used.pop(identity, None):
            self._is_settled = False
        self._opened.pop(identity, None)

    def close(self) -> None:
        self._attached, self._used, self._opened = {}, {}, {}

    def cost(self, identity: Identity) -> float:
        """Seconds that its last parse took."""
        segment = self._attached.get(identity)
        return segment.parse_seconds if segment else 0.0

    def attach(self, listed: Listed) -> Segment | None:
        """None if it is gone, forbidden or not DAOS telemetry. Its tree is not read yet."""
        identity = listed.identity
        if identity not in self._used:
            self._used[identity] = self._attached.get(identity) or self._attach(listed)
        return self._used[identity]

    def open_key(self, key: int, max_nodes: int = MAX_CLIENT_NODES) -> Segment | None:
        listed = self.by_key.get(key)
        return self.open(listed, max_nodes) if listed else None

    def open(self, listed: Listed, max_nodes: int = MAX_CLIENT_NODES) -> Segment | None:
        """The segment with an up-to-date tree, or None if there is none to be had."""
        identity = listed.identity
        if identity not in self._opened:
            segment = self.attach(listed)
            is_usable = segment and (segment.is_current() or self._parse(segment, max_nodes))
            self._opened[identity] = segment if is_usable else None
        return self._opened[identity]

    def _attach(self, listed: Listed) -> Segment | None:
        now = time.monotonic()
        if now - self._foreign.get(listed.identity, now) > _HEADER_SECONDS:
            return None
        self._is_settled = False
        try:
            segment = Segment(listed)
        except PermissionError:
            self.denied.append(listed)
            return None
        except OSError:  # removed since it was listed
            return None
        if segment.key:
            self._foreign.pop(listed.identity, None)
            return segment
        self._foreign.setdefault(listed.identity, now)
        return None

    def _parse(self, segment: Segment, max_nodes: int) -> bool:
        self._is_settled = False
        name = f"segment 0x{segment.key:08x} of pid {segment.listed.creator_pid}"
        if self._parsing_left <= 0:
            self.deferred += 1
            self._problem("deferred", f"too many trees changed at once; {name} waits a poll")
            return bool(segment.root_name and not segment.fault)
        began = time.monotonic()
        segment.parse(max_nodes, self._shared)
        self._parsing_left -= time.monotonic() - began
        if segment.fault:
            self._problem("malformed_segment", f"skipping {name}: {segment.fault}")
        elif segment.unfinished:
            count = segment.unfinished
            self._problem("unfinished_node", f"{name}: skipping {count} half-built or wild nodes")
        return not segment.fault
