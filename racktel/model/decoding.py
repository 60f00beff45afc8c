"""Decodes a stranger's OTLP request in steps, each of bounded time and memory."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.resource.v1 import resource_pb2

from racktel.errors import BadData, TooLarge, TryAgain
from racktel.model import schema, wire
from racktel.model.batch import MAX_SCOPES, Batch, Chunk, Encoded, Part
from racktel.model.pieces import (
    MAX_ITEMS,
    PIECE_BYTES,
    count_values,
    runs,
    scope_pieces,
    too_many_items,
)
from racktel.model.recognise import MOST_POINTS_UNASKED, RECOGNISER
from racktel.model.resource import Resource
from racktel.model.signal import Signal
from racktel.system.turns import Steps

MAX_RESOURCE_VALUES = 4096

_BYTES_PER_PART = 1000
_PARTS_PER_CHARGE = 256


def learning_cost(size: int, points: int) -> int:
    """The memory that a scope's layout takes while it is learnt."""
    return 400 * points + 6 * size


def decoding(
    signal: Signal, request: bytes, origin: Mapping[str, str], charge: Callable[[int], None]
) -> Steps[Batch]:
    """As `Batch.decode`. `charge` is told of memory before it is used, and may refuse."""
    parts: list[Part] = []
    items = resources = 0
    for encoded, schema_url, scopes in _entries(signal, request):
        resources += 1
        if max(resources, len(parts) + len(scopes), len(encoded)) > MAX_SCOPES:
            raise TooLarge(f"the request has more than {MAX_SCOPES:,} resources or scopes")
        resource = _resource(b"".join(encoded), schema_url) if encoded or scopes else None
        for scope in scopes:
            assert resource
            for chunk in (yield from _chunks(signal, scope, MAX_ITEMS - items, charge)):
                items += chunk.items
                parts.append((resource, chunk))
                if not len(parts) % _PARTS_PER_CHARGE:
                    charge(_PARTS_PER_CHARGE * _BYTES_PER_PART)
            yield
        yield
    return Batch(signal, parts, origin)


def _entries(signal: Signal, request: bytes) -> Iterator[tuple[Any, str, Any]]:
    """Each resource's encoded fragments, schema URL and scopes."""
    envelope = schema.envelope_class()
    try:
        if len(request) <= PIECE_BYTES:
            yield from ((e.resource, e.schema_url, e.scopes) for e in _parsed(envelope, request))
            return
        for run in runs(request, 0, len(request)):
            if not run.key:
                entries = _parsed(envelope, request[run.start : run.end])
                yield from ((e.resource, e.schema_url, e.scopes) for e in entries)
            elif run.key == wire.tag(1):
                yield from _large_entry(request, run.payload, run.end)
            yield (), "", ()  # a pause, also among fields that are skipped
    except DecodeError:
        raise BadData(f"the request is not an OTLP {signal} message") from None


def _parsed(envelope: Any, encoded: bytes) -> Any:
    return envelope.FromString(encoded).entries


def _large_entry(request: bytes, at: int, end: int) -> Iterator[tuple[Any, str, Any]]:
    resource: list[bytes] = []
    scopes: list[bytes] = []
    schema_url = ""
    for run in runs(request, at, end):
        if not run.key:
            part = wire.delimited(1, request[run.start : run.end])
            (entry,) = _parsed(schema.envelope_class(), part)
            resource += entry.resource
            scopes += entry.scopes
            schema_url = entry.schema_url or schema_url
        elif run.key == wire.tag(2):
            scopes.append(request[run.payload : run.end])
        elif run.key in (wire.tag(1), wire.tag(3)):
            raise TooLarge(f"a resource is larger than {PIECE_BYTES:,} bytes")
        if max(len(resource), len(scopes)) > MAX_SCOPES:
            break  # the caller refuses it
        yield (), "", ()
    yield resource, schema_url, scopes


def _resource(encoded: bytes, schema_url: str) -> Resource:
    descriptor, most = resource_pb2.Resource.DESCRIPTOR, MAX_RESOURCE_VALUES
    if len(encoded) > PIECE_BYTES:
        raise TooLarge(f"a resource is larger than {PIECE_BYTES:,} bytes")
    if len(encoded) > 2 * most and count_values(encoded, 0, len(encoded), descriptor, most) > most:
        raise TooLarge(f"a resource has more than {most:,} keys and values")
    return Resource.parse(encoded, schema_url)


def _chunks(
    signal: Signal, scope: bytes, most_items: int, charge: Callable[[int], None]
) -> Steps[list[Chunk]]:
    is_metrics = signal is Signal.METRICS
    if is_metrics and (frame := RECOGNISER.recognise(scope)):
        return [frame]
    pieces: list[Chunk] = []
    items = 0
    for piece in scope_pieces(signal, scope) if len(scope) > PIECE_BYTES else (scope,):
        if piece is not None:
            pieces.append(Encoded(piece, schema.count_items(signal, piece)))
            if (items := items + pieces[-1].items) > most_items:
                raise too_many_items(signal)
            if len(pieces) > 1:
                charge(len(piece))
        yield
    # Metrics stay whole if they can, so that the next request of this layout is recognised.
    if not is_metrics or items > MOST_POINTS_UNASKED or len(pieces) > _PARTS_PER_CHARGE // 2:
        return pieces
    del pieces
    if RECOGNISER.seems_to_repeat(scope, items):
        try:
            charge(learning_cost(len(scope), items))
        except (TooLarge, TryAgain):
            return [Encoded(scope, items)]  # learning would only have made later ones cheaper
        return [(yield from RECOGNISER.learning_unasked(scope))]
    return [Encoded(scope, items)]
