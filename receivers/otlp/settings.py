"""The OTLP receiver's settings, under the Collector's keys."""

from typing import Literal

from racktel.api import ByteSize, Duration, IntakeSettings, Settings, setting, unhonoured
from racktel.net.grpc_options import ServerKeepalive, check_grpc_tls
from racktel.net.http_server import EndpointSettings

_ANY_FAMILY = "it listens on each address that `endpoint` has, IPv4 or IPv6"


class GrpcSettings(EndpointSettings):
    endpoint: str = setting("Address to listen on.", default="localhost:4317")
    max_recv_msg_size_mib: int = setting("The largest request, once decompressed.", default=16)
    max_concurrent_streams: int = setting("Calls at once on one connection.", default=100)
    max_in_flight_bytes: ByteSize = setting(
        "Past this many bytes of unanswered requests, senders are told to retry.",
        default=ByteSize(128 * 2**20),
    )
    ack_timeout: Duration = setting(
        "How long a sender waits for its data to be safe; less if its deadline is nearer.",
        default=Duration(8),
    )
    include_metadata: bool = setting(
        "Let processors read request metadata, as `metadata.<name>`.", default=False
    )
    keepalive: ServerKeepalive = setting("Idle and dead connections.", default=ServerKeepalive())
    transport: Literal["tcp", "tcp4", "tcp6"] = unhonoured(
        _ANY_FAMILY, default="tcp", unless=["tcp"]
    )
    read_buffer_size: ByteSize = unhonoured("grpcio sizes its own buffers", default=ByteSize(0))
    write_buffer_size: ByteSize = unhonoured("grpcio sizes its own buffers", default=ByteSize(0))

    def check(self) -> None:
        super().check()
        check_grpc_tls(self.tls)
        if not 0 < self.max_recv_msg_size_mib < 2048 or self.max_concurrent_streams < 1:
            raise ValueError("`max_recv_msg_size_mib` is 1 to 2047; streams are at least 1")


class HttpSettings(IntakeSettings):
    endpoint: str = setting("Address to listen on.", default="localhost:4318")
    metrics_url_path: str = setting("Where metrics are posted.", default="/v1/metrics")
    logs_url_path: str = setting("Where logs are posted.", default="/v1/logs")
    traces_url_path: str = setting("Where traces are posted.", default="/v1/traces")
    transport: Literal["tcp", "tcp4", "tcp6"] = unhonoured(
        _ANY_FAMILY, default="tcp", unless=["tcp"]
    )


class Protocols(Settings):
    grpc: GrpcSettings | None = setting("OTLP/gRPC; on if the key is there.", default=None)
    http: HttpSettings | None = setting("OTLP/HTTP; on if the key is there.", default=None)


class OtlpSettings(Settings):
    protocols: Protocols = setting("`grpc`, `http` or both.")

    def check(self) -> None:
        if not (self.protocols.grpc or self.protocols.http):
            raise ValueError("`protocols` needs `grpc:`, `http:` or both")
