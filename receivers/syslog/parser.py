"""One syslog message as a log record, with the Collector's attributes. No I/O."""

import re
from datetime import datetime, tzinfo

from racktel.api import BadData
from racktel.model.attributes import Value, ValueMap
from racktel.model.logs import LogRecord, SeverityNumber

from .stamps import nanoseconds, stamp_at, time_of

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

_PRIORITY = re.compile(r"<([0-9]{1,3})>")
_ISO_TIME = r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[-+]\d\d:?\d\d)?"
_ISO = re.compile(_ISO_TIME, re.ASCII | re.IGNORECASE)
_LOOKS_LIKE_5424 = re.compile(r"1 (?:- |[0-9]{4}-)")
_HEADER_5424 = re.compile(r"([1-9][0-9]{0,2}) (\S{1,40}) " + r"(\S{1,255}) " * 4)
_ELEMENT = re.compile(r'\[([^\s=\]"]{1,255})')
_PARAMETER = re.compile(r' +([^\s=\]"]{1,255})="((?:[^"\\]++|\\.)*+)"', re.DOTALL)
_HOST = re.compile(r" +([^\s\[\]]{1,255})(?<!:)(?= |\Z)")
_TAG = re.compile(r" *([^\s\[\]:]{1,128})(?:\[([^\s\]]{1,128})\]:?|:(?= |\Z)) ?")
_UNIT = r"%[\w-]{1,32}:\w{1,8} "  # of a Dell stack
_SWITCH_TAG = re.compile(rf"[ :]*(?:{_UNIT})?(%[^\s\[\]:]{{1,128}})()(?:\[\d+\])? ?: ?")
_COUNTER = re.compile(r" ?([0-9]{1,10})?: ")
_ORIGIN = re.compile(  # a name or an address, before a colon, a card or Huawei's and H3C's `%%`
    r" ?(?![0-9]+: |\d\d:\d\d:\d\d: )(?:AP:)?"
    r"([\w.-]{1,255}|(?=\w*:\w*:)[0-9A-Fa-f:]{2,38}[0-9A-Fa-f])"
    r"(?: ?: | (?=[A-Z]{2,4}/\w+/|%%))",
    re.ASCII,
)
# A second counter; then a card, or a wireless controller's task.
_BEFORE_TIME = re.compile(r"(?:[0-9]{1,10}: )?(?:[A-Z]{2,4}/[\w/]{1,30}:|\*[\w .-]{1,40}: )?")
_UPTIME = re.compile(r" ?(?:(?:\d{1,3}[ywdh]){2}|\d\d:\d\d:\d\d(?:\.\d+)?): ")
# As `%LINK-3-UPDOWN` or `%%01IFNET/3/IF_STATE`; the digit is the severity.
_CODE = re.compile(r"%%?[\w-]{1,64}?[-/]([0-7])[-/]\w")
_MNEMONIC = re.compile(rf" *(?:[\w.-]{{1,64}}\[\d+\]: |{_UNIT})?{_CODE.pattern}")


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
        if not severity_text and (coded := _CODE.search(rest, 0, 400)):
            severity, severity_text = _SEVERITIES[int(coded[1])]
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
        at = 0
        if stamp := stamp_at(text, 0):
            at = stamp.end()
            if (host := _HOST.match(text, at)) and not host[1].startswith("%"):
                fields["hostname"], at = host[1], host.end()
        # A relay puts its own header before a switch's.
        own_stamp, at = _read_switch_header(text, at, fields)
        stamp = own_stamp or stamp
        if tag := _SWITCH_TAG.match(text, at) or _TAG.match(text, at):
            fields["appname"], fields["proc_id"], at = tag[1], tag[2], tag.end()
        fields["message"] = text[at:] if tag else text[at:].lstrip(" ")
        return time_of(stamp, self._zone, now_ns) if stamp else 0

    def _iso_time(self, found: re.Match[str]) -> int:
        try:
            moment = datetime.fromisoformat((found[1] + (found[3] or "")).upper())
            return nanoseconds(moment.replace(tzinfo=moment.tzinfo or self._zone), found[2])
        except (ValueError, OverflowError):
            raise BadData(f"there is no such time as `{found[0]}`") from None


def _read_switch_header(
    text: str, at: int, fields: dict[str, Value]
) -> tuple[re.Match[str] | None, int]:
    """Cisco's `counter: host: counter: time: `, any of which may be left out.

    Returns its time and its end. With so few parts it could be a program's name, it is left alone.
    """
    counter = _COUNTER.match(text, at)
    if not counter and "%" not in text:
        return None, at
    start = counter.end() if counter else at
    sequence = int(counter[1]) if counter and counter[1] else None
    for origin in None, _ORIGIN.match(text, start):
        place = origin.end() if origin else start
        place = skipped.end() if (skipped := _BEFORE_TIME.match(text, place)) else place
        stamp = stamp_at(text, place)
        timed = stamp if stamp and stamp[0].endswith(":") else _UPTIME.match(text, place)
        end = timed.end() if timed else place
        lacks_host = at and "hostname" not in fields
        is_switch = counter or timed or lacks_host or (not at and text.startswith("%%", end))
        if (counter and timed) or (is_switch and _MNEMONIC.match(text, end)):
            fields |= {"sequence": sequence} | ({"hostname": origin[1]} if origin else {})
            return stamp if timed is stamp else None, end
    if counter and not at:
        fields["sequence"] = sequence
        return None, start
    return None, at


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
            parameters.setdefault(found[1], []).append(_unescaped(found[2]))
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


def _unescaped(value: str) -> str:
    """Before any other character a backslash is itself. `re.sub` would hold the loop."""
    if "\\" not in value:
        return value
    pieces = value.split("\\\\")
    return "\\".join([one and one.replace('\\"', '"').replace("\\]", "]") for one in pieces])


def _as_map(parameters: dict[str, list[str]]) -> ValueMap:
    return ValueMap(tuple((k, v[0] if len(v) == 1 else tuple(v)) for k, v in parameters.items()))
