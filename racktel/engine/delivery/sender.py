"""Moves one signal from a queue to an exporter: at once when idle, merged when busy, and in
parallel when the destination is slow."""

import asyncio
import math
import random
import time
from collections import defaultdict
from typing import Any

from racktel.component import Rejected
from racktel.component.budget import BUDGET, current_claim
from racktel.engine.delivery.attempts import Attempts, source_of
from racktel.engine.delivery.backoff import MAX_HINT_SECONDS
from racktel.engine.delivery.disk_queue import DiskQueue
from racktel.engine.delivery.exporter import Exporter, PushSettings
from racktel.engine.delivery.lines import CostlyTurns, SendingLine
from racktel.engine.delivery.losses import count_dropped
from racktel.engine.delivery.planning import Planner
from racktel.engine.delivery.queue import Entry, MemoryQueue, Receipt, receipt_after
from racktel.engine.delivery.shares import QueueFull
from racktel.errors import TryAgain, describe
from racktel.model.batch import Batch
from racktel.model.signal import Signal

# A disk queue need not drain at a stop, but a working destination should get the last readings.
_PARTING_SECONDS = 1.0
# Nobody waits for what is on disk, so a steady trickle goes in fewer, cheaper requests.
_DURABLE_SPACING = 0.1
# A destination that answers sooner gets one merged request at a time, which costs less CPU.
_SLOW_SECONDS = 0.02
# Without a backlog, only one that takes this long gets a second request beside the first.
_DISTANT_SECONDS = 0.1
# Senders that were answered together tend to return together. A request to the destination costs
# as much as several of theirs, so it waits this long for each, unless it is large already.
_COMPANY_SECONDS, _MOST_COMPANY_SECONDS = 0.001, 0.01
_COMPANY_BYTES = 2**20
_OVERDUE_SECONDS = 1.0  # of a costly request, after which an ordinary one may go beside it
_CULPRIT_SECONDS = 60  # for this long the status names a sender that was over its share
_LOOK_AHEAD = 3  # requests' worth for each consumer, to find data that is free to go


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
        # With other exporters beside it, its full queue must not stop them. The route decides.
        self.gives_way = False
        self.blocks = self._settings.sending_queue.block_on_overflow
        self._culprit, self._culprit_until = "", 0.0
        self._attempts = Attempts(exporter, self.queue)
        self._planner = Planner(exporter, signal)
        self._consumers = exporter.consumers
        self._flights: dict[asyncio.Task[None], list[Entry]] = {}  # the requests on their way
        self._landed = asyncio.Event()
        self._round_trip = 0.0
        self._has_backlog, self._is_idle, self._last_was_costly = False, True, True
        self._gathering_since: float | None = None
        self._company = 0  # senders that were waiting when the last request landed
        self._has_company = asyncio.Event()
        self._endpoints = exporter.all_endpoints
        self._endpoints.join(signal)
        self._lines = defaultdict[int, SendingLine](lambda: SendingLine(self._settings))
        self._ordinary = self._lines[0]
        self._costly_turns = CostlyTurns()
        self._retry_at = self._failed_at = self._overdue_at = 0.0
        self._max_items = 0
        self._item_limits: dict[str, int] = {}
        self._hurry = asyncio.Event()
        self._awaited = asyncio.Event()  # there is more than polled data, so no jitter applies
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
        queue = self.queue
        return {
            "batches": len(queue),
            "bytes": queue.bytes,
            "items": queue.items,
            "capacity_bytes": queue.capacity_bytes,
            "durable": queue.durable,
            "disk_error": queue.disk_error,
            "failing_since": self.failing_since,
            "rejecting_since": self._attempts.rejecting_since,
            "over_share": self._culprit if time.monotonic() < self._culprit_until else "",
            "dead_letters": queue.dead_letters,
            "endpoints": self._endpoints.status(),
        }

    @property
    def is_known_to_fail(self) -> bool:
        """With nothing to send it cannot learn of a recovery, so an old failure does not count."""
        is_recent = (
            time.monotonic() - self._failed_at < self._settings.retry_on_failure.max_interval
        )
        return self.failing_since is not None and bool(is_recent or self._flights or self.queue)

    def check_room(self, batches: list[Batch]) -> None:
        """Raises TryAgain unless these batches can be queued now with a hope of being safe."""
        if not self.queue.durable and (wait := self._retry_at - time.monotonic()) > 0:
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

    @property
    def has_stopped(self) -> bool:
        return self._task is None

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
        self._awaited.set()
        receipt = self.queue.submit(self.exporter.before_queue(batch))
        if self._company and not self._expects_company():
            self._has_company.set()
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
        self._awaited.set()
        return receipt_after(self.queue.submit(self.exporter.before_queue(kept)), rejected)

    def start(self) -> None:
        self.queue.open()
        if self.queue:
            self._endpoints.expect_repeats()
        self._endpoints.acquire()
        self._task = asyncio.create_task(self._keep_running())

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
            deadline = min(deadline, now + self.exporter.parting_seconds)
            deadline = max(deadline, now + _PARTING_SECONDS)  # a cut request would be sent twice
        else:
            self._ordinary.backoff.reset()
            self._hurry.set()
        while self._worth_waiting() and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        tasks = [task, *self._flights]
        for one in tasks:
            one.cancel()
        await asyncio.wait(tasks)
        for entry in self.queue.entries():
            self._attempts.give_up(entry, "shutdown", TryAgain("the collector is shutting down", 1))
        await self.queue.close()
        await self._endpoints.release()

    def _worth_waiting(self) -> bool:
        if not self.queue.durable:
            return bool(self.queue)
        parting = time.monotonic() < self._last_request_at
        if self.failing_since is not None:
            return bool(self._flights) and parting
        return bool(self._flights) or (parting and bool(self.queue))

    async def _keep_running(self) -> None:
        """If this task died, a disk queue would go on acknowledging data that nobody sends."""
        while time.monotonic() < self._last_request_at:
            try:
                await self._run()
            except Exception as error:
                self.exporter.log.debug("failed", exc_info=True)
                self.failing_since = self.failing_since or time.time()
                self._stats.error("internal", f"cannot send {self.signal}: {describe(error)}")
                await asyncio.sleep(self._settings.retry_on_failure.initial_interval)

    async def _run(self) -> None:
        # The same delay each time, so that a node's data still arrives at even intervals.
        delay = random.uniform(0, self._settings.send_jitter)
        next_at = 0.0
        while time.monotonic() < self._last_request_at:
            if self._flights:
                await self._wait_for_landing()
            if self._retry_at and not self._has_ordinary_flight:
                await _wait(self._hurry, self._retry_at - time.monotonic())
                self._hurry.clear()
                self._retry_at = 0.0
                continue
            width = self._width()
            if not width or time.monotonic() >= self._last_request_at:
                continue
            lines = self._lines.values()
            is_planned = width > 1 or self._flights or any(line.leaves_any_out for line in lines)
            scale = _LOOK_AHEAD * self._consumers if is_planned else 1
            most_bytes = int(min(self._max_bytes * scale, self._ordinary.look_ahead_bytes))
            entries = await self.queue.oldest(most_bytes, self._max_items * scale)
            is_all = len(entries) == len(self.queue)
            if queue := self._with_costly():
                entries = [one for one in entries if not (one.line or one.sending)]
                if not (entries and self._last_was_costly):
                    entries = self._costly_in_turn(queue, scale) or entries
            if not (entries := [entry for entry in entries if not entry.sending]) or self._retry_at:
                continue
            if self._company and is_all and not self._flights and self._expects_company():
                await self._wait_for_company()
                continue
            if delay and self._is_idle and all(entry.polled for entry in entries):
                await _wait(self._awaited, delay)
                self._is_idle = False
                continue
            if is_all and (early := max(next_at - time.monotonic(), self._gathering(entries))) > 0:
                if not self._exceeds_one_request(entries):
                    await asyncio.sleep(early)
                    next_at = 0.0
                    continue
            if self._task:
                self._awaited.clear()
            # A wait uses up no turn. Finding that its series are on their way does.
            self._last_was_costly = bool(entries[0].line)
            self._lines[entries[0].line].last_turn = time.monotonic()
            if not self._launch(entries, planned=scale > 1):
                await asyncio.sleep(0 if self._flights else _DURABLE_SPACING)  # they sit out
            elif self.queue.durable:
                next_at = time.monotonic() + _DURABLE_SPACING

    def _with_costly(self) -> DiskQueue | None:
        queue = self.queue
        return queue if isinstance(queue, DiskQueue) and queue.costly_lines else None

    def _costly_in_turn(self, queue: DiskQueue, scale: int) -> list[Entry]:
        """Of the line that has waited longest, among those that have something to send."""
        lines = queue.costly_lines
        for line in sorted(lines, key=lambda number: self._lines[number].last_turn):
            if self._costly_width(line) <= 0:
                continue
            most = min(self._max_bytes * scale, self._lines[line].look_ahead_bytes)
            if self._consumers <= len(lines):
                most = min(most, self._costly_turns.most_bytes(line, len(lines) == 1))
            entries = queue.oldest_costly(line, int(most), self._max_items * scale)
            if entries := [entry for entry in entries if not entry.sending]:
                return entries
        return []

    def _costly_width(self, line: int) -> int:
        """One consumer is kept for the ordinary entries, and the lines divide the rest."""
        assert isinstance(self.queue, DiskQueue)
        flying = [source_of(own[0]).line for own in self._flights.values()]
        in_all = max(self._consumers - 1, 1)
        is_troubled = self.failing_since is not None or self._lines[line].timely_bytes < math.inf
        most = 1 if is_troubled else max(in_all // len(self.queue.costly_lines), 1)
        return min(most - flying.count(line), in_all - len(flying) + flying.count(0))

    async def _wait_for_landing(self) -> None:
        """With a consumer to spare, only for as long as a quick destination would take."""
        self._landed.clear()
        if not self._width():
            is_timed = not self._has_ordinary_flight and self._overdue_at > time.monotonic()
            await (_wait(self._landed, _OVERDUE_SECONDS) if is_timed else self._landed.wait())
            return
        is_urgent = self._has_backlog or self._round_trip > _DISTANT_SECONDS
        await _wait(self._landed, _SLOW_SECONDS if is_urgent else _DISTANT_SECONDS)

    def _expects_company(self) -> bool:
        return len(self.queue) < self._company and self.queue.bytes < _COMPANY_BYTES

    async def _wait_for_company(self) -> None:
        self._has_company.clear()
        await _wait(self._has_company, min(self._company * _COMPANY_SECONDS, _MOST_COMPANY_SECONDS))
        self._company = 0

    def _width(self) -> int:
        """How many more requests may start. The ordinary line waits for no slow costly one."""
        if (free := self._free_consumers()) > 0 or self._has_ordinary_flight:
            return max(free, 0)
        return int(time.monotonic() >= self._overdue_at)

    @property
    def _has_ordinary_flight(self) -> bool:
        return any(not source_of(own[0]).line for own in self._flights.values())

    def _free_consumers(self) -> int:
        """A destination that fails gets one request for each line."""
        if self.failing_since is not None or self._ordinary.timely_bytes < math.inf:
            queue = self._with_costly() if self._flights else None
            most = min(1 + len(queue.costly_lines), self._consumers) if queue else 1
            return most - len(self._flights)
        is_slow = self._round_trip > _SLOW_SECONDS
        return self._consumers - len(self._flights) if is_slow or self._flights else 1

    def _exceeds_one_request(self, entries: list[Entry]) -> bool:
        too_many = 0 < self._max_items < sum(entry.batch.items for entry in entries)
        return too_many or sum(entry.batch.size for entry in entries) > self._max_bytes

    def _gathering(self, entries: list[Entry]) -> float:
        """How long to wait before looking again whether `batch.min_size` is reached."""
        sizes = self._settings.sending_queue.batch
        if not (sizes and sizes.min_size and self._task):
            return 0.0
        batches = (entry.batch for entry in entries)
        if sum(b.size if sizes.sizer == "bytes" else b.items for b in batches) >= sizes.min_size:
            return 0.0
        now = time.monotonic()
        self._gathering_since = self._gathering_since or now
        return min(self._gathering_since + sizes.flush_timeout - now, _SLOW_SECONDS)

    def _launch(self, entries: list[Entry], planned: bool) -> bool:
        requests, line = [entries], entries[0].line
        sending = self._lines[line]
        leaves_out = sending.leaves_any_out
        self._has_backlog = planned and self._exceeds_one_request(entries)
        if planned and (self._flights or self._has_backlog or leaves_out):
            if not (width := self._width()):
                return False
            timely = sending.timely_bytes if leaves_out else math.inf
            self._planner.max_bytes = int(min(self._max_bytes, timely))
            self._planner.max_items = self._max_items
            flying = list({source_of(e): None for own in self._flights.values() for e in own})
            # What may go of two lines never shares a series.
            flying = [entry for entry in flying if entry.line == line]
            width = min(width, self._costly_width(line)) if line else width
            plan = None if flying else self._planner.plan_without(entries, sending)
            plan = plan or self._planner.plan(entries, flying, width)
            requests = self._attempts.requests_of(plan)
        for request in requests:
            for entry in request:
                source_of(entry).sending = True
            self._flights[asyncio.create_task(self._deliver(request))] = request
            self._gathering_since = None
            if line:
                self._overdue_at = time.monotonic() + _OVERDUE_SECONDS
        return bool(requests)

    async def _deliver(self, entries: list[Entry]) -> None:
        began, parts = time.monotonic(), [p for entry in entries for p in entry.unsent_parts]
        try:
            try:
                failure = await self._attempts.send(entries, (self._max_bytes, self._max_items))
            except Exception as error:
                self.exporter.log.debug("failed", exc_info=True)
                failure = error
            finally:
                landed = self._attempts.land(entries)
                for entry in landed:
                    entry.sending = False
            line = source_of(entries[0]).line
            self._lines[line].note_answer(entries, failure, time.monotonic() - began)
            if failure:
                await self._back_off([e for e in landed if e in self.queue], line, failure)
                await self._spare_memory(self._lines[line], failure)
                return
            self._lines[line].note_taken(parts)
            if line:
                self._lines[line].backoff.reset()
            self._round_trip = time.monotonic() - began
            self._costly_turns.note_taken(entries, line, self._round_trip)
            if answered := sum(entry.receipt is not None for entry in landed):
                self._company = answered + len(self.queue)
            if self.failing_since is not None and not self._retry_at:
                self._stats.note_recovery("send_failed", f"sending {self.signal} again")
                self.failing_since = None
                self._ordinary.backoff.reset()
        finally:
            self._flights = {task: own for task, own in self._flights.items() if own is not entries}
            self._is_idle = not self.queue
            self._landed.set()

    async def _spare_memory(self, line: SendingLine, failure: Exception) -> None:
        """Or an outage would keep series in memory that have expired everywhere else."""
        is_down = not (isinstance(failure, TryAgain) and failure.retry_after)
        if is_down and BUDGET.is_short and isinstance(self.queue, DiskQueue):
            line.merge_little()  # each retry may compile what it holds
            await self.queue.forget_layouts()

    async def _back_off(self, entries: list[Entry], line: int, failure: Exception) -> None:
        now, retry = time.monotonic(), self._settings.retry_on_failure
        self.failing_since = self.failing_since or time.time()
        self._stats.error("send_failed", f"cannot send {self.signal}: {describe(failure)}")
        hint = failure.retry_after if isinstance(failure, TryAgain) else 0
        # Requests that fail together count as one failure.
        if line and (queue := self._with_costly()):  # the fault may be that sender's alone
            if line not in queue.resting:
                queue.rest_costly(line, self._lines[line].backoff.next_wait(hint))
        else:
            self._retry_at = self._retry_at or now + self._ordinary.backoff.next_wait(hint)
            self._retry_at = max(self._retry_at, now + min(hint, MAX_HINT_SECONDS))
        self._failed_at, wait = now, max(self._retry_at - now, 0)
        for entry in entries:
            entry.failing_since = entry.failing_since or now
            if not retry.enabled or 0 < retry.max_elapsed_time <= now - entry.failing_since:
                why = f"retries ran out: {describe(failure)}"
                await self.queue.bury(Batch.join(entry.unsent), why)
                refusal = TryAgain(f"the destination of `{self.exporter.id}` is failing", wait)
                self._attempts.give_up(entry, "retries_exhausted", refusal)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    """Until the event is set, which it also is once the time is up."""
    timer = asyncio.get_running_loop().call_later(max(seconds, 0), event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
