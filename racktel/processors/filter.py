"""The `filter` processor."""

from functools import partial
from typing import Any, Literal

from racktel.api import (
    Batch,
    Context,
    Processor,
    Resource,
    Settings,
    Signal,
    setting,
    unhonoured,
)
from racktel.model.batch import Chunk
from racktel.model.subsets import subset_with_rests
from racktel.model.varying import steadied, steady_frame
from racktel.processors.conditions import AnyOf, Condition, Item, Not, mask_of
from racktel.processors.matching import Match, chosen
from racktel.processors.ottl import parse
from racktel.processors.ottl_paths import VISIBLE, Level
from racktel.processors.scopes import Records, remove_items

ErrorMode = Literal["ignore", "silent", "propagate"]
_NO_ERRORS = "a condition that cannot be evaluated is false, and the data goes on"


class _Section(Settings):
    def conditions(self) -> list[tuple[Level, str]]:
        return []

    def check(self) -> None:
        for level, text in self.conditions():
            parse(text, level)


class Matches(_Section):
    include: Match | None = setting("Drop all that does not match.", default=None)
    exclude: Match | None = setting("Drop all that matches.", default=None)


class MetricFilters(Matches):
    resource: list[str] = setting("Conditions on resources.", default=[])
    metric: list[str] = setting("Conditions on metrics.", default=[])
    datapoint: list[str] = setting("Conditions on points.", default=[])

    def conditions(self) -> list[tuple[Level, str]]:
        return _at(resource=self.resource, metric=self.metric, datapoint=self.datapoint)


class LogFilters(Matches):
    resource: list[str] = setting("Conditions on resources.", default=[])
    log_record: list[str] = setting("Conditions on log records.", default=[])

    def conditions(self) -> list[tuple[Level, str]]:
        return _at(resource=self.resource, log=self.log_record)


class TraceFilters(_Section):
    resource: list[str] = setting("Conditions on resources.", default=[])
    span: list[str] = setting("Conditions on spans.", default=[])
    spanevent: list[str] = setting("Conditions on span events.", default=[])

    def conditions(self) -> list[tuple[Level, str]]:
        return _at(resource=self.resource, span=self.span, spanevent=self.spanevent)


def _at(**texts: list[str]) -> list[tuple[Level, str]]:
    return [(level, text) for level in VISIBLE for text in texts.get(level, ())]


class ConditionGroup(Settings):
    conditions: list[str] = setting("Conditions.")
    context: Level | None = setting("What paths with no prefix refer to.", default=None)
    error_mode: ErrorMode = unhonoured(_NO_ERRORS, default="ignore", unless=["ignore", "silent"])


class FilterSettings(Settings):
    metrics: MetricFilters = setting("What to drop of metrics.", default=MetricFilters())
    logs: LogFilters = setting("What to drop of logs.", default=LogFilters())
    traces: TraceFilters = setting("What to drop of traces.", default=TraceFilters())
    spans: Matches = setting("`include` and `exclude` for spans.", default=Matches())
    metric_conditions: list[str | ConditionGroup] = setting("With prefixed paths.", default=[])
    log_conditions: list[str | ConditionGroup] = setting("With prefixed paths.", default=[])
    trace_conditions: list[str | ConditionGroup] = setting("With prefixed paths.", default=[])
    error_mode: ErrorMode = unhonoured(_NO_ERRORS, default="ignore", unless=["ignore", "silent"])

    def check(self) -> None:
        for signal in Signal:
            self.unwanted(signal)

    def unwanted(self, signal: Signal) -> tuple[AnyOf, AnyOf]:
        """Which items to drop, and which span events."""
        deepest: Level
        section: _Section
        matches: Matches
        if signal is Signal.METRICS:
            deepest, section, matches = "datapoint", self.metrics, self.metrics
            entries = self.metric_conditions
        elif signal is Signal.LOGS:
            deepest, section, matches, entries = "log", self.logs, self.logs, self.log_conditions
        else:
            deepest, section, matches = "spanevent", self.traces, self.spans
            entries = self.trace_conditions
        found: list[tuple[Condition, bool]] = [
            (parse(text, level)[0], level == "spanevent") for level, text in section.conditions()
        ]
        for entry in entries:
            group = ConditionGroup(conditions=[entry]) if isinstance(entry, str) else entry
            if group.context and group.context not in VISIBLE[deepest]:
                raise ValueError(f"{signal} have no context `{group.context}`")
            for text in group.conditions:
                one, levels = parse(text, group.context or deepest, bare_paths=bool(group.context))
                found.append((one, "spanevent" in {*levels, group.context}))
        for match in filter(None, (matches.include, matches.exclude)):
            if match.signals() not in ([], [signal]):
                raise ValueError(f"a match for {signal} has keys for {match.signals()[0]}")
        if matches.include or matches.exclude:
            found.append((Not(chosen(matches.include, matches.exclude, signal)), False))
        items = AnyOf([one for one, is_event in found if not is_event])
        return items, AnyOf([one for one, is_event in found if is_event])


class FilterProcessor(Processor[FilterSettings]):
    """Drops the points, log records and spans that match any of its conditions."""

    reads_steadily = True

    def __init__(self, settings: FilterSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._unwanted = {signal: settings.unwanted(signal) for signal in Signal}

    def process(self, batch: Batch) -> Batch:
        if not any(condition.parts for condition in self._unwanted[batch.signal]):
            return batch
        kept = batch.with_parts(
            (resource, self._filtered(batch.signal, resource, chunk))
            for resource, chunk in batch.parts
        )
        self.stats.count("filtered", batch.signal, batch.items - kept.items)
        return kept

    def _filtered(self, signal: Signal, resource: Resource, chunk: Chunk) -> Chunk:
        items, events = self._unwanted[signal]
        if signal is Signal.METRICS:
            whole = steadied(chunk)
            return subset_with_rests(whole, ~mask_of(items, resource, steady_frame(whole)))
        records = Records(signal, chunk)
        about = resource.attributes, records.scope
        removed = remove_items(records.items, lambda one: items.holds(Item(*about, one, one)))
        for span in records.items if events.parts else ():
            removed += remove_items(span.events, partial(_holds_for_event, events, about, span))
        return records.encode() if removed else chunk


def _holds_for_event(condition: Condition, about: tuple[Any, Any], span: Any, event: Any) -> bool:
    return condition.holds(Item(*about, event, span))
