"""The attributes that a pod, its container and its owners give."""

import re
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime

from racktel.model.attributes import Value
from racktel.model.patterns import filled_in, pattern

from .objects import KubeObject, OwnerReference, PodContainer
from .settings import Extract, ExtractRule

_OTEL_ANNOTATIONS = ExtractRule(tag_name="$1", key_regex=r"resource\.opentelemetry\.io/(.+)")
_PARENTS = {"replicaset": "deployment", "job": "cronjob"}
_WORKLOADS = "deployment", "replicaset", "statefulset", "daemonset", "job", "cronjob"
_IMAGE = re.compile(r"(.*?)(?::([^:/@]+))?(?:@(.+))?")
_MINUTES_A_DAY = 24 * 60


class Describer:
    """`find` gives an object by its kind and uid, or a namespace or node by its name."""

    def __init__(self, extract: Extract, find: Callable[[str, str], KubeObject | None]) -> None:
        self._find = find
        self.wanted = frozenset[str](extract.metadata)
        notes = extract.annotations + [_OTEL_ANNOTATIONS] * extract.otel_annotations
        self._rules = {"label": extract.labels, "annotation": notes}
        self.kinds_with_rules = {str(rule.from_) for rule in extract.labels + notes}
        needed = self.kinds_with_rules - {"pod"}
        for child, parent in _PARENTS.items():
            if parent in needed or f"k8s.{parent}.uid" in self.wanted:
                needed.add(child)
        for name, kind in ("k8s.cluster.uid", "namespace"), ("k8s.node.uid", "node"):
            if name in self.wanted:
                needed.add(kind)
        self.other_kinds = needed

    def wants_annotation(self, kind: str, key: str) -> bool:
        return any(
            rule.from_ == kind and (key == rule.key or pattern(rule.key_regex).fullmatch(key))
            for rule in self._rules["annotation"]
        )

    def attributes(self, pod: KubeObject | None, given: Mapping[str, Value]) -> dict[str, Value]:
        """What to add to a resource. Without a pod, its own attributes may still name a node."""
        found: dict[str, Value] = {}
        keys = {kind: given.get(f"k8s.{kind}.uid") for kind in _WORKLOADS}
        keys |= {kind: given.get(f"k8s.{kind}.name") for kind in ("namespace", "node")}
        if pod:
            found = self._of_container(pod, given) | self.of_pod(pod)
            keys |= {kind: owner.uid for kind, owner in self._owners(pod).items() if owner.uid}
            keys |= {"namespace": pod.metadata.namespace, "node": pod.spec.node_name}
        for kind, key in keys.items():
            if isinstance(key, str) and (one := self._find(kind, key)):
                found = dict(self._extracted(kind, one)) | found
                if kind == "node":
                    found["k8s.node.uid"] = one.metadata.uid
        if "service.namespace" in self.wanted:
            found.setdefault("service.namespace", keys["namespace"])
        return {name: value for name, value in found.items() if value is not None}

    def of_pod(self, pod: KubeObject) -> dict[str, str]:
        meta, system = pod.metadata, self._find("namespace", "kube-system")
        known = {
            "k8s.pod.name": meta.name,
            "k8s.pod.uid": meta.uid,
            "k8s.pod.ip": pod.status.pod_ip,
            "k8s.pod.hostname": pod.spec.hostname,
            "k8s.pod.start_time": meta.creation_timestamp,
            "k8s.namespace.name": meta.namespace,
            "k8s.node.name": pod.spec.node_name,
            "k8s.cluster.uid": system.metadata.uid if system else None,
            "service.namespace": meta.namespace,
            "service.name": meta.name,
            "service.version": meta.labels.get("app.kubernetes.io/version"),
        }
        for kind, owner in self._owners(pod).items():
            known[f"k8s.{kind}.name"] = known["service.name"] = owner.name
            known[f"k8s.{kind}.uid"] = owner.uid
        for label in "app.kubernetes.io/name", "app.kubernetes.io/instance":
            known["service.name"] = meta.labels.get(label, known["service.name"])
        chosen = {name: value for name, value in known.items() if value and name in self.wanted}
        return chosen | dict(self._extracted("pod", pod))

    def _owners(self, pod: KubeObject) -> dict[str, OwnerReference]:
        """By kind, the topmost last."""
        owners = {one.kind.lower(): one for one in pod.metadata.owner_references}
        owners = {kind: one for kind, one in owners.items() if kind in _WORKLOADS}
        for child, parent in _PARENTS.items():
            if child not in owners:
                continue
            if found := self._find(child, owners[child].uid):
                above = found.metadata.owner_references
                owners |= {one.kind.lower(): one for one in above if one.kind.lower() == parent}
            elif name := _parent_name(child, owners[child].name, pod):
                owners[parent] = OwnerReference(name=name)
        return owners

    def _extracted(self, kind: str, one: KubeObject) -> Iterator[tuple[str, str]]:
        for word, pairs in ("label", one.metadata.labels), ("annotation", one.metadata.annotations):
            for rule in (rule for rule in self._rules[word] if rule.from_ == kind):
                if rule.key in pairs:
                    yield rule.tag_name or f"k8s.{kind}.{word}.{rule.key}", pairs[rule.key]
                for key, value in pairs.items() if rule.key_regex else ():
                    if value and (found := pattern(rule.key_regex).fullmatch(key)):
                        is_named = found.groups() and rule.tag_name
                        yield (
                            filled_in(rule.tag_name, found)
                            if is_named
                            else f"k8s.{kind}.{word}.{key}",
                            value,
                        )

    def _of_container(self, pod: KubeObject, given: Mapping[str, Value]) -> dict[str, Value]:
        statuses = {one.name: one for one in pod.status.containers}
        specs = pod.spec.containers + pod.spec.init_containers
        if name := given.get("k8s.container.name"):
            specs = tuple(one for one in specs if one.name == name)
        elif id_ := given.get("container.id"):
            specs = tuple(one for one in specs if statuses.get(one.name, one).id == id_)
        if len(specs) != 1:
            return {}
        spec, status = specs[0], statuses.get(specs[0].name, PodContainer())
        image = _IMAGE.fullmatch(spec.image.strip())
        repository, tag, digest = image.groups() if image else (None, None, None)
        known: dict[str, Value] = {
            "k8s.container.name": spec.name,
            "container.image.name": repository,
            "container.image.tag": tag or "latest",
            "container.image.tags": (tag or "latest",),
            "service.instance.id": f"{pod.metadata.namespace}.{pod.metadata.name}.{spec.name}",
            "service.version": "@".join(filter(None, (tag, digest))),
        }
        if str(given.get("k8s.container.restart_count", status.restart_count)) == str(
            status.restart_count
        ):
            known["container.id"] = status.id
            if "@" in (pulled := status.image_id.rpartition("://")[2]):
                known["container.image.repo_digests"] = (pulled,)
        return {name: value for name, value in known.items() if value and name in self.wanted}


def _parent_name(kind: str, name: str, pod: KubeObject) -> str:
    """Controllers name what they make after themselves, so no more rights are needed for this."""
    parent, _, suffix = name.rpartition("-")
    if kind == "replicaset":
        return parent if suffix == pod.metadata.labels.get("pod-template-hash") else ""
    if not (re.fullmatch("[0-9]{8}", suffix) and pod.metadata.creation_timestamp):
        return ""
    made = datetime.fromisoformat(pod.metadata.creation_timestamp).timestamp()
    return parent if abs(made // 60 - int(suffix)) <= _MINUTES_A_DAY else ""
