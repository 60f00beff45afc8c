"""OTLP/gRPC. Requests stay bytes: grpcio is given no deserialiser."""

from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc

from racktel.component import Receiver
from racktel.errors import BadData, RacktelError, TryAgain
from racktel.model.batch import Batch
from racktel.model.schema import grpc_service
from racktel.model.signal import Signal
from racktel.net.address import join_address, split_address
from racktel.net.otlp_status import STATUS_TRAILER, response_for, status_for

from .settings import GrpcSettings

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_SHARE_OF_DEADLINE = 0.8  # the refusal must still get back in time
_SHUTDOWN_SECONDS = 5


class OtlpGrpcServer:
    def __init__(self, settings: GrpcSettings, receiver: Receiver[Any]) -> None:
        self.port = 0
        self._settings = settings
        self._receiver = receiver
        self._outlet = receiver.context.outlet
        self._server: grpc.aio.Server | None = None
        self._in_flight = 0

    async def start(self) -> None:
        settings = self._settings
        server = grpc.aio.server(
            options=[
                ("grpc.max_receive_message_length", settings.max_recv_msg_size_mib * 2**20),
                ("grpc.max_concurrent_streams", settings.max_concurrent_streams),
                ("grpc.so_reuseport", 0),  # or a second collector would silently take half
            ]
        )
        for signal in filter(self._outlet.accepts, Signal):
            export: Any = grpc.unary_unary_rpc_method_handler(partial(self._export, signal))
            handler = grpc.method_handlers_generic_handler(grpc_service(signal), {"Export": export})
            server.add_generic_rpc_handlers([handler])
        host, port = split_address(settings.endpoint)
        try:
            self.port = server.add_insecure_port(join_address(host, port))
        except RuntimeError:
            cause = "the address is in use, or not one of this machine's"
            raise RacktelError(f"cannot listen on {settings.endpoint}: {cause}") from None
        self._server = server
        await server.start()
        self._receiver.log.info("listening for gRPC on %s:%d", host, self.port)

    async def stop(self) -> None:
        if self._server:
            await self._server.stop(_SHUTDOWN_SECONDS)

    async def _export(self, signal: Signal, request: bytes, call: Any) -> bytes:
        timeout: float = self._settings.ack_timeout
        if (remaining := call.time_remaining()) is not None:
            timeout = min(timeout, remaining * _SHARE_OF_DEADLINE)
        address = unquote(call.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
        self._in_flight += len(request)
        try:
            if len(request) < self._in_flight > self._settings.max_in_flight_bytes:
                raise TryAgain("too much data is in flight", 1)
            batch = Batch.decode(signal, request, {"client.address": address})
            rejected = await self._outlet.deliver(batch, timeout)
        except (BadData, TryAgain) as error:
            reason = "refused" if isinstance(error, TryAgain) else "bad_request"
            self._receiver.stats.error(reason, f"{signal} from {address}: {error}")
            _, status = status_for(error)
            call.set_code(_CODES[status.code])
            call.set_details(status.message)
            call.set_trailing_metadata([(STATUS_TRAILER, status.SerializeToString())])
            return b""
        finally:
            self._in_flight -= len(request)
        reply: bytes = response_for(signal, rejected).SerializeToString()
        return reply
