"""Heat, which is not the program's doing."""

from collections.abc import Iterator

from racktel.config.settings import Settings
from racktel.jobs.analysis.findings.evidence import (
    Evidence,
    first_hosts,
    named_hosts,
)
from racktel.jobs.analysis.findings.rule import FindingRule
from racktel.jobs.model import Finding, Severity
from racktel.jobs.units import counted

_ADVICE = "This is not the program's fault, but may have slowed it. Tell the administrators."


class HotNode(FindingRule[Settings]):
    """A sensor reached its own warning threshold."""

    rank = 110
    blames = False

    def findings(self, run: Evidence) -> Iterator[Finding]:
        usage = run.usage
        if hot := {host: over for host, over in usage.peaks["heat"].items() if over >= 0}:
            worst = max(sorted(hot), key=hot.__getitem__)
            yield Finding(
                "hot_node",
                Severity.WARNING,
                f"{counted(len(hot), 'node')} ran hot",
                f"A sensor reached its warning threshold on {named_hosts(hot)}; on {worst} it was "
                f"{hot[worst]:.0f} °C above it.",
                _ADVICE,
                "temperature",
                first_hosts(hot),
            )


class Throttled(FindingRule[Settings]):
    """A CPU slowed itself down."""

    rank = 120
    blames = False

    def findings(self, run: Evidence) -> Iterator[Finding]:
        usage = run.usage
        if slowed := [host for host, rate in usage.means["throttles"].items() if rate > 0]:
            yield Finding(
                "throttled",
                Severity.WARNING,
                f"{counted(len(slowed), 'node')} throttled during the job",
                f"Heat slowed the CPUs of {named_hosts(slowed)} "
                f"{counted(round(usage.totals['throttles']), 'time')}.",
                _ADVICE,
                "cpu",
                first_hosts(slowed),
            )
