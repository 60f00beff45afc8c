"""The `filelog` receiver."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

from racktel.api import Batch, BlockingCalls, Context
from racktel.logs.follower import LogFollower
from racktel.logs.operators.entry import LogEntry, ReadFrom
from racktel.logs.parsing import Parsing
from racktel.logs.positions import Positions

from .settings import FilelogSettings
from .splitting import Splitter
from .tail import SavedTail
from .tracker import FileTracker
from .turns import Turn, TurnReader

ROUND_RECORDS = 8192
_STUCK_SECONDS = 10
_REST_FACTOR = 10  # a search of many files comes less often, and takes a tenth of a core at most

T = TypeVar("T")


class FilelogReceiver(LogFollower[FilelogSettings]):
    """Follows log files through rotation by rename, by copy and truncate, and by gzip.

    With `storage`, a file's position is saved once its lines are safe. See [Logs](logs.md).
    """

    def __init__(self, settings: FilelogSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._parsing = Parsing("filelog", settings, self.stats)
        self._positions = Positions(self, settings.storage, list[SavedTail])
        self._splitter = Splitter(settings)
        self._tracker = FileTracker(settings)
        self._turns = TurnReader(settings, self._tracker, self._splitter.limit)
        self._thread = BlockingCalls(f"racktel-{self.id}")
        self._from_end = settings.start_at == "end"
        self._scanned = asyncio.Event()
        self._scan_at = 0.0
        self._is_unsaved = False

    def validate(self) -> None:
        self._positions.storage()

    async def start(self) -> None:
        saved = self._positions.load()
        self._tracker.restore(saved or [], self._positions.saved_ns)
        self._from_end &= saved is None and not self._positions.is_damaged
        await super().start()
        # What is written once the tier is ready must not count as lying before "the end".
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STUCK_SECONDS):
                await self._scanned.wait()

    async def close(self) -> None:
        if self._scanned.is_set() and not self._thread.busy:
            await self._positions.save(self._tracker.saved())
            self._tracker.close()
        self._thread.close()

    async def follow(self) -> None:
        try:
            await self._follow()
        except BaseException:
            # What was read but is not safe must be read again.
            self._parsing.released(everything=True)
            for tail in self._tracker.tails + self._tracker.retired:
                if tail.read is not tail.safe:
                    tail.read, tail.is_suspect = tail.safe, True
            raise

    async def _follow(self) -> None:
        if not self._scanned.is_set():
            await self._on_thread(self._scan)
            await self._positions.save(self._tracker.saved())
            self._scanned.set()
            if not self._tracker.tails:
                self.log.warning("no file matches %s so far", ", ".join(self.settings.include))
        while not self.stopping:
            turns = await self._on_thread(self._scan_and_read)
            batches, records = [], 0
            for turn in turns:
                if records < ROUND_RECORDS:  # the others are first in the next round
                    entries = self._entries(turn)
                    records += len(entries)
                    batches += self._parsing.batches(entries)
                    await asyncio.sleep(0)
            await self._make_safe(batches + self._parsing.released(False))
            if not (turns and any(tail.has_more for tail in self._tracker.tails)):
                await self.rest(self._scan_at - time.monotonic())
        await self._make_safe(self._parsing.released(True))

    async def _on_thread(self, work: Callable[[], T]) -> T:
        timer = asyncio.get_running_loop().call_later(_STUCK_SECONDS, self._report_stuck)
        try:
            return await self._thread.run(work)
        finally:
            timer.cancel()
            while self._tracker.complaints:
                self.stats.error("file", self._tracker.complaints.pop())

    def _report_stuck(self) -> None:
        self.stats.failing = "reading has hung; a file system is not answering"
        self.stats.error("stuck", self.stats.failing)

    def _scan(self) -> None:
        began, cpu = time.monotonic(), time.thread_time()
        tails = self._tracker.tails
        self._tracker.scan(self._from_end)
        self._is_unsaved |= tails != self._tracker.tails
        rest = _REST_FACTOR * (time.thread_time() - cpu)
        self._from_end, self._scan_at = False, began + max(self.settings.poll_interval, rest)

    def _scan_and_read(self) -> list[Turn]:
        if time.monotonic() >= self._scan_at - 0.001:  # a timer can fire that much early
            self._scan()
        return self._turns.round()

    def _entries(self, turn: Turn) -> list[LogEntry]:
        tail, settings, mark = turn.tail, self.settings, turn.tail.read
        cut = self._splitter.cut(
            turn.data, is_start=not mark.offset, skipping=mark.skipping, flush=turn.flush
        )
        turn.advance(cut)
        attributes, resource = self._parsing.attributes | tail.attributes, self._parsing.resource
        start = ReadFrom(tail, mark.offset, mark)
        if not (settings.include_file_record_number or settings.include_file_record_offset):
            return [LogEntry(body, attributes, resource, start) for body in cut.bodies if body]
        entries = []
        for place, body in enumerate(cut.bodies):
            own = dict(attributes)
            if settings.include_file_record_number:
                own["log.file.record_number"] = mark.records + place + 1
            if settings.include_file_record_offset:
                own["log.file.record_offset"] = mark.offset + cut.offsets[place]
            entries += [LogEntry(body, own, resource, start)] if body else []
        return entries

    async def _make_safe(self, batches: list[Batch]) -> None:
        await self.hand_on(batches, self._wait)
        held = self._parsing.chain.held()
        for tail in self._tracker.tails + self._tracker.retired:
            safe = held[tail].position if tail in held else tail.read
            if safe is not tail.safe:
                tail.safe, self._is_unsaved = safe, True
        await self._save_if_due()

    async def _save_if_due(self) -> None:
        if self._is_unsaved and self._positions.is_due:
            self._is_unsaved = False
            await self._positions.save(self._tracker.saved())

    async def _wait(self, seconds: float) -> None:
        """While the pipeline is full, files that are rotated away are still caught."""
        until = time.monotonic() + seconds
        while not self.stopping and (now := time.monotonic()) < until:
            if now >= self._scan_at:
                await self._on_thread(self._scan)
                await self._save_if_due()
            await self.rest(min(until, self._scan_at) - time.monotonic())
