"""Moves one signal from a queue to an exporter: at once when idle, merged when busy, in order."""

import asyncio
import contextlib
import random
import time
from typing import Any

from racktel.component import Rejected
from racktel.engine.delivery.backoff import Backoff
from racktel.engine.delivery.disk_queue import DiskQueue
from racktel.engine.delivery.endpoints import add_rejected
from racktel.engine.delivery.exporter import Exporter, PushSettings
from racktel.engine.delivery.queue import Entry, MemoryQueue, Receipt
from racktel.errors import BadData, TryAgain, describe
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.model.split import split

# A disk queue need not drain at a stop, but a working destination should get the last readings.
_PARTING_SECONDS = 1.0
# Nobody waits for what is on disk, so a steady trickle goes in fewer, cheaper requests.
_DURABLE_SPACING = 0.1
_REJECTIONS_IN_A_ROW = 3  # from here on the destination is at fault, more likely than the data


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
        self.failing_since: float | None = None  # wall clock
        self._rejections, self._first_rejection = 0, 0.0  # since it last took a batch
        self._endpoints = exporter.all_endpoints
        self._endpoints.join(signal)
        self._backoff = Backoff(self._settings.retry_on_failure)
        self._retry_at = self._failed_at = 0.0
        self._max_items = 0
        self._item_limits: dict[str, int] = {}
        self._hurry = asyncio.Event()
        self._awaited = asyncio.Event()  # there is more than polled data, so no jitter applies
        self._in_flight = False
        self._last_request_at = float("inf")
        self._task: asyncio.Task[None] | None = None
        sizes = self._settings.sending_queue.batch
        self._max_bytes: int = self._settings.max_request_bytes
        if sizes and sizes.max_size and sizes.sizer == "bytes":
            self._max_bytes = min(self._max_bytes, sizes.max_size)
        elif sizes:
            self.limit_items(sizes.max_size, "sending_queue.batch")

    def limit_items(self, max_items: int, set_by: str = "") -> None:
        """No request will hold more items; 0 lifts the limit of `set_by`. The smallest wins."""
        self._item_limits[set_by] = max_items
        self._max_items = min((n for n in self._item_limits.values() if n > 0), default=0)

    def status(self) -> dict[str, Any]:
        queue, is_rejecting = self.queue, self._rejections >= _REJECTIONS_IN_A_ROW
        return {
            "batches": len(queue),
            "bytes": queue.bytes,
            "items": queue.items,
            "capacity_bytes": queue.capacity_bytes,
            "durable": queue.durable,
            "disk_error": queue.disk_error,
            "failing_since": self.failing_since,
            "rejecting_since": self._first_rejection if is_rejecting else None,
            "dead_letters": queue.dead_letters,
            "endpoints": self._endpoints.status(),
        }

    @property
    def is_known_to_fail(self) -> bool:
        """With nothing to send it cannot learn of a recovery, so an old failure does not count."""
        is_recent = (
            time.monotonic() - self._failed_at < self._settings.retry_on_failure.max_interval
        )
        return self.failing_since is not None and (is_recent or self._in_flight or bool(self.queue))

    def check_room(self, batches: list[Batch]) -> None:
        """Raises TryAgain unless these batches can be queued now with a hope of being safe."""
        if not self.queue.durable and (wait := self._retry_at - time.monotonic()) > 0:
            raise TryAgain(f"the destination of `{self.exporter.id}` is failing", wait)
        self.queue.check_room(batches)

    def submit(self, batch: Batch) -> Receipt:
        self._awaited.set()
        return self.queue.submit(self.exporter.before_queue(batch))

    def start(self) -> None:
        self.queue.open()
        self._endpoints.acquire()
        self._task = asyncio.create_task(self._run())

    async def stop(self, deadline: float) -> None:
        """Drain until `deadline` (monotonic); what is then left is refused or counted as lost.

        A disk queue keeps its data, so it waits only for the request in flight.
        """
        task, self._task = self._task, None
        if task is None:
            return
        self._awaited.set()
        if isinstance(self.queue, DiskQueue):
            self.queue.flush()
            now = time.monotonic()
            self._last_request_at = min(deadline, now + _PARTING_SECONDS)
            deadline = max(deadline, now + _PARTING_SECONDS)  # a cut request would be sent twice
        else:
            self._backoff.reset()
            self._hurry.set()
        while self._worth_waiting() and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        for entry in self.queue.entries():
            self._give_up(entry, "shutdown", TryAgain("the collector is shutting down", 1))
        await self.queue.close()
        await self._endpoints.release()

    def _worth_waiting(self) -> bool:
        if not self.queue.durable:
            return bool(self.queue)
        parting = time.monotonic() < self._last_request_at
        if self.failing_since is not None:
            return self._in_flight and parting
        return self._in_flight or (parting and bool(self.queue))

    async def _run(self) -> None:
        # The same delay each time, so that a node's data still arrives at even intervals.
        delay = random.uniform(0, self._settings.send_jitter)
        idle, next_at = True, 0.0
        while time.monotonic() < self._last_request_at:
            entries = await self.queue.oldest(self._max_bytes, self._max_items)
            if delay and idle and all(entry.polled for entry in entries):
                await _wait(self._awaited, delay)
                idle = False
                continue
            if (early := next_at - time.monotonic()) > 0 and len(entries) == len(self.queue):
                await asyncio.sleep(early)
                next_at = 0.0
                continue
            if self._task:
                self._awaited.clear()
            if self.queue.durable:
                next_at = time.monotonic() + _DURABLE_SPACING
            await self._deliver(entries)
            idle = not self.queue

    async def _deliver(self, entries: list[Entry]) -> None:
        self._in_flight = True
        for entry in entries:
            entry.sending = True
        try:
            failure = await self._send_together(entries)
        except Exception as error:
            self.exporter.log.debug("failed", exc_info=True)
            failure = error
        for entry in entries:
            entry.sending = False
        self._in_flight = False
        if failure:
            await self._back_off([e for e in entries if e in self.queue], failure)
        elif self.failing_since is not None:
            self.exporter.log.info("sending %s again", self.signal)
            self.failing_since = None
            self._backoff.reset()

    async def _send_together(self, entries: list[Entry]) -> Exception | None:
        """Returns the failure, if there is one to retry after."""
        if len(entries) <= 1:
            return await self._send_alone(entries[0]) if entries else None
        merged = Batch.join([piece for entry in entries for piece in entry.unsent])
        rejected, error, unsent = await self._endpoints.send(merged)
        # Nobody can tell whose items were rejected, so each sender gets only the warning.
        warning = Rejected(0, rejected.message) if rejected else None
        if unsent is None or unsent.items < merged.items:
            entries = self._settle_all_but(entries, unsent, warning)
        if not isinstance(error, BadData):
            return error
        # One bad batch must not take along those that were merged with it.
        middle = len(entries) // 2
        failure = await self._send_together(entries[:middle])
        return failure or await self._send_together(entries[middle:])

    def _settle_all_but(
        self, entries: list[Entry], unsent: Batch | None, warning: Rejected | None
    ) -> list[Entry]:
        """Spread over endpoints, a request can arrive in part. Returns the entries not yet done."""
        left = {id(part) for part in unsent.parts} if unsent else ()
        unfinished = []
        for entry in entries:
            if parts := left and [p for b in entry.unsent for p in b.parts if id(p) in left]:
                entry.pieces = [entry.batch.with_parts(parts)]
                unfinished.append(entry)
            else:
                self._settle(entry, entry.rejected or warning)
        return unfinished

    async def _send_alone(self, entry: Entry) -> Exception | None:
        limits = self._max_bytes, self._max_items
        entry.pieces = [piece for batch in entry.unsent for piece in split(batch, *limits)]
        while entry.pieces:
            rejected, error, unsent = await self._endpoints.send(entry.pieces[0])
            entry.rejected = add_rejected(entry.rejected, rejected)
            if unsent:
                entry.pieces[0] = unsent
                if not isinstance(error, BadData):
                    return error
                await self.queue.bury(unsent, describe(error))
                if unsent.items == entry.batch.items:
                    if not self._rejections:
                        self._first_rejection = time.time()
                    self._rejections += 1
                    self._give_up(entry, "rejected", error)
                    return None
                self._stats.drop("rejected", self.signal, unsent.items, describe(error))
                lost = Rejected(unsent.items, describe(error))
                entry.rejected = add_rejected(entry.rejected, lost)
            del entry.pieces[0]
        self._settle(entry, entry.rejected)
        return None

    def _settle(self, entry: Entry, rejected: Rejected | None) -> None:
        self._rejections = 0
        self.queue.remove(entry)
        if entry.receipt and not entry.receipt.done():
            entry.receipt.set_result(rejected)

    def _give_up(self, entry: Entry, reason: str, error: BadData | TryAgain) -> None:
        self.queue.remove(entry)
        if entry.receipt and not entry.receipt.done():
            entry.receipt.set_exception(error)
        if not entry.receipt or isinstance(error, BadData):
            self._stats.drop(reason, self.signal, entry.unsent_items, describe(error))

    async def _back_off(self, entries: list[Entry], failure: Exception) -> None:
        now, retry = time.monotonic(), self._settings.retry_on_failure
        self.failing_since = self.failing_since or time.time()
        self._stats.error("send_failed", f"cannot send {self.signal}: {describe(failure)}")
        wait = self._backoff.next_wait(failure.retry_after if isinstance(failure, TryAgain) else 0)
        for entry in entries:
            entry.failing_since = entry.failing_since or now
            if not retry.enabled or 0 < retry.max_elapsed_time <= now - entry.failing_since:
                why = f"retries ran out: {describe(failure)}"
                await self.queue.bury(Batch.join(entry.unsent), why)
                refusal = TryAgain(f"the destination of `{self.exporter.id}` is failing", wait)
                self._give_up(entry, "retries_exhausted", refusal)
        self._retry_at, self._failed_at = now + wait, now
        await _wait(self._hurry, wait)
        self._hurry.clear()
        self._retry_at = 0.0


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):  # Python 3.11's wait_for can swallow a cancellation
            await event.wait()
