"""Jaeger's batches, in Thrift or protobuf."""

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import msgspec

from racktel.errors import BadData
from racktel.model.attributes import Value

from .encodings import ThriftReader, from_protobuf, protobuf_class, thrift_field
from .request import (
    ERROR,
    HTTP_STATUS,
    HTTP_STATUS_TEXT,
    NO_SERVICE,
    OK,
    RENAMED,
    SPAN_KINDS,
    STATUS_CODE,
    STATUS_TEXT,
    UNSET,
    SpanRequest,
    id_bytes,
    nanoseconds,
    set_attributes,
    text_of,
    whole_number,
)

Tags = dict[str, Value]

_SAMPLED = 1
_PROTOBUF_VALUES = dict(enumerate(("text", "flag", "integer", "number", "raw")))


class _Reference(NamedTuple):
    trace_id: bytes
    span_id: bytes
    follows: bool


class _Tag(msgspec.Struct):
    key: bytes = thrift_field(1)
    kind: int = thrift_field(2)
    text: bytes = thrift_field(3, b"")
    number: float = thrift_field(4, 0.0)
    flag: bool = thrift_field(5, False)
    integer: int = thrift_field(6, 0)
    raw: bytes = thrift_field(7, b"")

    def value(self) -> Value:
        others: dict[int, Value] = {1: self.number, 2: self.flag, 3: self.integer, 4: self.raw}
        return others.get(self.kind) if self.kind else text_of(self.text)


class _Log(msgspec.Struct):
    timestamp: int = thrift_field(1)
    fields: tuple[_Tag, ...] = thrift_field(2, ())


class _SpanRef(msgspec.Struct):
    follows: int = thrift_field(1)
    trace_low: int = thrift_field(2)
    trace_high: int = thrift_field(3)
    span_id: int = thrift_field(4)


class _Span(msgspec.Struct):
    trace_low: int = thrift_field(1)
    trace_high: int = thrift_field(2)
    span_id: int = thrift_field(3)
    parent_id: int = thrift_field(4)
    name: bytes = thrift_field(5)
    flags: int = thrift_field(7)
    start: int = thrift_field(8)
    duration: int = thrift_field(9)
    references: tuple[_SpanRef, ...] = thrift_field(6, ())
    tags: tuple[_Tag, ...] = thrift_field(10, ())
    logs: tuple[_Log, ...] = thrift_field(11, ())


class _Process(msgspec.Struct):
    service: bytes = thrift_field(1)
    tags: tuple[_Tag, ...] = thrift_field(2, ())


class _Batch(msgspec.Struct):
    process: _Process = thrift_field(1)
    spans: tuple[_Span, ...] = thrift_field(2)


class _EmitBatch(msgspec.Struct):
    batch: _Batch = thrift_field(1)


def from_thrift_body(body: bytes) -> bytes:
    return _from_thrift(ThriftReader(body).read(_Batch))


def from_thrift_packet(packet: bytes, compact: bool) -> bytes:
    return _from_thrift(ThriftReader(packet, compact).read(_EmitBatch, call="emitBatch").batch)


def from_post_spans(body: bytes) -> bytes:
    batch = from_protobuf(body, _post_spans_request()).batch
    request = SpanRequest(len(batch.spans))
    shared = _resource(batch.process.service, _protobuf_tags(batch.process.tags))
    places: dict[tuple[str, str], Any] = {}
    for one in batch.spans:
        if len(one.trace_id) != 16 or len(one.span_id) != 8:
            raise BadData("a trace's id has 16 bytes, and a span's 8")
        tags = _protobuf_tags(one.tags)
        name = str(tags.pop("otel.scope.name", ""))
        scope = name, str(tags.pop("otel.scope.version", "")) if name else ""
        if one.HasField("process"):
            own = _resource(one.process.service, _protobuf_tags(one.process.tags))
            spans = request.spans_of(own, scope)
        elif (spans := places.get(scope)) is None:
            spans = places[scope] = request.spans_of(shared, scope)
        span = spans.add(trace_id=one.trace_id, span_id=one.span_id, name=one.name)
        span.flags, span.trace_state = one.flags & _SAMPLED, str(tags.pop("w3c.tracestate", ""))
        span.start_time_unix_nano = _time(one.start)
        span.end_time_unix_nano = (_time(one.start) + _time(one.duration)) % 2**64
        _relate(span, [_Reference(r.trace_id, r.span_id, bool(r.follows)) for r in one.references])
        _describe(span, tags, ((_time(log.time), _protobuf_tags(log.fields)) for log in one.logs))
    return request.encode()


@cache
def _post_spans_request() -> Any:
    return protobuf_class(
        Time="seconds:int64 nanos:int32",
        Tag="key:string kind:int32 text:string flag:bool integer:int64 number:double raw:bytes",
        Log="time:Time fields:Tag*",
        Reference="trace_id:bytes span_id:bytes follows:int32",
        Process="service:string tags:Tag*",
        Span="""trace_id:bytes span_id:bytes name:string references:Reference* flags:uint32
            start:Time duration:Time tags:Tag* logs:Log* process:Process""",
        Batch="spans:Span* process:Process",
        PostSpansRequest="batch:Batch",
    )


def _time(message: Any) -> int:
    return int(message.seconds * 10**9 + message.nanos) % 2**64


def _protobuf_tags(tags: Any) -> Tags:
    return {
        RENAMED.get(tag.key, tag.key): getattr(tag, _PROTOBUF_VALUES.get(tag.kind, "text"))
        for tag in tags
    }


def _thrift_tags(tags: Iterable[_Tag]) -> Tags:
    return {RENAMED.get(key := text_of(tag.key), key): tag.value() for tag in tags}


def _from_thrift(batch: _Batch) -> bytes:
    request = SpanRequest(len(batch.spans))
    process = batch.process
    spans = request.spans_of(_resource(text_of(process.service), _thrift_tags(process.tags)))
    for one in batch.spans:
        span = spans.add(name=text_of(one.name), flags=one.flags & _SAMPLED)
        span.trace_id = id_bytes(one.trace_high, one.trace_low)
        span.span_id, span.parent_span_id = id_bytes(one.span_id), id_bytes(one.parent_id)
        span.start_time_unix_nano = nanoseconds(one.start)
        span.end_time_unix_nano = nanoseconds(one.start + one.duration)
        references = [
            _Reference(id_bytes(r.trace_high, r.trace_low), id_bytes(r.span_id), bool(r.follows))
            for r in one.references
        ]
        _relate(span, references)
        logs = ((nanoseconds(log.timestamp), _thrift_tags(log.fields)) for log in one.logs)
        _describe(span, _thrift_tags(one.tags), logs)
    return request.encode()


def _resource(service: str, tags: Tags) -> Tags:
    if "hostname" in tags and "host.name" not in tags:
        tags["host.name"] = tags.pop("hostname")
    if "jaeger.version" in tags and "opencensus.exporterversion" not in tags:
        tags["opencensus.exporterversion"] = f"Jaeger-{tags.pop('jaeger.version')!s}"
    return tags if service in ("", NO_SERVICE) else {"service.name": service, **tags}


def _relate(span: Any, references: list[_Reference]) -> None:
    """The parent is in the same trace; all other references become links."""
    own = [one for one in references if one.trace_id == span.trace_id]
    if own and not span.parent_span_id:
        span.parent_span_id = min(own, key=lambda one: one.follows).span_id
    for one in references:
        if one.follows or one.span_id != span.parent_span_id:
            link = span.links.add(trace_id=one.trace_id, span_id=one.span_id)
            kind = "follows_from" if one.follows else "child_of"
            set_attributes(link, {"opentracing.ref_type": kind})


def _describe(span: Any, tags: Tags, logs: Iterable[tuple[int, Tags]]) -> None:
    span.kind = SPAN_KINDS.get(str(tags.pop("span.kind", "")), 0)
    span.status.code, span.status.message = _take_status(tags, span.kind == SPAN_KINDS["server"])
    set_attributes(span, tags)
    for time_ns, fields in logs:
        event = span.events.add(time_unix_nano=time_ns, name=str(fields.pop("event", "")))
        set_attributes(event, fields)


def _take_status(tags: Tags, is_server: bool) -> tuple[int, str]:
    code, http_text = tags.pop(STATUS_CODE, None), str(tags.get(HTTP_STATUS_TEXT, ""))
    if tags.get("error") is True:
        del tags["error"]
        return ERROR, str(tags.pop(STATUS_TEXT, http_text))
    if code is not None:
        known = {"OK": OK, "ERROR": ERROR}.get(str(code).upper(), UNSET)
        return known, str(tags.pop(STATUS_TEXT, ""))
    http = whole_number(tags.get(HTTP_STATUS))
    if http is None or 100 <= http < (500 if is_server else 400):
        return UNSET, ""
    return ERROR, http_text
