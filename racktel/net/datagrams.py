"""Listens for UDP. It takes waiting packets together, so that a burst makes few batches."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Callable

from racktel.component.stats import Stats
from racktel.errors import RacktelError
from racktel.model.signal import Signal
from racktel.net.address import LOW_PORT_REMEDY, split_address

LARGEST_PACKET = 65_535

_SO_RXQ_OVFL = 40  # each packet then tells how many the kernel has dropped so far
_BUFFER_BYTES = 8 * 2**20  # the kernel cuts this to net.core.rmem_max
_PACKETS_A_TURN, _BYTES_A_TURN = 256, 2**17


class DatagramListener:
    """`take` gets one sender's address, port and packets. A lost one counts as one item."""

    def __init__(
        self,
        take: Callable[[str, int, list[bytes]], None],
        stats: Stats,
        signal: Signal,
        buffer_bytes: int = 0,
    ) -> None:
        self.host, self.port = "", 0
        self._take = take
        self._stats = stats
        self._signal = signal
        self._buffer_bytes = min(buffer_bytes, 2**30) or _BUFFER_BYTES
        self._sockets: dict[socket.socket, int] = {}  # and how many packets each has lost

    async def listen(self, endpoint: str) -> None:
        self.host, self.port = split_address(endpoint)
        failures = []
        try:
            loop = asyncio.get_running_loop()
            found = await loop.getaddrinfo(self.host, self.port, type=socket.SOCK_DGRAM)
        except OSError as error:
            found, failures = [], [error]
        for family, address in dict.fromkeys((one[0], one[4][0]) for one in found):
            try:
                self.port = self.bind(family, (str(address), self.port)).getsockname()[1]
            except OSError as error:
                if family != socket.AF_INET6 or len(found) == 1:  # localhost, without IPv6
                    failures.append(error)
        if failures or not self._sockets:
            cause = failures[0].strerror if failures else "no such address"
            if failures and isinstance(failures[0], PermissionError):
                cause = f"{cause}; {LOW_PORT_REMEDY}"
            raise RacktelError(f"cannot listen on {endpoint}: {cause}")

    def bind(self, family: int, address: str | tuple[str, int]) -> socket.socket:
        listener = socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(listener)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, self._buffer_bytes)
            listener.setsockopt(socket.SOL_SOCKET, _SO_RXQ_OVFL, 1)
            listener.bind(address)
            on_failure.pop_all()
        self._sockets[listener] = 0
        asyncio.get_running_loop().add_reader(listener.fileno(), self._receive, listener)
        return listener

    def close(self) -> None:
        for listener in list(self._sockets):
            asyncio.get_running_loop().remove_reader(listener.fileno())
            for _ in range(2 * _BUFFER_BYTES // _BYTES_A_TURN):  # what waits, but no endless flood
                if not self._receive(listener):
                    break
            listener.close()
        self._sockets.clear()

    def _receive(self, listener: socket.socket) -> bool:
        packets: dict[tuple[str, int], list[bytes]] = {}
        lost, size = self._sockets[listener], 0
        for _ in range(_PACKETS_A_TURN):
            try:
                data, notes, _, address = listener.recvmsg(LARGEST_PACKET, socket.CMSG_SPACE(4))
            except OSError:
                break
            peer = address[:2] if isinstance(address, tuple) else ("", 0)
            packets.setdefault(peer, []).append(data)
            if notes:
                lost = int.from_bytes(notes[0][2], sys.byteorder)
            if (size := size + len(data)) > _BYTES_A_TURN:
                break
        if newly_lost := (lost - self._sockets[listener]) % 2**32:
            self._sockets[listener] = lost
            advice = "packets came too fast; raise net.core.rmem_max, or send over TCP"
            self._stats.drop("socket_full", self._signal, newly_lost, advice)
        for (ip, port), own in packets.items():
            self._take(ip, port, own)
        return bool(packets)
