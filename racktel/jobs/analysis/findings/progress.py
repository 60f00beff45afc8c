"""Work that stopped, or that some nodes had less of."""

from collections.abc import Iterable, Iterator
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from racktel.config.settings import Duration, Settings, setting
from racktel.jobs.analysis.findings.evidence import (
    HIDDEN_IO,
    IO_SIGNALS,
    NETWORK_SIGNALS,
    Evidence,
    first_hosts,
    named_hosts,
)
from racktel.jobs.analysis.findings.rule import FindingRule
from racktel.jobs.analysis.usage import MIB
from racktel.jobs.model import Finding, Severity, Timeline
from racktel.jobs.stretches import Floats, rows_of
from racktel.jobs.units import duration, moment, number

_A_BUSY_CORE = 0.8
_NEW_PHASE = 1.5  # times the CPU use that went with the work on the GPUs


class StallSettings(Settings):
    least_cores: float = setting(
        "A job that never kept this many busy on a node cannot stall.", default=0.25
    )
    least_gpu_percent: float = setting("Likewise for one that uses GPUs.", default=10)
    working_share: float = setting(
        "From this share of its highest level, it is working.", default=0.5
    )
    quiet_share: float = setting("Under this share, it is quiet.", default=0.1)
    final_share: float = setting(
        "Quiet for this share of the run, up to its end, is a stall.", default=0.1
    )
    passing_share: float = setting("So is this share, if it then recovers.", default=0.25)
    final_time: Duration = setting(
        "In a long run, so is this time up to its end.", default=Duration(1800)
    )
    passing_time: Duration = setting("Or this, if it then recovers.", default=Duration(3600))
    shortest: Duration = setting("No stall is shorter than this.", default=Duration(120))
    hidden_io_factor: float = setting(
        "Where a shared node hides its I/O, it must be quiet this many times as long.", default=1.5
    )


class Stall(FindingRule[StallSettings]):
    """The whole job stopped working, or else some nodes did while others went on."""

    rank = 40
    superseded_by = frozenset({"node_failed"})

    def findings(self, run: Evidence) -> Iterator[Finding]:
        limits = self.settings
        name, least = (
            ("gpu", limits.least_gpu_percent) if run.gpu_hosts else ("cpu", limits.least_cores)
        )
        timeline = run.timelines.get(name)
        if not timeline or len(timeline.times) < 4:
            return
        found = [*self._quiet_stretch(run, timeline, np.ones(len(timeline.hosts), bool), least)]
        highest = np.nan_to_num(timeline.values).max(axis=1)
        stopped = (timeline.values[:, -2:].max(axis=1) < limits.quiet_share * highest) & (
            highest >= least
        )
        if found or not stopped.any():
            yield from found
        else:
            yield from self._quiet_stretch(run, timeline, stopped, least)

    def _quiet_stretch(
        self, run: Evidence, timeline: Timeline, rows: NDArray[np.bool_], least: float
    ) -> Iterator[Finding]:
        """Work, then a long stretch of next to none, in those `rows` of the timeline."""
        limits, hosts = self.settings, [*compress(timeline.hosts, rows)]
        name, values = timeline.signal.name, _over_hosts(timeline.values[rows])
        level = float(np.nan_to_num(np.minimum(values[1:], values[:-1])).max())
        working, quiet = values >= limits.working_share * level, values < limits.quiet_share * level
        cores = _highest(run, "cpu", hosts, len(values))
        quiet &= ~_moves_data(run, hosts, len(values))
        if name == "gpu" and (usual := cores[working & np.isfinite(cores)]).size:
            quiet &= ~(cores >= max(_NEW_PHASE * usual.mean(), usual.mean() + 1))
        # Time with no readings neither counts towards a stall nor interrupts one.
        edges, seen = np.append(timeline.start, timeline.times), np.flatnonzero(np.isfinite(values))
        values, working, widths = values[seen], working[seen], np.diff(edges)[seen]

        def factor(first: int, end: int) -> float:
            is_hidden = run.may_hide_io(hosts, edges[seen[first]], edges[seen[end - 1] + 1])
            return limits.hidden_io_factor if is_hidden else 1

        stretches = [
            (float(widths[first:end].sum()), first, end)
            for first, end in rows_of(quiet[seen])
            if working[:first].sum() >= 2
        ]
        stretches = [
            (length, first, end)
            for length, first, end in stretches
            if length >= self._long_enough(run, final=end == len(values)) * factor(first, end)
        ]
        if level < least or not stretches:
            return
        length, first, end = max(stretches, key=lambda one: (one[2] == len(values), one))
        final = end == len(values)
        if end - first < 2 and length < limits.final_time:
            return
        since, until = float(edges[seen[first]]), float(edges[seen[end - 1] + 1])
        before, unit = values[:first][working[:first]].mean(), timeline.signal.unit
        evidence = (
            f"{duration(since - edges[0])} after the start, at {moment(since)}, {name.upper()} use "
            f"fell from {number(before)} to {values[first:end].mean():.2f} {unit} a node and "
            f"stayed there for {duration(length)}{'' if final else ', then recovered'}."
        )
        doubt = HIDDEN_IO * run.may_hide_io(hosts, since, until)
        if name == "cpu" and np.median(cores[seen[first:end]]) >= _A_BUSY_CORE:
            doubt = " A core or more stayed busy, so this may be a serial part of the program."
        if not rows.all():
            title = f"{len(hosts):,} of {len(rows):,} nodes {'may have ' * bool(doubt)}stalled"
            evidence = f"On {named_hosts(hosts)}, {evidence}"
        elif doubt:
            title = "The job may have stalled"
        else:
            title = "The job has stalled" if final and run.job.running else "The job stalled"
        yield Finding(
            "stall",
            Severity.CRITICAL if final and rows.all() and not doubt else Severity.WARNING,
            title,
            evidence + doubt,
            "Look in its output at that time for a crashed task, a deadlock or a hung file "
            "system." + " If it is stuck, cancel it." * (final and run.job.running),
            name,
            first_hosts(hosts),
            since,
            until,
        )

    def _long_enough(self, run: Evidence, final: bool) -> float:
        limits = self.settings
        if final:
            return max(min(limits.final_share * run.seconds, limits.final_time), limits.shortest)
        return max(min(limits.passing_share * run.seconds, limits.passing_time), limits.shortest)


class ImbalanceSettings(Settings):
    behind_share: float = setting(
        "A node is behind under this share of the busiest one's load.", default=0.7
    )
    least_gap: float = setting(
        "The smallest difference that counts, in cores or a node's GPUs.", default=0.25
    )


class Imbalance(FindingRule[ImbalanceSettings]):
    """Some working nodes did much less than the busiest."""

    rank = 50
    superseded_by = frozenset({"node_failed"})

    def findings(self, run: Evidence) -> Iterator[Finding]:
        limits = self.settings
        name, unit, scale = ("gpu", "% of its GPUs", 100) if run.gpu_hosts else ("cpu", " cores", 1)
        seen = run.means(name)
        # More I/O excuses a node for computing less, but may also come of having the most work.
        io_ranks = run.io_ranks - {max(seen, key=seen.__getitem__, default="")}
        explained = io_ranks | run.hosts_named("straggler")
        working = set(run.gpu_hosts or run.busy) - explained
        loads = {host: seen[host] for host in sorted(working) if host in seen}
        # Nodes may be given different numbers of cores, so compare the shares used.
        known = name == "cpu" and all(host in run.usage.cpus for host in loads)
        shares = {h: load / (run.usage.cpus[h] if known else 1) for h, load in loads.items()}
        if len(shares) < 2 or run.is_brief:
            return
        most, least = max(shares, key=shares.__getitem__), min(shares, key=shares.__getitem__)
        behind = [
            host for host, share in shares.items() if share < limits.behind_share * shares[most]
        ]
        if behind and loads[most] - loads[least] >= limits.least_gap:
            yield Finding(
                "imbalance",
                Severity.WARNING,
                "The work is spread unevenly over the nodes",
                f"{most} used {number(loads[most] * scale)}{unit} on average and {least} only "
                f"{number(loads[least] * scale)}; {len(behind):,} of {len(shares):,} working "
                f"nodes did under {limits.behind_share:.0%} of the busiest one's work.",
                "Give each node the same number of tasks and a like share of the data.",
                name,
                first_hosts(behind),
            )


def _highest(run: Evidence, signal: str, hosts: Iterable[str], steps: int) -> Floats:
    """At each step, among those hosts; NaN where none has a reading."""
    found = np.full(steps, np.nan)
    if timeline := run.timelines.get(signal):
        chosen = set(hosts)
        if (rows := timeline.values[[host in chosen for host in timeline.hosts]]).size:
            found[:] = np.fmax.reduce(rows, axis=0)
    return found


def _moves_data(run: Evidence, hosts: list[str], steps: int) -> NDArray[np.bool_]:
    """When those hosts use the network, or any node uses files, for which the others may wait."""
    every, limits = run.usage.hosts, run.activity
    busy = _highest(run, "metadata", every, steps) >= limits.busy_metadata
    for signals, where in (IO_SIGNALS, [*every]), (NETWORK_SIGNALS, hosts):
        for signal in signals:
            busy |= _highest(run, signal, where, steps) >= limits.busy_io / MIB
    return busy


def _over_hosts(values: NDArray[np.float32]) -> Floats:
    """The mean of the hosts that have a reading; NaN where none has."""
    known = np.isfinite(values).sum(axis=0)
    total = np.nansum(values, axis=0, dtype=np.float64)
    mean: Floats = total / np.where(known > 0, known, np.nan)
    return mean
