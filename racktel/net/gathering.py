"""Lets requests that are in no hurry wait for each other.

Worked on together, they share a disk's sync and find the CPU's caches warm. A fleet's reports
otherwise trickle in just slowly enough to be taken one by one.
"""

import asyncio
import math
from weakref import WeakKeyDictionary

_LONGEST_WAIT = 0.1
_MOST_WAITING = 20  # which also bounds the bodies that no budget has been charged for yet


class _Gathering:
    def __init__(self) -> None:
        self._waiting: list[asyncio.Future[None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._last_arrival = -math.inf

    def join(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None] | None:
        before, self._last_arrival = self._last_arrival, loop.time()
        if self._last_arrival - before > _LONGEST_WAIT:
            return None  # no company is to be expected
        self._waiting.append(joined := loop.create_future())
        if len(self._waiting) >= _MOST_WAITING:
            self._release()
        elif not self._timer:
            self._timer = loop.call_later(_LONGEST_WAIT, self._release)
        return joined

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        waiting, self._waiting, self._timer = self._waiting, [], None
        for one in waiting:
            if not one.done():
                one.set_result(None)


_gatherings: WeakKeyDictionary[asyncio.AbstractEventLoop, _Gathering] = WeakKeyDictionary()


async def gather() -> None:
    """Returns within a tenth of a second, and at once where requests are rare."""
    loop = asyncio.get_running_loop()
    gathering = _gatherings.get(loop) or _gatherings.setdefault(loop, _Gathering())
    if (joined := gathering.join(loop)) is not None:
        await joined
