"""What a rule is, and the set of them that a site applies."""

import logging
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from racktel.config.settings import Configurable, Settings
from racktel.errors import describe
from racktel.jobs.analysis.findings.evidence import (
    UNEVENTFUL,
    ActivitySettings,
    Circumstances,
    Evidence,
)
from racktel.jobs.model import Finding, Job, Severity, Timeline
from racktel.system import registry

if TYPE_CHECKING:
    from racktel.jobs.analysis.site import SiteRules
    from racktel.jobs.analysis.usage import Usage

S = TypeVar("S", bound=Settings)
_log = logging.getLogger("racktel.findings")


class FindingRule(Configurable[S]):
    """Looks for one kind of trouble. Its settings are its thresholds; it keeps nothing else."""

    rank: ClassVar[int] = 1000  # among findings of one severity, the lowest is shown first
    codes: ClassVar[tuple[str, ...]] = ()  # of its findings, unless that is its entry point's name
    needs_samples: ClassVar[bool] = True
    # It judges the program, and so leaves a job alone that may only be starting up.
    blames: ClassVar[bool] = True
    # Codes, from rules of a lower rank, that explain the same thing better.
    superseded_by: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, settings: S) -> None:
        self.settings = settings

    def findings(self, run: Evidence) -> Iterable[Finding]:
        raise NotImplementedError


def installed_rules() -> dict[str, type[FindingRule[Any]]]:
    return {name: registry.load("findings", name) for name in registry.names("findings")}


class Rules:
    """Every installed rule. `settings` are by entry point name; the others keep their defaults."""

    def __init__(
        self,
        settings: Mapping[str, Settings] | None = None,
        activity: ActivitySettings | None = None,
        site: "SiteRules | None" = None,
    ) -> None:
        from racktel.jobs.analysis.site import SiteRules  # it loads plugins' signals

        self.activity, self.site = activity or ActivitySettings(), site or SiteRules()
        self.text = ""  # of the site's file, if they come from one
        kinds = installed_rules()
        self._blaming = {c for n, k in kinds.items() if k.blames for c in k.codes or [n]}
        self.by_name: dict[str, FindingRule[Any]] = {
            name: kind((settings or {}).get(name) or kind.settings_class())
            for name, kind in sorted(kinds.items(), key=lambda item: item[1].rank)
        }
        self._without_samples = [rule for rule in self.by_name.values() if not rule.needs_samples]
        self._failed: set[FindingRule[Any]] = set()

    def _apply(self, rule: FindingRule[Any], run: Evidence) -> list[Finding]:
        """A plugin's mistake costs only its own findings, not every job's summary."""
        try:
            return [*rule.findings(run)]
        except Exception as error:
            kind = type(rule)
            if kind.__module__.startswith("racktel."):
                raise
            if rule not in self._failed:
                self._failed.add(rule)
                _log.warning(
                    "the rule %s.%s failed on job %s, and is left out wherever it fails: %s",
                    *(kind.__module__, kind.__name__, run.job.id, describe(error)),
                )
            return []

    def findings(
        self,
        job: Job,
        usage: "Usage | None" = None,
        timelines: Mapping[str, Timeline] | None = None,
        is_silent: bool = False,
        requested_cpus: int | None = None,
        circumstances: Circumstances = UNEVENTFUL,
    ) -> tuple[Finding, ...]:
        """The gravest first."""
        run = Evidence(
            job, usage, timelines or {}, self.activity, is_silent, requested_cpus, circumstances
        )
        for rule in self.by_name.values() if usage else self._without_samples:
            if any(finding.code in rule.superseded_by for finding in run.found):
                continue
            if not (usage and rule.blames):
                run.found += self._apply(rule, run)
            elif not run.is_too_young:
                run.found += [_softened(one, run) for one in self._apply(rule, run)]
        return _gravest_first(_timed(finding, job) for finding in _unexplained(run.found))

    def renewed(self, job: Job, doubted: Container[str] = ()) -> tuple[Finding, ...]:
        """For a run whose samples are gone: its findings, and what its record adds to them.

        One whose code is `doubted` stands only if the record bears it out.
        """
        if lost := {finding.code for finding in job.findings if finding.code in doubted}:
            kept = (one for one in job.findings if one.code not in lost)
            again = (one for one in self.findings(job) if one.code in lost)
            job = replace(job, findings=(*kept, *again))
        known = {finding.code for finding in job.findings}
        run = Evidence(job, None, {}, self.activity)
        for rule in self._without_samples:
            if not rule.blames:
                run.found += [one for one in self._apply(rule, run) if one.code not in known]
        return _gravest_first(_unexplained((*run.found, *job.findings)))

    def finished(self, job: Job) -> Job:
        """The last step: with its application, and its findings as the site wants them."""
        job = unadjusted(job)
        if (name := self.site.applications.name(job.executables, job.name)) != job.application:
            job = replace(job, application=name)
        if not self.site.findings:
            return job
        is_brief = (job.runtime or 0) < self.activity.shortest_running
        findings = _gravest_first(self.site.adjusted(job, is_brief, self._blaming))
        if findings == job.findings:
            return job
        return replace(job, findings=findings, standard_findings=job.findings)


def unadjusted(job: Job) -> Job:
    """With the findings that it had before the site's rules, so that those can be changed."""
    if job.standard_findings is None:
        return job
    return replace(job, findings=job.standard_findings, standard_findings=None)


def _unexplained(findings: Sequence[Finding]) -> Iterator[Finding]:
    """Without those whose place another takes."""
    explained = {code for finding in findings for code in finding.explains}
    return (finding for finding in findings if finding.code not in explained)


def _softened(finding: Finding, run: Evidence) -> Finding:
    return replace(finding, severity=Severity.NOTE) if run.is_brief else finding


def _timed(finding: Finding, job: Job) -> Finding:
    """One that names no time is about the whole run."""
    if finding.since is not None:
        return finding
    return replace(finding, since=job.start, until=job.end or job.last_seen)


def _gravest_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: -finding.severity))
