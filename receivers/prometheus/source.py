"""The `prometheus` source."""

import asyncio
import dataclasses
import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from racktel.api import (
    BadData,
    Batch,
    BlockingCalls,
    ClientTls,
    Context,
    Duration,
    HttpClient,
    Metric,
    RacktelError,
    Readings,
    Source,
    Target,
    describe,
    off_loop,
)
from racktel.component.budget import Claim
from racktel.model.attributes import Value
from racktel.model.resource import HOST, INSTANCE, SERVICE, local_host_name
from racktel.net.address import join_address, without_login

from .exposition import PageReader
from .plan import ScrapedSample
from .relabel import relabelled
from .settings import MAX_TARGETS, ScrapedPage, ScrapeSettings

UP = Metric.gauge("up", "", "1 if the target was scraped, else 0", integer=True)

_ACCEPT = {"Accept": "text/plain;version=0.0.4"}
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_LARGE_PAGE, _MOST_LINES_ON_THE_LOOP = 2**18, 4000
# What reading a page takes in memory; a line more than last time also needs a plan.
_TEXT_COPIES, _BYTES_PER_LINE, _BYTES_PER_NEW_LINE = 3, 200, 800
_ERRORS_SHOWN = 3
_LOOK_SECONDS = 2  # between looks at the files of targets


def _address(url: str) -> tuple[str, int]:
    """A loopback target goes by this machine's name, or those of all nodes would be one."""
    parts = urlsplit(url)
    host = local_host_name() if parts.hostname in _THIS_MACHINE else parts.hostname or ""
    return host, parts.port or (443 if parts.scheme == "https" else 80)


class ScrapeTarget:
    """One page to scrape."""

    def __init__(self, page: ScrapedPage, job: str, shares_address: bool, http: HttpClient) -> None:
        host, port = _address(page.url)
        # Pages of one address may differ only in their query, which can hold a secret.
        suffix = f"#{hashlib.sha256(page.url.encode()).hexdigest()[:8]}" if shares_address else ""
        labels = dict(page.labels)
        reserved = frozenset(() if page.honor_labels else ("job", "instance", *labels))
        self.name = without_login(page.url) + suffix
        self.attributes: Mapping[str, Value] = {
            HOST: host,
            SERVICE: labels.pop("job", job),
            INSTANCE: labels.pop("instance", join_address(host, port) + suffix),
        }
        self.interval_ns = max(round(page.interval * 1e9), 1)
        self.timeout = page.timeout or max(page.interval, 5)
        self.turn = -1
        self.page = page
        self._http = http
        self._lines = 0
        self._labels = labels
        relabel = self._relabelled if page.metric_rules else None
        self._reader = PageReader(labels, reserved, page.sample_limit, relabel)

    def _relabelled(self, sample: ScrapedSample) -> ScrapedSample | None:
        """Rules see `job` and `instance`, which become a series' own only if they are changed."""
        page = self.page
        shared = {"job": page.labels.get("job", page.job)}
        shared["instance"] = page.labels.get("instance", page.address)
        given = shared | dict(sample.labels) | {"__name__": sample.name}
        if not (labels := relabelled(given, page.metric_rules)):
            return None
        if not (name := labels.pop("__name__", "")):
            raise ValueError("relabelling has left it no name")
        return ScrapedSample(sample.line, name, tuple(sorted(labels.items() - shared.items())))

    async def collect(self, readings: Readings) -> None:
        is_up = False
        try:
            with Claim(self.name) as claim:
                await self._scrape(readings, claim)
            is_up = True
        finally:
            readings.add(UP, int(is_up), **self._labels)

    async def _scrape(self, readings: Readings, claim: Claim) -> None:
        page, reader = self.page, self._reader
        try:
            async with asyncio.timeout(self.timeout):
                headers = _ACCEPT | page.headers
                reply = await self._http.request("GET", page.url, headers, charge=claim.charge)
        except TimeoutError:
            raise RacktelError(f"no answer within {self.timeout:g}s") from None
        if reply.status != 200:
            raise BadData(f"HTTP {reply.status}")
        lines = min(reply.body.count(b"\n"), 3 * page.sample_limit)
        cost = _BYTES_PER_LINE * lines + _BYTES_PER_NEW_LINE * max(lines - self._lines, 0)
        claim.charge(cost + _TEXT_COPIES * len(reply.body), lines > self._lines)
        content_type = reply.headers.get("Content-Type", "")
        arguments = reply.body, readings.time_ns, page.honor_timestamps, content_type
        if lines < _MOST_LINES_ON_THE_LOOP and len(reply.body) < _LARGE_PAGE:
            await claim.turn()
            frame = reader.read(*arguments)
        else:
            frame = await off_loop(reader.read, *arguments)
        self._lines = lines
        readings.add_frame(readings.resource, frame)
        if reader.errors:
            shown = "; ".join(reader.errors[:_ERRORS_SHOWN])
            readings.problem("malformed_line", f"refused {len(reader.errors):,} lines: {shown}")


class PrometheusSource(Source[ScrapeSettings]):
    """Scrapes Prometheus exporters, such as daos_server's port. Names and labels stay as they are.

    `job` is the `job_name`, or this receiver's id, and `instance` the target's address.
    """

    metrics = (UP,)

    def __init__(self, settings: ScrapeSettings, context: Context) -> None:
        # The one clock ticks for every job's interval, and `_poll` skips the others' turns.
        tick = max(math.gcd(*(round(one * 1000) for one in settings.intervals())) / 1000, 0.01)
        super().__init__(dataclasses.replace(settings, collection_interval=Duration(tick)), context)
        self._clients: list[tuple[ClientTls, HttpClient]] = []
        self._named = settings.pages()
        self._files = BlockingCalls(self.id)
        self._follower: asyncio.Task[None] | None = None
        self._exporters: dict[object, ScrapeTarget] = {}
        for job in settings.jobs():
            self._client(job.tls_config.as_client())  # so that a wrong file stops the start
        self._scrape_from_now(self._named)

    def targets(self) -> Sequence[ScrapeTarget]:
        return list(self._exporters.values())

    async def open(self) -> None:
        if any(job.file_sd_configs for job in self.settings.jobs()):
            from .discovery import FileDiscovery

            self._discovery = FileDiscovery(self.settings)
            first = asyncio.create_task(self._look())
            self._follower = asyncio.create_task(self._follow_files(first))
            await asyncio.wait([first], timeout=5)  # a hung mount must not hold up the start

    async def hand_on(self, target: Target, batch: Batch) -> None:
        await self.context.outlet.offer_foreign(batch, target.name)

    async def close(self) -> None:
        if self._follower:
            self._follower.cancel()
        self._files.close()
        for _, client in self._clients:
            await client.close()

    @property
    def poll_timeout(self) -> float:
        return self._longest_timeout + 60  # each target keeps its own; this also covers parsing

    def is_due(self, target: Target, time_ns: int) -> bool:
        assert isinstance(target, ScrapeTarget)
        last_turn, target.turn = target.turn, time_ns // target.interval_ns
        return target.turn != last_turn

    def interval_of(self, target: Target) -> float:
        assert isinstance(target, ScrapeTarget)
        return target.interval_ns / 1e9

    async def _follow_files(self, first: asyncio.Task[None]) -> None:
        await first
        while True:
            await asyncio.sleep(min(_LOOK_SECONDS, self.settings.collection_interval))
            await self._look()

    async def _look(self) -> None:
        try:
            pages, problems = await self._files.run(self._discovery.look)
            if pages is not None:
                self._scrape_from_now(self._named + pages)
        except Exception as error:
            problems = [f"keeping the known targets: {describe(error)}"]
        if problems:
            self.stats.error("discovery", "; ".join(problems[:_ERRORS_SHOWN]))

    def _scrape_from_now(self, pages: list[ScrapedPage]) -> None:
        """A target that has not changed stays the same object, and so keeps its series."""
        pages = list({page.identity: page for page in pages}.values())
        if len(pages) > MAX_TARGETS:
            self.stats.error("discovery", f"the targets beyond {MAX_TARGETS:,} are left out")
        uses = Counter((page.job, _address(page.url), page.identity[2:]) for page in pages)
        before, self._exporters = self._exporters, {}
        for page in pages[:MAX_TARGETS]:
            shares = uses[page.job, _address(page.url), page.identity[2:]] > 1
            target = before.get(key := (page.identity, shares))
            if target is None or target.page != page:
                target = ScrapeTarget(page, page.job or self.id, shares, self._client(page.tls))
            self._exporters[key] = target
        self._longest_timeout = max((one.timeout for one in self._exporters.values()), default=0)

    def _client(self, tls: ClientTls) -> HttpClient:
        for known, client in self._clients:
            if known == tls:
                return client
        self._clients.append((tls, HttpClient(tls, self.settings.max_body_size)))
        return self._clients[-1][1]
