"""Keeps jobs in SQLite or PostgreSQL."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from racktel.api import (
    Batch,
    ConfigError,
    Context,
    Duration,
    Exporter,
    Rejected,
    Secret,
    SerialSettings,
    Signal,
    describe,
    setting,
)
from racktel.jobs.ingest.live import Extracted, Extractor
from racktel.jobs.storage.upkeep import Upkeep
from racktel.jobs.store import JobStore

T = TypeVar("T")

_HOST_NOTE_SECONDS = 10  # how often a host's last sign of life is written
_UPKEEP_SECONDS = 1  # at a stretch
_LAST_UPKEEP_SECONDS = 3
_LEAST_REST = 0.5
_REST_FACTOR = 4  # summaries can wait, and must not take the core from incoming data


class JobStoreSettings(SerialSettings):
    url: Secret = setting(
        "A file name, sqlite:///FILE or postgresql://USER:PASSWORD@HOST/DATABASE. Empty means "
        "$RACKTEL_JOBS_DB, or else jobs.db in the state directory.",
        default=Secret(),
    )
    retention: Duration = setting(
        "Delete a job this long after its end, imported ones too; 0 never does.",
        default=Duration(0),
    )
    timeline_retention: Duration = setting(
        "Delete its timelines after this long, and keep its record, summary and findings.",
        default=Duration(0),
    )


class JobStoreExporter(Exporter[JobStoreSettings]):
    """Keeps each job's record, summary, findings and thinned timelines, for `racktel jobs`.

    Give it all metrics: it takes those whose resource has `job.id`. Several replicas may write
    to one PostgreSQL database.
    """

    signals = frozenset({Signal.METRICS})

    def __init__(self, settings: JobStoreSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.store = JobStore(settings.url.reveal())
        if self.store.database.is_sqlite and os.environ.get("RACKTEL_REPLICATED") == "true":
            raise ConfigError(
                "with SQLite each replica would keep its own part of every job; name a PostgreSQL "
                "database in `url` or RACKTEL_JOBS_DB, or run just one, without RACKTEL_REPLICATED"
            )
        self._extractor = Extractor()
        self._upkeep = Upkeep(
            self.store.database, self.store.rules, settings.retention, settings.timeline_retention
        )
        self._threads = ThreadPoolExecutor(2, f"racktel-{self.id}")
        self._task: asyncio.Task[None] | None = None
        self._stopping = asyncio.Event()
        self._noted_hosts: set[tuple[str, str]] = set()
        self._noted_since = 0.0

    async def start(self) -> None:
        if self.store.database.is_sqlite:  # a server may come up later; a bad path will not mend
            await self._in_thread(self.store.database.prepare)
        self._task = asyncio.create_task(self._keep_up())

    async def stop(self) -> None:
        self._stopping.set()
        if self._task:
            # What is left in the inbox is safe, and is taken up after the next start.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._task, 2 * _LAST_UPKEEP_SECONDS)
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.store.close()

    async def send(self, batch: Batch) -> Rejected | None:
        found = self._extractor.extract(batch)
        if time.monotonic() - self._noted_since > _HOST_NOTE_SECONDS:
            self._noted_hosts, self._noted_since = set(), time.monotonic()
        found.hosts = {h: seen for h, seen in found.hosts.items() if h not in self._noted_hosts}
        if found.samples or found.records or found.hosts:
            await self._in_thread(lambda: self._write(found))
        self._noted_hosts.update(found.hosts)
        if found.unusable:
            detail = "a job's time or value is not a usable number"
            self.stats.drop("unusable", Signal.METRICS, found.unusable, detail)
        return None

    def _write(self, found: Extracted) -> None:
        self.store.add_records(found.records)
        self.store.add_samples(found.samples, found.hosts)

    async def _keep_up(self) -> None:
        rest = _LEAST_REST
        while not self._stopping.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), rest)
            began = time.monotonic()
            await self._do_upkeep()
            rest = max(_LEAST_REST, _REST_FACTOR * min(time.monotonic() - began, _UPKEEP_SECONDS))

    async def _do_upkeep(self) -> None:
        last = self._stopping.is_set()
        seconds = _LAST_UPKEEP_SECONDS if last else _UPKEEP_SECONDS
        try:
            report = await self._in_thread(lambda: self._upkeep.run(seconds, last))
        except Exception as error:
            self.stats.error("upkeep", f"cannot bring jobs up to date: {describe(error)}")
            return
        for problem in report.problems:
            self.stats.error("summary", problem)
        if report.lost:
            detail = "a job has too many DAOS processes on a host; use the `rollup` processor"
            self.stats.drop("too_many_series", Signal.METRICS, report.lost, detail)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)
