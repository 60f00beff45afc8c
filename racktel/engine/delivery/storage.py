"""What a disk queue needs of the extension that `sending_queue.storage` names."""

from pathlib import Path
from typing import Protocol

from racktel.component import Context, Extension, S
from racktel.engine.delivery.queue_files import QueueChange
from racktel.model.signal import Signal


class ManagedQueue(Protocol):
    """What `racktel queue` can ask of a running queue."""

    async def perform(self, action: str) -> QueueChange: ...


class QueueStorage(Extension[S]):
    """A locked folder. It can outlive its queues, which a reload may replace."""

    folder: Path

    def __init__(self, settings: S, context: Context) -> None:
        super().__init__(settings, context)
        self.configured: set[tuple[str, Signal]] = set()  # by exporter and signal
        self.open_queues: dict[tuple[str, Signal], ManagedQueue] = {}
        self.default_max_bytes = 2**30
        self.is_small = False  # it is in memory or on a network

    def claim(self) -> None:
        """Called before each queue opens; until then the disk is not touched."""
        raise NotImplementedError

    def check_place(self) -> None:
        """From any thread. Raises OSError unless the folder is there, and ours to write."""
