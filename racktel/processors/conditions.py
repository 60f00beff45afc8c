"""Conditions on telemetry. One tree answers for a single item, or for a whole frame at once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property, reduce
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from racktel.api import Frame, Layout, PerLayout, Resource, Scope, Series
from racktel.model.attributes import Value
from racktel.processors.scopes import read_pairs

Mask: TypeAlias = NDArray[np.bool_]
Verdict: TypeAlias = "bool | Mask"  # for all of a frame's series, or for each


@dataclass
class Item:
    """A series, or else a log record, span or span event as a protobuf message."""

    resource: Mapping[str, Value]
    scope: Scope
    subject: Any = None
    span: Any = None

    @cached_property
    def attributes(self) -> Mapping[str, Value]:
        pairs = self.subject.attributes
        return dict(pairs if isinstance(self.subject, Series) else read_pairs(pairs))


class Reads(Flag):
    """What a test looks at, which decides how long its answer can be kept."""

    NOTHING = 0
    RESOURCE = auto()
    ITEM = auto()


class Condition:
    def holds(self, item: Item) -> bool:
        raise NotImplementedError

    def over(self, resource: Resource, frame: Frame) -> Verdict:
        raise NotImplementedError


class Check(Condition):
    def __init__(self, test: Callable[[Item], bool], reads: Reads) -> None:
        self._test = test
        self._reads = reads
        self._masks = PerLayout(lambda layout: self._each({}, layout))

    def holds(self, item: Item) -> bool:
        return self._test(item)

    def over(self, resource: Resource, frame: Frame) -> Verdict:
        if Reads.ITEM not in self._reads:
            return self._test(Item(resource.attributes, frame.layout.scope))
        if Reads.RESOURCE in self._reads:
            return self._each(resource.attributes, frame.layout)
        return self._masks(frame.layout)

    def _each(self, resource: Mapping[str, Value], layout: Layout) -> Mask:
        items = (Item(resource, layout.scope, one) for one in layout.series)
        return np.fromiter(map(self._test, items), np.bool_, layout.count)


class NumberCheck(Condition):
    """Compares one cell of each series that has it. An end marker has no value to compare."""

    def __init__(
        self,
        has_it: Callable[[Series], bool],
        cell: int,
        kind: type[np.generic],
        test: Callable[[Any], Mask],
    ) -> None:
        self._cell, self._kind, self._test = cell, kind, test
        self._having = PerLayout(
            lambda layout: np.flatnonzero([has_it(s) and not s.ended for s in layout.series])
        )

    def over(self, resource: Resource, frame: Frame) -> Verdict:
        having = self._having(frame.layout)
        values = frame.values[frame.layout.first_cell[having] + self._cell].view(self._kind)
        mask = np.zeros(frame.layout.count, np.bool_)
        mask[having] = self._test(values)
        return mask


class Not(Condition):
    def __init__(self, inner: Condition) -> None:
        self._inner = inner

    def holds(self, item: Item) -> bool:
        return not self._inner.holds(item)

    def over(self, resource: Resource, frame: Frame) -> Verdict:
        verdict = self._inner.over(resource, frame)
        return not verdict if isinstance(verdict, bool) else ~verdict


class AllOf(Condition):
    def __init__(self, parts: list[Condition]) -> None:
        self.parts = parts

    def holds(self, item: Item) -> bool:
        return all(part.holds(item) for part in self.parts)

    def over(self, resource: Resource, frame: Frame) -> Verdict:
        verdicts = (part.over(resource, frame) for part in self.parts)
        start: Verdict = True
        return reduce(lambda one, two: one & two, verdicts, start)


class AnyOf(Condition):
    def __init__(self, parts: list[Condition]) -> None:
        self.parts = parts

    def holds(self, item: Item) -> bool:
        return any(part.holds(item) for part in self.parts)

    def over(self, resource: Resource, frame: Frame) -> Verdict:
        verdicts = (part.over(resource, frame) for part in self.parts)
        start: Verdict = False
        return reduce(lambda one, two: one | two, verdicts, start)


def mask_of(condition: Condition, resource: Resource, frame: Frame) -> Mask:
    verdict = condition.over(resource, frame)
    return np.full(frame.layout.count, verdict) if isinstance(verdict, bool) else verdict
