"""Keeps room for new connections on a gRPC listener.

grpcio accepts for itself and, once full, refuses every newcomer. Its sockets are among the
process's descriptors, though, so the quietest can be shut down; their clients reconnect at need.
"""

import asyncio
import contextlib
import os
import socket
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from racktel.component.stats import Stats
from racktel.system.turns import Steps, in_turns

_CHECK_SECONDS = 2
_CROWDED, _RELIEVED = 0.9, 0.7  # shares of the limit
_REST_FACTOR = 20  # HTTP listeners can hold many descriptors, which makes a search long and futile
_LAST_DATA_RECEIVED = struct.Struct("52xI")  # milliseconds ago, in Linux's `tcp_info`


class _Connection(NamedTuple):
    quiet_ms: int
    descriptor: int
    peer: Any


async def keep_room(port: int, most: int, stats: Stats) -> None:
    """Until it is cancelled. The address with the most connections gives way."""
    loop, rest = asyncio.get_running_loop(), 0.0
    while True:
        await asyncio.sleep(max(_CHECK_SECONDS, rest))
        began = loop.time()
        with contextlib.suppress(OSError):  # such as no descriptor to list them with
            descriptors = os.listdir("/proc/self/fd")
            if len(descriptors) > _CROWDED * most:
                await in_turns(_making_room(list(map(int, descriptors)), port, most, stats))
        rest = min(_REST_FACTOR * (loop.time() - began), 5 * _CHECK_SECONDS)


def _making_room(descriptors: list[int], port: int, most: int, stats: Stats) -> Steps[None]:
    by_address: dict[str, list[_Connection]] = defaultdict(list)
    for descriptor in descriptors:
        with contextlib.suppress(OSError), _borrowed(descriptor) as one:
            if one.family in (socket.AF_INET, socket.AF_INET6) and one.getsockname()[1] == port:
                info = one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECEIVED.size)
                (quiet_ms,), peer = _LAST_DATA_RECEIVED.unpack(info), one.getpeername()
                address = peer[0].removeprefix("::ffff:")
                by_address[address].append(_Connection(quiet_ms, descriptor, peer))
        yield
    count = sum(map(len, by_address.values()))
    if count <= _CROWDED * most:
        return
    # Each address keeps its liveliest, so a cluster of one connection a node is left alone.
    spare = [
        (rank, address, connection)
        for address, own in by_address.items()
        for rank, connection in enumerate(sorted(own))
        if rank
    ]
    why = f"closed a quiet gRPC connection: near the limit of {most:,}"
    for _, address, connection in sorted(spare, reverse=True)[: count - int(_RELIEVED * most)]:
        with contextlib.suppress(OSError), _borrowed(connection.descriptor) as one:
            if one.getpeername() == connection.peer:  # the number may be another's by now
                one.shutdown(socket.SHUT_RDWR)
                stats.refuse("too_many_connections", address, why)
        yield


@contextlib.contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    """Not a duplicate: closing one of a file would release SQLite's locks on it."""
    borrowed = socket.socket(fileno=descriptor)
    try:
        yield borrowed
    finally:
        borrowed.detach()
