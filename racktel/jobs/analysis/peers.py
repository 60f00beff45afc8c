"""Compares the nodes of one run with each other. One run proves nothing; nodes/ adds them up.

The ranks of a parallel program keep in step, so a slow node is not the one with the least CPU use.
If the others sleep while they wait for it, it is the busiest. If they spin, all are equally busy,
and only a clock or a count of instructions tells them apart.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from racktel.jobs.analysis.findings.evidence import Evidence
from racktel.jobs.identity import host_order
from racktel.jobs.nodes.model import MEASURES
from racktel.jobs.stretches import Floats

LEAST_PEERS = 3  # of two, either may be the odd one
_SEEN = 0.9  # of the run; means over different parts of it differ by themselves
_WORKING = 0.3  # of the CPUs or GPUs that it was given
_SATURATED = 0.95  # then no node can be seen to be busier
_ROOM_TO_WAIT = 0.93
_AGREEING = 0.03  # the median distance from the median, in a program that treats its nodes alike
_ANOTHER_ROLE = 0.6  # of the others' CPU time
_AS_BUSY, _FAR_BUSIER = 0.97, 1.15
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
        self._cpu = self._cores / run.usage.cpus[self._hosts[0]]

    def columns(self) -> dict[str, Floats]:
        gpu = self._means("gpu")
        is_on_gpus, is_on_cpus = _median(gpu) >= _WORKING, _median(self._cpu) >= _WORKING
        busy = gpu if is_on_gpus else self._cpu
        gpu_clock = self._clock(self._means("slowest_gpu_clock"), gpu)
        return {
            "cpu_clock": self._clock(self._cpu_clock(), self._cpu) if is_on_cpus else self._nothing,
            "gpu_clock": gpu_clock if is_on_gpus else self._nothing,
            "work": self._work() if is_on_cpus and not is_on_gpus else self._nothing,
            "waited_for": self._waited_for(busy),
            "cpu_time": self._cpu_time(),
            "throttling": self._throttling(),
        }

    def _means(self, curve: str) -> Floats:
        usage, least = self._run.usage, _SEEN * self._run.seconds
        means, spans = usage.means.get(curve, {}), usage.spans.get(curve, {})
        return np.array([means[h] if spans.get(h, 0) >= least else np.nan for h in self._hosts])

    def _best(self, *sources: Floats) -> Floats:
        """The first that enough of the nodes have, since two sources cannot be compared."""
        return next((one for one in sources if _median(one) > 0), self._nothing)

    def _cpu_clock(self) -> Floats:
        counted = self._means("cycles") / self._cores
        return self._best(counted, self._means("clock"), self._means("cpu_clock"))

    def _clock(self, clocks: Floats, busy: Floats) -> Floats:
        """An idle core's clock falls, and so does that of a node with more work than the rest."""
        load = busy / _median(busy)
        is_fair = (load >= _AS_BUSY) & ~(self._has_role & (load > _FAR_BUSIER))
        return np.where(is_fair, _against_peers(clocks), np.nan)

    def _work(self) -> Floats:
        sources = [
            self._means("instructions") / self._cores,
            self._means("clock") / self._means("cpi_level"),
        ]
        if _median(self._cpu) < _SATURATED:  # nodes that spin all get the same arithmetic done
            sources.append(self._means("flops") / self._cores)
        is_worker = ~self._has_role & (self._cpu > _ANOTHER_ROLE * _median(self._cpu))
        return np.where(is_worker, _against_peers(self._best(*sources)), np.nan)

    def _waited_for(self, busy: Floats) -> Floats:
        if not _WORKING <= _median(busy) < _ROOM_TO_WAIT:
            return self._nothing
        return np.where(self._has_role, np.nan, _against_peers(1 / busy))

    def _cpu_time(self) -> Floats:
        """Where ranks never rest, one that gets less has lost its CPU to something else."""
        if not _median(self._cpu) >= _SATURATED:
            return self._nothing
        ratios = _against_peers(self._cpu)
        # The last node takes the ranks that are left over.
        return np.where(self._has_role | self._is_last | (ratios < _ANOTHER_ROLE), np.nan, ratios)

    def _throttling(self) -> Floats:
        cpu, gpu = self._means("throttles"), self._means("gpu_throttled")
        is_throttled = (cpu > 0) | (gpu > _THROTTLED_GPU)
        free = np.where(np.isnan(cpu) & np.isnan(gpu), np.nan, ~is_throttled)
        return free if _median(free) == 1 else self._nothing


def _median(values: Floats) -> float:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) >= LEAST_PEERS else np.nan


def _against_peers(values: Floats) -> Floats:
    """All NaN if the nodes differ too much for any to be the yardstick."""
    values = np.where(np.isfinite(values) & (values > 0), values, np.nan)  # 0: a dead sensor
    ratios = values / _median(values)
    return ratios if _median(np.abs(ratios - 1)) <= _AGREEING else np.full(len(values), np.nan)
