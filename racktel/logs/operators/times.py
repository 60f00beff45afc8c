"""Reads times by the Collector's three kinds of layout: strptime, gotime and epoch."""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from racktel.errors import BadData

_MAX_LENGTH = 100
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:3]: number for number, name in enumerate(_MONTHS.split(), 1)}
_DAYS = "sunday monday tuesday wednesday thursday friday saturday"
_FRACTION = "fraction", r"(?:[.,]\d+)?"

# Each element of Go's reference time: the part that it gives, and what it looks like.
_ELEMENTS = {
    "January": ("month", f"(?i:{_MONTHS.replace(' ', '|')})"),
    "Jan": ("month", f"(?i:{'|'.join(_MONTH_NUMBERS)})"),
    "Monday": ("weekday", f"(?i:{_DAYS.replace(' ', '|')})"),
    "Mon": ("weekday", f"(?i:{'|'.join(day[:3] for day in _DAYS.split())})"),
    "MST": ("zone", r"[A-Z]{3,5}(?:[+-]\d\d?)?|[+-]\d\d(?:\d\d)?"),
    "2006": ("year", r"\d{4}"), "06": ("year", r"\d\d"), "002": ("yearday", r"\d{3}"),
    "01": ("month", r"\d\d"), "02": ("day", r"\d\d"), "03": ("hour", r"\d\d"),
    "04": ("minute", r"\d\d"), "05": ("second", r"\d\d"), "15": ("hour", r"\d\d?+"),
    "_2": ("day", r" ?\d\d?+"), "1": ("month", r"\d\d?+"), "2": ("day", r"\d\d?+"),
    "3": ("hour", r"\d\d?+"), "4": ("minute", r"\d\d?+"), "5": ("second", r"\d\d?+"),
    "PM": ("half", "[AP]M"), "pm": ("half", "[ap]m"),
} | {
    sign + digits: ("offset", "Z|" * (sign == "Z") + "[+-]" + re.sub(r"\d", r"\\d", digits))
    for sign in "Z-"
    for digits in ("07:00:00", "070000", "07:00", "0700", "07")
}  # fmt: skip
_GO_ELEMENT = re.compile(
    r"([.,](?:0+|9+)(?!\d)|(?:Jan|Mon)(?![a-z])|(?!_2006)(?:"
    + "|".join(sorted(_ELEMENTS.keys() - {"Jan", "Mon"}, key=len, reverse=True))
    + "))"
)
_DIRECTIVES = dict(
    zip(
        "YymoqbhBdegaAHlIpPMSZwijk",
        """2006 06 1 1 1 Jan Jan January 2 2 2 Mon Monday 15 3 3 PM pm 4 5 MST -070000 -07 -07:00
        -07:00:00""".split(),
        strict=True,
    )
)
_ABBREVIATIONS = {
    "%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%X": "%H:%M:%S", "%r": "%I:%M:%S %P", "%R": "%H:%M",
    "%c": "%a %b %d %H:%M:%S %Y", "%D": "%m/%d/%\0", "%x": "%m/%d/%\0", "%n": "\n", "%t": "\t",
}  # fmt: skip
_EPOCH_UNITS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}

_Piece = tuple[str, str]  # the part of the time, if any, and a regular expression


def time_reader(
    kind: str, layout: str, location: str = "", zones: Mapping[str, str] = {}
) -> Callable[[Any], int]:
    """From a value to Unix nanoseconds. Raises ValueError; what it returns raises BadData."""
    if kind == "epoch":
        return _epoch_reader(layout)
    pieces = _go_pieces(layout) if kind == "gotime" else _strptime_pieces(layout)
    if len(layout) > _MAX_LENGTH or not any(part for part, _ in pieces):
        raise ValueError(f"`{layout[:_MAX_LENGTH]}` is not a {kind} layout")
    is_utc = layout.endswith("Z") and not layout.endswith("%Z")
    zone = _zone(location) if location else UTC if is_utc else None
    return _LayoutReader(layout, pieces, zone, {k: _zone(name) for k, name in zones.items()}).read


def _zone(name: str) -> tzinfo | None:
    """None is this machine's."""
    try:
        return UTC if name == "UTC" else None if name == "Local" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"`{name}` is not a time zone known here, such as Europe/Rome") from None


def _literal(text: str) -> _Piece:
    return "", " ++".join(map(re.escape, re.split(" +", text)))


def _go_pieces(layout: str) -> list[_Piece]:
    pieces = []
    for place, text in enumerate(_GO_ELEMENT.split(layout)):
        if place % 2 == 0:
            pieces += [_literal(text)] if text else []
        elif text in _ELEMENTS:
            pieces.append(_ELEMENTS[text])
        else:
            exact = "fraction", rf"[.,]\d{{{len(text) - 1}}}"
            pieces.append(exact if text[1] == "0" else _FRACTION)
    return pieces


def _strptime_pieces(layout: str) -> list[_Piece]:
    if re.search(r"\d", layout):
        raise ValueError("a strptime layout holds no digits; did you mean `layout_type: gotime`?")
    spelt_out = re.sub("%.", lambda found: _ABBREVIATIONS.get(found[0], found[0]), layout)
    pieces = []
    for place, text in enumerate(re.split("([.,]%[Lfs]|%.)", spelt_out)):
        if place % 2 == 0 or text == "%%":
            pieces += [_literal(text[place % 2 :])] if text else []
        elif len(text) == 3:
            pieces.append(_FRACTION)
        elif text == "%z":
            pieces.append(("offset", r" *(?:Z|[+-]\d\d(?::?\d\d)?)"))
        elif text == "%\0":
            pieces.append(("year", r"\d{4}|\d\d"))
        elif element := _DIRECTIVES.get(text[1]):
            part, shape = _ELEMENTS[element]
            pieces.append((part, f" *+{shape}" if element.isdecimal() else shape))
        elif text[1] in "Lfs":
            raise ValueError(f"`{text}` is a fraction of a second, and must follow `.` or `,`")
        else:
            raise ValueError(f"`{text}` is not a directive that the Collector's strptime has")
    return pieces


class _LayoutReader:
    def __init__(
        self,
        layout: str,
        pieces: list[_Piece],
        zone: tzinfo | None,
        zones: Mapping[str, tzinfo | None],
    ) -> None:
        self._layout, self._zone, self._zones = layout, zone, zones
        parts = [part for part, _ in pieces]
        if "fraction" not in parts:  # Go takes one after the seconds, whatever the layout says
            has_seconds = "second" in parts
            place = parts.index("second") + 1 if has_seconds else len(parts)
            pieces.insert(place, _FRACTION if has_seconds else ("fraction", ""))
        self._parts = [part for part, _ in pieces if part]
        self._fraction = self._parts.index("fraction")
        del self._parts[self._fraction]
        shape = "".join(f"({text})" if part else text for part, text in pieces)
        self._match = re.compile(shape, re.ASCII).fullmatch
        self._last: tuple[list[str], int] = [], 0  # a log has many lines in one second

    def read(self, value: Any) -> int:
        found = type(value) is str and len(value) <= _MAX_LENGTH and self._match(value)
        if not found:
            raise BadData(f"the time does not have the layout `{self._layout}`")
        texts = list(found.groups())
        fraction = texts.pop(self._fraction)
        if texts != self._last[0]:
            try:
                self._last = texts, self._seconds(dict(zip(self._parts, texts, strict=True)))
            except (ValueError, OverflowError, OSError) as error:
                raise BadData(f"the time is impossible: {error}") from None
        return self._last[1] * 10**9 + int(fraction[1:10].ljust(9, "0"))

    def _seconds(self, parts: dict[str, str]) -> int:
        if written := parts.get("year", "").strip():
            century = 0 if len(written) == 4 else 1900 if written >= "69" else 2000
            return self._in_year(century + int(written), parts)
        latest = datetime.now(UTC) + timedelta(days=7)
        seconds = self._in_year(latest.year, parts)
        is_ahead = seconds > latest.timestamp()  # December's line, read in January
        return self._in_year(latest.year - 1, parts) if is_ahead else seconds

    def _in_year(self, year: int, parts: dict[str, str]) -> int:
        month, hour = parts.get("month", "1"), int(parts.get("hour", 0))
        if half := parts.get("half", "").lower():
            hour = hour % 12 + 12 * (half == "pm")
        moment = datetime(
            year,
            _MONTH_NUMBERS.get(month[:3].lower()) or int(month),
            int(parts.get("day", 1)),
            hour,
            int(parts.get("minute", 0)),
            int(parts.get("second", 0)),
        ) + timedelta(days=int(parts.get("yearday", 1)) - 1)
        if "offset" in parts:
            zone: tzinfo | None = _offset(parts["offset"].strip())
        else:
            zone = self._named(parts["zone"], year) if "zone" in parts else self._zone
        return int(moment.replace(tzinfo=zone).timestamp())

    def _named(self, name: str, year: int) -> tzinfo | None:
        if name in ("UTC", "GMT") or not name.isalpha():
            return _offset(name.removeprefix("GMT").removeprefix("UTC"))
        zone = self._zones.get(name, self._zone)
        for month in 1, 7:  # its winter and its summer
            moment = datetime(year, month, 1, tzinfo=UTC).astimezone(zone)
            if moment.tzname() == name:
                return timezone(moment.utcoffset() or timedelta())
        return zone if name in self._zones else _zone(name)


@lru_cache(maxsize=256)
def _offset(text: str) -> tzinfo:
    digits = text[1:].replace(":", "").zfill(2).ljust(6, "0")
    ahead = timedelta(hours=int(digits[:2]), minutes=int(digits[2:4]), seconds=int(digits[4:]))
    return timezone(-ahead if text.startswith("-") else ahead)


def _epoch_reader(layout: str) -> Callable[[Any], int]:
    whole, _, part = layout.partition(".")
    if layout not in (*_EPOCH_UNITS, "s.ms", "s.us", "s.ns"):
        raise ValueError("an epoch's `layout` is s, ms, us, ns, s.ms, s.us or s.ns")
    shape = re.compile(r"([+-]?\d{1,19})" + (r"\.(\d{1,19})" if part else "()"), re.ASCII)
    unit = _EPOCH_UNITS[part or "s"]
    decimals = 10 - len(str(unit))

    def read(value: Any) -> int:
        if type(value) is int:
            value = f"{value}.0" if part else str(value)
        elif type(value) is float:
            value = f"{value:.{decimals}f}" if part else f"{value // 1:.0f}"
        if not (found := type(value) is str and shape.fullmatch(value)):
            raise BadData(f"the time is not a number in the layout `{layout}`")
        return int(found[1]) * _EPOCH_UNITS[whole] + int(found[2] or 0) * unit

    return read
