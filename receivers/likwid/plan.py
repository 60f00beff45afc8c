"""From counts to metrics: the event sets, their formulas, and the scope of each."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from racktel.api import ConfigError, Metric
from racktel.model.series import PROMETHEUS_NAME

from .formula import Floats, Formula
from .groups import CONSTANTS, EventGroup, counter_names
from .settings import CollectorSettings, MetricSettings, ScopeName
from .topology import Topology

LABELS = "type, type-id"
_META = ("group", "Likwid"), ("source", "LikwidCollector")  # for `meta_as_tags`
_UNCORE = re.compile(r"BOX|^(DFC|PWR|UPMC|UMC|MDEV|M2M|UPI|HBM|MDF|IIO|IRP|PCU|CPMC|UNC)")


class Scoped(NamedTuple):
    scope: ScopeName
    values: Floats


Variables: TypeAlias = dict[str, Scoped]


@dataclass(frozen=True)
class Derived:
    name: str
    formula: Formula
    scope: ScopeName
    metric: Metric | None  # None is not published
    totals: tuple[ScopeName, ...] = ()
    group: str = ""


@dataclass
class EventSet:
    name: str
    events: dict[str, str]
    metrics: list[Derived]
    # A group's counters that are not each thread's own.
    counter_scopes: dict[str, ScopeName] = field(default_factory=dict)
    has_counted: bool = False

    @property
    def request(self) -> str:
        """As LIKWID takes it: EVENT:COUNTER[:OPTION],..."""
        parts = ((*event.partition(":"), counter) for counter, event in self.events.items())
        return ",".join(f"{e}:{counter}{colon}{options}" for e, colon, options, counter in parts)


def _metric(name: str, unit: str, description: str) -> Metric:
    exact = PROMETHEUS_NAME, re.sub(r"\W", "_", name, flags=re.ASCII)
    return replace(Metric.gauge(name, unit, description, labels=LABELS), metadata=(exact, *_META))


def _derived(settings: MetricSettings, known: Collection[str], where: str) -> Derived:
    try:
        formula = Formula(settings.calc, known)
    except ValueError as error:
        raise ConfigError(f"{where}: metric `{settings.name}`: {error}") from None
    wanted: dict[ScopeName, bool] = {
        "core": settings.send_core_total_values,
        "socket": settings.send_socket_total_values,
        "node": settings.send_node_total_values,
    }
    totals = tuple(scope for scope, on in wanted.items() if on and scope != settings.type)
    metric = _metric(settings.name, settings.unit, settings.calc) if settings.publish else None
    return Derived(settings.name, formula, settings.type, metric, totals)


def configured_sets(
    settings: CollectorSettings,
    borrowed: Collection[str] = (),
    left_out: Callable[[str], None] = lambda reason: None,
) -> tuple[list[EventSet], list[Derived]]:
    """The event sets and the global metrics. Raises ConfigError, naming the metric.

    Under the `borrowed` keys, which come from another program's file, a wrong formula only goes
    to `left_out`, and so do those that need its metric.
    """

    def usable(metric: MetricSettings, known: set[str], key: str, place: str = "") -> list[Derived]:
        try:
            return [_derived(metric, known, key + place)]
        except ConfigError as error:
            if key not in borrowed:
                raise
            left_out(str(error))
            return []

    sets = []
    for index, one in enumerate(settings.eventsets):
        known = {*counter_names(list(one.events)), *CONSTANTS}
        metrics = [d for m in one.metrics for d in usable(m, known, "eventsets", f"[{index}]")]
        sets.append(EventSet(f"eventsets[{index}]", one.events, metrics))
    earlier = [metric for one in sets for metric in one.metrics]
    overall: list[Derived] = []
    for metric in settings.globalmetrics:
        overall += usable(metric, {m.name for m in earlier + overall}, "globalmetrics")
    published = [(m.name, s) for m in earlier + overall if m.metric for s in (m.scope, *m.totals)]
    for (name, scope), times in Counter(published).items():
        if times > 1:
            raise ConfigError(f"the metric `{name}` is published twice for the type {scope}")
    return sets, overall


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", text.lower().replace("/", " per ")).strip("_")


def group_set(group: EventGroup) -> EventSet:
    """A metric gets the finest scope among its counters. `Clock [MHz]` is likwid_clock_mhz."""
    scopes: dict[str, ScopeName] = {}
    for name, index in counter_names(list(group.events)).items():
        per_core = [*group.events.values()][index] == "RAPL_CORE_ENERGY"  # AMD's
        scopes[name] = "core" if per_core else "socket" if _UNCORE.search(name) else "hwthread"
    metrics = []
    for title, formula in group.metrics.items():
        used = {scopes[name] for name in formula.names if name in scopes}
        order: tuple[ScopeName, ...] = "hwthread", "core", "socket"
        scope: ScopeName = next((scope for scope in order if scope in used), "node")
        unit = re.search(r"\[([^\]]*)\]", title)
        metric = _metric(
            f"likwid_{_slug(title.replace('%', 'percent'))}", unit[1] if unit else "", title
        )
        metrics.append(Derived(title, formula, scope, metric, group=group.name))
    return EventSet(f"group {group.name}", group.events, metrics, scopes)


class Evaluation:
    """The metrics of one round of measurements."""

    def __init__(self, topology: Topology, invalid_to_zero: bool) -> None:
        self._topology = topology
        self._invalid_to_zero = invalid_to_zero
        self._results: list[tuple[Derived, Floats]] = []

    def add_set(
        self, events: EventSet, counts: Mapping[int, Floats], seconds: float, clock_hz: float
    ) -> None:
        """`counts` is by the event's place in the set. A metric that lacks one is left out."""
        topology = self._topology
        inverse_clock = 1 / clock_hz if clock_hz else np.nan
        constants = seconds, inverse_clock, topology.count("socket"), topology.count("memoryDomain")
        variables = {
            name: Scoped("node", np.full(topology.size, value, np.float64))
            for name, value in zip(CONSTANTS, constants, strict=True)
        }
        for name, index in counter_names(list(events.events)).items():
            if index in counts:
                # LIKWID shows a shared counter on one of its threads, and 0 on the others.
                scope = events.counter_scopes.get(name, "hwthread")
                values = topology.total(scope, self._cleaned(counts[index]), "hwthread")
                variables[name] = Scoped(scope, values)
        for metric in events.metrics:
            self._evaluate(metric, variables)

    def add_global(self, metrics: list[Derived]) -> None:
        for metric in metrics:
            self._evaluate(metric, {m.name: Scoped(m.scope, v) for m, v in self._results})

    def _evaluate(self, metric: Derived, variables: Variables) -> None:
        if metric.formula.names <= variables.keys():
            inputs = {
                name: self._at(metric.scope, variables[name]) for name in metric.formula.names
            }
            values = self._cleaned(metric.formula(inputs, self._topology.size))
            self._results.append((metric, values))

    def _at(self, scope: ScopeName, variable: Scoped) -> Floats:
        if scope == "socket":  # as cc-metric-collector does: its first CPU, not a sum
            return self._topology.first(scope, variable.values)
        return self._topology.total(scope, variable.values, variable.scope)

    def _cleaned(self, values: Floats) -> Floats:
        return np.where(np.isfinite(values), values, 0.0 if self._invalid_to_zero else np.nan)

    def published(self) -> Iterator[tuple[Metric, float, dict[str, str]]]:
        for derived, values in self._results:
            if derived.metric is None:
                continue
            for scope in derived.scope, *derived.totals:
                totals = self._topology.total(scope, values, derived.scope)
                for unit, value in self._topology.each(scope, totals):
                    if value == value:  # not NaN
                        unit_id = "" if scope == "node" else str(unit)
                        labels = {"type": scope, "type-id": unit_id, "perf_group": derived.group}
                        yield derived.metric, value, labels
