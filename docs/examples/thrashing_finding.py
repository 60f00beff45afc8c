"""A finding: nodes that spent the job waiting for pages. It reads the `paging` signal."""

from collections.abc import Iterator

from racktel.api import Evidence, FindingRule, Settings, setting
from racktel.jobs.model import Finding, Severity


class ThrashingSettings(Settings):
    faults: float = setting("Major page faults a second on one node.", default=500)


class Thrashing(FindingRule[ThrashingSettings]):
    """Memory was so short that the program's own pages went to disk."""

    def findings(self, run: Evidence) -> Iterator[Finding]:
        rates = run.usage.means["paging"]
        hosts = tuple(sorted(host for host in rates if rates[host] >= self.settings.faults))
        if hosts:
            yield Finding(
                "thrashing",
                Severity.WARNING,
                "The job waited for pages from disk",
                f"A node had {max(rates.values()):,.0f} major page faults a second.",
                "Ask for more memory.",
                signal="paging",
                hosts=hosts,
            )
