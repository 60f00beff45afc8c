"""The in-memory queue of one exporter and signal."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass, field

from racktel.component import Rejected
from racktel.delivery.exporter import QueueSettings
from racktel.model.batch import Batch
from racktel.stats import Stats

Receipt = asyncio.Future[Rejected | None]

_ENTRY_OVERHEAD = 512  # so that tiny batches cannot outgrow the bound


@dataclass(eq=False, slots=True)
class Entry:
    batch: Batch
    receipt: Receipt | None  # set while a sender waits for the outcome
    sending: bool = False
    failing_since: float | None = None
    # A batch too large for one request: what is left to send, and what was rejected so far.
    pieces: list[Batch] = field(default_factory=list)
    rejected: Rejected | None = None


class MemoryQueue:
    """Holds nothing that was acknowledged: a receipt resolves only when its batch is delivered."""

    def __init__(self, settings: QueueSettings, stats: Stats) -> None:
        self._settings = settings
        self._stats = stats
        self._entries: OrderedDict[Entry, None] = OrderedDict()
        self._arrived = asyncio.Event()
        self.bytes = 0
        self.items = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._entries

    def has_room(self, batches: list[Batch]) -> bool:
        """An empty queue takes anything, or a batch above the bound could never pass."""
        if not self._entries:
            return True
        settings = self._settings
        after = {
            "requests": len(self) + len(batches),
            "items": self.items + sum(batch.items for batch in batches),
            "bytes": self.bytes + sum(batch.size for batch in batches),
        }
        if settings.queue_size and after[settings.sizer] > settings.queue_size:
            return False
        return after["bytes"] + after["requests"] * _ENTRY_OVERHEAD <= settings.max_bytes

    def submit(self, batch: Batch) -> Receipt:
        """Queue for a waiting sender. Cancelling the receipt takes the batch back."""
        receipt: Receipt = asyncio.get_running_loop().create_future()
        entry = self._append(batch, receipt)
        receipt.add_done_callback(lambda _: self.remove(entry))
        return receipt

    def offer(self, batch: Batch) -> None:
        while not self.has_room([batch]):
            oldest = next((e for e in self._entries if not e.receipt and not e.sending), None)
            lost = oldest.batch if oldest else batch
            if oldest is None and len(self) == 1:
                break  # only the batch being sent is here, and the newest is worth keeping
            self._stats.drop("queue_full", lost.signal, lost.items, "the queue is at its bound")
            if oldest is None:
                return
            self.remove(oldest)
        self._append(batch, None)

    def _append(self, batch: Batch, receipt: Receipt | None) -> Entry:
        entry = Entry(batch, receipt)
        self._entries[entry] = None
        self.bytes += batch.size
        self.items += batch.items
        self._arrived.set()
        return entry

    async def oldest(self, max_bytes: int) -> list[Entry]:
        """Wait for entries and return those that fit one request, or the first. They stay."""
        while not self._entries:
            self._arrived.clear()
            await self._arrived.wait()
        chosen: list[Entry] = []
        for entry in self._entries:
            max_bytes -= entry.batch.size
            if chosen and max_bytes < 0:
                break
            chosen.append(entry)
        return chosen

    def remove(self, entry: Entry) -> None:
        if entry in self._entries:
            del self._entries[entry]
            self.bytes -= entry.batch.size
            self.items -= entry.batch.items

    def entries(self) -> list[Entry]:
        return list(self._entries)
