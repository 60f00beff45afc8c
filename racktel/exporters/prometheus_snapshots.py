"""Scrapes that overlap share a snapshot, since each takes time and memory for every series."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field

from racktel.component.budget import BUDGET
from racktel.system.turns import Steps, in_turns

Text = Callable[[], Iterator[bytes]]

_MOST_HELD, _MOST_HELD_IF_SHORT = 3, 2
_STALE_SECONDS = 5.0  # with so many, or little memory, one that is being read serves this long


@dataclass(eq=False)
class _Snapshot:
    began: float
    text: Text
    readers: list[Callable[[], None]] = field(default_factory=list)  # each closes its connection


class Snapshots:
    def __init__(self, take: Callable[[], Steps[Text]]) -> None:
        self._take = take
        self._taking = asyncio.Lock()
        self._held: list[_Snapshot] = []  # oldest first
        self._waiting = 0

    @contextlib.asynccontextmanager
    async def reading(self, close: Callable[[], None]) -> AsyncIterator[Iterator[bytes]]:
        """`close` is called if the reader is so slow that its snapshot must make way."""
        came = time.monotonic()
        self._waiting += 1
        try:
            async with self._taking:
                snapshot = await self._since(came)
                snapshot.readers.append(close)
        finally:
            self._waiting -= 1
            self._forget_unread()
        try:
            yield snapshot.text()
        finally:
            snapshot.readers.remove(close)
            self._forget_unread()

    async def _since(self, came: float) -> _Snapshot:
        is_full = len(self._held) >= (_MOST_HELD_IF_SHORT if BUDGET.is_short else _MOST_HELD)
        is_thrifty = is_full or BUDGET.is_half_full
        if self._held and self._held[-1].began >= came - is_thrifty * _STALE_SECONDS:
            return self._held[-1]
        for close in self._held.pop(0).readers if is_full else ():
            close()
        snapshot = _Snapshot(time.monotonic(), await in_turns(self._take()))
        self._held.append(snapshot)
        return snapshot

    def _forget_unread(self) -> None:
        wanted = self._held[-1:] if self._waiting else []
        self._held = [one for one in self._held if one.readers or one in wanted]
