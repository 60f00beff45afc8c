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
_TIME, _DOUBLE = struct.Struct("<BQ"), struct.Struct("<Bd")
_DOUBLE_TAG = wire.tag(4, wire.FIXED64)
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
    groups: dict[tuple[Resource, str], list[bytes]] = {}
    resources: dict[int, Resource] = {}
    severities = _Memo[tuple[int, str]](lambda one: b"\x10%c%b" % (one[0], wire.text(3, one[1])))
    observed, pack = _TIME.pack(_OBSERVED_TAG, observed_ns), _TIME.pack
    own, nested = _PairEncoder(6), _PairEncoder(1)
    record_heads, body_heads, join = _HEADS[2], _BODY_HEADS, b"".join
    attributes = resource = severity = own_scope = None
    tail, records = b"", []
    for entry in entries:
        if entry.resource is not resource or entry.scope is not own_scope:
            resource, own_scope = entry.resource, entry.scope
            if id(resource) not in resources:
                in_order = dict(sorted(resource.items()))  # journalctl's order of fields varies
                resources[id(resource)] = Resource.parse(nested.pairs(in_order, nested))
            records = groups.setdefault((resources[id(resource)], own_scope), [])
        if entry.attributes is not attributes or entry.severity is not severity:
            attributes, severity = entry.attributes, entry.severity
            tail = own.pairs(attributes, nested)
            tail += severities[severity] + observed if severity else observed
        if type(body := entry.body) is str:
            body = body.encode("utf-8", "replace")
            head = body_heads[len(body)]
        else:
            body = nested.value(body, 0)
            head = wire.header(5, len(body))
        if entry.trace:
            body += _trace(*entry.trace)
        time = pack(_TIME_TAG, entry.time_ns if 0 < entry.time_ns < 2**63 else 0)
        size = 9 + len(head) + len(body) + len(tail)
        records.append(join((record_heads[size], time, head, body, tail)))
    default = wire.text(1, scope) + wire.text(2, __version__)
    return [
        (owner, Encoded(join([wire.delimited(1, wire.text(1, name) or default), *some]), len(some)))
        for (owner, name), some in groups.items()
    ]


class _PairEncoder:
    """Maps as repeated KeyValue field number `field`. A key often has the text that it had last."""

    def __init__(self, field: int) -> None:
        self._heads = _HEADS[field]
        self._last: dict[str, list[Any]] = {}  # the key encoded, its last text, and both encoded

    def pairs(self, values: dict[str, Any], nested: "_PairEncoder", depth: int = 0) -> bytes:
        pieces, heads, lasts = [], self._heads, self._last
        for key, value in values.items():
            if (last := lasts.get(key)) is None:
                last = lasts[key] = [wire.delimited(1, key.encode(errors="replace")), None, b""]
            if (kind := type(value)) is str:
                if value != last[1]:
                    data = value.encode("utf-8", "replace")
                    pair = last[0] + _VALUE_HEADS[len(data)] + data
                    last[1], last[2] = value, heads[len(pair)] + pair
                pieces.append(last[2])
                continue
            data = _DOUBLE.pack(_DOUBLE_TAG, value) if kind is float else nested.value(value, depth)
            pair = last[0] + _HEADS[2][len(data)] + data
            pieces.append(heads[len(pair)] + pair)
        return b"".join(pieces)

    def value(self, value: Any, depth: int) -> bytes:
        if type(value) not in (dict, list):
            return encode_value(value)
        if depth >= MAX_DEPTH:
            return encode_value(_TOO_DEEP)
        if type(value) is dict:
            return wire.delimited(6, self.pairs(value, self, depth + 1))
        items = (wire.delimited(1, self.value(item, depth + 1)) for item in value)
        return wire.delimited(5, b"".join(items))


def _trace(trace_id: bytes, span_id: bytes, flags: bytes) -> bytes:
    ids = ((9, trace_id, 16), (10, span_id, 8))
    fields = [wire.delimited(n, id[:size].ljust(size, b"\0")) for n, id, size in ids if any(id)]
    return b"".join(fields) + (
        struct.pack("<BI", wire.tag(8, wire.FIXED32), flags[0]) if flags else b""
    )
