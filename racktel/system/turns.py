"""Shares the event loop among long pieces of work, so that probes and polls get through."""

import asyncio
import heapq
import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Generator
from contextvars import ContextVar
from typing import TypeAlias, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

# Work that yields wherever it can pause, and returns its result.
Steps: TypeAlias = Generator[None, None, T]

_OWN = ""
_STRETCH_SECONDS = 0.02  # of work, after which the loop gets a rest
_OWN_TURN_SECONDS = 0.005  # as long as a request's, however small its steps
_SIZE_WOKEN_AT_ONCE = 2**19  # small requests that run together also share a disk's sync
_SHORT_STEPS_SECONDS = 0.005
_REST_SHARE, _LONGEST_REST = 0.05, 0.01

_is_bulk = ContextVar("is_bulk", default=False)


def mark_as_bulk() -> None:
    """The own work of all such tasks takes its turns as one, so that many do not crowd out few."""
    _is_bulk.set(True)


def finish(steps: Steps[T]) -> T:
    """The result, with no pauses."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: T = end.value
            return result


class _Turns:
    def __init__(self) -> None:
        self._began = 0.0  # of this stretch of work; 0 while there is none
        self._waiting: OrderedDict[str, list[tuple[int, int, asyncio.Future[None]]]] = OrderedDict()
        self._bulk: deque[asyncio.Future[None]] = deque()  # only the first is among those waiting
        self._arrivals = itertools.count()
        self._own_went_first = False
        self.own_turn_ends = 0.0

    def join(
        self, loop: asyncio.AbstractEventLoop, peer: str, size: int
    ) -> asyncio.Future[None] | None:
        """What to wait for, unless the work can go ahead now."""
        if not self._began:
            self._began = time.monotonic()
            loop.call_soon(self._wake_next)
            return None
        if not self._waiting and time.monotonic() - self._began < _STRETCH_SECONDS:
            return None
        if peer == _OWN and time.monotonic() < self.own_turn_ends:
            return None
        turn = loop.create_future()
        if peer == _OWN and _is_bulk.get():
            self._bulk.append(turn)
            if len(self._bulk) > 1:
                return turn
        self._line_up(peer, size, turn)
        return turn

    def _line_up(self, peer: str, size: int, turn: asyncio.Future[None]) -> None:
        heapq.heappush(self._waiting.setdefault(peer, []), (size, next(self._arrivals), turn))

    def _wake_next(self) -> None:
        loop = asyncio.get_running_loop()
        if (worked := time.monotonic() - self._began) >= _STRETCH_SECONDS:
            # A request needs several rounds of the loop, so one round between steps is too few.
            loop.call_later(min(worked * _REST_SHARE, _LONGEST_REST), self._begin_stretch)
        elif self._waiting:
            room = _SIZE_WOKEN_AT_ONCE
            while self._waiting and room > 0:
                peer, queue = next(iter(self._waiting.items()))
                size, _, turn = heapq.heappop(queue)
                room -= size or room
                if not queue:
                    del self._waiting[peer]
                if not turn.cancelled():
                    turn.set_result(None)
                if self._bulk and turn is self._bulk[0]:
                    self._bulk.popleft()
                    if self._bulk:
                        self._line_up(_OWN, 0, self._bulk[0])
            loop.call_soon(self._wake_next)
        else:
            self._began = 0.0

    def _begin_stretch(self) -> None:
        if self._waiting:
            self._waiting.move_to_end(next(iter(self._waiting)))
        self._own_went_first = _OWN in self._waiting and not self._own_went_first
        if self._own_went_first:
            self._waiting.move_to_end(_OWN, last=False)
        self._began = time.monotonic()
        self._wake_next()


_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, _Turns] = WeakKeyDictionary()


async def take_turn(peer: str = _OWN, size: int = 0) -> None:
    """Call before each step of long work. It returns at once unless the loop is busy.

    Peers take turns, and one peer's smallest work goes first. The collector's own work, which
    names no peer, gets every other stretch. `size` is the memory that the work takes, if known.
    """
    loop = asyncio.get_running_loop()
    turns = _turns.get(loop) or _turns.setdefault(loop, _Turns())
    if (turn := turns.join(loop, peer, size)) is not None:
        await turn
        if peer == _OWN:
            turns.own_turn_ends = time.monotonic() + _OWN_TURN_SECONDS


class ShortSteps:
    """For own work in very short steps, where waiting at each would cost more than the work."""

    def __init__(self) -> None:
        self._until = 0.0

    async def turn(self) -> None:
        if time.monotonic() >= self._until:
            await take_turn()
            self._until = time.monotonic() + _SHORT_STEPS_SECONDS


async def in_turns(steps: Steps[T]) -> T:
    """The result of the collector's own work, with turns taken at its pauses."""
    return await with_pauses(steps, ShortSteps().turn)


async def with_pauses(steps: Steps[T], pause: Callable[[], Awaitable[None]]) -> T:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
        await pause()


class Chore:
    """Upkeep that is usually brief, and is begun by code that cannot wait."""

    def __init__(self) -> None:
        self._rest: asyncio.Task[None] | None = None

    def begin(self, steps: Steps[None]) -> None:
        """What is not done at once goes on in turns. Until that ends, no other is begun."""
        if self._rest and not self._rest.done():
            return
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            finish(steps)
            return
        until = time.monotonic() + _SHORT_STEPS_SECONDS
        for _ in steps:
            if time.monotonic() > until:
                self._rest = loop.create_task(in_turns(steps))
                return
