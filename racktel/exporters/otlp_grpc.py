"""The `otlp_grpc` exporter."""

import asyncio
import ssl
from pathlib import Path
from typing import Any, Literal

import grpc
from google.protobuf.message import DecodeError

from racktel.api import (
    AuthSettings,
    Batch,
    ByteSize,
    ClientTls,
    Context,
    Duration,
    Exporter,
    PushSettings,
    Rejected,
    Secret,
    Signal,
    setting,
    unhonoured,
    with_credentials,
)
from racktel.model.schema import grpc_service, response_class
from racktel.net.address import join_address, split_address
from racktel.net.grpc_options import ClientKeepalive, check_grpc_tls
from racktel.net.http_client import USER_AGENT, header_values
from racktel.net.otlp_status import STATUS_TRAILER, grpc_error, rejected_in
from racktel.net.tls import client_context
from racktel.net.watched import Watched

_BUFFERS = "grpcio sizes its own buffers"


class OtlpGrpcSettings(PushSettings):
    endpoint: str = setting("host:port; `http://` in front means plain text.", default="")
    timeout: Duration = setting("The limit for one attempt.", default=Duration(10))
    headers: dict[str, Secret] = setting("Sent as metadata with every request.", default={})
    compression: Literal["gzip", "none"] = setting("How requests are packed.", default="gzip")
    tls: ClientTls = setting("On unless `insecure` is set.", default=ClientTls())
    auth: AuthSettings = setting("How to log in.", default=AuthSettings())
    keepalive: ClientKeepalive = setting("Noticing a dead server.", default=ClientKeepalive())
    balancer_name: Literal["pick_first", "round_robin"] = setting(
        "What to do when the name has several addresses.", default="pick_first"
    )
    authority: str = setting("The `:authority` header, if not the endpoint.", default="")
    wait_for_ready: bool = setting("Wait for a connection within `timeout`.", default=False)
    read_buffer_size: ByteSize = unhonoured(_BUFFERS, default=ByteSize(0), unless=[0])
    write_buffer_size: ByteSize = unhonoured(_BUFFERS, default=ByteSize(0), unless=[0])

    def address(self) -> str:
        bare = self.endpoint.strip().rpartition("://")[2].strip("/")
        return join_address(
            *split_address(bare, 443 if self.endpoint.startswith("https:") else 4317)
        )

    def check(self) -> None:
        super().check()
        if not self.endpoint:
            raise ValueError("`endpoint` is required, such as collector:4317")
        self.address()
        check_grpc_tls(self.tls)
        if not all(value.isascii() for value in header_values(self.headers).values()):
            raise ValueError("gRPC allows only ASCII in `headers`")
        if self.tls.insecure_skip_verify:
            raise ValueError("grpcio cannot skip verification; set tls.ca_file, or use otlp_http")


class OtlpGrpcExporter(Exporter[OtlpGrpcSettings]):
    """Sends OTLP over gRPC."""

    default_consumers = 10
    reads_items = False

    def __init__(self, settings: OtlpGrpcSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._headers = header_values(settings.headers)
        tls = settings.tls
        self._credentials = Watched(tls.files(), self._read_credentials, tls.reload_interval)
        self._in_use: grpc.ChannelCredentials | None = None
        self._channel: grpc.aio.Channel | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self._calls: dict[Signal, Any] = {}

    def _read_credentials(self) -> grpc.ChannelCredentials | None:
        tls, scheme = self.settings.tls, self.settings.endpoint.strip().rpartition("://")[0]
        if scheme == "http" or (tls.insecure and scheme != "https"):
            return None
        roots = tls.pem("ca")
        if roots or tls.has_certificate:
            client_context(tls)  # grpcio would not say what is wrong with a file
        system = ssl.get_default_verify_paths().cafile
        if roots and system and tls.include_system_ca_certs_pool:
            roots += Path(system).read_bytes()
        return grpc.ssl_channel_credentials(
            roots or None, tls.pem("key") or None, tls.pem("cert") or None
        )

    async def start(self) -> None:
        self._connect()

    def _connect(self) -> None:
        settings = self.settings
        options: list[tuple[str, Any]] = [
            ("grpc.primary_user_agent", USER_AGENT),
            ("grpc.enable_retries", 0),
            ("grpc.enable_channelz", 0),
            ("grpc.enable_http_proxy", 0),
            # The engine decides when to retry; grpcio's own pauses would grow to two minutes.
            ("grpc.initial_reconnect_backoff_ms", 200),
            ("grpc.max_reconnect_backoff_ms", 2000),
            ("grpc.lb_policy_name", settings.balancer_name),
            *settings.keepalive.options(),
        ]
        if settings.tls.server_name_override:
            options.append(("grpc.ssl_target_name_override", settings.tls.server_name_override))
        if settings.authority:
            options.append(("grpc.default_authority", settings.authority))
        if self._channel:  # calls of other signals may still be on it
            closing = asyncio.create_task(self._channel.close(settings.timeout))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
        address = settings.address()
        packing = grpc.Compression.Gzip if settings.compression == "gzip" else None
        self._in_use = self._credentials.get()
        if self._in_use:
            self._channel = grpc.aio.secure_channel(address, self._in_use, options, packing)
        else:
            self._channel = grpc.aio.insecure_channel(address, options, packing)
        self._calls = {s: self._channel.unary_unary(f"/{grpc_service(s)}/Export") for s in Signal}

    async def stop(self) -> None:
        if self._channel:
            await asyncio.gather(self._channel.close(None), *self._closing)

    async def send(self, batch: Batch) -> Rejected | None:
        if self._credentials.get() is not self._in_use:
            self._connect()
        headers = with_credentials(self._headers, self.context, self.settings.auth)
        headers = {**headers, **self.context.vouched.get(batch.signal, {})}
        try:
            reply = await self._calls[batch.signal](
                batch.encode(),
                metadata=tuple((name.lower(), value) for name, value in headers.items()),
                timeout=self.settings.timeout,
                wait_for_ready=self.settings.wait_for_ready,
            )
        except grpc.aio.AioRpcError as error:
            trailer: Any = error.trailing_metadata().get(STATUS_TRAILER, b"")
            raise grpc_error(error.code().value[0], error.details() or "", trailer) from None
        try:
            return rejected_in(batch.signal, response_class(batch.signal).FromString(reply))
        except DecodeError:
            return Rejected(0, "its reply is not OTLP; is the endpoint right?")
