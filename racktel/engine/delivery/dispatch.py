"""Moves one signal from a queue to an exporter: at once when idle, merged when busy, and in
parallel when the destination is slow."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import Collection
from itertools import takewhile
from operator import attrgetter
from typing import Any

from racktel.component.budget import BUDGET
from racktel.component.senders import printable
from racktel.engine.delivery.attempts import Attempts, RequestLimits, source_of
from racktel.engine.delivery.backoff import MAX_HINT_SECONDS
from racktel.engine.delivery.disk_queue import DiskQueue
from racktel.engine.delivery.exporter import Exporter, PushSettings
from racktel.engine.delivery.flights import Flights
from racktel.engine.delivery.hang_mark import HangMark
from racktel.engine.delivery.line_choice import SIDE_LINES
from racktel.engine.delivery.lines import CostlyTurns, SendingLine, SendingLines
from racktel.engine.delivery.planning import Plan, Planner
from racktel.engine.delivery.queue import Entry, MemoryQueue
from racktel.engine.delivery.request_sizes import RequestSizes
from racktel.engine.delivery.side_moves import SideMoves
from racktel.errors import TryAgain, describe
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.system.turns import mark_as_bulk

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
_OVERDUE_SECONDS = 1.0  # of a request that may well be slow, after which another goes beside it
_REST_PER_SECOND_HELD = 4  # of a side line, where nothing can go beside its requests
_LOOK_AHEAD = 3  # requests' worth for each consumer, to find data that is free to go


class Dispatcher:
    def __init__(
        self, exporter: Exporter[Any], signal: Signal, queue: DiskQueue | MemoryQueue
    ) -> None:
        self.exporter = exporter
        self.signal = signal
        self._settings: PushSettings = exporter.settings
        self._stats = exporter.stats
        self.queue = queue
        self.failing_since: float | None = None  # wall clock
        self._attempts = Attempts(exporter, self.queue)
        self._planner = Planner(exporter, signal)
        self._consumers = exporter.consumers
        self._flights = Flights(exporter)
        self._hang = HangMark(queue)
        self._side_moves: SideMoves | None = None
        if isinstance(self.queue, DiskQueue):
            rest = self._settings.retry_on_failure.max_interval
            self._side_moves = SideMoves(self.queue, self._attempts, self._flights, rest)
        self._landed = asyncio.Event()
        self._round_trip = 0.0
        self._has_backlog, self._is_idle, self._last_was_costly = False, True, True
        self._company = 0  # senders that were waiting when the last request landed
        self._has_company = asyncio.Event()
        self._endpoints = exporter.all_endpoints
        self._endpoints.join(signal)
        self._lines = SendingLines(self._settings)
        self._ordinary = self._lines[0]
        self._costly_turns = CostlyTurns()
        self._retry_at = self._failed_at = 0.0
        self._last_error = ""
        self._hurry = asyncio.Event()
        self._awaited = asyncio.Event()  # there is more than polled data, so no jitter applies
        self._last_request_at = float("inf")
        self._task: asyncio.Task[None] | None = None
        self.sizes = RequestSizes(exporter, signal)

    def status(self) -> dict[str, Any]:
        return {
            "failing_since": self.failing_since,
            "rejecting_since": self._attempts.rejecting_since,
            "last_error": printable(self._last_error, 500) if self.failing_since else "",
            "unanswered_seconds": round(self._flights.longest_seconds, 1),
            "kept_apart": self._kept_apart(),
            "endpoints": self._endpoints.status(),
        }

    def _kept_apart(self) -> list[str]:
        if self.failing_since is not None:  # the others fare no better
            return []
        if isinstance(self.queue, DiskQueue):
            return self.queue.side_lines.senders(self._lines.surely_troubled(self._flights))
        authors = sorted(self._ordinary.triage.surely_at_fault)[: len(SIDE_LINES)]
        return [printable("/".join(filter(None, author))) for author in authors]

    @property
    def is_known_to_fail(self) -> bool:
        """With nothing to send it cannot learn of a recovery, so an old failure does not count."""
        is_recent = (
            time.monotonic() - self._failed_at < self._settings.retry_on_failure.max_interval
        )
        return self.failing_since is not None and bool(is_recent or self._flights or self.queue)

    @property
    def has_stopped(self) -> bool:
        return self._task is None

    @property
    def seconds_to_retry(self) -> float:
        return self._retry_at - time.monotonic()

    def note_awaited(self) -> None:
        """A batch has been queued whose sender waits."""
        self._awaited.set()
        if self._company and not self._expects_company():
            self._has_company.set()

    def start(self) -> None:
        self.queue.open()
        if self.queue:
            self._endpoints.expect_repeats()
            self._hang.is_inherited = self._hang.is_set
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
        if self._side_moves and self._side_moves.is_moving:
            return True
        parting = time.monotonic() < self._last_request_at
        if self.failing_since is not None:
            return bool(self._flights) and parting
        if self._flights.is_all_aside:
            return parting and bool(self.queue)
        return True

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
            if self._retry_at and not self._flights.awaits_ordinary:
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
            # What may go beside a request stands behind it, however small that had to be.
            ahead = math.inf if self._flights else self._ordinary.look_ahead_bytes
            most_bytes = int(min(self.sizes.max_bytes * scale, ahead))
            entries = await self.queue.oldest(most_bytes, self.sizes.max_items * scale)
            is_all = len(entries) == len(self.queue)
            if queue := self._with_costly():
                entries = [one for one in entries if not one.line and one.is_free]
                if not (entries and self._last_was_costly):
                    entries = self._costly_in_turn(queue, scale) or entries
            if not (entries := [entry for entry in entries if entry.is_free]) or self._retry_at:
                continue
            if self._hang.is_inherited and not entries[0].line:
                self._hang.is_inherited = False
                self._ordinary.triage.note_unanswered([p for e in entries for p in e.free_parts])
                continue
            if self._company and is_all and not self._flights and self._expects_company():
                await self._wait_for_company()
                continue
            if delay and self._is_idle and all(entry.polled for entry in entries):
                await _wait(self._awaited, delay)
                self._is_idle = False
                continue
            if is_all and (early := max(next_at - time.monotonic(), self._gathering(entries))) > 0:
                if not self.sizes.exceed_one_request(entries):
                    await asyncio.sleep(early)
                    next_at = 0.0
                    continue
            if self._task:
                self._awaited.clear()
            # A wait uses up no turn. Finding that its series are on their way does.
            self._last_was_costly = bool(entries[0].line)
            line = self._lines[entries[0].line]
            line.last_turn = time.monotonic()
            held = await self._side_moves.move(entries, line) if self._side_moves else ()
            if held is None:
                continue
            if not self._launch(entries, scale > 1, held):
                await asyncio.sleep(0 if self._flights else _DURABLE_SPACING)  # they sit out
            elif self.queue.durable:
                next_at = time.monotonic() + _DURABLE_SPACING

    def _with_costly(self) -> DiskQueue | None:
        queue = self.queue
        return queue if isinstance(queue, DiskQueue) and queue.costly_lines else None

    def _costly_in_turn(self, queue: DiskQueue, scale: int) -> list[Entry]:
        """Of the line that has waited longest, among those that have something to send."""
        lines = queue.costly_lines
        costly = lines.difference(SIDE_LINES if self._flights.may_overlap else ())
        for line in sorted(lines, key=lambda number: self._lines[number].last_turn):
            if self._costly_width(line) <= 0:
                continue
            most = min(self.sizes.max_bytes * scale, self._lines[line].look_ahead_bytes)
            if line in costly and self._consumers <= len(costly):
                most = min(most, self._costly_turns.most_bytes(line, len(costly) == 1))
            entries = queue.oldest_costly(line, int(most), self.sizes.max_items * scale)
            if entries := [entry for entry in entries if entry.is_free]:
                return entries
        return []

    def _costly_width(self, line: int) -> int:
        assert isinstance(self.queue, DiskQueue)
        is_troubled = self.failing_since is not None or self._lines[line].timely_bytes < math.inf
        return self._flights.width_of(line, self.queue.costly_lines, is_troubled)

    async def _wait_for_landing(self) -> None:
        """With a consumer to spare, only for as long as a quick destination would take."""
        self._landed.clear()
        if not self._width():
            seconds = self._flights.seconds_to_overdue(self._ordinary.triage.most_overdue)
            await (_wait(self._landed, seconds) if seconds < math.inf else self._landed.wait())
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
        """How many more requests may start. A destination that fails gets one for each line."""
        if self.failing_since is not None or self._ordinary.timely_bytes < math.inf:
            queue = self._with_costly() if self._flights else None
            most = min(1 + len(queue.costly_lines), self._consumers) if queue else 1
        else:
            most = self._consumers if self._round_trip > _SLOW_SECONDS or self._flights else 1
        return self._flights.width(most, self._ordinary.triage.most_overdue)

    def _gathering(self, entries: list[Entry]) -> float:
        """How long to wait before looking again whether there is enough for a request."""
        return min(self.sizes.seconds_to_gather(entries), _SLOW_SECONDS) if self._task else 0.0

    def _launch(self, entries: list[Entry], planned: bool, held: Collection[int]) -> bool:
        number = entries[0].line
        line = self._lines[number]
        self._has_backlog = planned and self.sizes.exceed_one_request(entries)
        is_limited = self._has_backlog or line.leaves_any_out or line.timely_bytes < math.inf
        most_items = self.sizes.most_items(number)
        is_too_much = number and 0 < most_items < sum(entry.batch.items for entry in entries)
        if held or is_too_much or (planned and (self._flights or is_limited)):
            requests = self._attempts.requests_of(self._plan(entries, held))
        else:
            requests = [[*takewhile(attrgetter("is_inherited"), entries)] or entries]
            for entry in requests[0]:
                entry.sending = True
        patience = _OVERDUE_SECONDS if number or line.triage.groups else line.triage.slow_seconds
        for request in requests:
            task = asyncio.create_task(self._deliver(request))
            self._flights.add(task, request, number, patience)
            self.sizes.note_sent()
        return bool(requests)

    def _plan(self, entries: list[Entry], held: Collection[int]) -> Plan:
        number, planner = entries[0].line, self._planner
        line, flying = self._lines[number], self._flights.entries(number)
        if not (width := min(self._width(), self._costly_width(number) if number else math.inf)):
            return Plan()
        planner.max_bytes = int(min(self.sizes.max_bytes, line.timely_bytes))
        planner.max_items = self.sizes.most_items(number)
        is_apart = held or line.leaves_any_out
        plan = planner.plan_apart(entries, flying, line, held) if is_apart else None
        return plan or planner.plan(entries, flying, int(width))

    async def _deliver(self, entries: list[Entry]) -> None:
        began, parts = time.monotonic(), [p for entry in entries for p in entry.unsent_parts]
        number = source_of(entries[0]).line
        line = self._lines[number]
        if number:
            mark_as_bulk()
        # A call that runs in a thread goes on though it is no longer waited for.
        recall = line.triage.recall_of(parts) if self._flights.may_overlap and not number else None
        try:
            try:
                limits = RequestLimits(self.sizes.max_bytes, self.sizes.max_items, recall)
                slow = line.triage.slow_seconds
                with contextlib.nullcontext() if number else self._hang.set_after(slow):
                    failure = await self._attempts.send(entries, limits)
            except Exception as error:
                self.exporter.log.debug("failed", exc_info=True)
                failure = error
            finally:
                landed = self._attempts.land(entries)
            seconds = time.monotonic() - began
            if failure and self._side_moves:
                line.triage.hides_data = self._side_moves.should_make_way(number)
            is_own = failure is not None and line.triage.is_own_failure(parts, failure)
            line.note_answer(entries, parts, failure, seconds)
            if number in SIDE_LINES:
                self._lines.note_side_answer(number, parts, failure, seconds)
                self._rest_after_holding_up(number, seconds)
            if failure:
                self._back_off(number, failure, is_own)
                await self._give_up_if_due([e for e in landed if e in self.queue], failure)
                await self._spare_memory(line, failure)
                return
            if number or line.triage.groups:
                line.backoff.reset()
            if not number and self._hang.is_set and not line.triage.seeks_a_hang:
                if len(self._flights.entries(0)) <= len(entries):
                    self._hang.clear()
            if number not in SIDE_LINES:
                self._round_trip = seconds
                self._costly_turns.note_taken(entries, number, seconds)
            elif self._side_moves:
                self._side_moves.note_recovery()
            if answered := sum(entry.receipt is not None for entry in landed):
                self._company = answered + len(self.queue)
            if self.failing_since is not None and not self._retry_at:
                self._stats.note_recovery("send_failed", f"sending {self.signal} again")
                self.failing_since, self._lines.outage_until = None, time.monotonic()
                self._ordinary.backoff.reset()
        finally:
            self._flights.remove(entries)
            self._is_idle = not self.queue
            self._landed.set()

    def _rest_after_holding_up(self, line: int, seconds: float) -> None:
        is_held = seconds > self._ordinary.triage.slow_seconds and not self._flights.may_overlap
        if is_held and (queue := self._with_costly()) and line not in queue.resting:
            queue.rest_costly(line, _REST_PER_SECOND_HELD * seconds)

    async def _spare_memory(self, line: SendingLine, failure: Exception) -> None:
        """Or an outage would keep series in memory that have expired everywhere else."""
        is_down = not (isinstance(failure, TryAgain) and failure.retry_after)
        if is_down and BUDGET.is_short and isinstance(self.queue, DiskQueue):
            line.merge_little()  # each retry may compile what it holds
            await self.queue.forget_layouts()

    def _back_off(self, line: int, failure: Exception, is_own: bool) -> None:
        """`is_own` says that it is one group's failure, for which only that rests."""
        error, now = f"cannot send {self.signal}: {describe(failure)}", time.monotonic()
        self._stats.error("send_failed", error)
        if is_own:
            return
        if line not in SIDE_LINES:
            self.failing_since = self.failing_since or time.time()
            self._last_error, self._failed_at, self._lines.outage_until = error, now, math.inf
        hint = failure.retry_after if isinstance(failure, TryAgain) else 0
        # Requests that fail together count as one failure.
        if line and (queue := self._with_costly()):  # the fault may be that sender's alone
            if line not in queue.resting:
                queue.rest_costly(line, self._lines[line].backoff.next_wait(hint))
        else:
            self._retry_at = self._retry_at or now + self._ordinary.backoff.next_wait(hint)
            self._retry_at = max(self._retry_at, now + min(hint, MAX_HINT_SECONDS))

    async def _give_up_if_due(self, entries: list[Entry], failure: Exception) -> None:
        now, retry = time.monotonic(), self._settings.retry_on_failure
        wait = max(self._retry_at - now, 0)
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
