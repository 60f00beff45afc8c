"""Stops waiting for a request whose senders have waited out a timeout already."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_LOOKS_PER_PATIENCE = 8
_STANDBY_SHARE = 1 / 3


class Recalled(TimeoutError):
    """It says nothing against the endpoint, which may hang only on some of the data."""


class Recall(NamedTuple):
    """A request is given up once it has been out for `patience` seconds and `is_due`."""

    patience: float
    is_due: Callable[[], bool] | None  # None: not before it has timed out on one endpoint

    def after_timeout(self, timeout: float) -> "Recall":
        """For the next endpoint, which may well be slower."""
        return Recall(max(self.patience, timeout * _STANDBY_SHARE), lambda: True)

    async def wait_for(self, answer: Awaitable[T]) -> T:
        """Raises Recalled."""
        if (is_due := self.is_due) is None:
            return await answer
        timer: asyncio.TimerHandle
        loop, limit = asyncio.get_running_loop(), asyncio.timeout(None)

        def look() -> None:
            nonlocal timer
            if is_due():
                limit.reschedule(loop.time())
            else:
                timer = loop.call_later(self.patience / _LOOKS_PER_PATIENCE, look)

        timer = loop.call_later(self.patience, look)
        try:
            async with limit:
                return await answer
        except TimeoutError:
            if limit.expired():
                raise Recalled("no answer came, so its senders are tried apart") from None
            raise
        finally:
            timer.cancel()
