"""Places the files that a search has newly found: known content in a new place, a copy, or new."""

import os
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from .attributes import file_attributes
from .content import LogFile
from .rotation import Relatives, unrotated
from .settings import FilelogSettings
from .tail import CHECKED_BYTES, FileMark, Tail, inode_of

MAX_FILES = 20_000
FILES_FOR_ANY_OWNER = 1000  # even past MAX_FILES, up to twice that
NO_INODE = 0, 0


class Sighting(NamedTuple):
    location: str
    status: os.stat_result
    rotated_from: str = ""  # if `include` does not match it, the path that it lies beside
    is_unseen: bool = True  # and whether it was written there after the last look


_Finder = Callable[[Sighting, LogFile, bytes], Tail | None]  # the bytes are its first ones


class _Tracker(Protocol):
    """What placing needs of `FileTracker`, which owns the open files."""

    unpacks: bool
    retired: list[Tail]
    rotated: dict[str, int]

    def file_of(self, tail: Tail) -> LogFile: ...
    def hold(self, tail: Tail, file: LogFile) -> None: ...
    def release(self, tail: Tail) -> None: ...
    def complain(self, text: str) -> None: ...


class FilePlacer:
    """For one search. It adds to `live` each tail that it gives a file.

    The `unsettled` have just lost their files or their names. `owners` counts files by user.
    """

    def __init__(
        self,
        settings: FilelogSettings,
        tracker: _Tracker,
        live: dict[Tail, None],
        unsettled: list[Tail],
        owners: Counter[int],
    ) -> None:
        self._settings = settings
        self._tracker = tracker
        self._live = live
        self._owners = owners
        self._homeless = dict.fromkeys(t for t in tracker.retired + unsettled if t.head_size)
        self._by_inode = {tail.inode: tail for tail in self._homeless}
        self._by_path = {tail.path: tail for tail in unsettled}
        self._relatives = Relatives([*self._homeless, *live])
        self.is_overtaken = False  # a rotation may have gone on meanwhile

    def place(self, newcomers: list[Sighting], from_end: bool) -> None:
        packing = {f"{n.location}.gz" for n in newcomers if unrotated(n.location) != n.location}

        def turn(one: Sighting) -> tuple[object, ...]:
            """Renamed files claim their tails first, then copies do."""
            is_renamed, location = inode_of(one.status) in self._by_inode, one.location
            is_last = location in packing  # until it is done, its time is not its lines'
            return is_last, not is_renamed, location in self._by_path, len(location), location

        in_turn = sorted(newcomers, key=turn)
        rest = [n for n in in_turn if not (self._claims(n) and self._try(n, self._known))]
        other = partial(self._other, from_end=from_end)
        for one in sorted(rest, key=lambda one: (len(one.location), one.location)):
            self._try(one, other)  # originals before their copies

    def _gone(self, one: Sighting) -> list[Tail]:
        relatives = self._relatives.of(one.location)
        return [t for t in relatives if t in self._homeless and t not in self._live]

    def _claims(self, one: Sighting) -> list[Tail]:
        own = self._by_inode.get(inode_of(one.status)), self._by_path.get(one.location)
        return [t for t in own if t and t in self._homeless and _is_replaced(t)] + self._gone(one)

    def _known(self, one: Sighting, file: LogFile, head: bytes) -> Tail | None:
        return _continued(self._claims(one), file, head)

    def _other(self, one: Sighting, file: LogFile, head: bytes, from_end: bool) -> Tail | None:
        if tail := self._known(one, file, head):  # it has grown since it was first tried
            return tail
        relatives = self._relatives.of(one.location)
        if any(self._is_copy(t, file, head) for t in relatives if t in self._live):
            return None
        tail = _cut_short(self._gone(one), file, head)
        if not tail and one.is_unseen:
            self._relatives.add(tail := self._begin(one, file, from_end))
        return tail

    def _try(self, one: Sighting, find: _Finder) -> bool:
        """Whether it is dealt with."""
        limit = MAX_FILES * (2 if self._owners[one.status.st_uid] <= FILES_FOR_ANY_OWNER else 1)
        if len(self._live) >= limit:
            self._tracker.complain(f"{one.location} is not read: {MAX_FILES:,} other files are")
            return True
        try:
            tail = self._adopt(one, find)
        except FileNotFoundError:
            self.is_overtaken = True
        except EOFError:
            pass  # an archive is looked at again until it is whole
        except OSError as error:
            self._tracker.complain(f"cannot read {one.location}: {error.strerror}")
        else:
            if not tail:
                return False
            self._homeless.pop(tail, None)
            self._live[tail] = None
            self.is_overtaken |= unrotated(tail.path) in self._tracker.rotated
        return True

    def _adopt(self, one: Sighting, find: _Finder) -> Tail | None:
        """Raises OSError and EOFError."""
        file = LogFile(one.location, unpack=self._tracker.unpacks, follow_link=not one.rotated_from)
        tail = None
        try:
            if inode_of(file.status) != inode_of(one.status):
                raise FileNotFoundError
            head = file.read(0, 2**16)
            if tail := find(one, file, head):
                self._tracker.release(tail)
                self._settle(tail, one, file, head)
            return tail
        finally:
            if not (tail and tail.file is file):
                file.close()

    def _is_copy(self, original: Tail, file: LogFile, head: bytes) -> bool:
        size = file.status.st_size
        if not head or (original.head and not begin_alike(original.head, head)):
            return False
        try:
            source = self._tracker.file_of(original)
            if not (original.head or begin_alike(source.read(0, len(head)), head)):
                return False  # it was empty when it was last looked at
            if file.is_packed:
                return True
            start = max(size - CHECKED_BYTES, 0)
            if file.read(start, size - start) == source.read(start, size - start):
                return True
            expected = original.head or head
            if source.read(0, len(expected)) == expected:
                return False
        except FileNotFoundError:
            pass
        except (OSError, EOFError):
            return False
        # It was truncated or moved during this search; the next one takes its tail to the copy.
        self.is_overtaken = True
        return True

    def _begin(self, one: Sighting, file: LogFile, from_end: bool) -> Tail:
        tail = Tail(one.rotated_from or one.location, NO_INODE)
        if file.is_other_archive and not from_end:
            self._tracker.complain(
                f"{one.location} is not read: of archives, only gzip is unpacked"
            )
        if file.is_other_archive or (from_end and file.is_packed):
            tail.read = FileMark(is_end=True)
        else:
            tail.move_to(file, file.status.st_size if from_end else file.start_of_text())
        tail.safe = tail.read
        return tail

    def _settle(self, tail: Tail, one: Sighting, file: LogFile, head: bytes) -> None:
        tail.inode, tail.location = inode_of(file.status), one.location
        tail.is_matched = not one.rotated_from
        tail.path = one.location if tail.is_matched else tail.path
        tail.attributes = file_attributes(self._settings, tail.path, file.status)
        tail.set_head(head[: self._settings.fingerprint_size])
        tail.note(file.status, time.monotonic())
        self._tracker.hold(tail, file)


def _is_replaced(tail: Tail) -> bool:
    """Not if its own file is still open under another name."""
    return tail.file is None or not tail.file.status.st_nlink


def begin_alike(one: bytes, other: bytes) -> bool:
    return bool(one and other) and one[: len(other)] == other[: len(one)]


def _continued(tails: list[Tail], file: LogFile, head: bytes) -> Tail | None:
    return next((t for t in tails if t.begins(head) and t.continues_in(file)), None)


def _cut_short(tails: list[Tail], file: LogFile, head: bytes) -> Tail | None:
    """Lines that were written between a copy and the truncation are read, but not in the copy."""
    for tail in tails:
        is_same = head and (tail.head.startswith(head) or tail.begins(head))
        if is_same and not file.read(max(tail.read.offset - 1, 0), 1):
            if file.is_packed:
                tail.read = FileMark(is_end=True)
            else:
                tail.move_to(file, file.status.st_size)
            return tail
    return None
