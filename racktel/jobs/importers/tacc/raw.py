"""Parses TACC Stats raw text, of any generation, into records."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from racktel.jobs.tracks import EARLIEST, LATEST

MAX_TYPES = 500
MAX_KEYS = 2_000  # of a type
MAX_DEVICES = 100_000  # lines in a record
MAX_JOBS = 1_000  # named by a record

_NO_JOB = ("-", "0")
_UNIT = re.compile(r"([0-9]{0,9})(.*)")
_UNITS = {"KB": 1024, "kB": 1024, "cs": 1e-2, "ms": 1e-3, "us": 1e-6}


class Key(NamedTuple):
    column: int
    scale: float  # to bytes or seconds
    bits: int


Schema = dict[str, Key]


@dataclass
class RawHeader:
    host: str = ""
    schemas: dict[str, Schema] = field(default_factory=dict)
    widths: dict[str, int] = field(default_factory=dict)  # values in a line of each type
    lines: dict[str, str] = field(default_factory=dict)  # the version and schemas, as written
    version: tuple[int, ...] = ()


@dataclass
class RawRecord:
    header: RawHeader
    time: float
    host: str
    jobs: list[str]
    begins: list[str] = field(default_factory=list)
    ends: list[str] = field(default_factory=list)
    # Type, then device.
    values: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    lines: int = 0


class RawParser:
    """A bad line is passed to `problem` with its number, and costs nothing else."""

    def __init__(
        self, problem: Callable[[int, str], None], header: RawHeader | None = None
    ) -> None:
        self.header = header or RawHeader()
        self._problem = problem
        self._in_header = False
        self._record: RawRecord | None = None
        self._skipping = False  # the lines of a record whose first line was bad

    def records(self, lines: Iterable[tuple[int, str]]) -> Iterator[RawRecord]:
        for number, text in lines:
            line = text.strip()
            if not line or line[0] in "#@":
                continue
            if self._record and line[0] in "$0123456789":
                yield self._record
                self._record = None
            try:
                self._read(line)
            except ValueError as error:
                self._problem(number, str(error))
        if self._record:
            yield self._record
            self._record = None

    def _read(self, line: str) -> None:
        kind = line[0]
        if kind in "$!":
            if kind == "$" and not self._in_header:
                self.header = RawHeader()
            self._in_header = True
            self._read_header(line)
        elif kind in "0123456789":
            self._in_header, self._skipping = False, True
            self._record = self._opened(line.split())
            self._skipping = False
        elif not self._record:
            if not self._skipping:
                raise ValueError("this line stands before the first record")
        elif kind == "%":
            word, _, ids = line[1:].partition(" ")
            if word in ("begin", "end"):
                marks = self._record.begins if word == "begin" else self._record.ends
                marks[:] = _job_ids(",".join((*marks, *ids.split()[:1])))
        else:
            self._read_values(self._record, line.split())

    def _read_header(self, line: str) -> None:
        name, *words = line[1:].split() or [""]
        if line[0] == "$":
            if name.lower() == "hostname" and words:
                self.header.host = words[0]
            elif name.lower() == "tacc_stats" and words:
                self.header.version = tuple(map(int, re.findall("[0-9]{1,9}", words[0][:40])))
                self.header.lines["$"] = line
            return
        if len(words) > MAX_KEYS or len(self.header.schemas) >= MAX_TYPES:
            raise ValueError(f"more than {MAX_TYPES} types, or {MAX_KEYS:,} keys in one")
        self.header.schemas[name] = dict(_key(column, word) for column, word in enumerate(words))
        self.header.widths[name] = len(words)
        self.header.lines[name] = line

    def _opened(self, words: list[str]) -> RawRecord:
        if len(words) not in (2, 3) or not re.fullmatch(r"[0-9]{1,12}(\.[0-9]{0,9})?", words[0]):
            raise ValueError("expected a time, a job id and a host; the record is left out")
        if not EARLIEST < float(words[0]) < LATEST:
            raise ValueError(f"{words[0]} is no date; the record is left out")
        host = words[2] if len(words) == 3 else self.header.host
        if not host:
            raise ValueError("the record names no host, and there is no $hostname line")
        return RawRecord(self.header, float(words[0]), host, _job_ids(words[1]))

    def _read_values(self, record: RawRecord, words: list[str]) -> None:
        name = words[0]
        width = self.header.widths.get(name)
        if width is None:
            raise ValueError(f"there is no schema line for `{name[:40]}`")
        if name == "proc":  # nothing is taken from it, and its devices may contain blanks
            return
        if len(words) != width + 2:
            raise ValueError(f"`{name}` has {width} values, and this line {max(len(words) - 2, 0)}")
        digits = "".join(words[2:])
        if not (digits.isascii() and digits.isdigit()) or max(map(len, words[2:])) > 20:
            raise ValueError(f"a value of `{name}` is not a whole number of at most 20 digits")
        record.lines += 1
        if record.lines > MAX_DEVICES:
            raise ValueError(f"the record has more than {MAX_DEVICES:,} lines")
        record.values.setdefault(name, {})[words[1]] = [*map(int, words[2:])]


def _job_ids(text: str) -> list[str]:
    ids = [word for word in dict.fromkeys(text.split(",")) if word and word not in _NO_JOB]
    if len(ids) > MAX_JOBS:
        raise ValueError(f"the record names more than {MAX_JOBS:,} jobs")
    return ids


def _key(column: int, word: str) -> tuple[str, Key]:
    name, *flags = word.split(",")
    scale, bits = 1.0, 64
    for flag in flags:
        if flag.startswith("U=") and (unit := _UNIT.fullmatch(flag[2:])):
            scale = float(unit[1] or 1) * _UNITS.get(unit[2], 1)
        elif flag.startswith("W="):
            if not re.fullmatch("[0-9]{1,2}", flag[2:]) or not 0 < int(flag[2:]) <= 64:
                raise ValueError(f"`{flag[:20]}` is not a width from 1 to 64 bits")
            bits = int(flag[2:])
    return name.lower(), Key(column, scale, bits)
