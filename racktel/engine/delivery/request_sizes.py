"""How much one request to a destination may hold, and how much it waits for."""

import time
from collections.abc import Sequence
from typing import Any

from racktel.engine.delivery.exporter import Exporter, PushSettings
from racktel.engine.delivery.held_layouts import most_flying_series
from racktel.engine.delivery.queue import Entry
from racktel.model.signal import Signal


class RequestSizes:
    def __init__(self, exporter: Exporter[Any], signal: Signal) -> None:
        settings: PushSettings = exporter.settings
        self.max_bytes: int = settings.max_request_bytes
        self.max_items = 0  # for any number
        self._exporter, self._signal, self._consumers = exporter, signal, exporter.consumers
        self._item_limits: dict[str, int] = {}
        self._gathering_since: float | None = None
        self._batch = batch = settings.sending_queue.batch
        if batch and batch.max_size and batch.sizer == "bytes":
            self.max_bytes = min(self.max_bytes, batch.max_size)
        elif batch:
            self.limit_items(batch.max_size, "sending_queue.batch")

    def limit_items(self, max_items: int, set_by: str = "") -> None:
        """No request will hold more items; 0 lifts the limit of `set_by`. The smallest wins."""
        self._item_limits[set_by] = max_items
        self.max_items = min((n for n in self._item_limits.values() if n > 0), default=0)

    def most_items(self, line: int) -> int:
        """On that line; 0 for any number. No sender is charged for the memory of sending."""
        if not (line and self._signal is Signal.METRICS and self._exporter.reads_items):
            return self.max_items
        most = max(most_flying_series() // self._consumers, 1)
        return min(most, self.max_items or most)

    def exceed_one_request(self, entries: Sequence[Entry]) -> bool:
        too_many = 0 < self.max_items < sum(entry.batch.items for entry in entries)
        return too_many or sum(entry.batch.size for entry in entries) > self.max_bytes

    def seconds_to_gather(self, entries: Sequence[Entry]) -> float:
        """For how much longer they may wait to reach `batch.min_size`."""
        if not ((batch := self._batch) and batch.min_size):
            return 0.0
        batches = (entry.batch for entry in entries)
        if sum(b.size if batch.sizer == "bytes" else b.items for b in batches) >= batch.min_size:
            return 0.0
        now = time.monotonic()
        self._gathering_since = self._gathering_since or now
        return self._gathering_since + batch.flush_timeout - now

    def note_sent(self) -> None:
        self._gathering_since = None
