"""Finds the rows in sacct's output, among whatever a terminal or an editor has added."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from racktel.errors import BadData
from racktel.jobs.importers.slurm.columns import TACC_COLUMNS, TIME_COLUMNS, fits
from racktel.jobs.importers.slurm.tables import AlignedTable, NoReading, SacctTable, table_of

MAX_ROW_LINES = 200  # a name, or the script of `sbatch --wrap`, may hold new lines

_COLOUR = re.compile(r"\x1b\[(?:[0-9;]{0,40}[mK]|\?[0-9]{1,4}[hl])|\x1b\][^\x07]{0,500}\x07")
_SURROUNDINGS = re.compile(
    r"""\s*(?: (?:```|~~~)\w*\s*$ | </?(?:pre|code)> | \{(?:code|noformat)\} | sacct:?\s
        | --More-- | \(END\) | (?:logout|exit|\^C)\s*$ | Script\ (?:started|done)\ on
        | (?:\([\w.-]+\)\ )?
          (?: \[[\w.-]+@[^\]]*\] | [\w.-]+@[\w.-]++[^$#%>|]{0,200} | [a-z-]*sh[\d.-]* )?
          \ ?[$#%>](?:\s|$) )""",
    re.VERBOSE,
)
_RULE = re.compile(r"\s*-+(?: -+)+\s*")
_NO_CONTENT = re.compile(r"""[\s|;,"=+:-]*""")


class SacctRow(NamedTuple):
    line: int
    cells: dict[str, str]
    cut_short: list[str]


def without_colour(line: str) -> str:
    return _COLOUR.sub("", line) if "\x1b" in line else line


def is_surroundings(line: str) -> bool:
    """A prompt, a code fence or one of sacct's warnings."""
    return bool(_SURROUNDINGS.match(line))


class RowReader:
    """With a `delimiter` the text comes straight from sacct; without, it may have been pasted."""

    def __init__(
        self, problem: Callable[[int, str], None], used: Collection[str], delimiter: str = ""
    ) -> None:
        self._problem, self._used, self._delimiter = problem, used, delimiter
        self._table = SacctTable(TACC_COLUMNS, "|")

    def rows(self, lines: Iterable[tuple[int, str]]) -> Iterator[SacctRow]:
        pieces: list[tuple[int, str]] = []  # the line that began a row, and those after it
        cells: list[str] = []  # of the first
        header = ""  # if it was the line before
        for number, line in lines:
            line = line.removesuffix("\n")
            line = line if self._delimiter else without_colour(line)
            if header and _RULE.fullmatch(line):
                self._use_rule(header, line)
            header = ""
            table = table_of(line, self._delimiter)
            if table and not is_surroundings(line):
                yield from self._rows_in(pieces, cells, is_followed=False)
                pieces, header, self._table = [], line, table
                continue
            if not line[:1].isdigit():
                is_awaited = pieces and len(cells) < len(self._table.columns)
                if not line or (not is_awaited and self._is_no_row(line)):
                    continue
            split = self._table.split(line)
            if not pieces or len(pieces) >= MAX_ROW_LINES or self._table.begins_row(split):
                yield from self._rows_in(pieces, cells, is_followed=True)
                pieces, cells = [], split
                if not any(name in self._table.columns for name in TIME_COLUMNS):
                    raise BadData("it has none of the columns Start, End and Submit")
            pieces.append((number, line))
        yield from self._rows_in(pieces, cells, is_followed=False)

    def _use_rule(self, header: str, rule: str) -> None:
        try:
            if self._table.delimiter == " ":
                self._table = AlignedTable(header, rule)
        except ValueError as error:
            raise BadData(str(error)) from None

    def _is_no_row(self, line: str) -> bool:
        if self._delimiter or _NO_CONTENT.fullmatch(line):
            return not self._delimiter
        cells = self._table.split(line)
        is_whole = len(cells) >= len(self._table.columns) and "sacct " not in line
        return is_surroundings(line) and not (is_whole and any(fits("jobid", c) for c in cells))

    def _rows_in(
        self, pieces: list[tuple[int, str]], cells: list[str], is_followed: bool
    ) -> Iterator[SacctRow]:
        """The first row takes the lines that it needs. Any others are reported one by one."""
        if not pieces:
            return
        try:
            row, taken = self._shortest_row(pieces, cells)
            if len(pieces) > taken:
                taken += self._extend(row, pieces[taken - 1 :], is_followed)
            yield SacctRow(pieces[0][0], row, self._table.cut_short(row))
        except ValueError as error:
            taken = 1
            self._problem(pieces[0][0], str(error))
        for piece in pieces[taken:]:
            if not self._is_no_row(piece[1]):
                yield from self._rows_in([piece], self._table.split(piece[1]), False)

    def _shortest_row(
        self, pieces: list[tuple[int, str]], cells: list[str]
    ) -> tuple[dict[str, str], int]:
        table = self._table
        if len(pieces) == 1:
            return table.row(cells, self._used), 1

        def fitting(count: int) -> dict[str, str] | None:
            cells = table.split("\n".join(line for _, line in pieces[:count]))
            if len(cells) == len(table.columns) and not all(map(fits, table.columns, cells)):
                return None
            with contextlib.suppress(NoReading):
                return table.row(cells, self._used)
            return None

        for count in range(1, len(pieces) + 1):
            if row := fitting(count):
                # A text with both a delimiter and a new line can make part of a row seem whole.
                are_short = all(len(table.split(p)) < len(table.columns) for _, p in pieces[1:])
                longest = (are_short and fitting(len(pieces))) or row
                table.require_agreement([row, longest], set(self._used) - {table.columns[-1]})
                return row, count
        return table.row(cells, self._used), 1

    def _extend(self, row: dict[str, str], pieces: list[tuple[int, str]], is_followed: bool) -> int:
        """Adds to the row's last text the lines after `pieces[0]` that carry it on."""
        table, last = self._table, self._table.columns[-1]
        is_name = last == "jobname"
        if not table.ends_in_text or (is_name and row[last] in ("batch", "extern")):
            return 0
        if is_name and not (is_followed or self._delimiter):
            return 0  # a remark under the table is far more likely
        for count, (number, line) in enumerate(pieces[1:]):
            limit = 3 if is_name else len(table.columns)
            is_apart = is_name and number != pieces[count][0] + 1
            if not self._delimiter and (is_apart or len(table.split(line)) >= limit):
                return count
            row[last] += f"\n{line}"
        return len(pieces) - 1
