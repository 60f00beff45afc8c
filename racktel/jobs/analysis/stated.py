"""The intervals that a host's sources state for their readings."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from racktel.jobs.stretches import Floats, overlaps
from racktel.jobs.tracks import EARLIEST, LATEST, STATED_INTERVAL, Channel

if TYPE_CHECKING:
    from racktel.jobs.analysis.points import Points

_MOST_CHANGES = 256  # in one run; with more, the shortest interval holds throughout


class Stated(NamedTuple):
    shortest: float
    slower: tuple[tuple[float, float, float], ...] = ()  # since, until, and the interval then

    @staticmethod
    def of(statements: Sequence["Points"]) -> "Stated":
        """A change lies somewhere between two of them, so the longer interval holds there."""
        times = np.concatenate([one.times for one in statements])
        order = times.argsort(kind="stable")
        times, values = times[order], np.concatenate([one.values for one in statements])[order]
        # The first and the last hold beyond themselves.
        times, values = np.append(times, LATEST), np.append(values, values[-1])
        times, values = np.append(EARLIEST, times), np.append(values[0], values)
        shortest, longer = float(values.min()), np.maximum(values[1:], values[:-1])
        firsts = np.flatnonzero(np.diff(longer, prepend=0))
        if len(firsts) > _MOST_CHANGES:
            return Stated(shortest)
        edges = np.append(times[firsts], LATEST).tolist()
        held = zip(edges, edges[1:], longer[firsts].tolist(), strict=False)
        slower = (one for one in held if one[2] > shortest)
        return Stated(shortest, tuple(slower))

    @property
    def longest(self) -> float:
        return max([self.shortest, *(interval for *_, interval in self.slower)])

    def at_least(self, interval: float) -> "Stated":
        return self._replace(shortest=max(self.shortest, interval))

    def between(self, edges: Floats) -> Floats:
        """For each time between two edges, the longest that held in it."""
        found = np.full(len(edges) - 1, self.shortest)
        for since, until, interval in self.slower:
            found = np.maximum(found, interval * (overlaps([(since, until)], edges) > 0))
        return found

    def at(self, time: float) -> float:
        """That which held from that moment on."""
        return self.between(np.array((time, time + 1e-3))).item()


def stated_intervals(found: Mapping[Channel, "Points"]) -> dict[str, Stated]:
    """By quantity. Of two sources for one, the slower counts."""
    naming: dict[str, list[Channel]] = {}
    for channel in found:
        for name in channel.member.split() if channel.quantity == STATED_INTERVAL else ():
            naming.setdefault(name, []).append(channel)
    each = {own: Stated.of([found[one] for one in own]) for own in {*map(tuple, naming.values())}}
    return {name: each[tuple(own)] for name, own in naming.items()}
