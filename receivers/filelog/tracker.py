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

from .attributes import file_attributes
from .content import LogFile
from .globs import Globs
from .placing import NO_INODE, FilePlacer, Sighting, begin_alike
from .rotation import Relatives, earlier_names, unrotated
from .settings import FilelogSettings
from .tail import Inode, SavedTail, Tail, inode_of

MAX_RETIRED = 1000
_RENAMED_SECONDS = 60  # a writer goes on with the old file until it is told to reopen
_DELETED_SECONDS = 5  # while it is open, its space is not freed
_MOST_SEARCHES = 4  # in one scan


class FileTracker:
    def __init__(self, settings: FilelogSettings) -> None:
        self._settings = settings
        self._globs = Globs(settings.include, settings.exclude)
        self.unpacks = settings.codec() is not None or bool(settings.compression)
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
        file = tail.file or LogFile(tail.location, unpack=self.unpacks)
        if inode_of(file.status) != tail.inode:
            file.close()
            raise FileNotFoundError
        self.hold(tail, file)
        return file

    def hold(self, tail: Tail, file: LogFile) -> None:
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

    def _search(self, matched: dict[Inode, Sighting], from_end: bool) -> list[Tail]:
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
            placer = FilePlacer(self._settings, self, live, lost + displaced, owners)
            placer.place(newcomers, from_end)
            self._is_overtaken |= placer.is_overtaken
        gone = [tail for tail in lost if tail not in live]
        self._is_overtaken |= any(tail.head_size and tail.has_more for tail in gone)
        self._retire(live, list(gone))
        return gone

    def _report_gone(self, gone: list[Tail], matched: dict[Inode, Sighting]) -> None:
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

    def _matched(self) -> dict[Inode, Sighting]:
        matched: dict[Inode, Sighting] = {}
        for path in self._globs.find(self.complain):
            try:
                status = os.stat(path)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                self.complain(f"cannot read {path}: {error.strerror}")
                continue
            if stat.S_ISREG(status.st_mode) and not self._is_too_old(status.st_mtime_ns):
                matched.setdefault(inode_of(status), Sighting(path, status))
        return matched

    def _is_too_old(self, modified_ns: int) -> bool:
        return 0 < self._settings.exclude_older_than < time.time() - modified_ns / 1e9

    def _follow(
        self, tail: Tail, matched: dict[Inode, Sighting], relatives: Callable[[], Relatives]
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
        is_copy = any(begin_alike(other.head, head) for other in relatives.of(tail.path))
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

    def _beside(self, rotated: dict[str, int]) -> Iterator[Sighting]:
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
                        yield Sighting(location, status, path, is_unseen)
                except OSError as error:
                    self._is_overtaken |= isinstance(error, FileNotFoundError)

    def _retire(self, live: dict[Tail, None], lost: list[Tail]) -> None:
        for tail in lost:
            tail.location = ""
        for tail in [tail for tail in live if not tail.is_matched]:
            if self.is_abandoned(tail) and not (tail.has_more or tail.has_unfinished):
                if tail.file and not tail.file.status.st_nlink:
                    tail.inode = NO_INODE  # the next new file may get its number
                self.release(tail)
                tail.location = ""
                del live[tail]
                lost.append(tail)
        self.tails = list(live)
        kept = [tail for tail in self.retired + lost if tail.head_size and tail not in live]
        self.retired = kept[-MAX_RETIRED:]
