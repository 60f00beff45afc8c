"""The Collector's keys."""

import os
from typing import Literal

from racktel.api import Duration, Settings, setting
from racktel.model.patterns import pattern

MetadataName = Literal[
    "k8s.namespace.name", "k8s.cluster.uid", "k8s.node.name", "k8s.node.uid",
    "k8s.pod.name", "k8s.pod.uid", "k8s.pod.ip", "k8s.pod.hostname", "k8s.pod.start_time",
    "k8s.deployment.name", "k8s.deployment.uid", "k8s.replicaset.name", "k8s.replicaset.uid",
    "k8s.daemonset.name", "k8s.daemonset.uid", "k8s.statefulset.name", "k8s.statefulset.uid",
    "k8s.job.name", "k8s.job.uid", "k8s.cronjob.name", "k8s.cronjob.uid",
    "k8s.container.name", "container.id", "container.image.name", "container.image.tag",
    "container.image.tags", "container.image.repo_digests",
    "service.namespace", "service.name", "service.version", "service.instance.id",
]  # fmt: skip
ObjectKind = Literal[
    "pod", "namespace", "node", "deployment", "replicaset", "statefulset", "daemonset", "job",
    "cronjob",
]  # fmt: skip

_USUAL: list[MetadataName] = [
    "k8s.namespace.name", "k8s.pod.name", "k8s.pod.uid", "k8s.pod.start_time", "k8s.node.name",
    "k8s.deployment.name", "container.image.name", "container.image.tags",
]  # fmt: skip


class ExtractRule(Settings):
    tag_name: str = setting(
        "The attribute, which may use groups as `$$1`; by default as in `k8s.pod.label.KEY`.",
        default="",
    )
    key: str = setting("The label or annotation.", default="")
    key_regex: str = setting("Or all whose whole key matches.", default="")
    from_: ObjectKind = setting("Whose.", default="pod")

    def check(self) -> None:
        if bool(self.key) == bool(self.key_regex):
            raise ValueError("give either `key` or `key_regex`")
        pattern(self.key_regex)


class Extract(Settings):
    metadata: list[MetadataName] = setting("The attributes to add.", default=_USUAL)
    labels: list[ExtractRule] = setting("Labels to add.", default=[])
    annotations: list[ExtractRule] = setting("Annotations to add.", default=[])
    otel_annotations: bool = setting(
        "Add each annotation `resource.opentelemetry.io/NAME` as NAME.", default=False
    )


class PodSelector(Settings):
    key: str = setting("The label or field.")
    value: str = setting("Its value.", default="")
    op: Literal["equals", "not-equals", "exists", "does-not-exist"] = setting(
        "The last two are for labels.", default="equals"
    )

    def selector(self) -> str:
        sign = {"equals": "=", "not-equals": "!="}.get(self.op)
        if sign:
            return f"{self.key}{sign}{self.value}"
        return self.key if self.op == "exists" else f"!{self.key}"


class PodFilter(Settings):
    node: str = setting("Only this node's pods. Set it on every node's agent.", default="")
    node_from_env_var: str = setting("Or the variable that names the node.", default="")
    namespace: str = setting("Only this namespace's.", default="")
    labels: list[PodSelector] = setting("Only pods with these labels.", default=[])
    fields: list[PodSelector] = setting("Only pods with these fields.", default=[])

    def check(self) -> None:
        if self.node_from_env_var and not self.node_name():
            raise ValueError(
                f"`node_from_env_var` names {self.node_from_env_var}, which is not set"
            )
        if any("exist" in one.op for one in self.fields):
            raise ValueError("`fields` can only be compared with equals and not-equals")

    def node_name(self) -> str:
        return os.environ.get(self.node_from_env_var, "") if self.node_from_env_var else self.node


class AssociationSource(Settings):
    from_: Literal["connection", "resource_attribute"] = setting("The sender's address, or:")
    name: str = setting("The attribute.", default="")

    def check(self) -> None:
        if self.from_ == "resource_attribute" and not self.name:
            raise ValueError("`resource_attribute` needs a `name`")


class PodAssociation(Settings):
    sources: list[AssociationSource] = setting("All must match the pod.")

    def names(self) -> tuple[str, ...]:
        """The connection has the empty name."""
        return tuple("" if one.from_ == "connection" else one.name for one in self.sources)

    def check(self) -> None:
        if not 0 < len(self.sources) <= 4:
            raise ValueError("an association has 1 to 4 `sources`")


class ExcludedPod(Settings):
    name: str = setting("A regular expression.")

    def check(self) -> None:
        pattern(self.name)


class ExcludedPods(Settings):
    pods: list[ExcludedPod] = setting("By default jaeger-agent and jaeger-collector.", default=[])


class K8sAttributesSettings(Settings):
    auth_type: Literal["serviceAccount", "kubeConfig", "none"] = setting(
        "The pod's own account; KUBECONFIG or ~/.kube/config; or no login.",
        default="serviceAccount",
    )
    context: str = setting("Of the kubeconfig, instead of its current one.", default="")
    passthrough: bool = setting("Only add the sender's address as `k8s.pod.ip`.", default=False)
    extract: Extract = setting("What to add.", default=Extract())
    filter: PodFilter = setting("Which pods to know.", default=PodFilter())
    pod_association: list[PodAssociation] = setting(
        "The first whose sources are all there decides. By default `k8s.pod.ip`, `ip`, the"
        " connection, or a `host.name` that is an address.",
        default=[],
    )
    exclude: ExcludedPods = setting("Pods whose data is left alone.", default=ExcludedPods())
    wait_for_metadata: bool = setting("Start only once the pods are known.", default=False)
    wait_for_metadata_timeout: Duration = setting("Or fail after this.", default=Duration(10))
    pod_delete_grace_period: Duration = setting(
        "How long a deleted pod is still known.", default=Duration(120)
    )
    watch_sync_period: Duration = setting(
        "Has no effect: each change is applied as it comes.", default=Duration(300)
    )
