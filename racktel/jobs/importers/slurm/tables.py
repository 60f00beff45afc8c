"""The ways in which a header says how its rows are cut: by a delimiter, or by position."""

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Collection

from racktel.jobs.importers.slurm import values
from racktel.jobs.importers.slurm.columns import (
    ID_COLUMNS,
    KNOWN,
    TACC_COLUMNS,
    TIME_COLUMNS,
    alignments,
    fits,
    is_free,
)

MAX_COLUMNS = 500

_KNOWN_NAME = re.compile("|".join(sorted(KNOWN, key=len, reverse=True)), re.IGNORECASE)
_JOB_ID = re.compile(r"job[\s_-]?id", re.IGNORECASE)
_ORNAMENT = re.compile(r'[\s"_*-]')  # as in `Job ID` or `**job_id**`
_SPREADSHEETS = ("\t", ";", ",")


class NoReading(ValueError):
    """The cells fit the columns in no way."""


class SacctTable:
    """Rows with a delimiter. sacct quotes nothing, so a user's text may hold that, or a new line.

    `padding` is what a spreadsheet that took each line for one cell has added to it.
    """

    def __init__(self, columns: list[str], delimiter: str, padding: str = "") -> None:
        self.columns = columns
        self.delimiter = delimiter
        self._padding = padding
        self._id = next(columns.index(name) for name in ID_COLUMNS if name in columns)
        self._first_free = next((at for at, name in enumerate(columns) if is_free(name)), None)
        self.ends_in_text = is_free(columns[-1])

    def split(self, text: str) -> list[str]:
        delimiter = self.delimiter
        text = text.rstrip(self._padding)
        if '"' in text and len(delimiter) == 1:
            # Slurm stores a name's `"` as a backtick, so these are a spreadsheet's.
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([text], delimiter=delimiter, strict=True))
                if len(cells) == 1 and text[0] == '"':
                    return cells[0].split(delimiter)
                if len(cells) == len(self.columns):
                    return cells
        cells = text.split(delimiter)
        if self.columns is TACC_COLUMNS and len(cells) > len(self.columns) and not cells[-1]:
            cells.pop()  # --parsable ends each line with a delimiter
        return cells

    def begins_row(self, cells: list[str]) -> bool:
        """Rather than carrying on a text of the line before."""
        columns, free = self.columns, self._first_free
        if free is None:
            return True
        if self._id > free:
            return len(cells) >= len(columns)
        if len(cells) <= max(self._id, 1) or not values.JOB_ID.fullmatch(cells[self._id].strip()):
            return False
        if len(cells) > max(free, len(columns) - free) or len(cells) >= len(columns):
            return True
        leading = list(zip(columns[:free], cells, strict=False))
        is_telling = self.ends_in_text or any(name in TIME_COLUMNS for name, _ in leading)
        return is_telling and all(fits(name, cell) for name, cell in leading)

    def row(self, cells: list[str], used: Collection[str]) -> dict[str, str]:
        """Raises ValueError unless there is just one way to read the columns that are `used`."""
        columns = self.columns
        if len(cells) == len(columns):
            return dict(zip(columns, map(str.strip, cells), strict=True))
        found = alignments(columns, cells, self.delimiter) if len(cells) > len(columns) else []
        if not found:
            raise NoReading(f"expected {len(columns)} columns, found {len(cells)}")
        rows = [self.row(one, used) for one in found]
        self.require_agreement(rows, used)
        return rows[0]

    def require_agreement(self, rows: list[dict[str, str]], used: Collection[str]) -> None:
        first = rows[0]
        if doubtful := [n for n in first if n in used and any(r[n] != first[n] for r in rows)]:
            raise ValueError(
                f"a text holds `{self.delimiter}`, so {', '.join(doubtful)} can be read in more"
                " than one way; run sacct with a --delimiter that no text holds"
            )

    def cut_short(self, row: dict[str, str]) -> list[str]:
        """The columns whose values sacct has shortened."""
        return []


class AlignedTable(SacctTable):
    """sacct's table for the terminal, which has a rule under its header, or `column -t`'s."""

    def __init__(self, header: str, rule: str = "") -> None:
        spans = [found.span() for found in re.finditer(r"\S+", rule or header)]
        if rule:
            names = [_completed(header[a:b].strip().lower(), b - a) for a, b in spans]
        else:
            names = header.lower().split()
            ends = [start - 1 for start, _ in spans[1:]] + [2**30]
            spans = [(start, end) for (start, _), end in zip(spans, ends, strict=True)]
        if not set(names).intersection(ID_COLUMNS):
            raise ValueError("the header does not stand over its rule; run sacct with --parsable2")
        super().__init__(names, " ")
        self.ends_in_text = False
        self._spans = spans
        self._is_saccts = bool(rule)

    def split(self, text: str) -> list[str]:
        encoding = "utf-8" if self._is_saccts else "utf-32-be"  # sacct pads by bytes
        line, blank = text.encode(encoding), " ".encode(encoding)
        cells, shift, size = [], 0, len(blank)
        for name, (start, end) in zip(self.columns, self._spans, strict=True):
            start, end = start * size + shift, end * size + shift
            while line[end : end + size] not in (blank, b""):
                # A number may outgrow its column and push the others along. A text may not.
                if not self._is_saccts or not line[start : start + 1].isdigit() or is_free(name):
                    return [text]
                end, shift = end + 1, shift + 1
            cells.append(line[start:end].decode(encoding, "replace"))
        return cells

    def begins_row(self, cells: list[str]) -> bool:
        return True

    def row(self, cells: list[str], used: Collection[str]) -> dict[str, str]:
        if len(cells) != len(self.columns):
            raise ValueError("it is not in line with the header; run sacct with --parsable2")
        return super().row(cells, used)

    def cut_short(self, row: dict[str, str]) -> list[str]:
        return [
            name
            for name, (start, end) in zip(self.columns, self._spans, strict=True)
            if row[name].endswith("+") and len(row[name].encode()) >= end - start
        ]


def table_of(line: str, delimiter: str = "") -> SacctTable | None:
    """None unless this line is a header. It shows its own delimiter, unless that is given."""
    if "job" not in line.lower() or len(line) > 100 * MAX_COLUMNS or not _JOB_ID.search(line):
        return None
    if not delimiter:
        between = Counter(gap.strip('"') for gap in _KNOWN_NAME.split(line)[1:-1])
        if between and not "".join(between).strip(" ") and set(between) != {" "}:
            return AlignedTable(line) if _is_header(line.lower().split()) else None
        marks = Counter[str]()
        for gap, count in between.items():
            marks[gap.strip(" ") or gap[:1]] += count
        # The text between two known names is longer where an unknown one stands in it.
        for mark in (*sorted(marks, key=lambda one: (-marks[one], len(one)))[:5], *"|\t;, "):
            if mark and (table := table_of(line, mark)):
                return table
        return None
    padding = next((s for s in _SPREADSHEETS if line.endswith(s) and s not in delimiter), "")
    names = [_ORNAMENT.sub("", name).lower() for name in line.rstrip(padding).split(delimiter)]
    return SacctTable(names, delimiter, padding) if _is_header(names) else None


def is_tacc_row(line: str) -> bool:
    cells = line.split("|")
    if len(cells) < 9 or not values.JOB_ID.fullmatch(cells[0].strip()):
        return False
    return bool(re.match(r"\s*([0-9]{4}-[0-9]{2}-|[0-9]{9})", cells[5]))


def _is_header(names: list[str]) -> bool:
    if any(name[:1].isdigit() for name in names):  # a row, whose job's name looks like a header
        return False
    known = KNOWN.intersection(names)
    return not known.isdisjoint(ID_COLUMNS) and len(known) > 2 and len(names) <= MAX_COLUMNS


def _completed(name: str, width: int) -> str:
    """A column's name is cut to its width, too."""
    longer = [known for known in KNOWN if known.startswith(name)] if len(name) == width else []
    return name if name in KNOWN or not longer else min(longer, key=len)
