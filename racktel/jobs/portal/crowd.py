"""Thousands of lines reduced to what a screen can show, without losing the odd one out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MOST_NAMED = 6
HEAT_ROWS = 32  # besides the named
# A line stands out if it is so much further from the median than is usual, and than nothing.
_TIMES_USUAL, _SHARE_OF_LEVEL = 4, 0.05

_Numbers = NDArray[np.floating[Any]]


class HeatRow(NamedTuple):
    shown: int  # the oddest of its group
    of: str  # the group, in words; empty if it is alone


class Crowd(NamedTuple):
    quantiles: _Numbers  # at each time: the least, a tenth, the median, nine tenths, the most
    named: list[int]  # the oddest first
    unnamed: int  # how many more stand out
    rows: list[HeatRow]  # of all but the named
    group_size: int


def crowd_of(names: Sequence[str], values: _Numbers, suspects: Sequence[str]) -> Crowd:
    quantiles = _quantiles(values)
    oddness = _oddness(values, quantiles[2])
    stands_out = oddness > max(_TIMES_USUAL * float(np.median(oddness)), _SHARE_OF_LEVEL)
    is_suspect = np.isin(names, suspects) if suspects else np.zeros(len(names), bool)
    wanted = stands_out | is_suspect
    ranked = np.lexsort((-oddness, ~is_suspect))
    named = ranked[wanted[ranked]][:MOST_NAMED]
    others = np.delete(np.arange(len(names)), named)
    groups = np.array_split(others, min(HEAT_ROWS, len(others)))
    rows = [
        HeatRow(
            int(group[oddness[group].argmax()]),
            f"{names[group[0]]} to {names[group[-1]]}" if len(group) > 1 else "",
        )
        for group in groups
    ]
    return Crowd(quantiles, named.tolist(), int(wanted.sum()) - len(named), rows, len(groups[0]))


def _quantiles(values: _Numbers) -> _Numbers:
    """One sort, which puts NaN last: several times faster than nanpercentile."""
    ordered = np.sort(np.ascontiguousarray(values.T), axis=1)
    last = np.maximum((~np.isnan(ordered)).sum(axis=1) - 1, 0)
    places = np.rint(np.outer((0, 0.1, 0.5, 0.9, 1), last)).astype(int)
    return np.asarray(ordered[np.arange(len(ordered)), places])


def _oddness(values: _Numbers, median: _Numbers) -> _Numbers:
    """Each line's distance from the median, as a share of its level. Silence is far from it."""
    level = np.fmax.reduce(np.abs(median), initial=0) or np.fmax.reduce(values, None, initial=0)
    distances = (values - median) / (level or 1)
    is_missing = np.isnan(values)
    is_expected = is_missing.mean(axis=0) < 0.5
    is_expected[:1] = is_expected[-1:] = False  # nodes neither start nor report in step
    np.copyto(distances, is_expected, where=is_missing)
    return np.asarray(np.sqrt(np.einsum("nt,nt->n", distances, distances) / max(len(median), 1)))
