"""A kept record as a line of text, or of JSON."""

import base64
import json
import math
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from racktel.logs import marks
from racktel.logs.severity import NAMES

if TYPE_CHECKING:
    from racktel.logs.store.search import FoundRecord


def text_line(found: "FoundRecord") -> str:
    """Further lines are indented, so that no message can pass for another record."""
    block = found.block
    moment = datetime.fromtimestamp(found.time_ns // 10**9).isoformat()
    writer = next(
        (p.value.string_value for p in found.resource.attributes if p.key == marks.WRITER), ""
    )
    source = {marks.KERNEL: "[kernel]", "user": "[kmsg]"}.get(writer)
    words = [
        f"{moment}.{found.time_ns // 10**6 % 1000:03}",
        block.host,
        f"job={block.job}" if block.job else "",
        NAMES[found.severity],
        source or block.source.rpartition("/")[2].strip("[]"),
    ]
    head = " ".join(escaped(word).replace(" ", "_") for word in words if word)
    lines = found.text.replace("\r\n", "\n").rstrip("\n").split("\n")
    return f"{head}: " + "\n    ".join(map(escaped, lines)) + "\n"


def escaped(text: str) -> str:
    """Senders' text must not steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in text)


def json_line(found: "FoundRecord") -> str:
    record, block = found.record, found.block
    moment = datetime.fromtimestamp(found.time_ns // 10**9, UTC)
    fields = {
        "time": f"{moment:%Y-%m-%dT%H:%M:%S}.{found.time_ns % 10**9:09}Z",
        "host": block.host,
        "job": block.job or None,
        "severity": NAMES[found.severity] or None,
        "severity_number": found.severity or None,
        "source": block.source or None,
        "message": found.text,
        "body": _plain(record.body),
        "attributes": _pairs(record.attributes),
        "resource": _pairs(found.resource.attributes),
        "trace_id": record.trace_id.hex() or None,
        "span_id": record.span_id.hex() or None,
    }
    return json.dumps(fields) + "\n"


def _pairs(pairs: Any) -> dict[str, Any]:
    return {pair.key: _plain(pair.value) for pair in pairs}


def _plain(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "kvlist_value":
        return _pairs(value.kvlist_value.values)
    if kind == "array_value":
        return [_plain(item) for item in value.array_value.values]
    plain = getattr(value, kind) if kind else None
    if isinstance(plain, bytes):
        return base64.b64encode(plain).decode()
    return json.dumps(plain) if isinstance(plain, float) and not math.isfinite(plain) else plain
