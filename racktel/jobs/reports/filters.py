"""Reads the dates and ranges of a search as people type them."""

import contextlib
import math
import re
import time
from datetime import tzinfo

from racktel.config.settings import parse_duration
from racktel.errors import ConfigError
from racktel.jobs.catalog import NUMBERS
from racktel.jobs.periods import moment_named
from racktel.jobs.storage.queries import number_column

Range = tuple[float | None, float | None]

_COMPARISON = re.compile(r"\s*(\w+)\s*(<=|>=|<|>|=)\s*(.*?)\s*")


def parse_moment(text: str, end_of_day: bool = False, zone: tzinfo | None = None) -> float:
    """A month, week, date or time in `zone` (or this machine's), Unix seconds, or an age."""
    text = text.strip()
    if re.fullmatch(r"[0-9]{9,11}(\.[0-9]+)?", text):
        return float(text)
    with contextlib.suppress(ValueError, OverflowError, OSError):
        return moment_named(text, zone, end_of_day)
    try:
        return time.time() - parse_duration(text)
    except ValueError:
        raise ConfigError(
            f"`{text[:80]}` is not a date such as 2026-03-01 or 2026-03-01T12:00, "
            "nor an age such as 7d"
        ) from None


def parse_ranges(conditions: list[str]) -> dict[str, Range]:
    """From `nodes>=4`, `runtime<10m`, `mem_hwm=8..16` or `nodes=1`."""
    ranges: dict[str, Range] = {}
    for condition in conditions:
        found = _COMPARISON.fullmatch(condition[:200])
        if not found:
            raise ConfigError(f"`{condition[:80]}` is not a condition such as 'nodes>=4'")
        name, sign, text = found[1].lower(), found[2], found[3]
        number_column(name)
        low, high = _bounds(name, sign, text)
        lows, highs = zip((low, high), ranges.get(name, (None, None)), strict=True)
        ranges[name] = (
            max((bound for bound in lows if bound is not None), default=None),
            min((bound for bound in highs if bound is not None), default=None),
        )
    return ranges


def _bounds(name: str, sign: str, text: str) -> Range:
    if sign == "=":
        low, dots, high = text.partition("..")
        if not dots:
            return _value(name, text), _value(name, text)
        return _value(name, low) if low else None, _value(name, high) if high else None
    value = _value(name, text)
    if sign in "<>":
        value = math.nextafter(value, math.inf if sign == ">" else -math.inf)
    return (value, None) if sign[0] == ">" else (None, value)


def _value(name: str, text: str) -> float:
    unit = NUMBERS[name].unit
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text.removesuffix(unit))):
            return value
    if unit == "s":
        with contextlib.suppress(ValueError):
            return parse_duration(text)
    raise ConfigError(f"`{text[:80]}` is not a number; {name} is in {unit or 'plain numbers'}")
