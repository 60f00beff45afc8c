"""The `zipkin` exporter."""

import contextlib
import ipaddress
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Literal

import msgspec

from racktel.api import Batch, Rejected, Signal, setting
from racktel.exporters.http_push import HttpPushExporter, HttpPushSettings, failure
from racktel.model import wire
from racktel.model.attributes import as_text, value_of
from racktel.net.compression import compress

_KINDS = {2: "SERVER", 3: "CLIENT", 4: "PRODUCER", 5: "CONSUMER"}  # by OTLP's number
_PROTO_KINDS = {"CLIENT": 1, "SERVER": 2, "PRODUCER": 3, "CONSUMER": 4}
_STATUSES = {1: "OK", 2: "ERROR"}
_PEER_NAMES = ("peer.service", "server.address", "net.peer.name", "db.name")
_PEER_ADDRESSES = ("network.peer.address", "net.sock.peer.addr", "net.peer.ip")
_PEER_PORTS = ("network.peer.port", "server.port", "net.peer.port")
_SPANS_PER_REQUEST = 5000
_MAX_RESOURCE_CHARACTERS = 16 * 2**10  # they are repeated in each span


class ZipkinSettings(HttpPushSettings):
    format: Literal["json", "proto"] = setting("The form of the body.", default="json")
    default_service_name: str = setting(
        "For spans whose resource has no `service.name`.", default="<missing service name>"
    )
    compression: Literal["gzip", "none"] = setting("Of the body.", default="none")


class ZipkinExporter(HttpPushExporter[ZipkinSettings]):
    """Sends spans in Zipkin's v2 form, to a whole URL such as `http://zipkin:9411/api/v2/spans`."""

    signals = frozenset({Signal.TRACES})

    async def send(self, batch: Batch) -> Rejected | None:
        spans = _spans(batch.message(), self.settings.default_service_name)
        left = batch.items
        while some := list(islice(spans, _SPANS_PER_REQUEST)):
            await self._post_spans(some)
            left -= len(some)
        why = "they have no valid trace or span id, or their resource is too large"
        return Rejected(left, why) if left else None

    async def _post_spans(self, spans: list[dict[str, Any]]) -> None:
        settings = self.settings
        if settings.format == "json":
            kind, body = "application/json", msgspec.json.encode(spans)
        else:
            kind, body = "application/x-protobuf", b"".join(map(_as_proto, spans))
        headers = {"Content-Type": kind}
        if settings.compression != "none":
            headers["Content-Encoding"] = settings.compression
        reply = await self.post(settings.endpoint, headers, compress(settings.compression, body))
        if not 200 <= reply.status < 300:
            raise failure(reply)


def _texts(attributes: Iterable[Any]) -> dict[str, str]:
    return {pair.key: as_text(value_of(pair.value)) for pair in attributes if pair.key}


def _spans(request: Any, default_service: str) -> Iterator[dict[str, Any]]:
    for entry in request.resource_spans:
        resource = _texts(entry.resource.attributes)
        service = resource.pop("service.name", "") or default_service
        for scope in entry.scope_spans:
            named = {"otel.scope.name": scope.scope.name, "otel.scope.version": scope.scope.version}
            shared = resource | _texts(scope.scope.attributes)
            shared |= {key: text for key, text in named.items() if text}
            if sum(map(len, (service, *shared, *shared.values()))) > _MAX_RESOURCE_CHARACTERS:
                continue
            for span in scope.spans:
                if _is_id(span.trace_id, 16) and _is_id(span.span_id, 8):
                    yield _span(span, service, shared)


def _is_id(identifier: bytes, length: int) -> bool:
    return len(identifier) == length and any(identifier)


def _span(span: Any, service: str, shared: dict[str, str]) -> dict[str, Any]:
    own = _texts(span.attributes)
    duration_ns = span.end_time_unix_nano - span.start_time_unix_nano
    fields = {
        "traceId": span.trace_id.hex(),
        "parentId": span.parent_span_id.hex() if _is_id(span.parent_span_id, 8) else "",
        "id": span.span_id.hex(),
        "kind": _KINDS.get(span.kind),
        "name": span.name,
        "timestamp": span.start_time_unix_nano // 1000,
        # Zipkin reads 0 as "not finished".
        "duration": max(1, duration_ns // 1000)
        if span.start_time_unix_nano and duration_ns >= 0
        else 0,
        "localEndpoint": {"serviceName": service},
        "remoteEndpoint": _peer(own) if _KINDS.get(span.kind) in ("CLIENT", "PRODUCER") else {},
        "annotations": [_annotation(event) for event in span.events if event.time_unix_nano],
        "tags": _tags(span, shared | own),
    }
    return {key: value for key, value in fields.items() if value}


def _tags(span: Any, tags: dict[str, str]) -> dict[str, str]:
    if tags.get("error") == "false":  # Zipkin takes the tag for an error, whatever its value
        del tags["error"]
    if status := _STATUSES.get(span.status.code):
        tags["otel.status_code"] = status
    if status == "ERROR":
        tags["error"] = span.status.message
    if span.trace_state:
        tags["w3c.tracestate"] = span.trace_state
    for index, link in enumerate(span.links):
        tags[f"otlp.link.{index}"] = f"{link.trace_id.hex()}|{link.span_id.hex()}"
    for what in "attributes", "events", "links":
        if count := getattr(span, f"dropped_{what}_count"):
            tags[f"otel.dropped_{what}_count"] = str(count)
    return tags


def _annotation(event: Any) -> dict[str, Any]:
    text = event.name
    if event.attributes:
        text = msgspec.json.encode({event.name: _texts(event.attributes)})[1:-1].decode()
    return {"timestamp": event.time_unix_nano // 1000, "value": text}


def _peer(attributes: dict[str, str]) -> dict[str, Any]:
    name, address, port = (
        next(filter(None, map(attributes.get, keys)), "")
        for keys in (_PEER_NAMES, _PEER_ADDRESSES, _PEER_PORTS)
    )
    peer: dict[str, Any] = {"serviceName": name} if name else {}
    with contextlib.suppress(ValueError):
        parsed = ipaddress.ip_address(address.partition("%")[0])
        peer[f"ipv{parsed.version}"] = str(parsed)
    if peer and len(port) <= 5 and port.isdecimal() and 0 < int(port) < 2**16:
        peer["port"] = int(port)
    return peer


def _as_proto(span: dict[str, Any]) -> bytes:
    """A field of zipkin.proto3's ListOfSpans."""
    ids = ((1, "traceId"), (2, "parentId"), (3, "id"))
    fields = [wire.delimited(field, bytes.fromhex(span[key])) for field, key in ids if key in span]
    fields += (
        _number(4, _PROTO_KINDS.get(span.get("kind", ""), 0)),
        wire.text(5, span.get("name", "")),
        _time(6, span.get("timestamp", 0)),
        _number(7, span.get("duration", 0)),
    )
    for field, key in (8, "localEndpoint"), (9, "remoteEndpoint"):
        if end := span.get(key):
            addresses = (
                wire.delimited(at, ipaddress.ip_address(end[version]).packed)
                for at, version in ((2, "ipv4"), (3, "ipv6"))
                if version in end
            )
            named = wire.text(1, end.get("serviceName", "")) + b"".join(addresses)
            fields.append(wire.delimited(field, named + _number(4, end.get("port", 0))))
    for note in span.get("annotations", ()):
        fields.append(wire.delimited(10, _time(1, note["timestamp"]) + wire.text(2, note["value"])))
    for key, text in span.get("tags", {}).items():
        fields.append(wire.delimited(11, wire.text(1, key) + wire.delimited(2, text.encode())))
    return wire.delimited(1, b"".join(fields))


def _number(field: int, number: int) -> bytes:
    return bytes([wire.tag(field, wire.VARINT)]) + wire.varint(number) if number else b""


def _time(field: int, microseconds: int) -> bytes:
    return bytes([wire.tag(field, wire.FIXED64)]) + microseconds.to_bytes(8, "little")
