"""The disk queue of one exporter and signal. A receipt resolves once its batch is synced."""

import asyncio
import heapq
from collections.abc import Iterable
from functools import partial
from itertools import takewhile
from operator import attrgetter
from typing import Any, cast

from racktel.engine.delivery.admission import MAX_STAGED_BYTES, QueueAdmission
from racktel.engine.delivery.costly_senders import MOST_NAMES
from racktel.engine.delivery.exporter import Exporter, QueueSettings
from racktel.engine.delivery.lane import WINDOW_BYTES, Lane, Stored
from racktel.engine.delivery.lane_set import LaneSet
from racktel.engine.delivery.line_choice import SIDE_LINES
from racktel.engine.delivery.overtaking import Overtaking
from racktel.engine.delivery.payloads import pack, unpacking
from racktel.engine.delivery.queue import (
    ENTRY_OVERHEAD,
    Entry,
    Receipt,
    first_request,
    receipt_after,
)
from racktel.engine.delivery.queue_files import QueueChange, QueueFiles, queue_folder, segment_size
from racktel.engine.delivery.queue_writer import DISK_RETRY_SECONDS, QueueWriter
from racktel.engine.delivery.records import Mark
from racktel.engine.delivery.side_lines import SideLines
from racktel.engine.delivery.storage import QueueStorage
from racktel.errors import TryAgain, describe
from racktel.model.batch import MAX_SCOPES, Batch
from racktel.model.signal import Signal
from racktel.system.turns import in_turns

# Polled data waits this long, or for this much, so that a tick's polls share a sync and a request.
_GATHER_SECONDS, _GATHER_BYTES = 0.05, 2**20
# A delivery is noted with the next write, or else after this long. Polled data has its next poll.
_RELEASE_DELAY, _POLLED_RELEASE_DELAY = 0.05, 1.5
_MAX_READ_AHEAD = 48 * 2**20  # of a backlog, for parallel requests


class DiskQueue:
    durable = True

    def __init__(self, exporter: Exporter[Any], signal: Signal, storage: QueueStorage[Any]) -> None:
        self._settings: QueueSettings = exporter.settings.sending_queue
        self._exporter, self._name = exporter, exporter.id
        self._stats = exporter.stats
        self._log = exporter.log
        self._signal = signal
        self._storage = storage
        self._sets: tuple[LaneSet, ...] = ()  # empty until it is open
        self.side_lines = SideLines(())
        self._arrived = asyncio.Event()
        self.resting: set[int] = set()  # costly lines
        self.is_unanswered = False  # a request is overdue, or was when the last run ended
        storage.configured.add((exporter.id, signal))

    @property
    def _lanes(self) -> tuple[Lane, ...]:
        return self._acknowledged.in_use + self._polled.in_use if self._sets else ()

    @property
    def _is_open(self) -> bool:
        return bool(self._sets) and not self._writer.is_closing

    @property
    def disk_error(self) -> str:
        return self._writer.error if self._sets else ""

    def __len__(self) -> int:
        return sum(lane.batches for lane in self._lanes)

    def __contains__(self, entry: Entry) -> bool:
        return isinstance(entry, Stored) and entry in self._lane_of(entry).window

    def _lane_of(self, entry: Entry) -> Lane:
        return self._sets[entry.polled].by_line[entry.line]

    @property
    def bytes(self) -> int:
        """As stored, that is, compressed."""
        return sum(lane.held.offset for lane in self._lanes)

    @property
    def items(self) -> int:
        return sum(lane.items for lane in self._lanes)

    @property
    def capacity_bytes(self) -> int:
        return self._settings.byte_limit(self._storage.default_max_bytes)

    @property
    def dead_letters(self) -> int:
        return self._files.dead.waiting.batches if self._sets else 0

    def open(self) -> None:
        self._storage.claim()
        settings, capacity = self._settings, self.capacity_bytes
        folder = queue_folder(self._storage.folder, self._name, self._signal)
        self._files = QueueFiles(folder, capacity, settings.dead_letter_max_bytes or capacity // 8)
        for log in self._files.logs:
            log.check_place = self._storage.check_place
        for problem in self._files.recover():
            self._log.error("%s", problem)  # each one: the counter's own message is rate-limited
            self._stats.error("queue_damaged", f"the queue in {folder} was damaged")
        # Each log's oldest segment, of up to twice its usual size, is partly delivered.
        self._bound = Mark(
            capacity - 8 * segment_size(capacity),
            settings.sizer == "requests" and settings.queue_size or 2**63,
            settings.sizer == "items" and settings.queue_size or 2**63,
        )
        self._acknowledged, self._polled = self._sets = tuple(
            LaneSet(logs, self._signal, self._stats, logs is self._files.polled, self._bound)
            for logs in (self._files.acknowledged, self._files.polled)
        )
        self._admission = QueueAdmission(self._name, self._stats, self._sets, self._bound)
        self._overtaking = Overtaking(self._sets, self._admission.shares)
        self.side_lines = SideLines(self._sets, self._files.read_emptying())
        self.is_unanswered = self._files.is_unanswered
        self._writer = QueueWriter(
            self._exporter, self._signal, self._storage, self._sets, self._bound, self._arrived.set
        )
        self._storage.open_queues[self._name, self._signal] = self
        if len(self):
            self._log.info("%s batches of %s wait in %s", f"{len(self):,}", self._signal, folder)

    def flush(self) -> None:
        """Stop waiting for the rest of a tick's polls."""
        self._writer.write_now()

    async def close(self) -> None:
        await self._writer.close()
        await self._writer.call(self._files.dead.finish, Mark())
        self._writer.thread.shutdown()
        del self._storage.open_queues[self._name, self._signal]

    def check_room(self, batches: list[Batch]) -> None:
        if not self._is_open:
            raise TryAgain("the collector is starting or shutting down", 1)
        self._writer.check_disk_works()
        self._admission.check(batches)

    def divide(self, batch: Batch) -> tuple[Batch, Batch]:
        """What there is room for, sender by sender, and the rest."""
        return self._admission.divide(batch)

    def submit(self, batch: Batch) -> Receipt:
        """Cancelling the receipt takes the batch back, unless it is already being written."""
        receipts = []
        for lane, own, note in self._overtaking.sort(self._acknowledged, batch):
            receipts.append(asyncio.get_running_loop().create_future())
            *leading, last = _decodable(own)
            for one in leading:
                self._admission.stage(lane, one, note, None)
            self._admission.stage(lane, last, note, receipts[-1])
        self._writer.write_now()
        return receipts[0] if len(receipts) == 1 else receipt_after(asyncio.gather(*receipts))

    def offer(self, batch: Batch) -> None:
        if not self._is_open:
            self._stats.drop("shutdown", self._signal, batch.items, "the queue is closed")
            return
        lanes = self._polled
        while lanes.staged_memory > MAX_STAGED_BYTES:
            lanes.shed(self.disk_error or "the disk is too slow")
        for lane, own, note in self._overtaking.sort(lanes, batch):
            for one in _decodable(own):
                self._admission.stage_polled(lane, one, note)
        if lanes.staged_memory >= _GATHER_BYTES:
            self._writer.write_now()
        else:
            self._writer.write_soon(_GATHER_SECONDS)

    async def oldest(self, max_bytes: int, max_items: int = 0) -> list[Entry]:
        """Wait for entries and return those that fit one request, or the first. They stay.

        They are costly ones only if no others wait.
        """
        while True:
            self._arrived.clear()
            for lane in self._lanes:
                if lane.window or lane.has_unread:
                    lane.sweep()
                    wanted = min(max_bytes, _MAX_READ_AHEAD) // lane.sharers or 1
                    await self._fill(lane, wanted, max_items)
            for lane in self._polled.in_use if self.disk_error else ():
                lane.bypass_disk()
            ordinary = _by_age(self._acknowledged.ordinary, self._polled.ordinary)
            if entries := first_request(ordinary, max_bytes, max_items):
                return entries
            for line in self.costly_lines:
                if entries := self.oldest_costly(line, max_bytes, max_items):
                    return entries
            await self._arrived.wait()

    @property
    def costly_lines(self) -> set[int]:
        """Those that have data, side lines among them."""
        return {lane.line for lanes in self._sets for lane in lanes.costly if lane.batches}

    def oldest_costly(self, line: int, max_bytes: int, max_items: int) -> list[Entry]:
        """Those that may go now, if any."""
        if line in self.resting:
            return []
        costly = _by_age(self._acknowledged.by_line[line], self._polled.by_line[line])
        passes = line not in SIDE_LINES and bool(self.stuck_keys())  # those wait for no line
        due = takewhile(partial(self._overtaking.is_due, passes=passes), costly)
        return first_request(due, max_bytes, max_items)

    def stuck_keys(self) -> set[int]:
        return self._overtaking.stuck_keys()

    def note_unanswered(self, is_unanswered: bool) -> None:
        if is_unanswered != self.is_unanswered:
            self.is_unanswered = is_unanswered
            self._writer.thread.submit(self._files.mark_unanswered, is_unanswered)

    async def begin_emptying(self, line: int) -> None:
        """Of a side line. Raises OSError."""
        await self._writer.call(self._files.write_emptying, line)
        self.side_lines.emptying = line

    async def copy_aside(self, line: int, shares: Iterable[tuple[Entry, Batch]]) -> None:
        """Each is a part of that entry. Raises TryAgain if the disk fails."""
        receipts: list[Receipt] = []
        for entry, batch in shares:
            lane, receipt = self._sets[entry.polled].open(line), None
            if not entry.polled:
                receipts.append(receipt := asyncio.get_running_loop().create_future())
            self._admission.stage_moved(lane, batch, cast(Stored, entry).time_ns, receipt)
            keys = {resource.order_key for resource, _ in batch.parts}
            lane.senders.add(keys, lane.end, MOST_NAMES // len(SIDE_LINES))
        self._writer.write_now()
        await asyncio.gather(*receipts)

    def rest_costly(self, line: int, seconds: float) -> None:
        """Nothing of that line is offered for so long."""

        def end() -> None:
            self.resting.discard(line)
            self._arrived.set()

        self.resting.add(line)
        asyncio.get_running_loop().call_later(seconds, end)

    async def _fill(self, lane: Lane, wanted: int, max_items: int) -> None:
        while lane.has_unread and lane.window_memory < wanted:
            if 0 < max_items <= lane.window_items:
                return
            step = min(wanted, WINDOW_BYTES // (8 if lane.line else 2))
            try:
                records, reached = await self._writer.call(
                    lane.log.read, lane.read, step, ENTRY_OVERHEAD
                )
            except OSError as error:
                self._stats.error("disk_failed", f"cannot read the queue: {describe(error)}")
                await asyncio.sleep(DISK_RETRY_SECONDS)
            else:
                lane.load(await in_turns(unpacking(self._signal, records)), reached)
                self._writer.write_soon(_RELEASE_DELAY)

    async def forget_layouts(self) -> None:
        for lane in self._lanes if self._signal is Signal.METRICS else ():
            await in_turns(lane.forgetting_layouts())

    def remove(self, entry: Entry) -> None:
        assert isinstance(entry, Stored)
        self._lane_of(entry).remove(entry)
        self._writer.write_soon(_POLLED_RELEASE_DELAY if entry.polled else _RELEASE_DELAY)

    def entries(self) -> list[Entry]:
        """Those that a shutdown would lose or refuse: none, since all stay on disk."""
        return []

    async def bury(self, batch: Batch, reason: str) -> None:
        """Keep it as a dead letter. On a full disk it is lost, since the queue must drain."""
        try:
            lost = await self._writer.call(self._files.bury, pack(batch, reason))
        except OSError as error:
            self._stats.error("dead_letter_lost", f"cannot keep a dead letter: {describe(error)}")
            return
        if lost.batches:
            what = f"the oldest {lost.batches:,} ({lost.items:,} items) are deleted"
            self._stats.error("dead_letter_lost", f"the dead letters are at their bound: {what}")

    async def perform(self, action: str) -> QueueChange:
        """As QueueFiles.perform, while data flows."""
        if not self._is_open:
            raise TryAgain("the collector is starting or shutting down; try again")
        if action != "purge":
            try:
                return await self._writer.call(self._files.perform, action)
            finally:
                self._arrived.set()
        total, deletions = Mark(), []
        for lane in self._lanes:
            tail = lane.log.tail
            total = total.plus(tail.minus(lane.head))
            lane.give_up_before(tail, "purged", "`racktel queue purge` was run")
            deletions.append(self._writer.call(lane.log.finish, tail))
        await asyncio.gather(*deletions)
        return QueueChange(total.batches, total.items)


def _by_age(first: Lane, second: Lane) -> Iterable[Stored]:
    if first.window and second.window:
        return heapq.merge(first.window, second.window, key=attrgetter("time_ns"))
    return first.window or second.window


def _decodable(batch: Batch) -> list[Batch]:
    """A record with more scopes could not be read back."""
    if len(parts := batch.parts) <= MAX_SCOPES:
        return [batch]
    starts = range(0, len(parts), MAX_SCOPES)
    return [batch.with_parts(parts[start : start + MAX_SCOPES]) for start in starts]
