"""The `otlp_grpc` exporter."""

from pathlib import Path
from typing import Any, Literal

import grpc
from google.protobuf.message import DecodeError

from racktel.component import Context, Rejected
from racktel.config.settings import Duration, Secret, setting
from racktel.delivery.exporter import Exporter, PushSettings
from racktel.errors import ConfigError
from racktel.model.batch import Batch
from racktel.model.schema import grpc_service, response_class
from racktel.model.signal import Signal
from racktel.net.address import join_address, split_address
from racktel.net.http_client import USER_AGENT, header_values
from racktel.net.otlp_status import STATUS_TRAILER, grpc_error, rejected_in
from racktel.net.tls import ClientTls


class OtlpGrpcSettings(PushSettings):
    endpoint: str = setting("host:port; `http://` in front means plain text.", default="")
    timeout: Duration = setting("The limit for one attempt.", default=Duration(10))
    headers: dict[str, Secret] = setting("Sent as metadata with every request.", default={})
    compression: Literal["gzip", "none"] = setting("How requests are packed.", default="gzip")
    tls: ClientTls = setting("On unless `insecure` is set.", default=ClientTls())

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
        if not all(value.isascii() for value in header_values(self.headers).values()):
            raise ValueError("gRPC allows only ASCII in `headers`")
        if self.tls.insecure_skip_verify:
            raise ValueError("grpcio cannot skip verification; set tls.ca_file, or use otlp_http")


class OtlpGrpcExporter(Exporter[OtlpGrpcSettings]):
    """Sends OTLP over gRPC."""

    def __init__(self, settings: OtlpGrpcSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._metadata = tuple((k.lower(), v) for k, v in header_values(settings.headers).items())
        self._credentials = self._read_credentials()
        self._channel: grpc.aio.Channel | None = None
        self._calls: dict[Signal, Any] = {}

    def _read_credentials(self) -> grpc.ChannelCredentials | None:
        tls, scheme = self.settings.tls, self.settings.endpoint.strip().rpartition("://")[0]
        if scheme == "http" or (tls.insecure and scheme != "https"):
            return None
        try:
            files = (tls.ca_file, tls.key_file, tls.cert_file)
            return grpc.ssl_channel_credentials(
                *(Path(f).read_bytes() if f else None for f in files)
            )
        except OSError as error:
            raise ConfigError(f"tls: cannot read {error.filename}: {error.strerror}") from None

    async def start(self) -> None:
        options = [
            ("grpc.primary_user_agent", USER_AGENT),
            ("grpc.enable_retries", 0),
            ("grpc.enable_http_proxy", 0),
            # The engine decides when to retry; grpcio's own pauses would grow to two minutes.
            ("grpc.initial_reconnect_backoff_ms", 200),
            ("grpc.max_reconnect_backoff_ms", 2000),
        ]
        address = self.settings.address()
        packing = grpc.Compression.Gzip if self.settings.compression == "gzip" else None
        if self._credentials:
            self._channel = grpc.aio.secure_channel(address, self._credentials, options, packing)
        else:
            self._channel = grpc.aio.insecure_channel(address, options, packing)
        self._calls = {s: self._channel.unary_unary(f"/{grpc_service(s)}/Export") for s in Signal}

    async def stop(self) -> None:
        if self._channel:
            await self._channel.close(None)

    async def send(self, batch: Batch) -> Rejected | None:
        try:
            reply = await self._calls[batch.signal](
                batch.encode(), metadata=self._metadata, timeout=self.settings.timeout
            )
        except grpc.aio.AioRpcError as error:
            trailer: Any = error.trailing_metadata().get(STATUS_TRAILER, b"")
            raise grpc_error(error.code().value[0], error.details() or "", trailer) from None
        try:
            return rejected_in(batch.signal, response_class(batch.signal).FromString(reply))
        except DecodeError:
            return Rejected(0, "its reply is not OTLP; is the endpoint right?")
