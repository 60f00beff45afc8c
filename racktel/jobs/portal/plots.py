"""The one plot of all pages: what it holds, what the browser is sent of it, and its CSV."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from racktel.jobs.portal import formats
from racktel.jobs.portal.crowd import Crowd, crowd_of
from racktel.jobs.reports.export import spreadsheet_safe

MOST_LINES = 16  # more are drawn as bands and a heat map
MOST_MARKS = 60
_DIGITS = 6

Numbers = NDArray[np.floating[Any]]


class PlotMark(NamedTuple):
    """A moment, or a stretch of time."""

    since: float
    until: float
    label: str
    tone: str = "note"  # note, warning, critical, well or active
    link: str = ""


class Limit(NamedTuple):
    value: float
    label: str


@dataclass(frozen=True)
class Plot:
    """`values[n, t]` is what `names[n]` had in the interval up to `times[t]`. NaN is a gap.

    With `periods` instead of `times` it is drawn as stacked bars. Links are from the front page.
    """

    id: str
    title: str
    unit: str = ""
    names: Sequence[str] = ()
    values: Numbers = field(default_factory=lambda: np.empty((0, 0)))
    times: Numbers = field(default_factory=lambda: np.empty(0))
    start: float | None = None  # of the first interval
    periods: Sequence[str] = ()
    period_links: Sequence[str] = ()
    link_of: Callable[[str], str] | None = None  # from one of `names`
    tones: Sequence[str] = ()  # for each of `names`, where a colour has a meaning
    noun: str = "node"  # for one of `names`
    suspects: Sequence[str] = ()  # among very many names, these are always shown
    limit: Limit | None = None
    marks: Sequence[PlotMark] = ()  # the first MOST_MARKS are drawn across the plot
    spans: Sequence[PlotMark] = ()  # drawn as labelled bars in lanes, in a plot with no values
    axis: tuple[float, float] | None = None  # plots with equal ones share their cursor and zoom
    note: str = ""


class PlotLine(NamedTuple):
    name: str
    link: str
    tone: str
    row: Numbers


class Drawing(NamedTuple):
    lines: list[PlotLine]
    crowd: Crowd | None
    top: float  # the largest value
    json: str  # for static/plots.js


def drawing(plot: Plot) -> Drawing:
    values = np.where(np.isfinite(plot.values), plot.values, np.nan)
    has_crowd = len(plot.names) > MOST_LINES and not plot.periods
    crowd = crowd_of(plot.names, values, plot.suspects) if has_crowd else None
    lines = [
        PlotLine(
            plot.names[index],
            plot.link_of(plot.names[index]) if plot.link_of else "",
            plot.tones[index] if plot.tones else f"c{(place + bool(crowd)) % 8}",
            values[index],
        )
        for place, index in enumerate(crowd.named if crowd else range(len(plot.names)))
    ]
    top = float(np.fmax.reduce(values, axis=None, initial=0))
    edges = _edges(plot)
    described: dict[str, Any] = {
        "unit": plot.unit,
        "edges": np.round(edges, 3).tolist(),
        "axis": (-0.5, len(plot.periods) - 0.5) if plot.periods else plot.axis or _extent(plot),
        "periods": plot.periods,
        "periodLinks": plot.period_links,
        "top": top,
        "lines": [
            {"name": line.name, "tone": line.tone, "values": _rounded(line.row)} for line in lines
        ],
        "limit": plot.limit and plot.limit._asdict(),
        "marks": [mark._asdict() for mark in plot.marks[:MOST_MARKS]],
        "spans": _in_lanes(plot.spans),
        "crowd": crowd
        and {
            "quantiles": _rounded(crowd.quantiles),
            "rows": [
                {"name": plot.names[row.shown], "of": row.of, "values": _rounded(values[row.shown])}
                for row in crowd.rows
            ],
        },
    }
    return Drawing(lines, crowd, top, msgspec.json.encode(described).decode())


def _edges(plot: Plot) -> Numbers:
    if plot.periods:
        return np.arange(len(plot.periods) + 1) - 0.5
    return np.append(plot.times[:1] if plot.start is None else plot.start, plot.times)


def _extent(plot: Plot) -> tuple[float, float]:
    moments = [at for mark in (*plot.marks, *plot.spans) for at in (mark.since, mark.until)]
    moments = _edges(plot).tolist() or moments or [0.0]
    return min(moments), max(*moments, min(moments) + 1)


def _rounded(values: Numbers, digits: int = 4) -> Any:
    """As lists. A float32's 17 digits would treble a page. NaN becomes JSON's null."""
    exact = values.astype(np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        sizes = np.nan_to_num(np.floor(np.log10(np.abs(exact))), neginf=0)
    scales = 10.0 ** np.clip(digits - 1 - sizes, 0, 15)
    return (np.rint(exact * scales) / scales).tolist()


def _in_lanes(spans: Sequence[PlotMark]) -> list[dict[str, Any]]:
    """Each in the first lane that is free."""
    placed: list[dict[str, Any]] = []
    busy_until: list[float] = []
    for span in sorted(spans):
        lane = next((n for n, at in enumerate(busy_until) if at <= span.since), len(busy_until))
        busy_until[lane : lane + 1] = [span.until]
        placed.append(span._asdict() | {"lane": lane})
    return placed


def as_csv(plot: Plot) -> bytes:
    """Of all its names, however few are drawn: a column for each, and an empty cell for a gap."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if not plot.names:
        writer.writerow(("since", "until", "what"))
        for mark in sorted((*plot.spans, *plot.marks)):
            writer.writerow((_iso(mark.since), _iso(mark.until), spreadsheet_safe(mark.label)))
        return text.getvalue().encode(errors="replace")
    unit = f" ({plot.unit})" * bool(plot.unit)
    names = (spreadsheet_safe(name + unit) for name in plot.names)
    writer.writerow(("period" if plot.periods else "time", *names))
    for when, row in zip(plot.periods or map(_iso, plot.times), plot.values.T, strict=True):
        # Millions of numbers may be asked for, which JSON's encoder writes ten times as fast.
        cells = msgspec.json.encode(_rounded(row, _DIGITS))[1:-1].decode().replace("null", "")
        text.write(f"{when},{cells}\n")
    return text.getvalue().encode(errors="replace")


def _iso(seconds: float) -> str:
    return formats.moment(seconds, "%Y-%m-%dT%H:%M:%SZ")
