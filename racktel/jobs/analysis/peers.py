"""Compares the nodes of one run with each other. One run proves nothing; nodes/ adds them up.

The ranks of a parallel program keep in step, so a slow node is not the one with the least CPU use.
If the others sleep while they wait for it, it is the busiest. If they spin, all are equally busy,
and only a clock or a count of instructions tells them apart.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.jobs.analysis.findings.evidence import Evidence
from racktel.jobs.identity import host_order
from racktel.jobs.nodes.model import MEASURES
from racktel.jobs.stretches import Floats

LEAST_PEERS = 3  # of two, either may be the odd one
_SEEN = 0.9  # of the run; means over different parts of it differ by themselves
_SEEN_IN_PART = 0.75  # will do for a count in a busy second, which pauses do not change
_WORKING = 0.3  # of the CPUs or GPUs that it was given
_SATURATED = 0.985  # as nodes are that spin while they wait
_ROOM_TO_WAIT = 0.945  # above it, no node can be seen to be much busier
_AGREEING = 0.03  # the median distance from the median, in a program that treats its nodes alike
_ANOTHER_ROLE = 0.6  # of the others' CPU time
_AS_BUSY, _BUSIER, _FAR_BUSIER = 0.97, 1.03, 1.15
_THROTTLED_GPU = 0.01  # of the time


class Comparison(NamedTuple):
    hosts: list[str]  # all of the run's, in the order of their ranks
    ratios: Floats  # a row a host, a column a measure. Under 1 is slower; NaN tells nothing


def compare(run: Evidence) -> Comparison | None:
    """None if no node could be compared."""
    usage = run.usage
    if len(usage.hosts) < LEAST_PEERS or run.is_brief:
        return None
    hosts = sorted(usage.hosts, key=host_order)
    alike: dict[object, list[int]] = defaultdict(list)
    for place, host in enumerate(hosts):
        if not usage.hosts[host].shared and host not in run.idle and host in usage.cpus:
            alike[usage.hardware[host], usage.cpus[host]].append(place)
    ratios = np.full((len(hosts), len(MEASURES)), np.nan)
    for places in alike.values():
        if len(places) >= LEAST_PEERS:
            columns = _Peers(run, hosts, places).columns()
            ratios[places] = np.column_stack([columns[one.name] for one in MEASURES])
    return Comparison(hosts, ratios) if np.isfinite(ratios).any() else None


class _Peers:
    """Nodes of one kind, which the run had to itself."""

    def __init__(self, run: Evidence, every: list[str], places: list[int]) -> None:
        self._run, self._hosts = run, [every[place] for place in places]
        self._nothing = np.full(len(places), np.nan)
        self._is_first = np.array(places) == 0
        self._is_last = np.array(places) == len(every) - 1
        self._has_role = self._is_first | [host in run.io_ranks for host in self._hosts]
        self._cores = self._means("cpu")
        self._cpu = self._cores / (cpus := run.usage.cpus[self._hosts[0]])
        self._cpu_level = self._level("cpu") / cpus

    def columns(self) -> dict[str, Floats]:
        gpu = self._means("gpu")
        is_on_gpus, is_on_cpus = _median(gpu) >= _WORKING, _median(self._cpu) >= _WORKING
        busy, level = (
            (gpu, self._level("gpu") / 100) if is_on_gpus else (self._cpu, self._cpu_level)
        )
        gpu_clock = self._clock(_against_peers(self._means("slowest_gpu_clock")), gpu)
        return {
            "cpu_clock": self._clock(self._cpu_clock(), self._cpu) if is_on_cpus else self._nothing,
            "gpu_clock": gpu_clock if is_on_gpus else self._nothing,
            "work": self._work() if is_on_cpus and not is_on_gpus else self._nothing,
            "waited_for": self._waited_for(busy, level),
            "cpu_time": self._cpu_time(),
            "throttling": self._throttling(),
        }

    def _means(self, curve: str, seen: float = _SEEN) -> Floats:
        usage, least = self._run.usage, seen * self._run.seconds
        means, spans = usage.means.get(curve, {}), usage.spans.get(curve, {})
        return np.array([means[h] if spans.get(h, 0) >= least else np.nan for h in self._hosts])

    def _level(self, signal: str) -> float:
        """Of a usual node at work. A mean would hide that it is saturated between its pauses."""
        if not (timeline := self._run.timelines.get(signal)):
            return np.nan
        own = set(self._hosts)
        rows = timeline.values[[host in own for host in timeline.hosts]]
        rows = rows[np.isfinite(rows).any(axis=1)]
        ordered, seen = np.sort(rows, axis=1), np.isfinite(rows).sum(axis=1)  # NaN sorts last
        return _median(ordered[np.arange(len(rows)), seen * 3 // 4].astype(float))

    def _best(self, *sources: Floats) -> Floats:
        """The first that enough of the nodes have, since two sources cannot be compared."""
        return next((one for one in sources if _median(one) > 0), self._nothing)

    def _cpu_clock(self) -> Floats:
        counted = self._means("busy_cycles", _SEEN_IN_PART)
        if (clocks := self._best(counted, self._means("clock"))) is not self._nothing:
            return _against_peers(clocks)
        # cpufreq's mean takes in the cores that sleep, which hides the clock of a busier node.
        is_busier = self._cpu > _BUSIER * _median(self._cpu)
        return np.where(is_busier, np.nan, _against_peers(self._means("cpu_clock")))

    def _clock(self, ratios: Floats, busy: Floats) -> Floats:
        """An idle core's clock falls, and so does that of a node with more work than the rest."""
        load = busy / _median(busy)
        is_fair = (load >= _AS_BUSY) & ~(self._has_role & (load > _FAR_BUSIER))
        return np.where(is_fair, ratios, np.nan)

    def _work(self) -> Floats:
        sources = [
            self._means("busy_instructions", _SEEN_IN_PART),
            self._means("clock") / self._means("cpi_level"),
        ]
        if self._cpu_level < _SATURATED:  # nodes that spin all get the same arithmetic done
            sources.append(self._means("flops") / self._cores)
        is_worker = ~self._has_role & (self._cpu > _ANOTHER_ROLE * _median(self._cpu))
        return np.where(is_worker, _against_peers(self._best(*sources)), np.nan)

    def _waited_for(self, busy: Floats, level: float) -> Floats:
        if not (_median(busy) >= _WORKING and level < _ROOM_TO_WAIT):
            return self._nothing
        ratios = _against_peers(1 / busy)
        # Ranks that do not divide evenly go to the first nodes.
        return np.where(self._has_role | _lagging_like_the_first(ratios), np.nan, ratios)

    def _cpu_time(self) -> Floats:
        """Where ranks never rest, one that gets less has lost its CPU to something else."""
        if not self._cpu_level >= _SATURATED:
            return self._nothing
        ratios = _against_peers(self._cpu)
        # The last nodes take the ranks that are left over.
        has_fewer = self._is_last | _lagging_like_the_first(ratios[::-1])[::-1]
        return np.where(self._has_role | has_fewer | (ratios < _ANOTHER_ROLE), np.nan, ratios)

    def _throttling(self) -> Floats:
        cpu, gpu = self._means("throttles"), self._means("gpu_throttled")
        is_throttled = (cpu > 0) | (gpu > _THROTTLED_GPU)
        free = np.where(np.isnan(cpu) & np.isnan(gpu), np.nan, ~is_throttled)
        return free if _median(free) == 1 else self._nothing


def _median(values: Floats) -> float:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) >= LEAST_PEERS else np.nan


def _lagging_like_the_first(ratios: Floats) -> NDArray[np.bool_]:
    """The unbroken row of nodes, from the first on, that lag as much as it does."""
    is_alike = (np.abs(ratios - ratios[0]) <= _AGREEING) & (ratios[0] < 1 - _AGREEING)
    return np.logical_and.accumulate(is_alike)


def _against_peers(values: Floats) -> Floats:
    """All NaN if the nodes differ too much for any to be the yardstick."""
    values = np.where(np.isfinite(values) & (values > 0), values, np.nan)  # 0: a dead sensor
    ratios = values / _median(values)
    return ratios if _median(np.abs(ratios - 1)) <= _AGREEING else np.full(len(values), np.nan)
