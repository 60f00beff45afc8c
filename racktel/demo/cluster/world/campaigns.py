"""Users who run one script again and again on changing input, and what a request does to a run."""

import math
import re
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

import numpy as np

from racktel.demo.cluster.world import workloads
from racktel.demo.cluster.world.model import (
    CPU,
    GIB,
    GPU,
    MIB,
    NODE_CPUS,
    NODE_MEMORY,
    SLOT,
    SimulatedRun,
    Task,
)

_USABLE_MEMORY = NODE_MEMORY * 15 // 16
_MEMORY_A_CPU = _USABLE_MEMORY // NODE_CPUS  # DefMemPerCPU
_BAD_DAYS = 0.05  # on which storage is slow


@dataclass(frozen=True)
class Script:
    """What a job asks for on each node."""

    nodes: int
    cpus: int
    gpus: int
    memory: int | None  # None takes what comes with its CPUs
    seconds: int

    @property
    def memory_given(self) -> int:
        return self.memory or self.cpus * _MEMORY_A_CPU

    def with_lines(self, lines: tuple[str, ...]) -> "Script":
        """As sbatch reads them. A site's nodes set a limit to memory."""
        given = dict(re.findall(r"(?m)^#SBATCH --([a-z-]+)=(\S+)$", "\n".join(lines)))
        script = replace(self, nodes=int(given.pop("nodes", self.nodes)))
        if each := given.pop("cpus-per-task", None):
            script = replace(script, cpus=int(each) * int(given.pop("ntasks")) // script.nodes)
        if text := given.pop("mem", None):
            memory = int(text[:-1]) * {"M": MIB, "G": GIB}[text[-1]]
            script = replace(script, memory=min(memory, _USABLE_MEMORY))
        if text := given.pop("time", None):
            days, _, clock = text.rpartition("-")
            hours, minutes, seconds = map(int, clock.split(":"))
            total = ((int(days or 0) * 24 + hours) * 60 + minutes) * 60 + seconds
            script = replace(script, seconds=total)
        if text := given.pop("gres", None):
            script = replace(script, gpus=int(text.rpartition(":")[2]))
        if given:
            raise ValueError(f"the simulated sbatch does not know --{next(iter(given))}")
        return script


@dataclass(frozen=True)
class Campaign:
    user: str
    name: str
    program: str
    script: Script  # as the user wrote it
    # What the program does with enough of everything.
    nodes: int
    threads: int
    parallel_share: float  # of its time; the rest is on one core
    gpus: int
    minutes: float
    memory: float
    spike: float  # its need for five seconds, over its usual one
    input_spread: float  # the standard deviation of the logarithm of its inputs' size
    growth: float  # of that size, from run to run


class Work(NamedTuple):
    """One input. The same work can be run under different scripts."""

    minutes: float
    memory: float
    seed: int


def make_campaign(chance: Random, number: int, spread: float = 1.0) -> Campaign:
    """`spread` widens how much its runs differ."""
    kind = chance.choices(["serial", "threads", "bursts", "nodes", "gpus"], [3, 3, 2, 2, 2])[0]
    cpus = NODE_CPUS if kind == "nodes" else chance.choice([4, 8, 8, 16])
    nodes = chance.randint(1, 3) if kind == "nodes" else 1
    gpus = chance.choice([1, 2, 4]) * (kind == "gpus")
    threads = {"serial": 1, "threads": chance.choice([2, cpus])}.get(kind, cpus)
    minutes = chance.uniform(8, 40)
    given = None if kind == "nodes" or chance.random() < 0.3 else chance.choice([16, 32, 64]) * GIB
    # Most ask for far too much, and some for hardly enough.
    hours = chance.choice([4, 12, 24]) if chance.random() < 0.75 else minutes / 60 * 1.2
    script = Script(nodes, cpus, gpus, given, 60 * math.ceil(hours * 60))
    share = chance.uniform(0.03, 0.3) if chance.random() < 0.75 else chance.uniform(0.5, 0.85)
    return Campaign(
        f"sim-user{number + 1}",
        chance.choice(["case", "run_", "job-"]),
        "train.py" if gpus else chance.choice(["gmx_mpi", "lmp", "vasp_std", "wrf.exe"]),
        script,
        nodes=chance.choice([1, nodes, nodes]),
        threads=threads,
        parallel_share=chance.uniform(0.03, 0.3) if kind == "bursts" else 1.0,
        gpus=chance.choice([1, gpus]) if gpus else 0,
        minutes=minutes,
        memory=share * script.memory_given,
        spike=1 + spread * chance.uniform(0.1, 0.3) * (chance.random() < 0.3),
        input_spread=spread * chance.uniform(0.02, 0.25),
        growth=chance.choice([1, 1, 1.03]),
    )


def draw_work(campaign: Campaign, chance: Random, turn: int) -> Work:
    """Time grows with the input, and memory more slowly."""
    size = campaign.growth**turn * chance.lognormvariate(0, campaign.input_spread)
    delay = chance.uniform(1.2, 1.6) if chance.random() < _BAD_DAYS else 1
    minutes = campaign.minutes * size * delay * chance.lognormvariate(0, 0.05)
    memory = campaign.memory * size**0.6 * chance.lognormvariate(0, 0.02)
    return Work(minutes, memory, chance.getrandbits(64))


def run_work(campaign: Campaign, work: Work, script: Script) -> SimulatedRun:
    """With less than it can use, it takes longer. At a limit it is ended."""
    chance, threads = Random(work.seed), min(campaign.threads, script.cpus)
    nodes, gpus = min(campaign.nodes, script.nodes), min(campaign.gpus, script.gpus)
    scarcity = max(campaign.threads / threads, campaign.gpus / gpus if gpus else 1)
    parallel = campaign.parallel_share * scarcity * campaign.nodes / nodes
    stretch = 1 - campaign.parallel_share + parallel
    run = workloads.steady(chance, nodes, threads, gpus, work.minutes * stretch)
    run.cpus, run.gpus, run.memory = script.cpus, script.gpus, script.memory_given
    run.user, run.program, run.time_limit = campaign.user, campaign.program, script.seconds
    period = workloads.slots_of(chance.choice([0.5, 3, 10]))
    is_serial = np.arange(run.slots) % period >= math.ceil(period * parallel / stretch)
    at, peak = int(run.slots * chance.uniform(0.3, 0.8)), max(t.need.max() for t in run.tasks)
    for task in run.tasks:
        task.rates[is_serial, CPU] /= threads
        task.need *= work.memory * campaign.nodes / nodes / peak
        task.need[at] *= campaign.spike
    first = run.tasks[0]
    for _ in range(script.nodes - nodes):
        run.tasks.append(Task(first.rates * 0.0003, first.need * 0.001, first.cache * 0))
    _end_at_limits(run)
    return run


def _end_at_limits(run: SimulatedRun) -> None:
    over = np.flatnonzero(np.max([task.need for task in run.tasks], axis=0) >= run.memory)
    slots = min(run.slots, run.time_limit // SLOT)
    if len(over) and over[0] < slots:
        slots, run.state, run.exit = int(over[0]) + 1, "OUT_OF_MEMORY", (0, 125)
    elif slots < run.slots:
        run.state = "TIMEOUT"
    for task in run.tasks:
        task.rates, task.need = task.rates[:slots], np.minimum(task.need[:slots], run.memory)
        task.cache = np.minimum(task.cache[:slots], run.memory - task.need)


def waste_of(run: SimulatedRun) -> dict[str, float]:
    """What it held and did not use. A run that was ended at a limit used nothing."""
    hours, nodes = run.slots * SLOT / 3600, len(run.tasks)
    counts = run.state == "COMPLETED"
    used = counts * np.sum([task.done(run.slots * SLOT) for task in run.tasks], axis=0) / 3600
    needed = counts * sum(float(task.need.max()) for task in run.tasks)
    return {
        "core hours": run.cpus * nodes * hours - float(used[CPU]),
        "GPU hours": run.gpus * nodes * hours - float(used[GPU:].sum()),
        "GiB hours": (run.memory * nodes - needed) / GIB * hours,
        "hours of time limit": run.time_limit / 3600 - counts * hours,
    }
