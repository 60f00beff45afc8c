"""The `health_check` extension."""

import asyncio
import time
from collections import deque
from typing import Any

from aiohttp import web

from racktel.api import (
    Context,
    Extension,
    HttpListener,
    ListenerSettings,
    Settings,
    setting,
    unhonoured,
)
from racktel.engine.telemetry import metrics, report

_SAMPLE_SECONDS = 30


class ResponseBody(Settings):
    healthy: str = setting("The body of a 200 at `path`, in place of JSON.", default="")
    unhealthy: str = setting("The body of a 503 there.", default="")


class HealthCheckSettings(ListenerSettings):
    endpoint: str = setting("Address to listen on.", default="localhost:13133")
    path: str = setting("Answers 200 from the end of the start until the stop.", default="/")
    response_body: ResponseBody = setting("Fixed replies.", default=ResponseBody())
    check_collector_pipeline: dict[str, Any] = unhonoured(
        "`path` answers 200 while the process runs; `/ready` tells whether data is taken",
        default={},
        unless=[{}, {"enabled": False}],
    )

    def check(self) -> None:
        super().check()
        if self.path.strip("/") in ("status", "metrics"):
            raise ValueError(f"`path` cannot be {self.path}, which serves something else")


class HealthCheck(Extension[HealthCheckSettings]):
    """Serves `/live`, `/ready`, `/status` (for `racktel status`) and own `/metrics`."""

    def __init__(self, settings: HealthCheckSettings, context: Context) -> None:
        super().__init__(settings, context)
        routes = {
            "/" + settings.path.lstrip("/"): self._running,
            "/live": self._live,
            "/ready": self._ready,
            "/status": self._status,
            "/metrics": self._metrics,
        }
        self.listener = HttpListener(settings, routes, self.log, context=context)
        self._samples: deque[tuple[float, dict[tuple[str, ...], int]]] = deque(maxlen=3)
        self._sampling: asyncio.TimerHandle | None = None

    async def start(self) -> None:
        self._sample()
        await self.listener.start()

    async def stop(self) -> None:
        if self._sampling:
            self._sampling.cancel()
        await self.listener.stop()

    def _sample(self) -> None:
        """Rates cover the last minute or so: polled data comes in bursts."""
        totals = {_key(one): report.passed(one) for one in self.context.status()["components"]}
        self._samples.append((time.monotonic(), totals))
        pause = _SAMPLE_SECONDS - time.time() % _SAMPLE_SECONDS  # when the polls wake us anyway
        pause += _SAMPLE_SECONDS if pause < 1 else 0
        self._sampling = asyncio.get_running_loop().call_later(pause, self._sample)

    async def _running(self, request: web.BaseRequest) -> web.Response:
        verdict, fixed = report.health(self.context.status()), self.settings.response_body
        running = verdict["status"] in ("ok", "degraded")
        code, text = (200, fixed.healthy) if running else (503, fixed.unhealthy)
        if text:
            return web.Response(status=code, text=text)
        return web.json_response(verdict, status=code)

    async def _live(self, request: web.BaseRequest) -> web.Response:
        return web.json_response(report.health(self.context.status()))

    async def _ready(self, request: web.BaseRequest) -> web.Response:
        verdict = report.health(self.context.status())
        return web.json_response(verdict, status=200 if verdict["ready"] else 503)

    async def _status(self, request: web.BaseRequest) -> web.Response:
        status = self.context.status()
        then, totals = self._samples[0]
        for one in status["components"]:
            gained = max(report.passed(one) - totals.get(_key(one), 0), 0)
            one["rate"] = gained / max(time.monotonic() - then, 1)
        return web.json_response(status | {"health": report.health(status)})

    async def _metrics(self, request: web.BaseRequest) -> web.Response:
        text = metrics.render(self.context.status())
        return web.Response(text=text, headers={"Content-Type": metrics.CONTENT_TYPE})


def _key(component: dict[str, Any]) -> tuple[str, ...]:
    return component["section"], component["id"], component["pipeline"]
