"""Runs all checks side by side, under one deadline."""

import asyncio
import glob
import logging
import os
import shlex
from collections.abc import Awaitable, Sequence

from racktel.config.bind import mapping
from racktel.config.settings import Settings
from racktel.engine.configuration import ComponentConfig
from racktel.engine.loading import load_config, load_receivers, read_configs
from racktel.errors import describe
from racktel.health import tiers
from racktel.health.certificates import certificate_files, certificate_finding
from racktel.health.commands import Commands
from racktel.health.daos import DaosCheck, is_installed
from racktel.health.hardware import check_hardware, check_name
from racktel.health.net_test import net_test
from racktel.health.results import CheckResult, HealthLevel, Report
from racktel.health.settings import CheckSettings, NetTest
from racktel.health.telemetry import check_telemetry
from racktel.net.address import join_address, split_address, without_login

GRACE_SECONDS = 2.0  # commands end at the deadline; this is for judging their answers
_log = logging.getLogger("racktel.health")


def load_components(configs: Sequence[str]) -> list[ComponentConfig]:
    """Raises ConfigError. A file needs only `receivers:`."""
    if not configs:
        return []
    document = read_configs(configs)
    if "service" not in mapping(document, ""):
        return load_receivers(document)
    config = load_config(document)
    used = [one for p in config.pipelines for one in (*p.receivers, *p.processors, *p.exporters)]
    return list({(one.section, one.id): one for one in used + config.extensions}.values())


def status_addresses(components: Sequence[ComponentConfig]) -> list[str]:
    """Where the `health_check` extensions among them can be asked from this machine."""
    found = []
    for one in components:
        if one.section == "extensions" and one.id.partition("/")[0] == "health_check":
            host, port = split_address(vars(one.settings)["endpoint"])
            address = join_address("localhost" if host in ("0.0.0.0", "::") else host, port)
            found.append(f"https://{address}" if vars(one.settings)["tls"].enabled else address)
    return found


async def run_checks(
    settings: CheckSettings,
    components: Sequence[ComponentConfig] = (),
    *,
    running: Sequence[Settings] = (),
    optional_collectors: Sequence[str] = (),
    test: NetTest | None = None,
) -> list[CheckResult]:
    """The findings, worst first. `running` are the settings of the collector that we are in."""
    findings: list[CheckResult] = []
    report, skew = findings.append, settings.max_clock_skew
    daos = DaosCheck(settings, Commands(settings.deadline), report)
    all_settings = [*running, *(one.settings for one in components)]
    checks: list[tuple[str, str, Awaitable[None]]] = [
        ("daos.client", "", _check_daos(daos, settings, report)),
        ("certificate", "", _check_certificates(settings, all_settings, report)),
    ]
    for address in *settings.collectors, *optional_collectors:
        asking = tiers.check_collector(address, address in settings.collectors, skew, report)
        checks.append(("collector", without_login(address), asking))
    for one in components:
        if check := check_name(one):
            command = shlex.join(("racktel", "collect", *settings.configs))
            checks.append((check, one.id, check_hardware(one, command, report)))
        elif one.section == "exporters" and one.id.partition("/")[0] in ("otlp_http", "otlphttp"):
            exporter = vars(one.settings)
            urls = list(filter(None, exporter.get("endpoints") or [exporter.get("endpoint")]))
            for url in urls:
                asking = tiers.check_next_tier(url, exporter["tls"], len(urls) > 1, skew, report)
                checks.append(("next_tier", without_login(url), asking))
    report(tiers.clock_finding())
    await asyncio.gather(*(_guarded(*check, settings.deadline, report) for check in checks))
    if optional_collectors and status_addresses(components):
        if not any(one.check == "collector" for one in findings):
            report(tiers.no_collector_finding(optional_collectors))
    if test:
        await net_test(daos, test, settings.deadline, report)
    unique = {(one.check, one.subject, one.state): one for one in findings}
    return sorted(unique.values(), key=lambda one: (-one.severity, one.check))


async def _guarded(
    check: str, subject: str, work: Awaitable[None], deadline: float, report: Report
) -> None:
    try:
        async with asyncio.timeout(deadline + (GRACE_SECONDS if check == "daos.client" else 0)):
            await work
    except TimeoutError:
        seen, cause = f"no answer within {deadline:g}s", "it hangs, or is very slow"
        command = "racktel health --deadline 2m"
        report(
            CheckResult(check, subject, HealthLevel.CRITICAL, "No Answer", seen, (cause,), command)
        )
    except Exception as error:  # one broken check must not cost the others their findings
        _log.debug("the check %s failed", check, exc_info=True)
        seen, cause = describe(error), "its settings are wrong, or it met an answer it cannot read"
        command = "racktel health --json"
        report(
            CheckResult(check, subject, HealthLevel.WARNING, "Not Checked", seen, (cause,), command)
        )


async def _check_daos(daos: DaosCheck, settings: CheckSettings, report: Report) -> None:
    await daos.run()
    if is_installed():
        for finding in check_telemetry(settings.agent_config, daos.client_release):
            report(finding)


async def _check_certificates(
    settings: CheckSettings, all_settings: list[Settings], report: Report
) -> None:
    beside_agent = os.path.join(glob.escape(os.path.dirname(settings.agent_config)), "certs/*.crt")
    files = dict(certificate_files(all_settings))
    files |= dict.fromkeys(settings.certificates + sorted(glob.glob(beside_agent)), False)
    for path, is_authority in files.items():
        report(certificate_finding(path, is_authority, settings.certificate_warning))
