"""The job store: the Python API that the commands, the exporter and the portal use."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import tzinfo
from functools import cached_property
from typing import TYPE_CHECKING, Self

import sqlalchemy as sa

from racktel.jobs.advice.model import Guidance
from racktel.jobs.analysis.findings.rule import Rules
from racktel.jobs.catalog import SIGNALS, TIMELINES
from racktel.jobs.events.model import Event, EventFilter
from racktel.jobs.file_systems import StorageReport, TargetHour
from racktel.jobs.identity import short_host
from racktel.jobs.model import (
    RUNNING,
    Histogram,
    Host,
    Job,
    JobFilter,
    Overview,
    Page,
    Rights,
    Survey,
    Timeline,
)
from racktel.jobs.nodes.model import NodeHealth, NodeVerdict
from racktel.jobs.records import Capacity, Record, same_cluster
from racktel.jobs.storage import (
    accounting,
    capacity,
    digest,
    events,
    histograms,
    history,
    lustre_targets,
    queries,
    reanalysis,
    reporting,
    retention,
    rows,
    schema,
    storage_report,
    surveying,
    writing,
)
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.kept_rules import KeptRules
from racktel.jobs.storage.node_ranking import NodeRanking
from racktel.jobs.totals import Report
from racktel.jobs.tracks import Samples
from racktel.model.batch import Batch

if TYPE_CHECKING:
    from racktel.jobs.ingest.cut_scopes import Rejoiner
    from racktel.jobs.ingest.live import Extractor

_ALL = JobFilter()
_ALL_EVENTS = EventFilter()
_SETTLING_ROUNDS = 5  # a job's summary can change its neighbours', and a file system's survey


class JobStore:
    """`url` is a file name, sqlite:///FILE or postgresql://...; empty means the default.

    It connects on first use. Calls block, may come from any thread, and raise StoreError if the
    database fails, or ConfigError for an unknown name in a filter or an order.
    """

    def __init__(self, url: str = "", *, create: bool = True, rules: Rules | None = None) -> None:
        self.database = Database(url, create)
        self._given_rules = rules
        self.kept_rules = KeptRules(self.database)
        self._ranking = NodeRanking(self.database)
        self._extracting = threading.Lock()

    @property
    def rules(self) -> Rules:
        """Those that it was given, or else the site's, as they were last saved in the store."""
        return self._given_rules or self.kept_rules.current()

    @cached_property
    def _rejoiner(self) -> "Rejoiner":
        from racktel.jobs.ingest.cut_scopes import Rejoiner

        return Rejoiner(self._extractor)

    @cached_property
    def _extractor(self) -> "Extractor":
        from racktel.jobs.ingest.live import Extractor

        return Extractor()

    def close(self) -> None:
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def search(
        self, filter: JobFilter = _ALL, limit: int = 100, offset: int = 0, order: str = "-start"
    ) -> Page:
        """`order` is `start` or a name of catalog.NUMBERS; a leading `-` puts the largest first.

        Jobs that lack that number come last.
        """
        with self.database.reading() as connection:
            return queries.Search(connection, filter, order).page(limit, offset)

    def count(self, filter: JobFilter = _ALL) -> int:
        with self.database.reading() as connection:
            return queries.Search(connection, filter, "-start").count()

    def each(
        self, filter: JobFilter = _ALL, order: str = "-start", limit: int | None = None
    ) -> Iterator[Job]:
        """Every matching job, without holding them all in memory."""
        with self.database.reading() as connection:
            yield from queries.Search(connection, filter, order).each(limit)

    def histograms(self, filter: JobFilter = _ALL, names: Sequence[str] = ()) -> list[Histogram]:
        """Of all matches: run time, nodes, wait, the filter's ranges and `names`."""
        with self.database.reading() as connection:
            search = queries.Search(connection, filter, "-start")
            return histograms.count(connection, search, filter, names)[1]

    def survey(
        self, filter: JobFilter = _ALL, limit: int = 100, offset: int = 0, order: str = "-start"
    ) -> Survey:
        """`search` and `histograms` together, and the count has no limit."""
        with self.database.snapshot() as connection:
            search = queries.Search(connection, filter, order)
            total, found = histograms.count(connection, search, filter)
            return Survey(search.page(limit, offset, total), found)

    def runs(self, id: str, cluster: str | None = None, rights: Rights | None = None) -> list[Job]:
        """Every run with that id or raw id, the newest first."""
        wanted = JobFilter(id=id, cluster=cluster or "", rights=rights)
        found = self.search(wanted, limit=1000).jobs if id else []
        return sorted(found, key=lambda job: job.id != id)

    def job(self, id: str, cluster: str | None = None) -> Job | None:
        """The newest run."""
        return next(iter(self.runs(id, cluster)), None)

    def timelines(self, job: Job, signals: Iterable[str] = SIGNALS) -> dict[str, Timeline]:
        """Those that the job has, in the order of catalog.SIGNALS."""
        table = schema.timelines
        query = sa.select(table.c.signal, table.c.data).where(
            table.c.job == job.key, table.c.signal.in_(list(signals))
        )
        with self.database.reading() as connection:
            found = {row.signal: row.data for row in connection.execute(query)}
        return {one: rows.unpack_timeline(one, found[one]) for one in TIMELINES if one in found}

    def events(self, filter: EventFilter = _ALL_EVENTS, limit: int | None = 1000) -> list[Event]:
        """The newest `limit` that match, oldest first."""
        with self.database.reading() as connection:
            return events.search(connection, filter, limit)

    def events_of(
        self, job: Job, rights: Rights | None = None, limit: int | None = 1000
    ) -> list[Event]:
        """What happened to a run's hosts during it, or still held then."""
        if (filter := events.during(job, rights)) is None:
            return []
        return [event for event in self.events(filter, limit) if events.is_of(job, event, filter)]

    def add_events(self, new: Sequence[Event]) -> int:
        """Adding one again changes nothing. Returns how many older ones made room."""
        return events.add(self.database, new)

    def has_newer_samples(self, job: Job) -> bool:
        """Than its summary, which for a long job is worked out only every few minutes."""
        inbox = schema.inbox.c
        query = sa.select(inbox.key).where(inbox.raw_id == job.raw_id, inbox.data.is_not(None))
        with self.database.reading() as connection:
            return connection.scalar(query.limit(1)) is not None

    def last_report(self, hosts: Sequence[str], cluster: str = "") -> float | None:
        """When any of these, by their short names, last sent anything."""
        table = schema.hosts
        with self.database.reading() as connection:
            times = [
                row.last_seen
                for some in writing.chunks(hosts)
                for row in connection.execute(table.select().where(table.c.name.in_(some)))
                if same_cluster(row.cluster, cluster)
            ]
        return max(times, default=None)

    def nodes(
        self,
        filter: JobFilter = _ALL,
        *,
        hosts: Sequence[str] = (),
        verdicts: Sequence[NodeVerdict] = (),
        now: float | None = None,
    ) -> list[NodeHealth]:
        """The worst first, judged by the last 30 days unless the filter has dates.

        The filter may also have a cluster, a host and rights. With rights, only the nodes of the
        jobs that they cover are listed, and only those jobs are named.
        """
        return self._ranking.nodes(filter, hosts, verdicts, self.rules.site.nodes, now)

    def guidance(self, job: Job, rights: Rights | None = None) -> Guidance:
        """What to ask for next time, by its owner's runs; and its application's usual figures."""
        rules = self.rules
        with self.database.reading() as connection:
            return history.guidance(connection, job, rules, rights)

    def hosts(self) -> list[Host]:
        """Those that have reported, each once, by their short names."""
        with self.database.reading() as connection:
            return _distinct([Host(*row) for row in connection.execute(schema.hosts.select())])

    def overview(self) -> Overview:
        jobs, hosts = schema.jobs, self.hosts()
        count = sa.select(sa.func.count()).select_from(jobs)
        with self.database.reading() as connection:
            return Overview(
                hosts,
                connection.scalar(count) or 0,
                connection.scalar(count.where(jobs.c.state == RUNNING)) or 0,
                connection.scalar(count.where(jobs.c.severity.is_not(None))) or 0,
            )

    def report(
        self,
        filter: JobFilter = _ALL,
        by: Sequence[str] = ("user",),
        *,
        order: str = "",
        zone: tzinfo | None = None,
        compare: bool = False,
        now: float | None = None,
    ) -> Report:
        """Totals by some of totals.KEYS. Of a job only the time within the filter's dates counts.

        `order` is a key or a figure, and a leading `-` puts the largest first. Periods are those
        of `zone`, or of this machine's. `compare` adds the figures of the period before.
        """
        now = time.time() if now is None else now
        return reporting.report(self.database, filter, by, order, zone, compare, now)

    def storage(
        self,
        filter: JobFilter = _ALL,
        file_system: str = "",
        *,
        limit: int = 10,
        now: float | None = None,
    ) -> StorageReport:
        """Who loaded the file systems between the filter's dates, and what made them slow.

        Without dates, loads are of the last 15 minutes and slowdowns of the last day. The filter's
        other conditions choose the jobs to list, `limit` in each list.
        """
        now = time.time() if now is None else now
        with self.database.reading() as connection:
            return storage_report.report(connection, filter, file_system, limit, now)

    def add_batch(self, batch: Batch) -> None:
        """Take metrics as the `job_store` exporter does. They show after `settle`."""
        with self._extracting:
            parts = [part for step in self._rejoiner.rejoined(batch) for part in step]
            found = self._extractor.extract(batch.with_parts(parts))
        self.add_records(found.records)
        self.add_capacities(found.capacities)
        self.add_lustre_targets(found.targets)
        self.add_samples(found.samples, found.hosts)

    def add_records(self, records: Sequence[Record]) -> int:
        """Take the scheduler's accounting. Returns how many runs were new."""
        return accounting.add_records(self.database, records, self.rules)

    def add_capacities(self, readings: Sequence[Capacity]) -> None:
        """Take what the scheduler has in service, from which reports give utilisation."""
        capacity.add(self.database, readings)

    def add_lustre_targets(self, seen: Sequence[TargetHour]) -> None:
        """Take which targets are watched, from which the servers' figures get their coverage."""
        lustre_targets.add(self.database, seen)

    def add_samples(
        self, samples: Sequence[Samples], hosts: Mapping[tuple[str, str], float] | None = None
    ) -> None:
        """`hosts` says when each (name, cluster) last reported."""
        writing.add_samples(self.database, samples, hosts or {})

    def settle(self, progress: Callable[[int, int], None] | None = None) -> None:
        """Bring every summary up to date with the samples added so far."""
        self.database.prepare()
        done = 0
        for _ in range(_SETTLING_ROUNDS):
            waiting = sorted(digest.waiting(self.database))  # nodes' own samples come first
            total = done + len(waiting)
            for some in writing.chunks(waiting, 20):
                left = set(some)
                while left:
                    saved = digest.digest(self.database, sorted(left), self.rules, time.time())
                    left -= saved.keys()
                done += len(some)
                if progress:
                    progress(done, total)
            if not surveying.survey_due(self.database, self.rules) and not waiting:
                break

    def keys(
        self,
        filter: JobFilter = _ALL,
        *,
        outdated: bool = False,
        order: str = "-start",
        limit: int | None = None,
    ) -> Sequence[int]:
        """Of the matching jobs, the newest first; or of those that an earlier analysis made."""
        with self.database.reading() as connection:
            found = queries.Search(connection, filter, order).keys(limit)
        return reanalysis.outdated(self.database, found) if outdated else found

    def by_key(self, keys: Sequence[int], rights: Rights | None = None) -> list[Job]:
        """In that order, less those that are gone or beyond `rights`."""
        with self.database.reading() as connection:
            found = queries.by_key(connection, keys)
        return [job for job in found if rights is None or rights.covers(job)]

    def reanalyse(
        self, keys: Sequence[int], *, dry_run: bool = False
    ) -> Iterator[reanalysis.Reanalysed]:
        """Apply `rules` to those jobs, in steps that are each saved. `settle` afterwards."""
        return reanalysis.reanalyse(self.database, keys, self.rules, dry_run)

    def expire(self, jobs_before: float, timelines_before: float) -> int:
        """Delete what ended before those times. Returns the number of jobs deleted."""
        return retention.expire(self.database, jobs_before, timelines_before)


def _distinct(hosts: list[Host]) -> list[Host]:
    """A host may report with or without its domain and its cluster's name, in any case."""
    found: dict[str, list[Host]] = {}
    for host in sorted(hosts, key=lambda host: (not host.cluster, -host.last_seen)):
        own = found.setdefault(name := short_host(host.name), [])
        for place, known in enumerate(own):
            if same_cluster(known.cluster, host.cluster):
                own[place] = known._replace(last_seen=max(known.last_seen, host.last_seen))
                break
        else:
            own.append(host._replace(name=name))
    return sorted(host for own in found.values() for host in own)
