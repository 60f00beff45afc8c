"""What a source fills in during one poll. It turns plain values into frames."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from racktel.model.attributes import Attributes, Value
from racktel.model.layout import Frame, Layout, order_by_metric
from racktel.model.resource import INSTANCE, Resource
from racktel.model.series import COUNT, FIRST_BUCKET, SUM, Metric, Scope, Series

_Key: TypeAlias = tuple[Metric, Attributes]
_HistogramKey: TypeAlias = tuple[Metric, Attributes, tuple[float, ...], bool]
_WHOLE = (int, np.integer)


class Arrangement:
    """A layout for series in the order a source gave them, and where their cells go in it."""

    def __init__(self, scope: Scope, key: object, series: list[Series]) -> None:
        self.key = key
        first: dict[tuple[str, Attributes], int] = {}
        for index, one in enumerate(series):
            first.setdefault((one.metric.name, one.attributes), index)
        unique = list(first.values())
        self.repeats = len(series) - len(unique)
        chosen = [unique[i] for i in order_by_metric([series[i] for i in unique])]
        self.layout = Layout(scope, (series[i] for i in chosen))
        self.cells = Layout(scope, series).cells_of(chosen)


class Poll:
    """One poll of one target. It reuses the layouts of the poll before."""

    def __init__(
        self,
        scope: Scope,
        time_ns: int,
        problem: Callable[[str, str], None],
        earlier: Mapping[tuple[Resource, int], Arrangement],
    ) -> None:
        self.scope = scope
        self.time_ns = time_ns
        self.problem = problem
        self.earlier = earlier
        self.arrangements: dict[tuple[Resource, int], Arrangement] = {}
        self.groups: dict[Resource, Readings] = {}
        self.frames: list[tuple[Resource, Frame]] = []

    def readings(self, resource: Resource) -> "Readings":
        if resource not in self.groups:
            self.groups[resource] = Readings(self, resource)
        return self.groups[resource]

    def finish(self) -> list[tuple[Resource, Frame]]:
        for readings in self.groups.values():
            readings._finish()
        self.groups.clear()  # or this cycle would keep the frames until the next collection
        return self.frames


class Readings:
    """The values of one resource in one poll. Labels that are None or empty are left out."""

    def __init__(self, poll: Poll, resource: Resource) -> None:
        self.time_ns = poll.time_ns
        self.resource = resource
        self._poll = poll
        self._tables = 0
        self._integer_keys: list[_Key] = []
        self._integers: list[float] = []
        self._float_keys: list[_Key] = []
        self._floats: list[float] = []
        self._histogram_keys: list[_HistogramKey] = []
        self._histograms: list[NDArray[np.uint64]] = []

    def add(self, metric: Metric, value: float | None, /, **labels: Value) -> None:
        """One gauge or counter value. None is a missing reading, which is absent, never 0."""
        if value is None:
            return
        key = metric, tuple(labels.items())
        if metric.integer and isinstance(value, _WHOLE) and -(2**63) <= value < 2**63:
            self._integer_keys.append(key)
            self._integers.append(value)
        else:
            self._floats.append(float(value))
            self._float_keys.append(key)

    def add_histogram(
        self,
        metric: Metric,
        bounds: tuple[float, ...],
        counts: Sequence[int] | NDArray[Any],
        total: float | None = None,
        /,
        **labels: Value,
    ) -> None:
        """`counts` has one entry for each upper bound, and one for all that is above the last."""
        cells = np.zeros(FIRST_BUCKET + len(bounds) + 1, np.uint64)
        cells[FIRST_BUCKET:] = counts
        cells[COUNT] = cells[FIRST_BUCKET:].sum()
        cells.view(np.float64)[SUM] = total or 0.0
        self._histogram_keys.append((metric, tuple(labels.items()), bounds, total is not None))
        self._histograms.append(cells)

    def add_table(
        self, metrics: Sequence[Metric], rows: Sequence[Attributes], values: NDArray[Any]
    ) -> None:
        """Many values at array speed: `values[r, m]` is `metrics[m]` with the labels `rows[r]`.

        The array's type decides: int64, uint64 or float64.
        """
        if values.shape != (len(rows), len(metrics)) or values.itemsize != 8:
            raise ValueError(f"a table of shape {values.shape} does not fit its rows and metrics")
        is_float = values.dtype.kind == "f"
        self._tables += 1
        arrangement = self._arrange(
            self._tables,
            (tuple(metrics), tuple(rows), is_float),
            lambda: [Series.number(m, _given(row), is_float) for row in rows for m in metrics],
        )
        cells = values.ravel().view(np.uint64)[arrangement.cells]
        layout = arrangement.layout
        make = layout.unsigned_frame if values.dtype.kind == "u" else layout.frame
        self.add_frame(self.resource, make(cells, self.time_ns))

    def add_frame(self, resource: Resource, frame: Frame) -> None:
        """For a source that keeps layouts of its own. Start times of 0 are filled in."""
        if frame.items:
            self._poll.frames.append((resource, frame))

    def about(self, attributes: Mapping[str, Value]) -> "Readings":
        """The readings of something else, such as a job: this resource with `attributes` set."""
        merged = {**self.resource.attributes, **attributes}
        if INSTANCE not in attributes:  # a stock backend tells resources apart by this alone
            own = self.resource.attributes.get(INSTANCE, "")
            merged[INSTANCE] = "/".join(map(str, (own, *attributes.values())))
        return self._poll.readings(Resource.of(merged))

    def problem(self, reason: str, detail: str) -> None:
        """Count and log a fault that costs only part of the poll. `reason` becomes a label."""
        self._poll.problem(reason, detail)

    def _arrange(self, place: int, key: object, series: Callable[[], list[Series]]) -> Arrangement:
        arrangement = self._poll.earlier.get((self.resource, place))
        if arrangement is None or arrangement.key != key:
            arrangement = Arrangement(self._poll.scope, key, series())
        if arrangement.repeats:
            self.problem("duplicate", f"{arrangement.repeats} series came twice; kept the first")
        self._poll.arrangements[self.resource, place] = arrangement
        return arrangement

    def _finish(self) -> None:
        key = self._integer_keys, self._float_keys, self._histogram_keys
        if any(key):
            arrangement = self._arrange(0, key, self._series)
            integers = np.array(self._integers, np.int64).view(np.uint64)
            floats = np.array(self._floats, np.float64).view(np.uint64)
            cells = np.concatenate((integers, floats, *self._histograms))[arrangement.cells]
            self.add_frame(self.resource, arrangement.layout.frame(cells, self.time_ns))

    def _series(self) -> list[Series]:
        return [
            *(Series.number(metric, _given(labels)) for metric, labels in self._integer_keys),
            *(Series.number(metric, _given(labels), True) for metric, labels in self._float_keys),
            *(
                Series.histogram(metric, _given(labels), bounds, has_sum)
                for metric, labels, bounds, has_sum in self._histogram_keys
            ),
        ]


def _given(labels: Attributes) -> Attributes:
    return tuple(pair for pair in labels if pair[1] is not None and pair[1] != "")
