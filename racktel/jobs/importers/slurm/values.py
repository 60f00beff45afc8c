"""Slurm's ways of writing ids, times, durations and sizes. Each parser raises ValueError."""

import re
from datetime import datetime, tzinfo

from racktel.jobs.tracks import EARLIEST, LATEST
from racktel.model.hostlist import expand_hosts

JOB_ID = re.compile(r"([0-9]{1,18}(?:\+[0-9]+|_[0-9]+|_\[[0-9,:%.x-]*\]?)?\+?)(\.[\w+.-]+)?")
_UNSET = frozenset({"", "none", "unknown", "n/a", "invalid", "unlimited", "partition_limit"})
_DURATION = re.compile(
    r"(?:([0-9]{1,9})-)?(?:([0-9]{1,9}):)?([0-9]{1,9}):([0-9]{1,2}(?:\.[0-9]+)?)"
)
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?)([KMGTP]?)([NC]?)\??")
_FOLD_SECONDS = 3600


def is_unset(text: str) -> bool:
    return text.lower() in _UNSET


def duration(text: str) -> float | None:
    """[D-][HH:]MM:SS[.mmm]"""
    found = _DURATION.fullmatch(text)
    if not found:
        if is_unset(text):
            return None
        raise ValueError("is not a duration such as 1-02:03:00")
    days, hours, minutes, seconds = found.groups("0")
    return ((int(days) * 24 + int(hours)) * 60 + int(minutes)) * 60 + float(seconds)


def amount(text: str, bare: int = 1) -> int | None:
    """A count or a size. Suffixes are powers of 1024, and without one the unit is `bare`."""
    if len(text) < 13 and text.isascii() and text.isdigit():
        return int(text) * bare
    found = _SIZE.fullmatch(text.upper())
    if not found:
        if is_unset(text):
            return None
        raise ValueError("is not a number such as 16 or 1.5G")
    value = float(found[1]) * (1024 ** ("KMGTP".index(found[2]) + 1) if found[2] else bare)
    return round(value) if value < 2**62 else None  # Slurm's "no value" is near 2^64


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
        if text.isdigit():
            seconds = float(text[:20]) if text.isascii() else -1.0
            if not seconds:
                return None
        elif not text[:1].isdigit() and is_unset(text):
            return None
        else:
            seconds = self._local(text, not_before)
        if not EARLIEST < seconds < LATEST:
            raise ValueError("is not a date from 1970 to 2242")
        return seconds

    def _local(self, text: str, not_before: float | None) -> float:
        try:
            moment = datetime.fromisoformat(text)
            moment = moment if moment.tzinfo else moment.replace(tzinfo=self._zone)
            seconds = moment.timestamp()
        except (ValueError, OverflowError, OSError):
            raise ValueError("is not a time such as 2026-12-24T23:25:05, nor Unix time") from None
        if not_before is None or seconds >= not_before:
            return seconds
        if (later := moment.replace(fold=1).timestamp()) >= not_before:
            return later
        # The zone given may not be the one that the clock was in.
        return seconds + _FOLD_SECONDS if seconds + _FOLD_SECONDS >= not_before else seconds
