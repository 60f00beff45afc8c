"""Time limits that share one timer. Few are ever reached, and a timer for each request is dear."""

import asyncio
import math
import time
from typing import Self

_GRAIN_SECONDS = 0.02  # limits that are closer together end together, which bounds the searches


class Deadline:
    """As `asyncio.timeout`, in a plain `with`. It can be late by the grain, but never early."""

    __slots__ = ("_at", "_cancelling", "_has_expired", "_task", "_watch")

    def __init__(self, seconds: float = math.inf) -> None:
        self._at = time.monotonic() + seconds
        self._has_expired = False

    def __enter__(self) -> Self:
        global _latest
        task = asyncio.current_task()
        assert task
        self._task, self._cancelling = task, task.cancelling()
        watch = _latest
        if watch is None or watch.loop is not task.get_loop():
            watch = _latest = _Watch(task.get_loop())
        self._watch = watch
        watch.open.add(self)
        if self._at < watch.looks_at:
            watch.look_at(self._at)
        return self

    def __exit__(self, kind: object, error: BaseException | None, _traceback: object) -> None:
        self._watch.open.discard(self)
        is_cause = self._has_expired and self._task.uncancel() <= self._cancelling
        if is_cause and kind is asyncio.CancelledError:
            raise TimeoutError from error

    def move(self, seconds: float) -> None:
        """To so long from now. It has no effect once the limit was reached."""
        self._at = time.monotonic() + seconds
        if self._at < self._watch.looks_at:
            self._watch.look_at(self._at)


class _Watch:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.open: set[Deadline] = set()
        self.looks_at = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def look_at(self, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        self.looks_at = at
        self._timer = self.loop.call_later(max(at - time.monotonic(), 0), self._end_late)

    def _end_late(self) -> None:
        self._timer, self.looks_at, now = None, math.inf, time.monotonic()
        for late in [one for one in self.open if one._at <= now]:
            self.open.remove(late)
            late._has_expired = True
            late._task.cancel()
        if (soonest := min((one._at for one in self.open), default=math.inf)) < math.inf:
            self.look_at(max(soonest, now + _GRAIN_SECONDS))


_latest: _Watch | None = None  # a collector has one loop; any other only makes itself a new watch
