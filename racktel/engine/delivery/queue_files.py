"""The folder of one disk queue, as the collector and `racktel queue` both use it. It blocks."""

import contextlib
import os
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from racktel.engine.delivery.leftovers import Leftovers
from racktel.engine.delivery.line_choice import COSTLY_LINES, SIDE_LINES
from racktel.engine.delivery.records import Mark, Payload
from racktel.engine.delivery.segments import MAX_SEGMENT_BYTES, SegmentLog
from racktel.model.signal import Signal
from racktel.system.state_files import write_atomically

_REPLAY_STEP_BYTES = 16 * 2**20
_EMPTYING_VERSION, _EMPTYING_BYTES = 1, 2
_KINDS = "acknowledged", "polled"
_COSTLY_SUFFIXES = "-costly", *(f"-costly-{line}" for line in COSTLY_LINES[1:])
_LINE_SUFFIXES = "", *_COSTLY_SUFFIXES, *(f"-side-{n + 1}" for n in range(len(SIDE_LINES)))
_WAITING = [kind + suffix for kind in _KINDS for suffix in _LINE_SUFFIXES]


class QueueChange(NamedTuple):
    batches: int
    items: int
    damaged_batches: int = 0


def queue_folder(storage: Path, exporter: str, signal: Signal) -> Path:
    return storage / quote(exporter, safe="").replace("%2F", "+") / signal


def queues_in(storage: Path) -> Iterator[tuple[str, Signal]]:
    """The exporter and signal of each queue that was ever written there."""
    for folder in sorted(storage.glob("*/*")):
        lanes = (folder / lane for lane in (*_WAITING, "dead"))
        if folder.name in list(Signal) and any(lane.is_dir() for lane in lanes):
            yield unquote(folder.parent.name.replace("+", "/")), Signal(folder.name)


def segment_size(max_bytes: int) -> int:
    """Space comes back a segment at a time, so each is a small part of the bound."""
    return min(max_bytes // 128, MAX_SEGMENT_BYTES)


def logs_of_lines(folder: Path, kind: str, max_bytes: int) -> tuple[SegmentLog, ...]:
    """By line. The others together waste no more room than the ordinary one."""
    size = segment_size(max_bytes)
    return tuple(
        SegmentLog(folder / (kind + suffix), size // SIDE_LINES[-1] if suffix else size)
        for suffix in _LINE_SUFFIXES
    )


class QueueFiles:
    """Polled data has its own logs, so dropping its oldest never touches acknowledged data."""

    def __init__(self, folder: Path, max_bytes: int = 2**30, max_dead_bytes: int = 2**30) -> None:
        self.acknowledged, self.polled = (logs_of_lines(folder, kind, max_bytes) for kind in _KINDS)
        self.queued = self.acknowledged + self.polled
        self.dead = SegmentLog(folder / "dead", segment_size(max_dead_bytes))
        self.logs = *self.queued, self.dead
        self._emptying = folder / "emptying"
        self._unanswered = folder / "unanswered"
        self._dead_room = max_dead_bytes - 2 * segment_size(max_dead_bytes)

    @property
    def waiting(self) -> Mark:
        return reduce(Mark.plus, (log.waiting for log in self.queued))

    def recover(self) -> list[str]:
        """Make it ready for writing. Returns the damage that was found."""
        for log in self.logs:
            log.recover()
            saved = log.read_leftovers()
            if saved and not Leftovers.decode(saved, log.tail.offset).until:
                log.write_leftovers(b"")  # or it would seem sound once the log has grown again
        return [problem for log in self.logs for problem in log.problems]

    def read_emptying(self) -> int:
        """The side line that was being emptied, or 0. See `side_lines.py`."""
        with contextlib.suppress(OSError), self._emptying.open("rb") as file:
            saved = file.read(_EMPTYING_BYTES + 1)
            return next((line for line in SIDE_LINES if saved == _emptying_mark(line)), 0)
        return 0

    def write_emptying(self, line: int) -> None:
        """Its senders' order depends on it, so it is synced. Raises OSError."""
        self.dead.check_place()
        write_atomically(self._emptying, _emptying_mark(line), mode=0o600)

    @property
    def is_unanswered(self) -> bool:
        return os.path.lexists(self._unanswered)

    def mark_unanswered(self, is_unanswered: bool) -> None:
        """By an empty file. No data depends on it, so it is not synced and may fail."""
        with contextlib.suppress(OSError):
            if is_unanswered:
                self._unanswered.touch(0o600, exist_ok=False)
            else:
                self._unanswered.unlink()

    def bury(self, payload: Payload) -> Mark:
        """Keep a dead letter. Returns how much of the oldest had to go."""
        dead = self.dead
        before = head = dead.head
        if (excess := dead.waiting.offset + payload.extent.offset - self._dead_room) > 0:
            head = dead.mark_after(head, Mark(excess))
        dead.append_and_release([payload], head)
        return head.minus(before)

    def perform(self, action: str) -> QueueChange:
        """What `racktel queue` asks for: replay, purge or purge-dead."""
        if action == "replay":
            return self._replay()
        logs = {"purge": self.queued, "purge-dead": (self.dead,)}[action]
        total = Mark()
        for log in logs:
            total = total.plus(log.waiting)
            log.finish(log.tail)
        return QueueChange(total.batches, total.items)

    def _replay(self) -> QueueChange:
        """Each is synced in the queue before it leaves the dead letters."""
        total, batches, items = self.dead.waiting, 0, 0
        while self.dead.head < self.dead.tail:
            records, reached = self.dead.read(self.dead.head, _REPLAY_STEP_BYTES)
            if whole := [record.payload for record in records if record.payload.intact]:
                self.acknowledged[0].append(whole)
            self.dead.release(reached)
            batches += len(whole)
            items += sum(payload.items for payload in whole)
        return QueueChange(batches, items, total.batches - batches)


def _emptying_mark(line: int) -> bytes:
    return bytes((_EMPTYING_VERSION, line))


def perform(folder: Path, action: str) -> QueueChange:
    """On a queue that is not open. The caller holds the storage's lock."""
    files = QueueFiles(folder)
    try:
        files.recover()
        return files.perform(action)
    finally:
        for log in files.logs:
            log.finish(log.head)
