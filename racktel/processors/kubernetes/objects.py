"""The few fields of Kubernetes's objects that are read. The rest is skipped unparsed."""

import msgspec


class _Object(msgspec.Struct, rename="camel"):
    pass


class OwnerReference(_Object):
    kind: str = ""
    name: str = ""
    uid: str = ""


class ObjectMeta(_Object):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[OwnerReference, ...] = ()
    next_page: str = msgspec.field(name="continue", default="")


class PodContainer(_Object):
    """Its specification, or its status."""

    name: str = ""
    image: str = ""
    image_id: str = msgspec.field(name="imageID", default="")
    container_id: str = msgspec.field(name="containerID", default="")
    restart_count: int = 0

    @property
    def id(self) -> str:
        return self.container_id.rpartition("://")[2]


class PodSpec(_Object):
    node_name: str = ""
    hostname: str = ""
    host_network: bool = False
    containers: tuple[PodContainer, ...] = ()
    init_containers: tuple[PodContainer, ...] = ()


class PodStatus(_Object):
    pod_ip: str = msgspec.field(name="podIP", default="")
    start_time: str | None = None
    container_statuses: tuple[PodContainer, ...] = ()
    init_container_statuses: tuple[PodContainer, ...] = ()

    @property
    def containers(self) -> tuple[PodContainer, ...]:
        return self.container_statuses + self.init_container_statuses


class KubeObject(_Object):
    """Of all but pods, only the metadata is asked for."""

    metadata: ObjectMeta = msgspec.field(default_factory=ObjectMeta)
    spec: PodSpec = msgspec.field(default_factory=PodSpec)
    status: PodStatus = msgspec.field(default_factory=PodStatus)


class ObjectList(_Object):
    metadata: ObjectMeta = msgspec.field(default_factory=ObjectMeta)
    items: tuple[KubeObject, ...] | None = None


class WatchEvent(_Object):
    type: str
    object: msgspec.Raw


class ApiFailure(_Object):
    code: int = 0
    message: str = ""
