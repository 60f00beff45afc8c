"""The TCP listener. It stops reading while the pipeline is full, so senders keep their data."""

import asyncio
import contextlib
import itertools
import socket
import time

from racktel.api import BadData, Batch, Receiver, Signal, TryAgain
from racktel.net.address import listening_on
from racktel.net.auth import make_origin
from racktel.net.tls import HANDSHAKE_SECONDS, certificate_name, server_context

from .framing import Framer
from .intake import Intake, Peer
from .settings import SyslogSettings, TcpSettings

MAX_UNFINISHED_BYTES = 128 * 2**20  # over all connections

_READ_BYTES = 2**16
_ACK_SECONDS = 30
_DRAIN_SECONDS = 1


class TcpListener:
    def __init__(
        self, settings: TcpSettings, intake: Intake, receiver: Receiver[SyslogSettings]
    ) -> None:
        self.port = 0
        self._settings = settings
        self._intake = intake
        self._receiver = receiver
        self._stats = receiver.stats
        self._tls = server_context(
            settings.tls, lambda why: self._stats.error("tls", f"a TLS handshake failed: {why}")
        )
        self._server: asyncio.Server | None = None
        self._connections: dict[asyncio.Task[None], asyncio.StreamWriter] = {}
        self._unfinished = 0
        self._stopping = False

    async def start(self) -> None:
        with listening_on(self._settings.listen_address) as (host, port):
            self._server = await asyncio.start_server(
                self._accept,
                host,
                port,
                backlog=4096,
                ssl=self._tls,
                ssl_handshake_timeout=HANDSHAKE_SECONDS if self._tls else None,
            )
        self.port = self._server.sockets[0].getsockname()[1]
        self._receiver.log.info("listening for TCP on %s:%d", host, self.port)

    async def stop(self) -> None:
        """What has been read is queued before the connections' tasks end."""
        self._stopping = True
        if self._server:
            self._server.close()
        for writer in self._connections.values():
            writer.transport.abort()
        for _ in range(2):  # the first cancellation only ends a wait for the pipeline
            if self._connections:
                _, waiting = await asyncio.wait(self._connections, timeout=_DRAIN_SECONDS)
                for task in waiting:
                    task.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._connections) >= self._settings.max_connections or self._stopping:
            self._stats.error("too_many_connections", "closed a connection: `max_connections`")
            writer.transport.abort()
            return
        with contextlib.suppress(OSError):  # senders may be silent for days, or gone
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        task = asyncio.create_task(self._serve(reader, writer))
        self._connections[task] = writer
        task.add_done_callback(self._connections.pop)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ip, port, *_ = writer.get_extra_info("peername") or ("", 0)
        peer = Peer(ip, port, "TCP")
        origin = make_origin(ip, certificate=certificate_name(writer.get_extra_info("peercert")))
        framer, numbers, held = self._framer(), itertools.count(1), 0
        try:
            while True:
                data = b""
                with contextlib.suppress(OSError):
                    data = await reader.read(_READ_BYTES)
                messages = [
                    (next(numbers), m) for m in (framer.feed(data) if data else framer.finish())
                ]
                self._unfinished += framer.held - held
                held = framer.held
                await self._hand_on(
                    self._intake.batch(messages, peer, self._settings.add_attributes, origin)
                )
                if held > _READ_BYTES and self._unfinished > MAX_UNFINISHED_BYTES:
                    detail = f"closed the connection of {ip}: too many messages are unfinished"
                    self._stats.drop("framing", Signal.LOGS, 1, detail)
                    return
                if not data:
                    return
        finally:
            self._unfinished -= held
            writer.close()

    def _framer(self) -> Framer:
        settings, longest = self._receiver.settings, self._settings.max_log_size
        trailer = b"\n" if settings.non_transparent_framing_trailer == "LF" else b"\0"
        return Framer(
            longest, settings.max_octets or longest, trailer, settings.enable_octet_counting
        )

    async def _hand_on(self, batch: Batch) -> None:
        retry, outlet = self._receiver.settings.retry_on_failure, self._receiver.context.outlet
        pause: float = retry.initial_interval
        give_up_at = time.monotonic() + (retry.max_elapsed_time or float("inf"))
        try:
            while retry.enabled and not self._stopping and time.monotonic() < give_up_at:
                try:
                    await outlet.deliver(batch, _ACK_SECONDS)
                    return
                except BadData as error:
                    self._stats.drop("rejected", Signal.LOGS, batch.items, str(error))
                    return
                except TryAgain as error:
                    self._stats.error("refused", f"pausing a sender: {error}")
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, retry.max_interval)
        except asyncio.CancelledError:
            if not self._stopping:
                raise
        outlet.offer(batch)
