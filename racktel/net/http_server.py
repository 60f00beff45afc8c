"""The HTTP listener that every receiver, pull exporter and extension uses."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from aiohttp import web

from racktel.config.settings import ByteSize, Duration, Settings, setting
from racktel.errors import BadData, RacktelError, TooLarge, TryAgain
from racktel.net.address import split_address
from racktel.net.compression import decompress

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_IDLE_SECONDS = 120
_SHUTDOWN_SECONDS = 5
# A malformed request is the sender's fault and gets its 400; aiohttp would log a traceback.
_quiet_log = logging.getLogger("aiohttp.racktel")
_quiet_log.setLevel(logging.CRITICAL)


class ListenerSettings(Settings):
    """Subclasses give `endpoint` their own default."""

    endpoint: str = setting("Address to listen on, as host:port.")

    def check(self) -> None:
        split_address(self.endpoint)


class IntakeSettings(ListenerSettings):
    """A listener that takes data in request bodies."""

    max_request_body_size: ByteSize = setting(
        "The largest body, before and after decompression.", default=ByteSize(20 * 2**20)
    )
    max_in_flight_bytes: ByteSize = setting(
        "Past this many bytes of unanswered requests, senders are told to retry.",
        default=ByteSize(128 * 2**20),
    )
    read_timeout: Duration = setting("The limit for receiving a body.", default=Duration(30))
    ack_timeout: Duration = setting(
        "How long a sender waits for its data to be safe; keep it under the sender's timeout.",
        default=Duration(8),
    )


class HttpListener:
    """`routes` maps an exact path to its handler; `fallback` gets all other paths."""

    def __init__(
        self,
        settings: ListenerSettings,
        routes: Mapping[str, Handler],
        log: logging.Logger,
        fallback: Handler | None = None,
    ) -> None:
        self.port = 0
        self._settings = settings
        self._routes = routes
        self._fallback = fallback
        self._log = log
        self._runner: web.ServerRunner | None = None

    async def start(self) -> None:
        server = web.Server(
            self._handle,
            access_log=None,
            logger=_quiet_log,
            auto_decompress=False,
            keepalive_timeout=_IDLE_SECONDS,
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=_SHUTDOWN_SECONDS)
        await self._runner.setup()
        host, port = split_address(self._settings.endpoint)
        try:
            await web.TCPSite(self._runner, host, port, backlog=4096).start()
        except OSError as error:
            cause = (error.strerror or str(error)).rpartition(": ")[2]
            raise RacktelError(f"cannot listen on {self._settings.endpoint}: {cause}") from None
        self.port = self._runner.addresses[0][1]
        self._log.info("listening for HTTP on %s:%d", host, self.port)

    async def stop(self) -> None:
        if self._runner:
            await self._runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        handler = self._routes.get(request.path, self._fallback)
        if handler is None:
            return web.Response(status=404, text=f"not found; try {', '.join(self._routes)}\n")
        try:
            return await handler(request)
        except (web.HTTPException, ConnectionError):
            raise
        except Exception:
            self._log.exception("a request failed")
            return web.Response(status=503, text="internal error\n")


class BodyReader:
    """Reads request bodies within the limits on size, time and bytes in flight."""

    def __init__(self, settings: IntakeSettings) -> None:
        self._settings = settings
        self._in_flight = 0

    @contextlib.asynccontextmanager
    async def body(self, request: web.BaseRequest) -> AsyncIterator[bytes]:
        """The decompressed body; it counts as in flight until the block ends."""
        limit = self._settings.max_request_body_size
        too_large = f"the body is larger than the limit of {limit:,} bytes"
        if (request.content_length or 0) > limit:
            raise TooLarge(too_large)
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            held += size
            self._in_flight += size
            if held < self._in_flight > self._settings.max_in_flight_bytes:
                raise TryAgain("too much data is in flight", 1)

        try:
            pieces = []
            try:
                async with asyncio.timeout(self._settings.read_timeout or None):
                    while piece := await request.content.readany():
                        hold(len(piece))
                        if held > limit:
                            raise TooLarge(too_large)
                        pieces.append(piece)
            except TimeoutError:
                raise TryAgain("the body arrived too slowly") from None
            except web.RequestPayloadError:
                raise BadData("the body's framing is broken") from None
            body = decompress(request.headers.get("Content-Encoding", ""), b"".join(pieces), limit)
            pieces.clear()
            hold(len(body) - held)
            yield body
        finally:
            self._in_flight -= held
