"""SPDK targets and BMCs, judged from one poll of the sources that a configuration defines."""

from collections.abc import Iterator
from typing import Any

from racktel.component import Context
from racktel.engine.configuration import ComponentConfig
from racktel.engine.polling.once import Nowhere
from racktel.engine.polling.poller import UP
from racktel.engine.polling.source import Source
from racktel.health.results import CheckResult, HealthLevel, Report
from racktel.model.points import Point, points
from racktel.model.resource import INSTANCE

_CHECKS = {"spdk": "spdk", "redfish": "bmc"}
_UNREACHABLE = {
    "spdk": ("the SPDK target or its RPC proxy is down", "its address or login is wrong"),
    "bmc": ("the BMC is down or restarting", "its address, login or certificate is wrong"),
}
_WORN = 0.9
_READINGS = ("_reading_celsius", "_reading_rpm", "_reading_volts")


def check_name(config: ComponentConfig) -> str | None:
    return _CHECKS.get(config.id.partition("/")[0]) if config.section == "receivers" else None


async def check_hardware(config: ComponentConfig, command: str, report: Report) -> None:
    """`command` shows the readings that were judged."""
    check = check_name(config) or ""
    source = config.kind(config.settings, Context("health", config.id, Nowhere()))
    assert isinstance(source, Source)
    causes: tuple[str, ...]
    source.log.disabled = True  # its errors become findings
    try:
        await source.open()
        found = [point for point in points(await source.poll_now()) if point.value is not None]
        for poller in source.pollers.values():
            name = poller.target.name or config.id
            own = _readings_of(poller.target.name, found)
            judge = _spdk_faults if check == "spdk" else _bmc_faults
            faults = [
                CheckResult(check, f"{name} {part}", severity, state, seen, (cause,), command)
                for part, severity, state, seen, cause in judge(own)
            ]
            if poller.error.startswith("permission denied"):
                seen, causes = poller.error, ("its socket is closed to this user",)
                as_root = "sudo racktel health"
                report(
                    CheckResult(check, name, HealthLevel.NOTE, "Not Checked", seen, causes, as_root)
                )
            elif poller.error:
                seen, causes = poller.error, _UNREACHABLE[check]
                report(
                    CheckResult(
                        check, name, HealthLevel.CRITICAL, "Unreachable", seen, causes, command
                    )
                )
            elif check == "bmc" and not faults and not _is_rated(own):
                seen = f"{len(own):,} readings, but the BMC rates no part's health"
                causes = ("it gives no `Status`, or `health_interval` is 0",)
                report(
                    CheckResult(check, name, HealthLevel.NOTE, "Not Rated", seen, causes, command)
                )
            elif not faults and not poller.absent:
                report(
                    CheckResult(
                        check, name, HealthLevel.OK, "Healthy", f"{len(own):,} readings, no fault"
                    )
                )
            for fault in faults:
                report(fault)
    finally:
        await source.close()


_Fault = tuple[
    str, HealthLevel, str, str, str
]  # the part, severity, state, what was seen, the cause


def _readings_of(target: str, found: list[Point]) -> list[Point]:
    ups = (p for p in found if p.metric == UP and p.attributes.get("target", "") == target)
    own = f"{next((point.resource[INSTANCE] for point in ups), None)!s}/"
    return [point for point in found if f"{point.resource[INSTANCE]!s}/".startswith(own)]


def _spdk_faults(found: list[Point]) -> Iterator[_Fault]:
    values: dict[tuple[str, str], Any] = {
        (
            point.metric.name,
            str(point.attributes.get("controller") or point.attributes.get("name")),
        ): (point.value)
        for point in found
    }
    for (metric, part), value in values.items():
        if metric == "spdk.raid.online" and not value:
            yield (
                part,
                HealthLevel.CRITICAL,
                "Offline",
                "the RAID is offline",
                "too many members failed",
            )
        elif metric == "spdk.raid.degraded" and value and values.get(("spdk.raid.online", part), 1):
            yield (
                part,
                HealthLevel.WARNING,
                "Degraded",
                "a RAID member is missing",
                "a drive failed",
            )
        elif metric == "spdk.nvme.critical_warning" and value:
            cause = "it is too hot, out of spare blocks, unreliable or read-only"
            yield (
                part,
                HealthLevel.CRITICAL,
                "Failing",
                f"the drive warns (0x{int(value):02x})",
                cause,
            )
        elif metric == "spdk.nvme.wear" and value >= _WORN:
            seen = f"{value:.0%} of the drive's life is used"
            yield part, HealthLevel.WARNING, "Worn", seen, "it is near its rated writes; replace it"
        elif metric in ("spdk.nvme.media_errors", "spdk.bdev.errors") and value:
            seen = f"{value:,} errors since its counters began"
            yield (
                part,
                HealthLevel.NOTE,
                "Errors",
                seen,
                "the medium or the path to it has failed I/Os",
            )


def _is_rated(found: list[Point]) -> bool:
    return any(point.metric.name == "redfish.health" for point in found)


def _bmc_faults(found: list[Point]) -> Iterator[_Fault]:
    def part_of(point: Point) -> str:
        labels = (point.attributes.get(key) for key in ("chassis", "name", "member_id"))
        return "/".join(dict.fromkeys(str(label) for label in labels if label))

    values: dict[tuple[str, str], Any] = {(p.metric.name, part_of(p)): p.value for p in found}
    faults: dict[str, _Fault] = {}
    for point in found:
        if point.metric.name == "redfish.health" and point.value:
            severity = HealthLevel.WARNING if point.value == 1 else HealthLevel.CRITICAL
            seen = f"the BMC rates this {point.attributes.get('kind')!s} {severity.name.lower()}"
            cause = "it or a part of it has failed; the BMC's event log says more"
            faults[part_of(point)] = part_of(point), severity, "Unhealthy", seen, cause
            if values.get(("redfish.failure_predicted", part_of(point))):
                seen = f"this {point.attributes.get('kind')!s} predicts its own failure"
                cause = "it is wearing out; replace it"
                faults[part_of(point)] = part_of(point), severity, "Failing", seen, cause
    for (metric, part), value in values.items():
        if metric.endswith(_READINGS):
            family = metric.rpartition("_reading_")[0]
            upper, lower = (
                values.get((f"{family}_{side}_threshold_critical", part))
                for side in ("upper", "lower")
            )
            # BMCs write 0 for a threshold that is not set, and for a sensor that is off.
            if value and ((upper and value > upper) or (lower and value < lower)):
                limit = upper if upper and value > upper else lower
                seen = f"it reads {value:g}, past its critical threshold of {limit:g}"
                cause = "cooling, a fan or a power supply is failing"
                faults[part] = part, HealthLevel.CRITICAL, "Out of Range", seen, cause
    yield from faults.values()
