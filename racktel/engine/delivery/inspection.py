"""Disk queues as seen from outside the collector, for `racktel queue`."""

import contextlib
import heapq
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from racktel.engine.delivery import control
from racktel.engine.delivery.queue_files import (
    QueueChange,
    QueueFiles,
    perform,
    queue_folder,
    queues_in,
)
from racktel.engine.delivery.records import Mark, Payload
from racktel.engine.delivery.segments import SegmentLog
from racktel.model.signal import Signal

_MAX_DEPTH = 4  # of storage folders below the directory that is searched


@dataclass(frozen=True)
class FoundQueue:
    name: str
    storage: Path
    exporter: str
    signal: Signal

    @property
    def folder(self) -> Path:
        return queue_folder(self.storage, self.exporter, self.signal)

    def summary(self) -> dict[str, Any]:
        files, damaged = QueueFiles(self.folder), 0
        problems = []
        for log in files.logs:
            lost = _damage(log)
            damaged += lost.batches
            if lost.batches:
                what = f"{lost.batches:,} batches ({lost.items:,} items)"
                problems.append(f"{what} in {log.folder} are damaged or missing")
            elif log.read_ledger() is None:
                problems += log.problems
        waiting = files.waiting
        return {
            "name": self.name,
            "folder": str(self.folder),
            "exporter": self.exporter,
            "signal": self.signal,
            "batches": waiting.batches,
            "items": waiting.items,
            "bytes": waiting.offset,
            "oldest": next((payload.time_ns for _, payload in _waiting(files)), None),
            "dead_letters": files.dead.waiting.batches,
            "damaged_batches": damaged,
            "in_use": control.is_locked(self.storage),
            "problems": problems,
        }

    def contents(self, dead_only: bool) -> Iterator[tuple[str, Payload]]:
        files = QueueFiles(self.folder)
        yield from _payloads(files.dead)
        if not dead_only:
            yield from _waiting(files)

    def perform(self, action: str) -> QueueChange:
        """Done here, or by the collector if one holds the folder."""
        with _as_owner_of(self.storage / control.LOCK_NAME):
            if (lock := control.try_lock(self.storage)) is not None:
                try:
                    return perform(self.folder, action)
                finally:
                    os.close(lock)
        request = {"exporter": self.exporter, "signal": self.signal, "action": action}
        return QueueChange(*control.ask(self.storage, request))


def find_queues(root: Path) -> Iterator[FoundQueue]:
    def refuse(error: OSError) -> None:
        """An unreadable folder must not pass for an empty one."""
        if not isinstance(error, FileNotFoundError) and "lost+found" not in error.filename:
            raise error

    for folder, children, files in os.walk(root, onerror=refuse):
        storage = Path(folder)
        place = storage.relative_to(root).parts
        children[:] = sorted(children) if len(place) < _MAX_DEPTH else []
        if control.LOCK_NAME in files:
            for exporter, signal in queues_in(storage):
                yield FoundQueue("/".join((*place, exporter, signal)), storage, exporter, signal)


def _payloads(log: SegmentLog) -> Iterator[tuple[str, Payload]]:
    return ((log.folder.name, record.payload) for record in log.records(log.head))


def _waiting(files: QueueFiles) -> Iterator[tuple[str, Payload]]:
    return heapq.merge(*map(_payloads, files.queued), key=lambda found: found[1].time_ns)


def _damage(log: SegmentLog) -> Mark:
    gaps, expected = [], log.head
    for record in log.records(log.head):
        if record.payload.intact:
            if expected < record.start:
                gaps.append((expected, record.start))
            expected = record.end
    gaps.append((expected, log.tail))
    # What a running collector has delivered and deleted meanwhile is no damage.
    head, _ = log.read_ledger() or (log.head, log.tail)
    lost = Mark()
    for start, end in gaps:
        lost = lost.plus(max(end, head).minus(max(start, head)))
    return lost


@contextlib.contextmanager
def _as_owner_of(path: Path) -> Iterator[None]:
    """Under sudo, files made as root would lock the collector's own user out."""
    owner, group = path.stat(), os.getegid()
    if os.geteuid() != 0 or owner.st_uid == 0:
        yield
        return
    os.setegid(owner.st_gid)
    os.seteuid(owner.st_uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(group)
