"""A report of totals as a table for a terminal, and as CSV."""

import csv
import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

from racktel.jobs.reports.export import spreadsheet_safe
from racktel.jobs.reports.text import printable
from racktel.jobs.totals import PREVIOUS, Report, Row
from racktel.jobs.units import duration, number


def _amount(value: float) -> str:
    return "<0.01" if 0 < value < 0.01 else number(value)


def _percent(share: float) -> str:
    return f"{share:.0%}"


class _Column(NamedTuple):
    title: str
    figure: str
    shown: Callable[[float], str] = _amount
    needs: str = ""  # it is left out unless some row has this figure


_COLUMNS = (
    _Column("JOBS", "jobs"),
    _Column("FAILED", "failed_jobs"),
    _Column("CORE-H", "core_hours"),
    _Column("WASTED", "wasted_core_hours"),
    _Column("UNMEASURED", "unmeasured_core_hours"),
    _Column("LOST", "lost_core_hours", needs="lost_core_hours"),
    _Column("UTILISATION", "utilisation", _percent, "available_core_hours"),
    _Column("GPU-H", "gpu_hours", needs="gpu_hours"),
    _Column("GPU-WASTED", "wasted_gpu_hours", needs="gpu_hours"),
    _Column("GPU-UNMEASURED", "unmeasured_gpu_hours", needs="gpu_hours"),
    _Column("GPU-UTILISATION", "gpu_utilisation", _percent, "available_gpu_hours"),
    _Column("KWH", "energy_kwh", needs="energy_kwh"),
    _Column("MEAN-WAIT", "mean_wait_hours", lambda hours: duration(hours * 3600)),
)


def table(report: Report) -> str:
    """The figures of the period before stand in brackets."""
    every = [*report.rows, report.total]
    columns = [
        column
        for column in _COLUMNS
        if not column.needs
        or any(row.get(column.needs) or row.get(PREVIOUS + column.needs) for row in every)
    ]
    keys = len(report.by)
    lines = [[*(key.upper() for key in report.by), *(column.title for column in columns)]]
    for row in report.rows:
        lines.append([*(printable(row[key]) or "-" for key in report.by), *_cells(row, columns)])
    if keys:
        lines.append(["TOTAL", *[""] * (keys - 1), *_cells(report.total, columns)])
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "".join(
        "  ".join(
            [*map(str.ljust, line[:keys], widths), *map(str.rjust, line[keys:], widths[keys:])]
        )
        + "\n"
        for line in lines
    )


def _cells(row: Row, columns: list[_Column]) -> Iterator[str]:
    for column in columns:
        now, before = (row.get(prefix + column.figure) for prefix in ("", PREVIOUS))
        text = "-" if now is None else column.shown(now)
        yield text if before is None else f"{text} ({column.shown(before)})"


def as_csv(report: Report) -> str:
    """The columns of the JSON rows, with no total, so that a spreadsheet can sum them."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*report.by, *report.total])
    for row in report.rows:
        keys = (spreadsheet_safe(printable(row[key])) for key in report.by)
        writer.writerow([*keys, *(row[name] for name in report.total)])
    return text.getvalue()
