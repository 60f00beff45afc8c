"""A batch: immutable OTLP of one signal, held as resources and their encoded scopes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeAlias

from google.protobuf.message import DecodeError

from racktel.errors import BadData, TooLarge
from racktel.model import schema, wire
from racktel.model.recognise import RECOGNISER
from racktel.model.resource import Resource
from racktel.model.signal import Signal
from racktel.system.turns import Steps

if TYPE_CHECKING:  # it loads NumPy, which relaying does not need
    from racktel.model.layout import Frame
    from racktel.model.varying import Varying

MAX_SCOPES = 100_000  # in one request
_FRAMING = 12  # most bytes of tags and lengths around one scope
_NO_ORIGIN: Mapping[str, str] = MappingProxyType({})


class Encoded:
    """A valid ScopeMetrics, ScopeLogs or ScopeSpans message that nobody has looked into."""

    __slots__ = ("_frame", "data", "items", "newest_time", "size", "steadied")
    is_encoded = True
    steady: Frame | None = None  # see `varying.Varying`

    def __init__(self, data: bytes, items: int, newest_time: int | None = None) -> None:
        self.data = data
        self.newest_time = newest_time  # of its metric points, if decoding has found it
        self.items = items
        self.size = len(data)
        self._frame: Frame | None = None
        self.steadied: Varying | None = None  # kept for `varying.steadying`

    @property
    def is_framed(self) -> bool:
        return self._frame is not None

    def encode(self) -> bytes:
        return self.data

    def frame(self) -> Frame:
        if self._frame is None:
            self._frame = RECOGNISER.decode(self.data)
        return self._frame

    def framing(self) -> Steps[Frame]:
        if self._frame is None:
            self._frame = yield from RECOGNISER.decoding(self.data)
        return self._frame


Chunk: TypeAlias = "Encoded | Frame"
Part: TypeAlias = tuple[Resource, Chunk]


class Batch:
    """`origin` is what the receiver knew of the sender, such as `client.address`."""

    __slots__ = ("_size", "items", "origin", "parts", "signal")

    def __init__(
        self, signal: Signal, parts: Iterable[Part], origin: Mapping[str, str] = _NO_ORIGIN
    ) -> None:
        self.signal = signal
        kept, self.items = [], 0
        for part in parts:
            if items := part[1].items:
                kept.append(part)
                self.items += items
        self.parts = tuple(kept)
        self.origin = origin
        self._size = -1

    @staticmethod
    def decode(signal: Signal, request: bytes, origin: Mapping[str, str] = _NO_ORIGIN) -> Batch:
        """Validate an encoded export request. Raises BadData."""
        try:
            entries = schema.envelope_class().FromString(request).entries
        except DecodeError:
            raise BadData(f"the request is not an OTLP {signal} message") from None
        parts: list[Part] = []
        for seen, entry in enumerate(entries):
            scopes = entry.scopes
            if max(seen + 1, len(parts) + len(scopes), len(entry.resource)) > MAX_SCOPES:
                raise TooLarge(f"the request has more than {MAX_SCOPES:,} resources or scopes")
            resource = Resource.parse(b"".join(entry.resource), entry.schema_url)
            parts += [(resource, _validated(signal, scope)) for scope in scopes]
        return Batch(signal, parts, origin)

    @staticmethod
    def join(batches: list[Batch]) -> Batch:
        if len(batches) == 1:
            return batches[0]
        return Batch(batches[0].signal, [part for batch in batches for part in batch.parts])

    def with_parts(self, parts: Iterable[Part]) -> Batch:
        return Batch(self.signal, parts, self.origin)

    @property
    def size(self) -> int:
        """At least the length of `encode()`, and close to it."""
        if self._size < 0:
            self._size = sum(map(part_size, self.parts))
        return self._size

    def encode(self) -> bytes:
        """The export request."""
        pieces: list[bytes | memoryview] = []
        for resource, run in groupby(self.parts, itemgetter(0)):
            place = len(pieces)
            pieces += b"", resource.fields
            length = len(resource.fields)
            for _, chunk in run:
                scope = chunk.encode()
                head = wire.header(2, len(scope))
                pieces += head, scope
                length += len(head) + len(scope)
            pieces[place] = wire.header(1, length)
        return b"".join(pieces)

    def frames(self) -> Iterator[tuple[Resource, Frame]]:
        """The metrics as arrays, for work on series."""
        for resource, chunk in self.parts:
            yield resource, frame_of(chunk)

    def message(self) -> Any:
        """A protobuf copy of the request. It is slow for metrics: prefer `frames`."""
        try:
            return schema.request_class(self.signal).FromString(self.encode())
        except DecodeError:  # scopes are validated alone, two levels higher up
            raise BadData("attributes are nested too deeply") from None


def frame_of(chunk: Chunk) -> Frame:
    return chunk.frame() if isinstance(chunk, Encoded) else chunk


def part_size(part: Part) -> int:
    return len(part[0].fields) + part[1].size + _FRAMING


def _validated(signal: Signal, scope: bytes) -> Chunk:
    if signal is not Signal.METRICS:
        return Encoded(scope, schema.count_items(signal, scope))
    if frame := RECOGNISER.recognise(scope):
        return frame
    items = schema.count_items(signal, scope)
    return RECOGNISER.notice(scope, items) or Encoded(scope, items)
