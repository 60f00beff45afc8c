"""An application's usual figures, made so that no single user or job shows in them."""

import statistics
from collections.abc import Sequence

from racktel.jobs.advice.model import UsualFigure

FIGURES = ("cpu_efficiency", "gpu_efficiency", "memory_efficiency", "mem_hwm", "runtime", "nodes")
LEAST_OWN_RUNS = 3

_BLENDED = 3
_PERCENT_STEP = 5


def usual_figure(name: str, values: Sequence[float], own: float | None) -> UsualFigure:
    """A true quartile is one of the values, so each is the mean of the three nearest to it."""
    ranked, quartiles = sorted(values), []
    for share in 0.25, 0.5, 0.75:
        first = min(max(round(share * (len(ranked) - 1)) - 1, 0), len(ranked) - _BLENDED)
        mean = statistics.fmean(ranked[first : first + _BLENDED])
        is_percent = name.endswith("_efficiency")
        rough = round(mean / _PERCENT_STEP) * _PERCENT_STEP if is_percent else f"{mean:.2g}"
        quartiles.append(float(rough))
    low, median, high = quartiles
    return UsualFigure(name, low, median, high, own)
