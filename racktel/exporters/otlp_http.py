"""The `otlp_http` exporter."""

import asyncio
from typing import Literal

from google.protobuf.message import DecodeError

from racktel.api import (
    AuthSettings,
    BadData,
    Batch,
    ByteSize,
    ClientTls,
    ConfigError,
    Context,
    Duration,
    Exporter,
    HttpClient,
    PushSettings,
    Rejected,
    Secret,
    Signal,
    setting,
    unhonoured,
    with_credentials,
)
from racktel.model.otlp_json import parse_json, to_json
from racktel.model.schema import response_class
from racktel.net.address import parse_url
from racktel.net.compression import compress
from racktel.net.http_client import header_values
from racktel.net.otlp_status import http_error, rejected_in

_CONNECTIONS = "each signal has at most `sending_queue.num_consumers` connections to an endpoint"
_BUFFERS = "buffers grow and shrink by themselves"
_HTTP_1 = "HTTP/1.1 is spoken"


class OtlpHttpSettings(PushSettings):
    endpoint: str = setting("Base URL; `/v1/<signal>` is added.", default="")
    metrics_endpoint: str = setting("The whole URL for metrics.", default="")
    logs_endpoint: str = setting("The whole URL for logs.", default="")
    traces_endpoint: str = setting("The whole URL for traces.", default="")
    headers: dict[str, Secret] = setting("Sent with every request.", default={})
    compression: Literal["gzip", "zstd", "zlib", "deflate", "none"] = setting(
        "zstd costs a seventh of gzip's CPU, but not every backend takes it.", default="gzip"
    )
    encoding: Literal["proto", "json"] = setting("The form of the body.", default="proto")
    tls: ClientTls = setting("For `https` endpoints.", default=ClientTls())
    auth: AuthSettings = setting("How to log in.", default=AuthSettings())
    proxy_url: Secret = setting("An HTTP proxy to go through.", default=Secret())
    idle_conn_timeout: Duration = setting(
        "Close a connection unused this long.", default=Duration(90)
    )
    disable_keep_alives: bool = setting("Use a new connection for each request.", default=False)
    compression_params: dict[str, int] = unhonoured("the level of compression is fixed", default={})
    max_idle_conns: int = unhonoured(_CONNECTIONS, default=0)
    max_idle_conns_per_host: int = unhonoured(_CONNECTIONS, default=0)
    max_conns_per_host: int = unhonoured(_CONNECTIONS, default=0, unless=[0])
    read_buffer_size: ByteSize = unhonoured(_BUFFERS, default=ByteSize(0), unless=[0])
    write_buffer_size: ByteSize = unhonoured(_BUFFERS, default=ByteSize(0), unless=[0])
    force_attempt_http2: bool = unhonoured(_HTTP_1, default=False, unless=[False])
    http2_read_idle_timeout: Duration = unhonoured(_HTTP_1, default=Duration(0), unless=[0])
    http2_ping_timeout: Duration = unhonoured(_HTTP_1, default=Duration(0), unless=[0])

    def url(self, signal: Signal) -> str:
        base = self.endpoint.strip().rstrip("/")
        return self._whole_url(signal) or (self.endpoint and f"{base}/v1/{signal}")

    def _whole_url(self, signal: Signal) -> str:
        return {
            Signal.METRICS: self.metrics_endpoint,
            Signal.LOGS: self.logs_endpoint,
            Signal.TRACES: self.traces_endpoint,
        }[signal].strip()

    def check(self) -> None:
        super().check()
        header_values(self.headers)
        for signal in Signal if len(self.endpoints) > 1 else ():
            if self._whole_url(signal):
                raise ValueError(f"`{signal}_endpoint` cannot be combined with `endpoints`")
        urls = [url for signal in Signal if (url := self.url(signal))]
        if not urls:
            raise ValueError("`endpoint` is required, such as http://collector:4318")
        for url in urls:
            parts = parse_url(url)
            if parts.scheme == "http" and self.tls.has_certificate and not self.tls.insecure:
                raise ValueError("a client certificate needs an https:// endpoint")
            if parts.username and self.auth.authenticator:
                raise ValueError("give a login in the URL or `auth`, not both")
        if self.proxy_url:
            parse_url(self.proxy_url.reveal())


class OtlpHttpExporter(Exporter[OtlpHttpSettings]):
    """Sends OTLP over HTTP. With zstd, this is how racktel's tiers talk to each other."""

    default_consumers = 10

    def __init__(self, settings: OtlpHttpSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.reads_items = settings.encoding == "json"
        self._client = HttpClient(
            settings.tls,
            proxy=settings.proxy_url.reveal(),
            keepalive=0 if settings.disable_keep_alives else settings.idle_conn_timeout or 86400,
        )
        self._headers = header_values(settings.headers)
        is_json = settings.encoding == "json"
        self._headers["Content-Type"] = "application/json" if is_json else "application/x-protobuf"
        if settings.compression != "none":
            self._headers["Content-Encoding"] = settings.compression

    def check_signal(self, signal: Signal) -> None:
        if not self.settings.url(signal):
            raise ConfigError(f"exporters.{self.id}: set `endpoint` or `{signal}_endpoint`")

    async def stop(self) -> None:
        await self._client.close()

    async def send(self, batch: Batch) -> Rejected | None:
        settings = self.settings
        if settings.encoding == "json":  # seconds for a large batch, so not on the event loop
            body = await asyncio.to_thread(to_json, batch.message())
        else:
            body = batch.encode()
        body = compress(settings.compression, body)
        headers = with_credentials(self._headers, self.context, settings.auth)
        headers = {**headers, **self.context.vouched.get(batch.signal, {})}
        reply = await self._client.request("POST", settings.url(batch.signal), headers, body)
        if not 200 <= reply.status < 300:
            raise http_error(reply.status, reply.body, reply.retry_after)
        if not reply.body:
            return None
        kind = response_class(batch.signal)
        try:
            is_json = "json" in reply.headers.get("Content-Type", "")
            response = parse_json(reply.body, kind) if is_json else kind.FromString(reply.body)
        except (BadData, DecodeError):
            return Rejected(0, "its reply is not OTLP; is the endpoint right?")
        return rejected_in(batch.signal, response)
