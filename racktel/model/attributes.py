"""OTLP attributes as hashable Python values, and back."""

import base64
import json
import math
import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from racktel.model import wire

Value: TypeAlias = "str | bool | int | float | bytes | tuple[Value, ...] | ValueMap | None"
Attributes: TypeAlias = tuple[tuple[str, Value], ...]

_LONGEST_CACHED = 256


@dataclass(frozen=True, slots=True)
class ValueMap:
    """A nested key-value list. A plain tuple is an array."""

    items: Attributes


def encode_value(value: Value) -> bytes:
    """An AnyValue message."""
    if isinstance(value, str):
        return wire.delimited(1, value.encode(errors="backslashreplace"))
    if isinstance(value, bool):
        return b"\x10\x01" if value else b"\x10\x00"
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return b"\x18" + wire.varint(value % 2**64)
    if isinstance(value, int | float):
        return b"\x21" + struct.pack("<d", value)
    if isinstance(value, bytes):
        return wire.delimited(7, value)
    if isinstance(value, ValueMap):
        return wire.delimited(6, encode_attributes(1, value.items))
    if value is None:
        return b""
    return wire.delimited(5, b"".join(wire.delimited(1, encode_value(item)) for item in value))


def encode_attributes(field: int, attributes: Attributes) -> bytes:
    """The attributes as repeated KeyValue field number `field`."""
    return b"".join(
        wire.delimited(field, wire.text(1, key) + wire.delimited(2, encode_value(value)))
        for key, value in attributes
    )


def value_of(message: AnyValue) -> Value:
    kind = message.WhichOneof("value")
    if kind == "array_value":
        return tuple(value_of(item) for item in message.array_value.values)
    if kind == "kvlist_value":
        return ValueMap(tuple((p.key, value_of(p.value)) for p in message.kvlist_value.values))
    plain: Value = getattr(message, kind) if kind else None
    return plain


def _parse_pair(encoded: bytes) -> tuple[str, Value]:
    pair = KeyValue.FromString(encoded)
    return pair.key, value_of(pair.value)


# Besides saving time, the cache lets all series share one object for one attribute.
_parse_common_pair = lru_cache(maxsize=32768)(_parse_pair)


def decode_pair(encoded: bytes) -> tuple[str, Value]:
    """Key and value of a validated KeyValue message."""
    return (_parse_common_pair if len(encoded) <= _LONGEST_CACHED else _parse_pair)(encoded)


def as_text(value: Value) -> str:
    """A value as a label: strings as they are, bytes in base64, unset as empty, the rest JSON."""
    plain = _as_json(value)
    if isinstance(plain, str):
        return plain
    return "" if plain is None else json.dumps(plain, separators=(",", ":"), ensure_ascii=False)


def _as_json(value: Value) -> object:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float):
        if not math.isfinite(value):
            return json.dumps(value)
        return int(value) if value.is_integer() and abs(value) < 1e21 else value
    if isinstance(value, ValueMap):
        return {key: _as_json(item) for key, item in value.items}
    if isinstance(value, tuple):
        return [_as_json(item) for item in value]
    return value
