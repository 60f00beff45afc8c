"""The listener behind `service.telemetry.metrics`."""

from aiohttp import web

from racktel.component import Context, Extension
from racktel.engine.service_settings import PrometheusReader
from racktel.engine.telemetry.metrics import CONTENT_TYPE, render
from racktel.net.http_server import HttpListener, ListenerSettings


class OwnMetricsServer(Extension[PrometheusReader]):
    def __init__(self, settings: PrometheusReader, context: Context) -> None:
        super().__init__(settings, context)
        listening = ListenerSettings(endpoint=settings.endpoint())
        self._listener = HttpListener(
            listening, {"/metrics": self._scrape}, self.log, None, context
        )

    async def start(self) -> None:
        await self._listener.start()

    async def stop(self) -> None:
        await self._listener.stop()

    async def _scrape(self, request: web.BaseRequest) -> web.Response:
        text = render(self.context.status(), "" if self.settings.without_type_suffix else "_total")
        return web.Response(text=text, headers={"Content-Type": CONTENT_TYPE})
