"""OTLP's message classes, and two cheaper views of the same bytes."""

from functools import cache
from importlib import import_module
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.message import DecodeError

from racktel.errors import BadData
from racktel.model.signal import Signal

_Field = descriptor_pb2.FieldDescriptorProto

_NAMES = {  # protobuf package, word in the service's name, scope message
    Signal.METRICS: ("metrics", "Metrics", "ScopeMetrics"),
    Signal.LOGS: ("logs", "Logs", "ScopeLogs"),
    Signal.TRACES: ("trace", "Trace", "ScopeSpans"),
}
_ITEM_FIELDS = {"data_points", "log_records", "spans"}
_BODIES = ("gauge", "sum", "histogram", "exponential_histogram", "summary")


def grpc_service(signal: Signal) -> str:
    package, word, _ = _NAMES[signal]
    return f"opentelemetry.proto.collector.{package}.v1.{word}Service"


@cache
def request_class(signal: Signal) -> Any:
    return _service_class(signal, "Request")


@cache
def response_class(signal: Signal) -> Any:
    return _service_class(signal, "Response")


def _service_class(signal: Signal, role: str) -> Any:
    package, word, _ = _NAMES[signal]
    module = import_module(f"opentelemetry.proto.collector.{package}.v1.{package}_service_pb2")
    return getattr(module, f"Export{word}Service{role}")


@cache
def scope_class(signal: Signal) -> Any:
    package, _, name = _NAMES[signal]
    return getattr(import_module(f"opentelemetry.proto.{package}.v1.{package}_pb2"), name)


@cache
def envelope_class() -> Any:
    """A request of any signal in which resources and scopes stay bytes."""
    file = descriptor_pb2.FileDescriptorProto(name="envelope.proto", syntax="proto3")
    entry = file.message_type.add(name="Entry")
    # Repeated, because protobuf merges a message field that appears twice; joining does the same.
    entry.field.add(name="resource", number=1, type=_Field.TYPE_BYTES, label=_Field.LABEL_REPEATED)
    entry.field.add(name="scopes", number=2, type=_Field.TYPE_BYTES, label=_Field.LABEL_REPEATED)
    entry.field.add(name="schema_url", number=3, type=_Field.TYPE_STRING)
    file.message_type.add(name="Envelope").field.add(
        name="entries",
        number=1,
        type=_Field.TYPE_MESSAGE,
        type_name=".Entry",
        label=_Field.LABEL_REPEATED,
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Envelope"))


@cache
def _counting_class(signal: Signal) -> Any:
    """The scope message with only its items still repeated.

    The parser merges what is no longer repeated. It checks the same bytes with far fewer
    allocations, and the points of all metrics end up in one list for each type.
    """
    pool = descriptor_pool.DescriptorPool()
    added = set()

    def add(original: FileDescriptor) -> None:
        if original.name in added:
            return
        added.add(original.name)
        for dependency in original.dependencies:
            add(dependency)
        file = descriptor_pb2.FileDescriptorProto.FromString(original.serialized_pb)
        for message in file.message_type:
            _collapse(message)
        pool.Add(file)

    descriptor = scope_class(signal).DESCRIPTOR
    add(descriptor.file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(descriptor.full_name))


def _collapse(message: descriptor_pb2.DescriptorProto) -> None:
    del message.oneof_decl[:]
    for field in message.field:
        field.ClearField("oneof_index")
        field.ClearField("proto3_optional")
        if field.type == _Field.TYPE_MESSAGE and field.name not in _ITEM_FIELDS:
            field.label = _Field.LABEL_OPTIONAL
    for nested in message.nested_type:
        _collapse(nested)


def count_items(signal: Signal, scope: bytes) -> int:
    """Validate an encoded scope and count its points, log records or spans."""
    try:
        message = _counting_class(signal).FromString(scope)
    except DecodeError:
        raise BadData(f"invalid OTLP {signal}: corrupt, not UTF-8, or nested too deeply") from None
    if signal is Signal.METRICS:
        merged = message.metrics
        return sum(len(getattr(merged, body).data_points) for body in _BODIES)
    return len(message.log_records if signal is Signal.LOGS else message.spans)
