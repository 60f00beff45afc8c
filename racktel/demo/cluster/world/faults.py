"""The faults that can be planted in a steady run. To add one, write a function and list it."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

import numpy as np

from racktel.demo.cluster.world.model import (
    CPU,
    GPU,
    METADATA,
    NODE_CPUS,
    Planted,
    SimulatedRun,
    Task,
)
from racktel.demo.cluster.world.workloads import slots_of


class Fault(NamedTuple):
    """`plant` changes the run, and returns the tasks whose hosts a finding must name."""

    name: str
    codes: tuple[str, ...]
    plant: Callable[[SimulatedRun, Random], list[Task]]
    pool: str = "whole"  # or shared, gpu or wide
    nodes: tuple[int, int] = (1, 3)
    minutes: tuple[float, float] = (25, 50)
    cpus: int = NODE_CPUS
    gpus: int = 0
    needs_accounting: bool = False
    odds: float = 1.0  # against the others

    def apply(self, run: SimulatedRun, chance: Random) -> None:
        run.fault = Planted(self.name, self.codes, self.plant(run, chance))


def _idle_nodes(run: SimulatedRun, chance: Random) -> list[Task]:
    idle = run.tasks[chance.randint(1, len(run.tasks) - 1) :]
    for task in idle:
        task.rates *= 0.0003
        task.need *= 0.001
    return idle


def _idle_gpus(run: SimulatedRun, chance: Random) -> list[Task]:
    run.tasks[0].rates[:, GPU + chance.randint(1, run.gpus - 1) :] = 0
    return run.tasks[:1]


def _busy_cpus(cores: float) -> Callable[[SimulatedRun, Random], list[Task]]:
    def plant(run: SimulatedRun, chance: Random) -> list[Task]:
        for task in run.tasks:
            task.rates[:, CPU] *= cores / task.rates[:, CPU].max()
        return []

    return plant


def _uneven(run: SimulatedRun, chance: Random) -> list[Task]:
    light = run.tasks[len(run.tasks) // 2 :]
    for task in light:
        task.rates[:, CPU] *= chance.uniform(0.3, 0.5)
    return light


def _hang(run: SimulatedRun, chance: Random) -> list[Task]:
    quiet = min(int(run.slots * chance.uniform(0.35, 0.6)), slots_of(90))
    for task in run.tasks:
        task.rates[-quiet:] *= 0.001
    return []


def _slow_node(run: SimulatedRun, chance: Random) -> list[Task]:
    task = chance.choice(run.tasks)
    task.rates[:, CPU] *= chance.uniform(0.6, 0.75)
    return [task]


def _node_dips(run: SimulatedRun, chance: Random) -> list[Task]:
    task, first = chance.choice(run.tasks), int(run.slots * chance.uniform(0.2, 0.5))
    task.rates[first : first + slots_of(15), CPU] *= 0.1
    return [task]


def _storm(run: SimulatedRun, chance: Random) -> list[Task]:
    task = chance.choice(run.tasks)
    task.rates[:, METADATA] += chance.uniform(3000, 20_000)
    return [task]


def _burst(run: SimulatedRun, chance: Random) -> list[Task]:
    task, first = chance.choice(run.tasks), int(run.slots * chance.uniform(0.1, 0.8))
    task.rates[first : first + slots_of(1), METADATA] = 50_000
    return [task]


def _leak(run: SimulatedRun, chance: Random) -> list[Task]:
    task = chance.choice(run.tasks)
    task.need = run.memory * np.linspace(0.15, chance.uniform(0.6, 0.85), run.slots)
    return [task]


def _nearly_full(run: SimulatedRun, chance: Random) -> list[Task]:
    task, at = chance.choice(run.tasks), int(run.slots * chance.uniform(0.3, 0.7))
    task.need[at : at + chance.choice([1, 40])] = run.memory * chance.uniform(0.93, 0.97)
    return [task]


def _ends(state: str, *exits: tuple[int, int]) -> Callable[[SimulatedRun, Random], list[Task]]:
    def plant(run: SimulatedRun, chance: Random) -> list[Task]:
        run.state, run.exit = state, chance.choice(exits)
        if state == "TIMEOUT":
            run.time_limit = int(run.end - run.start) // 60 * 60
        elif state == "OUT_OF_MEMORY":
            run.tasks[0].need[-2:] = run.memory
        return []

    return plant


def _crash(run: SimulatedRun, chance: Random) -> list[Task]:
    """The others wait for the lost node until the scheduler gives it up."""
    task, at = chance.choice(run.tasks), run.slots - slots_of(2)
    run.state, run.exit, run.crashes = "NODE_FAIL", (1, 0), {task: at}
    for other in run.tasks:
        other.rates[at:] *= 0.001 * (other is not task)
    return [task]


def _silence(run: SimulatedRun, chance: Random) -> list[Task]:
    quiet = chance.sample(run.tasks, chance.randint(1, len(run.tasks)))
    run.silences = dict.fromkeys(quiet, int(run.slots * chance.uniform(0.05, 0.4)))
    return quiet


_FAILED = _ends("FAILED", (1, 0), (127, 0), (0, 11), (0, 6))
_STORM = ("metadata_storm",)

FAULTS = (
    Fault("idle nodes", ("idle_nodes",), _idle_nodes, nodes=(2, 4)),
    Fault("idle GPUs", ("idle_gpus",), _idle_gpus, "gpu", (1, 1), cpus=16, gpus=2),
    Fault("one core", ("one_core",), _busy_cpus(1), "shared", (1, 1), cpus=8),
    Fault("few cores", ("low_cpu",), _busy_cpus(4.5), nodes=(1, 2)),
    Fault("uneven work", ("imbalance", "straggler"), _uneven, nodes=(4, 4)),
    Fault("hang", ("stall",), _hang),
    Fault("hang beside others", ("stall",), _hang, "shared", (1, 1), cpus=8, odds=0.5),
    Fault("late hang", ("stall",), _hang, nodes=(1, 1), minutes=(1200, 1200), odds=0.2),
    Fault("slow node", ("straggler",), _slow_node, nodes=(4, 8)),
    Fault("slow node of 96", ("straggler",), _slow_node, "wide", (96, 96), (20, 25), odds=0.15),
    Fault("node dips", ("straggler",), _node_dips, nodes=(4, 6), minutes=(50, 90)),
    Fault("metadata storm", _STORM, _storm),
    Fault("metadata burst", _STORM, _burst, odds=0.5),
    Fault("burst in a day", _STORM, _burst, nodes=(1, 1), minutes=(1440, 1440), odds=0.15),
    # Lustre's counters are the node's, so this one only tempts a verdict on its neighbours.
    Fault("storm beside others", (), _storm, "shared", (1, 1), cpus=4, odds=1.5),
    Fault("memory leak", ("memory_growth",), _leak),
    Fault("memory nearly full", ("memory_limit",), _nearly_full, "shared", (1, 1), cpus=8),
    Fault("failure", ("failed",), _FAILED, minutes=(2, 20), needs_accounting=True),
    Fault("timeout", ("timeout",), _ends("TIMEOUT", (0, 0)), needs_accounting=True, odds=0.5),
    Fault(
        "out of memory",
        ("out_of_memory",),
        _ends("OUT_OF_MEMORY", (0, 125)),
        needs_accounting=True,
        odds=0.5,
    ),
    Fault("node crashes", ("node_failed",), _crash, nodes=(2, 4), needs_accounting=True),
    Fault("collectors die", ("silent",), _silence, nodes=(2, 4), needs_accounting=True),
)
