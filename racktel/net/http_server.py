"""The HTTP listener that every receiver, pull exporter and extension uses."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial

from aiohttp import web

from racktel.component import Context
from racktel.component.budget import COPIES, TRIFLE, Claim, Pool
from racktel.component.stats import Stats
from racktel.config.settings import ByteSize, Duration, Secret, Settings, setting
from racktel.errors import BadData, ConfigError, TooLarge, TryAgain
from racktel.net.acceptor import Acceptor
from racktel.net.address import split_address
from racktel.net.auth import Authenticator, ListenerAuth, authenticator, make_origin
from racktel.net.compression import decompress_in_turn
from racktel.net.connections import GuardedServer
from racktel.net.cors import CorsSettings
from racktel.net.http_client import header_values
from racktel.net.repeats import PlainReply
from racktel.net.tls import ServerTls, certificate_name, server_context

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_SHUTDOWN_SECONDS = 5
_SHORT_BODY = 2**16
# A malformed request is the sender's fault and gets its 400; aiohttp would log a traceback.
_quiet_log = logging.getLogger("aiohttp.racktel")
_quiet_log.setLevel(logging.CRITICAL)


class EndpointSettings(Settings):
    """What HTTP and gRPC listeners share. Subclasses give `endpoint` their own default."""

    endpoint: str = setting("Address to listen on, as host:port.")
    tls: ServerTls = setting("On once it has a certificate.", default=ServerTls())
    auth: ListenerAuth = setting("Who may connect.", default=ListenerAuth())
    max_connections: int = setting("The most open connections.", default=30_000)

    def check(self) -> None:
        split_address(self.endpoint)
        if not 0 < self.max_connections < 2**31:
            raise ValueError("`max_connections` must be above 0")


class ListenerSettings(EndpointSettings):
    max_connections_per_peer: int = setting(
        "The most from one address. If 0, whichever has most gives way once the listener is full.",
        default=0,
    )
    read_header_timeout: Duration = setting(
        "The limit for a new connection's first request to begin.", default=Duration(20)
    )
    write_timeout: Duration = setting(
        "How long a client may leave its reply unread.", default=Duration(30)
    )
    idle_timeout: Duration = setting("Close a connection unused this long.", default=Duration(120))
    keep_alives_enabled: bool = setting("Allow several requests a connection.", default=True)
    cors: CorsSettings = setting("Which web pages may call it.", default=CorsSettings())
    response_headers: dict[str, Secret] = setting("Added to every reply.", default={})

    def check(self) -> None:
        super().check()
        header_values(self.response_headers)
        if self.max_connections_per_peer < 0:
            raise ValueError("`max_connections_per_peer` cannot be negative")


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
    compression_algorithms: list[str] = setting(
        "Take only these encodings; by default gzip, zstd, zlib and deflate.", default=[]
    )
    include_metadata: bool = setting(
        "Let processors read request headers, as `metadata.<name>`.", default=False
    )


class _Request(web.BaseRequest):
    ATTRS = web.BaseRequest.ATTRS | {"login", "origin", "reply_headers", "server"}
    server: GuardedServer
    login: str
    origin: dict[str, str]
    reply_headers: Mapping[str, str] = {}


def origin_of(request: web.BaseRequest) -> dict[str, str]:
    """What is known of the sender: `client.address`, `auth.*` and `metadata.*`."""
    return request.origin if isinstance(request, _Request) else make_origin(request.remote or "")


def ports_of(request: web.BaseRequest) -> tuple[int, int] | None:
    """The client's, and ours."""
    theirs, ours = map(request.get_extra_info, ("peername", "sockname"))
    return (theirs[1], ours[1]) if theirs and ours else None


def encoding_of(request: web.BaseRequest) -> str:
    return request.headers.get("Content-Encoding", "").strip().lower()


async def begin_stream(request: web.BaseRequest, response: web.StreamResponse) -> None:
    """Sends the headers of a reply that its handler writes piece by piece."""
    if isinstance(request, _Request):
        request.server.begin_stream(request)
    _add_reply_headers(request, response)
    await response.prepare(request)


def _add_reply_headers(request: web.BaseRequest, response: web.StreamResponse) -> None:
    if isinstance(request, _Request) and not response.prepared:
        for name, value in request.reply_headers.items():
            response.headers.setdefault(name, value)


class HttpListener:
    """`routes` maps an exact path to its handler; `fallback` gets all other paths.

    It does TLS and authentication itself; the latter needs the component's `context`. Requests
    for which `checked_by_handler` is true bypass `auth`.
    """

    takes_repeats = False  # True if its handlers call `expect_repeats`

    def __init__(
        self,
        settings: ListenerSettings,
        routes: Mapping[str, Handler],
        log: logging.Logger,
        fallback: Handler | None = None,
        context: Context | None = None,
        checked_by_handler: Callable[[web.BaseRequest], bool] = lambda request: False,
    ) -> None:
        self.port = 0
        self._settings = settings
        self._routes = routes
        self._fallback = fallback
        self._log = log
        self._context = context
        self._checked_by_handler = checked_by_handler
        self._stats = Stats(log)
        self._tls = server_context(settings.tls, self._handshake_failed)
        self._reply_headers = header_values(settings.response_headers)
        self._include_metadata = isinstance(settings, IntakeSettings) and settings.include_metadata
        self._server: GuardedServer | None = None
        self._acceptor: Acceptor | None = None

    def _handshake_failed(self, why: str) -> None:
        self._stats.error("tls", f"a TLS handshake failed: {why}")

    async def start(self) -> None:
        settings, loop = self._settings, asyncio.get_running_loop()
        if self._context:
            authenticator(self._context, settings.auth, server=True)
            self._stats = self._context.stats or self._stats
        elif settings.auth.authenticator:
            raise ConfigError("this listener cannot check `auth`, so it does not start")
        server = self._server = GuardedServer(
            self._handle,
            header_timeout=settings.read_header_timeout,
            write_timeout=settings.write_timeout,
            idle_timeout=settings.idle_timeout,
            stats=self._stats,
            takes_repeats=self.takes_repeats and settings.keep_alives_enabled,
            request_factory=partial(_Request, loop=loop),
            access_log=None,
            logger=_quiet_log,
            auto_decompress=False,
        )
        limits = settings.max_connections, settings.max_connections_per_peer
        self._acceptor = Acceptor(server.protocol_for, self._stats, self._tls, *limits)
        host, self.port = await self._acceptor.listen(settings.endpoint)
        self._log.info(
            "listening for %s on %s:%d", "HTTPS" if self._tls else "HTTP", host, self.port
        )

    async def stop(self) -> None:
        if self._acceptor and self._server:
            self._acceptor.close()
            self._acceptor = None
            await asyncio.sleep(0)  # lets requests that were just accepted begin
            await self._server.finish(_SHUTDOWN_SECONDS)

    def expect_repeats(
        self,
        request: web.BaseRequest,
        take: Callable[[bytes], Awaitable[PlainReply]],
        largest_body: int,
    ) -> None:
        """Call as a handler returns. Bodies that follow with the same head may go to `take`."""
        assert isinstance(request, _Request)
        if request.reply_headers or not (repeats := request.server.repeats.get(request.protocol)):
            return
        checker, login = self._checker(), request.login
        credentials = request.headers.get(checker.header, "") if checker else ""

        async def answer(body: bytes) -> PlainReply | None:
            try:
                if checker and not await self._is_still(login, credentials):
                    return None
                return await take(body)
            except Exception:
                self._log.exception("a request failed")
                return PlainReply(503, "text/plain", b"internal error\n")

        repeats.expect(request, answer, largest_body)

    def _checker(self) -> Authenticator[Settings] | None:
        context = self._context
        return authenticator(context, self._settings.auth, server=True) if context else None

    async def _is_still(self, login: str, credentials: str) -> bool:
        """A token or password can be withdrawn while its connection lasts."""
        try:
            checker = self._checker()
            return checker is not None and await checker.authenticate(credentials) == login
        except TryAgain:
            return False

    async def _handle(self, request: _Request) -> web.StreamResponse:
        try:
            response = await self._answer(request)
        except web.HTTPException as refusal:
            _add_reply_headers(request, refusal)
            raise
        _add_reply_headers(request, response)
        return response

    async def _answer(self, request: _Request) -> web.StreamResponse:
        assert self._server
        preflight = request.method == "OPTIONS"
        cors = self._settings.cors.reply_headers(request.headers, preflight)
        request.reply_headers = self._reply_headers | cors
        if cors and preflight:  # browsers send no credentials with it
            return web.Response(status=204)
        if (refusal := await self._admit(request)) is not None:
            return refusal
        request.server = self._server
        self._server.begin(request)
        try:
            response = await self._route(request)
        finally:
            self._server.end(request)
        if not self._settings.keep_alives_enabled:
            response.force_close()
        return response

    async def _admit(self, request: _Request) -> web.Response | None:
        """Notes who the sender is, or gives the refusal."""
        login, address = "", request.remote or ""
        certificate = certificate_name(request.get_extra_info("peercert")) if self._tls else ""
        checker = self._checker()
        if checker and not self._checked_by_handler(request):
            credentials = request.headers.get(checker.header, "")
            try:
                found = await checker.authenticate(credentials)
            except TryAgain as error:
                return web.Response(status=503, text=f"{error}\n", headers={"Retry-After": "1"})
            if found is None:
                why = "wrong credentials" if credentials else "no credentials"
                self._stats.refuse("unauthenticated", address, why)
                challenge = {"WWW-Authenticate": checker.challenge}
                return web.Response(status=401, text=f"{why}\n", headers=challenge)
            login = found
        headers = request.headers.items() if self._include_metadata else ()
        secret = checker.header if checker else ""
        request.login = login
        request.origin = make_origin(address, login, certificate, headers, secret)
        return None

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        handler = self._routes.get(request.path, self._fallback)
        if handler is None:
            return web.Response(status=404, text=f"not found; try {', '.join(self._routes)}\n")
        try:
            return await handler(request)
        except (web.HTTPException, ConnectionError):
            raise
        except BadData as error:
            status = 413 if isinstance(error, TooLarge) else 400
            return web.Response(status=status, text=f"{error}\n")
        except TryAgain as error:
            wait = {"Retry-After": str(max(round(error.retry_after), 1))}
            return web.Response(status=503, text=f"{error}\n", headers=wait)
        except Exception:
            self._log.exception("a request failed")
            return web.Response(status=503, text="internal error\n")


class BodyReader:
    """Reads request bodies within the limits on size and time, and charges the memory budget.

    `cost_per_byte` is the most memory that decoding and passing on a byte of body takes. With
    `stats`, each refusal is counted against its sender.
    """

    def __init__(
        self, settings: IntakeSettings, stats: Stats | None = None, cost_per_byte: int = COPIES
    ) -> None:
        self._settings = settings
        self._stats = stats
        self._cost_per_byte = cost_per_byte
        self._in_flight = Pool(settings.max_in_flight_bytes)

    @contextlib.asynccontextmanager
    async def body(self, request: web.BaseRequest) -> AsyncIterator[bytes]:
        """The decompressed body; it counts as in flight until the block ends."""
        with Claim(request.remote or "", self._stats) as claim:
            yield await self.read(request, claim)

    async def read(self, request: web.BaseRequest, claim: Claim) -> bytes:
        """The same, for a receiver that charges more to the claim as it decodes."""
        limit = self._settings.max_request_body_size
        if (length := request.content_length or 0) > limit:
            raise _too_large(limit)
        encoding = encoding_of(request)
        allowed = self._settings.compression_algorithms
        if allowed and encoding and encoding not in allowed:
            raise BadData(f"Content-Encoding `{encoding[:30]}` is not in `compression_algorithms`")
        if request.content.is_eof() and 0 < length < _SHORT_BODY:
            sent, held = request.content.read_nowait(), 0  # it came with its headers
        else:
            sent = await self._receive(request, claim, limit)
            held = len(sent)
        return await self.unpack(encoding, sent, claim, held)

    async def unpack(self, encoding: str, sent: bytes, claim: Claim, held: int = 0) -> bytes:
        """For a body that has arrived, of which `held` bytes already count as in flight."""
        if encoding or (cost := len(sent) * self._cost_per_byte) > TRIFLE:
            limit = self._settings.max_request_body_size
            body = await decompress_in_turn(encoding, sent, limit, claim, self._cost_per_byte)
        else:
            body = sent
            claim.raise_to(cost)
        claim.hold(self._in_flight, max(len(body) - held, 0))
        return body

    async def _receive(self, request: web.BaseRequest, claim: Claim, limit: int) -> bytes:
        pieces, size = [], 0
        try:
            async with claim.receiving(self._settings.read_timeout):
                while piece := await request.content.readany():
                    if (size := size + len(piece)) > limit:
                        raise _too_large(limit)
                    claim.hold(self._in_flight, len(piece))
                    whole = max(size, request.content_length or 0)
                    claim.charge_arriving(len(piece), whole * self._cost_per_byte)
                    pieces.append(piece)
            return b"".join(pieces)
        except (web.RequestPayloadError, OSError) as error:
            error.__traceback__ = None  # the request keeps the error, so this would be a cycle
            if isinstance(error, OSError):
                raise ConnectionResetError("the body was cut off") from None
            raise BadData("the body's framing is broken") from None
        finally:
            pieces.clear()  # aiohttp makes cycles of other errors too


def _too_large(limit: int) -> TooLarge:
    return TooLarge(f"the body is larger than the limit of {limit:,} bytes")
