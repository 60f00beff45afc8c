"""Moves one signal from a queue to an exporter: at once when idle, merged when busy, in order."""

import asyncio
import contextlib
import time
from typing import Any

from racktel.component import Rejected
from racktel.delivery.backoff import Backoff
from racktel.delivery.exporter import Exporter, PushSettings
from racktel.delivery.queue import Entry, MemoryQueue
from racktel.errors import BadData, TryAgain, describe
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.model.split import split


class Sender:
    def __init__(self, exporter: Exporter[Any], signal: Signal) -> None:
        self.exporter = exporter
        self.signal = signal
        self._settings: PushSettings = exporter.settings
        self._stats = exporter.stats
        self.required = not self._settings.best_effort
        self.queue = MemoryQueue(self._settings.sending_queue, self._stats)
        self.failing_since: float | None = None  # wall clock
        self._backoff = Backoff(self._settings.retry_on_failure)
        self._retry_at = 0.0
        self._hurry = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def check_room(self, batches: list[Batch]) -> None:
        """Raises TryAgain unless these batches can be queued now with a hope of delivery."""
        wait = self._retry_at - time.monotonic()
        if wait > 0:
            raise TryAgain(f"the destination of `{self.exporter.id}` is failing", wait)
        if not self.queue.has_room(batches):
            raise TryAgain(f"the queue of `{self.exporter.id}` is full", 1)

    def start(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def stop(self, deadline: float) -> None:
        """Drain until `deadline` (monotonic); what is then left is refused or counted as lost."""
        if self._task is None:
            return
        self._backoff.reset()
        self._hurry.set()
        while self.queue and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self._task.cancel()
        await asyncio.wait([self._task])
        for entry in self.queue.entries():
            self._give_up(entry, "shutdown", TryAgain("the collector is shutting down", 1))

    async def _run(self) -> None:
        while True:
            entries = await self.queue.oldest(self._settings.max_request_bytes)
            for entry in entries:
                entry.sending = True
            try:
                await self._send_together(entries)
            except Exception as error:
                failure: Exception | None = error
            else:
                failure = None
            for entry in entries:
                entry.sending = False
            if failure:
                await self._back_off([e for e in entries if e in self.queue], failure)
            elif self.failing_since is not None:
                self.exporter.log.info("sending %s again", self.signal)
                self.failing_since = None
                self._backoff.reset()

    async def _send_together(self, entries: list[Entry]) -> None:
        if len(entries) == 1:
            await self._send_alone(entries[0])
            return
        try:
            rejected = await self._send(Batch.join([entry.batch for entry in entries]))
        except BadData:
            # One bad batch must not take along those that were merged with it.
            middle = len(entries) // 2
            await self._send_together(entries[:middle])
            await self._send_together(entries[middle:])
            return
        # Nobody can tell whose items were rejected, so each sender gets only the warning.
        warning = Rejected(0, rejected.message) if rejected else None
        for entry in entries:
            self._settle(entry, warning)

    async def _send_alone(self, entry: Entry) -> None:
        entry.pieces = entry.pieces or split(entry.batch, self._settings.max_request_bytes)
        while entry.pieces:
            piece = entry.pieces[0]
            try:
                rejected = await self._send(piece)
            except BadData as error:
                if piece is entry.batch:
                    self._give_up(entry, "rejected", error)
                    return
                self._stats.drop("rejected", self.signal, piece.items, describe(error))
                rejected = Rejected(piece.items, describe(error))
            if rejected:
                before = entry.rejected.items if entry.rejected else 0
                entry.rejected = Rejected(before + rejected.items, rejected.message)
            del entry.pieces[0]
        self._settle(entry, entry.rejected)

    async def _send(self, batch: Batch) -> Rejected | None:
        async with asyncio.timeout(self._settings.timeout):
            rejected = await self.exporter.send(batch)
        lost = min(max(rejected.items, 0), batch.items) if rejected else 0
        self._stats.count("sent", self.signal, batch.items - lost)
        if rejected and lost:
            self._stats.drop("rejected", self.signal, lost, rejected.message)
        elif rejected:
            self._stats.error("warning", f"the destination warns: {rejected.message}")
        return rejected

    def _settle(self, entry: Entry, rejected: Rejected | None) -> None:
        self.queue.remove(entry)
        if entry.receipt and not entry.receipt.done():
            entry.receipt.set_result(rejected)

    def _give_up(self, entry: Entry, reason: str, error: BadData | TryAgain) -> None:
        self.queue.remove(entry)
        if entry.receipt and not entry.receipt.done():
            entry.receipt.set_exception(error)
        if not entry.receipt or isinstance(error, BadData):
            items = sum(piece.items for piece in entry.pieces) or entry.batch.items
            self._stats.drop(reason, self.signal, items, describe(error))

    async def _back_off(self, entries: list[Entry], failure: Exception) -> None:
        now, retry = time.monotonic(), self._settings.retry_on_failure
        self.failing_since = self.failing_since or time.time()
        self._stats.error("send_failed", f"cannot send {self.signal}: {describe(failure)}")
        wait = self._backoff.next_wait(failure.retry_after if isinstance(failure, TryAgain) else 0)
        for entry in entries:
            entry.failing_since = entry.failing_since or now
            if not retry.enabled or 0 < retry.max_elapsed_time <= now - entry.failing_since:
                refusal = TryAgain(f"the destination of `{self.exporter.id}` is failing", wait)
                self._give_up(entry, "retries_exhausted", refusal)
        self._retry_at = now + wait
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait):  # Python 3.11's wait_for can swallow a cancellation
                await self._hurry.wait()
        self._hurry.clear()
        self._retry_at = 0.0
