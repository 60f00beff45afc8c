"""What a site makes of findings: its own wording and severities, its exceptions, its own kinds."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Literal

from racktel.config.settings import Settings, setting
from racktel.jobs.advice.settings import AdviceSettings
from racktel.jobs.analysis.applications import Applications
from racktel.jobs.analysis.conditions import FigureCondition
from racktel.jobs.intervals import IntervalSettings
from racktel.jobs.model import Finding, Job, Severity
from racktel.jobs.nodes.model import NodeSettings

_LONGEST_TEXT = 2000
_LINK = re.compile(r"https?://[^\s<>\"']+")


class JobChoice(Settings):
    """Each is a list of names, or of patterns as in the shell."""

    queues: list[str] = setting("Slurm's partitions.", default=[])
    accounts: list[str] = setting("Accounts.", default=[])
    users: list[str] = setting("Users.", default=[])
    clusters: list[str] = setting("Clusters, in any letter case.", default=[])
    applications: list[str] = setting("Applications, in any letter case.", default=[])
    states: list[str] = setting("Such as COMPLETED or RUNNING.", default=[])

    def matches(self, job: Job) -> Iterator[bool]:
        """For each list that is given, whether the job is on it."""
        for text, patterns in (
            (job.queue, self.queues),
            (job.account, self.accounts),
            (job.user, self.users),
            (job.cluster.lower(), [one.lower() for one in self.clusters]),
            (job.application.lower(), [one.lower() for one in self.applications]),
            (job.state, [one.upper() for one in self.states]),
        ):
            if patterns:
                yield any(fnmatchcase(text, pattern) for pattern in patterns)


class FindingSettings(Settings):
    enabled: bool = setting("False switches it off for all jobs.", default=True)
    severity: Literal["note", "warning", "critical"] | None = setting("Its gravity.", default=None)
    title: str = setting("Its heading.", default="")
    advice: str = setting("What the user should do.", default="")
    link: str = setting("A page of the site's that says more.", default="")
    except_: JobChoice | None = setting("Off for jobs on any of these lists.", default=None)
    only: JobChoice | None = setting("On only for jobs on all of these lists.", default=None)

    def check(self) -> None:
        if max(map(len, (self.title, self.advice, self.link))) > _LONGEST_TEXT:
            raise ValueError(f"a text has at most {_LONGEST_TEXT:,} characters")
        if self.link and not (
            _LINK.fullmatch(self.link.strip()) and self.link.strip().isprintable()
        ):
            raise ValueError("`link` must be an address that begins with https:// or http://")

    def covers(self, job: Job) -> bool:
        return (
            self.enabled
            and not (self.except_ and any(self.except_.matches(job)))
            and (not self.only or all(self.only.matches(job)))
        )

    def reworded(self, finding: Finding, at_most_a_note: bool) -> Finding:
        severity = Severity[self.severity.upper()] if self.severity else finding.severity
        return replace(
            finding,
            severity=Severity.NOTE if at_most_a_note else severity,
            title=" ".join(self.title.split()) or finding.title,
            advice=" ".join(self.advice.split()) or finding.advice,
            link=self.link.strip(),
        )


@dataclass(frozen=True)
class SiteRules:
    findings: Mapping[str, FindingSettings] = field(default_factory=dict)  # by code
    conditions: Mapping[str, Sequence[FigureCondition]] = field(
        default_factory=dict
    )  # of its own codes
    applications: Applications = field(default_factory=Applications)
    advice: AdviceSettings = field(default_factory=AdviceSettings)
    nodes: NodeSettings = field(default_factory=NodeSettings)
    intervals: IntervalSettings = field(default_factory=IntervalSettings)

    def adjusted(self, job: Job, is_brief: bool, blaming: Container[str]) -> Iterator[Finding]:
        """Its findings as the site wants them. A brief job is blamed in notes at most."""
        for finding in job.findings:
            if (wanted := self.findings.get(finding.code)) is None:
                yield finding
            elif wanted.covers(job):
                yield wanted.reworded(finding, is_brief and finding.code in blaming)
        if job.start is None or (is_brief and job.end is None):
            return
        for code, conditions in self.conditions.items():
            if all(one.holds(job) for one in conditions) and self.findings[code].covers(job):
                evidence = "; ".join(dict.fromkeys(one.evidence(job) for one in conditions))
                until = job.end or job.last_seen
                title = code.replace("_", " ").capitalize()
                own = Finding(
                    code, Severity.WARNING, title, f"{evidence}.", "", "", (), job.start, until
                )
                yield self.findings[code].reworded(own, False)
