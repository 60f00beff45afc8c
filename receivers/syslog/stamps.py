"""The times that senders of RFC 3164 write. Each maker of switches has its own order."""

import contextlib
import re
from datetime import datetime, timedelta, timezone, tzinfo

from racktel.api import BadData

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
_DAYS_AHEAD = 31  # a date without a year is taken as no further in the future than this
# Hours from UTC. None marks a name that several zones share: `location` then decides.
_ZONES: dict[str, float | None] = {
    **dict.fromkeys(("UTC", "GMT", "WET"), 0),
    **dict.fromkeys(("CET", "MET", "MEZ", "WEST"), 1),
    **dict.fromkeys(("CEST", "MEST", "MESZ", "EET", "SAST"), 2),
    **dict.fromkeys(("EEST", "MSK"), 3),
    **dict.fromkeys(("HKT", "SGT", "AWST"), 8),
    **dict.fromkeys(("JST", "KST"), 9),
    "AEST": 10,
    "AEDT": 11,
    "NZST": 12,
    "NZDT": 13,
    "BRT": -3,
    "EDT": -4,
    "EST": -5,
    "CDT": -5,
    "MDT": -6,
    "MST": -7,
    "PDT": -7,
    "PST": -8,
    "HST": -10,
    **dict.fromkeys(("CST", "IST", "BST", "AST")),
}
_YEAR = r"(?:19|20)\d\d"
_STAMP = re.compile(
    rf"""[ ]?[*.]?  # Cisco's marks for a clock that is not synchronised
    (?: (?:(?P<year_first>{_YEAR})[ ])? (?P<month_name>(?i:{"|".join(_MONTHS)}))
        [ ]{{1,2}} (?P<day>\d\d?) [ ]{{1,2}} (?:(?P<year>\d{{4}})[ ])?
      | (?P<iso_year>\d{{4}}) [-/] (?P<month>\d\d?) [-/] (?P<iso_day>\d\d?) [ Tt] )
    (?P<hour>\d\d?) : (?P<minute>\d\d) : (?P<second>\d\d) (?:[ ](?P<half>[AP])M\b)?
    (?:[.,:](?P<fraction>\d{{1,9}})(?!\w*:\w) (?:\.\d{{1,3}}\b)? )?  # Huawei may add a counter
    (?: [ ]?(?:UTC|GMT)?(?P<offset>[-+]\d\d:?\d\d) (?:[ ]DST(?=[ ]))? | (?P<zulu>[Zz])
      | [ ](?P<zone>{"|".join(_ZONES)}|[A-Z]{{1,4}}T(?=:[ ]%))(?=[ :]|\Z) )?
    (?(year)|(?(iso_year)|(?:[ ](?P<year_last>{_YEAR})(?=[ :]))?))
    (?:[ ]?:(?=[ %]|\Z))?""",
    re.ASCII | re.VERBOSE,
)


def stamp_at(text: str, at: int) -> re.Match[str] | None:
    return _STAMP.match(text, at)


def time_of(stamp: re.Match[str], zone: tzinfo, now_ns: int) -> int:
    """`zone` is for a stamp that names none. Raises BadData."""
    month = int(stamp["month"] or _MONTHS.index(stamp["month_name"].lower()) + 1)
    day = int(stamp["day"] or stamp["iso_day"])
    hour, minute, second = map(int, stamp.group("hour", "minute", "second"))
    if stamp["half"]:
        hour = hour % 12 + 12 * (stamp["half"] == "P")
    given = next(filter(None, stamp.group("year", "iso_year", "year_first", "year_last")), None)
    this_year = datetime.fromtimestamp(now_ns // 10**9, zone).year
    for year in [int(given)] if given else range(this_year + 1, this_year - 5, -1):
        with contextlib.suppress(ValueError, OverflowError):
            moment = datetime(year, month, day, hour, minute, second, tzinfo=zone)
            time_ns = nanoseconds(_in_its_zone(moment, stamp), stamp["fraction"])
            if given or time_ns < now_ns + _DAYS_AHEAD * 86400 * 10**9:
                return time_ns
    raise BadData(f"there is no such time as `{stamp[0].strip()}`")


def nanoseconds(whole_second: datetime, fraction: str | None) -> int:
    return int(whole_second.timestamp()) * 10**9 + int((fraction or "").ljust(9, "0"))


def _in_its_zone(local: datetime, stamp: re.Match[str]) -> datetime:
    if offset := stamp["offset"] or stamp["zulu"]:
        return local.replace(tzinfo=datetime.strptime(offset.upper(), "%z").tzinfo)
    hours = _ZONES.get(stamp["zone"])
    if hours is None or local.tzname() == stamp["zone"]:
        return local
    return local.replace(tzinfo=timezone(timedelta(hours=hours)))
