"""One process's metrics, laid out as a DAOS client's."""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Sequence
from typing import Self

from racktel.shm import sysv
from racktel.shm.format import CLIENT_SEGMENT_BYTES, JOB_DIRECTORY, NodeType
from racktel.shm.instruments import Counter, Gauge, Histogram
from racktel.shm.segment import SegmentWriter, Slots

_DOUBLING_BOUNDS = tuple(2**power - 1 for power in range(8, 23))


class Publisher:
    """A metric's path becomes its name: `io/bytes_read` is exported as `client_io_bytes_read`.

    The segment's key is the pid plus `key_offset`, which the `daos` source must be given too.
    It is removed on `close` or exit, unless `retain` leaves that to whoever reads it.
    """

    def __init__(
        self,
        job: str | None = None,
        *,
        size: int = CLIENT_SEGMENT_BYTES,
        retain: bool = False,
        key_offset: int = 0,
    ) -> None:
        self._pid = os.getpid()
        self._retain = retain
        self._lock = threading.Lock()
        self._segment = self._create(self._pid + key_offset, size)
        atexit.register(self.close)
        job = job or os.environ.get(os.environ.get("DAOS_JOBID_ENV", "DAOS_JOBID"))
        if job:
            self._segment.directory((JOB_DIRECTORY, job))
        started = self._add("started_at", NodeType.TIMESTAMP, "When the process started", "")
        self._segment.words[started.value] = int(time.time())

    def _create(self, key: int, size: int) -> SegmentWriter:
        try:
            return SegmentWriter(key, str(self._pid), size)
        except FileExistsError:
            raise FileExistsError(
                f"the shared memory key {key} is taken, by a DAOS client or Publisher in this "
                f"process or by an earlier one with its pid (shmid {sysv.find(key)}); remove it "
                "with ipcrm, or pass another key_offset"
            ) from None

    def counter(self, path: str, description: str = "", unit: str = "") -> Counter:
        slots = self._add(path, NodeType.COUNTER, description, unit)
        return Counter(self._segment, slots, self._lock)

    def gauge(
        self, path: str, description: str = "", unit: str = "", *, stats: bool = False
    ) -> Gauge:
        """With `stats` it also keeps the count, sum, minimum, maximum and deviation."""
        slots = self._add(
            path, NodeType.STATS_GAUGE if stats else NodeType.GAUGE, description, unit
        )
        return Gauge(self._segment, slots, self._lock)

    def histogram(
        self,
        path: str,
        description: str = "",
        unit: str = "",
        *,
        bounds: Sequence[int] = _DOUBLING_BOUNDS,
    ) -> Histogram:
        """`bounds` are inclusive upper bounds; one more bucket takes all that is above."""
        bounds = list(bounds)
        if not 0 < len(bounds) < 256 or bounds != sorted(set(bounds)) or bounds[0] < 0:
            raise ValueError("bounds must be 1 to 255 rising whole numbers")
        slots = self._add(path, NodeType.STATS_GAUGE, description, unit, bounds)
        return Histogram(self._segment, slots, self._lock, bounds)

    def _add(
        self, path: str, kind: NodeType, description: str, unit: str, bounds: Sequence[int] = ()
    ) -> Slots:
        with self._lock:
            return self._segment.metric(path.strip("/").split("/"), kind, description, unit, bounds)

    def close(self) -> None:
        atexit.unregister(self.close)
        if not self._retain and os.getpid() == self._pid:
            self._retain = True
            with contextlib.suppress(OSError):  # a reader may have cleaned up already
                self._segment.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
