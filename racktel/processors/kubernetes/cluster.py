"""What is known of the cluster. The pipelines that use one processor share it."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from itertools import product

import aiohttp
from msgspec.structs import replace

from racktel.model.patterns import pattern
from racktel.net.http_client import USER_AGENT
from racktel.net.tls import client_context

from .access import find_access
from .describing import Describer
from .objects import KubeObject
from .settings import K8sAttributesSettings
from .watch import ObjectWatch

# The names of an association's sources, and their values.
PodKey = tuple[tuple[str, ...], tuple[str, ...]]

CONNECTION = ""
_IGNORE = "opentelemetry.io/k8s-processor/ignore"
_OF_THE_CLUSTER = "namespace", "node"


class ClusterView:
    def __init__(self, settings: K8sAttributesSettings) -> None:
        self.version = 0  # rises with each change
        self.describer = Describer(settings.extract, self._find)
        self._settings = settings
        self._ways = [one.names() for one in settings.pod_association] or [(CONNECTION,)]
        self._objects: dict[tuple[str, str], KubeObject] = {}  # by kind and uid
        self._uids: dict[tuple[str, str], str] = {}  # of namespaces and nodes, by name
        self._pods: dict[PodKey, set[str]] = {}
        self._keys: dict[str, list[PodKey]] = {}
        self._deleted: dict[str, float] = {}  # until when each is known, soonest first
        self.watches = [self._watch(kind) for kind in ("pod", *sorted(self.describer.other_kinds))]

    def start(self, report: Callable[[str], None]) -> asyncio.Task[None]:
        """Raises ConfigError. Cancel the task to stop."""
        access = find_access(self._settings.auth_type, self._settings.context)
        tls = client_context(access.tls)

        async def follow() -> None:
            connector, headers = aiohttp.TCPConnector(ssl=tls), {"User-Agent": USER_AGENT}
            async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
                await asyncio.gather(
                    *(watch.run(session, access, report) for watch in self.watches)
                )

        return asyncio.create_task(follow())

    def pod(self, key: PodKey) -> KubeObject | None:
        """An address passes from pod to pod, and belongs to the one that started last."""
        pods = (self._objects["pod", uid] for uid in self._pods.get(key, ()))
        gone = self._deleted
        pod = max(
            pods,
            key=lambda one: (one.status.start_time or "", one.metadata.uid not in gone),
            default=None,
        )
        if pod is None or pod.metadata.annotations.get(_IGNORE, "").strip().lower() == "true":
            return None
        excluded = [one.name for one in self._settings.exclude.pods] or ["jaeger-(agent|collector)"]
        return None if any(pattern(text).search(pod.metadata.name) for text in excluded) else pod

    def forget_deleted(self) -> None:
        while self._deleted and self._deleted[uid := next(iter(self._deleted))] <= time.monotonic():
            del self._deleted[uid]
            self._index(uid, [])
            self._objects.pop(("pod", uid), None)
            self.version += 1

    def _find(self, kind: str, key: str) -> KubeObject | None:
        return self._objects.get((kind, self._uids.get((kind, key), key)))

    def _watch(self, kind: str) -> ObjectWatch:
        wanted, node = self._settings.filter, self._settings.filter.node_name()
        fields, labels = [], []
        if kind == "pod":
            fields = [one.selector() for one in wanted.fields] + [f"spec.nodeName={node}"] * bool(
                node
            )
            labels = [one.selector() for one in wanted.labels]
        elif kind == "node" and node:
            fields = [f"metadata.name={node}"]
        elif kind == "namespace" and kind not in self.describer.kinds_with_rules:
            fields = ["metadata.name=kube-system"]
        selectors = {"fieldSelector": ",".join(fields), "labelSelector": ",".join(labels)}
        namespace = "" if kind in _OF_THE_CLUSTER else wanted.namespace
        return ObjectWatch(kind, namespace, selectors, partial(self._changed, kind))

    def _changed(self, kind: str, uid: str, one: KubeObject | None) -> None:
        self.forget_deleted()
        if one is None:
            self._remove(kind, uid)
            return
        # Annotations can be large, and most changes are to nothing that is reported.
        wanted = partial(self.describer.wants_annotation, kind)
        notes = {k: v for k, v in one.metadata.annotations.items() if k == _IGNORE or wanted(k)}
        one = replace(one, metadata=replace(one.metadata, annotations=notes, resource_version=""))
        self._deleted.pop(uid, None)  # a pod can leave the filter, and match again
        if self._objects.get((kind, uid)) != one:
            self._objects[kind, uid] = one
            self.version += 1
            if kind == "pod":
                self._index(uid, self._keys_of(one))
            elif kind in _OF_THE_CLUSTER:
                self._uids[kind, one.metadata.name] = uid

    def _remove(self, kind: str, uid: str) -> None:
        if kind == "pod":  # its last logs are still on their way
            self._deleted.setdefault(uid, time.monotonic() + self._settings.pod_delete_grace_period)
        elif gone := self._objects.pop((kind, uid), None):
            self.version += 1
            if self._uids.get((kind, gone.metadata.name)) == uid:
                del self._uids[kind, gone.metadata.name]

    def _index(self, uid: str, keys: list[PodKey]) -> None:
        for key in self._keys.pop(uid, ()):
            self._pods[key].discard(uid)
            if not self._pods[key]:
                del self._pods[key]
        for key in keys:
            self._pods.setdefault(key, set()).add(uid)
        if keys:
            self._keys[uid] = keys

    def _keys_of(self, pod: KubeObject) -> list[PodKey]:
        address = pod.status.pod_ip
        values = {name: [value] for name, value in self.describer.of_pod(pod).items()}
        values |= {
            CONNECTION: [] if pod.spec.host_network else [address],  # or it is the node's
            "host.name": [address],
            "container.id": [one.id for one in pod.status.containers],
            "k8s.pod.ip": [address],
            "k8s.pod.uid": [pod.metadata.uid],
            "k8s.pod.name": [pod.metadata.name],
            "k8s.namespace.name": [pod.metadata.namespace],
        }
        keys = (
            (way, given)
            for way in self._ways
            for given in product(*(values.get(name, ()) for name in way))
        )
        return list({key for key in keys if all(key[1])})
