"""Takes one signal into an exporter's queue, or says why there is no room."""

import asyncio
import time
from typing import Any

from racktel.component import Rejected
from racktel.component.budget import current_claim
from racktel.engine.delivery.disk_queue import DiskQueue
from racktel.engine.delivery.dispatch import Dispatcher
from racktel.engine.delivery.exporter import Exporter, PushSettings
from racktel.engine.delivery.losses import count_dropped
from racktel.engine.delivery.queue import MemoryQueue, Receipt, receipt_after
from racktel.engine.delivery.shares import QueueFull
from racktel.errors import TryAgain, describe
from racktel.model.batch import Batch
from racktel.model.signal import Signal

_CULPRIT_SECONDS = 60  # for this long the status names a sender that was over its share


class Sender:
    def __init__(self, exporter: Exporter[Any], signal: Signal) -> None:
        self.exporter = exporter
        self.signal = signal
        self._settings: PushSettings = exporter.settings
        self._stats = exporter.stats
        self.required = not self._settings.best_effort
        storage = exporter.queue_storage()
        self.queue = (
            DiskQueue(exporter, signal, storage) if storage else MemoryQueue(exporter, signal)
        )
        self.dispatcher = Dispatcher(exporter, signal, self.queue)
        # With other exporters beside it, its full queue must not stop them. The route decides.
        self.gives_way = False
        self.blocks = self._settings.sending_queue.block_on_overflow
        self._culprit, self._culprit_until = "", 0.0

    def start(self) -> None:
        self.dispatcher.start()

    async def stop(self, deadline: float) -> None:
        await self.dispatcher.stop(deadline)

    def status(self) -> dict[str, Any]:
        queue = self.queue
        return {
            "batches": len(queue),
            "bytes": queue.bytes,
            "items": queue.items,
            "capacity_bytes": queue.capacity_bytes,
            "durable": queue.durable,
            "disk_error": queue.disk_error,
            "over_share": self._culprit if time.monotonic() < self._culprit_until else "",
            "dead_letters": queue.dead_letters,
            **self.dispatcher.status(),
        }

    def check_room(self, batches: list[Batch]) -> None:
        """Raises TryAgain unless these batches can be queued now with a hope of being safe."""
        if not self.queue.durable and (wait := self.dispatcher.seconds_to_retry) > 0:
            raise TryAgain(f"the destination of `{self.exporter.id}` is failing", wait)
        try:
            self.queue.check_room(batches)
        except QueueFull as error:
            if self.gives_way:
                return
            if error.culprit and (claim := current_claim()):
                claim.sender = self._culprit = error.culprit  # the refusal is counted against it
                self._culprit_until = time.monotonic() + _CULPRIT_SECONDS
            raise

    def select(self, batch: Batch) -> Batch:
        """What the exporter wants of it. Only that is queued."""
        try:
            return self.exporter.select(batch)
        except Exception:  # `send` meets the same fault, and finds whose it is
            self.exporter.log.debug("failed", exc_info=True)
            return batch

    def offer(self, batch: Batch) -> None:
        self.offer_selected(self.select(batch))

    def offer_selected(self, batch: Batch) -> None:
        if batch.items:
            self.queue.offer(self.exporter.before_queue(batch))

    def submit(self, batch: Batch) -> Receipt:
        """For a batch that was selected, and whose room was checked."""
        if self.gives_way:
            try:
                self.queue.check_room([batch])
            except QueueFull as error:
                return self._give_way(batch, error)
        return self._queue_awaited(batch)

    def _queue_awaited(self, batch: Batch) -> Receipt:
        receipt = self.queue.submit(self.exporter.before_queue(batch))
        self.dispatcher.note_awaited()
        return receipt

    def _give_way(self, batch: Batch, error: QueueFull) -> Receipt:
        """Only those lose data for whom there is no room."""
        assert isinstance(self.queue, DiskQueue)
        kept, lost = self.queue.divide(batch)
        count_dropped(self._stats, "queue_full", lost, describe(error))
        rejected = Rejected(lost.items, f"{error}; the other exporters have them")
        if not kept.items:
            receipt: Receipt = asyncio.get_running_loop().create_future()
            receipt.set_result(rejected)
            return receipt
        return receipt_after(self._queue_awaited(kept), rejected)
