"""Bounds the gRPC messages that are read at once.

grpcio reads and inflates a message whole, and tells its size only afterwards. So a call is taken as
a stream, whose sender flow control holds back, and is read when a place for the largest is free.
"""

import asyncio
import math
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from racktel.component.budget import BUDGET, Claim
from racktel.component.deadlines import Deadline
from racktel.component.headroom import UNSIZED_COPIES, UNSIZED_READS
from racktel.errors import BadData, TryAgain
from racktel.system import heap

# What a sender can push before its call is read. Probing would raise it to many megabytes.
_WINDOW_BYTES = 2**17
WINDOW_OPTIONS = (
    ("grpc.http2.bdp_probe", 0),
    ("grpc.experimental.tcp_max_read_chunk_size", 2**16),  # a connection keeps its buffer
    ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
    ("grpc.http2.max_frame_size", 2**20),
)

_LEAST_PLACES = 3  # unless that many reads could pass the memory limit
_FEW_WINDOWS = 16
_LARGE_BYTES = 2**20
_PLACES_SHARE = 8  # of the budget, in messages of the largest size
# While others wait, a read may take this long: less on a connection that has yet to finish one.
_PATIENCE_SECONDS, _STRANGER_PATIENCE_SECONDS = 5, 1
_READ_SECONDS = 30
_CHECK_SECONDS = 0.25
_RETURN_SECONDS = 2  # for the heap to give back what a large message took
_CONNECTIONS_KEPT = 2**15


@dataclass(eq=False, slots=True)
class _Read:
    connection: str
    is_stranger: bool
    limit: Deadline
    place: asyncio.Future[None] | None = None
    began: float = 0.0


class MessageReader:
    def __init__(self, largest: int) -> None:
        self.largest = largest
        self._reading: set[_Read] = set()
        self._waiting: OrderedDict[str, dict[_Read, None]] = OrderedDict()  # by connection
        self._proven: OrderedDict[str, None] = OrderedDict()  # connections that finished a read
        self._checking: asyncio.TimerHandle | None = None
        self._windows = 0  # reads that wait
        self._large_until = 0.0

    @property
    def may_hold(self) -> int:
        """Less what those that wait have pushed, which is charged and must show."""
        kept = UNSIZED_READS + UNSIZED_COPIES if time.monotonic() < self._large_until else 0
        return max((len(self._reading) + kept) * self.largest - self._windows * _WINDOW_BYTES, 0)

    async def read(self, call: Any, connection: str, claim: Claim, seconds: float) -> bytes:
        """The call's message. It waits for a place for at most `seconds`."""
        read = _Read(connection, connection not in self._proven, Deadline())
        try:
            with read.limit:
                self._check_later()
                if self._has_place(read):
                    read.began = time.monotonic()
                    self._reading.add(read)
                else:
                    await self._wait_for_place(read, claim, seconds)
                message = await call.read()
        except TimeoutError:
            why = "the message arrived too slowly" if read.began else "too much data is in flight"
            raise TryAgain(why, 1) from None
        finally:
            self._reading.discard(read)
            if self._waiting:
                self._pass_places_on(read)
        if not isinstance(message, bytes) or len(message) > _LARGE_BYTES:
            self._large_until = time.monotonic() + _RETURN_SECONDS
            if BUDGET.is_nearly_full:  # or each read would leave other holes of the heap resident
                heap.trim()
        if not isinstance(message, bytes):
            raise BadData("its message is missing, damaged, or over `max_recv_msg_size_mib`")
        if read.is_stranger:
            self._proven[connection] = None
            if len(self._proven) > _CONNECTIONS_KEPT:
                self._proven.popitem(last=False)
        return message

    async def _wait_for_place(self, read: _Read, claim: Claim, seconds: float) -> None:
        # A crowd must stop short of the last room, as new series do.
        claim.charge(_WINDOW_BYTES, has_new_series=self._windows >= _FEW_WINDOWS)
        read.place = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(read.connection, {})[read] = None
        if read.is_stranger and len(self._waiting[read.connection]) == 1:
            # Stalled strangers pile up, so the newest is the likeliest to be sound.
            self._waiting.move_to_end(read.connection, last=False)
        read.limit.move(seconds)
        self._windows += 1
        try:
            await read.place
        finally:
            self._windows -= 1
        read.limit.move(math.inf)

    def _has_place(self, read: _Read) -> bool:
        """The last place is for a connection that has shown that it sends, and holds no other."""
        free = max(BUDGET.pool.capacity // _PLACES_SHARE // self.largest, _LEAST_PLACES)
        if headroom := BUDGET.headroom:
            fitting = (headroom.limit - headroom.used) // self.largest - UNSIZED_COPIES
            free = min(free, max(fitting, UNSIZED_READS))
        free -= len(self._reading)
        if free != 1:
            return free > 0
        return not read.is_stranger and all(r.connection != read.connection for r in self._reading)

    def _pass_places_on(self, leaving: _Read) -> None:
        self._stop_waiting(leaving)
        while chosen := next(filter(self._has_place, self._next_in_line()), None):
            self._stop_waiting(chosen)
            if chosen.connection in self._waiting:
                self._waiting.move_to_end(chosen.connection)
            if chosen.place and not chosen.place.done():
                chosen.began = time.monotonic()
                self._reading.add(chosen)
                chosen.place.set_result(None)

    def _next_in_line(self) -> Any:
        return (next(iter(reads)) for reads in self._waiting.values())

    def _stop_waiting(self, read: _Read) -> None:
        if (reads := self._waiting.get(read.connection)) is not None:
            reads.pop(read, None)
            if not reads:
                del self._waiting[read.connection]

    def _check_later(self) -> None:
        if self._checking is None:  # one timer for all reads, which is far cheaper than one each
            self._checking = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._end_slow)

    def _end_slow(self) -> None:
        self._checking, now = None, time.monotonic()
        for read in self._reading:
            patience = _STRANGER_PATIENCE_SECONDS if read.is_stranger else _PATIENCE_SECONDS
            if now - read.began > (patience if self._waiting else _READ_SECONDS):
                read.limit.move(0)
        if self._reading or self._waiting:
            self._check_later()
