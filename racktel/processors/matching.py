"""The Collector's `include` and `exclude` blocks, as conditions."""

from collections.abc import Callable
from typing import Any, Literal

from racktel.api import Settings, Signal, setting
from racktel.model.attributes import as_text
from racktel.model.patterns import pattern
from racktel.processors.conditions import AllOf, AnyOf, Check, Condition, Item, Not, Reads
from racktel.processors.ottl_paths import PATHS, SEVERITIES, SPAN_KINDS, Getter


class Wanted(Settings):
    key: str = setting("The attribute.")
    value: Any = setting("Its value; any, if left out.", default=None)


class Library(Settings):
    name: str = setting("The instrumentation scope.")
    version: str = setting("Its version; any, if left out.", default="")


class SeverityMatch(Settings):
    min: str = setting("The least severity that matches: a number, or a name such as WARN.")
    match_undefined: bool = setting("Whether records with none match.", default=False)

    def check(self) -> None:
        if self.min.upper() not in SEVERITIES and self.min not in map(str, range(25)):
            raise ValueError("`min` is 0 to 24, or TRACE, DEBUG, INFO, WARN, ERROR or FATAL")


class Match(Settings):
    """All that is given must match. Of a list of names one is enough; of attributes, all."""

    match_type: Literal["strict", "regexp"] = setting("How to compare.", default="strict")
    metric_names: list[str] = setting("Names of metrics.", default=[])
    span_names: list[str] = setting("Names of spans.", default=[])
    span_kinds: list[str] = setting("Such as SPAN_KIND_SERVER.", default=[])
    log_bodies: list[str] = setting("Bodies of log records.", default=[])
    bodies: list[str] = setting("The same.", default=[])
    log_severity_texts: list[str] = setting("Their severity texts.", default=[])
    severity_texts: list[str] = setting("The same.", default=[])
    log_severity_number: SeverityMatch | None = setting("Their least severity.", default=None)
    severity_number: SeverityMatch | None = setting("The same.", default=None)
    services: list[str] = setting("Values of `service.name`.", default=[])
    resources: list[Wanted] = setting("Resource attributes.", default=[])
    resource_attributes: list[Wanted] = setting("The same.", default=[])
    attributes: list[Wanted] = setting("Attributes of the item.", default=[])
    record_attributes: list[Wanted] = setting("The same.", default=[])
    libraries: list[Library] = setting("Instrumentation scopes.", default=[])

    def check(self) -> None:
        if not self._common() and not self.signals():
            raise ValueError("give something to match, such as `metric_names` or `resources`")
        if len(self.signals()) > 1:
            raise ValueError(f"it mixes keys for {' and '.join(self.signals())}")

    def signals(self) -> list[Signal]:
        """Those that it has keys of their own for."""
        return [signal for signal in Signal if self._own(signal)]

    def condition(self, signal: Signal) -> Condition:
        if self.signals() not in ([], [signal]):
            return AnyOf([])
        return AllOf(self._common() + self._own(signal))

    def _test(self, wanted: list[str]) -> Callable[[Any], bool]:
        if self.match_type == "strict":
            names = frozenset(wanted)
            return lambda value: value is not None and as_text(value) in names
        patterns = [pattern(text) for text in wanted]
        return lambda value: value is not None and any(p.search(as_text(value)) for p in patterns)

    def _one_of(self, get: Getter, wanted: list[str], reads: Reads = Reads.ITEM) -> list[Condition]:
        test = self._test(wanted)
        return [Check(lambda item: test(get(item)), reads)] if wanted else []

    def _having(self, get: Getter, wanted: Wanted, reads: Reads) -> list[Condition]:
        if wanted.value is None:
            return [Check(lambda item: wanted.key in get(item), reads)]
        return self._one_of(lambda item: get(item).get(wanted.key), [as_text(wanted.value)], reads)

    def _common(self) -> list[Condition]:
        parts = self._one_of(
            lambda i: i.resource.get("service.name"), self.services, Reads.RESOURCE
        )
        for wanted in self.resources + self.resource_attributes:
            parts += self._having(lambda item: item.resource, wanted, Reads.RESOURCE)
        for wanted in self.attributes + self.record_attributes:
            parts += self._having(lambda item: item.attributes, wanted, Reads.ITEM)
        if self.libraries:
            parts.append(AnyOf([self._library(library) for library in self.libraries]))
        return parts

    def _library(self, library: Library) -> Condition:
        versions = [library.version] if library.version else []
        name = self._one_of(PATHS["scope.name"], [library.name])
        return AllOf(name + self._one_of(PATHS["scope.version"], versions))

    def _own(self, signal: Signal) -> list[Condition]:
        if signal is Signal.METRICS:
            return self._one_of(PATHS["metric.name"], self.metric_names)
        if signal is Signal.TRACES:
            kinds = dict(enumerate(SPAN_KINDS))
            names = self._one_of(PATHS["span.name"], self.span_names)
            return names + self._one_of(lambda item: kinds.get(item.span.kind), self.span_kinds)
        texts = self.log_severity_texts + self.severity_texts
        parts = self._one_of(PATHS["log.body"], self.log_bodies + self.bodies)
        parts += self._one_of(PATHS["log.severity_text"], texts)
        return parts + [_at_least(s) for s in (self.log_severity_number, self.severity_number) if s]


def _at_least(severity: SeverityMatch) -> Condition:
    least = SEVERITIES.get(severity.min.upper()) or int(severity.min)

    def test(item: Item) -> bool:
        number: int = item.subject.severity_number
        return number >= least if number else severity.match_undefined

    return Check(test, Reads.ITEM)


def chosen(include: Match | None, exclude: Match | None, signal: Signal) -> AllOf:
    parts = [include.condition(signal)] if include else []
    return AllOf([*parts, Not(exclude.condition(signal))] if exclude else parts)
