"""Keeps jobs in SQLite or PostgreSQL."""

import asyncio
import contextlib
import os
import time
from collections.abc import Iterator, Mapping

from racktel.api import (
    BadData,
    Batch,
    BlockingCalls,
    ConfigError,
    Context,
    Duration,
    Exporter,
    RacktelError,
    Rejected,
    Resource,
    Secret,
    SerialSettings,
    Signal,
    describe,
    sender_of,
    setting,
)
from racktel.jobs.analysis.findings.rule import Rules
from racktel.jobs.analysis.rules_file import RULES_VARIABLE, read_rules
from racktel.jobs.events.records import events_in, only_events
from racktel.jobs.ingest.cut_scopes import MOST_SERIES, Rejoiner
from racktel.jobs.ingest.heartbeats import Heartbeats
from racktel.jobs.ingest.live import Extracted, Extractor
from racktel.jobs.storage.event_upkeep import EventUpkeep
from racktel.jobs.storage.upkeep import Upkeep
from racktel.jobs.store import JobStore
from racktel.system.turns import take_turn

_Hosts = Mapping[tuple[str, str], float]  # when each name and cluster last reported

_HOST_NOTE_SECONDS = 10  # how often a host's last sign of life is written
_MAX_UNWRITTEN_HOSTS = 100_000
_UPKEEP_SECONDS = 1  # at a stretch
_LAST_UPKEEP_SECONDS = 3
_LEAST_REST = 0.5
# Summaries take a fifth of the time, or half when they are late: incoming data comes first.
_REST_FACTOR, _LATE_REST_FACTOR = 4, 1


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
    rules: str = setting(
        "The file of the site's rules. It is copied into the store at each start and reload. "
        "Empty means $RACKTEL_JOB_RULES, or else the copy that is there.",
        default="",
    )
    event_retention: Duration = setting(
        "Delete an event this long after it was over; 0 never does.", default=Duration(400 * 86400)
    )
    silent_after: Duration = setting(
        "A node that is not heard for this long gets the event `host_silent`; 0 makes none.",
        default=Duration(300),
    )


class JobStoreExporter(Exporter[JobStoreSettings]):
    """Keeps each job's record, summary, findings and thinned timelines, for `racktel jobs`.

    Give it all metrics: it takes those whose resource has `job.id`. Of logs it takes the
    [events](events.md); put `log_labels` before it. Several replicas may write to one
    PostgreSQL database.
    """

    signals = frozenset({Signal.METRICS, Signal.LOGS})
    gives_way = True
    needs_whole_scopes = True
    reads_steadily = True
    parting_seconds = 2

    def __init__(self, settings: JobStoreSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.store = JobStore(settings.url.reveal())
        if self.store.database.is_sqlite and os.environ.get("RACKTEL_REPLICATED") == "true":
            raise ConfigError(
                "with SQLite each replica would keep its own part of every job; name a PostgreSQL "
                "database in `url` or RACKTEL_JOBS_DB, or run just one, without RACKTEL_REPLICATED"
            )
        self._unsaved_rules = self._rules = self._read_rules()
        self._extractor = Extractor()
        self._rejoiner = Rejoiner(self._extractor, self._drop_too_large)
        self._upkeep = Upkeep(
            self.store.database,
            lambda: self.store.rules,
            settings.retention,
            settings.timeline_retention,
        )
        self._heartbeats = Heartbeats()
        self._event_upkeep = EventUpkeep(
            self.store.database, settings.silent_after, settings.event_retention
        )
        self._writing_events = BlockingCalls("the job store does not answer")
        # A thread each, so that summaries never stand in the way of new data.
        self._writing = BlockingCalls("the job store does not answer")
        self._summarising = BlockingCalls("the job store does not answer")
        self._upkeep_began, self._is_behind = 0.0, False
        self._times_replaced = 0
        self._unwritten_hosts: dict[tuple[str, str], float] = {}
        self._task: asyncio.Task[None] | None = None
        self._stopping = asyncio.Event()
        self._noted_hosts: set[tuple[str, str]] = set()
        self._noted_since = 0.0

    def _read_rules(self) -> Rules | None:
        path = self.settings.rules or os.environ.get(RULES_VARIABLE)
        return read_rules(path) if path else None

    def validate(self) -> None:
        """It is called again at a reload, when the file may have changed."""
        self._unsaved_rules = self._rules = self._read_rules()

    def _prepare(self) -> None:
        self.store.database.prepare()
        if rules := self._unsaved_rules:
            self.store.kept_rules.replace(rules)
            if rules is self._unsaved_rules:
                self._unsaved_rules = None

    async def start(self) -> None:
        if self.store.database.is_sqlite:  # a server may come up later; a bad path will not mend
            await self._writing.run(self._prepare)
        self._task = asyncio.create_task(self._keep_up())

    async def stop(self) -> None:
        self._stopping.set()
        if self._task:
            # What is left in the inbox is safe, and is taken up after the next start.
            is_late = time.monotonic() - self._upkeep_began > 2 * _LAST_UPKEEP_SECONDS
            hangs = self._summarising.busy and (is_late or self._writing.busy)
            await asyncio.wait([self._task], timeout=0 if hangs else 2 * _LAST_UPKEEP_SECONDS)
            self._task.cancel()
        self._writing.close()
        self._summarising.close()
        self._writing_events.close()
        self.store.close()

    def select(self, batch: Batch) -> Batch:
        if batch.signal is Signal.LOGS:
            return only_events(batch)
        self._heartbeats.note(batch)
        relevant, hosts = self._extractor.relevant(batch)
        self._note_hosts(hosts)
        return relevant

    def _note_hosts(self, hosts: _Hosts) -> None:
        """Signs of life take no room in the queue: only the newest matters, and more will come."""
        if time.monotonic() - self._noted_since > _HOST_NOTE_SECONDS:
            self._noted_hosts, self._noted_since = set(), time.monotonic()
        for host, seen in hosts.items():
            if host not in self._noted_hosts and len(self._unwritten_hosts) < _MAX_UNWRITTEN_HOSTS:
                self._noted_hosts.add(host)
                self._unwritten_hosts[host] = seen

    async def send(self, batch: Batch) -> Rejected | None:
        if batch.signal is Signal.LOGS:
            await self._keep_events(batch)
            return None
        found = Extracted()
        steps = self._rejoiner.rejoined(batch)
        while True:
            await take_turn()
            with _blaming_the_data():
                if (parts := next(steps, None)) is None:
                    break
                step = self._extractor.extract(batch.with_parts(parts))
            found.samples += step.samples
            found.records += step.records
            found.capacities += step.capacities
            found.targets += step.targets
            found.unusable += step.unusable
            self._note_hosts(step.hosts)
        if found.samples or found.records or found.capacities or found.targets:
            await self._writing.run(self._write, found)
        if found.unusable:
            detail = "a job's time or value is not a usable number"
            self.stats.drop("unusable", Signal.METRICS, found.unusable, detail)
        return None

    def _drop_too_large(self, resource: Resource, items: int) -> None:
        why = f"a scope has over {MOST_SERIES:,} series or 1 MiB for the job store to add up"
        self.stats.drop("too_many_series", Signal.METRICS, items, why, sender_of(resource))

    async def _keep_events(self, batch: Batch) -> None:
        def write() -> tuple[int, int]:
            self.store.database.prepare()
            with _blaming_the_data():
                events, unusable = events_in(batch, time.time())
                return unusable, self.store.add_events(events)

        unusable, evicted = await self._writing_events.run(write)
        if unusable:
            detail = "an event has no host or kind, or a time that cannot be right"
            self.stats.drop("unusable", Signal.LOGS, unusable, detail)
        if evicted:
            detail = "a host has too many events; the oldest of its commonest kind were deleted"
            self.stats.drop("too_many_events", Signal.LOGS, evicted, detail)

    def _write(self, found: Extracted) -> None:
        self._prepare()
        with _blaming_the_data():
            self.store.add_records(found.records)
            self.store.add_capacities(found.capacities)
            self.store.add_lustre_targets(found.targets)
            self.store.add_samples(found.samples)

    def _write_hosts(self, hosts: _Hosts) -> list[str]:
        """Returns a problem for each that cannot be stored."""
        self.store.database.prepare()
        try:
            with _blaming_the_data():
                self.store.add_samples([], hosts)
        except BadData as error:
            pairs, middle = list(hosts.items()), len(hosts) // 2
            if not middle:
                return [f"cannot note the host {pairs[0][0][0][:100]}: {error}"]
            return self._write_hosts(dict(pairs[:middle])) + self._write_hosts(dict(pairs[middle:]))
        return []

    async def _keep_up(self) -> None:
        rest = _LEAST_REST
        while not self._stopping.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), rest)
            began = time.monotonic()
            await self._do_upkeep()
            factor = _LATE_REST_FACTOR if self._is_behind else _REST_FACTOR
            rest = max(_LEAST_REST, factor * min(time.monotonic() - began, _UPKEEP_SECONDS))

    async def _do_upkeep(self) -> None:
        last = self._stopping.is_set()
        seconds = _LAST_UPKEEP_SECONDS if last else _UPKEEP_SECONDS
        self._upkeep_began, self._is_behind = time.monotonic(), False
        hosts, self._unwritten_hosts = self._unwritten_hosts, {}
        try:
            if self._unsaved_rules:
                await self._summarising.run(self._prepare)
            for problem in await self._summarising.run(self._write_hosts, hosts) if hosts else ():
                self.stats.error("unstorable", problem)
            if self._event_upkeep.is_due:
                await self._summarising.run(self._event_upkeep.run, self._heartbeats.take())
            report = await self._summarising.run(self._upkeep.run, seconds, last)
        except Exception as error:
            self._unwritten_hosts = hosts | self._unwritten_hosts
            self.stats.error("upkeep", f"cannot bring jobs up to date: {describe(error)}")
            return
        self._is_behind = report.is_behind
        if self._times_replaced != (times := self.store.database.times_replaced):
            self._times_replaced, self._unsaved_rules = times, self._rules
            what = f"{self.store.database.name} was moved or deleted"
            self.stats.error("store_lost", f"{what}; jobs now go to the file that has that name")
        if problem := self.store.kept_rules.problem:
            self.stats.error("rules", f"the site's rules are not applied: {problem}")
        for problem in report.problems:
            self.stats.error("summary", problem)
        if report.lost:
            detail = "a job has too many DAOS processes on a host; use the `rollup` processor"
            self.stats.drop("too_many_series", Signal.METRICS, report.lost, detail)


@contextlib.contextmanager
def _blaming_the_data() -> Iterator[None]:
    """A failure that is not the database's would come again for ever, and block every job."""
    try:
        yield
    except (RacktelError, OSError, MemoryError, ImportError):
        raise
    except Exception as error:
        raise BadData(f"the job store cannot take this: {describe(error)[:300]}") from error
