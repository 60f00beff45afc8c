"""The TCP listener. It stops reading while the pipeline is full, so senders keep their data."""

import asyncio
import contextlib
import itertools
import socket
import time
from functools import partial

from racktel.api import BadData, Batch, Receiver, Signal, TryAgain, peer_of
from racktel.component.budget import BUDGET
from racktel.net.acceptor import Accepted, Acceptor, Phase
from racktel.net.auth import make_origin
from racktel.net.tls import certificate_name, server_context
from racktel.system.turns import take_turn

from .framing import Framer
from .intake import Intake, Peer
from .settings import SyslogSettings, TcpSettings
from .stream import Stream

MAX_UNFINISHED_BYTES = 128 * 2**20  # over all connections

_LONG_MESSAGE = 2**13
_MESSAGES_PER_TURN = 1000
_COST_PER_BYTE = 50  # of the shortest messages, once parsed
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
        self._acceptor = Acceptor(
            lambda connection: Stream(partial(self._accept, connection)),
            self._stats,
            self._tls,
            settings.max_connections,
        )
        self._connections: dict[asyncio.Task[None], Accepted] = {}
        self._unfinished = 0
        self._stopping = False

    async def start(self) -> None:
        host, self.port = await self._acceptor.listen(self._settings.listen_address)
        self._receiver.log.info("listening for TCP on %s:%d", host, self.port)

    async def stop(self) -> None:
        """What has been read is queued before the connections' tasks end."""
        self._stopping = True
        self._acceptor.close()
        for connection in self._connections.values():
            connection.close()
        for _ in range(2):  # the first cancellation only ends a wait for the pipeline
            if self._connections:
                _, waiting = await asyncio.wait(self._connections, timeout=_DRAIN_SECONDS)
                for task in waiting:
                    task.cancel()

    def _accept(self, connection: Accepted, stream: Stream) -> None:
        connection.transport = stream.transport
        if self._stopping:
            connection.close()
            return
        with contextlib.suppress(OSError):  # senders may be silent for days, or gone
            own = stream.transport.get_extra_info("socket")
            own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        task = asyncio.create_task(self._serve(connection, stream))
        self._connections[task] = connection
        task.add_done_callback(self._connections.pop)

    async def _serve(self, connection: Accepted, stream: Stream) -> None:
        about = stream.transport.get_extra_info
        ip, port, *_ = about("peername") or ("", 0)
        peer, add_peer = Peer(ip, port, "TCP"), self._settings.add_attributes
        origin = make_origin(ip, certificate=certificate_name(about("peercert")))
        framer, numbers, held = self._framer(), itertools.count(1), 0
        try:
            while True:
                data = await stream.read()
                if connection.phase is not Phase.STRANGER:
                    connection.enter(Phase.BUSY)
                await take_turn(ip, len(data) * _COST_PER_BYTE)
                framed = list(framer.feed(data) if data else framer.finish())
                self._unfinished += framer.held - held
                held = framer.held
                if framed:  # bytes that never end in a message leave it a stranger
                    connection.enter(Phase.BUSY)
                for first in range(0, len(framed), _MESSAGES_PER_TURN):
                    if first:
                        await take_turn(ip, len(data) * _COST_PER_BYTE)
                    messages = [(next(numbers), m) for m in framed[first:][:_MESSAGES_PER_TURN]]
                    await self._hand_on(self._intake.batch(messages, peer, add_peer, origin))
                if held > _LONG_MESSAGE and self._is_over_share(held):
                    detail = f"closed the connection of {ip}: too many messages are unfinished"
                    self._stats.drop("framing", Signal.LOGS, 1, detail, ip)
                    return
                if not data:
                    return
                if connection.phase is Phase.BUSY:
                    connection.enter(Phase.RECEIVING if held else Phase.IDLE)
        finally:
            self._unfinished -= held
            connection.forget()
            stream.transport.close()

    def _is_over_share(self, held: int) -> bool:
        """They are not charged to the budget, so they get little once memory is short."""
        most = min(MAX_UNFINISHED_BYTES, BUDGET.pool.capacity // (32 if BUDGET.is_short else 8))
        return self._unfinished > most and held > most // len(self._connections)

    def _framer(self) -> Framer:
        settings, longest = self._receiver.settings, self._settings.max_log_size
        trailer = b"\n" if settings.non_transparent_framing_trailer == "LF" else b"\0"
        return Framer(
            longest, settings.max_octets or longest, trailer, settings.enable_octet_counting
        )

    async def _hand_on(self, batch: Batch) -> None:
        retry, outlet = self._receiver.settings.retry_on_failure, self._receiver.context.outlet
        pause: float = retry.initial_interval
        peer = peer_of(batch.origin)
        give_up_at = time.monotonic() + (retry.max_elapsed_time or float("inf"))
        try:
            while retry.enabled and not self._stopping and time.monotonic() < give_up_at:
                try:
                    await outlet.deliver(batch, _ACK_SECONDS)
                    return
                except BadData as error:
                    self._stats.drop("rejected", Signal.LOGS, batch.items, str(error), peer)
                    return
                except TryAgain as error:
                    self._stats.refuse("refused", peer, f"pausing a sender: {error}")
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, retry.max_interval)
        except asyncio.CancelledError:
            if not self._stopping:
                raise
        outlet.offer(batch)
