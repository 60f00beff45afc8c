"""Reads what a store says when it refuses some samples of a remote-write request."""

import re
from datetime import datetime
from typing import NamedTuple

from racktel.formats.prometheus.write_format import encode_label

# Known by their text, because Prometheus 2 answers 500 to a sample that is too old.
_MISTIMED = re.compile(
    r"out.of.order|out.of.bounds|too.old|duplicate.(sample|timestamp)|too.far.in", re.IGNORECASE
)
_TOO_OLD = re.compile(r"too.old|out.of.bounds(?!.*future)|too.far.in.(the.)?past", re.IGNORECASE)
# Mimir's limits on a tenant or a distributor turn away the whole request.
_ABOUT_A_SERIES = re.compile(r"err-mimir-(?!distributor-|tenant-)")
_SERIES = re.compile(r"(?:from series|for series|series:|metric:) '?([\w:]*)(\{.*)?")
_LABEL = re.compile(r'[{ ,](\w+)="([^"\\]*)"(?=[,}])')
_TIME = re.compile(r"has timestamp (\d{4}-[\d:.T-]+Z)|timestamp: (\d{1,18})")
_RETENTION = re.compile(rb'^flag\{name="retentionPeriod", value="(\d{1,9}(?:\.\d+)?)(\w?)"', re.M)
_DAYS = {b"": 31, b"M": 31, b"h": 1 / 24, b"d": 1, b"w": 7, b"y": 365}
_LONGEST_TEXT = 8192


class Refusal(NamedTuple):
    message: str
    keeps_rest: bool  # Mimir stores the good samples. Prometheus rolls the request back
    is_mistimed: bool
    is_too_old: bool
    # What it says of the first bad sample: its name and labels, encoded, and its time.
    name: bytes = b""
    labels: tuple[bytes, ...] = ()
    time_ms: int | None = None


def read_refusal(status: int, body: bytes) -> Refusal | None:
    """None unless the fault lies with particular samples."""
    text = body[:_LONGEST_TEXT].decode(errors="replace").strip()
    series = _SERIES.search(text)
    cause = text[: series.start()] if series else text  # labels may hold any words
    keeps_rest = status == 400 and bool(_ABOUT_A_SERIES.search(text))
    is_mistimed = bool(_MISTIMED.search(cause))
    if not keeps_rest and not (is_mistimed and status in (400, 409, 500)):
        return None
    message = f"HTTP {status}: {text[:300]}"
    refusal = Refusal(message, keeps_rest, is_mistimed, bool(_TOO_OLD.search(cause)))
    if not (series and keeps_rest):
        return refusal
    labels = dict(_LABEL.findall(series[2] or ""))  # a long list is cut short
    name = labels.pop("__name__", series[1])
    return refusal._replace(
        name=encode_label("__name__", name) if name else b"",
        labels=tuple(encode_label(*pair) for pair in labels.items()),
        time_ms=_time_in(cause),
    )


def _time_in(text: str) -> int | None:
    if not (found := _TIME.search(text)):
        return None
    try:
        return int(found[2] or round(datetime.fromisoformat(found[1]).timestamp() * 1000))
    except ValueError:
        return None


def retention_in(page: bytes) -> float | None:
    """In seconds, from VictoriaMetrics's own /metrics."""
    found = _RETENTION.search(page)
    return float(found[1]) * _DAYS[found[2]] * 86400 if found and found[2] in _DAYS else None
