"""The `resourcedetection` processor. It reads only settings, the environment and local files."""

import asyncio
import hashlib
import json
import os
import platform
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from racktel.api import (
    BadData,
    Batch,
    BoundedCache,
    Context,
    Duration,
    Processor,
    Resource,
    Settings,
    Signal,
    setting,
)
from racktel.component.accounts import is_node
from racktel.component.budget import current_claim
from racktel.model.resource import CLUSTER, HOST, INSTANCE, local_host_name
from racktel.system.textfile import read_text

MAX_FILE_BYTES = 256 * 2**10

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "ppc64le": "ppc64"}
_POD_VARIABLES = {
    "k8s.node.name": ("K8S_NODE_NAME", "NODE_NAME"),
    "k8s.namespace.name": ("K8S_NAMESPACE_NAME", "K8S_NAMESPACE", "POD_NAMESPACE"),
    "k8s.pod.name": ("K8S_POD_NAME", "POD_NAME"),
    "k8s.pod.uid": ("K8S_POD_UID", "POD_UID"),
    "k8s.pod.ip": ("K8S_POD_IP", "POD_IP"),
}
_POD_FILES = {"k8s.namespace.name": "namespace", "k8s.pod.name": "name", "k8s.pod.uid": "uid"}


class Switch(Settings):
    enabled: bool = setting("Whether to add it.", default=True)


class SystemSettings(Settings):
    hostname_sources: list[Literal["os", "dns", "cname", "lookup"]] = setting(
        "The first is used. `os` is the name that racktel's sources use; the others ask the "
        "resolver for the full name.",
        default=["os"],
    )
    resource_attributes: dict[str, Switch] = setting(
        "Switch `host.name` off, or `host.arch`, `host.id` and `os.type` on.", default={}
    )

    def check(self) -> None:
        for key in self.resource_attributes.keys() - {HOST, "host.arch", "host.id", "os.type"}:
            raise ValueError(
                f"`{key}` is not detected; only host.name, host.arch, host.id, os.type"
            )


class KubernetesSettings(Settings):
    pod_info: str = setting(
        "A downward API volume, with any of the files `name`, `namespace`, `uid` and `labels`.",
        default="/etc/podinfo",
    )
    instance_id: bool = setting(
        "For a sidecar: put the pod's name in `service.instance.id` where the application gives "
        "none, so that its replicas are separate series in any store.",
        default=False,
    )


class ResourceDetectionSettings(Settings):
    detectors: list[Literal["env", "system", "cluster", "kubernetes"]] = setting(
        "Of two that give one attribute, the first wins.", default=["env", "system", "cluster"]
    )
    override: bool = setting("Replace attributes that the data already has.", default=False)
    cluster_name: str = setting(
        "If empty, RACKTEL_CLUSTER_NAME, then SLURM_CLUSTER_NAME, then none.", default=""
    )
    system: SystemSettings = setting("The `system` detector.", default=SystemSettings())
    kubernetes: KubernetesSettings = setting(
        "The `kubernetes` detector.", default=KubernetesSettings()
    )
    timeout: Duration = setting(
        "For the resolver's answer; then the short name is used.", default=Duration(5)
    )


class ResourceDetectionProcessor(Processor[ResourceDetectionSettings]):
    """Adds the host, the cluster, OTEL_RESOURCE_ATTRIBUTES and the Kubernetes pod to resources."""

    reads_items = False

    def __init__(self, settings: ResourceDetectionSettings, context: Context) -> None:
        super().__init__(settings, context)
        detectors = {
            "env": _environment,
            "system": self._system,
            "cluster": self._cluster,
            "kubernetes": self._kubernetes,
        }
        self._found: dict[str, str] = {}
        for name in settings.detectors:
            for key, value in detectors[name]().items():
                if value:
                    self._found.setdefault(key, value)
        self.default_host = self._found.get(HOST, "")
        self._pod = ""
        if settings.kubernetes.instance_id and "k8s.pod.name" in self._found:
            names = self._found.get("k8s.namespace.name"), self._found["k8s.pod.name"]
            self._pod = ".".join(filter(None, names))
        self._changed: BoundedCache[Resource, Resource] = BoundedCache(64 * 2**20)

    async def start(self) -> None:
        wants_full_name = self.settings.system.hostname_sources[:1] not in ([], ["os"])
        if wants_full_name and self._found.get(HOST) == socket.gethostname():
            try:
                async with asyncio.timeout(self.settings.timeout or None):
                    self.default_host = self._found[HOST] = await asyncio.to_thread(socket.getfqdn)
            except TimeoutError:
                self.stats.error("timeout", "the resolver did not give this host's full name")

    def process(self, batch: Batch) -> Batch:
        if self._found:
            batch = batch.with_parts((self._change(whose), chunk) for whose, chunk in batch.parts)
        # Later tiers are to tell a node's users apart. For metrics, `job_labels` sees to that.
        claim = current_claim() if batch.signal is not Signal.METRICS and is_node() else None
        if claim and (user := claim.user) is not None:
            batch = batch.with_parts((whose.sent_by(user), chunk) for whose, chunk in batch.parts)
        return batch

    def _change(self, resource: Resource) -> Resource:
        if changed := self._changed.get(resource):
            return changed
        given, override = resource.attributes, self.settings.override
        new = {k: v for k, v in self._found.items() if override or given.get(k) in (None, "")}
        if self._pod and INSTANCE not in new and (instance := self._instance(given)):
            new[INSTANCE] = instance
        changed = resource.with_attributes({**given, **new}) if new else resource
        return self._changed.put(resource, changed, 1000 + 8 * len(changed.fields))

    def _instance(self, given: Mapping[str, object]) -> str:
        """Empty if the resource has a good one."""
        if own := str(given.get(INSTANCE) or ""):
            # Our sources name themselves after the host, which several pods share.
            host, slash, rest = own.partition("/")
            return f"{self._pod}/{rest}" if slash and host == local_host_name() else ""
        # Stores look at nothing but the service, so senders in one pod must differ here too.
        others = sorted(
            (key, str(value))
            for key, value in given.items()
            if not key.startswith(("service.name", "telemetry."))
        )
        suffix = hashlib.sha256(repr(others).encode()).hexdigest()[:12]
        return f"{self._pod}.{suffix}" if others else self._pod

    def _system(self) -> dict[str, str]:
        switches = {HOST: Switch()} | self.settings.system.resource_attributes
        readers: dict[str, Callable[[], str]] = {
            HOST: local_host_name,
            "host.arch": lambda: _ARCHITECTURES.get(platform.machine(), platform.machine()),
            "host.id": lambda: _optional_file(Path("/etc/machine-id")),
            "os.type": lambda: platform.system().lower(),
        }
        return {key: readers[key]() for key, switch in switches.items() if switch.enabled}

    def _cluster(self) -> dict[str, str]:
        given = self.settings.cluster_name.strip()
        return {CLUSTER: given or _variable("RACKTEL_CLUSTER_NAME", "SLURM_CLUSTER_NAME")}

    def _kubernetes(self) -> dict[str, str]:
        folder = Path(self.settings.kubernetes.pod_info)
        found = {key: _variable(*names) for key, names in _POD_VARIABLES.items()}
        for key, name in _POD_FILES.items():
            found[key] = found[key] or _optional_file(folder / name)
        if self.settings.kubernetes.instance_id and _variable("KUBERNETES_SERVICE_HOST"):
            found["k8s.pod.name"] = found["k8s.pod.name"] or socket.gethostname()
        for line in filter(str.strip, _optional_file(folder / "labels").split("\n")):
            key, _, quoted = line.partition("=")
            try:
                value = json.loads(quoted)
            except (ValueError, RecursionError):
                value = None
            if not isinstance(value, str):
                raise BadData(f'{folder / "labels"}: expected key="value", found `{line[:60]}`')
            found[f"k8s.pod.label.{key.strip()}"] = value
        return found


def _variable(*names: str) -> str:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def _optional_file(path: Path) -> str:
    return read_text(path, MAX_FILE_BYTES).strip() if path.exists() else ""


def _environment() -> dict[str, str]:
    found = {}
    for place, entry in enumerate(_variable("OTEL_RESOURCE_ATTRIBUTES").split(","), 1):
        key, equals, value = entry.partition("=")
        if entry.strip() and not (equals and key.strip()):
            raise BadData(f"entry {place} of OTEL_RESOURCE_ATTRIBUTES is not key=value")
        found[key.strip()] = unquote(value.strip())
    return found
