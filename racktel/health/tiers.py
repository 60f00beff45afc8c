"""racktel's own collectors, the tier that they send to, and this node's clock."""

import ctypes
import email.utils
import json
import os
import shlex
import time
from collections.abc import Mapping, Sequence

from racktel.errors import ConfigError, RacktelError
from racktel.health.results import CheckResult, HealthLevel, Report, mapping, mappings, number, text
from racktel.net.address import join_address, split_address, without_login
from racktel.net.http_client import HttpClient, Reply
from racktel.net.tls import ClientTls

_TIME_ERROR = 5  # adjtimex: the clock is not synchronised
_CLOCK_CAUSES = ("chronyd or ntpd is not running, or reaches no time server",)


async def check_collector(address: str, is_expected: bool, max_skew: float, report: Report) -> None:
    """A collector that is not expected may be absent: most nodes run only one of the tiers."""
    url = address if "://" in address else f"http://{join_address(*split_address(address, 13133))}"
    name, login = without_login(address), os.environ.get("RACKTEL_STATUS_AUTH", "").strip()
    command = f"racktel status {shlex.quote(name)}"

    def fault(severity: HealthLevel, state: str, seen: str, cause: str) -> None:
        report(CheckResult("collector", name, severity, state, seen, (cause,), command))

    headers = {"Authorization": login} if login and login.isprintable() else {}
    try:
        url = url.rstrip("/").removesuffix("/status") + "/status"
        reply = await _get(url, ClientTls(), headers, name, max_skew, report)
    except RacktelError as error:
        if "certificate" in str(error):  # something answers, but not to us
            cause = "it has TLS of the site's own; give racktel status --ca-file"
            fault(HealthLevel.NOTE, "Not Checked", str(error), cause)
        elif is_expected:
            fault(
                HealthLevel.CRITICAL, "Down", str(error), "it is not running, or listens elsewhere"
            )
        return
    try:
        status = mapping(json.loads(reply.body))
    except (ValueError, RecursionError):
        status = {}
    if not (health := mapping(status.get("health"))):
        severity = HealthLevel.WARNING if is_expected else HealthLevel.NOTE
        cause = "it wants a login (set RACKTEL_STATUS_AUTH), or is another program"
        fault(severity, "Not Checked", f"it gave no status (HTTP {reply.status})", cause)
        return
    faults = [
        f"exporter {one.get('exporter')} is failing: {text(one.get('error'))}"
        for one in mappings(health.get("failing"))
    ] + [
        f"receiver {one.get('id')} is failing: {text(one.get('last_error'))}"
        for one in mappings(status.get("components"))
        if number(mapping(one.get("targets")).get("failing"))
    ]
    faults += (
        text(one.get("cause"))
        for one in mappings(health.get("problems"))
        if one.get("kind") in ("dropping", "memory")
    )
    if health.get("reload_error"):
        faults.append(f"its last reload failed: {text(health['reload_error'])}")
    seen = "; ".join(dict.fromkeys(faults)) or f"it is {health.get('status')}"
    if not health.get("ready"):
        fault(
            HealthLevel.CRITICAL, "Refusing", seen, "a queue is full, or it is starting or stopping"
        )
    elif faults:
        fault(
            HealthLevel.WARNING, "Degraded", seen, "a source or destination is down or set wrongly"
        )
    else:
        seen = f"racktel {text(status.get('version'))} is running"
        report(CheckResult("collector", name, HealthLevel.OK, "Healthy", seen))


async def check_next_tier(
    url: str, tls: ClientTls, has_spare: bool, max_skew: float, report: Report
) -> None:
    """Any HTTP reply will do: it shows that the tier is there, and what time it has."""
    name = without_login(url)
    try:
        await _get(url, tls, {}, name, max_skew, report)
    except ConfigError as error:  # an ordinary user may not read the collector's key
        causes: tuple[str, ...] = ("its TLS files are missing, or closed to this user",)
        severity = HealthLevel.NOTE if "Permission denied" in str(error) else HealthLevel.WARNING
        command = "sudo racktel health"
        report(CheckResult("next_tier", name, severity, "Not Checked", str(error), causes, command))
    except RacktelError as error:
        causes = "it is down", "a firewall, its address or a certificate is in the way"
        command = f"curl -v {shlex.quote(name)}"
        severity, seen = HealthLevel.WARNING if has_spare else HealthLevel.CRITICAL, str(error)
        report(CheckResult("next_tier", name, severity, "Unreachable", seen, causes, command))
    else:
        report(CheckResult("next_tier", name, HealthLevel.OK, "Reachable", "it answers"))


def clock_finding() -> CheckResult:
    """Only a note: a virtual machine's clock may be kept right from outside."""
    request = ctypes.create_string_buffer(512)  # a zeroed struct timex changes nothing
    state = ctypes.CDLL(None, use_errno=True).adjtimex(request)
    if state < 0:
        seen = f"the kernel may not be asked: {os.strerror(ctypes.get_errno())}"
        cause = "a sandbox blocks adjtimex, as ProtectClock=yes does; use the shipped unit"
        command = "systemctl cat racktel"
        return CheckResult("clock", "", HealthLevel.NOTE, "Not Checked", seen, (cause,), command)
    if state < _TIME_ERROR:
        return CheckResult("clock", "", HealthLevel.OK, "Synchronised", "a time daemon keeps it")
    seen = "no time daemon keeps it"
    return CheckResult(
        "clock", "", HealthLevel.NOTE, "Not Synchronised", seen, _CLOCK_CAUSES, "timedatectl"
    )


def no_collector_finding(addresses: Sequence[str]) -> CheckResult:
    seen = f"no collector answers at {', '.join(addresses)}"
    causes = "racktel is not running", "it is not meant to run here: add --collector none"
    return CheckResult("collector", "", HealthLevel.WARNING, "Down", seen, causes, "racktel status")


async def _get(
    url: str, tls: ClientTls, headers: Mapping[str, str], name: str, max_skew: float, report: Report
) -> Reply:
    client, asked = HttpClient(tls), time.time()
    try:
        reply = await client.request("GET", url, headers)
        answered = time.time()
    finally:
        await client.close()
    try:
        theirs = email.utils.parsedate_to_datetime(reply.headers.get("Date", "")).timestamp()
    except (ValueError, OverflowError):
        return reply
    # The header has whole seconds, and was written at some time during the request.
    ahead, behind = asked - (theirs + 1), theirs - answered
    if max(ahead, behind) > max_skew:
        side = "ahead of" if ahead > behind else "behind"
        seen = f"this node's clock is at least {max(ahead, behind):,.0f}s {side} that one's"
        report(
            CheckResult(
                "clock", name, HealthLevel.WARNING, "Skewed", seen, _CLOCK_CAUSES, "timedatectl"
            )
        )
    return reply
