"""The rules in force as YAML that can be edited, and what new ones would change."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields

from racktel.config.bind import field_types
from racktel.config.settings import ByteSize, Duration, Settings
from racktel.jobs.analysis.findings.rule import Rules
from racktel.jobs.model import Job
from racktel.jobs.units import counted


def thresholds(rules: Rules) -> Iterator[str]:
    yield "activity:"
    yield from _settings(rules.activity, "  ")
    yield "nodes:"
    yield from _settings(rules.site.nodes, "  ")
    yield "intervals:"
    yield from _settings(rules.site.intervals, "  ")
    yield "findings:"
    for name, rule in rules.by_name.items():
        first, *others = rule.codes or [name]
        lines = [*_settings(rule.settings, " " * 6)]
        yield f"  {first}:"
        if lines:
            yield "    thresholds:" + f"  # also of {', '.join(others)}" * bool(others)
        yield from lines
        yield from (f"  {code}:" for code in others)


def _settings(settings: Settings, indent: str) -> Iterator[str]:
    for field in fields(settings):
        value, kind = getattr(settings, field.name), field_types(type(settings))[field.name]
        if kind in (Duration, Duration | None) and value is not None:
            text = f"{value:.10g}s"
        elif kind is ByteSize and not value % 2**20:
            text = f"{value // 2**20}MiB"
        else:
            text = json.dumps(value, default=vars)
        yield f"{indent}{field.name}: {text}  # {field.metadata.get('doc', '')}"


def applications(rules: Rules) -> Iterator[str]:
    yield "applications:"
    for name, (executables, job_names) in rules.site.applications.table.items():
        row = {"executables": executables, "job_names": job_names}
        yield f"  {json.dumps(name)}: {json.dumps(row)}"


class Changes:
    """Tells how each job differs, and adds that up."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def line(self, old: Job, new: Job) -> str:
        differences = [*_differences(old, new)] or ["other figures"]
        self._counts.update(set(differences))
        return f"{new.id} {new.user or '-'}: {', '.join(differences)}"

    def totals(self) -> Iterator[str]:
        for what, count in self._counts.most_common():
            yield f"{counted(count, 'job'):>14}  {what}"


def _differences(old: Job, new: Job) -> Iterator[str]:
    before, after = ({one.code: one for one in job.findings} for job in (old, new))
    yield from (f"-{code}" for code in before if code not in after)
    for code, finding in after.items():
        severity = finding.severity.name.lower()
        if code not in before:
            yield f"+{code} ({severity})"
        elif before[code].severity != finding.severity:
            yield f"{code} {before[code].severity.name.lower()} -> {severity}"
        elif before[code] != finding:
            yield f"{code} reworded"
    if not (before or after) and old.verdict != new.verdict:
        yield f"{old.verdict} -> {new.verdict}"
    if old.application != new.application:
        yield f"application {old.application or 'unknown'} -> {new.application or 'unknown'}"
