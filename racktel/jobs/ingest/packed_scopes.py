"""Parts a scope that holds several readings of its series, which OTLP allows.

Figures add up a frame's series as devices, so each frame must be of one reading.
"""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from racktel.caching import BoundedCache
from racktel.model.layout import Frame, Layout, PerLayout
from racktel.model.series import Kind, Scope, Series
from racktel.model.template import Words

_CACHED_SERIES = 200_000


def first_places(layout: Layout) -> list[int] | None:
    """For each point, where its series first stands. None if no series comes twice."""
    firsts: dict[object, int] = {}
    places = [
        firsts.setdefault((one.metric.name, one.attributes), place)
        for place, one in enumerate(layout.series)
    ]
    return places if len(firsts) < layout.count else None


def number_columns(frame: Frame) -> Words:
    """Each point's start, time and first cell."""
    return np.stack((frame.starts, frame.times, frame.values[frame.layout.first_cell[:-1]]))


class Unpacker:
    def __init__(self) -> None:
        self._first_places = PerLayout(first_places)
        self._layouts: BoundedCache[tuple[Scope, tuple[Series, ...]], Layout]
        self._layouts = BoundedCache(_CACHED_SERIES)

    def readings(self, frame: Frame) -> Iterator[Frame]:
        """The oldest first. A reading's points may differ in time, so it ends at a repeat."""
        if (firsts := self._first_places(frame.layout)) is None:
            yield frame
            return
        series, columns, times = frame.layout.series, number_columns(frame), frame.times.tolist()
        numbers = (place for place, one in enumerate(series) if one.metric.kind <= Kind.SUM)
        reading: dict[int, int] = {}  # each point's place, by its series' first
        for _, places in groupby(sorted(numbers, key=times.__getitem__), times.__getitem__):
            points = {firsts[place]: place for place in places}
            if not reading.keys().isdisjoint(points):
                yield self._frame(frame.layout, columns, reading)
                reading = {}
            reading |= points
        if reading:
            yield self._frame(frame.layout, columns, reading)

    def _frame(self, whole: Layout, columns: Words, reading: dict[int, int]) -> Frame:
        places = [reading[first] for first in sorted(reading)]
        key = whole.scope, tuple(whole.series[place] for place in places)
        layout = self._layouts.get(key) or self._layouts.put(key, Layout(*key), len(places))
        return Frame(layout, columns[:, places].ravel())
