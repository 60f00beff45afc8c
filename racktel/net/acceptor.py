"""Accepts connections within the process's descriptors, and takes room from whoever has most."""

import asyncio
import contextlib
import errno
import resource
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from enum import IntEnum
from itertools import chain

from racktel.component.budget import BUDGET
from racktel.component.stats import Stats
from racktel.net.address import listening_on, split_address
from racktel.net.tls import HANDSHAKE_SECONDS

_MOST_RESERVED = 2048  # descriptors for queues, sources and exporters; else a third of all
_BYTES_PER_CONNECTION = 2**15
_BACKLOG = 4096
_ACCEPTS_AT_ONCE = 16  # an evicted connection frees its descriptor a few rounds later
_PAUSE_SECONDS = 0.1
_FEW = 16  # connections of one peer to one listener; those past it came with a crowd
_NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Phase(IntEnum):
    STRANGER = 0  # it has not yet made a request that was let in
    IDLE = 1
    RECEIVING = 2
    BUSY = 3


class _Descriptors:
    """What all listeners of the process share."""

    def __init__(self) -> None:
        self.acceptors: set[Acceptor] = set()
        self.set_aside = 0

    def room(self) -> int:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return limit - min(limit // 3, _MOST_RESERVED) - self.set_aside

    def fitting(self, connections: int) -> int:
        """So many, or as many as the memory limit allows."""
        limit = BUDGET.headroom.limit if BUDGET.headroom else 2 * BUDGET.pool.capacity
        return min(connections, limit // _BYTES_PER_CONNECTION)


_descriptors = _Descriptors()


@contextlib.contextmanager
def descriptors_set_aside(wanted: int) -> Iterator[int]:
    """How many connections a library that accepts its own may have: at most half of the room."""
    granted = max(_descriptors.fitting(min(wanted, _descriptors.room() // 2)), 1)
    _descriptors.set_aside += granted
    try:
        yield granted
    finally:
        _descriptors.set_aside -= granted


class Accepted:
    """Its protocol sets `transport`, calls `enter` for each phase, and `forget` at the end."""

    __slots__ = ("_acceptor", "_socket", "came_early", "peer", "phase", "since", "transport")

    def __init__(self, acceptor: "Acceptor", accepted: socket.socket, peer: str) -> None:
        self.peer = peer
        self.came_early = acceptor.held_by(peer) < _FEW
        self.phase: Phase | None = None  # None once it is forgotten
        self.since = time.monotonic()
        self.transport: asyncio.WriteTransport | None = None
        self._acceptor = acceptor
        self._socket = accepted

    def enter(self, phase: Phase) -> None:
        if self.phase is not None:
            phases = self._acceptor.peers[self.peer]
            del phases[self.phase][self]
            phases[phase][self], self.phase = None, phase

    def forget(self) -> None:
        if self.phase is not None:
            phases = self._acceptor.peers[self.peer]
            del phases[self.phase][self]
            if not any(phases):
                del self._acceptor.peers[self.peer]
            self.phase = None
            self._acceptor.count -= 1

    def close(self) -> None:
        self.forget()
        if self.transport:
            self.transport.abort()
        else:  # still in its handshake, which this makes fail
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)


class Acceptor:
    """One listener. Past a limit, the peer with the most connections loses its least useful."""

    def __init__(
        self,
        new_protocol: Callable[[Accepted], asyncio.BaseProtocol],
        stats: Stats,
        tls: ssl.SSLContext | None,
        max_connections: int,
        max_per_peer: int = 0,
    ) -> None:
        self.count = 0
        self.peers: dict[str, tuple[dict[Accepted, None], ...]] = {}  # by phase, oldest first
        self._new_protocol = new_protocol
        self._stats = stats
        self._tls = tls
        self._max_connections = max_connections
        self._max_per_peer = max_per_peer or max_connections
        self._sockets: list[socket.socket] = []
        self._opening: dict[asyncio.Task[None], Accepted] = {}
        self._heaviest, self._weighed_at = "", 0.0

    async def listen(self, endpoint: str) -> tuple[str, int]:
        """The host as written, and the port that was bound."""
        loop = asyncio.get_running_loop()
        with listening_on(endpoint) as (host, port):
            # The loop knows how to bind each of a name's addresses; we only do the accepting.
            server = await loop.create_server(asyncio.Protocol, host, port, start_serving=False)
            try:
                for bound in server.sockets:
                    own = socket.fromfd(bound.fileno(), bound.family, socket.SOCK_STREAM)
                    self._sockets.append(own)
                    own.setblocking(False)
                    own.listen(_BACKLOG)
                    self._watch(own)
            finally:
                server.close()
        _descriptors.acceptors.add(self)
        return split_address(endpoint)[0], self._sockets[0].getsockname()[1]

    def close(self) -> None:
        """Stops accepting. Established connections are their protocols' to end."""
        _descriptors.acceptors.discard(self)
        while self._sockets:
            listening = self._sockets.pop()
            asyncio.get_running_loop().remove_reader(listening.fileno())
            listening.close()
        for connection in self._opening.values():
            if not connection.transport:
                connection.close()

    def connections(self) -> list[Accepted]:
        return [one for phases in self.peers.values() for phase in phases for one in phase]

    def _watch(self, listening: socket.socket) -> None:
        if listening in self._sockets:
            asyncio.get_running_loop().add_reader(listening.fileno(), self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                accepted, address = listening.accept()
            except OSError as error:
                if error.errno in _NO_DESCRIPTORS:
                    self._stats.error("descriptors", f"cannot accept a connection: {error}")
                    loop.remove_reader(listening.fileno())
                    loop.call_later(_PAUSE_SECONDS, self._watch, listening)
                return
            connection = Accepted(self, accepted, address[0])
            self._add(connection)
            if connection.phase is None:
                accepted.close()
            else:
                task = loop.create_task(self._open(connection, accepted))
                self._opening[task] = connection
                task.add_done_callback(self._opening.pop)

    async def _open(self, connection: Accepted, accepted: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: self._new_protocol(connection),
                accepted,
                ssl=self._tls,
                ssl_handshake_timeout=HANDSHAKE_SECONDS if self._tls else None,
            )
        except OSError:  # the TLS context has reported what is worth knowing
            connection.forget()

    def _add(self, newcomer: Accepted) -> None:
        peer = newcomer.peer
        if peer not in self.peers:
            self.peers[peer] = tuple({} for _ in Phase)
        self.peers[peer][Phase.STRANGER][newcomer], newcomer.phase = None, Phase.STRANGER
        self.count += 1
        if self.held_by(peer) > self.held_by(self._heaviest):
            self._heaviest = peer
        room = _descriptors.fitting(_descriptors.room())
        if self.count > self._max_connections:
            self._evict(newcomer, f"`max_connections` ({self._max_connections:,})")
        elif self.held_by(peer) > self._max_per_peer:
            self._evict(newcomer, f"`max_connections_per_peer` ({self._max_per_peer:,})", peer)
        elif sum(one.count for one in _descriptors.acceptors) > room:
            fullest = max(_descriptors.acceptors, key=lambda one: one.count)
            fullest._evict(newcomer, f"the {room:,} that the open-file and memory limits allow")

    def held_by(self, peer: str) -> int:
        return sum(map(len, self.peers.get(peer, ())))

    def _evict(self, newcomer: Accepted, limit: str, peer: str = "") -> None:
        if not peer:
            if self._heaviest not in self.peers or time.monotonic() > self._weighed_at + 1:
                self._heaviest = max(self.peers, key=self.held_by)
                self._weighed_at = time.monotonic()
            peer = self._heaviest
        phases = self.peers[peer]
        # A flood is all in one phase, so what is in another is likely to be somebody's work.
        in_order = [*sorted(phases[: Phase.BUSY], key=len, reverse=True), phases[Phase.BUSY]]
        in_crowd = (one for one in chain(*in_order) if not one.came_early)
        victim = next(chain(in_crowd, *in_order))
        if victim.phase is Phase.BUSY and self.held_by(peer) == 1:
            victim = newcomer
        victim.close()
        self._stats.refuse(
            "too_many_connections", victim.peer, f"closed a connection: over {limit}"
        )
