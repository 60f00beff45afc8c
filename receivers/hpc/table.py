"""Turns the parts' whole numbers into one frame, so that a poll costs a few array operations."""

from itertools import chain

import numpy as np

from racktel.api import Readings, Scope, Series
from racktel.engine.polling.readings import Arrangement
from racktel.model.attributes import Attributes

from .part import Block, Column

_LARGEST = 2**63 - 1


def _given(labels: Attributes) -> Attributes:
    return tuple(pair for pair in labels if pair[1] != "")


class SeriesTable:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._key: list[tuple[Column, ...]] | None = None

    def add_to(self, readings: Readings, blocks: list[Block]) -> None:
        key = [columns for columns, _ in blocks]
        if key != self._key:
            self._compile(list(chain.from_iterable(key)))
        self._key = key  # the newest objects, which the next comparison knows by identity
        values = list(chain.from_iterable([values for _, values in blocks]))
        try:
            numbers = np.array(values, np.int64)[self._order]
            if (numbers > self._largest).any():
                raise OverflowError
        except OverflowError:
            self._add_each(readings, list(chain.from_iterable(key)), values)
            return
        numbers *= self._times
        np.copyto(numbers.view(np.float64), numbers / self._per, where=self._layout.float_cells)
        frame = self._layout.frame(numbers.view(np.uint64), readings.time_ns)
        readings.add_frame(readings.resource, frame)

    def _compile(self, columns: list[Column]) -> None:
        series = [Series.number(c.metric, _given(c.labels), not c.metric.integer) for c in columns]
        arrangement = Arrangement(self._scope, None, series)
        self._layout, self._order = arrangement.layout, arrangement.cells
        self._times = np.array([column.times for column in columns], np.int64)[self._order]
        self._per = np.array([column.per for column in columns], np.float64)[self._order]
        self._largest = _LARGEST // self._times

    def _add_each(self, readings: Readings, columns: list[Column], values: list[int]) -> None:
        """For a value from 2^63 up, which travels as a double."""
        for (metric, labels, times, per), value in zip(columns, values, strict=True):
            if abs(value) < 2**128:
                scaled = value * times if metric.integer else value * times / per
                readings.add(metric, scaled, **dict(labels))
