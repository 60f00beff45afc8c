"""The intervals that a host's sources state for their readings."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from racktel.jobs.stretches import Floats, overlaps, where
from racktel.jobs.tracks import STATED_INTERVAL, Channel

if TYPE_CHECKING:
    from racktel.jobs.analysis.points import Points


class Stated(NamedTuple):
    shortest: float
    slower: tuple[tuple[float, float, float], ...] = ()  # since, until, and the interval then

    def between(self, edges: Floats) -> Floats:
        """For each time between two edges, the longest that held in it."""
        found = np.full(len(edges) - 1, self.shortest)
        for since, until, interval in self.slower:
            found = np.maximum(found, interval * (overlaps([(since, until)], edges) > 0))
        return found


def stated_intervals(found: Mapping[Channel, "Points"]) -> dict[str, Stated]:
    """By quantity. Of two sources for one, the slower counts."""
    by_quantity: dict[str, Stated] = {}
    for channel, points in found.items():
        if channel.quantity == STATED_INTERVAL:
            own = _stated(points)
            for name in channel.member.split():
                other = by_quantity.get(name, Stated(0))
                by_quantity[name] = Stated(max(own[0], other[0]), own.slower + other.slower)
    return by_quantity


def _stated(points: "Points") -> Stated:
    """A change lies somewhere between two statements, so the longer one holds there."""
    shortest = float(points.values.min())
    longer = np.maximum(points.values[1:], points.values[:-1])
    slower = (
        (since, until, interval)
        for interval in np.unique(longer[longer > shortest]).tolist()
        for since, until in where(longer == interval, points.times)
    )
    return Stated(shortest, tuple(slower))
