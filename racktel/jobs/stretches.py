"""Sets of stretches of time. Each is a sorted list of (since, until) that do not overlap."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Stretches: TypeAlias = Sequence[tuple[float, float]]


def united(*sets: Iterable[tuple[float, float]]) -> Stretches:
    """Its arguments may be in any order, and overlap."""
    result: list[tuple[float, float]] = []
    for since, until in sorted(one for own in sets for one in own if one[1] > one[0]):
        if result and since <= result[-1][1]:
            result[-1] = result[-1][0], max(until, result[-1][1])
        else:
            result.append((since, until))
    return result


def common(one: Stretches, other: Stretches) -> Stretches:
    result, here, there = [], 0, 0
    while here < len(one) and there < len(other):
        since, until = max(one[here][0], other[there][0]), min(one[here][1], other[there][1])
        if since < until:
            result.append((since, until))
        if one[here][1] < other[there][1]:
            here += 1
        else:
            there += 1
    return result


def outside(one: Stretches, other: Stretches) -> Stretches:
    """The parts of `one` that are not in `other`."""
    if not other:
        return one
    edges = [-np.inf, *(edge for stretch in other for edge in stretch), np.inf]
    return common(one, [*zip(edges[::2], edges[1::2], strict=True)])


def length(stretches: Stretches) -> float:
    return sum(until - since for since, until in stretches)


def overlaps(stretches: Stretches, edges: Floats) -> Floats:
    """For each interval between the edges, the seconds of it that lie in the stretches."""
    if not stretches:
        return np.zeros(len(edges) - 1)
    bounds = np.array(stretches)
    passed = np.append(0.0, np.cumsum(bounds[:, 1] - bounds[:, 0]))
    found: Floats = np.diff(np.interp(edges, bounds.ravel(), np.repeat(passed, 2)[1:-1]))
    return found


def rows_of(chosen: NDArray[np.bool_]) -> list[list[int]]:
    """For each row of true values, its first index and the one after its last."""
    turns = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
    found: list[list[int]] = turns.reshape(-1, 2).tolist()
    return found


def where(chosen: NDArray[np.bool_], edges: Floats) -> Stretches:
    """The chosen intervals between the edges."""
    if not chosen.any():
        return []
    return [(float(edges[first]), float(edges[end])) for first, end in rows_of(chosen)]
