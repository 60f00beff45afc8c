"""Reads the dates and ranges of a search as people type them."""

import contextlib
import math
import re
import time
from datetime import tzinfo

from racktel.config.settings import parse_byte_size, parse_duration
from racktel.errors import ConfigError
from racktel.jobs.catalog import NUMBERS
from racktel.jobs.periods import moment_named
from racktel.jobs.storage.queries import number_column

Range = tuple[float | None, float | None]

_COMPARISON = re.compile(r"\s*(\w+)\s*(<=|>=|<|>|=)\s*(.*?)\s*")
_THOUSANDS = re.compile(r"(?<=[0-9]),(?=[0-9]{3}(?![0-9]))")
_CLOCK = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9}):([0-9]{2}):([0-9]{2})")
_TIME_WORD = re.compile(r"(sec(ond)?|min(ute)?|hour|hr|day)s?")
_SECONDS = {"us": 1e-6, "s": 1.0, "h": 3600.0}
_BYTES = {"B": 1, "MiB": 2**20, "GiB": 2**30}


def parse_moment(text: str, end_of_day: bool = False, zone: tzinfo | None = None) -> float:
    """A month, week, date or time in `zone` (or this machine's), Unix seconds, or an age."""
    text = text.strip()
    if re.fullmatch(r"[0-9]{9,11}(\.[0-9]+)?", text):
        return float(text)
    with contextlib.suppress(ValueError, OverflowError, OSError):
        return moment_named(text, zone, end_of_day)
    try:
        return time.time() - _seconds("".join(text.lower().split()))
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
            return parse_value(name, text), parse_value(name, text)
        return parse_value(name, low) if low else None, parse_value(name, high) if high else None
    value = parse_value(name, text)
    if sign in "<>":
        value = math.nextafter(value, math.inf if sign == ">" else -math.inf)
    return (value, None) if sign[0] == ">" else (None, value)


def parse_value(name: str, text: str) -> float:
    """In the figure's own unit, from such as `1,000`, `20%`, `2h`, `1-12:00:00` or `512 MiB`."""
    unit = NUMBERS[name].unit
    plain = _THOUSANDS.sub("", "".join(text.lower().split()))
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(plain.removesuffix(unit.lower()))):
            return value
    with contextlib.suppress(ValueError):
        if unit in _SECONDS:
            return _seconds(plain) / _SECONDS[unit]
        if (size := unit.removesuffix("/s")) in _BYTES:
            # Slurm's 4G is 4 GiB.
            typed = re.sub(r"(?<=\d[kmgt])$", "i", plain.removesuffix(unit.removeprefix(size)))
            return parse_byte_size(typed) / _BYTES[size]
    such_as = "90s or 2h" if unit in _SECONDS else f"20 {unit}".strip()
    raise ConfigError(
        f"`{text[:80]}` is not a number such as {such_as}; {name} is in {unit or 'plain numbers'}"
    )


def _seconds(text: str) -> float:
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return parse_duration(_TIME_WORD.sub(lambda word: word[0][0], text))
