"""The `health` source."""

import logging

from racktel.api import Context, Duration, Metric, Readings, Source, SourceSettings, setting
from racktel.engine.configuration import ComponentConfig
from racktel.health.results import CheckResult, HealthLevel
from racktel.health.run import GRACE_SECONDS, load_components, run_checks
from racktel.health.settings import CheckSettings

from .events.witness import witness

_LEVELS = "0 fine, 1 warning, 2 critical"
STATUS = Metric.gauge(
    "racktel.health.status",
    "",
    f"A finding: {_LEVELS}",
    labels="check, subject, state",
    integer=True,
)
WORST = Metric.gauge("racktel.health.worst", "", f"The worst finding: {_LEVELS}", integer=True)


class HealthSettings(CheckSettings, SourceSettings):
    collection_interval: Duration = setting(
        "Checks fall on multiples of this on the wall clock.", default=Duration(60)
    )


class HealthSource(Source[HealthSettings]):
    """Runs the checks of `racktel health`. Each new fault is also logged, with its advice."""

    metrics = (STATUS, WORST)

    def __init__(self, settings: HealthSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._components: list[ComponentConfig] = load_components(settings.configs)
        self._faults: set[tuple[str, str, str]] = set()

    @property
    def poll_timeout(self) -> float:
        """Past the checks' own deadline, or a hang would cost the findings that describe it."""
        return max(super().poll_timeout, self.settings.deadline + 2 * GRACE_SECONDS)

    async def collect(self, readings: Readings) -> None:
        running = [component.settings for component in self.context.components]
        findings = await run_checks(self.settings, self._components, running=running)
        for one in findings:
            readings.add(STATUS, _level(one), check=one.check, subject=one.subject, state=one.state)
        readings.add(WORST, max(map(_level, findings), default=0))
        witness(self.context).see_checks(findings)
        faults = {(one.check, one.subject, one.state): one for one in findings if _level(one)}
        for key in faults.keys() - self._faults:
            self._log(logging.WARNING, f"{' '.join(filter(None, key))}: {_advice(faults[key])}")
        for key in self._faults - faults.keys():
            self._log(logging.INFO, f"no longer: {' '.join(filter(None, key))}")
        self._faults = set(faults)

    def _log(self, level: int, message: str) -> None:
        self.log.log(level, "%s", "".join(c if c.isprintable() else " " for c in message))


def _level(finding: CheckResult) -> int:
    return max(finding.severity - HealthLevel.NOTE, 0)


def _advice(finding: CheckResult) -> str:
    return f"{finding.seen}; likely: {', or '.join(finding.causes)}; next: {finding.next}"
