"""Lets ordinary data pass a costly sender's in a disk queue, while each series keeps its order.

Nothing is tracked until some sender's data is costly. From then on a record is *slow* if it is
costly or must follow a slow one, and otherwise it *overtakes*, until no slow one is left.
"""

import heapq
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import takewhile
from operator import attrgetter
from typing import TYPE_CHECKING, cast
from weakref import WeakSet

from racktel.component.senders import peer_of, source_of_polled
from racktel.engine.delivery.lane import Lane, Stored
from racktel.engine.delivery.queue import Entry, first_request
from racktel.engine.delivery.shares import Author
from racktel.model.batch import Batch, Chunk, Encoded
from racktel.model.resource import Resource
from racktel.model.signal import Signal
from racktel.model.workload import SCOPE_WORK

if TYPE_CHECKING:  # it loads NumPy
    from racktel.model.layout import Layout

# In units of a new series, from one sender within the period. A large node's first report is less.
_COSTLY_WORK, _PERIOD_SECONDS = 5000, 2.0
_KNOWN_ITEMS_PER_UNIT, _BYTES_PER_UNIT = 10, 500
_LAG_NS = 10**9  # from here on, many small batches are watched too
_MOST_RESOURCES = 10_000  # of one batch
_MOST_KEYS = 100_000
_MOST_MEMORY = 16 * 2**20  # of each lane's records that overtake


class Overtaking:
    def __init__(self, lanes: Sequence[Lane], is_known: Callable[[Author], bool]) -> None:
        self._lanes = lanes
        self._is_known = is_known
        self._began_at: list[int] = []  # each lane's end before the first slow record
        # For each lane, where the last slow record of a key ends.
        self._slow_until: list[dict[int, int]] = []
        self._work: Counter[int] = Counter()
        self._period_ends = 0.0
        self._layouts: WeakSet[Layout] = WeakSet()

    def is_on(self) -> bool:
        if self._began_at and all(lane.batches == len(lane.overtaking) for lane in self._lanes):
            self.stop()
        return bool(self._began_at)

    def stop(self) -> None:
        """All that waits goes in its turn."""
        self._began_at, self._slow_until = [], []
        for lane in self._lanes:
            lane.end_overtaking()

    def sort(self, lane: Lane, batch: Batch) -> Iterator[tuple[Batch, bool]]:
        """The batch in up to two, each with whether it overtakes. Stage each as it comes."""
        is_watched = self.is_on() or _may_be_costly(batch) or _lags(lane)
        if not is_watched or (slow := self._slow_resources(lane, batch)) is None:
            yield batch, False
        elif not slow:
            yield batch, True
        else:
            if (quick := batch.with_parts(p for p in batch.parts if p[0] not in slow)).items:
                yield quick, True
                batch = batch.with_parts(part for part in batch.parts if part[0] in slow)
            yield batch, False
            self._slow_until[lane.polled] |= dict.fromkeys(map(_order_key, slow), lane.end)

    def _slow_resources(self, lane: Lane, batch: Batch) -> set[Resource] | None:
        """None if nothing is tracked."""
        work = self._work_by_resource(batch)
        if (
            len(work) > _MOST_RESOURCES
            or sum(map(len, self._slow_until)) > _MOST_KEYS
            or lane.overtaking_memory > _MOST_MEMORY
        ):
            self.stop()
            return None
        peer = source_of_polled(batch.origin) if lane.polled else peer_of(batch.origin)
        costly = self._costly(work, peer) if peer else set()  # our own readings never are
        if not self._began_at:
            if not costly:
                return None
            # What a full disk has left in memory stands at the head, and takes no offsets.
            self._began_at = [
                max(one.end, one.head.offset + bool(one.window)) for one in self._lanes
            ]
            self._slow_until = [{} for _ in self._lanes]
        keys = {resource: _order_key(resource) for resource in work}
        slow = {keys[resource] for resource in costly}
        for one, ends in zip(self._lanes, self._slow_until, strict=True):
            head = one.head.offset
            slow.update(key for key in keys.values() if ends.get(key, 0) > head)
        return {resource for resource, key in keys.items() if key in slow}

    def divide(
        self, oldest: list[Entry], max_bytes: int, max_items: int
    ) -> tuple[list[Entry], list[Entry]]:
        """Those that overtake and the others, as far as each may go now. One has an entry."""
        entries = cast(list[Stored], oldest)
        lanes = zip(self._lanes, self._began_at, strict=True)
        if any(lane.batches and lane.head.offset < end for lane, end in lanes):
            # What came before the tracking has unknown series, so nothing passes it.
            if entries[0].overtakes:
                return [*takewhile(attrgetter("overtakes"), entries)], []
            older = takewhile(
                lambda one: not one.overtakes and one.start.offset < self._began_at[one.polled],
                entries,
            )
            return [], [*older] or [entries[0]]
        merged = heapq.merge(*(lane.overtaking for lane in self._lanes), key=attrgetter("time_ns"))
        quick = cast(list[Stored], first_request(merged, max_bytes, max_items))
        slow = takewhile(
            lambda one: not (one.overtakes or (quick and one.time_ns > quick[0].time_ns)), entries
        )
        return [*quick], [*slow]

    def _work_by_resource(self, batch: Batch) -> dict[Resource, int]:
        work: dict[Resource, int] = {}
        for resource, chunk in batch.parts:
            items = chunk.items
            if batch.signal is not Signal.METRICS or self._has_recurred(chunk):
                items //= _KNOWN_ITEMS_PER_UNIT
            size = chunk.size + len(resource.fields)
            work[resource] = work.get(resource, 0) + SCOPE_WORK + items + size // _BYTES_PER_UNIT
        return work

    def _has_recurred(self, chunk: Chunk) -> bool:
        if (frame := chunk.steady if isinstance(chunk, Encoded) else chunk) is None:
            return False
        has_recurred = frame.layout in self._layouts
        self._layouts.add(frame.layout)
        return has_recurred

    def _costly(self, work: dict[Resource, int], peer: str) -> set[Resource]:
        """Names are free to invent, so a peer's new ones count as one sender."""
        if (now := time.monotonic()) > self._period_ends or len(self._work) > _MOST_KEYS:
            self._work, self._period_ends = Counter(), now + _PERIOD_SECONDS
        senders = {}
        for resource, amount in work.items():
            name: Hashable = peer
            if self._is_known(resource.author):
                name = resource.names[:3]
            senders[resource] = hash(name)
            self._work[senders[resource]] += amount
        return {one for one, sender in senders.items() if self._work[sender] > _COSTLY_WORK}


def _may_be_costly(batch: Batch) -> bool:
    work = batch.items + SCOPE_WORK * len(batch.parts) + batch.size // _BYTES_PER_UNIT
    return work > _COSTLY_WORK


def _lags(lane: Lane) -> bool:
    return bool(lane.window) and time.time_ns() - next(iter(lane.window)).time_ns > _LAG_NS


def _order_key(resource: Resource) -> int:
    """Equal for resources that could share a series."""
    host, job, service, instance = resource.names
    return hash((host, service, instance or job))
