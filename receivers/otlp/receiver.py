"""The `otlp` receiver."""

from typing import Protocol

from racktel.api import Context, Receiver

from .http import OtlpHttpServer
from .settings import OtlpSettings


class _Server(Protocol):
    @property
    def port(self) -> int: ...
    async def start(self) -> None: ...
    async def stop(self) -> None: ...


class OtlpReceiver(Receiver[OtlpSettings]):
    """Takes metrics, logs and traces over OTLP: gRPC, and HTTP with protobuf or JSON."""

    def __init__(self, settings: OtlpSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.servers: dict[str, _Server] = {}
        if settings.protocols.http:
            self.servers["http"] = OtlpHttpServer(settings.protocols.http, self)
        if settings.protocols.grpc:
            from .grpc import OtlpGrpcServer  # grpcio is heavy, and many tiers never need it

            self.servers["grpc"] = OtlpGrpcServer(settings.protocols.grpc, self)

    async def start(self) -> None:
        for server in self.servers.values():
            await server.start()

    async def stop(self) -> None:
        for server in self.servers.values():
            await server.stop()
