"""Turns OTLP/JSON of any size into protobuf, in steps of bounded time and memory."""

import codecs
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec
from google.protobuf import message_factory

from racktel.errors import BadData, TooLarge
from racktel.model import wire
from racktel.model.otlp_json import parse_json
from racktel.system.turns import Steps

MAX_COMMAS = 2_500_000

_PIECE_BYTES = 2**14
_BYTES_PER_PARSED_BYTE = 60
_BYTES_PER_COMMA = 72  # each item of a list is held as a view of the text
_MAX_DEPTH = 32  # of values that are themselves larger than a piece
_items = msgspec.json.Decoder(list[msgspec.Raw] | None).decode


def json_to_protobuf(
    text: bytes, message_class: Any, charge: Callable[[int], None]
) -> Steps[bytes]:
    """`charge` is told of memory before it is used. Raises BadData."""
    charge(min(len(text), _PIECE_BYTES) * _BYTES_PER_PARSED_BYTE)
    yield
    if len(text) <= _PIECE_BYTES:
        return _small(text, message_class.DESCRIPTOR)
    if (commas := text.count(b",")) > MAX_COMMAS:
        raise TooLarge(f"the JSON has more than {MAX_COMMAS:,} values or commas")
    charge(commas * _BYTES_PER_COMMA)
    try:
        checked = msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=msgspec.Raw)
        return (yield from _large(checked, message_class.DESCRIPTOR, 0))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadData(f"invalid OTLP/JSON: {str(error)[:300]}") from None
    except RecursionError:
        raise BadData("invalid OTLP/JSON: nested too deeply") from None


def _small(text: bytes, descriptor: Any) -> bytes:
    encoded: bytes = parse_json(
        text, message_factory.GetMessageClass(descriptor)
    ).SerializeToString()
    return encoded


@cache
def _object_decoder(descriptor: Any) -> Callable[[Any], Any]:
    """It finds where each known key's value stands, and skips the rest without keeping it."""
    keys = dict.fromkeys(
        key for field in descriptor.fields for key in (field.json_name, field.name)
    )
    kind = msgspec.defstruct(descriptor.name, [(key, msgspec.Raw, msgspec.Raw()) for key in keys])
    return msgspec.json.Decoder(kind).decode


def _large(text: bytes | msgspec.Raw, descriptor: Any, depth: int) -> Steps[bytes]:
    """Encoded messages that follow each other merge, so each field can be converted alone."""
    if depth > _MAX_DEPTH:
        raise RecursionError
    found, pieces = _object_decoder(descriptor)(text), []
    for field in descriptor.fields:
        yield
        key = field.json_name if len(getattr(found, field.json_name)) else field.name
        if not len(value := getattr(found, key)):
            continue
        if len(value) > _PIECE_BYTES and field.is_repeated:
            pieces += yield from _list(_items(value) or [], field, depth)
        else:
            pieces.append((yield from _one(value, field, b"%b", depth)))
    return b"".join(pieces)


def _list(items: list[msgspec.Raw], field: Any, depth: int) -> Steps[list[bytes]]:
    pieces, first, size = [], 0, 0
    for index, item in enumerate([*items, None]):
        if size and (item is None or size + len(item) > _PIECE_BYTES):
            joined = items[first] if index == first + 1 else b",".join(items[first:index])
            pieces.append((yield from _one(joined, field, b"[%b]", depth, index == first + 1)))
            first, size = index, 0
            yield
        size += 0 if item is None else len(item) + 1
    return pieces


def _one(
    value: bytes | msgspec.Raw, field: Any, form: bytes, depth: int, is_single: bool = True
) -> Steps[bytes]:
    if is_single and len(value) > _PIECE_BYTES:
        if field.message_type:
            inner = yield from _large(value, field.message_type, depth + 1)
            return wire.delimited(field.number, inner)
        if memoryview(value)[0] in b"[{":
            raise BadData(f"invalid OTLP/JSON: `{field.json_name}` takes a single value")
    return _small(b'{"%b":%b}' % (field.json_name.encode(), form % (value,)), field.containing_type)
