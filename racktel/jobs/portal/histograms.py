"""A list's histograms as bars; the template makes the SVG."""

from dataclasses import dataclass

from racktel.jobs.model import Histogram, Measure
from racktel.jobs.portal.formats import amount


@dataclass
class Bars:
    signal: Measure
    bars: list[tuple[float, str]]  # height from 0 to 1, and what it stands for
    low: str
    high: str


def bars(histogram: Histogram) -> Bars:
    edges = [amount(edge, histogram.signal.unit) for edge in histogram.edges]
    tallest = max(histogram.counts, default=0)
    return Bars(
        histogram.signal,
        [
            (count / (tallest or 1), f"{count:,} jobs from {low} to {high}")
            for count, low, high in zip(histogram.counts, edges, edges[1:], strict=False)
        ],
        edges[0],
        edges[-1],
    )
