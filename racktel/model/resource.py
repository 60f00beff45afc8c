"""Who the data is about: a host, a job, a process."""

import hashlib
import os
import socket
from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType

from google.protobuf.message import DecodeError
from opentelemetry.proto.resource.v1 import resource_pb2

from racktel.caching import BoundedCache
from racktel.errors import BadData
from racktel.model import wire
from racktel.model.attributes import Value, encode_attributes, value_of

CLUSTER = "cluster.name"
HOST = "host.name"
JOB = "job.id"
PID = "process.pid"
TID = "thread.id"
SERVICE = "service.name"
INSTANCE = "service.instance.id"
DAOS_RANK = "daos.rank"
DAOS_JOB = "daos.job.id"
SIMULATED = "racktel.simulated"

_NAME_KEYS = HOST, JOB, SERVICE, INSTANCE
_MAX_SEARCHED = 256
# OTLP has no such fields, so other receivers pass over them. Some make labels of attributes.
_USER_KEY = b"\x8d\xd3\x0e"  # of field 30,001, a fixed32
_STANDS_APART = b"\x90\xd3\x0e\x01"  # field 30,002, set to true
_JOB_IS_THE_HOSTS = b"\x98\xd3\x0e\x01"  # likewise, 30,003


def local_host_name() -> str:
    """This machine's name in the data. RACKTEL_HOST overrides it, as in a container."""
    return os.environ.get("RACKTEL_HOST") or socket.gethostname()


def author_of(names: tuple[str, ...]) -> tuple[str, str]:
    """The host, and the job or else the service on it. Either may be empty."""
    host, job, service, _ = names
    return host, job or service


class Resource:
    """An immutable, encoded Resource message. Equal ones are usually the same object."""

    def __init__(self, encoded: bytes, schema_url: str) -> None:
        self.encoded = encoded
        self.schema_url = schema_url
        # The fields of a ResourceMetrics, ResourceLogs or ResourceSpans other than its scopes.
        self.fields = wire.delimited(1, encoded) + wire.text(3, schema_url)

    @staticmethod
    def parse(encoded: bytes, schema_url: str = "") -> "Resource":
        known = _known.get((encoded, schema_url))
        if known is not None:
            return known
        try:
            resource_pb2.Resource.FromString(encoded)
        except DecodeError as error:
            raise BadData(f"invalid resource: {error}") from None
        weight = 1000 + 8 * (len(encoded) + len(schema_url))
        return _known.put((encoded, schema_url), Resource(encoded, schema_url), weight)

    @staticmethod
    def of(attributes: Mapping[str, Value]) -> "Resource":
        return Resource.parse(encode_attributes(1, tuple(attributes.items())))

    @cached_property
    def attributes(self) -> Mapping[str, Value]:
        message = resource_pb2.Resource.FromString(self.encoded)
        return MappingProxyType({pair.key: value_of(pair.value) for pair in message.attributes})

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Host, its own job, service and instance, at a bounded cost. Any may be empty."""
        pairs = resource_pb2.Resource.FromString(self.encoded).attributes[:_MAX_SEARCHED]
        found = {p.key: str(value_of(p.value))[:100] for p in pairs if p.key in _NAME_KEYS}
        if SERVICE in found and _JOB_IS_THE_HOSTS in self.encoded:
            found.pop(JOB, "")
        if _STANDS_APART in self.encoded:
            found[SERVICE] = f"{found.get(SERVICE, '')}/{found.get(INSTANCE, '')}"
        return tuple([found.get(key, "") for key in _NAME_KEYS])

    @cached_property
    def author(self) -> tuple[str, str]:
        return author_of(self.names)

    @cached_property
    def order_key(self) -> int:
        """Equal for resources that could share a series, also after a restart. It has 64 bits."""
        host, job, service, instance = self.names
        names = f"{host}\0{service}\0{instance or job}".encode()
        return int.from_bytes(hashlib.blake2b(names, digest_size=8).digest())

    @property
    def user(self) -> int | None:
        """The uid that sent it to its node tier. A sender that bypasses that can claim any."""
        is_given = self.encoded[-7:-4] == _USER_KEY
        return int.from_bytes(self.encoded[-4:], "little") if is_given else None

    def sent_by(self, user: int) -> "Resource":
        field = _USER_KEY + user.to_bytes(4, "little")
        return Resource.parse(self.encoded + field, self.schema_url)

    def standing_apart(self) -> "Resource":
        """As a sender of its own, which does not answer for its service's other instances."""
        return Resource.parse(self.encoded + _STANDS_APART, self.schema_url)

    def with_job_of_host(self) -> "Resource":
        """Its `job.id` is only that of the job which had the host; the data may be anybody's."""
        return Resource.parse(_JOB_IS_THE_HOSTS + self.encoded, self.schema_url)

    def with_attributes(self, attributes: Mapping[str, Value]) -> "Resource":
        """This resource with `attributes` in place of its own, and its other fields kept."""
        rest = resource_pb2.Resource.FromString(self.encoded)
        rest.ClearField("attributes")
        encoded = encode_attributes(1, tuple(attributes.items())) + rest.SerializeToString()
        return Resource.parse(encoded, self.schema_url)

    def __hash__(self) -> int:
        return hash(self.fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Resource) and self.fields == other.fields

    def __repr__(self) -> str:
        return f"Resource({dict(self.attributes)})"


_known: BoundedCache[tuple[bytes, str], Resource] = BoundedCache(64 * 2**20)
