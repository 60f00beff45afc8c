"""Cuts an encoded message into pieces that are cheap to parse, without trusting it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from racktel.errors import BadData, TooLarge
from racktel.model import schema, wire
from racktel.model.series import Kind
from racktel.model.signal import Signal

# Protobuf's parser can take a hundred times a message's size, so it gets no more than this at once.
PIECE_BYTES = 2**18
MAX_ITEMS = 1_000_000  # in one request
MAX_VALUES = 20_000  # in one log record or span that is larger than a piece

_MAX_SHARED_BYTES = 2**16  # a scope's or metric's own fields, which each piece repeats
_MAX_LARGE_FIELDS = 4096
_FIXED_LENGTHS = {wire.FIXED64: 8, wire.FIXED32: 4}
_CHILD = frozenset({wire.tag(2)})
# The fields that lead from a scope of metrics down to its points.
_METRIC_PATH = (_CHILD, frozenset(wire.tag(kind) for kind in Kind), frozenset({wire.tag(1)}))


class FieldRun(NamedTuple):
    """Whole fields that follow each other, or one large field and where its payload begins."""

    start: int
    end: int
    key: int = 0  # of the large field
    payload: int = 0
    is_wanted: bool = True
    fields: int = 1


def too_many_items(signal: Signal) -> TooLarge:
    what = signal.item_name.replace("_", " ")
    return TooLarge(f"the request has more than {MAX_ITEMS:,} {what}")


def runs(
    data: bytes,
    at: int,
    end: int,
    max_bytes: int = PIECE_BYTES,
    max_fields: int = 20_000,
    wanted: frozenset[int] | None = None,
) -> Iterator[FieldRun]:
    """The fields from `at` to `end`. Those with a tag in `wanted` share no run with the others."""
    start, count, in_wanted = at, 0, True
    while at < end:
        key, payload, stop = _field(data, at, end)
        is_wanted = wanted is None or key in wanted
        if count and (stop - start > max_bytes or count == max_fields or is_wanted != in_wanted):
            yield FieldRun(start, at, is_wanted=in_wanted, fields=count)
            start, count = at, 0
        if stop - at > max_bytes:
            yield FieldRun(at, stop, key, payload, is_wanted)
            start = stop
        else:
            count += 1
        at, in_wanted = stop, is_wanted
    if count:
        yield FieldRun(start, at, is_wanted=in_wanted, fields=count)


def _field(data: bytes, at: int, end: int) -> tuple[int, int, int]:
    try:
        key, at = (data[at], at + 1) if data[at] < 128 else _varint(data, at)
        if key & 7 == wire.DELIMITED:
            length, at = (data[at], at + 1) if data[at] < 128 else _varint(data, at)
        elif key & 7 == wire.VARINT:
            length = _varint(data, at)[1] - at
        else:
            length = _FIXED_LENGTHS[key & 7]
        if key > 7 and at + length <= end:
            return key, at, at + length
    except (IndexError, KeyError):
        pass
    raise BadData("the request is not an OTLP message, or is cut short")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number, length = wire.read_varint(data[at : at + 10], 0)
    return number, at + length


def scope_pieces(
    signal: Signal, scope: bytes, max_bytes: int = PIECE_BYTES, max_items: int = 20_000
) -> Iterator[bytes | None]:
    """Scopes that together hold the items of this one, in order, and None at each pause.

    Only a single log record or span makes a piece much larger than `max_bytes`.
    """
    path = _METRIC_PATH if signal is Signal.METRICS else (_CHILD,)
    return _Cutter(signal, scope, max_bytes, max_items).cut(0, len(scope), path)


class _Cutter(NamedTuple):
    signal: Signal
    data: bytes
    max_bytes: int
    max_items: int

    def cut(self, at: int, end: int, path: tuple[frozenset[int], ...]) -> Iterator[bytes | None]:
        data, shared, children, fields = self.data, b"", [], 0
        for run in runs(data, at, end, self.max_bytes, self.max_items, path[0]):
            if (fields := fields + run.fields) > MAX_ITEMS:
                raise too_many_items(self.signal)
            if run.is_wanted:
                children.append(run)
            else:
                shared += data[run.start : run.end]
            if len(shared) > _MAX_SHARED_BYTES or len(children) > _MAX_LARGE_FIELDS:
                raise TooLarge("a scope's or metric's own fields are too large, or too scattered")
            yield None
        if not children:
            yield shared
        for run in children:
            if run.key and len(path) > 1:
                for inner in self.cut(run.payload, run.end, path[1:]):
                    yield None if inner is None else shared + wire.delimited(run.key >> 3, inner)
            else:
                if run.key:
                    self._check_item(run)
                yield shared + data[run.start : run.end]

    def _check_item(self, run: FieldRun) -> None:
        if self.signal is Signal.METRICS:
            raise TooLarge(f"a data point is larger than {self.max_bytes:,} bytes")
        item = schema.scope_class(self.signal).DESCRIPTOR.fields_by_number[2].message_type
        if count_values(self.data, run.payload, run.end, item, MAX_VALUES) > MAX_VALUES:
            raise TooLarge(f"a log record or span has more than {MAX_VALUES:,} values")


def count_values(data: bytes, at: int, end: int, descriptor: Any, most: int) -> int:
    """The fields of a message at every depth. It stops counting past `most`."""
    count, waiting = 0, [(at, end, descriptor)]
    while waiting:
        at, end, descriptor = waiting.pop()
        while at < end:
            key, payload, at = _field(data, at, end)
            if (count := count + 1) > most:
                return count
            field = descriptor.fields_by_number.get(key >> 3) if key < 2**16 else None
            if field and field.message_type and key & 7 == wire.DELIMITED:
                waiting.append((payload, at, field.message_type))
    return count
