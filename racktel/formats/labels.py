"""Which labels a resource, a scope and a point's attributes become."""

import hashlib
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from racktel.caching import BoundedCache
from racktel.config.settings import Settings, setting
from racktel.formats.names import Naming
from racktel.model import resource as keys
from racktel.model.attributes import Value, as_text
from racktel.model.resource import Resource
from racktel.model.series import Scope

Labels: TypeAlias = tuple[tuple[str, str], ...]  # sorted by name; no empty value

IDENTITY_LABELS = {
    "k8s.cluster.name": "cluster",
    keys.CLUSTER: "cluster",
    keys.HOST: "host",
    keys.JOB: "jobid",
    keys.PID: "pid",
    keys.TID: "tid",
    keys.DAOS_RANK: "rank",
    keys.DAOS_JOB: "daos_jobid",
    keys.SIMULATED: "simulated",
}
_SERVICE_KEYS = {keys.SERVICE, "service.namespace", keys.INSTANCE}
_OWN_SCOPES = "racktel."
_NEIGHBOURS = "job.ids"  # as a label it would make new series whenever a job begins or ends


class Enabled(Settings):
    enabled: bool = setting("Whether it is on.", default=False)


class MappingSettings(Settings):
    """Shared by the pull and the remote-write exporter."""

    namespace: str = setting("A prefix for every metric name.", default="")
    translation_strategy: Literal[
        "UnderscoreEscapingWithSuffixes",
        "UnderscoreEscapingWithoutSuffixes",
        "NoUTF8EscapingWithSuffixes",
        "NoTranslation",
    ] = setting("How OTLP names are rewritten.", default="UnderscoreEscapingWithSuffixes")
    add_metric_suffixes: bool = setting("The older way to choose the strategy.", default=True)
    resource_to_telemetry_conversion: Enabled = setting(
        "Copy every resource attribute to labels.", default=Enabled()
    )

    def naming(self) -> Naming:
        if not self.add_metric_suffixes and self.translation_strategy.startswith("Underscore"):
            return Naming("UnderscoreEscapingWithoutSuffixes", self.namespace)
        return Naming(self.translation_strategy, self.namespace)


class ResourceLabels(NamedTuple):
    labels: Labels  # on each of the resource's series
    names: frozenset[str]
    info: Labels  # the further labels of its target_info; if empty, it has none


class Labeller:
    def __init__(
        self, settings: MappingSettings, constant: dict[str, str], scope_info: bool = True
    ) -> None:
        self.naming = settings.naming()
        self._copy_all = settings.resource_to_telemetry_conversion.enabled
        self._scope_info = scope_info
        self._names: BoundedCache[str, str] = BoundedCache(2**20)
        self._resources: BoundedCache[Resource, ResourceLabels] = BoundedCache(64 * 2**20)
        self._constant = self.of_attributes(constant.items())

    def of_attributes(self, attributes: Iterable[tuple[str, Value]]) -> dict[str, str]:
        """Keys that end as one label join their values, in the order of the keys."""
        labels: dict[str, str] = {}
        for key, value in sorted(attributes, key=lambda pair: pair[0]):
            name = self._names.get(key)
            if name is None:
                name = self.naming.label(key)
                # Prometheus keeps names with two leading underscores for itself.
                name = f"key{name}" if name.startswith("__") else name
                self._names.put(key, name, 100 + len(key))
            text = value if isinstance(value, str) else as_text(value)
            if name and text:
                labels[name] = f"{labels[name]};{text}" if name in labels else text
        return labels

    def of_scope(self, scope: Scope) -> dict[str, str]:
        """Our own sources' names are unique already, and keep the labels that dashboards know."""
        if not self._scope_info or scope.name.startswith(_OWN_SCOPES):
            return {}
        own = {"name": scope.name, "version": scope.version, "schema_url": scope.schema_url}
        merged = dict(scope.attributes) | own
        return self.of_attributes((f"otel_scope_{key}", value) for key, value in merged.items())

    def of_resource(self, resource: Resource) -> ResourceLabels:
        known = self._resources.get(resource)
        return known or self._resources.put(
            resource, self.translate(resource), 1000 + 4 * len(resource.fields)
        )

    def translate(self, resource: Resource) -> ResourceLabels:
        """As `of_resource`, for a caller that keeps a cache of its own."""
        given = {key: value for key, value in resource.attributes.items() if key != _NEIGHBOURS}
        text = {key: as_text(given.get(key)) for key in (*_SERVICE_KEYS, *IDENTITY_LABELS)}
        labels = self.of_attributes(given.items()) if self._copy_all else {}
        labels |= {label: text[key] for key, label in IDENTITY_LABELS.items() if text[key]}
        if text[keys.SERVICE]:
            labels["job"] = "/".join(filter(None, (text["service.namespace"], text[keys.SERVICE])))
        others = sorted((k, as_text(v)) for k, v in given.items() if k not in text)
        if text[keys.INSTANCE]:
            labels["instance"] = text[keys.INSTANCE]
        elif not self._copy_all and any(not k.startswith("telemetry.") for k, _ in others):
            # Nothing else would keep this resource's series apart from a sibling's.
            labels["resource_id"] = hashlib.sha256(repr(others).encode()).hexdigest()[:12]
        labels = self._constant | labels
        described = ((key, value) for key, value in given.items() if key not in _SERVICE_KEYS)
        info = self.of_attributes(described) if others else {}
        return ResourceLabels(
            tuple(sorted(labels.items())),
            frozenset(labels),
            tuple(sorted(pair for pair in info.items() if pair[0] not in labels)),
        )


def beside(resource: Labels, clashing: Labels, occupied: Iterable[str] = ()) -> Labels:
    """A resource's labels for points that carry some of the same names.

    The point's value stands, as dashboards expect. The resource's is kept under another name
    where it differs, so that two resources still cannot collide. `occupied` are the points'
    other label names, which that name must avoid.
    """
    taken = dict(clashing)
    used = {*taken, *occupied, *(name for name, _ in resource)}
    kept = []
    for name, value in resource:
        if taken.get(name) == value:
            continue
        free = name
        while name in taken and free in used:
            free = f"resource_{free}"
        used.add(free)
        kept.append((free, value))
    return tuple(sorted(kept))
