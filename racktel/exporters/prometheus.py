"""The `prometheus` exporter: serves the latest values at /metrics."""

import asyncio
import time
import zlib
from functools import partial

from aiohttp import web

from racktel.api import (
    Batch,
    Context,
    Duration,
    HttpListener,
    ListenerSettings,
    Rejected,
    Signal,
    Sink,
    setting,
)
from racktel.exporters.prometheus_snapshots import Snapshots, Text
from racktel.formats.labels import Labeller, MappingSettings
from racktel.formats.prometheus.store import SeriesStore
from racktel.net.http_server import begin_stream
from racktel.system.turns import Steps, in_turns

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_OPEN_METRICS = "application/openmetrics-text"


class PrometheusSettings(ListenerSettings, MappingSettings):
    const_labels: dict[str, str] = setting("Labels for every series.", default={})
    send_timestamps: bool = setting("Give each sample its own time.", default=False)
    metric_expiration: Duration = setting(
        "A series with no update for this long is no longer served.", default=Duration(300)
    )
    without_scope_info: bool = setting("Leave out the `otel_scope_*` labels.", default=False)
    enable_open_metrics: bool = setting(
        "Serve OpenMetrics, with exemplars, to a scraper that asks for it.", default=False
    )
    max_series: int = setting(
        "The most series. When they are used up, each sender keeps a fair share.", default=5_000_000
    )

    def check(self) -> None:
        super().check()
        if not self.metric_expiration:
            raise ValueError("`metric_expiration` must be above 0")


class PrometheusExporter(Sink[PrometheusSettings]):
    """Serves the latest value of every series at `/metrics`. Deltas are added up."""

    signals = frozenset({Signal.METRICS})
    reads_steadily = True

    def __init__(self, settings: PrometheusSettings, context: Context) -> None:
        super().__init__(settings, context)
        labeller = Labeller(settings, settings.const_labels, not settings.without_scope_info)
        self.store = SeriesStore(
            labeller,
            self.stats,
            settings.metric_expiration,
            settings.max_series,
            settings.enable_open_metrics,
        )
        self._snapshots = [Snapshots(partial(self._render, is_open)) for is_open in (False, True)]
        self._expiring: asyncio.Task[None] | None = None
        self.listener = HttpListener(
            settings, {"/metrics": self._scrape}, self.log, context=context
        )

    async def start(self) -> None:
        await self.listener.start()
        self._expiring = asyncio.create_task(self._keep_expiring())

    async def stop(self) -> None:
        if self._expiring:
            self._expiring.cancel()
        await self.listener.stop()

    def consume(self, batch: Batch) -> Rejected | None:
        return self.store.update(batch, time.monotonic())

    async def _keep_expiring(self) -> None:
        while True:
            await asyncio.sleep(self.settings.metric_expiration / 4)
            await in_turns(self.store.expire(time.monotonic()))

    def _render(self, is_open: bool) -> Steps[Text]:
        return self.store.render_in_steps(time.monotonic(), self.settings.send_timestamps, is_open)

    async def _scrape(self, request: web.BaseRequest) -> web.StreamResponse:
        settings = self.settings
        is_open = settings.enable_open_metrics and _OPEN_METRICS in request.headers.get(
            "Accept", ""
        )
        kind = f"{_OPEN_METRICS}; version=1.0.0; charset=utf-8" if is_open else _CONTENT_TYPE
        response = web.StreamResponse(headers={"Content-Type": kind})
        gzip = None
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            response.headers["Content-Encoding"] = "gzip"
            gzip = zlib.compressobj(1, wbits=31)
        await begin_stream(request, response)
        if request.method == "HEAD":
            return response
        transport = request.transport
        if transport is None:
            return response
        async with self._snapshots[is_open].reading(transport.abort) as chunks:
            for chunk in chunks:
                await response.write(gzip.compress(chunk) if gzip else chunk)
                await asyncio.sleep(0)  # a large scrape must not hold up polls and acknowledgements
        await response.write_eof(gzip.flush() if gzip else b"")
        return response
