"""Zipkin's version 2, in JSON or protobuf."""

import contextlib
import ipaddress
import re
from functools import cache
from typing import Annotated, Any

import msgspec

from racktel.errors import BadData
from racktel.model.attributes import Value

from .encodings import from_json, from_protobuf, protobuf_class
from .request import (
    ERROR,
    NO_SERVICE,
    OK,
    RENAMED,
    SPAN_KINDS,
    STATUS_CODE,
    STATUS_TEXT,
    SpanRequest,
    hex_id,
    nanoseconds,
    set_attributes,
)

NO_START = "otel.zipkin.absentField.startTime"

_RESOURCE_TAGS = frozenset(
    f"{prefix}.{name}"
    for prefix, names in {
        "aws.ecs": "container.arn cluster.arn launchtype task.arn task.family task.revision",
        "aws": "eks.cluster.arn log.group.names log.group.arns log.stream.names log.stream.arns",
        "cloud": "provider account.id region availability_zone platform resource_id",
        "container": "name id runtime image.name image.tag",
        "deployment": "environment",
        "device": "id model.identifier model.name manufacturer",
        "faas": "name id version instance max_memory",
        "host": "id name type arch image.name image.id image.version",
        "k8s": """cluster.name namespace.name container.name container.restart_count node.name
            node.uid pod.name pod.uid replicaset.name replicaset.uid deployment.name deployment.uid
            statefulset.name statefulset.uid daemonset.name daemonset.uid job.name job.uid
            cronjob.name cronjob.uid""",
        "opencensus": "starttime exporterversion resourcetype",
        "os": "type description name version",
        "process": """pid executable.name executable.path command command_line command_args owner
            runtime.name runtime.version runtime.description""",
        "service": "name namespace instance.id version",
        "telemetry": "sdk.name sdk.language sdk.version auto.version",
        "webengine": "name version description",
    }.items()
    for name in names.split()
)
_STATUS = {"STATUS_CODE_OK": OK, "Ok": OK, "STATUS_CODE_ERROR": ERROR, "Error": ERROR}
_PROTOBUF_KINDS = dict(enumerate(("CLIENT", "SERVER", "PRODUCER", "CONSUMER"), 1))
_Unsigned = Annotated[int, msgspec.Meta(ge=0)]


class ZipkinEndpoint(msgspec.Struct, rename="camel"):
    service_name: str | None = None
    ipv4: str | None = None
    ipv6: str | None = None
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] | None = None


class _Annotation(msgspec.Struct):
    timestamp: _Unsigned = 0
    value: str = ""


class _Span(msgspec.Struct, rename="camel"):
    trace_id: str
    id: str
    parent_id: str | None = None
    name: str | None = None
    kind: str | None = None
    timestamp: _Unsigned | None = None
    duration: _Unsigned | None = None
    local_endpoint: ZipkinEndpoint | None = None
    remote_endpoint: ZipkinEndpoint | None = None
    annotations: list[_Annotation] | None = None
    tags: dict[str, str | None] | None = None


def v2_from_json(body: bytes, parse_tags: bool) -> bytes:
    return _translated(from_json(body, list[_Span]), parse_tags)


def v2_from_protobuf(body: bytes, parse_tags: bool) -> bytes:
    spans = [
        _Span(
            one.trace_id.hex(),
            one.id.hex(),
            one.parent_id.hex(),
            one.name,
            _PROTOBUF_KINDS.get(one.kind),
            one.timestamp,
            one.duration,
            _endpoint(one.local),
            _endpoint(one.remote),
            annotations=[_Annotation(note.timestamp, note.value) for note in one.annotations],
            tags={tag.key: tag.value for tag in one.tags},
        )
        for one in from_protobuf(body, _list_of_spans()).spans
    ]
    return _translated(spans, parse_tags)


def _endpoint(end: Any) -> ZipkinEndpoint:
    return ZipkinEndpoint(end.name, address_of(end.ipv4), address_of(end.ipv6), end.port)


def address_of(packed: bytes) -> str | None:
    return str(ipaddress.ip_address(packed)) if len(packed) in (4, 16) else None


def parsed_tag(text: str) -> Value:
    if re.fullmatch(r"-?[0-9]{1,19}", text):
        return int(text)
    if re.fullmatch(r"-?[0-9]+\.[0-9]+", text):
        return float(text)
    return {"true": True, "false": False}.get(text, text)


@cache
def _list_of_spans() -> Any:
    return protobuf_class(
        Endpoint="name:string ipv4:bytes ipv6:bytes port:int32",
        Annotation="timestamp:fixed64 value:string",
        Tag="key:string value:string",
        Span="""trace_id:bytes parent_id:bytes id:bytes kind:int32 name:string timestamp:fixed64
            duration:uint64 local:Endpoint remote:Endpoint annotations:Annotation* tags:Tag*""",
        ListOfSpans="spans:Span*",
    )


def _translated(spans: list[_Span], parse_tags: bool) -> bytes:
    request = SpanRequest(len(spans))
    for one in spans:
        tags = {key: value or "" for key, value in (one.tags or {}).items()}
        span = request.spans_of(_take_resource(one, tags), _take_scope(tags)).add(name=one.name)
        span.trace_id = hex_id(one.trace_id, 16, "traceId")
        span.span_id = hex_id(one.id, 8, "id")
        if one.parent_id and one.parent_id.strip("0") and one.parent_id != one.id:
            span.parent_span_id = hex_id(one.parent_id, 8, "parentId")
        span.start_time_unix_nano = nanoseconds(one.timestamp or 0)
        span.end_time_unix_nano = nanoseconds((one.timestamp or 0) + (one.duration or 0))
        span.trace_state = tags.pop("w3c.tracestate", "")
        span.kind = SPAN_KINDS.get((one.kind or "").lower(), 0)
        if not span.kind and tags.pop("span.kind", "") == "internal":
            span.kind = SPAN_KINDS["internal"]
        _take_status(tags, span.status)
        _take_links(tags, span.links)
        for note in one.annotations or ():
            _add_event(note, span.events)
        attributes = {
            RENAMED.get(k, k): parsed_tag(v) if parse_tags else v for k, v in tags.items()
        }
        set_attributes(span, attributes | _described(one))
    return request.encode()


def _take_resource(span: _Span, tags: dict[str, str]) -> dict[str, Value]:
    service = span.local_endpoint and span.local_endpoint.service_name
    key = tags.pop("otlp.service.name.source", "") or "service.name"
    resource: dict[str, Value] = {key: service} if service and service != NO_SERVICE else {}
    for key in sorted(_RESOURCE_TAGS.intersection(tags)):
        resource["cloud.resource_id" if key == "faas.id" else key] = tags.pop(key)
    return resource


def _take_scope(tags: dict[str, str]) -> tuple[str, str]:
    name, version = (
        tags.pop(f"otel.scope.{part}", tags.pop(f"otel.library.{part}", ""))
        for part in ("name", "version")
    )
    return name, version if name else ""


def _take_status(tags: dict[str, str], status: Any) -> None:
    if STATUS_CODE in tags:
        status.code = _STATUS.get(tags.pop(STATUS_CODE), 0)
        status.message = tags.pop(STATUS_TEXT, "")
    if "error" in tags:
        status.code = ERROR
        if tags["error"] == "true":
            del tags["error"]


def _take_links(tags: dict[str, str], links: Any) -> None:
    """OTLP's exporters write each as `trace|span|state|{attributes}|dropped`."""
    while len(parts := tags.get(key := f"otlp.link.{len(links)}", "").split("|", 3)) == 4:
        link = links.add(trace_state=parts[2])
        link.trace_id, link.span_id = hex_id(parts[0], 16, key), hex_id(parts[1], 8, key)
        _set_packed(link, parts[3])
        del tags[key]


def _add_event(note: _Annotation, events: Any) -> None:
    event = events.add(time_unix_nano=nanoseconds(note.timestamp), name=note.value)
    name, _, packed = note.value.partition("|")
    with contextlib.suppress(BadData):  # then it is plain text
        if packed:
            _set_packed(event, packed)
            event.name = name


def _set_packed(message: Any, packed: str) -> None:
    text, _, dropped = packed.rpartition("|")
    if not re.fullmatch("[0-9]{1,9}", dropped):
        raise BadData("a link must end with the count of its dropped attributes")
    attributes = {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in from_json(text.encode(), dict[str, Any]).items()
        if isinstance(value, str | float) or isinstance(value, int) and abs(value) < 2**64
    }
    set_attributes(message, attributes)
    message.dropped_attributes_count = int(dropped)


def _described(span: _Span) -> dict[str, Value]:
    local, remote = (end or ZipkinEndpoint() for end in (span.local_endpoint, span.remote_endpoint))
    found: dict[str, Value] = {
        "network.local.address": local.ipv6 or local.ipv4,
        "net.host.port": local.port,
        "service.peer.name": remote.service_name,
        "network.peer.address": remote.ipv6 or remote.ipv4,
        "net.peer.port": remote.port,
        NO_START: not span.timestamp,
    }
    return {key: value for key, value in found.items() if value}
