"""A list's histograms as bars, each of which narrows the search to its jobs."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from racktel.jobs.model import Histogram
from racktel.jobs.portal.formats import amount, label, round_amount
from racktel.jobs.reports.filters import Range
from racktel.jobs.storage.bins import bins_of
from racktel.jobs.units import counted

_BARS_FOR_A_MIDDLE = 4


class Bar(NamedTuple):
    height: float  # from 0 to 1
    words: str
    terms: dict[str, str | None]  # to change in the address


@dataclass
class Bars:
    name: str
    title: str
    bars: list[Bar]
    low: str
    middle: str  # an edge, which shows that the steps need not be even
    middle_place: float  # from 0 to 1
    high: str
    unknown: int  # jobs that lack the figure


def bars(histogram: Histogram, within: Range, total: int) -> Bars:
    """`within` is the range that the search already has for this figure."""
    name, unit, edges = histogram.signal.name, histogram.signal.unit, histogram.edges
    lowest, *_, highest = bins_of(name, *within).edges
    drawn, tallest = [], max(histogram.counts)
    for count, (low, high) in zip(histogram.counts, pairwise(edges), strict=True):
        terms: dict[str, str | None] = {}
        if low > lowest and (within[0] is None or low > within[0]):
            terms[f"min_{name}"] = _typed(low)
        if high < highest and (within[1] is None or high <= within[1]):
            terms |= {f"max_{name}": None, f"under_{name}": _typed(high)}
        if name != "nodes":
            span = f"{round_amount(low, unit)} to under {round_amount(high, unit)}"
        else:
            span = f"{amount(low)} to " * (high - low > 1) + counted(int(high - 1), "node")
            if terms.get("under_nodes"):
                terms |= {"max_nodes": _typed(high - 1), "under_nodes": None}
        drawn.append(Bar(count / tallest, f"{span}: {counted(count, 'job')}", terms))
    half = len(drawn) // 2
    return Bars(
        name,
        label(name),
        drawn,
        low=round_amount(edges[0], unit),
        middle=round_amount(edges[half], unit) if len(drawn) >= _BARS_FOR_A_MIDDLE else "",
        middle_place=half / len(drawn),
        high=round_amount(edges[-1] - (name == "nodes"), unit),
        unknown=total - sum(histogram.counts),
    )


def _typed(edge: float) -> str:
    return repr(edge).removesuffix(".0")
