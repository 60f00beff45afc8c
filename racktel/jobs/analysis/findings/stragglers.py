"""A few nodes that fell behind many others which agree with each other."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from racktel.config.settings import Duration, Settings, setting
from racktel.jobs.analysis.findings.evidence import Evidence, first_hosts, named_hosts
from racktel.jobs.analysis.findings.rule import FindingRule
from racktel.jobs.model import Finding, Severity, Timeline
from racktel.jobs.stretches import Floats, rows_of
from racktel.jobs.units import counted, duration, moment

_WORDS = {"cpu": "CPU use", "gpu": "GPU use", "flops": "floating-point rate", "frequency": "clock"}
_DEVIATIONS = 1.4826  # standard deviations in a median absolute deviation
_WORKING_SHARE = 0.3  # of their highest level; below it the others are not a yardstick


class StragglerSettings(Settings):
    least_nodes: int = setting("Fewer cannot tell which of them is the odd one.", default=4)
    most_share: float = setting("If more of the nodes are behind, it is imbalance.", default=0.25)
    behind_share: float = setting(
        "A node is behind under this share of the others' median.", default=0.85
    )
    deviations: float = setting(
        "And by this many times what the others differ among themselves.", default=4
    )
    least_lost: Duration = setting(
        "The work that a passing drop must cost the node.", default=Duration(300)
    )


class _Lag(NamedTuple):
    speed: float  # as a share of the others'
    since: float
    until: float
    is_lasting: bool

    @property
    def lost(self) -> float:
        return (1 - self.speed) * (self.until - self.since)


class Straggler(FindingRule[StragglerSettings]):
    """A node was much slower than the job's others, throughout or for a while."""

    rank = 45

    def findings(self, run: Evidence) -> Iterator[Finding]:
        for name in ("gpu" if run.gpu_hosts else "cpu", "flops", "frequency"):
            if (timeline := run.timelines.get(name)) and (lags := self._lags(run, timeline)):
                yield _finding(timeline, lags)
                return

    def _lags(self, run: Evidence, timeline: Timeline) -> dict[str, _Lag]:
        limits, name = self.settings, timeline.signal.name
        working = run.gpu_hosts if name == "gpu" else run.busy
        rows = [row for row, host in enumerate(timeline.hosts) if host in working]
        if len(rows) < limits.least_nodes:
            return {}
        hosts, values = [timeline.hosts[row] for row in rows], timeline.values[rows].astype(float)
        if name in ("cpu", "flops") and all(host in run.usage.cpus for host in hosts):
            values /= np.array([[run.usage.cpus[host]] for host in hosts])
        usual = _median(values)
        speeds = values / np.where(
            usual > _WORKING_SHARE * np.nan_to_num(usual).max(), usual, np.nan
        )
        edges = np.append(timeline.start, timeline.times)
        lags = dict(self._lasting(speeds, edges))
        lags = dict(self._passing(speeds, edges)) | lags
        explained = run.hosts_named("stall") | run.io_ranks
        found = {hosts[row]: lag for row, lag in lags.items() if hosts[row] not in explained}
        return found if len(found) <= limits.most_share * len(hosts) else {}

    def _lasting(self, speeds: Floats, edges: Floats) -> Iterator[tuple[int, _Lag]]:
        limits = self.settings
        seconds = np.isfinite(speeds) * np.diff(edges)
        seen = seconds.sum(axis=1)
        means = np.nansum(speeds * seconds, axis=1) / np.where(
            seen > 0.5 * seen.max(), seen, np.nan
        )
        spread = _DEVIATIONS * _median(np.abs(means - 1)[:, None])[0]
        for row in np.flatnonzero(means < min(limits.behind_share, 1 - limits.deviations * spread)):
            if seconds[row][speeds[row] < (1 + means[row]) / 2].sum() > 0.7 * seen[row]:
                yield int(row), _Lag(float(means[row]), float(edges[0]), float(edges[-1]), True)

    def _passing(self, speeds: Floats, edges: Floats) -> Iterator[tuple[int, _Lag]]:
        limits, widths = self.settings, np.diff(edges)
        spread = _DEVIATIONS * _median(np.abs(speeds - 1).T).reshape(-1)
        noise = limits.deviations * _median(spread[:, None])[0]
        # A short, deep drop shows as a shallow one in the wide steps of a long job's timeline.
        depth = np.minimum(1 - limits.behind_share, limits.least_lost / widths)
        behind = speeds < 1 - np.maximum(depth, 1.5 * noise)
        behind &= behind.sum(axis=0) <= limits.most_share * len(speeds)
        # Its first and last steps may hold only a little of it.
        touched = behind | (speeds < 1 - np.maximum(depth / 2, noise))
        for row in np.flatnonzero(behind.any(axis=1)):
            drops = (
                _Lag(
                    float(np.average(speeds[row, first:end], weights=widths[first:end])),
                    float(edges[first]),
                    float(edges[end]),
                    False,
                )
                for first, end in rows_of(touched[row])
                if behind[row, first:end].any()
            )
            worst = max(drops, key=lambda drop: drop.lost)
            if worst.lost >= limits.least_lost:
                yield int(row), worst


def _median(values: Floats) -> Floats:
    """Of each column's readings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a column with none
        found: Floats = np.nanmedian(values, axis=0)
    return found


def _finding(timeline: Timeline, lags: dict[str, _Lag]) -> Finding:
    host = max(sorted(lags), key=lambda host: lags[host].lost)
    lag, name = lags[host], timeline.signal.name
    when = "throughout" if lag.is_lasting else f"for {duration(lag.until - lag.since)}"
    others = f" {named_hosts(lags.keys() - {host})} fell behind too." if len(lags) > 1 else ""
    return Finding(
        "straggler",
        Severity.WARNING,
        f"{len(lags):,} of {counted(len(timeline.hosts), 'node')} fell behind the others",
        f"On {host}, the {_WORDS[name]} was {lag.speed:.0%} of the other nodes' {when}, from "
        f"{moment(lag.since)} to {moment(lag.until)}.{others}",
        "A parallel job goes at the pace of its slowest node. Unless that node has another role "
        "in the program, tell the administrators, and run with --exclude meanwhile.",
        name,
        first_hosts(lags),
        lag.since,
        lag.until,
    )
