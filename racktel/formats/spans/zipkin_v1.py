"""Zipkin's version 1, in JSON or Thrift. A span's kind and service are in its annotations."""

import base64
import struct
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from racktel.errors import BadData
from racktel.model.attributes import Value

from .encodings import ThriftReader, from_json, thrift_field
from .request import (
    ERROR,
    HTTP_STATUS,
    HTTP_STATUS_TEXT,
    OK,
    RENAMED,
    SPAN_KINDS,
    STATUS_CODE,
    STATUS_TEXT,
    UNSET,
    SpanRequest,
    hex_id,
    id_bytes,
    nanoseconds,
    set_attributes,
    text_of,
    whole_number,
)
from .zipkin_v2 import NO_START, ZipkinEndpoint, address_of, parsed_tag

_KINDS = {"cs": "client", "cr": "client", "ss": "server", "sr": "server"}
_KINDS |= {"ms": "producer", "mr": "consumer"}
_LOCAL_COMPONENT = "lc"
_BOOL, _BYTES, _I16, _I32, _I64, _DOUBLE, _STRING = range(7)


class _Annotation(msgspec.Struct):
    timestamp: int = 0
    value: str = ""
    endpoint: ZipkinEndpoint | None = None


class _JsonTag(msgspec.Struct):
    key: str = ""
    value: str | bool = ""
    endpoint: ZipkinEndpoint | None = None


class _JsonSpan(msgspec.Struct, rename="camel"):
    trace_id: str
    id: str
    parent_id: str | None = None
    name: str | None = None
    timestamp: int | None = None
    duration: int | None = None
    annotations: list[_Annotation] | None = None
    binary_annotations: list[_JsonTag] | None = None


class _Host(msgspec.Struct, frozen=True):
    ipv4: int = thrift_field(1, 0)
    port: int = thrift_field(2, 0)
    service: bytes = thrift_field(3, b"")
    ipv6: bytes = thrift_field(4, b"")

    def endpoint(self) -> ZipkinEndpoint:
        ipv4 = address_of((self.ipv4 % 2**32).to_bytes(4)) if self.ipv4 else None
        return ZipkinEndpoint(text_of(self.service), ipv4, address_of(self.ipv6), self.port % 2**16)


class _ThriftAnnotation(msgspec.Struct):
    timestamp: int = thrift_field(1, 0)
    value: bytes = thrift_field(2, b"")
    host: _Host = thrift_field(3, _Host())


class _ThriftTag(msgspec.Struct):
    key: bytes = thrift_field(1, b"")
    value: bytes = thrift_field(2, b"")
    kind: int = thrift_field(3, _BOOL)
    host: _Host = thrift_field(4, _Host())

    def decoded(self) -> Value:
        if self.kind == _BOOL:
            return self.value == b"\x01"
        if self.kind == _BYTES:
            return base64.b64encode(self.value).decode()
        if self.kind in (_I16, _I32, _I64):
            return int.from_bytes(self.value[:8], signed=True)
        if self.kind == _DOUBLE and len(self.value) == 8:
            return float(*struct.unpack(">d", self.value))
        return text_of(self.value)


class _ThriftSpan(msgspec.Struct):
    trace_id: int = thrift_field(1)
    id: int = thrift_field(4)
    name: bytes = thrift_field(3, b"")
    parent_id: int = thrift_field(5, 0)
    annotations: tuple[_ThriftAnnotation, ...] = thrift_field(6, ())
    tags: tuple[_ThriftTag, ...] = thrift_field(8, ())
    timestamp: int = thrift_field(10, 0)
    duration: int = thrift_field(11, 0)
    trace_id_high: int = thrift_field(12, 0)


class _Tag(NamedTuple):
    key: str
    value: Value
    service: str | None


def v1_from_json(body: bytes, parse_tags: bool) -> bytes:
    spans = from_json(body, list[_JsonSpan])
    request = SpanRequest(len(spans))
    for one in spans:
        tags = [
            _Tag(
                RENAMED.get(tag.key, tag.key),
                parsed_tag(tag.value) if parse_tags and isinstance(tag.value, str) else tag.value,
                tag.endpoint.service_name if tag.endpoint else None,
            )
            for tag in one.binary_annotations or ()
        ]
        span = _add(request, one.annotations or (), tags, one.timestamp or 0, one.duration or 0)
        span.name, span.trace_id = one.name or "", hex_id(one.trace_id, 16, "traceId")
        span.span_id = hex_id(one.id, 8, "id")
        span.parent_span_id = hex_id(one.parent_id, 8, "parentId") if one.parent_id else b""
        if not span.start_time_unix_nano:
            span.start_time_unix_nano = span.end_time_unix_nano = time.time_ns()
            set_attributes(span, {NO_START: True})
    return request.encode()


def v1_from_thrift(body: bytes, parse_tags: bool) -> bytes:
    spans = ThriftReader(body).read(list[_ThriftSpan], is_list=True)
    request = SpanRequest(len(spans))
    for one in spans:
        if not one.id:
            raise BadData("a span's id is 0")
        notes = [
            _Annotation(note.timestamp, text_of(note.value), note.host.endpoint())
            for note in one.annotations
        ]
        tags = [
            _Tag(text_of(tag.key), tag.decoded(), text_of(tag.host.service)) for tag in one.tags
        ]
        span = _add(request, notes, tags, one.timestamp, one.duration)
        span.name, span.trace_id = text_of(one.name), id_bytes(one.trace_id_high, one.trace_id)
        span.span_id, span.parent_span_id = id_bytes(one.id), id_bytes(one.parent_id)
    return request.encode()


def _add(
    request: SpanRequest, notes: Sequence[_Annotation], tags: list[_Tag], start: int, duration: int
) -> Any:
    notes = [note for note in notes if note.value]
    marks = [note for note in notes if note.value in _KINDS]
    span = request.spans_of(_resource(marks, tags)).add()
    span.kind = SPAN_KINDS[_KINDS[marks[0].value]] if marks else 0
    times = [start, start + duration] if start else [note.timestamp for note in notes]
    span.start_time_unix_nano = nanoseconds(max(min(times, default=0), 0))
    span.end_time_unix_nano = nanoseconds(max([0, *times]))
    for note in notes:
        if note.value not in _KINDS:
            span.events.add(name=note.value, time_unix_nano=nanoseconds(max(note.timestamp, 0)))
    attributes = {"component" if key == _LOCAL_COMPONENT else key: value for key, value, _ in tags}
    span.status.code, span.status.message = _take_status(attributes)
    set_attributes(span, attributes)
    return span


def _resource(marks: list[_Annotation], tags: list[_Tag]) -> dict[str, Value]:
    for end in (mark.endpoint for mark in marks):
        if end and end.service_name:
            found = {"service.name": end.service_name, "ipv4": end.ipv4, "ipv6": end.ipv6}
            found["port"] = str(end.port or "")
            return {key: value for key, value in found.items() if value}
    names = [str(tag.value) for tag in tags if tag.key == _LOCAL_COMPONENT]
    names += [tag.service for tag in tags if tag.service]
    return {"service.name": names[-1] if names else "unknown-service"}


def _take_status(tags: dict[str, Value]) -> tuple[int, str]:
    census = whole_number(tags.pop("census.status_code", None))
    census_text = tags.pop("census.status_description", "")
    census_text = tags.pop("opencensus.status_description", census_text)
    code, text = whole_number(tags.pop(STATUS_CODE, None)), str(tags.pop(STATUS_TEXT, ""))
    failed = tags.pop("error", None) is not None
    http = whole_number(tags.get(HTTP_STATUS, tags.get("http.status_code")))
    if census is not None:
        return ERROR if census else OK, str(census_text)
    if code is not None:
        return min(abs(code), ERROR), text
    if failed:
        return ERROR, str(census_text) or text
    if http is not None:
        return UNSET if 100 <= http < 400 else ERROR, str(tags.get(HTTP_STATUS_TEXT, ""))
    return UNSET, ""
