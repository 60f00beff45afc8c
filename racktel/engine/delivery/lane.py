"""One log of a disk queue, as the event loop sees it: what is to be written, and what to send."""

import time
from collections import OrderedDict, deque
from dataclasses import dataclass
from functools import reduce
from operator import gt
from typing import NamedTuple

from racktel.component.stats import Stats
from racktel.engine.delivery.costly_senders import CostlySenders
from racktel.engine.delivery.held_layouts import HeldLayouts, bare
from racktel.engine.delivery.holdings import (
    NOBODY,
    WHOLE,
    BacklogHolders,
    Owners,
    QueueHoldings,
    weigh,
)
from racktel.engine.delivery.leftovers import Leftovers
from racktel.engine.delivery.losses import count_dropped
from racktel.engine.delivery.queue import ENTRY_OVERHEAD, Entry, Receipt
from racktel.engine.delivery.records import Mark, Payload, QueueRecord
from racktel.engine.delivery.segments import SegmentLog
from racktel.engine.delivery.shares import NEARLY_EMPTY
from racktel.model.batch import Batch, Part
from racktel.model.signal import Signal
from racktel.system.turns import Steps

WINDOW_BYTES = 8 * 2**20
_MOVING_WINDOW_BYTES, _MOVING_SECONDS = 24 * 2**20, 0.5  # for that long after a delivery
_STUCK_NS = 2 * 10**9  # of its oldest data
_MOST_KEYS = 5000
_BYTES_PER_COSTLY_SCOPE = 1500  # each may have a resource of its own


class Staged(NamedTuple):
    batch: Batch
    payload: Payload
    receipt: Receipt | None
    owners: Owners = NOBODY


@dataclass(eq=False, slots=True)
class Stored(Entry):
    start: Mark = Mark()
    time_ns: int = 0
    on_disk: bool = True
    note: bytes = b""


class Lane:
    """Data moves from `staged` to the log, and from there through `window` to the sender.

    While the sender keeps up, a batch enters the window as it is synced and is never read back.
    """

    def __init__(
        self,
        log: SegmentLog,
        signal: Signal,
        stats: Stats,
        polled: bool,
        bound: Mark,
        line: int = 0,
        beside: "Lane | None" = None,
    ) -> None:
        """A costly lane shares the books of the ordinary one, which is `beside` it."""
        self.log = log
        self._bound = bound
        self._little = Mark(*(most * NEARLY_EMPTY // WHOLE for most in bound))
        # Of what is staged, being written, or in the log.
        self._holdings: QueueHoldings = beside._holdings if beside else QueueHoldings()
        self.backlog = BacklogHolders(self._holdings, bound)
        self.backlog.restore(log.read_holders(), log.tail.offset)
        # In bytes of memory.
        self.staged_holdings: QueueHoldings = beside.staged_holdings if beside else QueueHoldings()
        self.line = line
        self.senders = CostlySenders(log.read_senders() if line else b"", log.tail.offset)
        self.sharers = 1  # the costly lanes in use divide one window's memory
        self.staged_at = 0.0  # of a costly lane, when it last got data
        self._writing: list[Staged] = []
        self.polled = polled
        self.staged: deque[Staged] = deque()
        self.staged_extent = Mark()
        self.staged_memory = 0
        self.window: OrderedDict[Stored, None] = OrderedDict()
        self.window_memory = 0
        # Of the costly windows; steady senders' are in memory anyway.
        self._layouts: HeldLayouts = beside._layouts if beside else HeldLayouts()
        self._admitted_ns = 0  # the time of the last record that entered the window
        self.read = log.head  # all before it has been in the window
        self.opened_at = log.tail.offset
        self._passed = Leftovers.decode(log.read_leftovers(), self.opened_at)
        self.leftovers_due = 0.0  # when they are next worth saving
        self.window_items = 0
        self._moving_until = 0.0
        self._promised = log.tail  # the tail once the write in progress is done
        self._floor = log.head  # all before it is given up, though some may be in flight
        self._floor_reason = "", ""
        self._signal = signal
        self._stats = stats

    @property
    def head(self) -> Mark:
        return max(self._floor, next(iter(self.window)).start if self.window else self.read)

    @property
    def _tail(self) -> Mark:
        return max(self.log.tail, self._promised)

    @property
    def held(self) -> Mark:
        """What counts against the bound."""
        return self._tail.minus(self.head).plus(self.staged_extent)

    @property
    def end(self) -> int:
        """The log's offset once all that is staged is written."""
        return self._tail.offset + self.staged_extent.offset

    @property
    def oldest_ns(self) -> int:
        """When its oldest data came, or a little earlier."""
        if self.window:
            return next(iter(self.window)).time_ns
        return self._admitted_ns if self.has_unread else time.time_ns()

    def is_nearly_empty(self, more: Payload) -> bool:
        """By the log's own marks, which lag a little and cost far less than `held`."""
        tail, head, staged, most = self.log.tail, self.log.head, self.staged_extent, self._little
        return (
            tail[0] - head[0] + staged[0] + len(more.body) <= most[0]
            and tail[1] - head[1] + staged[1] < most[1]
            and tail[2] - head[2] + staged[2] + more.items <= most[2]
        )

    def release_holdings(self) -> QueueHoldings:
        """Takes what has been delivered off the books, and returns them."""
        if self._holdings:
            self.backlog.release(self.head.offset)
        return self._holdings

    @property
    def batches(self) -> int:
        return self._tail.batches - self.read.batches + len(self.window) + len(self.staged)

    @property
    def items(self) -> int:
        return self._tail.items - self.read.items + self.window_items + self.staged_extent.items

    @property
    def has_unread(self) -> bool:
        return self.read < self.log.tail

    @property
    def is_read_far_ahead(self) -> bool:
        return any(map(gt, self.read.minus(self.head), self._little))

    @property
    def is_stuck(self) -> bool:
        return time.time_ns() - self.oldest_ns > _STUCK_NS

    def stage(self, staged: Staged) -> None:
        self.staged.append(staged)
        self.staged_extent = self.staged_extent.plus(staged.payload.extent)
        self.staged_memory += staged.batch.size + ENTRY_OVERHEAD
        if staged.owners:
            self._charge(staged, 1)

    def _charge(self, staged: Staged, sign: int) -> None:
        self._holdings.add(staged.owners, sign * weigh(staged.payload.extent, self._bound))
        self.staged_holdings.add(staged.owners, sign * (staged.batch.size + ENTRY_OVERHEAD))

    def unstage(self, place: int = 0) -> Staged:
        staged = self.staged[place]
        del self.staged[place]
        if staged.owners:
            self._charge(staged, -1)
        self.staged_extent = self.staged_extent.minus(staged.payload.extent)
        self.staged_memory -= staged.batch.size + ENTRY_OVERHEAD
        return staged

    def shed(self, why: str) -> None:
        """Drop the oldest polled batch that is staged, and an own reading only for another."""
        foreign = (place for place, one in enumerate(self.staged) if one.owners)
        lost = self.unstage(next(foreign, 0) if self.staged_holdings else 0)
        count_dropped(self._stats, "queue_full", lost.batch, why)

    def unstage_group(self) -> list[Staged]:
        """The oldest, to share a sync: up to about a segment, since a file is freed whole."""
        group, room = [self.unstage()], self.log.segment_bytes
        while self.staged and (room := room - group[-1].payload.extent.offset) > 0:
            group.append(self.unstage())
        return group

    def writing(self, group: list[Staged]) -> None:
        """These are neither staged nor in the log for now, but still take room."""
        self._promised = reduce(Mark.plus, (one.payload.extent for one in group), self.log.tail)
        for sign, some in (-1, self._writing), (1, group):
            for one in some:
                if one.owners:
                    self._holdings.add(one.owners, sign * weigh(one.payload.extent, self._bound))
        self._writing = group

    def written(self, record: QueueRecord, staged: Staged) -> None:
        if staged.owners:
            self.backlog.release(self.head.offset)
            weight = weigh(record.payload.extent, self._bound)
            self.backlog.add(staged.owners, weight, record.end.offset)
        if self.read == record.start and self._has_room():
            self._admit(staged.batch, record)
            self.read = record.end

    def _has_room(self) -> bool:
        """A busy tier fills the window in a moment, and what it reads back it decodes again."""
        is_moving = time.monotonic() < self._moving_until
        most = _MOVING_WINDOW_BYTES if is_moving else WINDOW_BYTES
        return self.window_memory * self.sharers < most

    def bypass_disk(self) -> None:
        """Send what could not be written, if nothing older waits."""
        if not self.window and self.read == self._tail:
            while self.staged and self.window_memory * self.sharers < WINDOW_BYTES:
                batch, payload, *_ = self.unstage()
                self._admit(batch, QueueRecord(self.read, payload), on_disk=False)

    def load(self, records: list[tuple[QueueRecord, Batch]], reached: Mark) -> None:
        """Take in what was read from the log. Whatever is not among it was damaged."""
        for record, batch in records:
            if record.start < self.read:
                continue  # it was admitted or given up during the read
            self._skip_damage(record.start)
            offset, passed = record.start.offset, self._passed
            if offset >= passed.until or offset in passed.records:
                entry = self._admit(batch, record)
                if (keys := passed.records.pop(offset, None)) is not None:
                    parts = (part for part in entry.batch.parts if part[0].order_key in keys)
                    entry.pieces = [batch.with_parts(parts)]
            self.read = record.end
        self._skip_damage(reached)

    def _skip_damage(self, end: Mark) -> None:
        if self.read < end and (lost := self._read_to(end)).batches:
            where = f"{lost.batches:,} batches in {self.log.folder} are damaged or missing"
            self._stats.drop("queue_damaged", self._signal, lost.items, where)

    def _read_to(self, end: Mark) -> Mark:
        """Returns what is passed over."""
        lost, self.read = end.minus(self.read), end
        return lost

    def _admit(self, batch: Batch, record: QueueRecord, on_disk: bool = True) -> Stored:
        entry = Stored(batch, None, self.polled, line=self.line, start=record.start)
        entry.time_ns, entry.note = record.payload.time_ns, record.payload.note
        entry.on_disk, entry.is_inherited = on_disk, record.start.offset < self.opened_at
        self._admitted_ns = entry.time_ns
        if self.line and not self._layouts.add_if_room(entry, batch):
            entry.batch = batch.with_parts((whose, bare(chunk)) for whose, chunk in batch.parts)
        self.window[entry] = None
        self.window_memory += self._memory_of(entry.batch)
        self.window_items += batch.items
        return entry

    def leftovers(self) -> Leftovers | None:
        """None if nothing has passed the head."""
        stored = [entry for entry in self.window if entry.on_disk]
        is_whole = len(stored) >= self.read.batches - self.head.batches
        if is_whole and not any(entry.pieces for entry in stored):
            return None
        records = {
            entry.start.offset: _keys_of(entry.refused + entry.unsent_parts)
            if entry.pieces
            else None
            for entry in stored
        }
        until = max(self.read.offset, self._passed.until)
        return Leftovers(until=until, records=self._passed.records | records)

    def keys_waiting(self, keys: set[int]) -> set[int]:
        """Those that have data here. The saved list goes by the head, which one sender may hold."""
        found = self.senders.waiting(keys, self.head.offset)
        known = self.exact_keys() if found else None
        return found if known is None else found & known

    def exact_keys(self) -> set[int] | None:
        """Who has data here, if all of it is in view. The saved list is corrected by that."""
        known = self.undelivered_keys() if self.batches == len(self.window) else None
        if known is not None and self.senders.has_other(known, self.head.offset):
            self.senders.keep_only(known, self.end)
        return known

    def undelivered_keys(self) -> set[int] | None:
        """The `Resource.order_key` of all in the window; None if those are too many."""
        parts: list[Part] = []
        for entry in self.window:
            parts += entry.unsent_parts
            if len(parts) > _MOST_KEYS:
                return None
        return _keys_of(parts)

    def _memory_of(self, batch: Batch) -> int:
        scopes = len(batch.parts) if self.line else 0
        return batch.size + ENTRY_OVERHEAD + _BYTES_PER_COSTLY_SCOPE * scopes

    def forgetting_layouts(self) -> Steps[None]:
        """What waits keeps only its bytes. The layouts of new series take many times as much."""
        for entry in list(self.window):
            parts = []
            for resource, chunk in entry.batch.parts:
                parts.append((resource, bare(chunk)))
                yield
            if entry in self.window and not (entry.sending or entry.pieces):
                plain = entry.batch.with_parts(parts)
                self.window_memory += plain.size - entry.batch.size
                entry.batch = plain
                self._layouts.remove(entry)

    def remove(self, entry: Stored) -> None:
        if entry in self.window:
            del self.window[entry]
            self._moving_until = time.monotonic() + _MOVING_SECONDS
            self._layouts.remove(entry)
            self.window_memory -= self._memory_of(entry.batch)
            self.window_items -= entry.batch.items

    def give_up_before(self, floor: Mark, reason: str, detail: str) -> None:
        self._floor, self._floor_reason = max(self._floor, floor), (reason, detail)
        if self.read < floor:
            self._stats.drop(reason, self._signal, self._read_to(floor).items, detail)
        self.sweep()

    def sweep(self) -> None:
        """Drop what was given up. One in flight may yet arrive, so it goes only if that fails."""
        lost = []
        for entry in self.window:
            if entry.start >= self._floor:
                break
            if not entry.sending:
                lost.append(entry)
        for entry in lost:
            self.remove(entry)
        if lost:
            reason, detail = self._floor_reason
            self._stats.drop(reason, self._signal, sum(e.unsent_items for e in lost), detail)


def _keys_of(parts: list[Part]) -> set[int] | None:
    """None for more than can be worked out on the loop."""
    return {resource.order_key for resource, _ in parts} if len(parts) <= _MOST_KEYS else None
