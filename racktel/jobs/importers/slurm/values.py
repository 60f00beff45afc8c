"""Slurm's ways of writing ids, times, durations and sizes. Each parser raises ValueError."""

import contextlib
import re
from collections.abc import Iterator
from datetime import datetime, tzinfo

from racktel.jobs.tracks import EARLIEST, LATEST
from racktel.model.hostlist import expand_hosts

JOB_ID = re.compile(
    r"([0-9]{1,18}(?:\+[0-9]+|_[0-9]+|_\[[0-9,:%.x-]*\]?)?_?\+?)(\.[\w+.-]+|,[0-9]{1,9})?"
)
_UNSET = frozenset({"", "none", "unknown", "n/a", "invalid", "unlimited", "partition_limit"})
_DURATION = re.compile(
    r"(?:(?:([0-9]{1,9})-)?([0-9]{1,9}):)?([0-9]{1,9}):([0-9]{1,2}(?:[.,][0-9]+)?)"
)
_SIZE = re.compile(
    r"([0-9]{1,20}(?:[.,][0-9]{1,2})?|[0-9][.,][0-9]{2,15}E\+[0-9]{1,2}) ?([KMGTP]?)([NC]?)\??"
)
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([.,' \xa0\u202f\u2019])[0-9]{3}(?:\1[0-9]{3}){0,5}")
_STATE = re.compile(r"([A-Z_]{1,30})(\+?)(?: B(?:Y (-?[0-9]{1,20})?(\+?)|Y?\+)| \+)?")
STATES = """BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PENDING PREEMPTED
REQUEUED RESIZING REVOKED RUNNING SUSPENDED TIMEOUT COMPLETING CONFIGURING
SIGNALING STOPPED""".split()
_EXIT_CODE = re.compile(r"([0-9]{1,3})(?::([0-9]{1,3})(?::00)?)?")
_NUMERIC_DATE = re.compile(r"([0-9]{1,4})([./-])([0-9]{1,2})\2([0-9]{1,4}),?[ T_-]+(.*)")
_MONTH_NAMES = ("%a %b %d %Y", "%b %d %Y", "%a %d %b %Y", "%d %b %Y", "%B %d %Y", "%d %B %Y")
_TIME_OF_DAY = re.compile(r"([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))?(?: ?([AP])M)?", re.IGNORECASE)
_NO_TIME = (
    "is not a time such as 2026-12-24T23:25:05, nor Unix time; run sacct with SLURM_TIME_FORMAT=%s"
)
_FOLD_SECONDS = 3600


def is_unset(text: str) -> bool:
    return text.lower() in _UNSET


def duration(text: str) -> float | None:
    """[[D-]HH:]MM:SS[.mmm]"""
    found = _DURATION.fullmatch(text)
    if not found:
        if is_unset(text):
            return None
        raise ValueError("is not a duration such as 1-02:03:00")
    days, hours, minutes, seconds = found.groups("0")
    return ((int(days) * 24 + int(hours)) * 60 + int(minutes)) * 60 + float(
        seconds.replace(",", ".")
    )


def amount(text: str, bare: int = 1, base: int = 1024) -> int | None:
    """A size. Suffixes are powers of `base`, and without one the unit is `bare`."""
    if len(text) < 13 and text.isascii() and text.isdigit():
        return int(text) * bare
    if grouped := _GROUPED.fullmatch(text):  # by a spreadsheet; sacct prints two decimals at most
        if grouped[1] in ".," and text[-4:] == f"{grouped[1]}000" and text.count(grouped[1]) == 1:
            raise ValueError(f"may be {text[:-4]} or {text[:-4]}000; save it without separators")
        text = text.replace(grouped[1], "")
    found = _SIZE.fullmatch(text.upper())
    if not found:
        if is_unset(text):
            return None
        raise ValueError("is not a number such as 16 or 1.5G")
    unit = base ** ("KMGTP".index(found[2]) + 1) if found[2] else bare
    value = float(found[1].replace(",", ".")) * unit
    if value and text.endswith("?") and not (found[2] or found[3]):
        return None  # sacct's unit beyond peta: `16?` is 2^64, not 16 MiB
    return round(value) if value < 2**62 else None  # Slurm's "no value" is near 2^64


def count(text: str) -> int | None:
    """Of a range, as of the nodes that a waiting job would take, its lower end."""
    if len(text) < 10 and text.isascii() and text.isdigit():
        return int(text)
    if re.fullmatch(r"[0-9]+[.,][0-9]?[1-9]0?", text) and not _GROUPED.fullmatch(text):
        raise ValueError("is not a whole number")
    if (short := re.fullmatch(r"[0-9][.,]([0-9]+)[Ee]\+([0-9]{1,2})", text)) and len(
        short[1]
    ) < int(short[2]):
        raise ValueError("has lost its last digits; save it as a plain number")
    found = amount(text.partition("-")[0] or text)
    return None if found in (2**32 - 1, 2**32 - 2) else found


def joules(text: str) -> int | None:
    return amount(text, base=1000)


def state(text: str) -> tuple[str, str]:
    """With the uid of whoever cancelled the job. `+` ends a text that sacct has cut short."""
    found = _STATE.fullmatch(text.upper())
    if not found:
        raise ValueError("is not a state such as COMPLETED")
    whole = [name for name in STATES if found[2] and name.startswith(found[1])]
    whole = [found[1]] if found[1] in whole else whole
    if found[2] and len(whole) != 1:
        raise ValueError("is cut short; run sacct with --parsable2")
    return whole[0] if whole else found[1], "" if found[4] else found[3] or ""


def exit_code(text: str) -> str:
    """`status:signal`. A spreadsheet takes `3:0` for a time of day, and saves `03:00:00`."""
    found = _EXIT_CODE.fullmatch(text)
    if not found:
        if is_unset(text):
            return ""
        raise ValueError("is not an exit code such as 1:0")
    return f"{int(found[1])}:{int(found[2] or 0)}"


def nodelist(text: str) -> tuple[str, int]:
    """Checked, with its number of hosts."""
    if text.lower() in ("none assigned", "(null)") or is_unset(text):
        return "", 0
    if not text.isprintable():
        raise ValueError("is not a list of hosts")
    try:
        return text, len(expand_hosts(text))
    except ValueError as error:
        raise ValueError(f"is not a list of hosts: {error}") from None


class Clock:
    """Reads times as Unix seconds, or as local time in `zone` (None: this machine's)."""

    def __init__(self, zone: tzinfo | None) -> None:
        self._zone = zone

    def read(self, text: str, not_before: float | None = None) -> float | None:
        """When summer time ends an hour comes twice; `not_before` says which is meant."""
        if (whole := text.removesuffix(".0")).isdigit():
            seconds = float(whole[:20]) if text.isascii() else -1.0
            if not seconds:
                return None
            if len(whole) < 9:  # such as 20261224, or a spreadsheet's count of days
                raise ValueError(_NO_TIME)
        elif not text[:1].isdigit() and is_unset(text):
            return None
        else:
            seconds = self._local(text, not_before)
        if not EARLIEST < seconds < LATEST:
            raise ValueError("is not a date from 1970 to 2242")
        return seconds

    def _local(self, text: str, not_before: float | None) -> float:
        moment = _moment(text)
        try:
            moment = moment if moment.tzinfo else moment.replace(tzinfo=self._zone)
            seconds = moment.timestamp()
        except (ValueError, OverflowError, OSError):
            raise ValueError(_NO_TIME) from None
        if not_before is None or seconds >= not_before:
            return seconds
        if (later := moment.replace(fold=1).timestamp()) >= not_before:
            return later
        # The zone given may not be the one that the clock was in.
        return seconds + _FOLD_SECONDS if seconds + _FOLD_SECONDS >= not_before else seconds


def _moment(text: str) -> datetime:
    """ISO 8601, or what SLURM_TIME_FORMAT or a spreadsheet made of it if that has one meaning."""
    if len(text) > 12:  # a date alone would pass for midnight
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(text.replace(" UTC", "Z"))
    clock = _TIME_OF_DAY.search(text)
    if not clock or len(text) > 60:
        raise ValueError(_NO_TIME)
    hour, minute, second = (int(part or 0) for part in clock.groups()[:3])
    if clock[4]:
        hour = hour % 12 + 12 * (clock[4].upper() == "P")
    for day in _days(text, clock):
        with contextlib.suppress(ValueError):
            return datetime(*day, hour, minute, second)
    raise ValueError(_NO_TIME)


def _days(text: str, clock: re.Match[str]) -> Iterator[tuple[int, int, int]]:
    if (found := _NUMERIC_DATE.fullmatch(text)) and found[5] == clock[0]:
        first, second, third = int(found[1]), int(found[3]), int(found[4])
        if len(found[1]) == 4:
            yield first, second, third
        elif len(found[4]) == 4:
            if found[2] != "." and first != second and max(first, second) <= 12:
                raise ValueError("may have its day or its month first; save it as 2026-12-24 23:25")
            yield (third, first, second) if second > 12 else (third, second, first)
    date = " ".join(re.split(r"[ ,/-]+", text.replace(clock[0], "").strip(" ,")))
    for form in _MONTH_NAMES:
        with contextlib.suppress(ValueError):
            yield datetime.strptime(date, form).timetuple()[:3]
