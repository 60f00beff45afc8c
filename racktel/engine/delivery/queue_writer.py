"""Writes what a disk queue has staged, frees what is delivered, and keeps to the bound."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from typing import Any, TypeVar

from racktel.engine.delivery.exporter import Exporter
from racktel.engine.delivery.lane import Lane, Staged
from racktel.engine.delivery.lane_set import LaneSet
from racktel.engine.delivery.line_choice import SIDE_LINES
from racktel.engine.delivery.records import Mark
from racktel.engine.delivery.segments import probe
from racktel.engine.delivery.storage import QueueStorage
from racktel.errors import TryAgain, describe
from racktel.model.signal import Signal

T = TypeVar("T")

DISK_RETRY_SECONDS = 1.0
_LEFTOVERS_SECONDS = 1.0  # between two savings, so a crash repeats about that much
_FULL = "queue_full", "the queue is at its bound"


class QueueWriter:
    """One thread does all of a queue's I/O. What is staged during a sync shares the next one."""

    def __init__(
        self,
        exporter: Exporter[Any],
        signal: Signal,
        storage: QueueStorage[Any],
        sets: tuple[LaneSet, ...],
        bound: Mark,
        written: Callable[[], None],
    ) -> None:
        self._name, self._stats, self._log = exporter.id, exporter.stats, exporter.log
        self._signal, self._storage = signal, storage
        self._acknowledged, self._polled = self._sets = sets
        self._bound, self._written = bound, written
        self.error = ""  # of the disk, while it lasts
        self.is_closing = False
        self._retry_at = 0.0
        self._to_write = asyncio.Event()
        self._write_timer: asyncio.TimerHandle | None = None
        self._write_due = math.inf
        self.thread = ThreadPoolExecutor(1, f"queue-{signal}")
        self._task = asyncio.create_task(self._write_until_closed())

    @property
    def _lanes(self) -> tuple[Lane, ...]:
        return self._acknowledged.in_use + self._polled.in_use

    def call(self, function: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self.thread, function, *arguments)

    def write_now(self) -> None:
        self._to_write.set()

    def check_disk_works(self) -> None:
        """Raises TryAgain, unless it is time to try the disk again."""
        if self.error and time.monotonic() < self._retry_at:
            raise self._refusal()

    def _refusal(self) -> TryAgain:
        return TryAgain(f"the queue of `{self._name}` cannot be written: {self.error}", 1)

    async def close(self) -> None:
        """The thread still serves afterwards."""
        self.is_closing = True
        self._to_write.set()
        await self._task
        for lane in self._lanes:
            self._refuse_staged(lane, TryAgain("the collector is shutting down", 1))
            lost = sum(entry.unsent_items for entry in lane.window if not entry.on_disk)
            if lost := lost + lane.staged_extent.items:
                self._stats.drop("shutdown", self._signal, lost, self.error)
            if lane.release_holdings() and lane.batches:
                await self.call(lane.log.write_holders, lane.backlog.encode())
            await self._save_leftovers(lane)
            await self.call(lane.log.finish, lane.head)
        self._cancel_timer()

    async def _write_until_closed(self) -> None:
        last = False
        while not last:
            await self._to_write.wait()
            self._to_write.clear()
            self._cancel_timer()
            last = self.is_closing
            for lane in self._lanes:
                if lane.line and not (lane.staged or lane.log.head < lane.log.tail):
                    if self._sets[lane.polled].retire(lane):
                        await self.call(lane.log.finish, lane.head)
                    continue
                try:
                    await self._make_room()
                    await self._write(lane)
                except Exception as error:
                    self._disk_failed(lane, error)
            self._written()
            if self.error and not last:
                await self._check_disk()

    async def _write(self, lane: Lane) -> None:
        if is_freed := not lane.staged and lane.log.head < lane.head:
            await self.call(lane.log.release, lane.head)
        if (is_freed and lane.line) or lane.line in SIDE_LINES:
            with contextlib.suppress(OSError):  # a full disk must drain
                await self._save_senders(lane)
        left = len(lane.staged)  # no more, or a busy lane would starve the others
        while left > 0 and lane.staged:
            taken = lane.unstage_group()
            left -= len(taken)
            if group := [one for one in taken if not (one.receipt and one.receipt.cancelled())]:
                await self._commit(lane, group)
        if lane.backlog.is_worth_saving:
            await self.call(lane.log.write_holders, lane.backlog.encode())
        if lane.window and lane.is_stuck and time.monotonic() >= lane.leftovers_due:
            lane.leftovers_due = time.monotonic() + _LEFTOVERS_SECONDS
            await self._save_leftovers(lane)

    async def _save_leftovers(self, lane: Lane) -> None:
        if leftovers := lane.leftovers():
            await self.call(lane.log.write_leftovers, leftovers.encode())

    async def _save_senders(self, lane: Lane) -> None:
        lane.senders.forget_before(lane.head.offset)
        while update := lane.senders.take_update():
            try:
                await self.call(lane.log.write_senders, *update)
                return
            except OSError:
                lane.senders.note_unsaved()
                if update.is_whole:
                    raise

    async def _check_disk(self) -> None:
        """A balancer sends nothing to a tier that is not ready, so no write may end the fault."""
        if time.monotonic() >= self._retry_at:
            with contextlib.suppress(OSError):
                await self.call(self._storage.check_place)
                await self.call(probe, self._storage.folder)
                self._disk_works()
        self.write_soon(DISK_RETRY_SECONDS)

    async def _commit(self, lane: Lane, group: list[Staged]) -> None:
        payloads = [one.payload for one in group]
        lane.writing(group)
        try:
            if lane.line:
                await self._save_senders(lane)
            records = await self.call(lane.log.append_and_release, payloads, lane.head)
        except Exception:
            later = [lane.unstage() for _ in range(len(lane.staged))]
            for one in group + later:
                lane.stage(one)
            raise
        finally:
            lane.writing([])
        for one, record in zip(group, records, strict=True):
            lane.written(record, one)
            if one.receipt and not one.receipt.done():
                one.receipt.set_result(None)
        self._disk_works()

    def _disk_works(self) -> None:
        if self.error:
            self._log.info("the queue of %s can be written again", self._signal)
            self.error = ""

    def _disk_failed(self, lane: Lane, error: Exception) -> None:
        self.error = isinstance(error, OSError) and error.strerror or describe(error)
        self._retry_at = time.monotonic() + DISK_RETRY_SECONDS
        self._stats.error("disk_failed", f"cannot write in {lane.log.folder}: {self.error}")
        self._refuse_staged(lane, self._refusal())
        lane.bypass_disk()
        self.write_soon(DISK_RETRY_SECONDS)

    def _refuse_staged(self, lane: Lane, refusal: TryAgain) -> None:
        while lane.staged and not lane.polled:
            receipt = lane.unstage().receipt
            if receipt and not receipt.done():
                receipt.set_exception(refusal)

    def _excess(self) -> Mark:
        return self._acknowledged.held.plus(self._polled.held).minus(self._bound)

    async def _make_room(self) -> None:
        """Past the bound the oldest polled data goes. Acknowledged data never does."""
        if not self._polled.held.batches or max(self._excess()) <= 0:
            return
        lanes = sorted(self._polled.in_use, key=attrgetter("held"), reverse=True)
        for lane in lanes:
            if lane.head < lane.log.tail and max(excess := self._excess()) > 0:
                floor = await self.call(lane.log.mark_after, lane.head, excess)
                lane.give_up_before(floor, *_FULL)
        if all(lane.head == lane.log.tail for lane in lanes):
            keep = 0 if self._acknowledged.held.batches else 1
            while sum(len(lane.staged) for lane in lanes) > keep and max(self._excess()) > 0:
                self._polled.shed(_FULL[1])

    def write_soon(self, delay: float) -> None:
        if (due := time.monotonic() + delay) < self._write_due:
            self._cancel_timer()
            self._write_due = due
            self._write_timer = asyncio.get_running_loop().call_later(delay, self._to_write.set)

    def _cancel_timer(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
        self._write_timer, self._write_due = None, math.inf
