"""Days, weeks and months in a time zone. A zone of None is this machine's."""

import contextlib
import os
import re
from datetime import date, datetime, time, timedelta, tzinfo
from zoneinfo import ZoneInfo

from racktel.errors import ConfigError

MAX_PERIODS = 5_000
LAST_MOMENT = 2.0**33  # in the year 2242; calendars end not far beyond

_LABELS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}


def zone_named(name: str | None) -> ZoneInfo | None:
    try:
        return ZoneInfo(name) if name else None
    except (KeyError, ValueError, OSError):
        raise ConfigError(
            f"`{str(name)[:80]}` is not a time zone such as America/Chicago or UTC"
        ) from None


def local_zone() -> ZoneInfo | None:
    """This machine's, if it has a name that can be told to another."""
    setting = os.environ.get("TZ", "/etc/localtime").removeprefix(":")
    name = os.path.realpath(setting) if setting.startswith("/") else setting
    with contextlib.suppress(ConfigError):
        return zone_named(name.rpartition("zoneinfo/")[2])
    return None


class Calendar:
    """Periods of one kind: `day`, `week` (from Monday, numbered as in ISO 8601) or `month`."""

    def __init__(self, kind: str, zone: tzinfo | None) -> None:
        self._kind, self._zone = kind, zone

    def label(self, moment: float) -> str:
        return self._first_day(moment).strftime(_LABELS[self._kind])

    def start(self, moment: float, later: int = 0) -> float:
        """Of the period that holds the moment, or of one that many periods later."""
        day = self._first_day(moment)
        if self._kind == "month":
            year, month = divmod(day.year * 12 + day.month - 1 + later, 12)
            day = date(year, month + 1, 1)
        else:
            day += timedelta(days=later * (7 if self._kind == "week" else 1))
        return datetime.combine(day, time(), self._zone).timestamp()

    def edges(self, since: float, until: float) -> list[float]:
        """Those two, and each start of a period between them."""
        found = [since]
        while (following := self.start(since, len(found))) < until:
            found.append(following)
            if len(found) > MAX_PERIODS:
                raise ConfigError(
                    f"from {self.label(since)} to {self.label(until)} there are more than "
                    f"{MAX_PERIODS:,} {self._kind}s; ask for a shorter time"
                )
        return sorted({*found, until})  # a zone that crosses the date line skips a day

    def _first_day(self, moment: float) -> date:
        day = datetime.fromtimestamp(moment, self._zone).date()
        if self._kind == "month":
            return day.replace(day=1)
        return day - timedelta(days=day.weekday() * (self._kind == "week"))


def moment_named(text: str, zone: tzinfo | None, is_end: bool) -> float:
    """A time in ISO 8601, or the start or end of a period by its label. Raises ValueError."""
    is_month = re.fullmatch(r"\d{4}-\d\d", text)
    moment = datetime.fromisoformat(f"{text}-01" if is_month else text)
    seconds = moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
    if not is_end or len(text) > len("2026-01-31"):
        return seconds
    is_week = re.fullmatch(r"\d{4}-?W\d\d", text)
    return Calendar("month" if is_month else "week" if is_week else "day", zone).start(seconds, 1)


def start_of_previous(since: float, until: float, zone: tzinfo | None) -> float:
    """Of the stretch that ends at `since` and is as long; in months or days, if it is whole."""
    first, last = (datetime.fromtimestamp(moment, zone) for moment in (since, until))
    months = (last.year - first.year) * 12 + last.month - first.month
    for kind, count in ("month", months), ("day", (last.date() - first.date()).days):
        calendar = Calendar(kind, zone)
        if calendar.start(since) == since and calendar.start(until) == until:
            return calendar.start(since, -count)
    return since - (until - since)
