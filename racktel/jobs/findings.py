"""What went wrong in a job, in plain words. docs/jobs.md lists the thresholds."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from racktel.jobs.model import Finding, Job, Severity, Timeline
from racktel.jobs.names import host_order, nodelist_of
from racktel.jobs.quantities import DAOS_SIZES
from racktel.jobs.tracks import Floats
from racktel.jobs.units import counted, duration, number, size
from racktel.jobs.usage import GIB, MIB, Usage

_SHORTEST_SAMPLED = 5.0  # seconds; below it, start-up is all there is to see
_SHORTEST_ACCOUNTED = 300.0
_IDLE_GPU = 0.05
_BUSY_IO = 10 * MIB  # a second: a node that moves this much is waiting, not idle
_IO_SIGNALS = ("daos_read", "daos_write", "lustre", "disk")
_TINY_SIZES = DAOS_SIZES[: DAOS_SIZES.index("4KB") + 1]
_NAMED_HOSTS = 20


def findings(
    job: Job, usage: Usage | None = None, timelines: Mapping[str, Timeline] | None = None
) -> tuple[Finding, ...]:
    """The gravest first. Without `usage` there is only the accounting to go by."""
    found = [*_ending(job)]
    if usage and usage.last - usage.start >= _SHORTEST_SAMPLED:
        found += _Sampled(job, usage, timelines or {}).findings()
    elif (job.runtime or 0) >= _SHORTEST_ACCOUNTED and "cpu_efficiency" in job.metrics:
        if not job.gpus and job.state == "COMPLETED":  # sacct misses the CPU time of killed tasks
            found += _little_cpu(job.metrics["cpu_efficiency"] / 100 * (job.cpus or 0), job.cpus)
    return tuple(sorted(found, key=lambda finding: -finding.severity))


def _ending(job: Job) -> Iterator[Finding]:
    if job.state == "OUT_OF_MEMORY":
        limit = f" of {size(job.memory)}" if job.memory else ""
        yield Finding(
            "out_of_memory",
            Severity.CRITICAL,
            "The job ran out of memory",
            f"The scheduler ended it for passing its memory limit{limit}.",
            "Ask for more memory, or spread the work over more nodes.",
            "memory",
        )
    elif job.state == "TIMEOUT":
        limit = f" of {duration(job.time_limit)}" if job.time_limit else ""
        yield Finding(
            "timeout",
            Severity.WARNING,
            "The job ran out of time",
            f"The scheduler ended it at its time limit{limit}.",
            "Ask for more time, or write checkpoints so that the next job can carry on.",
        )


def _little_cpu(cores: float, cpus: float | None, where: str = "") -> Iterator[Finding]:
    if not cpus:
        return
    evidence = f"On average {cores:.2f} of {counted(round(cpus), 'core')} were busy{where}."
    if cpus >= 2 and 0.25 <= cores <= 1.15:
        yield Finding(
            "one_core",
            Severity.WARNING if cpus >= 4 else Severity.NOTE,
            f"Only one core of {cpus:.0f} was used",
            evidence,
            "If the program is serial, ask for one core. If it is parallel, check the number of "
            "threads or tasks (OMP_NUM_THREADS, srun -n) and their binding to cores.",
            "cpu",
        )
    elif cores < 0.25 * cpus:
        yield Finding(
            "low_cpu",
            Severity.NOTE,
            "Most of the CPU time went unused",
            evidence,
            "Ask for fewer cores, or find out what the program waits for.",
            "cpu",
        )


def _some(hosts: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(hosts), key=host_order)[:_NAMED_HOSTS])


def _named(hosts: Iterable[str]) -> str:
    every = set(hosts)
    more = len(every) - _NAMED_HOSTS
    return nodelist_of(_some(every)) + (f" and {more:,} more" if more > 0 else "")


def _over_hosts(values: NDArray[np.float32]) -> Floats:
    """The mean of the hosts that have a reading; NaN where none has."""
    known = np.isfinite(values).sum(axis=0)
    total = np.nansum(values, axis=0, dtype=np.float64)
    mean: Floats = total / np.where(known > 0, known, np.nan)
    return mean


class _Sampled:
    def __init__(self, job: Job, usage: Usage, timelines: Mapping[str, Timeline]) -> None:
        self.job, self.usage, self.timelines = job, usage, timelines
        self.cores = usage.means["cpu"]
        self.gpu_hosts = {host for (host, _), mean in usage.gpus.items() if mean >= _IDLE_GPU}
        self.idle = {host for host in self.cores if self._is_idle(host)}
        self.busy = {host: cores for host, cores in self.cores.items() if host not in self.idle}

    def findings(self) -> list[Finding]:
        found = [*self._idle_nodes(), *self._idle_gpus(), *self._stall(), *self._imbalance()]
        explained = any(finding.code in ("stall", "imbalance") for finding in found)
        found += [*self._metadata_storm(), *self._tiny_io()]
        if not explained:
            found += self._few_cores()
        return [*found, *self._memory_limit(), *self._memory_growth(), *self._heat()]

    def _does_io(self, host: str) -> bool:
        means = self.usage.means
        moved = sum(means[name].get(host, 0) for name in _IO_SIGNALS)
        return moved >= _BUSY_IO or means["metadata"].get(host, 0) >= 100

    def _is_idle(self, host: str) -> bool:
        quiet = self.cores[host] < min(0.25, 0.05 * self.usage.cpus.get(host, 1))
        return quiet and host not in self.gpu_hosts and not self._does_io(host)

    def _idle_nodes(self) -> Iterator[Finding]:
        if not self.idle:
            return
        most = max(self.cores[host] for host in self.idle)
        evidence = f"{_named(self.idle)} kept at most {most:.2f} cores busy on average"
        if self.busy:
            title = f"{len(self.idle):,} of {len(self.cores):,} nodes did no work"
            evidence += f", against {number(max(self.busy.values()))} on the busiest node"
            advice = "Start the program on every node with srun or mpirun, or ask for fewer nodes."
        else:
            title = "The job did almost no work"
            advice = "Check that the program started, and that it is not waiting for input."
        hosts = _some(self.idle)
        yield Finding("idle_nodes", Severity.CRITICAL, title, evidence + ".", advice, "cpu", hosts)

    def _idle_gpus(self) -> Iterator[Finding]:
        gpus = self.usage.gpus
        if idle := {gpu: mean for gpu, mean in gpus.items() if mean < _IDLE_GPU}:
            hosts = [host for host, _ in idle]
            yield Finding(
                "idle_gpus",
                Severity.CRITICAL,
                f"{len(idle):,} of {counted(len(gpus), 'GPU')} did no work",
                f"{counted(len(idle), 'GPU')} on {_named(hosts)} averaged at most "
                f"{max(idle.values()):.0%} utilisation.",
                "Check that the program is built for GPUs and that each task picks its own "
                "(CUDA_VISIBLE_DEVICES, --gpus-per-task), or ask for fewer.",
                "gpu",
                _some(hosts),
            )

    def _few_cores(self) -> Iterator[Finding]:
        hosts = [host for host in self.busy if host in self.usage.cpus]
        if hosts and not self.gpu_hosts:
            cores = sum(self.busy[host] for host in hosts) / len(hosts)
            cpus = sum(self.usage.cpus[host] for host in hosts) / len(hosts)
            for finding in _little_cpu(cores, cpus, " on each working node" * (len(hosts) > 1)):
                if finding.code == "one_core" or not any(map(self._does_io, hosts)):
                    yield finding

    def _imbalance(self) -> Iterator[Finding]:
        name, unit, scale = (
            ("gpu", "% of its GPUs", 100) if self.gpu_hosts else ("cpu", " cores", 1)
        )
        working = self.gpu_hosts or self.busy
        loads = {host: self.usage.means[name][host] for host in sorted(working)}
        # Nodes may be given different numbers of cores, so compare the shares used.
        known = name == "cpu" and all(host in self.usage.cpus for host in loads)
        shares = {h: load / (self.usage.cpus[h] if known else 1) for h, load in loads.items()}
        if len(shares) < 2:
            return
        most, least = max(shares, key=shares.__getitem__), min(shares, key=shares.__getitem__)
        behind = [host for host, share in shares.items() if share < 0.7 * shares[most]]
        if behind and loads[most] - loads[least] >= 0.25:
            yield Finding(
                "imbalance",
                Severity.WARNING,
                "The work is spread unevenly over the nodes",
                f"{most} used {number(loads[most] * scale)}{unit} on average and {least} only "
                f"{number(loads[least] * scale)}; {len(behind):,} of {len(shares):,} working "
                "nodes did under 70% of the busiest one's work.",
                "Give each node the same number of tasks and a like share of the data.",
                name,
                _some(behind),
            )

    def _stall(self) -> Iterator[Finding]:
        """Of the whole job, or else of the nodes that have stopped while others go on."""
        name, least = ("gpu", 10.0) if self.gpu_hosts else ("cpu", 0.25)
        timeline = self.timelines.get(name)
        if not timeline or len(timeline.times) < 4:
            return
        found = [*self._quiet_stretch(timeline, timeline.values, least)]
        highest = np.nan_to_num(timeline.values).max(axis=1)
        stopped = (timeline.values[:, -2:].max(axis=1) < 0.1 * highest) & (highest >= least)
        if found or not stopped.any():
            yield from found
            return
        hosts = [*compress(timeline.hosts, stopped)]
        for finding in self._quiet_stretch(timeline, timeline.values[stopped], least):
            yield replace(
                finding,
                severity=Severity.WARNING,
                title=f"{len(hosts):,} of {len(stopped):,} nodes stalled",
                evidence=f"On {_named(hosts)}, {finding.evidence}",
                hosts=_some(hosts),
            )

    def _quiet_stretch(
        self, timeline: Timeline, rows: NDArray[np.float32], least: float
    ) -> Iterator[Finding]:
        """Work, then a long stretch of next to none that is not spent on I/O."""
        name, values = timeline.signal.name, _over_hosts(rows)
        level = float(np.nan_to_num(np.minimum(values[1:], values[:-1])).max())
        working, quiet = values >= 0.5 * level, values < 0.1 * level
        for signal in _IO_SIGNALS:
            if signal in self.timelines:
                quiet &= ~(_over_hosts(self.timelines[signal].values) >= _BUSY_IO / MIB)
        edges = np.append(timeline.start, timeline.times)
        turns = np.flatnonzero(np.diff(quiet, prepend=False, append=False)).reshape(-1, 2).tolist()
        stretches = [(edges[b] - edges[a], a, b) for a, b in turns if working[:a].sum() >= 2]
        if level < least or not stretches:
            return
        length, first, end = max(stretches)
        final = end == len(values)
        if end - first < 2 or length < (0.1 if final else 0.25) * (edges[-1] - edges[0]):
            return
        before, unit = values[:first][working[:first]].mean(), timeline.signal.unit
        yield Finding(
            "stall",
            Severity.CRITICAL if final else Severity.WARNING,
            "The job has stalled" if final and self.job.running else "The job stalled",
            f"{duration(edges[first] - edges[0])} after the start, {name.upper()} use fell from "
            f"{number(before)} to {values[first:end].mean():.2f} {unit} a node and stayed there "
            f"for {duration(length)}{'' if final else ', then recovered'}.",
            "Look in its output at that time for a crashed task, a deadlock or a hung file "
            "system." + " If it is stuck, cancel it." * (final and self.job.running),
            name,
        )

    def _memory_limit(self) -> Iterator[Finding]:
        limits, peaks = self.usage.memory_limits, self.usage.peaks["memory"]
        shares = {host: peak / limits[host] for host, peak in peaks.items() if host in limits}
        if near := sorted(host for host, share in shares.items() if share >= 0.9):
            worst = max(near, key=shares.__getitem__)
            yield Finding(
                "memory_limit",
                Severity.WARNING,
                "Memory came close to its limit",
                f"{worst} reached {size(peaks[worst])} of {size(limits[worst])} "
                f"({shares[worst]:.0%}).",
                "Ask for more memory or use more nodes: a little more would get the job killed.",
                "memory",
                _some(near),
            )

    def _memory_growth(self) -> Iterator[Finding]:
        timeline = self.timelines.get("memory")
        if not timeline or len(timeline.times) < 6:
            return
        # The start is left out for the program to load its data, the very end to free it.
        steady = slice(len(timeline.times) // 5, -1)
        times, values = timeline.times[steady], timeline.values[:, steady].astype(np.float64) * GIB
        quarters = np.linspace(0, len(times) - 1, min(5, len(times))).round().astype(int)
        steps = np.diff(values[:, quarters], axis=1)
        growth = steps.sum(axis=1)
        limits = np.array([self.usage.memory_limits.get(host, 0.0) for host in timeline.hosts])
        enough = np.maximum(np.maximum(0.2 * values[:, -1], 0.02 * limits), 16 * MIB)
        growing = np.flatnonzero((growth >= enough) & (steps.min(axis=1) >= growth / 10))
        if not len(growing):
            return
        worst = growing[growth[growing].argmax()]
        elapsed, left = times[-1] - times[0], limits[worst] - values[worst, -1]
        evidence = (
            f"On {timeline.hosts[worst]} it rose from {size(values[worst, 0])} to "
            f"{size(values[worst, -1])} in {duration(elapsed)} without levelling off."
        )
        if self.job.running and left > 0:
            until_full = duration(left / growth[worst] * elapsed)
            evidence += f" At that rate it reaches {size(limits[worst])} in {until_full}."
        yield Finding(
            "memory_growth",
            Severity.WARNING,
            "Memory grew steadily",
            evidence,
            "Look for a leak, or for results that are kept in memory instead of being written.",
            "memory",
            _some(timeline.hosts[index] for index in growing),
        )

    def _metadata_storm(self) -> Iterator[Finding]:
        means, peaks = self.usage.means["metadata"], self.usage.peaks["metadata"]
        if hosts := sorted(h for h in means if means[h] >= 1000 or peaks[h] >= 10_000):
            worst = max(hosts, key=peaks.__getitem__)
            yield Finding(
                "metadata_storm",
                Severity.WARNING,
                "The job flooded the file system with metadata calls",
                f"It made {number(sum(means.values()))} calls a second such as open and stat on "
                f"average, with a peak of {number(peaks[worst])} a second on {worst} alone.",
                "Keep files open, use fewer and larger files, and put scratch files and software "
                "environments on the node's own disk. This slows everyone's jobs.",
                "metadata",
                _some(hosts),
            )

    def _tiny_io(self) -> Iterator[Finding]:
        usage = self.usage
        enough = max(1000, 10 * (usage.last - usage.start))
        count = sum(row.count for row in self.job.daos_io)
        tiny = sum(row.count for row in self.job.daos_io if row.size in _TINY_SIZES)
        calls = usage.totals.get("lustre_transfers", 0)
        if tiny >= enough and tiny >= 0.75 * count:
            signal = max(("daos_read", "daos_write"), key=lambda name: usage.totals.get(name, 0))
            evidence = f"{tiny / count:.0%} of {count:,} DAOS transfers were 4 KiB or smaller."
        elif calls >= 10 * enough and usage.totals.get("lustre", np.inf) <= 4096 * calls:
            signal, mean = "lustre", size(usage.totals["lustre"] / calls)
            evidence = f"{calls:,.0f} Lustre reads and writes moved {mean} each on average."
        else:
            return
        advice = "Gather data into transfers of 1 MiB or more, by buffering or collective I/O."
        yield Finding("tiny_io", Severity.WARNING, "Most I/O was tiny", evidence, advice, signal)

    def _heat(self) -> Iterator[Finding]:
        usage = self.usage
        advice = "This is not the program's fault, but may have slowed it. Tell the administrators."
        if hot := {host: over for host, over in usage.peaks["heat"].items() if over >= 0}:
            worst = max(sorted(hot), key=hot.__getitem__)
            yield Finding(
                "hot_node",
                Severity.WARNING,
                f"{counted(len(hot), 'node')} ran hot",
                f"A sensor reached its warning threshold on {_named(hot)}; on {worst} it was "
                f"{hot[worst]:.0f} °C above it.",
                advice,
                "temperature",
                _some(hot),
            )
        if slowed := [host for host, rate in usage.means["throttles"].items() if rate > 0]:
            yield Finding(
                "throttled",
                Severity.WARNING,
                f"{counted(len(slowed), 'node')} throttled during the job",
                f"Heat slowed the CPUs of {_named(slowed)} "
                f"{counted(round(usage.totals['throttles']), 'time')}.",
                advice,
                "cpu",
                _some(slowed),
            )
