"""Runs calls that may block, or hang for good, away from the event loop."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from racktel.errors import RacktelError

T = TypeVar("T")


class StillBlocked(RacktelError):
    """The previous call has not returned."""


class BlockingCalls:
    """One call at a time on one thread.

    A stuck thread cannot be cancelled, so no second call starts behind it, and the thread
    is a daemon so that it cannot hold up the process's exit.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls: queue.SimpleQueue[Callable[[], None] | None] | None = None
        self.busy = False

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        if self.busy:
            raise StillBlocked(f"{self._name}: the previous call has still not returned")
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[T] = loop.create_future()

        def settle(setter: Callable[[Any], None], value: object) -> None:
            if not outcome.done():
                setter(value)

        def call() -> None:
            result: tuple[Callable[[Any], None], object]
            try:
                result = outcome.set_result, function(*arguments)
            except Exception as error:
                result = outcome.set_exception, error
            self.busy = False
            with contextlib.suppress(RuntimeError):  # the loop closed meanwhile
                loop.call_soon_threadsafe(settle, *result)

        if self._calls is None:
            self._calls = queue.SimpleQueue()
            threading.Thread(
                target=_work, args=(self._calls,), name=self._name, daemon=True
            ).start()
        self.busy = True
        self._calls.put(call)
        return await outcome

    def close(self) -> None:
        if self._calls is not None:
            self._calls.put(None)
            self._calls = None


def _work(calls: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    while call := calls.get():
        call()
        del call  # or its arguments and result stay alive until the next one
