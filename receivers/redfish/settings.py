"""The `redfish` source's settings, and the list of BMCs that they describe."""

import re
from collections.abc import Callable
from typing import NamedTuple

from racktel.api import BadData, ClientTls, Duration, Secret, Settings, SourceSettings, setting
from racktel.model.hostlist import expand_hosts
from racktel.net.address import parse_url

MAX_BMCS = 20_000
MAX_FILE_BYTES = 4 * 2**20


class BmcAccess(NamedTuple):
    """One BMC, with the shared settings filled in."""

    url: str  # scheme, host and port
    host: str
    username: str
    password: Secret
    tls: ClientTls


class TargetSettings(Settings):
    endpoint: str = setting("The BMC's URL; it may hold a range, as in https://bmc[001-128].")
    host: str = setting(
        "The host that it belongs to, or a range of as many. Empty means this machine.", default=""
    )
    username: str = setting("Instead of the shared one.", default="")
    password: Secret = setting("Instead of the shared one.", default=Secret())
    tls: ClientTls | None = setting("Instead of the shared ones.", default=None)

    def pairs(self) -> list[tuple[str, str]]:
        if "@" in self.endpoint:
            raise ValueError("give the login as `username` and `password`, not in `endpoint`")
        urls = [_origin(url) for url in expand_hosts(self.endpoint, MAX_BMCS)]
        hosts = expand_hosts(self.host, MAX_BMCS) or [""] * len(urls)
        if not urls or len(hosts) != len(urls):
            raise ValueError(f"`endpoint` names {len(urls)} BMCs, and `host` {len(hosts)} hosts")
        return list(zip(urls, hosts, strict=True))

    def check(self) -> None:
        self.pairs()


class EventLogSettings(Settings):
    interval: Duration = setting(
        "How often to look for new entries; 0 is `collection_interval`.", default=Duration(0)
    )
    max_entries: int = setting(
        "How far back to go in a log that comes in pages, at first and after an absence.",
        default=1000,
    )
    skip: list[str] = setting(
        "Patterns of log services that hold no events.",
        default=["Journal", "PostCodes", "HostLogger", "*Dump*", "DebugTokenService"],
    )
    directory: str = setting(
        "Where the positions are kept; by default `redfish` in the state directory.", default=""
    )

    def check(self) -> None:
        if not 1 <= self.max_entries <= 10_000:
            raise ValueError("`max_entries` is from 1 to 10,000")


class RedfishSettings(SourceSettings):
    collection_interval: Duration = setting(
        "Polls fall on multiples of this on the wall clock.", default=Duration(30)
    )
    targets: list[TargetSettings] = setting("The BMCs.", default=[])
    targets_file: str = setting(
        "More BMCs, one `URL [host]` a line, ranges allowed. It is read again when it changes.",
        default="",
    )
    username: str = setting("The login for all BMCs.", default="")
    password: Secret = setting("Its password.", default=Secret())
    tls: ClientTls = setting("For all BMCs.", default=ClientTls())
    max_requests: int = setting("Requests in flight to one BMC.", default=2)
    request_timeout: Duration = setting("The limit for one request.", default=Duration(25))
    health_interval: Duration = setting(
        "For systems, chassis and their parts, such as drives; 0 leaves them out.",
        default=Duration(600),
    )
    discovery_interval: Duration = setting(
        "How often to look for sensors that came or went.", default=Duration(6 * 3600)
    )
    event_logs: EventLogSettings = setting(
        "They are read when the receiver is in a logs pipeline.", default=EventLogSettings()
    )

    def check(self) -> None:
        super().check()
        if not (self.targets or self.targets_file):
            raise ValueError("name the BMCs with `targets` or `targets_file`")
        if not 1 <= self.max_requests <= 16 or not self.request_timeout:
            raise ValueError("`max_requests` is from 1 to 16, and `request_timeout` above 0")
        self.endpoints([])

    def endpoints(self, from_file: list[TargetSettings]) -> list[BmcAccess]:
        """A BMC that is named twice is polled once, as it was first named."""
        found: dict[str, BmcAccess] = {}
        for target in self.targets + from_file:
            login = target.username or self.username, target.password or self.password
            for url, host in target.pairs():
                found.setdefault(url, BmcAccess(url, host, *login, target.tls or self.tls))
            if len(found) > MAX_BMCS:
                raise ValueError(f"more than {MAX_BMCS:,} BMCs are named")
        return list(found.values())


def _origin(url: str) -> str:
    parts = parse_url(url if "://" in url else f"https://{url}")
    return f"{parts.scheme}://{parts.netloc.lower()}"


class _Heading(NamedTuple):
    """Of an inventory, which may have other columns too."""

    separator: str
    url: int
    host: int

    def url_and_host(self, line: str) -> list[str]:
        cells = _cells(line, self.separator) + [""] * max(self.url, self.host)
        return [cells[self.url], cells[self.host]]


def _cells(line: str, separator: str) -> list[str]:
    pattern = rf'(?:^|[{separator}])((?:"[^"]*+"|\[[^\[\]]*+\]|[^{separator}])*+)'
    return [cell.strip().strip('"').strip() for cell in re.findall(pattern, " " + line)]


def _heading_in(line: str) -> _Heading | None:
    for separator in ",;\t|":
        names = [name.lower() for name in _cells(line, separator)]
        url, host = (
            next((names.index(name) for name in known if name in names), None)
            for known in (("endpoint", "url", "bmc", "address"), ("host", "hostname", "node"))
        )
        if url is not None and host is not None:
            return _Heading(separator, url, host)
    return None


def parse_targets(
    text: str, name: str, problem: Callable[[str], None] | None = None
) -> list[TargetSettings]:
    """Columns are split by spaces, commas or semicolons. A heading on top may name them.

    A bad line is passed to `problem`. Without that, or without a good line, it raises BadData.
    """
    targets: list[TargetSettings] = []
    problems = []
    heading: _Heading | None = None
    for number, line in enumerate(text.split("\n"), 1):
        line = line.partition("#")[0]
        cells = re.findall(r"(?:\[[^\[\]]*\]|[^\s,;|\"])+", line)
        if not cells or cells[0].startswith("```"):
            continue
        if not targets and "://" not in line:
            heading = _heading_in(line) or heading
        elif heading and heading.separator in line:
            cells = heading.url_and_host(line)
        elif len(cells) == 2 and "://" in cells[1] and "://" not in cells[0]:
            cells.reverse()
        try:
            # The scheme is required here: a stray word must never be sent the password.
            if "://" not in cells[0]:
                if not targets and not re.search(r"[0-9.]", cells[0]):
                    continue
                raise ValueError("expected a URL such as https://bmc1, then optionally its host")
            if len(cells) > 2:
                raise ValueError("expected a URL and at most one host")
            targets.append(TargetSettings(endpoint=cells[0], host="".join(cells[1:])))
        except ValueError as error:
            problems.append(f"{name}:{number}: {error}")
    for cause in problems:
        if not (problem and targets):
            raise BadData(cause)
        problem(cause)
    if not targets and re.search(r"^\s*[^#\s]", text, re.MULTILINE):
        raise BadData(f"{name}: no line starts with a URL such as https://bmc1")
    return targets
