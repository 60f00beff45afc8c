"""One process's metrics, laid out as a DAOS client's."""

import atexit
import contextlib
import os
import socket
import sys
import time
from collections.abc import Sequence
from typing import Self

from racktel.shm import sysv
from racktel.shm.dump import write_dump
from racktel.shm.format import CLIENT_SEGMENT_BYTES, HEADER, JOB_DIRECTORY, NodeType
from racktel.shm.instruments import Counter, Gauge, Histogram
from racktel.shm.segment import SegmentWriter, Slots
from racktel.shm.store import Definition, Store

_DOUBLING_BOUNDS = tuple(2**power - 1 for power in range(8, 23))
_own_segments: set[tuple[int, int]] = set()  # the creator and id of each that was made here


class Publisher:
    """A metric's path becomes its name: `io/bytes_read` is exported as `client_io_bytes_read`.

    The segment's key is the pid plus `key_offset`, which the `daos` source must be given too.
    It is removed on `close` or exit, unless `retain` leaves that to whoever reads it.
    With `dump_dir` (by default D_CLIENT_METRICS_DUMP_DIR) the final values also go to a file.

    Threads may share it. A forked child counts from zero, in a segment of its own.
    """

    def __init__(
        self,
        job: str | None = None,
        *,
        size: int = CLIENT_SEGMENT_BYTES,
        retain: bool = False,
        key_offset: int = 0,
        dump_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._job = job or os.environ.get(os.environ.get("DAOS_JOBID_ENV") or "DAOS_JOBID")
        self._size = size
        self._retain = retain
        self._key_offset = key_offset
        dump_dir = dump_dir or os.environ.get("D_CLIENT_METRICS_DUMP_DIR")
        self._dump_dir = os.path.abspath(dump_dir) if dump_dir else None
        self._pid = os.getpid()
        self._started_at = 0
        self._is_finished = False
        self._store = Store(self._begin)
        self._store.own = self._begin()
        atexit.register(self._finish)

    @property
    def _segment(self) -> SegmentWriter:
        return self._store.segment

    def _begin(self) -> SegmentWriter:
        self._pid, self._started_at = os.getpid(), int(time.time())
        segment = self._create((self._pid + self._key_offset) % 2**32, self._size)
        try:
            if self._job:
                segment.directory((JOB_DIRECTORY, self._job))
            started = segment.metric(["started_at"], NodeType.TIMESTAMP, "When the process started")
        except (ValueError, MemoryError):
            segment.remove()
            raise
        segment.words[started.value] = self._started_at
        _own_segments.add((self._pid, segment.shmid))
        if self._is_finished:  # closed before the fork
            segment.remove()
            segment.detach()
        elif workers := sys.modules.get("multiprocessing.util"):  # they exit without `atexit`
            workers.Finalize(None, self._finish, exitpriority=-100)
        return segment

    def _create(self, key: int, size: int) -> SegmentWriter:
        with contextlib.suppress(FileExistsError):
            return SegmentWriter(key, str(self._pid), size)
        if not _remove_abandoned(key):
            raise FileExistsError(
                f"the shared memory key {key} is taken, by a DAOS client or Publisher in this "
                f"process or by another program (shmid {sysv.find(key)}); pass another key_offset"
            )
        return SegmentWriter(key, str(self._pid), size)

    def counter(self, path: str, description: str = "", unit: str = "") -> Counter:
        slots = self._add(path, NodeType.COUNTER, description, unit)
        return Counter(self._store, slots)

    def gauge(
        self, path: str, description: str = "", unit: str = "", *, stats: bool = False
    ) -> Gauge:
        """With `stats` it also keeps the count, sum, minimum, maximum and deviation."""
        slots = self._add(
            path, NodeType.STATS_GAUGE if stats else NodeType.GAUGE, description, unit
        )
        return Gauge(self._store, slots)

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
        return Histogram(self._store, slots, bounds)

    def _add(
        self, path: str, kind: NodeType, description: str, unit: str, bounds: Sequence[int] = ()
    ) -> Slots:
        parts = tuple(path.strip("/").split("/"))
        with self._store.lock:
            return self._store.add(Definition(parts, kind, description, unit, bounds))

    def close(self) -> None:
        """Write the dump and give up the segment. Later counts go nowhere."""
        atexit.unregister(self._finish)
        with self._store.lock:
            try:
                self._finish()
            finally:
                if self._store.own:
                    self._store.own.detach()

    def _finish(self) -> None:
        """Stays attached, so that exit handlers that run later can still read the values."""
        with self._store.lock:
            segment, was_finished = self._store.own, self._is_finished
            self._is_finished = True
            if segment is None or was_finished:
                return
            try:
                if self._dump_dir:
                    job = self._job or f"{socket.gethostname()}-{self._pid}"
                    write_dump(self._dump_dir, job, self._pid, self._started_at, self._store)
            finally:
                if not self._retain:
                    with contextlib.suppress(OSError):  # a reader may have cleaned up already
                        segment.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _remove_abandoned(key: int) -> bool:
    """Telemetry that an earlier process with our pid left behind would block the key for good."""
    for listed in sysv.parse_listing(sysv.read_listing()):
        is_abandoned = not listed.attached and (os.getpid(), listed.shmid) not in _own_segments
        if listed.key == key and is_abandoned and listed.size >= HEADER.size:
            with contextlib.suppress(OSError):
                header = HEADER.unpack_from(sysv.attach(listed.shmid, listed.size)[0])
                if (header[1], header[3]) == (key, listed.size):
                    sysv.remove(listed.shmid)
                    return True
    return False
