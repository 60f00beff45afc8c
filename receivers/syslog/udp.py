"""The UDP listener. It takes all waiting packets at once, so a burst makes few batches."""

import asyncio
import socket
import sys

from racktel.api import RacktelError, Receiver, Signal
from racktel.net.address import LOW_PORT_REMEDY, split_address
from racktel.net.auth import make_origin

from .intake import Intake, Peer
from .settings import SyslogSettings, UdpSettings

_SO_RXQ_OVFL = 40  # each packet then tells how many the kernel has dropped so far
_BUFFER_BYTES = 8 * 2**20  # the kernel cuts this to net.core.rmem_max
_LARGEST_PACKET = 65_535
_PACKETS_A_TURN, _BYTES_A_TURN = 256, 2**17


class UdpListener:
    def __init__(
        self, settings: UdpSettings, intake: Intake, receiver: Receiver[SyslogSettings]
    ) -> None:
        self.port = 0
        self._settings = settings
        self._intake = intake
        self._receiver = receiver
        self._sockets: dict[socket.socket, int] = {}  # and how many packets each has lost

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        host, self.port = split_address(self._settings.listen_address)
        failures = []
        try:
            found = await loop.getaddrinfo(host, self.port, type=socket.SOCK_DGRAM)
        except OSError as error:
            found, failures = [], [error]
        for family, address in dict.fromkeys((one[0], one[4][0]) for one in found):
            try:
                self._listen(family, str(address))
            except OSError as error:
                if family != socket.AF_INET6 or len(found) == 1:  # localhost, without IPv6
                    failures.append(error)
        if failures or not self._sockets:
            cause = failures[0].strerror if failures else "no such address"
            if failures and isinstance(failures[0], PermissionError):
                cause = f"{cause}; {LOW_PORT_REMEDY}"
            raise RacktelError(f"cannot listen on {self._settings.listen_address}: {cause}")
        self._receiver.log.info("listening for UDP on %s:%d", host, self.port)

    def _listen(self, family: int, address: str) -> None:
        listener = socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
            listener.setsockopt(socket.SOL_SOCKET, _SO_RXQ_OVFL, 1)
            listener.bind((address, self.port))
        except OSError:
            listener.close()
            raise
        self.port = listener.getsockname()[1]
        self._sockets[listener] = 0
        asyncio.get_running_loop().add_reader(listener.fileno(), self._receive, listener)

    async def stop(self) -> None:
        for listener in list(self._sockets):
            asyncio.get_running_loop().remove_reader(listener.fileno())
            for _ in range(2 * _BUFFER_BYTES // _BYTES_A_TURN):  # what waits, but no endless flood
                if not self._receive(listener):
                    break
            listener.close()
        self._sockets.clear()

    def _receive(self, listener: socket.socket) -> bool:
        packets: dict[Peer, list[tuple[int, bytes]]] = {}
        lost, size = self._sockets[listener], 0
        for _ in range(_PACKETS_A_TURN):
            try:
                data, notes, _, address = listener.recvmsg(_LARGEST_PACKET, socket.CMSG_SPACE(4))
            except OSError:
                break
            packets.setdefault(Peer(address[0], address[1], "UDP"), []).append((0, data))
            if notes:
                lost = int.from_bytes(notes[0][2], sys.byteorder)
            if (size := size + len(data)) > _BYTES_A_TURN:
                break
        if newly_lost := (lost - self._sockets[listener]) % 2**32:
            self._sockets[listener] = lost
            advice = "packets came too fast; raise net.core.rmem_max, or send over TCP"
            self._receiver.stats.drop("socket_full", Signal.LOGS, newly_lost, advice)
        for peer, own in packets.items():
            batch = self._intake.batch(
                own, peer, self._settings.add_attributes, make_origin(peer.ip)
            )
            self._receiver.context.outlet.offer(batch)
        return bool(packets)
