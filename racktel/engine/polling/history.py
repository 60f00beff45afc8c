"""Compares a target's poll with the one before: when did series begin, reset and end?"""

import numpy as np

from racktel.model.layout import Frame, Layout, PerLayout
from racktel.model.resource import Resource
from racktel.model.series import Kind
from racktel.model.template import Indices


def _rising_series(layout: Layout) -> tuple[Indices, Indices]:
    """The series that only rise, and where in a row the first value of each stands."""
    series = np.flatnonzero(
        [one.metric.monotonic or one.metric.kind is Kind.HISTOGRAM for one in layout.series]
    )
    return series, layout.first_cell[series] + 2 * layout.count


_rising = PerLayout(_rising_series)


class History:
    def __init__(self) -> None:
        self._frames: dict[Resource, list[Frame]] = {}

    def advance(
        self, parts: list[tuple[Resource, Frame]], time_ns: int, set_back: bool = False
    ) -> list[tuple[Resource, Frame]]:
        """Fill in unknown start times, and return markers for the series that are gone.

        After the clock was `set_back`, every series starts afresh.
        """
        now: dict[Resource, list[Frame]] = {}
        for resource, frame in parts:
            now.setdefault(resource, []).append(frame)
        markers = []
        for resource, frames in now.items():
            before = self._frames.pop(resource, [])
            earlier = {frame.layout: frame for frame in before}
            for frame in frames:
                same = earlier.pop(frame.layout, None)
                if set_back and not frame.row[0]:
                    frame.starts[:] = frame.times
                elif not frame.row[0]:
                    _date(frame, same or _realign(before, frame))
            if earlier:
                markers += [(resource, m) for m in _gone([*earlier.values()], frames, time_ns)]
        for resource, frames in self._frames.items():
            markers += [(resource, _marker(frame.layout.ended, time_ns)) for frame in frames]
        self._frames = now
        return markers


def _date(frame: Frame, before: Frame) -> None:
    """A series starts when first seen, as OTLP says for an unknown start, or when it falls."""
    count = frame.layout.count
    frame.row[:count] = before.row[:count]
    rising, words = _rising(frame.layout)
    # Doubles that are not negative order as their bits do, so one comparison serves both types.
    if len(rising) and len(fallen := rising[frame.row[words] < before.row[words]]):
        frame.starts[fallen] = before.times[fallen]


def _realign(before: list[Frame], frame: Frame) -> Frame:
    """What the poll before would have looked like in this frame's layout."""
    layout = frame.layout
    aligned = layout.frame(frame.values, frame.times, frame.times)
    places = {series: index for index, series in enumerate(layout.series)}
    for old in before:
        for old_index, series in enumerate(old.layout.series):
            index = places.get(series)
            if index is not None:
                aligned.starts[index] = old.starts[old_index]
                aligned.times[index] = old.times[old_index]
                old_cell = old.layout.first_cell[old_index]
                aligned.values[layout.first_cell[index]] = old.values[old_cell]
    return aligned


def _gone(before: list[Frame], now: list[Frame], time_ns: int) -> list[Frame]:
    alive = {(one.metric.name, one.attributes) for frame in now for one in frame.layout.series}
    markers = []
    for frame in before:
        gone = [
            one for one in frame.layout.series if (one.metric.name, one.attributes) not in alive
        ]
        if gone:
            markers.append(_marker(Layout(frame.layout.scope, gone).ended, time_ns))
    return markers


def _marker(ended: Layout, time_ns: int) -> Frame:
    return ended.frame(np.zeros(ended.cells, np.uint64), time_ns)
