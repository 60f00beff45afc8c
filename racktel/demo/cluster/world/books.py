"""What really happened: each node's and each run's totals, straight from the loads."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from racktel.demo.cluster.world.model import (
    COLUMNS,
    CPU,
    ETHERNET,
    GPU,
    Numbers,
    SimulatedNode,
    SimulatedRun,
    Site,
)

_IDLE_WATTS, _WATTS_A_CPU = 110, 9
_GPU_IDLE_WATTS, _GPU_BUSY_WATTS = 55, 320
_BOARD_WATTS = 70  # fans and the like, which only a BMC sees
_SYSTEM = np.zeros(COLUMNS)  # what a node does with no job
_SYSTEM[[CPU, ETHERNET]] = 0.02, 2000


def node_totals(node: SimulatedNode, start: float, end: float) -> Numbers:
    """All that the node did in that stretch, with its GPUs in PCI order."""
    totals = _SYSTEM * (end - start)
    for run, task in node.work:
        if run.start < end and start < run.end:
            done = task.done(end - run.start)
            if start > run.start:
                done = done - task.done(start - run.start)
            totals[:GPU] += done[:GPU]
            for own, place in enumerate(task.gpus):
                totals[GPU + place] += done[GPU + own]
    return totals


def cpu_joules(totals: Numbers, seconds: float) -> float:
    return float(_IDLE_WATTS * seconds + _WATTS_A_CPU * totals[CPU])


def gpu_joules(totals: Numbers, seconds: float, gpu: int) -> float:
    return float(_GPU_IDLE_WATTS * seconds + _GPU_BUSY_WATTS * totals[GPU + gpu])


def node_joules(site: Site, node: SimulatedNode, start: float, end: float) -> float:
    """As far as the site's sensors reach."""
    totals, seconds = node_totals(node, start, end), end - start
    gpus = sum(gpu_joules(totals, seconds, gpu) for gpu in range(len(node.gpu_minors)))
    return cpu_joules(totals, seconds) + gpus + _BOARD_WATTS * seconds * site.has_bmcs


@dataclass
class RunAccount:
    """A run's page in the books."""

    totals: Numbers  # over all its nodes
    seconds: float  # less the time suspended
    peak_memory: float  # on any one node
    joules: float = 0.0
    had_company: bool = False
    was_watched: bool = True  # all the time, on every node


@dataclass
class Books:
    runs: dict[SimulatedRun, RunAccount]
    # What each node did while it had any job: its totals, and its energy.
    nodes: dict[SimulatedNode, tuple[Numbers, float]]


def keep_books(site: Site) -> Books:
    """A node's energy goes to the jobs that are active on it, by the CPUs that they were given."""
    books = Books({run: _entry(site, run) for run in site.runs}, {})
    for node in site.nodes:
        spans = [(start, end, run) for run, _ in node.work for start, end in run.active]
        totals, all_joules = np.zeros(COLUMNS), 0.0
        for first, last in pairwise(sorted({edge for span in spans for edge in span[:2]})):
            if there := [run for start, end, run in spans if start <= first and last <= end]:
                joules = node_joules(site, node, first, last)
                totals, all_joules = totals + node_totals(node, first, last), all_joules + joules
                for run in there:
                    books.runs[run].joules += joules * run.cpus / sum(one.cpus for one in there)
                    books.runs[run].had_company |= len(there) > 1
        books.nodes[node] = totals, all_joules
    return books


def _entry(site: Site, run: SimulatedRun) -> RunAccount:
    first, last = run.start - 2 * site.interval, run.end + site.interval
    outages = (outage for task in run.tasks for outage in task.node.outages)
    return RunAccount(
        np.sum([task.done(run.end - run.start) for task in run.tasks], axis=0),
        sum(end - start for start, end in run.active),
        max(float(task.need.max()) for task in run.tasks),
        was_watched=not any(outage.start < last and first < outage.end for outage in outages)
        and not any(task.pause for task in run.tasks),
    )
