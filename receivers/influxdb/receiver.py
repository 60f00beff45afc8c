"""Answers InfluxDB's v1 and v2 write routes, so that its clients need no change."""

import math
from typing import ClassVar
from urllib.parse import parse_qs

from aiohttp import web

from racktel import __version__
from racktel.api import (
    BadData,
    BodyReader,
    Context,
    Duration,
    HttpListener,
    IntakeSettings,
    Receiver,
    Signal,
    TooLarge,
    TryAgain,
    origin_of,
    setting,
)
from racktel.component.budget import Claim
from racktel.formats.influx.parser import LineConverter, LineError
from racktel.formats.influx.reading import read_lines
from racktel.net.http_server import ports_of

_V2_WRITE = "/api/v2/write"
_V2_CODES = {
    400: "invalid",
    405: "method not allowed",
    413: "request too large",
    503: "unavailable",
}
_VERSION = {"X-Influxdb-Version": f"racktel-{__version__}"}
_ERRORS_SHOWN = 10
_MAX_QUERY_BYTES = 4096


class InfluxdbReceiverSettings(IntakeSettings):
    endpoint: str = setting("Address to listen on.", default="localhost:8086")
    ack_timeout: Duration = setting(
        "How long a sender waits for its data to be safe; Telegraf gives up after 5s.",
        default=Duration(4),
    )
    counters: list[str] = setting(
        "Patterns of further metric names that are counters, such as `myapp_*_count`.", default=[]
    )
    bare_value: bool = setting(
        "Name the field `value` after its measurement alone, as ClusterCockpit's always is.",
        default=False,
    )


class InfluxdbReceiver(Receiver[InfluxdbReceiverSettings]):
    """Takes line protocol from Telegraf, cc-metric-collector and other InfluxDB clients.

    Each number becomes the metric `<measurement>_<field>`. Database and bucket are ignored.
    """

    signals: ClassVar[frozenset[Signal]] = frozenset({Signal.METRICS})

    def __init__(self, settings: InfluxdbReceiverSettings, context: Context) -> None:
        super().__init__(settings, context)
        routes = {
            "/write": self._write,
            _V2_WRITE: self._write,
            "/api/write": self._write,  # cc-metric-store's
            "/query": self._query,
            "/ping": self._ping,
            "/health": self._health,
        }
        self.listener = HttpListener(settings, routes, self.log, context=context)
        self._reader = BodyReader(settings)
        self._converter = LineConverter(self.id, settings.counters, settings.bare_value)

    async def start(self) -> None:
        await self.listener.start()

    async def stop(self) -> None:
        await self.listener.stop()

    async def _write(self, request: web.BaseRequest) -> web.Response:
        if request.method != "POST":
            return _refusal(request, 405, "use POST", {"Allow": "POST"})
        try:
            with Claim(request.remote or "", self.stats) as claim:
                claim.ports = ports_of(request)
                complaint = await self._take(
                    await self._reader.read(request, claim), request, claim
                )
        except (BadData, TryAgain) as error:
            if isinstance(error, TryAgain):  # 503 is what both versions' clients try again
                wait = {"Retry-After": str(math.ceil(error.retry_after or 1))}
                return _refusal(request, 503, str(error), wait)
            return _refusal(request, 413 if isinstance(error, TooLarge) else 400, str(error))
        if complaint:
            return _refusal(request, 400, complaint)
        return web.Response(status=204, headers=_VERSION)

    async def _take(self, body: bytes, request: web.BaseRequest, claim: Claim) -> str:
        """Makes the good lines safe, then says what was wrong with the others."""
        precision, origin = request.query.get("precision", ""), origin_of(request)
        batch, taken, errors, strings = await read_lines(
            self._converter, body, precision, origin, claim
        )
        rejected = await self.context.outlet.deliver(batch, self.settings.ack_timeout)
        if strings:
            self._count_strings(strings)
        complaints = [_describe(errors)] if errors else []
        if errors:
            self.stats.drop("malformed", Signal.METRICS, len(errors), complaints[0], claim.sender)
        if rejected and rejected.items:
            complaints.append(f"{rejected.items} points were rejected: {rejected.message}")
        prefix = "partial write: " if taken else "unable to parse "
        return prefix + "; ".join(complaints) if complaints else ""

    def _count_strings(self, count: int) -> None:
        """Stock Telegraf sends some with every batch, so this is no warning."""
        if not self.stats.dropped["string_field", Signal.METRICS]:
            self.log.info("fields that hold strings cannot be metrics, and are left out")
        self.stats.dropped["string_field", Signal.METRICS] += count

    async def _query(self, request: web.BaseRequest) -> web.Response:
        """v1 clients create their database before they write."""
        try:
            async with self._reader.body(request) as body:
                form = parse_qs(body[:_MAX_QUERY_BYTES].decode(errors="replace"))
        except (BadData, TryAgain) as error:
            return _refusal(request, 400, str(error))
        query = request.query.get("q") or form.get("q", [""])[0]
        if query.upper().split()[:2] != ["CREATE", "DATABASE"]:
            return _refusal(request, 400, "racktel takes writes, and answers no queries")
        return web.json_response({"results": [{"statement_id": 0}]}, headers=_VERSION)

    async def _ping(self, request: web.BaseRequest) -> web.Response:
        return web.Response(status=204, headers=_VERSION)

    async def _health(self, request: web.BaseRequest) -> web.Response:
        health = {"name": "racktel", "status": "pass", "version": __version__}
        return web.json_response(health, headers=_VERSION)


def _describe(errors: list[LineError]) -> str:
    more = len(errors) - _ERRORS_SHOWN
    shown = "; ".join(map(str, errors[:_ERRORS_SHOWN]))
    return f"{shown}; and {more:,} more lines" if more > 0 else shown


def _refusal(
    request: web.BaseRequest, status: int, message: str, headers: dict[str, str] | None = None
) -> web.Response:
    is_v2 = request.path == _V2_WRITE
    body = {"code": _V2_CODES[status], "message": message} if is_v2 else {"error": message}
    return web.json_response(body, status=status, headers=_VERSION | (headers or {}))
