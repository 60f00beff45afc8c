"""Certificates that have expired, or soon will."""

import base64
import dataclasses
import re
import shlex
import time
from collections.abc import Iterator
from datetime import UTC, datetime

from racktel.config.settings import Settings
from racktel.errors import BadData
from racktel.health.finding import Finding, Severity
from racktel.textfile import read_text

_CHECK = "certificate"
_PEM = re.compile(r"-----BEGIN CERTIFICATE-----([^-]*)-----END CERTIFICATE-----")
_VERSION_TAG, _UTC_TIME_TAG = 0xA0, 0x17


def certificate_files(settings: object) -> Iterator[tuple[str, bool]]:
    """Each file that the settings name, and whether it holds authorities."""
    if isinstance(settings, list):
        for item in settings:
            yield from certificate_files(item)
    elif isinstance(settings, Settings):
        for field in dataclasses.fields(settings):
            value = getattr(settings, field.name)
            if field.name in ("cert_file", "ca_file", "client_ca_file") and value:
                yield value, field.name != "cert_file"
            else:
                yield from certificate_files(value)


def certificate_finding(path: str, is_authority: bool, warning_seconds: float) -> Finding:
    command = f"openssl x509 -noout -subject -dates -in {shlex.quote(path)}"
    try:
        periods = [validity(base64.b64decode(pem)) for pem in _PEM.findall(read_text(path, 2**22))]
        if not periods:
            raise BadData("it holds no PEM certificate")
    except (BadData, ValueError, IndexError) as error:
        seen = str(error) if isinstance(error, BadData) else "it holds a damaged certificate"
        severity = Severity.NOTE if "Permission denied" in seen else Severity.WARNING
        cause = "the path is wrong, or this user may not read it"
        return Finding(_CHECK, path, severity, "Unreadable", seen, (cause,), command)
    # A chain needs all of its certificates; a bundle of authorities may keep retired ones.
    begins, ends = (max if is_authority else min)(periods, key=lambda period: period[1])
    now, day = time.time(), time.strftime("%Y-%m-%d", time.gmtime(ends))
    severity, cause = Severity.CRITICAL, "it was not renewed"
    if now < begins:
        state, seen, cause = "Not Yet Valid", "it is not valid yet", "this node's clock is behind"
    elif ends < now:
        state, seen = "Expired", f"it expired on {day}"
    else:
        state, seen = "Expiring", f"it expires on {day}, in {(ends - now) // 86400:.0f} days"
        severity = Severity.WARNING
        if ends - now > warning_seconds:
            return Finding(_CHECK, path, Severity.OK, "Valid", seen)
    return Finding(_CHECK, path, severity, state, seen, (cause,), command)


def validity(der: bytes) -> tuple[float, float]:
    """Python's ssl module gives dates only for authorities, so this steps through the X.509."""
    at = _element(der, _element(der, 0)[1])[1]  # into the certificate, and into its signed part
    for _ in range(3 + (der[at] == _VERSION_TAG)):  # version, serial, algorithm, issuer
        at = _element(der, at)[2]
    at, times = _element(der, at)[1], []
    for _ in range(2):
        tag, start, at = _element(der, at)
        digits = der[start:at].decode()
        if tag == _UTC_TIME_TAG:
            digits = ("19" if digits >= "50" else "20") + digits
        times.append(datetime.strptime(digits, "%Y%m%d%H%M%SZ").replace(tzinfo=UTC).timestamp())
    return times[0], times[1]


def _element(der: bytes, at: int) -> tuple[int, int, int]:
    """Its tag, and where its content starts and ends."""
    length, start = der[at + 1], at + 2
    if length & 0x80:
        start += length & 0x7F
        length = int.from_bytes(der[at + 2 : start])
    return der[at], start, start + length
