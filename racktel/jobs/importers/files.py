"""Loads accounting and TACC Stats raw files, recognising each by its content."""

import codecs
import contextlib
import gzip
import io
import os
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import IO, Any, Protocol

from racktel.errors import BadData
from racktel.jobs.importers.slurm.json_form import json_records
from racktel.jobs.importers.slurm.rows import is_surroundings, without_colour
from racktel.jobs.importers.slurm.tables import is_tacc_row, table_of
from racktel.jobs.importers.slurm.text import SacctText
from racktel.jobs.importers.tacc.channels import samples_of
from racktel.jobs.importers.tacc.intervals import HostIntervals
from racktel.jobs.importers.tacc.raw import RawParser
from racktel.jobs.records import Record
from racktel.jobs.tracks import Channel, Samples

MAX_LINE = 2**20  # characters
MAX_EXPANSION = 500  # of gzip; text of this kind shrinks about tenfold
MAX_BAD_IN_A_ROW = 10_000
_HEAD = 2**16  # characters in which a file must show what it is
_HEAD_LINES = 200
_RECORDS_AT_ONCE, _POINTS_AT_ONCE = 5_000, 200_000
_TACC_HEADER = re.compile(r"\$(tacc_stats|hpcperfstats|hostname)\s", re.IGNORECASE)
_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class JobSink(Protocol):
    """The part of `JobStore` that an import needs."""

    def add_records(self, records: Sequence[Record]) -> int: ...

    def add_samples(self, samples: Sequence[Samples]) -> None: ...


@dataclass
class ImportTotals:
    files: int = 0
    records: int = 0  # of accounting
    new_records: int = 0
    samples: int = 0
    sampled_jobs: set[str] = field(default_factory=set)
    problems: int = 0


def files_in(paths: Sequence[str]) -> list[str]:
    """Folders are searched. `current` is a second name of an archive's newest file."""
    found = []
    for path in paths:
        if not os.path.isdir(path):
            found.append(path)
        for folder, folders, names in os.walk(path):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            wanted = (n for n in sorted(names) if n != "current" and not n.startswith("."))
            found += filter(os.path.isfile, (os.path.join(folder, name) for name in wanted))
    return found


class Importer:
    """`problem` gets each fault as `file:line: cause`; `progress` each count of bytes read."""

    def __init__(
        self,
        store: JobSink,
        problem: Callable[[str], None],
        progress: Callable[[int], None] = lambda _: None,
        zone: tzinfo | None = None,
        cluster: str = "",
        nominal_ghz: float | None = None,
    ) -> None:
        self.totals = ImportTotals()
        self._store, self._problem, self._progress = store, problem, progress
        self._zone, self._cluster, self._nominal_ghz = zone, cluster, nominal_ghz
        # Named by the time, so that a corrected clock replaces the one given before.
        self._clock = Channel("nominal_ghz", f"{time.time_ns():020d}")
        self._records: list[Record] = []
        self._intervals = HostIntervals()
        self._samples: list[Samples] = []
        self._points = 0
        self._path = ""
        self._bad_in_a_row = 0

    def load(self, path: str) -> None:
        """`-` is standard input. Call `flush` after the last file."""
        self._path, self._bad_in_a_row = path, 0
        try:
            with contextlib.ExitStack() as stack:
                raw = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
                self._load(_Text(raw, self._progress))
            self.totals.files += 1
        except (BadData, OSError) as error:
            self._report(f"{path}: {getattr(error, 'strerror', None) or error}")

    def flush(self) -> None:
        self.totals.new_records += self._store.add_records(self._records)
        self._store.add_samples(self._samples)
        self._records, self._samples, self._points = [], [], 0

    def _load(self, text: "_Text") -> None:
        head = [without_colour(line) for line in text.head.split("\n")[:_HEAD_LINES]]
        head = ["" if is_surroundings(line) else line for line in head]
        if "".join(head).lstrip().startswith("{"):
            self._add_records(json_records(text.read, self._bad_line, self._cluster))
        elif text.head.strip():
            # A title or a shell prompt may stand before the data.
            for skipped, line in enumerate(head):
                lines = text.lines(self._bad_line, skipped)
                if _TACC_HEADER.match(line.lstrip()):
                    self._add_samples(lines)
                    break
                if table_of(line) or is_tacc_row(line):
                    for number, earlier in enumerate(head[:skipped], 1):
                        if sum(map(bool, earlier.split("|"))) > 4:
                            self._bad_line(number, "this is neither a header nor a job")
                    parser = SacctText(self._bad_line, self._zone, self._cluster)
                    self._add_records(parser.records(lines))
                    break
            else:
                text.check()
                raise BadData(
                    "not recognised; expected `sacct --parsable2` with its header (or TACC's 13 "
                    "columns without), `sacct --json`, or a TACC Stats raw file"
                )
        text.check()

    def _add_records(self, records: Iterator[Record]) -> None:
        for record in records:
            self._bad_in_a_row = 0
            self.totals.records += 1
            self._records.append(record)
            if len(self._records) >= _RECORDS_AT_ONCE:
                self.flush()

    def _add_samples(self, lines: Iterator[tuple[int, str]]) -> None:
        for record in RawParser(self._bad_line).records(lines):
            self._bad_in_a_row = 0
            self.totals.samples += 1
            for samples in self._intervals.add(record, samples_of(record, self._cluster)):
                if self._nominal_ghz:
                    samples.add(self._clock, record.time, self._nominal_ghz)
                self.totals.sampled_jobs.add(samples.raw_id)
                self._samples.append(samples)
                self._points += len(samples.times) + 10
            if self._points >= _POINTS_AT_ONCE:
                self.flush()

    def _bad_line(self, number: int, cause: str) -> None:
        self._report(f"{self._path}:{number}: {cause}")
        self._bad_in_a_row += 1
        if self._bad_in_a_row >= MAX_BAD_IN_A_ROW:
            raise BadData(f"gave up after {MAX_BAD_IN_A_ROW:,} bad lines in a row")

    def _report(self, message: str) -> None:
        self.totals.problems += 1
        self._problem(message)


class _Counted(io.RawIOBase):
    def __init__(self, file: IO[bytes], progress: Callable[[int], None]) -> None:
        self._file, self._progress = file, progress
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self.count += len(data)
        self._progress(len(data))
        return len(data)


class _Text:
    """A file's text, gzipped or not. Damage ends it quietly, so that all before is kept."""

    def __init__(self, file: IO[bytes], progress: Callable[[int], None]) -> None:
        self._counted = _Counted(file, progress)
        self._binary: io.BufferedReader | gzip.GzipFile = io.BufferedReader(self._counted, 2**16)
        if self._binary.peek(2)[:2] == b"\x1f\x8b":
            self._binary = gzip.GzipFile(fileobj=self._binary)
        self._decoder: io.IncrementalNewlineDecoder | None = None
        self._damage = ""
        self._expanded = 0
        self.head = self._unread = self._decode(_HEAD)

    def check(self) -> None:
        if self._damage:
            raise BadData(self._damage)

    def read(self, count: int) -> str:
        text, self._unread = self._unread, ""
        return text or self._decode(count)

    def lines(self, problem: Callable[[int, str], None], skip: int) -> Iterator[tuple[int, str]]:
        """Those that are not empty, with their numbers."""
        number, rest = 0, ""
        while text := self.read(2**18):
            *lines, rest = (rest + text).split("\n")
            rest = rest[: MAX_LINE + 1]
            for line in lines:
                number += 1
                if len(line) > MAX_LINE:
                    problem(number, f"the line is longer than {MAX_LINE:,} characters")
                elif line and number > skip:
                    yield number, line
        if len(rest) > MAX_LINE:
            problem(number + 1, f"the line is longer than {MAX_LINE:,} characters")
        elif rest and not self._damage:
            yield number + 1, rest

    def _decode(self, count: int) -> str:
        data = b""
        try:
            while len(data) < count and not self._damage:
                if not (piece := self._binary.read1(count - len(data))):
                    break
                data += piece
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self._damage = "the gzip data is damaged or cut short; all before that was loaded"
        self._expanded += len(data)
        if self._expanded > MAX_EXPANSION * self._counted.count + 2**20:
            self._damage = f"it unpacks to more than {MAX_EXPANSION} times its size"
        if not self._decoder:
            encoding = "utf-16" if data.startswith(_UTF16) else "utf-8-sig"
            decoder = codecs.getincrementaldecoder(encoding)("replace")
            self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        return self._decoder.decode(data, final=len(data) < count)
