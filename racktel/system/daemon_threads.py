"""A pool of threads for calls that may hang for good."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonThreads:
    """Python waits at exit for the threads of its own pool, however long they hang."""

    def __init__(self, count: int, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()
        self._count, self._name = count, name
        self._started = 0

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        outcome: Future[T] = Future()
        self._calls.put((outcome, partial(function, *arguments)))
        if self._started < self._count:
            self._started += 1
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        return outcome

    def close(self) -> None:
        """Waits for nothing. Each thread ends once it is free."""
        for _ in range(self._started):
            self._calls.put(None)
        self._started = 0

    def _work(self) -> None:
        while call := self._calls.get():
            if call[0].set_running_or_notify_cancel():
                try:
                    call[0].set_result(call[1]())
                except Exception as error:
                    call[0].set_exception(error)
            del call  # or its result stays alive until the next one
