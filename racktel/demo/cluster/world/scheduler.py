"""Makes a site: draws its set-up and its jobs, and places them first come, first served."""

from collections import defaultdict
from copy import deepcopy
from random import Random

import numpy as np

from racktel.demo.cluster.world import mishaps, workloads
from racktel.demo.cluster.world.faults import FAULTS, Fault
from racktel.demo.cluster.world.model import (
    NODE_CPUS,
    NODE_GPUS,
    SLOT,
    Outage,
    SimulatedNode,
    SimulatedRun,
    Site,
)
from racktel.demo.cluster.world.workloads import slots_of

_POOLS = {"shared": 2, "gpu": 2, "whole": 8, "wide": 96}  # and their nodes
_PROGRAMS = "gmx_mpi", "lmp", "vasp_std", "wrf.exe"
_FAULTY = 0.3
_IDS_A_SITE = 10_000
_CLEANING_SECONDS = 3  # from one job's end until its CPUs are given out again
_REPAIR_SECONDS = 600


def make_site(seed: int, number: int, jobs: int, start: float, longest: float = 1440) -> Site:
    """About `jobs` runs from `start` on, none of more than `longest` minutes."""
    chance = Random(f"{seed}/{number}")
    cgroups = chance.choices(["v2", "v1", ""], [5, 3, 1])[0]
    site = Site(
        f"sim{number}",
        f"{seed}/{number}",
        interval=chance.choice([30, 60, 60]),
        cgroups=cgroups,
        has_hooks=bool(cgroups) and chance.random() < 0.85,
        constrains_cores=chance.random() < 0.5,
        contains=chance.random() < 0.75,
        detects_gpus=chance.random() < 0.6,
        has_bmcs=chance.random() < 0.25,
        has_accounting=not cgroups or chance.random() < 0.7,
    )
    scheduler = _Scheduler(site, chance, start, (number + 1) * _IDS_A_SITE)
    faults = [fault for fault in FAULTS if _can_have(site, fault) and fault.minutes[1] <= longest]
    while len(site.runs) < jobs:
        if chance.random() < _FAULTY:
            scheduler.add_faulty(chance.choices(faults, [fault.odds for fault in faults])[0])
        else:
            scheduler.add_healthy(longest)
    site.nodes = [node for node in site.nodes if node.work]
    mishaps.add(site, chance)
    return site


def _can_have(site: Site, fault: Fault) -> bool:
    has_pool = bool(site.cgroups) or fault.pool in ("whole", "wide")
    return has_pool and (site.has_accounting or not fault.needs_accounting)


class _Scheduler:
    def __init__(self, site: Site, chance: Random, start: float, first_id: int) -> None:
        self._site, self._chance, self._next_id = site, chance, first_id
        self._pools = {
            pool: [SimulatedNode(f"{site.name}-{pool}{n + 1:02}") for n in range(count)]
            for pool, count in _POOLS.items()
        }
        for node in self._pools["gpu"]:
            node.gpu_minors = tuple(chance.sample(range(NODE_GPUS), NODE_GPUS))
        site.nodes = [node for nodes in self._pools.values() for node in nodes]
        self._now = dict.fromkeys(_POOLS, start + chance.uniform(0, 60))
        # What each node has given out: until when, CPUs and GPUs.
        self._given: dict[SimulatedNode, list[tuple[float, int, list[int]]]] = defaultdict(list)

    def add_faulty(self, fault: Fault) -> None:
        chance = self._chance
        nodes, minutes = chance.randint(*fault.nodes), chance.uniform(*fault.minutes)
        run = workloads.steady(chance, nodes, fault.cpus, fault.gpus, minutes)
        rerun = deepcopy(run) if nodes < _POOLS["whole"] and chance.random() < 0.5 else None
        fault.apply(run, chance)
        self._place(run, fault.pool)
        if rerun and run.crashes:
            rerun.id = run.id
            self._place(rerun, fault.pool, after=run.end + 120)

    def add_healthy(self, longest: float) -> None:
        chance, site = self._chance, self._site
        pool = chance.choices(["shared", "gpu", "whole"], [5, 2, 3])[0] if site.cgroups else "whole"
        nodes, cpus, gpus = 1, chance.choice([1, 2, 2, 4, 8, 16]), 0
        if pool == "whole":
            nodes, cpus = chance.choice([1, 1, 2, 3, 4, 6]), NODE_CPUS
        elif pool == "gpu":
            cpus, gpus = chance.choice([(8, 0), (NODE_CPUS, 0), (8, 1), (8, 1), (16, 2), (32, 4)])
        minutes = min(chance.lognormvariate(2.9, 0.7), longest)
        kind = chance.choices(
            ["plain", "tiny", "array", "requeued", "suspended", "long"], [70, 7, 7, 5, 10, 0.4]
        )[0]
        if kind == "long":
            nodes, minutes = 1, min(chance.uniform(600, 1440), longest)
        run = workloads.steady(chance, nodes, cpus, gpus, 0.5 if kind == "tiny" else minutes)
        if kind == "tiny":  # it has hardly begun its work
            for task in run.tasks:
                task.rates *= chance.choice([0.01, 1])
        else:
            workloads.vary(run, chance)
        if kind == "array" and pool == "shared":
            self._add_array(run, minutes)
        elif kind == "requeued":
            rerun, run.state = deepcopy(run), "REQUEUED"
            self._place(run, pool)
            rerun.id = run.id
            self._place(rerun, pool, after=run.end + chance.uniform(120, 400))
        elif kind == "suspended" and site.cgroups and minutes > 8:
            self._add_suspended(run, pool)
        else:
            if nodes > 1 and minutes > 8 and site.has_hooks and not site.contains:
                workloads.two_steps(run, chance)
            self._place(run, pool)

    def _add_array(self, first: SimulatedRun, minutes: float) -> None:
        """Its tasks are as long as each other, so those that begin together end together."""
        chance = self._chance
        others = [workloads.steady(chance, 1, first.cpus, 0, minutes) for _ in range(3)]
        for index, run in enumerate([first, *others]):
            self._place(run, "shared", pause=0 if index else None)
            run.shown_id = f"{first.id}_{index}"

    def _add_suspended(self, run: SimulatedRun, pool: str) -> None:
        """Often for an urgent job, which takes its place meanwhile."""
        chance = self._chance
        first, minutes = int(run.slots * chance.uniform(0.3, 0.8)), chance.uniform(8, 40)
        workloads.suspend(run, first, slots_of(minutes))
        self._place(run, pool)
        if chance.random() < 0.6:
            urgent = workloads.steady(chance, len(run.tasks), run.cpus, run.gpus, minutes - 0.5)
            urgent.submit = urgent.start = run.at(first) + SLOT
            for task, taken in zip(urgent.tasks, run.tasks, strict=True):
                task.node, task.gpus = taken.node, taken.gpus
            self._enter(urgent)

    def _place(
        self, run: SimulatedRun, pool: str, after: float = 0, pause: float | None = None
    ) -> None:
        chance, nodes = self._chance, self._pools[pool]
        pause = chance.expovariate(1 / 90) if pause is None else pause
        run.submit = now = max(self._now[pool] + pause, after)
        while len(free := [n for n in nodes if self._fits(run, n, now)]) < len(run.tasks):
            now = min(until for n in nodes for until, _, _ in self._given[n] if until > now)
        run.start = self._now[pool] = now
        for task, node in zip(run.tasks, free, strict=False):
            task.node, task.gpus = node, chance.sample(self._free_gpus(node, now), run.gpus)
            until = run.end + _CLEANING_SECONDS
            if task in run.crashes:
                until += _REPAIR_SECONDS
                node.outages.append(Outage("crash", run.at(run.crashes[task]), until - 100))
            elif task in run.silences:
                node.outages.append(Outage("kill", run.at(run.silences[task]), until + 100))
                until += 200
            self._given[node].append((until, run.cpus, task.gpus))
        self._enter(run)

    def _enter(self, run: SimulatedRun) -> None:
        if not run.id:
            run.id, self._next_id = self._next_id, self._next_id + 1
        run.user = f"sim-user{run.id % 7 + 1}"
        run.program = "train.py" if run.gpus else _PROGRAMS[run.id % len(_PROGRAMS)]
        for task in run.tasks:
            task.cache = np.minimum(task.cache, run.memory - task.need)
            task.node.work.append((run, task))
        self._site.runs.append(run)

    def _fits(self, run: SimulatedRun, node: SimulatedNode, now: float) -> bool:
        taken = sum(cpus for until, cpus, _ in self._given[node] if until > now)
        return taken + run.cpus <= NODE_CPUS and len(self._free_gpus(node, now)) >= run.gpus

    def _free_gpus(self, node: SimulatedNode, now: float) -> list[int]:
        taken = {gpu for until, _, gpus in self._given[node] if until > now for gpu in gpus}
        return [gpu for gpu in range(len(node.gpu_minors)) if gpu not in taken]
