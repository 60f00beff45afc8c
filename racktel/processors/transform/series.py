"""Runs statements on metrics: once a layout on their descriptions, and then on arrays.

Only where a statement decides by a point's number, or by the time, does each frame take the long
way, point by point.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from racktel.api import BadData, BoundedCache, Frame, Layout, PerLayout, Resource, Series
from racktel.model.attributes import encode_value
from racktel.model.series import COUNT, FIRST_BUCKET, SUM, Kind
from racktel.model.template import Indices

from .drafts import NeedsNumbers, PointDraft, PointNumbers, drafts_of
from .groups import Program, ResourceDraft, ScopeDraft
from .parser import Statement
from .paths import Focus

_SERIES_BY_RESOURCE = 500_000  # in all the plans that depend on a resource's attributes
_SERIES_A_PLAN = 10  # what a plan weighs besides its series
_LAYOUTS_PER_LAYOUT = 8
_MOST_COPIES = 10  # metrics that come out, for each series that goes in


class _ArrayStep(NamedTuple):
    statement: Statement
    like: PointDraft  # one of its points, as it was before the step
    series: Indices


class _Plan(NamedTuple):
    layout: Layout
    resource: Resource | None  # if statements may have changed it
    words: Indices  # of the old row, for each of the new
    scalings: list[tuple[float, bool, Indices]]  # a factor, and cells that are doubles or not
    steps: list[_ArrayStep]
    failures: Counter[str]

    def apply(self, frame: Frame) -> Frame:
        result = Frame(self.layout, frame.row[self.words])
        with np.errstate(all="ignore"):
            for factor, is_float, cells in self.scalings:
                values = result.values.view(np.float64 if is_float else np.int64)
                values[cells] = values[cells] * factor
            for step in self.steps:
                _run_on_arrays(step, result)
        return result


class SeriesTransform:
    """One group of statements, below the level of resources."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._keys = sorted(program.uses.resource_keys)
        self._by_layout: WeakKeyDictionary[Layout, _Plan | bool] = WeakKeyDictionary()
        self._by_resource: BoundedCache[object, _Plan | bool] = BoundedCache(_SERIES_BY_RESOURCE)
        # Results that are alike share a layout, so that later stages keep their compiled work.
        self._layouts: PerLayout[BoundedCache[object, Layout]] = PerLayout(
            lambda _: BoundedCache(_LAYOUTS_PER_LAYOUT)
        )

    def apply(
        self, resource: Resource, frame: Frame, failures: Counter[str]
    ) -> tuple[Resource, Frame]:
        plan = self._kept_plan(resource, frame)
        points: list[PointDraft] = []
        if not isinstance(plan, _Plan):
            plan, points = self._plan(resource, frame, with_numbers=True)
        result = plan.apply(frame)
        if self._program.level == "datapoint" and points:
            _write_numbers(points, result)
        failures.update(plan.failures)
        return plan.resource or resource, result

    def _kept_plan(self, resource: Resource, frame: Frame) -> _Plan | bool:
        """False if the frame must go point by point."""

        def compiled() -> _Plan | bool:
            try:
                return not uses.varies and self._plan(resource, frame, with_numbers=False)[0]
            except NeedsNumbers:
                return False

        uses, layout = self._program.uses, frame.layout
        if not (uses.whole_resource or self._keys):
            if layout not in self._by_layout:
                self._by_layout[layout] = compiled()
            return self._by_layout[layout]
        read = (encode_value(resource.attributes.get(key)) for key in self._keys)
        key = layout, resource if uses.whole_resource else tuple(read)
        if (plan := self._by_resource.get(key)) is None:
            plan = self._by_resource.put(key, compiled(), layout.count + _SERIES_A_PLAN)
        return plan

    def _plan(
        self, resource: Resource, frame: Frame, with_numbers: bool
    ) -> tuple[_Plan, list[PointDraft]]:
        program, source, failures = self._program, frame.layout, Counter[str]()
        metrics, steps = drafts_of(source), _Steps()
        if with_numbers:
            _read_numbers([point for metric in metrics for point in metric.points], frame)
        at = Focus(ResourceDraft(resource), ScopeDraft(source.scope))
        if program.level == "scope":
            program.run(at, failures)
        # As in the Collector, statements also meet the metrics that they add.
        for number, metric in enumerate(metrics if program.level != "scope" else ()):
            at.metric = metric
            if number > _MOST_COPIES * source.count:
                raise BadData("statements copy their own copies; give them a `where`")
            if program.level == "metric":
                program.run(at, failures)
            for point in metric.points if program.level == "datapoint" else ():
                at.datapoint = point
                program.run(at, failures, None if with_numbers else steps.note)
        points = [point for metric in metrics for point in metric.points]
        series: list[Series] = []
        for metric in metrics:
            finished = metric.finished()
            series += [point.finished(finished) for point in metric.points]
        layout = self._shared(source, Layout(at.scope.finished(), series))
        sources = np.array([point.source for point in points], np.intp)
        cells = np.array([cell for point in points for cell in point.cells], np.intp)
        words = np.concatenate((sources, sources + source.count, cells + 2 * source.count))
        changed = at.resource.finished() if program.uses.whole_resource else None
        scalings = _scalings(points, layout)
        return _Plan(layout, changed, words, scalings, steps.ordered(program), failures), points

    def _shared(self, source: Layout, layout: Layout) -> Layout:
        known, key = self._layouts(source), layout.template.blank
        return known.get(key) or known.put(key, layout)


class _Steps:
    """Gathers, for each statement on numbers, the series of one type that it applies to."""

    def __init__(self) -> None:
        self._found: dict[tuple[Statement, bool, bool], tuple[PointDraft, list[int]]] = {}

    def note(self, statement: Statement, at: Focus) -> None:
        point = at.datapoint
        before = replace(point)
        # A trial on one number finds errors, and the type that the point will have.
        one = np.ones(1, np.int64)
        point.known = PointNumbers(one, one, one.astype(np.float64) if point.is_float else one)
        try:
            statement.run(at)
        finally:
            point.known = None
        key = statement, before.is_float, point.series.cells == 1
        self._found.setdefault(key, (before, []))[1].append(point.source)

    def ordered(self, program: Program) -> list[_ArrayStep]:
        steps = [
            _ArrayStep(k[0], like, np.array(at, np.intp)) for k, (like, at) in self._found.items()
        ]
        return sorted(steps, key=lambda step: program.statements.index(step.statement))


def _run_on_arrays(step: _ArrayStep, frame: Frame) -> None:
    series, cells = step.series, frame.layout.first_cell[step.series]
    starts, times = frame.starts.view(np.int64), frame.times.view(np.int64)
    point = replace(step.like)
    values = frame.values.view(np.float64 if point.is_float else np.int64)
    point.known = numbers = PointNumbers(starts[series], times[series], values[cells])
    step.statement.run(Focus(None, datapoint=point))
    starts[series], times[series] = numbers.start, numbers.time
    frame.values.view(np.float64 if point.is_float else np.int64)[cells] = numbers.value


def _scalings(points: list[PointDraft], layout: Layout) -> list[tuple[float, bool, Indices]]:
    found: dict[tuple[int, float, bool], list[int]] = {}
    for point, one, first in zip(points, layout.series, layout.first_cell.tolist(), strict=False):
        is_number = one.metric.kind <= Kind.SUM
        end = one.cells if one.metric.kind is Kind.SUMMARY else FIRST_BUCKET
        for turn, factor in enumerate(point.factors):
            cells = found.setdefault((turn, factor, one.is_float or not is_number), [])
            cells += [first] if is_number else range(first + SUM, first + end)
    return [(key[1], key[2], np.array(cells, np.intp)) for key, cells in sorted(found.items())]


def _read_numbers(points: list[PointDraft], frame: Frame) -> None:
    whole, doubles = (frame.values.view(kind).tolist() for kind in (np.int64, np.float64))
    starts, times = (column.view(np.int64).tolist() for column in (frame.starts, frame.times))
    for point, start, time in zip(points, starts, times, strict=True):
        first = point.cells[0]
        point.known = PointNumbers(start, time, doubles[first] if point.is_float else whole[first])
        if len(point.cells) > 1:
            point.known.count, point.known.sum = whole[first + COUNT], doubles[first + SUM]


def _write_numbers(points: list[PointDraft], frame: Frame) -> None:
    frame.starts[:] = [point.numbers.start % 2**64 for point in points]
    frame.times[:] = [point.numbers.time % 2**64 for point in points]
    for point in points:
        values = frame.values.view(np.float64 if point.is_float else np.int64)
        values[point.cells[0]] = point.numbers.value
