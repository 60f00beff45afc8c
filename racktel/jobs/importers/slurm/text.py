"""Reads `sacct --parsable2`. Nothing in it is quoted, and a job's name may hold anything."""

import contextlib
import csv
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import tzinfo
from typing import TypeVar

from racktel.errors import BadData
from racktel.jobs.identity import storable
from racktel.jobs.importers.slurm import values
from racktel.jobs.records import Record

T = TypeVar("T")

TACC_COLUMNS = """jobid user account start end submit partition timelimit jobname state nnodes
reqcpus nodelist""".split()
MAX_COLUMNS = 500
MAX_NAME_LINES = 20

_ID_COLUMNS = ("jobid", "jobidraw")
_OTHER_COLUMNS = frozenset({*TACC_COLUMNS, "elapsed", "ncpus", "alloccpus", "cluster"})
# Where users' text goes; a surplus delimiter belongs to the first of these that there is.
_FREE_TEXT = ("jobname", "comment", "submitline", "constraints", "workdir")
_DELIMITERS = "|\t;,"
_SPREADSHEETS = tuple(_DELIMITERS[1:])
_STATE = re.compile(r"([A-Z_]{1,30})\+?(?: BY (-?[0-9]{1,20})\+?)?")
_MIB = 2**20


def header_in(line: str, delimiters: Iterable[str] = _DELIMITERS) -> tuple[str, list[str]] | None:
    """The delimiter and the columns, if this is a header."""
    lowered = line.strip(" \n").lower()
    for delimiter in delimiters if "jobid" in lowered else ():
        columns = [name.strip(' "') for name in lowered.split(delimiter, MAX_COLUMNS)]
        is_row = any(name[:1].isdigit() for name in columns)  # whose name looks like a header
        if any(name in columns for name in _ID_COLUMNS) and not is_row:
            if len(_OTHER_COLUMNS.intersection(columns)) >= 2 and len(columns) <= MAX_COLUMNS:
                return delimiter, columns
    return None


def is_tacc_row(line: str) -> bool:
    cells = line.split("|")
    if len(cells) < 9 or not values.JOB_ID.fullmatch(cells[0].strip()):
        return False
    return bool(re.match(r"\s*([0-9]{4}-[0-9]{2}-|[0-9]{9})", cells[5]))


class SacctText:
    """A bad row is passed to `problem` with its line number, and costs nothing else."""

    def __init__(
        self,
        problem: Callable[[int, str], None],
        zone: tzinfo | None = None,
        cluster: str = "",
        delimiters: Iterable[str] = _DELIMITERS,
    ) -> None:
        self._problem = problem
        self._clock = values.Clock(zone)
        self._cluster = cluster
        self._delimiters = delimiters
        self._set_columns("|", TACC_COLUMNS)

    def records(self, lines: Iterable[tuple[int, str]]) -> Iterator[Record]:
        """A job's steps are added to its record."""
        job: Record | None = None
        for number, row in self._rows(lines):
            try:
                shown = row.get("jobid") or row.get("jobidraw", "")
                found = values.JOB_ID.fullmatch(shown)
                if not found:
                    raise ValueError(f"`{shown[:40]}` is not a job id")
                if not found[2]:
                    finished, job = job, None
                    if finished:
                        yield finished
                    job = self._record(storable(shown), row)
                elif job and job.id == found[1]:
                    largest = _field(row, "maxrss", values.amount)
                    job.max_rss = max(job.max_rss or 0, largest or 0) or None
            except ValueError as error:
                self._problem(number, str(error))
        if job:
            yield job

    def _set_columns(self, delimiter: str, columns: list[str]) -> None:
        self._delimiter, self._columns = delimiter, columns
        self._free = next((columns.index(name) for name in _FREE_TEXT if name in columns), None)
        self._id = next(columns.index(name) for name in _ID_COLUMNS if name in columns)

    def _rows(self, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, dict[str, str]]]:
        """A line that does not begin a row carries on the name in the row before."""
        first, pieces = 0, list[str]()
        for number, line in lines:
            line = line.removesuffix("\n")
            header = header_in(line, self._delimiters)
            if not header and not line.strip(_DELIMITERS + " "):
                continue
            if (
                pieces
                and not header
                and len(pieces) < MAX_NAME_LINES
                and self._goes_on(pieces, line)
            ):
                pieces.append(line)
                continue
            yield from self._row(first, pieces)
            first, pieces = number, [] if header else [line]
            if header:
                if not {"start", "end", "submit"}.intersection(header[1]):
                    raise BadData("it has none of the columns Start, End and Submit")
                self._set_columns(*header)
        yield from self._row(first, pieces)

    def _goes_on(self, pieces: list[str], line: str) -> bool:
        cells = line.split(self._delimiter)
        has_id = len(cells) > max(self._id, 1) and values.JOB_ID.fullmatch(cells[self._id].strip())
        if self._free is None or len(cells) >= len(self._columns):
            return False
        count = sum(piece.count(self._delimiter) for piece in pieces) + 1
        if self._free == len(self._columns) - 1:
            if count < len(self._columns) or has_id or len(cells) > 2:
                return False
            before = "".join(pieces).split(self._delimiter)[self._id]
            return not before.endswith((".batch", ".extern"))  # Slurm names these itself
        # Either the row still lacks the columns after the name, or it is cut short.
        begins_row = has_id and len(cells) > max(self._free, len(self._columns) - self._free)
        return self._free < count < len(self._columns) and not begins_row

    def _row(self, number: int, pieces: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
        if not pieces:
            return
        cells = self._cells("\n".join(pieces))
        surplus, free = len(cells) - len(self._columns), self._free
        if surplus > 0 and not cells[-1] and self._columns is TACC_COLUMNS:
            cells, surplus = cells[:-1], surplus - 1  # --parsable ends each line with a delimiter
        if surplus > 0 and free is not None:
            name = slice(free, free + surplus + 1)
            cells[name] = [self._delimiter.join(cells[name])]
        if len(cells) != len(self._columns):
            self._problem(number, f"expected {len(self._columns)} columns, found {len(cells)}")
            return
        yield number, dict(zip(self._columns, map(str.strip, cells), strict=True))

    def _cells(self, text: str) -> list[str]:
        """sacct quotes nothing, but a spreadsheet that saved its output does."""
        delimiter = self._delimiter
        if '"' in text and (delimiter in _SPREADSHEETS or (delimiter, text[0]) == ("|", '"')):
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([text], delimiter=delimiter, strict=True))
                if len(cells) == len(self._columns):
                    return cells
        return text.split(delimiter)

    def _record(self, shown: str, row: dict[str, str]) -> Record:
        raw = row.get("jobidraw") or (shown if shown.isdigit() else "")
        state = _STATE.fullmatch(row.get("state", "").upper())
        if not state and row.get("state"):
            raise ValueError(f"State `{row['state'][:40]}` is not a state such as COMPLETED")
        nodelist, listed = _field(row, "nodelist", values.nodelist) or ("", 0)
        tres = dict(re.findall(r"([^,=]+)=([^,]*)", row.get("alloctres", "")))
        record = Record(
            shown,
            storable(raw),
            storable(row.get("cluster", "")) or self._cluster,
            storable(row.get("jobname", "")),
            storable(row.get("user", "")),
            _field(row, "uid", values.amount),
            storable(row.get("account", "")),
            storable(row.get("partition", "")),
            state[1] if state else "",
            storable(row.get("exitcode", "")),
            state[2] or "" if state else "",
            time_limit=_field(row, "timelimit", values.duration),
            nodes=listed or _first(row, "nnodes", "allocnodes", "reqnodes"),
            cpus=_first(row, "alloccpus", "ncpus") or _first(tres, "cpu"),
            requested_cpus=_first(row, "reqcpus"),
            gpus=_first(tres, "gres/gpu"),
            nodelist=nodelist,
            # Zero is what `sacct --allocations` gives for every job.
            cpu_seconds=_field(row, "totalcpu", values.duration) or None,
            max_rss=_first(row, "maxrss"),
            energy_joules=_first(row, "consumedenergyraw"),
        )
        if record.time_limit is None and (minutes := _first(row, "timelimitraw")):
            record.time_limit = 60.0 * minutes
        record.memory = _field(tres, "mem", _memory) or _requested_memory(row, record)
        self._set_times(record, row)
        return record

    def _set_times(self, record: Record, row: dict[str, str]) -> None:
        read = self._clock.read
        submit = record.submit = _field(row, "submit", read)
        start = record.start = _field(row, "start", lambda text: read(text, submit))
        end = record.end = _field(row, "end", lambda text: read(text, start or submit))
        if submit is None and start is None and end is None:
            raise ValueError("the job has no time of submission, start or end")
        record.exact_times = any(row.get(name, "").isdigit() for name in ("submit", "start", "end"))
        elapsed = _first(row, "elapsedraw") or _field(row, "elapsed", values.duration)
        if start is None or elapsed is None:
            pass
        elif "end" not in row and record.state not in ("RUNNING", "SUSPENDED"):
            record.end = start + min(elapsed, 2**30)
        elif end is not None and not record.exact_times:
            if end - start == elapsed - 3600:  # the end is in the second of two like hours
                record.end = start + elapsed
            elif end - start == elapsed + 3600 and read(row["start"], start + 1) == end - elapsed:
                record.start = end - elapsed
        if start is not None and record.end is not None and record.end < start:
            raise ValueError(f"End `{row['end'][:40]}` is before Start `{row['start'][:40]}`")


def _field(row: dict[str, str], name: str, parse: Callable[[str], T]) -> T | None:
    text = row.get(name)
    if not text:
        return None
    try:
        return parse(text)
    except ValueError as error:
        raise ValueError(f"{name} `{text[:40]}` {error}") from None


def _first(row: dict[str, str], *names: str) -> int | None:
    for name in names:
        if name in row and (count := _field(row, name, values.amount)):
            return count
    return None


def _memory(text: str) -> int | None:
    return values.amount(text, _MIB)


def _requested_memory(row: dict[str, str], record: Record) -> int | None:
    """Before Slurm 21.08 it is given for each node or each CPU."""
    asked = _field(row, "reqmem", _memory)
    if not asked:
        return None
    each = {"n": record.nodes, "c": record.cpus or record.requested_cpus}
    return min(asked * (each.get(row["reqmem"][-1].lower(), 1) or 0), 2**62) or None
