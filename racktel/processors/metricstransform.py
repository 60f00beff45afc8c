"""The `metricstransform` processor."""

import dataclasses
import re
from typing import Any, Literal, NamedTuple

import numpy as np

from racktel.api import (
    Batch,
    Context,
    Frame,
    Layout,
    PerLayout,
    Processor,
    Series,
    Settings,
    Signal,
    setting,
)
from racktel.model.attributes import Value, as_text
from racktel.model.layout import Selection, order_by_metric
from racktel.model.patterns import pattern
from racktel.model.series import FIRST_BUCKET, PROMETHEUS_NAME, SUM, Kind

_GROUP = re.compile(r"\$(?:\{(\w+)\}|(\w+))")


class ValueAction(Settings):
    value: str = setting("A value of the label.")
    new_value: str = setting("What it becomes.")


class Operation(Settings):
    action: Literal[
        "add_label", "update_label", "delete_label_value", "experimental_scale_value"
    ] = setting("What to do.")
    label: str = setting("The label to change.", default="")
    new_label: str = setting("The label to add, or the new name.", default="")
    new_value: str = setting("The value of the added label.", default="")
    label_value: str = setting("Points with this value of `label` are dropped.", default="")
    value_actions: list[ValueAction] = setting("Values to rename.", default=[])
    experimental_scale: float = setting("The factor, above 0.", default=0.0)

    def check(self) -> None:
        for key in {
            "add_label": ("new_label", "new_value"),
            "update_label": ("label",),
            "delete_label_value": ("label", "label_value"),
            "experimental_scale_value": ("experimental_scale",),
        }[self.action]:
            if not getattr(self, key):
                raise ValueError(f"`{self.action}` needs `{key}`")
        if self.experimental_scale < 0:
            raise ValueError("`experimental_scale` must be above 0")


class Transform(Settings):
    include: str = setting("The metric's name.")
    action: Literal["update", "insert"] = setting("`insert` changes a copy.")
    match_type: Literal["strict", "regexp"] = setting("How to compare.", default="strict")
    experimental_match_labels: dict[str, str] = setting("Only points with these.", default={})
    new_name: str = setting("May use the pattern's groups, as in `$${1}`.", default="")
    new_unit: str = setting("The unit after scaling.", default="")
    operations: list[Operation] = setting("Applied in order.", default=[])

    def check(self) -> None:
        if self.action == "insert" and not self.new_name:
            raise ValueError("`insert` needs `new_name`")
        if self.match_type == "regexp":
            compiled = pattern(self.include)
            known = {*compiled.groupindex, *map(str, range(compiled.groups + 1))}
            for name in {a or b for a, b in _GROUP.findall(self.new_name)} - known:
                raise ValueError(f"`new_name` uses the group `{name}`, which `include` lacks")
            for text in self.experimental_match_labels.values():
                pattern(text)

    def matches(self, wanted: str, text: str) -> Any:
        return wanted == text if self.match_type == "strict" else pattern(wanted).search(text)


class MetricsTransformSettings(Settings):
    transforms: list[Transform] = setting("Applied in order.")


class _Output(NamedTuple):
    source: int
    series: Series
    factor: float = 1.0


class _Plan:
    """Integers stay integers under a whole factor, unless `widen` turns them into doubles."""

    def __init__(self, layout: Layout, outputs: list[_Output], widen: bool = False) -> None:
        series, factors, widened = [], [], []
        for _, one, factor in outputs:
            if one.metric.kind <= Kind.SUM:
                is_whole = factor.is_integer() and factor < 2**63 and not widen
                widened.append(factor != 1 and not one.is_float and not is_whole)
                series.append(one._replace(is_float=True) if widened[-1] else one)
                factors.append(factor)
            else:
                scaled = (one.cells if one.metric.kind is Kind.SUMMARY else FIRST_BUCKET) - SUM
                factors += [1.0, *[factor] * scaled, *[1.0] * (one.cells - SUM - scaled)]
                widened += [False] * one.cells
                series.append(one)
        self._selection = Selection(layout, [output.source for output in outputs], series)
        floats, each = self._selection.layout.float_cells, np.array(factors)
        self._widened = np.flatnonzero(widened)
        self._floats = np.flatnonzero((each != 1) & floats)
        self._integers = np.flatnonzero((each != 1) & ~floats)
        self._float_factors = each[self._floats]
        self._integer_factors = each[self._integers].astype(np.int64)

    def apply(self, frame: Frame) -> Frame | None:
        """None if an integer would overflow."""
        frame = self._selection.apply(frame)  # a copy, so it may be changed
        integers, floats = frame.values.view(np.int64), frame.values.view(np.float64)
        if len(self._integers):
            found, most = integers[self._integers], (2**63 - 1) // self._integer_factors
            if ((found > most) | (found < -most)).any():
                return None
            integers[self._integers] = found * self._integer_factors
        floats[self._widened] = integers[self._widened]
        with np.errstate(all="ignore"):
            floats[self._floats] *= self._float_factors
        return frame


class MetricsTransformProcessor(Processor[MetricsTransformSettings]):
    """Renames, copies and scales metrics, and changes their labels."""

    signals = frozenset({Signal.METRICS})

    def __init__(self, settings: MetricsTransformSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._plans = PerLayout(self._compile)
        self._wide_plans = PerLayout(lambda layout: _Plan(layout, self._outputs(layout), True))

    def process(self, batch: Batch) -> Batch:
        return batch.with_parts((resource, self._apply(one)) for resource, one in batch.frames())

    def _apply(self, frame: Frame) -> Frame:
        plan = self._plans(frame.layout)
        if plan is None:
            return frame
        return plan.apply(frame) or self._wide_plans(frame.layout).apply(frame) or frame

    def _compile(self, layout: Layout) -> _Plan | None:
        outputs = self._outputs(layout)
        if len(outputs) == layout.count and all(
            o.series is layout.series[o.source] for o in outputs
        ):
            return None
        return _Plan(layout, outputs)

    def _outputs(self, layout: Layout) -> list[_Output]:
        outputs = [_Output(index, series) for index, series in enumerate(layout.series)]
        for transform in self.settings.transforms:
            names = {
                name: _new_name(transform, name) for name in {o.series.metric.name for o in outputs}
            }
            before, outputs = outputs, []
            for output in before:
                name = names[output.series.metric.name]
                if name is None or not self._applies(transform, output.series):
                    outputs.append(output)
                    continue
                outputs += [output] if transform.action == "insert" else []
                outputs += filter(None, [_transformed(transform, output, name)])
        return [outputs[i] for i in order_by_metric([output.series for output in outputs])]

    def _applies(self, transform: Transform, series: Series) -> bool:
        labels = dict(series.attributes)
        for key, wanted in transform.experimental_match_labels.items():
            if not transform.matches(wanted, as_text(labels.get(key))):
                return False
        scales = any(step.action == "experimental_scale_value" for step in transform.operations)
        if scales and series.metric.kind is Kind.EXPONENTIAL_HISTOGRAM:
            problem = "is an exponential histogram, which cannot be scaled; it passes unchanged"
            self.stats.error("not_scalable", f"{series.metric.name} {problem}")
            return False
        return True


def _new_name(transform: Transform, name: str) -> str | None:
    found = transform.matches(transform.include, name)
    if not found:
        return None
    if transform.match_type == "strict":
        return transform.new_name or name

    def group(reference: re.Match[str]) -> str:
        key = reference[1] or reference[2]
        return found.group(int(key) if key.isdigit() else key) or ""

    return _GROUP.sub(group, transform.new_name) or name


def _transformed(transform: Transform, output: _Output, name: str) -> _Output | None:
    source, series, factor = output
    metric = series.metric
    if name != metric.name:  # or Prometheus would still get the old name
        metadata = tuple(pair for pair in metric.metadata if pair[0] != PROMETHEUS_NAME)
        metric = dataclasses.replace(metric, name=name, metadata=metadata)
    if transform.new_unit:
        metric = dataclasses.replace(metric, unit=transform.new_unit)
    labels: dict[str, Value] = dict(series.attributes)
    for step in transform.operations:
        if step.action == "add_label":
            labels.setdefault(step.new_label, step.new_value)
        elif step.action == "experimental_scale_value":
            factor *= step.experimental_scale
            series = series._replace(rest=b"")  # exemplars would be in the old unit
            if metric.kind is Kind.HISTOGRAM:
                bounds = tuple(bound * step.experimental_scale for bound in series.bounds)
                series = series._replace(bounds=bounds)
        elif step.label not in labels:
            continue
        elif step.action == "update_label":
            value = labels.pop(step.label)
            renamed = {action.value: action.new_value for action in step.value_actions}
            labels[step.new_label or step.label] = renamed.get(as_text(value), value)
        elif as_text(labels[step.label]) == step.label_value:
            return None
    return _Output(source, series._replace(metric=metric, attributes=tuple(labels.items())), factor)
