"""The in-memory queue of one exporter and signal."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from racktel.component import Rejected
from racktel.engine.delivery.exporter import Exporter, QueueSettings
from racktel.engine.delivery.losses import count_dropped
from racktel.errors import TryAgain
from racktel.model.batch import Batch, Part
from racktel.model.signal import Signal

Receipt = asyncio.Future[Rejected | None]

DEFAULT_MAX_BYTES = 64 * 2**20
ENTRY_OVERHEAD = 512  # so that tiny batches cannot outgrow the bound


class QueueFull(TryAgain):
    """It is at its bound, and has room again once the destination takes data."""


@dataclass(eq=False, slots=True)
class Entry:
    batch: Batch
    receipt: Receipt | None  # set while a sender waits for the outcome
    polled: bool = False  # nobody was, or will be, told that it is safe
    sending: bool = False
    failing_since: float | None = None
    # A batch that did not go in one request: what is left to send, and what was rejected so far.
    pieces: list[Batch] = field(default_factory=list)
    rejected: Rejected | None = None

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


class MemoryQueue:
    """Holds nothing that was acknowledged: a receipt resolves only when its batch is delivered."""

    durable = False
    disk_error = ""
    dead_letters = 0

    def __init__(self, exporter: Exporter[Any], signal: Signal) -> None:
        self._settings: QueueSettings = exporter.settings.sending_queue
        self._name = exporter.id
        self._stats = exporter.stats
        self.capacity_bytes = self._settings.max_bytes or DEFAULT_MAX_BYTES
        self._entries: OrderedDict[Entry, None] = OrderedDict()
        self._awaited: dict[Receipt, Entry] = {}
        self._arrived = asyncio.Event()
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
        if not self.has_room(batches):
            raise QueueFull(f"the queue of `{self._name}` is full", 1)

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
        self._awaited[receipt] = self._append(batch, receipt)
        receipt.add_done_callback(self._take_back)
        return receipt

    def _take_back(self, receipt: Receipt) -> None:
        if entry := self._awaited.get(receipt):
            self.remove(entry)

    def offer(self, batch: Batch) -> None:
        while not self.has_room([batch]):
            oldest = next((e for e in self._entries if not e.receipt and not e.sending), None)
            lost = oldest.batch if oldest else batch
            if oldest is None and len(self) == 1:
                break  # only the batch being sent is here, and the newest is worth keeping
            count_dropped(self._stats, "queue_full", lost, "the queue is at its bound")
            if oldest is None:
                return
            self.remove(oldest)
        self._append(batch, None)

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
            if receipt := entry.receipt:
                del self._awaited[receipt]
                receipt.remove_done_callback(self._take_back)  # it would cost a step of the loop

    def entries(self) -> list[Entry]:
        return list(self._entries)
