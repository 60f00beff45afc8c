"""Certificates that have expired, or soon will."""

import dataclasses
import shlex
import time
import warnings
from collections.abc import Iterator

from racktel.config.settings import Settings
from racktel.errors import BadData
from racktel.health.results import CheckResult, HealthLevel
from racktel.system.textfile import read_text

_CHECK = "certificate"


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


def certificate_finding(path: str, is_authority: bool, warning_seconds: float) -> CheckResult:
    command = f"openssl x509 -noout -subject -dates -in {shlex.quote(path)}"
    try:
        periods = _periods(read_text(path, 2**22))
    except BadData as error:
        seen = str(error)
        severity = HealthLevel.NOTE if "Permission denied" in seen else HealthLevel.WARNING
        cause = "the path is wrong, or this user may not read it"
        return CheckResult(_CHECK, path, severity, "Unreadable", seen, (cause,), command)
    # A chain needs all of its certificates; a bundle of authorities may keep retired ones.
    begins, ends = (max if is_authority else min)(periods, key=lambda period: period[1])
    now, day = time.time(), time.strftime("%Y-%m-%d", time.gmtime(ends))
    severity, cause = HealthLevel.CRITICAL, "it was not renewed"
    if now < begins:
        state, seen, cause = "Not Yet Valid", "it is not valid yet", "this node's clock is behind"
    elif ends < now:
        state, seen = "Expired", f"it expired on {day}"
    else:
        state, seen = "Expiring", f"it expires on {day}, in {(ends - now) // 86400:.0f} days"
        severity = HealthLevel.WARNING
        if ends - now > warning_seconds:
            return CheckResult(_CHECK, path, HealthLevel.OK, "Valid", seen)
    return CheckResult(_CHECK, path, severity, state, seen, (cause,), command)


def _periods(pem: str) -> list[tuple[float, float]]:
    """When each certificate is valid."""
    from cryptography import x509

    if "-----BEGIN CERTIFICATE-----" not in pem:
        raise BadData("it holds no PEM certificate")
    try:
        with warnings.catch_warnings(action="ignore"):  # old authorities bend today's rules
            found = x509.load_pem_x509_certificates(pem.encode())
        return [
            (c.not_valid_before_utc.timestamp(), c.not_valid_after_utc.timestamp()) for c in found
        ]
    except (ValueError, x509.InvalidVersion):
        raise BadData("it holds a damaged certificate") from None
