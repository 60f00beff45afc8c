"""The `jaeger` receiver."""

from typing import Any, ClassVar

from racktel.api import (
    BadData,
    Batch,
    ByteSize,
    Context,
    IntakeSettings,
    Receiver,
    Settings,
    Signal,
    setting,
    unhonoured,
)
from racktel.formats.spans.jaeger import from_thrift_body, from_thrift_packet
from racktel.net.address import split_address
from racktel.net.auth import make_origin
from racktel.net.datagrams import DatagramListener

from ..otlp.settings import GrpcSettings
from .http import SpanListener

_THRIFT_TYPES = "application/x-thrift", "application/vnd.apache.thrift.binary"


class JaegerGrpcSettings(GrpcSettings):
    endpoint: str = setting("Address to listen on.", default="localhost:14250")


class JaegerHttpSettings(IntakeSettings):
    endpoint: str = setting("Address to listen on.", default="localhost:14268")


class ThriftCompactSettings(Settings):
    endpoint: str = setting("Address to listen on.", default="localhost:6831")
    max_packet_size: ByteSize = setting("A larger one is dropped.", default=ByteSize(65_000))
    socket_buffer_size: ByteSize = setting("Where packets wait; 0 is 8MiB.", default=ByteSize(0))
    queue_size: int = unhonoured("packets wait in the socket's buffer", default=1000)
    workers: int = unhonoured("packets are read in turn", default=10)

    def check(self) -> None:
        split_address(self.endpoint)


class ThriftBinarySettings(ThriftCompactSettings):
    endpoint: str = setting("Address to listen on.", default="localhost:6832")


class JaegerProtocols(Settings):
    grpc: JaegerGrpcSettings | None = setting("On if the key is there.", default=None)
    thrift_http: JaegerHttpSettings | None = setting("The same.", default=None)
    thrift_compact: ThriftCompactSettings | None = setting("The same; UDP.", default=None)
    thrift_binary: ThriftBinarySettings | None = setting("The same; UDP.", default=None)

    def check(self) -> None:
        if not any(vars(self).values()):
            raise ValueError(f"name at least one of: {', '.join(vars(self))}")


class JaegerSettings(Settings):
    protocols: JaegerProtocols = setting("What to listen for.")


class _AgentServer:
    """UDP has no reply, so what cannot be kept is a counted drop."""

    def __init__(self, settings: ThriftCompactSettings, receiver: Receiver[Any]) -> None:
        self._settings = settings
        self._receiver = receiver
        self._is_compact = not isinstance(settings, ThriftBinarySettings)
        self._listener = DatagramListener(
            self._take, receiver.stats, Signal.TRACES, settings.socket_buffer_size
        )

    async def start(self) -> None:
        await self._listener.listen(self._settings.endpoint)
        self._receiver.log.info(
            "listening for UDP on %s:%d", self._listener.host, self._listener.port
        )

    async def stop(self) -> None:
        self._listener.close()

    def _take(self, ip: str, _port: int, packets: list[bytes]) -> None:
        for packet in packets:
            try:
                if len(packet) > self._settings.max_packet_size:
                    raise BadData("a packet is larger than `max_packet_size`")
                request = from_thrift_packet(packet, self._is_compact)
                batch = Batch.decode(Signal.TRACES, request, make_origin(ip))
            except BadData as error:
                self._receiver.stats.drop("malformed", Signal.TRACES, 1, str(error), sender=ip)
            else:
                self._receiver.context.outlet.offer(batch)


class JaegerReceiver(Receiver[JaegerSettings]):
    """Takes Jaeger's spans: over gRPC, and as Thrift over HTTP or UDP."""

    signals: ClassVar[frozenset[Signal]] = frozenset({Signal.TRACES})

    def __init__(self, settings: JaegerSettings, context: Context) -> None:
        super().__init__(settings, context)
        protocols = settings.protocols
        agents = filter(None, (protocols.thrift_compact, protocols.thrift_binary))
        self._servers: list[Any] = [_AgentServer(one, self) for one in agents]
        if protocols.thrift_http:
            formats = {"/api/traces": dict.fromkeys(_THRIFT_TYPES, from_thrift_body)}
            self._servers.append(SpanListener(protocols.thrift_http, formats, self))
        if protocols.grpc:
            from .jaeger_grpc import JaegerGrpcServer  # grpcio is heavy

            self._servers.append(JaegerGrpcServer(protocols.grpc, self))

    async def start(self) -> None:
        for server in self._servers:
            await server.start()

    async def stop(self) -> None:
        for server in self._servers:
            await server.stop()
