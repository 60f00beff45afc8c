"""OTLP's message classes, and two cheaper views of the same bytes."""

from functools import cache
from importlib import import_module
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.message import DecodeError

from racktel.errors import BadData
from racktel.model.signal import Signal
from racktel.model.views import view

_Field = descriptor_pb2.FieldDescriptorProto

_NAMES = {  # protobuf package, word in the service's name, scope message
    Signal.METRICS: ("metrics", "Metrics", "ScopeMetrics"),
    Signal.LOGS: ("logs", "Logs", "ScopeLogs"),
    Signal.TRACES: ("trace", "Trace", "ScopeSpans"),
}
_ITEM_FIELDS = frozenset({"data_points", "log_records", "spans"})
_TIME_FIELDS = frozenset({"time_unix_nano"})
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
def _counting_class(signal: Signal, repeated: frozenset[str] = _ITEM_FIELDS) -> Any:
    """The scope message with only its items, or the `repeated` fields, still repeated.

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
            _collapse(message, repeated)
        pool.Add(file)

    descriptor = scope_class(signal).DESCRIPTOR
    add(descriptor.file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(descriptor.full_name))


def _collapse(message: descriptor_pb2.DescriptorProto, repeated: frozenset[str]) -> None:
    del message.oneof_decl[:]
    for field in message.field:
        field.ClearField("oneof_index")
        field.ClearField("proto3_optional")
        if field.name in repeated:
            field.label = _Field.LABEL_REPEATED
        elif field.type == _Field.TYPE_MESSAGE:
            field.label = _Field.LABEL_OPTIONAL
    for nested in message.nested_type:
        _collapse(nested, repeated)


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


def survey_points(scope: bytes) -> tuple[int, bytes]:
    """As `count_items`, and from the same pass the points' times, 8 bytes each."""
    try:
        merged = _counting_class(Signal.METRICS, _TIME_FIELDS).FromString(scope).metrics
    except DecodeError:
        count_items(Signal.METRICS, scope)  # which names the usual causes
        raise BadData("invalid OTLP metrics: a time is not a 64-bit number") from None
    packed = b""
    for point in (getattr(merged, body).data_points for body in _BODIES if merged.HasField(body)):
        if size := 8 * len(point.time_unix_nano):  # as bytes: a list would cost more than parsing
            point.DiscardUnknownFields()
            for field, _ in point.ListFields():
                if field.name not in _TIME_FIELDS:
                    point.ClearField(field.name)
            packed += point.SerializeToString()[-size:]
    bodies = _unread_class().FromString(scope).metrics.ListFields()
    return sum(len(body.points) for _, body in bodies), packed


def newest_of(times: bytes) -> int:
    """0 if there are none."""
    is_one_time = times == times[:8] * (len(times) // 8)
    return max(memoryview(times[:8] if is_one_time else times).cast("Q"), default=0)


@cache
def _unread_class() -> Any:
    """ScopeMetrics whose points stay bytes."""
    fields = scope_class(Signal.METRICS).DESCRIPTOR.fields_by_name["metrics"].message_type.fields
    bodies = {field.number: f"{field.name} Body" for field in fields if field.name in _BODIES}
    return view("Scope", Scope={2: "metrics Metric"}, Metric=bodies, Body={1: "points *bytes"})
