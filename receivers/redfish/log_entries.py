"""Finds a BMC's event logs and their new entries.

Neither ids nor times can serve as a position: ids start again when a log is cleared and may be
listed in any order, and clocks say year 0 or 9999. So entries are known by fingerprints.
"""

import hashlib
import re
from collections.abc import Container, Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import NamedTuple

from racktel.model.attributes import Value
from racktel.model.logs import LogRecord, SeverityNumber

from .client import ROOT, BmcClient, Body, UnreadableResource, link_in
from .sensors import last_part, text
from .walker import Walker, identity

MAX_PAGES = 200  # of one log, in one pass
MAX_LOGS = 100  # of one BMC
MAX_TEXT = 2**16
FINGERPRINT_BYTES = 8

_SEVERITIES = {
    "ok": SeverityNumber.INFO,
    "warning": SeverityNumber.WARN,
    "critical": SeverityNumber.FATAL,
}
_ATTRIBUTES = {
    "Id": "entry_id",
    "EntryType": "entry_type",
    "EntryCode": "entry_code",
    "MessageId": "message_id",
    "SensorType": "sensor_type",
    "SensorNumber": "sensor_number",
    "Resolution": "resolution",
    "Created": "created",
}
_YEAR_2000_NS, _DAY_NS = 946_684_800 * 10**9, 86400 * 10**9


class News(NamedTuple):
    entries: list[Body]  # oldest first, as far as the log tells
    present: list[bytes]  # the fingerprints of all that was read
    is_cut: bool  # whether it has further entries that were never read


async def find_logs(walker: Walker, skip: Sequence[str]) -> list[str]:
    """Links to the entries of each log."""
    root, found = await walker.client.get(ROOT), {}
    for kind in "Systems", "Managers", "Chassis":
        for _, owner in await walker.members(link_in(root, kind)):
            for link, service in await walker.members(link_in(owner, "LogServices")):
                name, entries = last_part(link).lower(), link_in(service, "Entries")
                is_skipped = any(fnmatchcase(name, pattern.lower()) for pattern in skip)
                if entries and not is_skipped and service.get("ServiceEnabled") is not False:
                    found[identity(entries)] = entries
    return list(found.values())[:MAX_LOGS]


def fingerprint(entry: Body) -> bytes:
    """Of what never changes in an entry; `Resolved` and `Modified` do."""
    lasting = [entry.get(key) for key in ("Id", "Created", "MessageId", "Message")]
    return hashlib.blake2b(ascii(lasting).encode(), digest_size=FINGERPRINT_BYTES).digest()


class LogReader:
    """One pass over one log. Of a long log it reads only the newest pages."""

    def __init__(self, client: BmcClient, known: Container[bytes], limit: int) -> None:
        self._client = client
        self._known = known
        self._limit = limit
        self._single_requests = 0

    async def read(self, link: str) -> News:
        first = await self._client.get(link)
        head = await self._entries(first)
        order, count = _order(head), first.get("Members@odata.count")
        if order < 0:
            entries, is_cut = await self._follow(first, head, stop_early=True)
            return self._news(entries[::-1], is_cut, in_order=True)
        if order > 0 and _next_link(first) and isinstance(count, int) and count > self._limit:
            if tail := await self._tail(link, head, count):
                return self._news(tail, True, in_order=True)
        return self._news(*await self._follow(first, head), in_order=False)

    def _news(self, entries: list[Body], is_cut: bool, in_order: bool) -> News:
        read = {fingerprint(entry): entry for entry in entries}
        marks = list(read)
        oldest_known = next((at for at, mark in enumerate(marks) if mark in self._known), None)
        if in_order and is_cut and oldest_known is not None:
            # What lies before it was left out for good when the log was first read.
            marks, is_cut = marks[oldest_known:], False
        return News([read[mark] for mark in marks if mark not in self._known], list(read), is_cut)

    def _any_known(self, entries: list[Body]) -> bool:
        return any(fingerprint(entry) in self._known for entry in entries)

    async def _tail(self, link: str, head: list[Body], count: int) -> list[Body]:
        """Nothing if the BMC refuses or ignores $skip, or its count is too high."""
        entries: list[Body] = []
        for length in sorted({min(len(head), self._limit), self._limit}):
            try:
                page = await self._client.get(f"{link}?$skip={count - length}")
            except UnreadableResource as failure:
                if failure.lasting:
                    return []
                raise
            entries = await self._entries(page)
            if not entries or fingerprint(entries[0]) == fingerprint(head[0]):
                return []
            entries, _ = await self._follow(page, entries)
            if self._any_known(entries):
                break
        return entries

    async def _follow(
        self, page: Body, entries: list[Body], stop_early: bool = False
    ) -> tuple[list[Body], bool]:
        """With the entries of the pages after `page`; and whether pages were left unread."""
        entries, latest, visited = list(entries), entries, set[str]()
        while latest and (link := _next_link(page)) and link not in visited:
            is_enough = stop_early and (len(entries) >= self._limit or self._any_known(latest))
            if is_enough or len(visited) >= MAX_PAGES or len(entries) >= 100 * self._limit:
                return entries, True
            visited.add(link)
            page = await self._client.get(link)
            latest = await self._entries(page)
            entries += latest
        return entries, False

    async def _entries(self, page: Body) -> list[Body]:
        """Nearly all BMCs put whole entries in the page; the others give only links."""
        members, entries = page.get("Members"), []
        for member in members if isinstance(members, list) else ():
            if isinstance(member, dict) and ("Id" in member or "Message" in member):
                entries.append(member)
            elif link := link_in(member):
                self._single_requests += 1
                if self._single_requests > 2 * self._limit:
                    raise UnreadableResource(f"{link}: too many entries to fetch one by one", True)
                try:
                    entries.append(await self._client.get(link))
                except UnreadableResource as failure:
                    if not failure.lasting:  # else it was overwritten just now
                        raise
        return entries


def _next_link(page: Body) -> str:
    link = page.get("Members@odata.nextLink") or page.get("@odata.nextLink")
    return link if isinstance(link, str) else ""


def _order(entries: list[Body]) -> int:
    """1 for oldest first, -1 for newest first, 0 if the ids do not tell."""
    ids = [re.findall(r"[0-9]{1,18}", str(entry.get("Id"))[:100]) for entry in entries]
    steps = list(pairwise([int(part) for part in one] for one in ids))
    if steps and all(before < after for before, after in steps):
        return 1
    return -1 if steps and all(before > after for before, after in steps) else 0


def as_record(entry: Body, log: str, address: str, now_ns: int) -> LogRecord:
    severity = text(entry.get("Severity"), entry.get("MessageSeverity"))
    attributes: dict[str, Value] = {"address": address, "redfish.log": log}
    for key, name in _ATTRIBUTES.items():
        if isinstance(value := entry.get(key), str | int) and value != "":
            attributes[f"redfish.{name}"] = value[:MAX_TEXT] if isinstance(value, str) else value
    attributes["redfish.origin"] = link_in(entry, "Links", "OriginOfCondition")
    return LogRecord(
        _message(entry),
        _time(entry.get("Created") or entry.get("EventTimestamp"), now_ns),
        _SEVERITIES.get(severity.lower(), SeverityNumber.UNSPECIFIED),
        severity,
        tuple(pair for pair in attributes.items() if pair[1] is not None),
    )


def _message(entry: Body) -> str:
    given = (entry.get(key) for key in ("Message", "MessageId", "Name"))
    message = next((one for one in given if isinstance(one, str) and one), "")[:MAX_TEXT]
    arguments = entry.get("MessageArgs")
    if not isinstance(arguments, list):
        return message
    filling = {str(place): str(one)[:1000] for place, one in enumerate(arguments[:99], 1)}
    return re.sub(
        r"%([0-9]{1,2})", lambda found: filling.get(found[1], found[0]), message, count=99
    )


def _time(created: object, now_ns: int) -> int:
    """0 for a clock that was never set; the record then has only the time that we saw it."""
    try:
        moment = datetime.fromisoformat(str(created))
        time_ns = round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 10**6) * 1000
    except (ValueError, OverflowError):
        return 0
    return time_ns if _YEAR_2000_NS < time_ns < now_ns + 2 * _DAY_NS else 0
