"""What remote write compiles once for each layout."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from racktel.formats.labels import Labeller, Labels, beside
from racktel.formats.prometheus.exemplars import ExemplarPlan, Exemplars, LeftOut
from racktel.formats.prometheus.history import SeriesSet
from racktel.formats.prometheus.write_format import SeriesTemplate, encode_label, encode_metadata
from racktel.formats.samples import (
    MAX_LAYOUT_TEXT,
    Family,
    Sample,
    compile_samples,
    partition,
)
from racktel.model.layout import Frame, Layout
from racktel.model.series import HAS_SUM, Kind
from racktel.model.template import Indices


class EncodedLabels(NamedTuple):
    """A resource's labels."""

    labels: Labels
    names: tuple[str, ...]
    encoded: tuple[bytes, ...]
    info: bytes  # all labels of its target_info, if it has one
    size: int
    lane: int  # equal for resources that could share a series
    author: tuple[str, str]
    user: int | None


class SampleGroup:
    """Samples of one layout that take the same resource labels; no series is in it twice."""

    def __init__(
        self,
        layout: Layout,
        every: Sequence[Sample],
        points: Indices,
        chosen: Indices,
        clashing: Labels,
        names: tuple[str, ...],
    ) -> None:
        samples = [every[i] for i in chosen.tolist()]
        self.clashing = clashing
        if clashing:
            own = {name for sample in samples for name, _ in sample.labels}
            renamed = {f"resource_{name}" for name, _ in clashing}
            names = tuple(sorted((renamed | set(names)) - own))
        self.names = names
        self.template = SeriesTemplate(samples, names)
        self.chosen: Indices | slice = slice(None) if len(samples) == len(every) else chosen
        self.series = points[self.chosen]
        series = [layout.series[i] for i in self.series.tolist()]
        self.ended = np.flatnonzero([one.ended for one in series])
        self.delta = np.flatnonzero([one.metric.delta and not one.ended for one in series])
        self.ids = SeriesSet(np.array([hash(sample[1:]) for sample in samples], np.int64))
        self.delta_ids = self.ids.ids[self.delta]
        self.clash_hash = hash(clashing)
        self.is_new = True

    def labels(self, target: EncodedLabels) -> tuple[bytes, ...]:
        if not self.clashing:
            return target.encoded
        left = dict(beside(target.labels, self.clashing))
        return tuple(encode_label(n, left[n]) if n in left else b"" for n in self.names)


class WritePlan:
    """What is kept of a layout: arrays and shared pieces, but no object for each sample."""

    def __init__(
        self,
        layout: Layout,
        names: tuple[str, ...],
        labeller: Labeller,
        native_histograms: bool,
        metadata: bool,
    ) -> None:
        compiled = compile_samples(layout, labeller, fold=not native_histograms)
        self.values = compiled.values
        self.unusable = compiled.unusable
        self.groups = _groups(layout, compiled.samples, compiled.values.series, names)
        natives = self._natives(layout, labeller) if native_histograms else {}
        self._native_points = np.array([*natives], np.intp)
        self.natives = _groups(layout, [*natives.values()], self._native_points, names)
        self.classic_points = layout.count - self.unusable - len(natives)
        families = {sample.family for sample in compiled.samples} if metadata else ()
        self.metadata = tuple(map(encode_metadata, families))
        self.alive = next((i for i, one in enumerate(layout.series) if not one.ended), None)
        self._repeats = _repeats(layout) if max(len(self.groups), len(self.natives)) > 1 else None
        self._labeller = labeller
        self._exemplars: dict[bool, ExemplarPlan] = {}

    def _natives(self, layout: Layout, labeller: Labeller) -> dict[int, Sample]:
        found, room, scope_labels = {}, MAX_LAYOUT_TEXT, labeller.of_scope(layout.scope)
        for index, series in enumerate(layout.series):
            if series.metric.kind is Kind.EXPONENTIAL_HISTOGRAM:
                name = labeller.naming.metric(series.metric)
                labels = labeller.of_attributes(series.attributes) | scope_labels
                room -= len(name) + sum(map(len, (*labels, *labels.values())))
                if name and room > 0 and (series.optional & HAS_SUM or series.ended):
                    family = Family(name, "histogram", "")
                    found[index] = Sample(family, name, tuple(sorted(labels.items())))
                else:
                    self.unusable += 1
        return found

    def exemplars(
        self, layout: Layout, rests: Sequence[bytes], native: bool, left_out: LeftOut
    ) -> list[Exemplars]:
        """Compiled when the first come, since most layouts never have any."""
        if native not in self._exemplars:
            owners = self._native_points if native else self.values.series
            self._exemplars[native] = ExemplarPlan(layout, owners, self._labeller, not native)
        return list(self._exemplars[native].read(rests, left_out))

    def is_ordered(self, frame: Frame) -> bool:
        if self._repeats is None:
            return True
        earlier, later = frame.times[self._repeats]
        return bool((earlier <= later).all())


def _groups(
    layout: Layout, samples: list[Sample], points: Indices, names: tuple[str, ...]
) -> list[SampleGroup]:
    found = partition(samples, frozenset(names))
    return [
        SampleGroup(layout, samples, points, chosen, clashing, names) for clashing, chosen in found
    ]


def _repeats(layout: Layout) -> Indices | None:
    """Two rows: points that are followed by another of their series, and those others."""
    last: dict[Hashable, int] = {}
    pairs = []
    for index, series in enumerate(layout.series):
        if series[:2] in last:
            pairs.append((last[series[:2]], index))
        last[series[:2]] = index
    return np.array(pairs, np.intp).T if pairs else None
