"""What /metrics compiles once for each layout."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from racktel.caching import BoundedCache
from racktel.component.stats import Stats
from racktel.formats.labels import Labeller, Labels, ResourceLabels, beside
from racktel.formats.prometheus import text
from racktel.formats.prometheus.exemplars import ExemplarPlan, Exemplars, count_left_out
from racktel.formats.samples import Compiled, compile_samples
from racktel.model.layout import Layout, PerLayout
from racktel.model.template import Indices

_FOLDING_PLAN_BYTES, _PLAN_BYTES_PER_SAMPLE = 64 * 2**20, 400


class SampleLines:
    """Samples of one layout that take the same resource labels, as text."""

    def __init__(self, compiled: Compiled, chosen: Indices, more_follow: bool) -> None:
        samples = [compiled.samples[i] for i in chosen.tolist()]
        heads = text.line_heads(samples, more_follow)
        self.chosen = chosen
        self.series = compiled.values.series[chosen]
        # With the type, or a gauge x_count would be written into the row of a histogram x.
        kinds = (sample.family.type for sample in samples)
        self.ids = np.array([hash(pair) for pair in zip(heads, kinds, strict=True)], np.int64)
        self.heads = np.fromiter(heads, object, len(heads))
        self.families = np.fromiter((sample.family for sample in samples), object, len(heads))
        self.delta = compiled.values.delta[chosen]
        self.ended = compiled.values.ended[chosen]
        self.plain = not (self.delta.any() or self.ended.any())


class _Group(NamedTuple):
    clashing: Labels  # names that the resource has too; the value is empty where it differs
    occupied: tuple[str, ...]
    variants: list[SampleLines]


class LinePlan:
    def __init__(self, layout: Layout, labeller: Labeller) -> None:
        self.compiled = compile_samples(layout, labeller)
        self._labeller = labeller
        self._exemplars: ExemplarPlan | None = None
        self._shared: BoundedCache[frozenset[str], set[tuple[str, str]]] = BoundedCache(16)
        self._groups: BoundedCache[tuple[frozenset[str], Labels], list[_Group]] = BoundedCache(32)

    @property
    def weight(self) -> int:
        """About its bytes. One line of each point stands for that point's others."""
        samples, owners = self.compiled.samples, self.compiled.values.series
        _, firsts, counts = np.unique(owners, return_index=True, return_counts=True)
        sizes = [len(str(samples[first][1:])) for first in firsts.tolist()]
        return int(counts @ np.array(sizes, np.intp)) + _PLAN_BYTES_PER_SAMPLE * len(samples)

    def exemplars(self, layout: Layout, rests: Sequence[bytes], stats: Stats) -> list[Exemplars]:
        if self._exemplars is None:
            owners = self.compiled.values.series
            self._exemplars = ExemplarPlan(layout, owners, self._labeller, folded=True)
        return list(self._exemplars.read(rests, partial(count_left_out, stats)))

    def groups(self, resource: ResourceLabels) -> Iterator[tuple[Labels, SampleLines]]:
        names = resource.names
        shared = self._shared.get(names)
        if shared is None:
            pairs = (pair for sample in self.compiled.samples for pair in sample.labels)
            shared = self._shared.put(names, {pair for pair in pairs if pair[0] in names})
        key = names, tuple(pair for pair in resource.labels if pair in shared) if shared else ()
        groups = self._groups.get(key)
        if groups is None:
            groups = self._groups.put(key, list(self._partition(*key, bool(shared))))
        for clashing, occupied, variants in groups:
            labels = beside(resource.labels, clashing, occupied) if clashing else resource.labels
            yield labels, variants[0 if labels else 1]

    def _partition(self, names: frozenset[str], equal: Labels, clash: bool) -> Iterator[_Group]:
        """By the resource labels that samples take. A repeated series falls into later groups.

        Only whether a value equals the resource's matters, so points that name a thousand other
        hosts are one group and not a thousand.
        """
        groups: dict[tuple[int, Labels, tuple[str, ...]], list[int]] = {}
        turns: dict[tuple[str, Labels], int] = {}
        for index, (_, name, labels) in enumerate(self.compiled.samples):
            turn = turns[name, labels] = turns.get((name, labels), -1) + 1
            clashing: Labels = ()
            occupied: tuple[str, ...] = ()
            if clash:
                clashing = tuple((n, v if (n, v) in equal else "") for n, v in labels if n in names)
                occupied = tuple(n for n, _ in labels if n.startswith("resource_"))
            groups.setdefault((turn, clashing, occupied), []).append(index)
        for (_, clashing, occupied), indices in groups.items():
            # Whether any resource label is left can depend on the values only if all clash.
            endings = (True, False) if len(clashing) == len(names) else (True,)
            chosen = np.array(indices, np.intp)
            yield _Group(
                clashing, occupied, [SampleLines(self.compiled, chosen, e) for e in endings]
            )


class LinePlans:
    def __init__(self, labeller: Labeller) -> None:
        self._labeller = labeller
        self._plans = PerLayout(lambda layout: LinePlan(layout, labeller))
        # A folded histogram has many rows, and its plan is several times their size. So such plans
        # are kept only for layouts that come again, and within a bound.
        self._folding_plans: BoundedCache[Layout, LinePlan] = BoundedCache(_FOLDING_PLAN_BYTES)
        self._folded_before: WeakSet[Layout] = WeakSet()

    def of(self, layout: Layout) -> LinePlan:
        if not layout.can_recur:
            return LinePlan(layout, self._labeller)
        if not layout.has_exponentials:
            return self._plans(layout)
        if (plan := self._folding_plans.get(layout)) is None:
            plan = LinePlan(layout, self._labeller)
            if layout in self._folded_before:
                self._folding_plans.put(layout, plan, plan.weight)
            self._folded_before.add(layout)
        return plan
