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
    ClientTls,
    Context,
    Duration,
    HttpClient,
    Metric,
    RacktelError,
    Readings,
    Source,
    Target,
)
from racktel.model.attributes import Value
from racktel.model.resource import HOST, INSTANCE, SERVICE, local_host_name
from racktel.net.address import join_address, without_login

from .exposition import PageReader
from .settings import ScrapedPage, ScrapeSettings

UP = Metric.gauge("up", "", "1 if the target was scraped, else 0", integer=True)

_ACCEPT = {"Accept": "text/plain;version=0.0.4"}
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_LARGE_PAGE = 2**19
_ERRORS_SHOWN = 3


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
        labels = {name: value for name, value in page.labels.items() if not name.startswith("__")}
        reserved = frozenset(() if page.honor_labels else ("job", "instance", *labels))
        self.name = without_login(page.url) + suffix
        self.attributes: Mapping[str, Value] = {
            HOST: host,
            SERVICE: labels.pop("job", job),
            INSTANCE: labels.pop("instance", join_address(host, port) + suffix),
        }
        self.interval_ns = round(page.interval * 1e9)
        self.timeout = page.timeout or max(page.interval, 5)
        self.turn = -1
        self._page = page
        self._http = http
        self._labels = labels
        self._reader = PageReader(labels, reserved, page.sample_limit)

    async def collect(self, readings: Readings) -> None:
        is_up = False
        try:
            await self._scrape(readings)
            is_up = True
        finally:
            readings.add(UP, int(is_up), **self._labels)

    async def _scrape(self, readings: Readings) -> None:
        page, reader = self._page, self._reader
        try:
            async with asyncio.timeout(self.timeout):
                reply = await self._http.request("GET", page.url, _ACCEPT | page.headers)
        except TimeoutError:
            raise RacktelError(f"no answer within {self.timeout:g}s") from None
        if reply.status != 200:
            raise BadData(f"HTTP {reply.status}")
        content_type = reply.headers.get("Content-Type", "")
        arguments = reply.body, readings.time_ns, page.honor_timestamps, content_type
        if len(reply.body) < _LARGE_PAGE:
            frame = reader.read(*arguments)
        else:  # off the loop, so that other polls keep time
            frame = await asyncio.to_thread(reader.read, *arguments)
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
        pages = settings.pages()
        # The one clock ticks for every job's interval, and `_poll` skips the others' turns.
        tick = max(math.gcd(*(round(page.interval * 1000) for page in pages)) / 1000, 0.01)
        super().__init__(dataclasses.replace(settings, collection_interval=Duration(tick)), context)
        self._clients: list[tuple[ClientTls, HttpClient]] = []
        uses = Counter((page.job, _address(page.url)) for page in pages)
        self._exporters = [
            ScrapeTarget(
                page,
                page.job or self.id,
                uses[page.job, _address(page.url)] > 1,
                self._client(page.tls),
            )
            for page in pages
        ]
        self._longest_timeout = max(exporter.timeout for exporter in self._exporters)

    def targets(self) -> Sequence[ScrapeTarget]:
        return self._exporters

    async def close(self) -> None:
        for _, client in self._clients:
            await client.close()

    @property
    def poll_timeout(self) -> float:
        return self._longest_timeout + 60  # each target keeps its own; this also covers parsing

    def is_due(self, target: Target, time_ns: int) -> bool:
        assert isinstance(target, ScrapeTarget)
        last_turn, target.turn = target.turn, time_ns // target.interval_ns
        return target.turn != last_turn

    def _client(self, tls: ClientTls) -> HttpClient:
        for known, client in self._clients:
            if known == tls:
                return client
        self._clients.append((tls, HttpClient(tls, self.settings.max_body_size)))
        return self._clients[-1][1]
