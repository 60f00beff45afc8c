"""Gathers translated spans into one OTLP request."""

import re
from collections.abc import Mapping
from typing import Any

from racktel.errors import BadData, TooLarge
from racktel.model.attributes import Value, encode_attributes
from racktel.model.schema import request_class
from racktel.model.signal import Signal

MAX_SPANS = 100_000

SPAN_KINDS = {"internal": 1, "server": 2, "client": 3, "producer": 4, "consumer": 5}
UNSET, OK, ERROR = range(3)
STATUS_CODE, STATUS_TEXT = "otel.status_code", "otel.status_description"
HTTP_STATUS, HTTP_STATUS_TEXT = "http.response.status_code", "http.status_message"
RENAMED = {"http.status_code": HTTP_STATUS}
NO_SERVICE = "OTLPResourceNoServiceName"  # what exporters write for a resource without one


class SpanRequest:
    def __init__(self, spans: int) -> None:
        if spans > MAX_SPANS:
            raise TooLarge(f"the request has more than {MAX_SPANS:,} spans")
        self._message = request_class(Signal.TRACES)()
        self._resources: dict[frozenset[object], tuple[Any, dict[tuple[str, str], Any]]] = {}

    def spans_of(self, resource: Mapping[str, Value], scope: tuple[str, str] = ("", "")) -> Any:
        """Where the spans of that resource, and scope's name and version, are added."""
        key = frozenset[object](resource.items())
        if key not in self._resources:
            self._resources[key] = self._message.resource_spans.add(), {}
            set_attributes(self._resources[key][0].resource, resource)
        entry, scopes = self._resources[key]
        if scope not in scopes:
            scopes[scope] = entry.scope_spans.add(scope={"name": scope[0], "version": scope[1]})
        return scopes[scope].spans

    def encode(self) -> bytes:
        encoded: bytes = self._message.SerializeToString()
        return encoded


def set_attributes(message: Any, attributes: Mapping[str, Value]) -> None:
    number = message.DESCRIPTOR.fields_by_name["attributes"].number
    message.MergeFromString(encode_attributes(number, tuple(attributes.items())))


def id_bytes(*halves: int) -> bytes:
    """An id from 64-bit numbers, which Thrift gives with a sign. Zero means that there is none."""
    return b"".join((half % 2**64).to_bytes(8) for half in halves) if any(halves) else b""


def hex_id(text: str, size: int, name: str) -> bytes:
    if not re.fullmatch(f"[0-9a-fA-F]{{1,{2 * size}}}", text) or not int(text, 16):
        raise BadData(f"`{name}` must be up to {2 * size} hexadecimal digits, not all 0")
    return int(text, 16).to_bytes(size)


def nanoseconds(microseconds: int) -> int:
    return microseconds * 1000 % 2**64


def whole_number(value: Value) -> int | None:
    if isinstance(value, str) and re.fullmatch("[-+]?[0-9]{1,18}", value):
        return int(value)
    return value if type(value) is int else None


def text_of(raw: bytes) -> str:
    return raw.decode(errors="replace")
