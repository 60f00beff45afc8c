"""Ways of using a file system that slow the job, or everyone."""

from collections.abc import Iterator

import numpy as np

from racktel.config.settings import Settings, setting
from racktel.jobs.analysis.findings.evidence import (
    Evidence,
    first_hosts,
)
from racktel.jobs.analysis.findings.rule import FindingRule
from racktel.jobs.model import Finding, Severity, Timeline
from racktel.jobs.signals.io import DAOS_SIZES
from racktel.jobs.stretches import where
from racktel.jobs.units import number, size

_TINY_SIZES = DAOS_SIZES[: DAOS_SIZES.index("4KB") + 1]
_LASTING_SECONDS = 600


class MetadataStormSettings(Settings):
    mean: float = setting("Calls a second on one node, over the run.", default=1000)
    peak: float = setting("Or at any moment.", default=10_000)


class MetadataStorm(FindingRule[MetadataStormSettings]):
    """A node made calls such as open and stat at a great rate."""

    rank = 60

    def findings(self, run: Evidence) -> Iterator[Finding]:
        limits = self.settings
        means, peaks = run.usage.means["metadata"], run.usage.peaks["metadata"]
        spans = run.usage.spans["metadata"]
        # A mean over a glimpse of the run may be of its start-up alone.
        lasting = {h for h in means if spans[h] >= min(run.seconds / 2, _LASTING_SECONDS)}
        if hosts := sorted(
            h
            for h in means
            if peaks[h] >= limits.peak or (h in lasting and means[h] >= limits.mean)
        ):
            worst = max(hosts, key=peaks.__getitem__)
            since, until = _when_highest(run.timelines.get("metadata"), worst)
            yield Finding(
                "metadata_storm",
                Severity.WARNING,
                "The job flooded the file system with metadata calls",
                f"It made {number(sum(means.values()))} calls a second such as open and stat on "
                f"average, with a peak of {number(peaks[worst])} a second on {worst} alone.",
                "Keep files open, use fewer and larger files, and put scratch files and software "
                "environments on the node's own disk. This slows everyone's jobs.",
                "metadata",
                first_hosts(hosts),
                since,
                until,
            )


def _when_highest(timeline: Timeline | None, host: str) -> tuple[float | None, float | None]:
    if not timeline:
        return None, None
    rates = np.nan_to_num(timeline.values[timeline.hosts.index(host)])
    high = where(rates >= rates.max() / 2, np.append(timeline.start, timeline.times))
    return high[0][0], high[-1][1]


class TinyIoSettings(Settings):
    least_count: int = setting(
        "Of tiny DAOS transfers; Lustre needs ten times as many.", default=1000
    )
    least_rate: float = setting("Likewise, a second.", default=10)
    share: float = setting("Of all DAOS transfers.", default=0.75)


class TinyIo(FindingRule[TinyIoSettings]):
    """Most transfers were of 4 KiB or less."""

    rank = 70

    def findings(self, run: Evidence) -> Iterator[Finding]:
        limits = self.settings
        usage = run.usage
        enough = max(limits.least_count, limits.least_rate * run.seconds)
        count = sum(row.count for row in run.job.daos_io)
        tiny = sum(row.count for row in run.job.daos_io if row.size in _TINY_SIZES)
        calls = usage.totals.get("lustre_transfers", 0)
        if tiny >= enough and tiny >= limits.share * count:
            signal = max(("daos_read", "daos_write"), key=lambda name: usage.totals.get(name, 0))
            evidence = f"{tiny / count:.0%} of {count:,} DAOS transfers were 4 KiB or smaller."
        elif calls >= 10 * enough and usage.totals.get("lustre", np.inf) <= 4096 * calls:
            signal, mean = "lustre", size(usage.totals["lustre"] / calls)
            evidence = f"{calls:,.0f} Lustre reads and writes moved {mean} each on average."
        else:
            return
        advice = "Gather data into transfers of 1 MiB or more, by buffering or collective I/O."
        yield Finding("tiny_io", Severity.WARNING, "Most I/O was tiny", evidence, advice, signal)
