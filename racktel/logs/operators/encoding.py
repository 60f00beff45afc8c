"""Entries as OTLP. What consecutive entries share is encoded once."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from racktel import __version__
from racktel.logs.operators.entry import LogEntry
from racktel.model import wire
from racktel.model.attributes import encode_value
from racktel.model.batch import Encoded, Part
from racktel.model.resource import Resource

MAX_DEPTH = 24  # protobuf's parsers refuse much more
_TOO_DEEP = "(nested too deeply)"
_TIME = struct.Struct("<BQ")
_TIME_TAG, _OBSERVED_TAG = wire.tag(1, wire.FIXED64), wire.tag(11, wire.FIXED64)
_MEMO_SIZE = 4096

K = TypeVar("K")


class _Memo(dict[K, bytes], Generic[K]):
    """A function's recent results, at the price of a plain look-up."""

    def __init__(self, function: Callable[[K], bytes]) -> None:
        self._function = function

    def __missing__(self, key: K) -> bytes:
        if len(self) >= _MEMO_SIZE:
            self.clear()
        result = self[key] = self._function(key)
        return result


def _text_head(field: int) -> _Memo[int]:
    """What precedes a text of some length, in the AnyValue at `field`."""
    return _Memo(lambda n: wire.header(field, n + len(head := wire.header(1, n))) + head)


_HEADS = {field: _Memo[int](partial(wire.header, field)) for field in (1, 2, 6)}
_BODY_HEADS, _VALUE_HEADS = _text_head(5), _text_head(2)


def log_parts(entries: list[LogEntry], scope: str, observed_ns: int) -> list[Part]:
    """Each resource's records keep their order."""
    keys = _Memo[str](lambda key: wire.delimited(1, key.encode(errors="replace")))
    groups: dict[tuple[Resource, str], list[bytes]] = {}
    tails: dict[tuple[int, object], bytes] = {}
    resources: dict[int, Resource] = {}
    observed, pack = _TIME.pack(_OBSERVED_TAG, observed_ns), _TIME.pack
    record_heads, body_heads, join = _HEADS[2], _BODY_HEADS, b"".join
    attributes = resource = severity = own_scope = None
    tail, records = b"", []
    for entry in entries:
        if entry.resource is not resource or entry.scope is not own_scope:
            resource, own_scope = entry.resource, entry.scope
            if id(resource) not in resources:
                in_order = dict(sorted(resource.items()))  # journalctl's order of fields varies
                resources[id(resource)] = Resource.parse(_pairs(1, in_order, keys, 0))
            records = groups.setdefault((resources[id(resource)], own_scope), [])
        if entry.attributes is not attributes or entry.severity is not severity:
            attributes, severity = entry.attributes, entry.severity
            if not (tail := tails.get((id(attributes), severity), b"")):
                tail = observed + _pairs(6, attributes, keys, 0)
                if severity:
                    tail += b"\x10%c%b" % (severity[0], wire.text(3, severity[1]))
                tails[id(attributes), severity] = tail
        if type(body := entry.body) is str:
            body = body.encode("utf-8", "replace")
            head = body_heads[len(body)]
        else:
            body = _value(body, keys, 0)
            head = wire.header(5, len(body))
        if entry.trace:
            body += _trace(*entry.trace)
        time = pack(_TIME_TAG, entry.time_ns if 0 < entry.time_ns < 2**63 else 0)
        size = 9 + len(head) + len(body) + len(tail)
        records.append(join((record_heads[size], time, head, body, tail)))
    default = wire.text(1, scope) + wire.text(2, __version__)
    return [
        (owner, Encoded(join([wire.delimited(1, wire.text(1, name) or default), *own]), len(own)))
        for (owner, name), own in groups.items()
    ]


def _pairs(field: int, values: dict[str, Any], keys: _Memo[str], depth: int) -> bytes:
    pieces: list[bytes] = []
    heads = _HEADS[field]
    for key, value in values.items():
        if type(value) is str:
            data = value.encode("utf-8", "replace")
            head = keys[key] + _VALUE_HEADS[len(data)]
        else:
            data = _value(value, keys, depth)
            head = keys[key] + _HEADS[2][len(data)]
        pieces += heads[len(head) + len(data)], head, data
    return b"".join(pieces)


def _value(value: Any, keys: _Memo[str], depth: int) -> bytes:
    if type(value) not in (dict, list):
        return encode_value(value)
    if depth >= MAX_DEPTH:
        return encode_value(_TOO_DEEP)
    if type(value) is dict:
        return wire.delimited(6, _pairs(1, value, keys, depth + 1))
    items = (wire.delimited(1, _value(item, keys, depth + 1)) for item in value)
    return wire.delimited(5, b"".join(items))


def _trace(trace_id: bytes, span_id: bytes, flags: bytes) -> bytes:
    ids = ((9, trace_id, 16), (10, span_id, 8))
    fields = [wire.delimited(n, id[:size].ljust(size, b"\0")) for n, id, size in ids if any(id)]
    return b"".join(fields) + (
        struct.pack("<BI", wire.tag(8, wire.FIXED32), flags[0]) if flags else b""
    )
