"""Builds a batch of log records."""

import struct
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

from racktel.model import wire
from racktel.model.attributes import Attributes, Value, encode_attributes, encode_value
from racktel.model.batch import Batch, Encoded
from racktel.model.resource import Resource
from racktel.model.signal import Signal

_TIMES = struct.Struct("<BQBQ")
_TIME_TAG, _OBSERVED_TAG = wire.tag(1, wire.FIXED64), wire.tag(11, wire.FIXED64)


class SeverityNumber(IntEnum):
    """OTLP's SeverityNumber, as far as our sources use it."""

    UNSPECIFIED = 0
    DEBUG = 5
    INFO = 9
    INFO2 = 10
    WARN = 13
    ERROR = 17
    ERROR2 = 18
    ERROR3 = 19
    FATAL = 21


class LogRecord(NamedTuple):
    body: Value
    time_ns: int = 0  # 0: unknown
    severity: SeverityNumber = SeverityNumber.UNSPECIFIED
    severity_text: str = ""
    attributes: Attributes = ()


def log_batch(
    scope: str,
    records: Iterable[tuple[Resource, LogRecord]],
    observed_ns: int,
    origin: Mapping[str, str] | None = None,
) -> Batch:
    """Each resource's records keep their order."""
    encoded: dict[Resource, list[bytes]] = {}
    for resource, record in records:
        encoded.setdefault(resource, []).append(wire.delimited(2, _encode(record, observed_ns)))
    head = wire.delimited(1, wire.text(1, scope))
    parts = (
        (resource, Encoded(head + b"".join(own), len(own))) for resource, own in encoded.items()
    )
    return Batch(Signal.LOGS, parts, origin or {})


def _encode(record: LogRecord, observed_ns: int) -> bytes:
    time_ns = record.time_ns if 0 <= record.time_ns < 2**63 else 0
    return b"".join(
        (
            _TIMES.pack(_TIME_TAG, time_ns, _OBSERVED_TAG, observed_ns),
            bytes((wire.tag(2, wire.VARINT), record.severity)),
            wire.text(3, record.severity_text),
            wire.delimited(5, encode_value(record.body)),
            encode_attributes(6, record.attributes),
        )
    )
