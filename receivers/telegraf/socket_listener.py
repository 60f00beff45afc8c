"""The `socket_listener` receiver."""

import asyncio
import contextlib
import os
import re
import socket
import stat
import time
from typing import Any, ClassVar

from racktel.api import (
    BadData,
    Batch,
    ByteSize,
    Context,
    Duration,
    RacktelError,
    Receiver,
    Resource,
    Signal,
    TryAgain,
    setting,
)
from racktel.component.budget import Claim
from racktel.formats.influx.parser import LineConverter
from racktel.model.logs import LogRecord, log_batch
from racktel.model.resource import HOST, local_host_name
from racktel.net.acceptor import Accepted, Acceptor, Phase
from racktel.net.address import split_address
from racktel.net.auth import make_origin
from racktel.net.datagrams import DatagramListener
from racktel.net.tls import ServerTls, certificate_name, server_context

from .formats import DataFormat

MAX_LINE_BYTES = 2**16

_ADDRESS = re.compile(r"(tcp|udp|unix|unixgram)[46]?://(.+)")
_ACK_SECONDS = 30
_COST_PER_BYTE = 30


class SocketListenerSettings(DataFormat):
    service_address: str = setting(
        "tcp://HOST:PORT, udp://HOST:PORT, unix://PATH or unixgram://PATH.",
        default="tcp://localhost:8094",
    )
    socket_mode: str = setting("A Unix socket's permissions, such as 660.", default="")
    max_connections: int = setting("The most open connections.", default=1000)
    read_timeout: Duration = setting("Close one that is silent so long.", default=Duration(0))
    read_buffer_size: ByteSize = setting("Where packets wait; 0 is 8MiB.", default=ByteSize(0))
    tls: ServerTls = setting("For TCP; on once it has a certificate.", default=ServerTls())

    def check(self) -> None:
        super().check()
        scheme, address = self.place()
        if not scheme.startswith("unix"):
            split_address(address)
        if not re.fullmatch("(0?[0-7]{3})?", self.socket_mode) or self.max_connections < 1:
            raise ValueError("`socket_mode` has three octal digits; `max_connections` is above 0")
        if self.tls.enabled and scheme != "tcp":
            raise ValueError("`tls` needs tcp://")

    def place(self) -> tuple[str, str]:
        if not (found := _ADDRESS.fullmatch(self.service_address)):
            raise ValueError("`service_address` starts with tcp://, udp://, unix:// or unixgram://")
        return found[1], found[2]


class SocketListenerReceiver(Receiver[SocketListenerSettings]):
    """Takes lines in one of Telegraf's formats. Numbers become metrics; a string `value`, a log.

    Nothing is acknowledged. While the pipeline is full, connected senders are made to wait.
    """

    signals: ClassVar[frozenset[Signal]] = frozenset({Signal.METRICS, Signal.LOGS})

    def __init__(self, settings: SocketListenerSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._signal = Signal.LOGS if settings.is_text else Signal.METRICS
        self._converter = LineConverter(self.id)
        self._datagrams = DatagramListener(
            self._take_packets, self.stats, self._signal, settings.read_buffer_size
        )
        tls = server_context(settings.tls, lambda why: self.stats.error("tls", why))
        self._acceptor = Acceptor(self._protocol, self.stats, tls, settings.max_connections)
        self._unix: asyncio.Server | None = None
        self._readers: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        if not self.context.outlet.accepts(self._signal):
            raise RacktelError(f"{self.id} gives {self._signal}, and is in no such pipeline")
        scheme, address = self.settings.place()
        if scheme == "tcp":
            await self._acceptor.listen(address)
        elif scheme == "udp":
            await self._datagrams.listen(address)
        else:
            try:
                await self._listen_at_path(scheme, address)
            except OSError as error:
                raise RacktelError(f"cannot listen on {address}: {error.strerror}") from None
        self.log.info("listening on %s", self.settings.service_address)

    async def stop(self) -> None:
        self._acceptor.close()
        self._datagrams.close()
        if self._unix:
            self._unix.close()
        for task in self._readers:
            task.cancel()
        await asyncio.gather(*self._readers, return_exceptions=True)

    async def _listen_at_path(self, scheme: str, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISSOCK(os.lstat(path).st_mode):  # left by the last run
                os.remove(path)
        if scheme == "unixgram":
            self._datagrams.bind(socket.AF_UNIX, path)
        else:
            loop = asyncio.get_running_loop()
            self._unix = await loop.create_unix_server(lambda: self._protocol(None), path)
        if self.settings.socket_mode:
            os.chmod(path, int(self.settings.socket_mode, 8))

    def _protocol(self, connection: Accepted | None) -> asyncio.BaseProtocol:
        def connected(reader: asyncio.StreamReader, writer: Any) -> None:
            if connection:
                connection.transport = writer.transport
            elif len(self._readers) >= self.settings.max_connections:
                self.stats.error("too_many_connections", "closed a connection: `max_connections`")
                writer.transport.abort()
                return
            task = asyncio.create_task(self._serve(reader, writer, connection))
            self._readers.add(task)
            task.add_done_callback(self._readers.discard)

        return asyncio.StreamReaderProtocol(asyncio.StreamReader(MAX_LINE_BYTES), connected)

    async def _serve(
        self, reader: asyncio.StreamReader, writer: Any, connection: Accepted | None
    ) -> None:
        peer = connection.peer if connection else ""
        origin = make_origin(peer, certificate=certificate_name(writer.get_extra_info("peercert")))
        rest, is_skipping = b"", False
        try:
            while True:
                async with asyncio.timeout(self.settings.read_timeout or None):
                    data = await reader.read(MAX_LINE_BYTES)
                *lines, rest = (rest + (data or b"\n")).split(b"\n")
                if is_skipping and lines:
                    lines, is_skipping = lines[1:], False
                if len(rest) > MAX_LINE_BYTES:
                    lines += [] if is_skipping else [rest]  # to be counted, once
                    rest, is_skipping = b"", True
                await self._hand_on(lines, origin)
                if connection:
                    connection.enter(Phase.IDLE)
                if not data:
                    return
        except OSError as error:  # an unfinished line may lack digits
            if rest:
                self.stats.drop("cut_short", self._signal, 1, str(error), sender=peer)
        finally:
            writer.transport.abort()
            if connection:
                connection.forget()

    async def _hand_on(self, lines: list[bytes], origin: dict[str, str]) -> None:
        peer, batch = origin.get("client.address", ""), None
        while True:
            try:
                with Claim(peer) as claim:
                    claim.charge(_COST_PER_BYTE * sum(map(len, lines)))
                    await claim.turn()
                    batch = batch or self._batch(lines, origin)
                    await self.context.outlet.deliver(batch, _ACK_SECONDS)
                return
            except BadData as error:
                self.stats.drop("rejected", self._signal, len(lines), str(error), sender=peer)
                return
            except TryAgain as error:
                self.stats.error("refused", f"pausing a sender: {error}")
                await self._pause(error.retry_after or 1, batch)

    async def _pause(self, seconds: float, waiting: Batch | None) -> None:
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            if waiting:
                self.context.outlet.offer(waiting)
            raise

    def _take_packets(self, ip: str, _port: int, packets: list[bytes]) -> None:
        self.context.outlet.offer(self._batch(packets, make_origin(ip)))

    def _batch(self, messages: list[bytes], origin: dict[str, str]) -> Batch:
        settings, now_ns = self.settings, time.time_ns()
        problems = ["a line is too long" for one in messages if len(one) > MAX_LINE_BYTES]
        messages = [one for one in messages if len(one) <= MAX_LINE_BYTES and one.strip()]
        if settings.is_text:
            own, name = (
                Resource.of({HOST: local_host_name()}),
                settings.measurement("socket_listener"),
            )
            tags = tuple(settings.tags.items())
            texts = (one.decode(errors="replace").strip() for one in messages)
            records = ((own, LogRecord(text, now_ns, attributes=tags)) for text in texts)
            batch = log_batch(name, records, now_ns, origin)
        else:
            lines = []
            # Values that arrive together keep their order in time, so that none hides another.
            for at, message in enumerate(messages):
                good, errors = settings.parse(message, "socket_listener", now_ns + at, {})
                lines += good
                problems += errors
            batch = self._converter.batch(lines, origin)
        if problems:
            sender = origin.get("client.address", "")
            self.stats.drop("malformed", self._signal, len(problems), problems[0], sender=sender)
        return batch
