"""Looking into one scope of a batch, and changing the logs or spans in it."""

from collections.abc import Callable, Mapping
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope

from racktel.api import BadData, Frame, Scope, Signal
from racktel.model import schema, wire
from racktel.model.attributes import Attributes, Value, encode_value, value_of
from racktel.model.batch import Chunk, Encoded


def scope_name(chunk: Chunk) -> str:
    """The name of a scope of metrics, without decoding its points."""
    if isinstance(chunk, Frame):
        return chunk.layout.scope.name
    if chunk.steady:
        return chunk.steady.layout.scope.name
    try:
        for key, start, end in wire.fields(chunk.data):
            if key == wire.tag(1):
                return InstrumentationScope.FromString(chunk.data[start:end]).name
    except wire.Irregular:
        return chunk.frame().layout.scope.name
    return ""


def read_pairs(pairs: Any) -> Attributes:
    return tuple((pair.key, value_of(pair.value)) for pair in pairs)


def write_pairs(pairs: Any, attributes: Mapping[str, Value]) -> None:
    del pairs[:]
    for key, value in attributes.items():
        pairs.add(key=key).value.MergeFromString(encode_value(value))


def edit_pairs(pairs: Any, edit: Callable[[dict[str, Value]], None]) -> None:
    """Change a message's attributes through a dict, in which no key can hide behind its twin."""
    attributes = dict(read_pairs(pairs))
    edit(attributes)
    write_pairs(pairs, attributes)


class Records:
    """A decoded scope of logs or spans. Change `items`, then `encode`."""

    def __init__(self, signal: Signal, chunk: Chunk) -> None:
        try:
            self.message = schema.scope_class(signal).FromString(bytes(chunk.encode()))
        except DecodeError:
            raise BadData(f"invalid OTLP {signal}: corrupt or nested too deeply") from None
        self.items = self.message.log_records if signal is Signal.LOGS else self.message.spans
        own = self.message.scope
        self.scope = Scope(own.name, own.version, read_pairs(own.attributes))

    def encode(self) -> Encoded:
        return Encoded(self.message.SerializeToString(), len(self.items))


def remove_items(items: Any, is_unwanted: Callable[[Any], bool]) -> int:
    """Remove from a repeated field, in linear time. Returns how many went."""
    kept = [item for item in items if not is_unwanted(item)]
    removed = len(items) - len(kept)
    if removed:
        count = len(items)
        items.extend(kept)  # copies them, so the originals can go
        del items[:count]
    return removed
