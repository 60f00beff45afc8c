"""The edges of histograms: round numbers that depend on the search, not on what it finds."""

import math
from typing import NamedTuple

from racktel.jobs.catalog import NUMBERS

_WHOLE = ("runtime", "wait", "nodes")  # their edges are whole numbers
_MOST_EVEN_BINS = 20
_FEWEST_BINS = 5
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_DECIMAL = [float(f"{first}e{power}") for power in range(-3, 19) for first in (1, 2, 5)]
_BY_UNIT: dict[str, list[float]] = {
    "s": [
        *(n * unit for unit in (1, _MINUTE) for n in (1, 2, 5, 10, 20, 30)),
        *(n * _HOUR for n in (1, 2, 4, 6, 12)),
        *(n * _DAY for n in (1, 2, 4, 7, 14, 30, 90, 365, 3650)),
    ],
    "%": [*range(5, 106, 5), 125, 150, *(edge for edge in _DECIMAL if edge > 150)],
    "B": [4**power for power in range(5, 31)],
}
_NODES = [1, *(2**power + 1 for power in range(24))]  # 1, 2, 3 to 4, 5 to 8, ...


class Bins(NamedTuple):
    """Each holds its lower edge. The first and the last also take what lies beyond them."""

    edges: list[float]
    logarithmic: bool


def bins_of(name: str, low: float | None = None, high: float | None = None) -> Bins:
    """Within a narrow range they are of one width, so that a bar leads to finer bars."""
    unit = NUMBERS[name].unit
    steps = _NODES if name == "nodes" else _BY_UNIT.get(unit, _DECIMAL)
    low = max(low or 0.0, 0.0)
    if high is None or not low < high < steps[-1]:
        return Bins([0.0, *map(float, steps)], unit != "%")
    if sum(low < edge <= high for edge in steps) >= _FEWEST_BINS and (low or unit in _BY_UNIT):
        return bins_of(name)
    widths = _BY_UNIT[unit] if unit in ("s", "B") else _DECIMAL
    least = max((high - low) / _MOST_EVEN_BINS, name in _WHOLE)
    width = next(width for width in widths if width >= least)
    first, last = math.floor(low / width), math.floor(high / width) + 2
    return Bins([float(round(n * width, 3)) for n in range(first, last + 1)], False)
