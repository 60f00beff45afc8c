"""Memory that was nearly full, or on its way there."""

from collections.abc import Iterator

import numpy as np

from racktel.config.settings import ByteSize, Settings, setting
from racktel.jobs.analysis.findings.evidence import (
    Evidence,
    first_hosts,
)
from racktel.jobs.analysis.findings.rule import FindingRule
from racktel.jobs.analysis.usage import GIB, MIB
from racktel.jobs.model import Finding, Severity
from racktel.jobs.units import duration, size

_AT_THE_LIMIT = 0.98


class MemoryLimitSettings(Settings):
    share: float = setting("Of the limit.", default=0.9)


class MemoryLimit(FindingRule[MemoryLimitSettings]):
    """A node came close to the job's limit."""

    rank = 90

    def findings(self, run: Evidence) -> Iterator[Finding]:
        limits, peaks = run.usage.memory_limits, run.usage.peaks["memory_peak"]
        shares = {host: peak / limits[host] for host, peak in peaks.items() if host in limits}
        if near := sorted(host for host, share in shares.items() if share >= self.settings.share):
            worst = max(near, key=shares.__getitem__)
            risk = "a little more would get the job killed"
            if shares[worst] >= _AT_THE_LIMIT:
                risk = "at the limit the kernel kills a task, and may have done so here"
            yield Finding(
                "memory_limit",
                Severity.WARNING,
                "Memory came close to its limit",
                f"{worst} reached {size(peaks[worst])} of {size(limits[worst])} "
                f"({shares[worst]:.0%}).",
                f"Ask for more memory or use more nodes: {risk}.",
                "memory",
                first_hosts(near),
            )


class MemoryGrowthSettings(Settings):
    share_of_use: float = setting("The least growth, as a share of what it reached.", default=0.2)
    share_of_limit: float = setting("The least growth, as a share of the limit.", default=0.02)
    least: ByteSize = setting("The least growth.", default=ByteSize(16 * MIB))


class MemoryGrowth(FindingRule[MemoryGrowthSettings]):
    """Memory rose through every quarter of the run."""

    rank = 100

    def findings(self, run: Evidence) -> Iterator[Finding]:
        timeline = run.timelines.get("memory")
        if not timeline or len(timeline.times) < 6 or run.is_brief:
            return
        # The start is left out for the program to load its data, the very end to free it.
        steady = slice(len(timeline.times) // 5, -1)
        times, values = timeline.times[steady], timeline.values[:, steady].astype(np.float64) * GIB
        if times[-1] - times[0] < run.seconds / 2:  # its samples are nearly all of its start
            return
        quarters = np.linspace(0, len(times) - 1, min(5, len(times))).round().astype(int)
        steps = np.diff(values[:, quarters], axis=1)
        growth = steps.sum(axis=1)
        limits = np.array([run.usage.memory_limits.get(host, 0.0) for host in timeline.hosts])
        wanted = self.settings
        enough = np.maximum(wanted.share_of_use * values[:, -1], wanted.share_of_limit * limits)
        enough = np.maximum(enough, wanted.least)
        growing = np.flatnonzero((growth >= enough) & (steps.min(axis=1) >= growth / 10))
        if not len(growing):
            return
        worst = growing[growth[growing].argmax()]
        elapsed, left = times[-1] - times[0], limits[worst] - values[worst, -1]
        evidence = (
            f"On {timeline.hosts[worst]} it rose from {size(values[worst, 0])} to "
            f"{size(values[worst, -1])} in {duration(elapsed)} without levelling off."
        )
        if run.job.running and left > 0:
            until_full = duration(left / growth[worst] * elapsed)
            evidence += f" At that rate it reaches {size(limits[worst])} in {until_full}."
        yield Finding(
            "memory_growth",
            Severity.WARNING,
            "Memory grew steadily",
            evidence,
            "Look for a leak, or for results that are kept in memory instead of being written.",
            "memory",
            first_hosts(timeline.hosts[index] for index in growing),
        )
