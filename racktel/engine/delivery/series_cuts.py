"""Cuts frames into slices that share no series."""

import zlib
from functools import partial

from racktel.model.layout import Frame, Layout, PerLayout, Selection
from racktel.model.varying import Varying, selected, steady_frame


class SeriesCuts:
    """Even slices suit one layout. Only those by a series' own name agree between layouts."""

    MOST_SERIES = 20_000  # a layout is compiled without a break

    def __init__(self, count: int) -> None:
        self._even = PerLayout(partial(_selections, count=count, evenly=True))
        self._by_name = PerLayout(partial(_selections, count=count, evenly=False))

    def compile(self, layout: Layout, evenly: bool) -> list[tuple[int, Selection]]:
        return (self._even if evenly else self._by_name)(layout)

    def cut(self, chunk: Frame | Varying, evenly: bool) -> list[tuple[int, Frame | Varying]]:
        selections = self.compile(steady_frame(chunk).layout, evenly)
        return [(number, selected(chunk, one)) for number, one in selections] or [(0, chunk)]


def _selections(layout: Layout, count: int, evenly: bool) -> list[tuple[int, Selection]]:
    if layout.scope.is_own:
        return []
    names = [(one.metric.name, *sorted(map(repr, one.attributes))) for one in layout.series]
    distinct = dict.fromkeys(names)
    if evenly:
        numbers = {name: rank * count // len(distinct) for rank, name in enumerate(distinct)}
    else:
        numbers = {name: zlib.crc32(ascii(name).encode()) % count for name in distinct}
    slices: dict[int, list[int]] = {}
    for index, name in enumerate(names):
        slices.setdefault(numbers[name], []).append(index)
    selections = [(number, Selection(layout, chosen)) for number, chosen in slices.items()]
    for _, selection in selections:
        _ = selection.layout.template  # now, while the planner watches the time
    return selections
