"""The unit that is kept and forgotten: records that arrived together, with one owner."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import zstandard

from racktel.jobs.identity import short_host, storable
from racktel.logs import marks, records
from racktel.model import schema, wire
from racktel.model.attributes import Value, as_text, value_of
from racktel.model.batch import Batch
from racktel.model.resource import CLUSTER, HOST, JOB, SERVICE, Resource, local_host_name
from racktel.model.signal import Signal

BLOCK_RECORDS, BLOCK_BYTES = 1000, 2**18
_SPARE_BYTES = 2**17  # for the copies of a resource, of which each block has one
MAX_BLOCK_BYTES = 256 * 2**20  # unpacked; more than any request
_NAME_LENGTH = 200


class Share(NamedTuple):
    """Who sent it, from the surest to the least sure. Room is shared at each of these levels."""

    peer: str
    host: str
    job: str
    source: str


class Block(NamedTuple):
    share: Share
    cluster: str
    user: str
    is_inferred: bool
    first_ns: int
    last_ns: int
    severity: int  # the gravest
    records: int
    data: bytes  # a ResourceLogs message, in zstd


class Sent(NamedTuple):
    """One scope's records, with all that is needed to take them apart on another thread."""

    peer: str
    fields: bytes
    attributes: Mapping[str, Value]
    scope: bytes


def with_peer(batch: Batch, peer: str) -> Batch:
    """The queue forgets a batch's origin, so the peer travels as the resources' schema."""
    marked = {
        resource: Resource.parse(resource.encoded, f"{peer}\0{resource.schema_url}")
        for resource in {resource for resource, _ in batch.parts}
    }
    return batch.with_parts((marked[resource], chunk) for resource, chunk in batch.parts)


def sent_in(batch: Batch) -> list[Sent]:
    found = []
    for resource, chunk in batch.parts:
        peer, is_marked, url = resource.schema_url.partition("\0")
        fields = wire.delimited(1, resource.encoded) + wire.text(3, url if is_marked else peer)
        found.append(
            Sent(peer if is_marked else "", fields, resource.attributes, bytes(chunk.encode()))
        )
    return found


def blocks_of(sent: Sent, now_ns: int) -> Iterator[Block]:
    def named(key: str) -> str:
        return storable(as_text(sent.attributes.get(key)))[:_NAME_LENGTH]

    scope = schema.scope_class(Signal.LOGS).FromString(sent.scope)
    host, job = short_host(named(HOST) or local_host_name()), named(JOB)
    service = named(SERVICE) or named("k8s.pod.name") or scope.scope.name
    most_groups = (len(sent.scope) + _SPARE_BYTES) // (len(sent.fields) + 500)
    groups: dict[tuple[str, str], list[Any]] = {}
    for record in scope.log_records:
        attributes = records.by_key(record.attributes)
        own_job = job or (as_text(value_of(attributes[JOB])) if JOB in attributes else "")
        key = own_job, records.source_of(record, attributes)
        if key not in groups and len(groups) >= most_groups:
            key = job, ""
        groups.setdefault(key, []).append(record)
    by_size = max(BLOCK_BYTES, len(sent.fields)) * len(scope.log_records) // len(sent.scope)
    step = max(min(by_size, BLOCK_RECORDS * (1 + len(sent.fields) // BLOCK_BYTES)), 1)
    compressor = zstandard.ZstdCompressor(level=3, write_checksum=True)
    for (job, source), group in groups.items():
        names = (storable(name)[:_NAME_LENGTH] for name in (job, source or service))
        share = Share(sent.peer, host, *names)
        for start in range(0, len(group), step):
            some = group[start : start + step]
            times = [records.time_of(record, now_ns) for record in some]
            yield Block(
                share,
                named(CLUSTER),
                named(marks.USER),
                marks.INFERRED in sent.attributes,
                min(times),
                max(times),
                max(map(records.severity_of, some)),
                len(some),
                compressor.compress(sent.fields + wire.delimited(2, records.only(scope, some))),
            )
