"""What a rule is, and the set of them that a site applies."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeVar

from racktel.config.settings import Configurable, Settings
from racktel.jobs.analysis.findings.evidence import ActivitySettings, Evidence
from racktel.jobs.analysis.usage import Usage
from racktel.jobs.model import Finding, Job, Timeline
from racktel.system import registry

S = TypeVar("S", bound=Settings)


class FindingRule(Configurable[S]):
    """Looks for one kind of trouble. Its settings are its thresholds; it keeps nothing else."""

    rank: ClassVar[int] = 1000  # among findings of one severity, the lowest is shown first
    needs_samples: ClassVar[bool] = True
    # Codes, from rules of a lower rank, that explain the same thing better.
    superseded_by: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, settings: S) -> None:
        self.settings = settings

    def findings(self, run: Evidence) -> Iterable[Finding]:
        raise NotImplementedError


class Rules:
    """Every installed rule. `settings` are by entry point name; the others keep their defaults."""

    def __init__(
        self,
        settings: Mapping[str, Settings] | None = None,
        activity: ActivitySettings | None = None,
    ) -> None:
        self.activity = activity or ActivitySettings()
        kinds = {name: registry.load("findings", name) for name in registry.names("findings")}
        self.by_name: dict[str, FindingRule[Any]] = {
            name: kind((settings or {}).get(name) or kind.settings_class())
            for name, kind in sorted(kinds.items(), key=lambda item: item[1].rank)
        }

    def findings(
        self, job: Job, usage: Usage | None = None, timelines: Mapping[str, Timeline] | None = None
    ) -> tuple[Finding, ...]:
        """The gravest first."""
        run = Evidence(job, usage, timelines or {}, self.activity)
        found: list[Finding] = []
        for rule in self.by_name.values():
            if run.sampled or not rule.needs_samples:
                if not any(finding.code in rule.superseded_by for finding in found):
                    found += rule.findings(run)
        return tuple(sorted(found, key=lambda finding: -finding.severity))
