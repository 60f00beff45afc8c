"""What a log record says, whichever source made it."""

from typing import Any

from racktel.logs.severity import NAMES, SYSLOG, severity_named
from racktel.model.attributes import as_text, value_of

_PRIORITIES = {str(priority): number for priority, (number, _) in enumerate(SYSLOG)}
# The first of these that a record has says what wrote it.
_SOURCE_ATTRIBUTES = (
    "log.file.path",
    "log.file.name",
    "appname",
    "journald._SYSTEMD_UNIT",
    "syslog.identifier",
)
_SOURCE_FIELDS = "_SYSTEMD_UNIT", "SYSLOG_IDENTIFIER"
_MOST_SEARCHED = 128


def by_key(pairs: Any) -> dict[str, Any]:
    """The first of some KeyValue messages, as AnyValue messages by key."""
    return {pair.key: pair.value for pair in pairs[:_MOST_SEARCHED]}


def journal_fields(record: Any) -> dict[str, Any]:
    """Unless told otherwise, `journald` leaves an entry's fields in the body."""
    return by_key(record.body.kvlist_value.values) if record.body.HasField("kvlist_value") else {}


def text_of(record: Any) -> str:
    message = journal_fields(record).get("MESSAGE", record.body)
    value = value_of(message)
    if message is not record.body and isinstance(value, tuple):  # the journal's form of bytes
        codes = [int(code) for code in value if isinstance(code, float) and 0 <= code < 256]
        value = bytes(codes) if len(codes) == len(value) else value
    return value.decode(errors="replace") if isinstance(value, bytes) else as_text(value)


def severity_of(record: Any) -> int:
    """0 if it is not known."""
    if 0 < (number := int(record.severity_number)) < len(NAMES):
        return number
    if record.severity_text:
        return severity_named(record.severity_text)
    priority = journal_fields(record).get("PRIORITY")
    return _PRIORITIES.get(priority.string_value, 0) if priority else 0


def source_of(record: Any, attributes: dict[str, Any]) -> str:
    """Its file, unit or program. `attributes` are its own, by key."""
    for key in _SOURCE_ATTRIBUTES:
        if key in attributes:
            return str(attributes[key].string_value)
    fields = journal_fields(record)
    return next((fields[key].string_value for key in _SOURCE_FIELDS if key in fields), "")


def time_of(record: Any, otherwise_ns: int) -> int:
    time_ns: int = record.time_unix_nano or record.observed_time_unix_nano
    return time_ns if 0 < time_ns < 2**63 else otherwise_ns


def only(scope: Any, records: list[Any]) -> bytes:
    """A ScopeLogs message with just these of its records."""
    if len(records) < len(scope.log_records):
        scope = type(scope)(scope=scope.scope, schema_url=scope.schema_url, log_records=records)
    return bytes(scope.SerializeToString())
