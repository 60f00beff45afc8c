"""Works out which file holds which content now, through renames, copies and truncations.

All of it blocks, and runs on the receiver's one thread.
"""

import os
import resource
import stat
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from .attributes import file_attributes
from .content import LogFile
from .globs import Globs
from .rotation import Relatives, earlier_names, unrotated
from .settings import FilelogSettings
from .tail import CHECKED_BYTES, FileMark, Inode, SavedTail, Tail, inode_of

MAX_FILES = 20_000
FILES_FOR_ANY_OWNER = 1000  # even past MAX_FILES, up to twice that
MAX_RETIRED = 1000
_RENAMED_SECONDS = 60  # a writer goes on with the old file until it is told to reopen
_DELETED_SECONDS = 5  # while it is open, its space is not freed
_MOST_SEARCHES = 4  # in one scan
_NO_INODE = 0, 0


class _Sighting(NamedTuple):
    location: str
    status: os.stat_result
    rotated_from: str = ""  # if `include` does not match it, the path that it lies beside
    is_unseen: bool = True  # and whether it was written there after the last look


_Finder = Callable[[_Sighting, LogFile, bytes], Tail | None]  # the bytes are its first ones


class FileTracker:
    def __init__(self, settings: FilelogSettings) -> None:
        self._settings = settings
        self._globs = Globs(settings.include, settings.exclude)
        self._unpack = settings.codec() is not None or bool(settings.compression)
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4  # listeners need theirs
        self._max_open = max(min(settings.max_concurrent_files, descriptors), 1)
        self._open: OrderedDict[Tail, None] = OrderedDict()
        # A search can race with the rotation's later steps, so it is repeated.
        self._rotations: deque[dict[str, int]] = deque(maxlen=5)
        self._stopped_ns = 0  # until the first scan after a restart
        self._is_overtaken = False  # a rotation may have gone on during the search
        self.tails: list[Tail] = []
        self.retired: list[Tail] = []  # a copy or an archive of one of these may yet turn up
        self.rotated: dict[str, int] = {}  # the paths of `_rotations`
        self.complaints: list[str] = []

    def restore(self, saved: list[SavedTail], saved_ns: int) -> None:
        self._stopped_ns = saved_ns
        for one in saved:
            (self.retired if one.is_retired else self.tails).append(Tail.restored(one))

    def saved(self) -> list[SavedTail]:
        return [t.saved(False) for t in self.tails] + [t.saved(True) for t in self.retired]

    def complain(self, text: str) -> None:
        if len(self.complaints) < 10:
            self.complaints.append(text)

    def file_of(self, tail: Tail) -> LogFile:
        """Raises OSError."""
        file = tail.file or LogFile(tail.location, unpack=self._unpack)
        if inode_of(file.status) != tail.inode:
            file.close()
            raise FileNotFoundError
        self._hold(tail, file)
        return file

    def _hold(self, tail: Tail, file: LogFile) -> None:
        tail.file, self._open[tail] = file, None
        self._open.move_to_end(tail)
        if len(self._open) > self._max_open:
            self.release(next(iter(self._open)))

    def release(self, tail: Tail) -> None:
        self._open.pop(tail, None)
        tail.close()

    def close(self) -> None:
        for tail in list(self._open):
            self.release(tail)

    def is_abandoned(self, tail: Tail) -> bool:
        """Whether nothing more will be written to it."""
        is_deleted = tail.file is not None and not tail.file.status.st_nlink
        patience = _DELETED_SECONDS if is_deleted else _RENAMED_SECONDS
        return not tail.is_matched and time.monotonic() - tail.changed_at > patience

    def scan(self, from_end: bool = False) -> None:
        """A search that a rotation overtakes is redone at once, or newer lines would go first."""
        self._rotations.appendleft({})
        gone: list[Tail] = []
        for _ in range(_MOST_SEARCHES):
            self._is_overtaken = False
            matched = self._matched()
            gone += self._search(matched, from_end)
            if not self._is_overtaken:
                break
        if gone:
            live = set(self.tails)
            self._report_gone([tail for tail in dict.fromkeys(gone) if tail not in live], matched)

    def _search(self, matched: dict[Inode, _Sighting], from_end: bool) -> list[Tail]:
        """Returns the tails whose content it has lost."""
        owners = Counter(sighting.status.st_uid for sighting in matched.values())
        lost: list[Tail] = []
        displaced: list[Tail] = []
        rotated: dict[str, int] = {}  # by path, when the file there was last known to change
        relatives = cache(lambda: Relatives(self.retired + self.tails))  # seldom needed
        for tail in self.tails:
            path, modified_ns, was_matched = tail.path, tail.modified_ns, tail.is_matched
            if not self._follow(tail, matched, relatives):
                self.release(tail)
                lost.append(tail)
            elif was_matched and not tail.is_matched:
                displaced.append(tail)
            elif tail.path == path:
                continue
            rotated[path] = min(rotated.get(path, modified_ns), modified_ns)
        live = dict.fromkeys(self.tails)
        for tail in lost:
            del live[tail]
        known = {tail.inode for tail in live}
        if self._stopped_ns:  # a log that began meanwhile may have been rotated too
            begun = (one.location for inode, one in matched.items() if inode not in known)
            rotated, self._stopped_ns = dict.fromkeys(begun, self._stopped_ns) | rotated, 0
        self._rotations[0] = rotated | self._rotations[0]
        self.rotated = {path: ns for earlier in self._rotations for path, ns in earlier.items()}
        sightings = {inode_of(one.status): one for one in self._beside(self.rotated)} | matched
        newcomers = [one for inode, one in sightings.items() if inode not in known]
        if newcomers:
            self._place(newcomers, live, lost + displaced, owners, from_end)
        gone = [tail for tail in lost if tail not in live]
        self._is_overtaken |= any(tail.head_size and tail.has_more for tail in gone)
        self._retire(live, list(gone))
        return gone

    def _report_gone(self, gone: list[Tail], matched: dict[Inode, _Sighting]) -> None:
        for tail in gone:
            if tail.head_size and (unread := tail.size - tail.read.offset) > 0 and tail.has_more:
                self.complain(f"{tail.path} was cut or removed with {unread:,} bytes unread")
        # A tail without a head was restored, and its content has not been found since.
        unfound = {tail.path for tail in gone if tail.head_size and not tail.head}
        for path in unfound and unfound & {one.location for one in matched.values()}:
            self.complain(
                f"{path} was replaced while racktel was stopped, and the rest of what it held is "
                "not read; if it is rotated to another folder, add that one to `include`"
            )

    def _matched(self) -> dict[Inode, _Sighting]:
        matched: dict[Inode, _Sighting] = {}
        for path in self._globs.find(self.complain):
            try:
                status = os.stat(path)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                self.complain(f"cannot read {path}: {error.strerror}")
                continue
            if stat.S_ISREG(status.st_mode) and not self._is_too_old(status.st_mtime_ns):
                matched.setdefault(inode_of(status), _Sighting(path, status))
        return matched

    def _is_too_old(self, modified_ns: int) -> bool:
        return 0 < self._settings.exclude_older_than < time.time() - modified_ns / 1e9

    def _follow(
        self, tail: Tail, matched: dict[Inode, _Sighting], relatives: Callable[[], Relatives]
    ) -> bool:
        """Whether its own file still holds its content."""
        sighting = matched.get(tail.inode)
        try:
            if sighting:
                status, tail.location = sighting.status, sighting.location
            elif tail.location:
                status = self.file_of(tail).refresh()
            else:
                return False
            if not tail.is_as_noted(status):
                if sighting and not tail.head_size:
                    return False  # it was empty, and may be filling with a copy of another
                if not (tail.head_size or self._is_own_text(tail, relatives())):
                    return False
                if not self._is_intact(tail, self.file_of(tail), status):
                    return False
                tail.note(status, time.monotonic())
        except FileNotFoundError:
            return False
        except (OSError, EOFError) as error:
            if isinstance(error, EOFError) and not tail.head:
                return False  # an archive in the making has got its inode's number
            self.complain(f"cannot read {tail.location}: {getattr(error, 'strerror', error)}")
            self.release(tail)
            return sighting is not None
        if tail.is_matched and not sighting:
            tail.changed_at = time.monotonic()
        tail.is_matched = sighting is not None
        if sighting and (tail.path != sighting.location or not tail.attributes):
            tail.path = sighting.location
            tail.attributes = file_attributes(self._settings, tail.path, status)
        return True

    def _is_own_text(self, tail: Tail, relatives: Relatives) -> bool:
        """Of a file that was empty, and has been filled and moved since."""
        file = self.file_of(tail)
        head = file.read(0, self._settings.fingerprint_size)
        is_copy = any(_begin_alike(other.head, head) for other in relatives.of(tail.path))
        return not (is_copy or file.is_packed or file.is_other_archive)

    def _is_intact(self, tail: Tail, file: LogFile, status: os.stat_result) -> bool:
        head = file.read(0, max(self._settings.fingerprint_size, tail.head_size))
        if not tail.begins(head):
            return False
        tail.set_head(head)
        if tail.continues_in(file):
            return True
        if self._settings.on_truncate == "read_whole_file":
            return False
        if self._settings.on_truncate == "read_new" or status.st_size >= tail.read.offset:
            tail.move_to(file, min(tail.read.offset, status.st_size))
        return True

    def _beside(self, rotated: dict[str, int]) -> Iterator[_Sighting]:
        """What those paths may have been rotated to, whether or not `include` matches it."""
        for folder in {os.path.dirname(path) for path in rotated}:
            try:
                names = os.listdir(folder or ".")
            except OSError:
                continue
            for name in names:
                location = os.path.join(folder, name)
                earlier = (os.path.join(folder, one) for one in earlier_names(name))
                family = unrotated(location)
                path = next((p for p in (family, *earlier) if p in rotated and p != location), "")
                try:
                    if path and stat.S_ISREG((status := os.lstat(location)).st_mode):
                        is_unseen = path == family and status.st_mtime_ns > rotated[path]
                        # An empty one may be about to become a copy or an archive.
                        is_unseen &= status.st_size > 0 and not self._globs.excludes(location)
                        yield _Sighting(location, status, path, is_unseen)
                except OSError as error:
                    self._is_overtaken |= isinstance(error, FileNotFoundError)

    def _place(
        self,
        newcomers: list[_Sighting],
        live: dict[Tail, None],
        unsettled: list[Tail],
        owners: Counter[int],
        from_end: bool,
    ) -> None:
        """Each newcomer is a known content in a new place, a copy of one, or new."""
        homeless = dict.fromkeys(tail for tail in self.retired + unsettled if tail.head_size)
        by_inode = {tail.inode: tail for tail in homeless}
        by_path = {tail.path: tail for tail in unsettled}
        relatives = Relatives([*homeless, *live])
        packing = {f"{n.location}.gz" for n in newcomers if unrotated(n.location) != n.location}

        def turn(one: _Sighting) -> tuple[object, ...]:
            """Renamed files claim their tails first, then copies do."""
            is_renamed = inode_of(one.status) in by_inode
            is_last = one.location in packing  # until it is done, its time is not its lines'
            return is_last, not is_renamed, one.location in by_path, len(one.location), one.location

        def gone(one: _Sighting) -> list[Tail]:
            return [t for t in relatives.of(one.location) if t in homeless and t not in live]

        def claims(one: _Sighting) -> list[Tail]:
            own = by_inode.get(inode_of(one.status)), by_path.get(one.location)
            return [t for t in own if t and t in homeless and _is_replaced(t)] + gone(one)

        def known(one: _Sighting, file: LogFile, head: bytes) -> Tail | None:
            return _continued(claims(one), file, head)

        def other(one: _Sighting, file: LogFile, head: bytes) -> Tail | None:
            if tail := known(one, file, head):  # it has grown since it was first tried
                return tail
            if any(self._is_copy(t, file, head) for t in relatives.of(one.location) if t in live):
                return None
            tail = _cut_short(gone(one), file, head)
            if not tail and one.is_unseen:
                relatives.add(tail := self._begin(one, file, from_end))
            return tail

        def place(one: _Sighting, find: _Finder) -> bool:
            """Whether it is dealt with."""
            limit = MAX_FILES * (2 if owners[one.status.st_uid] <= FILES_FOR_ANY_OWNER else 1)
            if len(live) >= limit:
                self.complain(f"{one.location} is not read: {MAX_FILES:,} other files are")
                return True
            try:
                tail = self._adopt(one, find)
            except FileNotFoundError:
                self._is_overtaken = True
            except EOFError:
                pass  # an archive is looked at again until it is whole
            except OSError as error:
                self.complain(f"cannot read {one.location}: {error.strerror}")
            else:
                if not tail:
                    return False
                homeless.pop(tail, None)
                live[tail] = None
                self._is_overtaken |= unrotated(tail.path) in self.rotated
            return True

        rest = [n for n in sorted(newcomers, key=turn) if not (claims(n) and place(n, known))]
        for one in sorted(rest, key=lambda one: (len(one.location), one.location)):
            place(one, other)  # originals before their copies

    def _adopt(self, one: _Sighting, find: _Finder) -> Tail | None:
        """Raises OSError and EOFError."""
        file = LogFile(one.location, unpack=self._unpack, follow_link=not one.rotated_from)
        tail = None
        try:
            if inode_of(file.status) != inode_of(one.status):
                raise FileNotFoundError
            head = file.read(0, 2**16)
            if tail := find(one, file, head):
                self.release(tail)
                self._settle(tail, one, file, head)
            return tail
        finally:
            if not (tail and tail.file is file):
                file.close()

    def _is_copy(self, original: Tail, file: LogFile, head: bytes) -> bool:
        size = file.status.st_size
        if not head or (original.head and not _begin_alike(original.head, head)):
            return False
        try:
            source = self.file_of(original)
            if not (original.head or _begin_alike(source.read(0, len(head)), head)):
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
        self._is_overtaken = True
        return True

    def _begin(self, one: _Sighting, file: LogFile, from_end: bool) -> Tail:
        tail = Tail(one.rotated_from or one.location, _NO_INODE)
        if file.is_other_archive and not from_end:
            self.complain(f"{one.location} is not read: of archives, only gzip is unpacked")
        if file.is_other_archive or (from_end and file.is_packed):
            tail.read = FileMark(is_end=True)
        else:
            tail.move_to(file, file.status.st_size if from_end else file.start_of_text())
        tail.safe = tail.read
        return tail

    def _settle(self, tail: Tail, one: _Sighting, file: LogFile, head: bytes) -> None:
        tail.inode, tail.location = inode_of(file.status), one.location
        tail.is_matched = not one.rotated_from
        tail.path = one.location if tail.is_matched else tail.path
        tail.attributes = file_attributes(self._settings, tail.path, file.status)
        tail.set_head(head[: self._settings.fingerprint_size])
        tail.note(file.status, time.monotonic())
        self._hold(tail, file)

    def _retire(self, live: dict[Tail, None], lost: list[Tail]) -> None:
        for tail in lost:
            tail.location = ""
        for tail in [tail for tail in live if not tail.is_matched]:
            if self.is_abandoned(tail) and not (tail.has_more or tail.has_unfinished):
                if tail.file and not tail.file.status.st_nlink:
                    tail.inode = _NO_INODE  # the next new file may get its number
                self.release(tail)
                tail.location = ""
                del live[tail]
                lost.append(tail)
        self.tails = list(live)
        kept = [tail for tail in self.retired + lost if tail.head_size and tail not in live]
        self.retired = kept[-MAX_RETIRED:]


def _is_replaced(tail: Tail) -> bool:
    """Not if its own file is still open under another name."""
    return tail.file is None or not tail.file.status.st_nlink


def _begin_alike(one: bytes, other: bytes) -> bool:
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
