"""Cuts a batch into requests that a destination will take."""

from collections.abc import Iterator

from racktel.model import schema, wire
from racktel.model.batch import Batch, Encoded, Part, part_size
from racktel.model.series import Kind
from racktel.model.signal import Signal

_BODY_TAGS = {wire.tag(kind) for kind in Kind}


def split(batch: Batch, max_bytes: int, max_items: int = 0) -> list[Batch]:
    """Batches within both limits (0 items is none), in order. A too large item goes alone."""
    max_items = max_items or batch.items
    if batch.size <= max_bytes and batch.items <= max_items:
        return [batch]
    groups: list[list[Part]] = [[]]
    size = items = 0
    for whole in batch.parts:
        for part in _cut(batch.signal, whole, max_bytes, max_items):
            size += part_size(part)
            items += part[1].items
            if groups[-1] and (size > max_bytes or items > max_items):
                groups.append([])
                size, items = part_size(part), part[1].items
            groups[-1].append(part)
    return [batch.with_parts(group) for group in groups]


def _cut(signal: Signal, part: Part, max_bytes: int, max_items: int) -> Iterator[Part]:
    resource, chunk = part
    if chunk.items <= 1 or (part_size(part) <= max_bytes and chunk.items <= max_items):
        yield part
        return
    try:
        halves = _halve_scope(signal, bytes(chunk.encode()))
    except wire.Irregular:
        message = schema.scope_class(signal).FromString(bytes(chunk.encode()))
        message.DiscardUnknownFields()
        halves = [message.SerializeToString()]
    for half in halves:
        encoded = Encoded(half, schema.count_items(signal, half))
        yield from _cut(signal, (resource, encoded), max_bytes, max_items)


def _halve_scope(signal: Signal, scope: bytes) -> list[bytes]:
    rest, children = _separate(scope, {wire.tag(2)})
    if len(children) > 1 or signal is not Signal.METRICS:
        return _halves(rest, children)
    described, bodies = _separate(children[0][1], _BODY_TAGS)
    if len(bodies) != 1:
        raise wire.Irregular("a metric with two bodies")
    key, body = bodies[0]
    metrics = _halves(*_separate(body, {wire.tag(1)}))
    return [rest + wire.delimited(2, described + wire.delimited(key >> 3, m)) for m in metrics]


def _separate(message: bytes, wanted: set[int]) -> tuple[bytes, list[tuple[int, bytes]]]:
    """The other fields, encoded, and the tag and payload of each wanted one."""
    rest, children = bytearray(), []
    for key, start, end in wire.fields(message):
        if key in wanted:
            children.append((key, message[start:end]))
        else:
            rest += wire.whole_field(message, key, start, end)
    return bytes(rest), children


def _halves(rest: bytes, children: list[tuple[int, bytes]]) -> list[bytes]:
    middle = len(children) // 2
    return [
        rest + b"".join(wire.delimited(key >> 3, payload) for key, payload in half)
        for half in (children[:middle], children[middle:])
    ]
