"""One syslog message as a log record, with the Collector's attributes. No I/O."""

import contextlib
import re
from datetime import datetime, tzinfo

from racktel.api import BadData
from racktel.model.attributes import Value, ValueMap
from racktel.model.logs import LogRecord, SeverityNumber

MAX_PARAMETERS = 1000

_SEVERITIES = (
    (SeverityNumber.FATAL, "emerg"),
    (SeverityNumber.ERROR3, "alert"),
    (SeverityNumber.ERROR2, "crit"),
    (SeverityNumber.ERROR, "err"),
    (SeverityNumber.WARN, "warning"),
    (SeverityNumber.INFO2, "notice"),
    (SeverityNumber.INFO, "info"),
    (SeverityNumber.DEBUG, "debug"),
)
_MAX_PRIORITY = 191
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
_DAYS_AHEAD = 31  # a date without a year is taken as no further in the future than this

_PRIORITY = re.compile(r"<([0-9]{1,3})>")
_ISO_TIME = r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[-+]\d\d:?\d\d)?"
_ISO = re.compile(_ISO_TIME, re.ASCII | re.IGNORECASE)
_LOOKS_LIKE_5424 = re.compile(r"1 (?:- |[0-9]{4}-)")
_HEADER_5424 = re.compile(r"([1-9][0-9]{0,2}) (\S{1,40}) " + r"(\S{1,255}) " * 4)
_ELEMENT = re.compile(r'\[([^\s=\]"]{1,255})')
_PARAMETER = re.compile(r' +([^\s=\]"]{1,255})="((?:[^"\\]++|\\.)*+)"', re.DOTALL)
_ESCAPE = re.compile(r'\\(["\\\]])')  # before any other character a backslash is itself
_BSD_TIME = re.compile(
    rf" ?({'|'.join(_MONTHS)})"
    r" {1,2}(\d\d?) (?:(\d{4}) )?(\d\d):(\d\d):(\d\d)(?:\.(\d{1,9}))?:?",
    re.ASCII | re.IGNORECASE,
)
_HOST = re.compile(r" +([^\s\[\]]{1,255})(?<!:)(?= |\Z)")
_TAG = re.compile(r" *([^\s\[\]:]{1,128})(?:\[([^\s\]]{1,128})\]:?|:(?= |\Z)) ?")


class Parser:
    """`protocol` is rfc3164, rfc5424, none, or auto to tell each message's by its start."""

    def __init__(self, protocol: str, zone: tzinfo, needs_priority: bool) -> None:
        self._protocol = protocol
        self._zone = zone
        self._needs_priority = needs_priority

    def parse(self, text: str, now_ns: int) -> LogRecord:
        """The body is the whole message. Raises BadData."""
        fields: dict[str, Value] = {}
        severity, severity_text, rest = SeverityNumber.UNSPECIFIED, "", text
        if found := _PRIORITY.match(text):
            priority, rest = int(found[1]), text[found.end() :]
            if priority > _MAX_PRIORITY:
                raise BadData(f"the priority {priority} is above {_MAX_PRIORITY}")
            fields = {"priority": priority, "facility": priority // 8}
            severity, severity_text = _SEVERITIES[priority % 8]
        elif self._needs_priority and self._protocol != "none":
            raise BadData("it does not start with a priority such as <14>")
        if self._protocol == "none":
            time_ns, fields["message"] = 0, rest
        elif self._protocol == "rfc5424" or _LOOKS_LIKE_5424.match(rest):
            if self._protocol == "rfc3164":
                raise BadData("it is RFC 5424; set `protocol` to rfc5424 or auto")
            time_ns = self._read_5424(rest, fields)
        else:
            time_ns = self._read_3164(rest, fields, now_ns)
        attributes = tuple(pair for pair in fields.items() if pair[1] not in (None, ""))
        return LogRecord(text, time_ns, severity, severity_text, attributes)

    def _read_5424(self, text: str, fields: dict[str, Value]) -> int:
        header = _HEADER_5424.match(text)
        if not header:
            raise BadData(
                "expected version, time, host, program, process and message id (RFC 5424)"
            )
        version, stamp, *names = header.groups()
        fields["version"] = int(version)
        for key, name in zip(("hostname", "appname", "proc_id", "msg_id"), names, strict=True):
            fields[key] = None if name == "-" else name
        fields["structured_data"], end = _structured_data(text, header.end())
        if text[end : end + 1] not in ("", " "):
            raise BadData("expected a space after the structured data")
        fields["message"] = text[end + 1 :].removeprefix("\ufeff")
        if stamp == "-":
            return 0
        if not (found := _ISO.fullmatch(stamp)):
            raise BadData(f"`{stamp}` is not a time such as 2024-05-01T12:00:00Z")
        return self._iso_time(found)

    def _read_3164(self, text: str, fields: dict[str, Value], now_ns: int) -> int:
        """The RFC describes habits, not a grammar: time, host and tag may each be missing."""
        time_ns = at = 0
        if found := _BSD_TIME.match(text):
            time_ns, at = self._bsd_time(found, now_ns), found.end()
        elif found := _ISO.match(text):
            time_ns, at = self._iso_time(found), found.end()
        if at and (host := _HOST.match(text, at)):
            fields["hostname"], at = host[1], host.end()
        if tag := _TAG.match(text, at):
            fields["appname"], fields["proc_id"], at = tag[1], tag[2], tag.end()
        fields["message"] = text[at:] if tag else text[at:].lstrip(" ")
        return time_ns

    def _iso_time(self, found: re.Match[str]) -> int:
        try:
            moment = datetime.fromisoformat((found[1] + (found[3] or "")).upper())
            return _nanoseconds(moment.replace(tzinfo=moment.tzinfo or self._zone), found[2])
        except (ValueError, OverflowError):
            raise BadData(f"there is no such time as `{found[0]}`") from None

    def _bsd_time(self, found: re.Match[str], now_ns: int) -> int:
        month = _MONTHS.index(found[1].lower()) + 1
        day, hour, minute, second = map(int, found.group(2, 4, 5, 6))
        this_year = datetime.fromtimestamp(now_ns // 10**9, self._zone).year
        for year in [int(found[3])] if found[3] else range(this_year + 1, this_year - 5, -1):
            with contextlib.suppress(ValueError, OverflowError):
                moment = datetime(year, month, day, hour, minute, second, tzinfo=self._zone)
                time_ns = _nanoseconds(moment, found[7])
                if found[3] or time_ns < now_ns + _DAYS_AHEAD * 86400 * 10**9:
                    return time_ns
        raise BadData(f"there is no such time as `{found[0].strip()}`")


def _nanoseconds(whole_second: datetime, fraction: str | None) -> int:
    return int(whole_second.timestamp()) * 10**9 + int((fraction or "").ljust(9, "0"))


def _structured_data(text: str, at: int) -> tuple[ValueMap | None, int]:
    """A parameter that comes several times becomes an array."""
    if text.startswith("-", at):
        return None, at + 1
    elements: dict[str, dict[str, list[str]]] = {}
    count = 0
    while element := _ELEMENT.match(text, at):
        parameters, at = elements.setdefault(element[1], {}), element.end()
        count += 1
        while count <= MAX_PARAMETERS and (found := _PARAMETER.match(text, at)):
            parameters.setdefault(found[1], []).append(_ESCAPE.sub(r"\1", found[2]))
            at, count = found.end(), count + 1
        if count > MAX_PARAMETERS:
            raise BadData(f"its structured data has more than {MAX_PARAMETERS:,} items")
        if not text.startswith("]", at):
            raise BadData(
                f'expected name="value" or `]` in the structured data `{element[1][:40]}`'
            )
        at += 1
    if not elements:
        raise BadData("expected structured data in brackets, or `-`")
    return ValueMap(tuple((name, _as_map(own)) for name, own in elements.items())), at


def _as_map(parameters: dict[str, list[str]]) -> ValueMap:
    return ValueMap(tuple((k, v[0] if len(v) == 1 else tuple(v)) for k, v in parameters.items()))
