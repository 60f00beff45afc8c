"""Turns timelines and histograms into coordinates; the templates make the SVG."""

import base64
import math
import struct
import warnings
import zlib
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from racktel.jobs.model import Histogram, Measure, Timeline
from racktel.jobs.stretches import rows_of

WIDTH, HEIGHT = 480, 140  # of the drawing area
MOST_LINES = 16  # more hosts are drawn as bands and a heat map
_HEAT_ROWS = 240
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)
_HEAT_COLOURS = np.array([(247, 250, 252), (154, 209, 205), (31, 122, 140), (11, 37, 69)])

Ticks = list[tuple[float, str]]


@dataclass
class Plot:
    signal: Measure
    x_ticks: Ticks
    y_ticks: Ticks
    lines: list[tuple[str, str]] = field(default_factory=list)  # host, path
    bands: list[str] = field(default_factory=list)  # all hosts, then the middle 80%
    median: str = ""
    heat_map: str = ""  # a data URL


def short(number: float) -> str:
    for size, suffix in (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if abs(number) >= size:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}" if abs(number) < 999.5 else "1k"


def short_time(seconds: float) -> str:
    for size, suffix in (86400, "d"), (3600, "h"), (60, "m"):
        if seconds >= size:
            return f"{round(seconds / size, 1):g}{suffix}"
    return f"{seconds:.2g}s"


def _round_step(rough: float) -> float:
    power = 10.0 ** math.floor(math.log10(rough))
    return next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor >= rough)


def plot(timeline: Timeline) -> Plot:
    values = np.where(np.isfinite(timeline.values), timeline.values, np.nan)
    elapsed = timeline.times - timeline.start
    span = max(float(elapsed.max(initial=0)), 1.0)
    step = _round_step(max(float(np.nanmax(values, initial=0)), 1e-6) / 4)
    if not np.nanmax(values, initial=0):
        step = 0.25
    top = 4 * step
    every = next((s for s in _TIME_STEPS if span / s <= 6), 86400 * math.ceil(span / 6 / 86400))
    result = Plot(
        timeline.signal,
        [(at / span * WIDTH, short_time(at)) for at in range(0, int(span) + 1, every)],
        [(HEIGHT * (1 - n / 4), short(n * step)) for n in range(5)],
    )
    xs = elapsed / span * WIDTH

    def heights(row: NDArray[np.floating]) -> NDArray[np.floating]:
        return np.asarray(HEIGHT * (1 - np.clip(row / top, 0, 1)))

    if len(timeline.hosts) <= MOST_LINES:
        rows = zip(timeline.hosts, values, strict=True)
        result.lines = [(host, _path(xs, heights(row))) for host, row in rows]
        return result
    low, tenth, middle, ninetieth, high = map(heights, _quantiles(values))
    result.bands = [_band(xs, low, high), _band(xs, tenth, ninetieth)]
    result.median = _path(xs, middle)
    result.heat_map = _heat_map(values, top)
    return result


def _quantiles(values: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    """One sort, which puts NaN last: several times faster than nanpercentile."""
    ordered = np.sort(np.ascontiguousarray(values.T), axis=1)
    last = np.maximum((~np.isnan(ordered)).sum(axis=1) - 1, 0)
    times = np.arange(len(ordered))
    return [ordered[times, np.rint(last * share).astype(int)] for share in (0, 0.1, 0.5, 0.9, 1)]


def _path(xs: NDArray[np.floating], ys: NDArray[np.floating]) -> str:
    """A gap where there is no reading. `h0` makes a lone point a dot."""
    commands, drawing = [], False
    for x, y in zip(xs.tolist(), ys.tolist(), strict=True):
        if not math.isnan(y):
            commands.append(f"L{x:.1f} {y:.1f}" if drawing else f"M{x:.1f} {y:.1f}h0")
        drawing = not math.isnan(y)
    return "".join(commands)


def _band(xs: NDArray[np.floating], low: NDArray[np.floating], high: NDArray[np.floating]) -> str:
    """A shape for each stretch that has readings."""
    return "".join(
        _path(np.append(xs[a:b], xs[a:b][::-1]), np.append(high[a:b], low[a:b][::-1]))
        for a, b in rows_of(~np.isnan(low))
    )


def _heat_map(values: NDArray[np.float32], top: float) -> str:
    """A row a host. Where hosts must share a row, the oddest is shown, so no outlier is lost."""
    if len(values) > _HEAT_ROWS:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # a time at which no host reported
            oddness = np.nan_to_num(np.abs(values - np.nanmean(values, axis=0))).sum(axis=1)
        groups = np.array_split(np.arange(len(values)), _HEAT_ROWS)
        values = values[[group[oddness[group].argmax()] for group in groups]]
    levels = np.where(np.isnan(values), 255, np.clip(values / top, 0, 1) * 254).astype(np.uint8)
    stops = np.linspace(0, 254, len(_HEAT_COLOURS))
    ramp = np.column_stack([np.interp(np.arange(255), stops, part) for part in _HEAT_COLOURS.T])
    palette = ramp.astype(np.uint8).tobytes() + bytes((200, 200, 200))
    scanlines = np.pad(levels, ((0, 0), (1, 0))).tobytes()  # each starts with filter type 0
    png = b"\x89PNG\r\n\x1a\n"
    for name, data in (
        (b"IHDR", struct.pack(">IIBBBBB", levels.shape[1], levels.shape[0], 8, 3, 0, 0, 0)),
        (b"PLTE", palette),
        (b"IDAT", zlib.compress(scanlines, 1)),
        (b"IEND", b""),
    ):
        png += (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )
    return "data:image/png;base64," + base64.b64encode(png).decode()


@dataclass
class Bars:
    signal: Measure
    bars: list[tuple[float, str]]  # height from 0 to 1, and what it stands for
    low: str
    high: str


def bars(histogram: Histogram) -> Bars:
    label = short_time if histogram.signal.unit == "s" else short
    edges, tallest = [label(edge) for edge in histogram.edges], max(histogram.counts, default=0)
    return Bars(
        histogram.signal,
        [
            (count / (tallest or 1), f"{count:,} jobs from {low} to {high}")
            for count, low, high in zip(histogram.counts, edges, edges[1:], strict=False)
        ],
        edges[0],
        edges[-1],
    )
