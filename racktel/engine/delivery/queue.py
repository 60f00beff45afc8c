"""The in-memory queue of one exporter and signal."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from racktel.component import Rejected
from racktel.engine.delivery.exporter import Exporter, QueueSettings
from racktel.engine.delivery.holdings import WHOLE, Account, Level, Owners, QueueHoldings
from racktel.engine.delivery.losses import count_dropped
from racktel.engine.delivery.shares import (
    NEARLY_EMPTY,
    PolledShares,
    QueueFull,
    Room,
    SenderShares,
)
from racktel.model.batch import Batch, Part
from racktel.model.signal import Signal

Receipt = asyncio.Future[Rejected | None]

DEFAULT_MAX_BYTES = 64 * 2**20
MOST_PLANNED_PARTS = 4000  # dividing a batch of more would hold the loop, so it travels alone
ENTRY_OVERHEAD = 512  # so that tiny batches cannot outgrow the bound


@dataclass(eq=False, slots=True)
class Entry:
    batch: Batch
    receipt: Receipt | None  # set while a sender waits for the outcome
    polled: bool = False  # nobody was, or will be, told that it is safe
    sending: bool = False
    line: int = 0  # above 0 it is costly, and newer entries may pass it; see `overtaking.py`
    failing_since: float | None = None
    # It was in the queue at the start, so it may be a repeat, for which a store may refuse a whole
    # request. So it shares none with newer data.
    is_inherited: bool = False
    # A batch that did not go in one request: what is left to send, and what was rejected so far.
    pieces: list[Batch] = field(default_factory=list)
    rejected: Rejected | None = None
    refused: list[Part] = field(default_factory=list)  # for good, but not yet dead letters
    # While it is divided among requests: how many those are, and the parts that are in none.
    shares: int = 0
    left: list[Part] = field(default_factory=list)

    @property
    def is_free(self) -> bool:
        """Whether any of it is in no request."""
        return not self.sending or bool(self.left)

    @property
    def free_parts(self) -> list[Part]:
        return self.left if self.shares else self.unsent_parts

    @property
    def unsent(self) -> list[Batch]:
        return self.pieces or [self.batch]

    @property
    def unsent_parts(self) -> list[Part]:
        return [part for piece in self.unsent for part in piece.parts]

    @property
    def unsent_items(self) -> int:
        return sum(piece.items for piece in self.unsent)


def first_request(entries: Iterable[Entry], max_bytes: int, max_items: int) -> list[Entry]:
    """The leading entries that fit both limits (0 items is none), or else the first."""
    chosen: list[Entry] = []
    size = items = 0
    for entry in entries:
        size += entry.batch.size
        items += entry.batch.items
        if chosen and (size > max_bytes or 0 < max_items < items):
            break
        chosen.append(entry)
    return chosen


def receipt_after(work: asyncio.Future[Any], result: Rejected | None = None) -> Receipt:
    """It gives `result` once `work` is done, or else its error. Cancelling it cancels the work."""
    receipt: Receipt = asyncio.get_running_loop().create_future()

    def answer(_: object) -> None:
        error = None if work.cancelled() else work.exception()
        if receipt.done():
            return
        if error:
            receipt.set_exception(error)
        else:
            receipt.set_result(result)

    work.add_done_callback(answer)
    receipt.add_done_callback(lambda _: work.cancel())
    return receipt


class MemoryQueue:
    """Holds nothing that was acknowledged: a receipt resolves only when its batch is delivered."""

    durable = False
    disk_error = ""
    dead_letters = 0

    def __init__(self, exporter: Exporter[Any], signal: Signal) -> None:
        self._settings: QueueSettings = exporter.settings.sending_queue
        self._full = f"the queue of `{exporter.id}` is full"
        self._stats = exporter.stats
        self.capacity_bytes = self._settings.max_bytes or DEFAULT_MAX_BYTES
        self._entries: OrderedDict[Entry, None] = OrderedDict()
        self._awaited: dict[Receipt, Entry] = {}
        self._arrived = asyncio.Event()
        self._shares, self._polled_shares = SenderShares(), PolledShares(self._stats)
        self._held = QueueHoldings()
        self._charges: dict[Entry, tuple[Owners, int]] = {}
        self._senders_weight = 0  # of those that are charged
        self.bytes = 0
        self.items = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._entries

    def open(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def bury(self, batch: Batch, reason: str) -> None:
        """There are no dead letters without a disk: the sender is told instead."""

    def check_room(self, batches: list[Batch]) -> None:
        if not self._entries:
            return
        if self._held:
            wanted = sum(self._weigh(1, batch.items, batch.size) for batch in batches)
            self._shares.check(batches, Room(self._held, wanted, WHOLE - self._fill), self._full)
        if not self.has_room(batches):
            raise QueueFull(self._full, 1)

    def _weigh(self, requests: int, items: int, size: int) -> int:
        weight = (size + requests * ENTRY_OVERHEAD) * WHOLE // self.capacity_bytes
        if most := self._settings.queue_size:
            counted = {"requests": requests, "items": items, "bytes": size}[self._settings.sizer]
            return max(weight, counted * WHOLE // most)
        return weight

    @property
    def _fill(self) -> int:
        return self._weigh(len(self._entries), self.items, self.bytes)

    def has_room(self, batches: list[Batch]) -> bool:
        """An empty queue takes anything, or a batch above the bound could never pass."""
        if not self._entries:
            return True
        settings = self._settings
        requests, items, size = len(self._entries) + len(batches), self.items, self.bytes
        for batch in batches:
            items += batch.items
            size += batch.size
        if most := settings.queue_size:
            if {"requests": requests, "items": items, "bytes": size}[settings.sizer] > most:
                return False
        return size + requests * ENTRY_OVERHEAD <= self.capacity_bytes

    def submit(self, batch: Batch) -> Receipt:
        """Queue for a waiting sender. Cancelling the receipt takes the batch back."""
        receipt: Receipt = asyncio.get_running_loop().create_future()
        entry = self._awaited[receipt] = self._append(batch, receipt)
        self._polled_shares.note_company()
        if owners := self._shares.take(batch, self._fill > NEARLY_EMPTY):
            self._senders_weight += self._charge(entry, owners)
        receipt.add_done_callback(self._take_back)
        return receipt

    def _take_back(self, receipt: Receipt) -> None:
        if entry := self._awaited.get(receipt):
            self.remove(entry)

    def offer(self, batch: Batch) -> None:
        if (owners := self._polled_shares.owners(batch)) and self._entries:
            wanted = self._weigh(1, batch.items, batch.size)
            room = Room(self._held, wanted, WHOLE - self._senders_weight)
            if (kept := self._polled_shares.keep(batch, owners, room)) is not batch:
                if not kept.items:
                    return
                batch, owners = kept, self._polled_shares.owners(kept)
        while not self.has_room([batch]):
            oldest = self._first_to_go()
            lost = oldest.batch if oldest else batch
            if oldest is None and len(self) == 1:
                break  # only the batch being sent is here, and the newest is worth keeping
            count_dropped(self._stats, "queue_full", lost, "the queue is at its bound")
            if oldest is None:
                return
            self.remove(oldest)
        entry = self._append(batch, None)
        if owners:
            self._charge(entry, owners)

    def _first_to_go(self) -> Entry | None:
        """The oldest polled entry, but no own reading while others' fill half the queue."""
        is_flooded = self._held[Account(Level.FOREIGN)] > WHOLE // 2
        entries = chain(self._charges if is_flooded else (), self._entries)
        return next((entry for entry in entries if entry.polled and not entry.sending), None)

    def _charge(self, entry: Entry, owners: Owners) -> int:
        weight = self._weigh(1, entry.batch.items, entry.batch.size)
        self._charges[entry] = owners, weight
        self._held.add(owners, weight)
        return weight

    def _append(self, batch: Batch, receipt: Receipt | None) -> Entry:
        entry = Entry(batch, receipt, polled=receipt is None)
        self._entries[entry] = None
        self.bytes += batch.size
        self.items += batch.items
        self._arrived.set()
        return entry

    async def oldest(self, max_bytes: int, max_items: int = 0) -> list[Entry]:
        """Wait for entries and return those that fit one request, or the first. They stay."""
        while not self._entries:
            self._arrived.clear()
            await self._arrived.wait()
        return first_request(self._entries, max_bytes, max_items)

    def remove(self, entry: Entry) -> None:
        if entry in self._entries:
            del self._entries[entry]
            self.bytes -= entry.batch.size
            self.items -= entry.batch.items
            if entry in self._charges:
                owners, weight = self._charges.pop(entry)
                self._held.add(owners, -weight)
                self._senders_weight -= 0 if entry.polled else weight
            if receipt := entry.receipt:
                del self._awaited[receipt]
                receipt.remove_done_callback(self._take_back)  # it would cost a step of the loop

    def entries(self) -> list[Entry]:
        return list(self._entries)
