"""Notes on disk that a request is overdue.

Otherwise restarts that come sooner than the timeout would meet one hang for ever.
"""

import asyncio
import contextlib
from collections.abc import Iterator

from racktel.engine.delivery.disk_queue import DiskQueue
from racktel.engine.delivery.queue import MemoryQueue


class HangMark:
    """Of the ordinary line. A memory queue has none, as its data does not outlast a restart."""

    def __init__(self, queue: DiskQueue | MemoryQueue) -> None:
        self._queue = queue if isinstance(queue, DiskQueue) else None
        self.is_inherited = False  # the last run ended with it set, and nobody has acted on that

    @property
    def is_set(self) -> bool:
        return self._queue is not None and self._queue.is_unanswered

    def clear(self) -> None:
        if self._queue is not None:
            self._queue.note_unanswered(False)

    @contextlib.contextmanager
    def set_after(self, seconds: float) -> Iterator[None]:
        """Around a request."""
        if self._queue is None:
            yield
            return
        timer = asyncio.get_running_loop().call_later(seconds, self._queue.note_unanswered, True)
        try:
            yield
        finally:
            timer.cancel()
