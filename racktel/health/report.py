"""Findings as one screen of text, or as JSON for a support ticket."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from racktel import __version__
from racktel.health.results import CheckResult, HealthLevel, listing
from racktel.model.resource import local_host_name

_ALIKE = 5  # findings of one check and state that are shown one by one


def is_healthy(findings: Sequence[CheckResult]) -> bool:
    return all(one.severity < HealthLevel.WARNING for one in findings)


def as_json(findings: Sequence[CheckResult]) -> str:
    document = {
        "version": 1,
        "racktel": __version__,
        "host": local_host_name(),
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "healthy": is_healthy(findings),
        "findings": [vars(one) | {"severity": one.severity.name.lower()} for one in findings],
    }
    return json.dumps(document, indent=2)


def as_text(findings: Sequence[CheckResult], everything: bool = False) -> str:
    # Findings quote what commands and devices said, which must not steer the terminal.
    lines = _lines(findings, len(findings) if everything else _ALIKE)
    return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)


def _lines(findings: Sequence[CheckResult], most: int) -> Iterator[str]:
    counts = Counter(one.severity for one in findings)
    tally = ", ".join(f"{counts[one]} {one.name.lower()}" for one in sorted(counts, reverse=True))
    yield f"{local_host_name()} is {'healthy' if is_healthy(findings) else 'NOT healthy'}: {tally}"
    yield ""
    groups: dict[tuple[HealthLevel, str, str], list[CheckResult]] = {}
    for one in findings:
        groups.setdefault((one.severity, one.check, one.state), []).append(one)
    for (severity, check, state), alike in groups.items():
        for one in alike[:most]:
            yield f"{severity.name:<9}{f'{check} {one.subject}'.strip()}: {state}. {one.seen}"
            yield from (f"{'':<9}  cause? {cause}" for cause in one.causes)
            if one.next:
                yield f"{'':<9}  next:  {one.next}"
        if rest := [one.subject for one in alike[most:]]:
            yield f"{severity.name:<9}{check}: {state} too: {listing(rest)} (--all shows them)"
