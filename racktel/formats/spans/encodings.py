"""Reads JSON, Thrift and protobuf into typed values. Each raises BadData."""

import struct
from importlib import import_module
from typing import Any, TypeVar

import msgspec
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from racktel.errors import BadData, TooLarge

T = TypeVar("T")

MAX_THRIFT_DEPTH = 16
MAX_THRIFT_VALUES = 2_000_000

_STOP, _STRUCT, _MAP, _SET, _LIST = 0, 12, 13, 14, 15
_SCALARS = {2: "Bool", 3: "Byte", 4: "Double", 6: "I16", 8: "I32", 10: "I64", 11: "Binary"}
_Field = descriptor_pb2.FieldDescriptorProto


def from_json(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BadData(f"invalid spans: {str(error)[:200]}") from None


def thrift_field(number: int, default: Any = msgspec.NODEFAULT) -> Any:
    """A member of a msgspec Struct that stands for a Thrift struct."""
    return msgspec.field(name=str(number), default=default)


class ThriftReader:
    def __init__(self, body: bytes, compact: bool = False) -> None:
        name = "TCompactProtocol" if compact else "TBinaryProtocol"
        self._errors = import_module("thrift.Thrift").TException, EOFError, struct.error
        transport = import_module("thrift.transport.TTransport").TMemoryBuffer(body)
        self._protocol = getattr(import_module(f"thrift.protocol.{name}"), name)(
            transport, string_length_limit=len(body), container_length_limit=len(body)
        )
        self._scalars = {k: getattr(self._protocol, f"read{word}") for k, word in _SCALARS.items()}
        self._values = 0

    def read(self, kind: type[T], *, call: str = "", is_list: bool = False) -> T:
        """A struct, a list of them, or the arguments of a `call`."""
        try:
            if call and (name := self._protocol.readMessageBegin()[0]) != call:
                raise BadData(f"expected the call `{call}`, found `{name[:40]}`")
            if is_list:
                self._protocol.readStructBegin()
            return msgspec.convert(self._value(_LIST if is_list else _STRUCT, 0), kind)
        except (*self._errors, msgspec.ValidationError, ValueError, KeyError) as error:
            raise BadData(f"invalid Thrift: {str(error)[:200] or 'it ends too soon'}") from None

    def _value(self, kind: int, depth: int) -> object:
        self._values += 1
        if read := self._scalars.get(kind):
            return read()
        if depth > MAX_THRIFT_DEPTH:
            raise BadData(f"invalid Thrift: nested more than {MAX_THRIFT_DEPTH} deep")
        protocol = self._protocol
        if kind == _STRUCT:
            fields = {}
            protocol.readStructBegin()
            while (field := protocol.readFieldBegin())[1] != _STOP:
                self._make_room(1)
                fields[str(field[2])] = self._value(field[1], depth + 1)
                protocol.readFieldEnd()
            protocol.readStructEnd()
            return fields
        if kind not in (_MAP, _SET, _LIST):
            raise BadData(f"invalid Thrift: there is no type {kind}")
        *kinds, size = protocol.readMapBegin() if kind == _MAP else protocol.readListBegin()
        self._make_room(size)
        items = [self._value(one, depth + 1) for _ in range(size) for one in kinds]
        protocol.readListEnd()
        return items

    def _make_room(self, values: int) -> None:
        if self._values + values > MAX_THRIFT_VALUES:
            raise TooLarge(f"the request has more than {MAX_THRIFT_VALUES:,} Thrift values")


def protobuf_class(**messages: str) -> Any:
    """The class of the last message. Its fields are `name:type`, from number 1; `*` repeats one."""
    file = descriptor_pb2.FileDescriptorProto(name="spans.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, written in enumerate(fields.split(), 1):
            field_name, _, kind = written.rstrip("*").partition(":")
            field = message.field.add(name=field_name, number=number)
            field.label = _Field.LABEL_REPEATED if "*" in written else _Field.LABEL_OPTIONAL
            field.type = getattr(
                _Field, "TYPE_MESSAGE" if kind in messages else f"TYPE_{kind.upper()}"
            )
            if kind in messages:
                field.type_name = f".{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def from_protobuf(body: bytes, kind: Any) -> Any:
    try:
        return kind.FromString(body)
    except DecodeError:
        raise BadData(f"the body is not a protobuf {kind.__name__}") from None
