"""OTLP/gRPC. Requests stay bytes: grpcio is given no deserialiser."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import grpc

from racktel.api import BadData, Batch, RacktelError, Receiver, Signal, TryAgain
from racktel.component.budget import BUDGET, COPIES, Claim, Pool
from racktel.model.decoding import decoding
from racktel.model.schema import grpc_service
from racktel.net.acceptor import descriptors_set_aside
from racktel.net.address import LOW_PORT_REMEDY, join_address, split_address
from racktel.net.auth import authenticator, make_origin
from racktel.net.grpc_connections import keep_room
from racktel.net.grpc_reads import WINDOW_OPTIONS, MessageReader
from racktel.net.otlp_status import STATUS_TRAILER, response_for, status_for
from racktel.net.tls import HANDSHAKE_SECONDS, load_server
from racktel.net.watched import Watched

from .settings import GrpcSettings

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_SHARE_OF_DEADLINE = 0.8  # the refusal must still get back in time
_SHUTDOWN_SECONDS = 5
_PLAIN_HANDSHAKE_SECONDS = 5  # so that silent connections leave soon

# It logs a traceback for each answer to a call that has ended meanwhile.
logging.getLogger("grpc._cython.cygrpc").addFilter(
    lambda record: not record.getMessage().startswith("ExecuteBatchError")
)


class OtlpGrpcServer:
    def __init__(self, settings: GrpcSettings, receiver: Receiver[Any]) -> None:
        self.port = 0
        self._settings = settings
        self._receiver = receiver
        self._outlet = receiver.context.outlet
        self._server: grpc.aio.Server | None = None
        self._in_flight = Pool(settings.max_in_flight_bytes)
        self._reader = MessageReader(settings.max_recv_msg_size_mib * 2**20)
        self._held = contextlib.ExitStack()
        tls = settings.tls
        self._certificates = None
        if tls.enabled:
            self._certificates = Watched(tls.files(), self._load_certificates, tls.reload_interval)

    def _load_certificates(self) -> grpc.ServerCertificateConfiguration:
        tls = self._settings.tls
        load_server(tls)  # grpcio would not say what is wrong with a file
        pair = tls.pem("key"), tls.pem("cert")
        return grpc.ssl_server_certificate_configuration([pair], tls.pem("client_ca") or None)

    def _bind(self, server: grpc.aio.Server, address: str) -> int:
        if (certificates := self._certificates) is None:
            return server.add_insecure_port(address)
        in_use = certificates.get()

        def renewed() -> Any:
            nonlocal in_use
            before, in_use = in_use, certificates.get()
            return None if in_use is before else in_use

        mutual = bool(self._settings.tls.client_ca_file)
        credentials = grpc.dynamic_ssl_server_credentials(in_use, renewed, mutual)
        return server.add_secure_port(address, credentials)

    async def start(self) -> None:
        settings = self._settings
        connections = self._held.enter_context(descriptors_set_aside(settings.max_connections))
        self._keep_room_for_reads()
        handshake = HANDSHAKE_SECONDS if self._certificates else _PLAIN_HANDSHAKE_SECONDS
        server = grpc.aio.server(
            options=[
                ("grpc.max_receive_message_length", settings.max_recv_msg_size_mib * 2**20),
                ("grpc.max_concurrent_streams", settings.max_concurrent_streams),
                ("grpc.enable_channelz", 0),  # statistics of each call, which nothing serves
                ("grpc.so_reuseport", 0),  # or a second collector would silently take half
                ("grpc.max_allowed_incoming_connections", connections),
                ("grpc.server_handshake_timeout_ms", handshake * 1000),
                *WINDOW_OPTIONS,
                *settings.keepalive.options(),
            ]
        )
        for service, method, signal in self._methods():
            export: Any = grpc.stream_unary_rpc_method_handler(self._handler(signal))
            handler = grpc.method_handlers_generic_handler(service, {method: export})
            server.add_generic_rpc_handlers([handler])
        host, port = split_address(settings.endpoint)
        try:
            self.port = self._bind(server, join_address(host, port))
        except RuntimeError:
            cause = "the address is in use, or not one of this machine's"
            if 0 < port < 1024:  # gRPC does not say why
                cause += f"; or {LOW_PORT_REMEDY}"
            raise RacktelError(f"cannot listen on {settings.endpoint}: {cause}") from None
        self._server = server
        await server.start()
        keeping = asyncio.create_task(keep_room(self.port, connections, self._receiver.stats))
        self._held.callback(keeping.cancel)
        protocol = "gRPC with TLS" if self._certificates else "gRPC"
        self._receiver.log.info("listening for %s on %s:%d", protocol, host, self.port)

    def _keep_room_for_reads(self) -> None:
        self._held.enter_context(BUDGET.keeping_room_for(self._reader))
        if BUDGET.headroom and (lacking := BUDGET.headroom.lacks_for_readers):
            self._receiver.log.warning(
                "the largest gRPC messages could take the process %d MiB past its memory limit; "
                "lower `max_recv_msg_size_mib`, or raise `limit_mib`",
                -(-lacking // 2**20),
            )

    def _handler(self, signal: Signal) -> Callable[[object, Any], Awaitable[bytes]]:
        """A plain function: grpcio inspects it twice a call, which is slow for a `partial`."""

        async def export(_messages: object, call: Any) -> bytes:
            return await self._export(signal, call)

        return export

    def _methods(self) -> Iterable[tuple[str, str, Signal]]:
        """Each one's service, name and signal."""
        return ((grpc_service(one), "Export", one) for one in Signal if self._outlet.accepts(one))

    async def _decoded(
        self, signal: Signal, request: bytes, origin: dict[str, str], claim: Claim
    ) -> Batch:
        return await claim.run(decoding(signal, request, origin, claim.charge))

    async def stop(self) -> None:
        if self._server:
            await self._server.stop(_SHUTDOWN_SECONDS)
        self._held.close()

    async def _admit(self, call: Any, address: str) -> dict[str, str] | None:
        """The sender's origin, or None once the call has been refused."""
        settings = self._settings
        checker = authenticator(self._receiver.context, settings.auth, server=True)
        metadata = call.invocation_metadata() if checker or settings.include_metadata else ()
        headers = [(name, value) for name, value in metadata if isinstance(value, str)]
        login = certificate = ""
        if checker:
            credentials = dict(headers).get(checker.header, "")
            if (found := await checker.authenticate(credentials)) is None:
                why = "wrong credentials" if credentials else "no credentials"
                self._receiver.stats.refuse("unauthenticated", address, why)
                call.set_code(grpc.StatusCode.UNAUTHENTICATED)
                call.set_details(why)
                return None
            login = found
        if settings.tls.client_ca_file:
            peer = call.auth_context()
            keys = "x509_common_name", "x509_subject_alternative_name"
            names = [name for key in keys for name in peer.get(key, ()) if name]
            certificate = names[0].decode(errors="replace") if names else ""
        shown = headers if settings.include_metadata else ()
        return make_origin(address, login, certificate, shown, checker.header if checker else "")

    async def _export(self, signal: Signal, call: Any) -> bytes:
        timeout: float = self._settings.ack_timeout
        if (remaining := call.time_remaining()) is not None:
            timeout = min(timeout, remaining * _SHARE_OF_DEADLINE)
        connection = call.peer()
        address, port = _address_in(connection)
        try:
            with Claim(address, self._receiver.stats) as claim:
                claim.ports = port, self.port
                if (origin := await self._admit(call, address)) is None:
                    return b""
                request = await self._reader.read(call, connection, claim, timeout)
                claim.hold(self._in_flight, len(request))
                claim.raise_to(COPIES * len(request))
                batch = await self._decoded(signal, request, origin, claim)
                del request
                if remaining is not None:
                    remaining -= time.monotonic() - claim.began
                    timeout = min(timeout, remaining * _SHARE_OF_DEADLINE)
                rejected = await self._outlet.deliver(batch, timeout)
        except (BadData, TryAgain) as error:
            _, status = status_for(error)
            call.set_code(_CODES[status.code])
            call.set_details(status.message)
            call.set_trailing_metadata([(STATUS_TRAILER, status.SerializeToString())])
            return b""
        reply: bytes = response_for(signal, rejected).SerializeToString() if rejected else b""
        return reply


@lru_cache(maxsize=1024)
def _address_in(peer: str) -> tuple[str, int]:
    """grpcio names a peer like `ipv6:%5B::1%5D:4317`."""
    address, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return address.strip("[]"), int(port) if port.isdecimal() else 0
