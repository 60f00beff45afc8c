"""Decodes a stranger's OTLP request in steps, each of bounded time and memory."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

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


def charge_for_parts(count: int, charge: Callable[[int], None]) -> bool:
    """Call as each part joins a batch. Many are charged at once; returns whether they were now."""
    if count % _PARTS_PER_CHARGE:
        return False
    charge(_PARTS_PER_CHARGE * _BYTES_PER_PART)
    return True


def decoding(
    signal: Signal, request: bytes, origin: Mapping[str, str], charge: Callable[[int], None]
) -> Steps[Batch]:
    """As `Batch.decode`. `charge` is told of memory before it is used, and may refuse."""
    parts: list[Part] = []
    items = resources = 0
    is_metrics = signal is Signal.METRICS
    entries = _large_entries(request) if len(request) > PIECE_BYTES else _parsed(request)
    for entry in entries:
        if entry is None:
            yield
            continue
        fragments, scopes = entry.resource, entry.scopes
        if max(resources := resources + 1, len(parts) + len(scopes), len(fragments)) > MAX_SCOPES:
            raise TooLarge(f"the request has more than {MAX_SCOPES:,} resources or scopes")
        resource = _resource(b"".join(fragments), entry.schema_url)
        for scope in scopes:
            frame = RECOGNISER.recognise(scope) if is_metrics else None
            chunks = [frame] if frame else (yield from _chunks(signal, scope, items, charge))
            for chunk in chunks:
                items += chunk.items
                parts.append((resource, chunk))
                if charge_for_parts(len(parts), charge):
                    yield
        if resources > 1:
            yield
    return Batch(signal, parts, origin)


class _Entry(NamedTuple):
    """As one of `schema.envelope_class()`."""

    resource: list[bytes]
    scopes: list[bytes]
    schema_url: str


def _parsed(request: bytes) -> Any:
    try:
        return schema.envelope_class().FromString(request).entries
    except DecodeError:
        raise BadData("the request is not an OTLP message") from None


def _large_entries(request: bytes) -> Iterator[_Entry | None]:
    """With None at each pause."""
    for run in runs(request, 0, len(request)):
        if not run.key:
            yield from _parsed(request[run.start : run.end])
        elif run.key == wire.tag(1):
            yield from _large_entry(request, run.payload, run.end)
        yield None


def _large_entry(request: bytes, at: int, end: int) -> Iterator[_Entry | None]:
    resource: list[bytes] = []
    scopes: list[bytes] = []
    schema_url = ""
    for run in runs(request, at, end):
        if not run.key:
            (entry,) = _parsed(wire.delimited(1, request[run.start : run.end]))
            resource += entry.resource
            scopes += entry.scopes
            schema_url = entry.schema_url or schema_url
        elif run.key == wire.tag(2):
            scopes.append(request[run.payload : run.end])
        elif run.key in (wire.tag(1), wire.tag(3)):
            raise TooLarge(f"a resource is larger than {PIECE_BYTES:,} bytes")
        if max(len(resource), len(scopes)) > MAX_SCOPES:
            break  # the caller refuses it
        yield None
    yield _Entry(resource, scopes, schema_url)


def _resource(encoded: bytes, schema_url: str) -> Resource:
    if (size := len(encoded)) > 2 * MAX_RESOURCE_VALUES:
        descriptor, most = resource_pb2.Resource.DESCRIPTOR, MAX_RESOURCE_VALUES
        if size > PIECE_BYTES:
            raise TooLarge(f"a resource is larger than {PIECE_BYTES:,} bytes")
        if count_values(encoded, 0, size, descriptor, most) > most:
            raise TooLarge(f"a resource has more than {most:,} keys and values")
    return Resource.parse(encoded, schema_url)


def _chunks(
    signal: Signal, scope: bytes, earlier_items: int, charge: Callable[[int], None]
) -> Steps[list[Chunk]]:
    is_metrics = signal is Signal.METRICS
    pieces: list[Encoded] = []
    items = 0
    for piece in scope_pieces(signal, scope) if len(scope) > PIECE_BYTES else (scope,):
        if piece is not None:
            if is_metrics:
                points, packed = schema.survey_points(piece)
                pieces.append(Encoded(piece, points, schema.newest_of(packed)))
            else:
                pieces.append(Encoded(piece, schema.count_items(signal, piece)))
            if (items := items + pieces[-1].items) > MAX_ITEMS - earlier_items:
                raise too_many_items(signal)
            if len(pieces) > 1:
                charge(len(piece))
        yield
    # Metrics stay whole if they can, so that the next request of this layout is recognised.
    if not is_metrics or items > MOST_POINTS_UNASKED or len(pieces) > _PARTS_PER_CHARGE // 2:
        return [*pieces]
    whole = Encoded(scope, items, max((one.newest_time or 0 for one in pieces), default=0))
    del pieces
    if RECOGNISER.seems_to_repeat(scope, items):
        try:
            charge(learning_cost(len(scope), items))
        except (TooLarge, TryAgain):
            return [whole]  # learning would only have made later ones cheaper
        return [(yield from RECOGNISER.learning_unasked(scope))]
    return [whole]
