"""What a part of the source is, and the ways of reading that parts share."""

import os
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import ClassVar, NamedTuple, TypeAlias

from racktel.api import BadData, Metric
from racktel.model.attributes import Attributes
from racktel.system.kernel_files import OpenFiles, number, read_once

from .settings import HpcSettings

READING_EVERYTHING = "root or CAP_DAC_READ_SEARCH (systemd: the drop-in root-only-files.conf)"


class Column(NamedTuple):
    """A series. Its value is the kernel's whole number, times `times`, divided by `per`."""

    metric: Metric
    labels: Attributes = ()
    times: int = 1
    per: int = 1


# Parts hand back the same columns object until their series change, which is quick to notice.
Block: TypeAlias = tuple[tuple[Column, ...], list[int]]


def block_of(pairs: Iterable[tuple[Column, int | None]]) -> Block:
    present = [(column, value) for column, value in pairs if value is not None]
    return tuple(column for column, _ in present), [value for _, value in present]


class HpcPart:
    """One kind of hardware or file. Its methods may block, and run on one thread at a time."""

    name: ClassVar[str]

    def __init__(self, settings: HpcSettings) -> None:
        self.settings = settings
        self.root = settings.root_path.rstrip("/")
        self.files = OpenFiles()
        self.readers: list[Callable[[], Block]] = []
        self.denied = ""  # what is there but may not be read, and what it takes
        self.faults: list[str] = []  # since the source last looked
        self.changed = False  # set it to have discovery run before the next poll
        self.held_a_number: set[str] = set()  # files that were readable since the last discovery

    def discover(self) -> None:
        """Fill `readers`. It and `files` have been emptied."""
        raise NotImplementedError

    def read(self) -> list[Block]:
        return [reader() for reader in self.readers]

    def add_constants(self, pairs: Iterable[tuple[Column, int | None]]) -> None:
        """Values that are read only in discovery."""
        block = block_of(pairs)
        if block[0]:
            self.readers.append(lambda: block)

    def add_numbers(self, files: Iterable[tuple[str, Column]]) -> None:
        numbers = Numbers(self, files)
        if numbers.columns:
            self.readers.append(numbers.read)

    def of_host(self, file: str) -> str:
        """A file about mounts. In a container, /proc/self would describe the container's."""
        first = f"{self.root}/proc/1/{file}"
        if self.root and os.access(first, os.R_OK):
            return first
        return f"{self.root}/proc/self/{file}"


class Numbers:
    """Files that hold one number each. One that holds none now is absent."""

    def __init__(self, part: HpcPart, files: Iterable[tuple[str, Column]]) -> None:
        self._descriptors: list[int] = []
        self._unkept: list[str] = []  # these come last: once there is no room, there stays none
        self.paths: list[str] = []
        columns = []
        for path, column in files:
            try:
                descriptor = part.files.keep(path)
                is_wanted = _holds_a_number(path, descriptor, part.held_a_number)
            except PermissionError:
                part.denied = f"reading {path} needs {READING_EVERYTHING}"
                continue
            except OSError:
                continue
            if is_wanted:
                if descriptor is None:
                    self._unkept.append(path)
                else:
                    self._descriptors.append(descriptor)
                self.paths.append(path)
                columns.append(column)
        self.columns = tuple(columns)
        self._held_a_number = part.held_a_number
        self._doubted = [path for path in self.paths if path not in part.held_a_number]

    def values(self) -> list[int] | None:
        """None if any file fails; `each` then says which."""
        pread = os.pread
        try:
            values = [int(pread(descriptor, 32, 0)) for descriptor in self._descriptors]
            values += [int(read_once(path)) for path in self._unkept]
        except (OSError, ValueError):
            return None
        while self._doubted:
            self._held_a_number.add(self._doubted.pop())
        return values

    def each(self) -> list[int | None]:
        return [number(path) for path in self.paths]

    def read(self) -> Block:
        values = self.values()
        if values is None:
            return block_of(zip(self.columns, self.each(), strict=True))
        return self.columns, values


def _holds_a_number(path: str, descriptor: int | None, known: set[str]) -> bool:
    """Or was readable lately: a moment's failure must not cost all polls until the next look."""
    was_known = path in known
    known.discard(path)
    try:
        int(read_once(path) if descriptor is None else os.pread(descriptor, 32, 0))
    except PermissionError:
        raise
    except (OSError, ValueError):  # such as "N/A (no PMA)"
        return was_known
    known.add(path)
    return True


class NamedLines:
    """A file of `name value [kB]` lines. It finds the values' places once, among the words."""

    def __init__(
        self, files: OpenFiles, path: str, describe: Callable[[str, int], Column | None]
    ) -> None:
        """`describe` gets a line's name and the bytes in its unit."""
        self._files, self._path, self._describe = files, path, describe
        self._columns: tuple[Column, ...] = ()
        self._word_count = -1
        self._names: object = None

    def read(self) -> Block:
        data = self._files.read(self._path)
        words = data.split()
        if len(words) != self._word_count or self._pick_names(words) != self._names:
            self._learn(data, words)
        try:
            return self._columns, [int(words[place]) for place in self._places]
        except ValueError:
            self._word_count = -1
            raise BadData(f"{self._path} has a value that is no number") from None

    def _learn(self, data: bytes, words: list[bytes]) -> None:
        columns, end = [], 0
        self._places: list[int] = []
        for line in data.splitlines():
            own = line.split()
            end += len(own)
            has_unit = own[-1:] == [b"kB"]
            if len(own) >= 2 + has_unit and words[place := end - 1 - has_unit].isdigit():
                name = words[place - 1].decode(errors="replace").rstrip(":")
                if column := self._describe(name, 1024 if has_unit else 1):
                    columns.append(column)
                    self._places.append(place)
        self._columns = tuple(columns)
        places = [place - 1 for place in self._places]
        self._pick_names: Callable[[list[bytes]], object] = itemgetter(*places) if places else list
        self._word_count, self._names = len(words), self._pick_names(words)


class WhenChanged:
    """Parses a file again only if its text has changed."""

    def __init__(self, files: OpenFiles, path: str, parse: Callable[[bytes], Block]) -> None:
        self._files, self._path, self._parse = files, path, parse
        self._data: bytes | None = None
        self._block: Block = (), []

    def __call__(self) -> Block:
        data = self._files.read(self._path)
        if data != self._data:
            try:
                self._block, self._data = self._parse(data), data
            except (ValueError, IndexError):
                raise BadData(f"{self._path} is not in the kernel's format") from None
        return self._block
