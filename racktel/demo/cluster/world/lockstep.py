"""Parallel programs, and what each of their nodes shows when some are faster than others."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np

from racktel.demo.cluster.world import workloads
from racktel.demo.cluster.world.model import CPU, GPU, NODE_CPUS, NODE_GPUS, SimulatedRun, TaskPace

_TURBO = 0.15  # of its highest clock, which a processor loses when all cores compute
_GPU_HERTZ = 1.4e9


class ParallelProgram(NamedTuple):
    name: str
    waits: str  # its ranks `spin` or `sleep` until the slowest arrives, or are `loose`
    busy: float  # the most that a node is, unless it spins
    memory_bound: float  # the share of its time that no clock shortens
    instructions: float  # a cycle
    spinning: float  # likewise, while it spins
    extra_work: dict[int, float]  # by place in the job; -1 is the last
    slope: float = 0.0  # more work on the last node than on the first


class NodeCondition(NamedTuple):
    """A node for the time of one job. 1 is as built."""

    top_hertz: float
    clock: float = 1.0
    memory: float = 1.0  # the speed of all but the clock
    cpu_left: float = 1.0  # by whatever else runs there
    gpu_clocks: tuple[float, ...] = (1.0,) * NODE_GPUS
    throttles: float = 0.0  # a second


def draw_program(name: str, chance: Random) -> ParallelProgram:
    extra = {}
    if chance.random() < 0.5:  # the first node reads, writes and hands out work
        extra[0] = chance.choice([chance.uniform(0.05, 0.25), -chance.uniform(0.1, 0.6)])
    if chance.random() < 0.25:  # one part of the domain is harder
        extra[chance.choice([1, 2, 3, -1])] = chance.uniform(0.05, 0.3)
    if chance.random() < 0.15:  # the ranks do not fill the last node
        extra[-1] = -chance.uniform(0.05, 0.4)
    return ParallelProgram(
        name,
        chance.choices(["spin", "sleep", "loose"], [5, 4, 1])[0],
        chance.uniform(0.8, 0.98),
        chance.uniform(0, 0.6),
        chance.uniform(0.8, 2.5),
        chance.uniform(0.5, 2),
        extra,
        chance.uniform(0.05, 0.25) * (chance.random() < 0.1),
    )


def run_of(
    program: ParallelProgram,
    nodes: Sequence[NodeCondition],
    gpus: int,
    minutes: float,
    chance: Random,
) -> SimulatedRun:
    run = workloads.steady(chance, len(nodes), NODE_CPUS, gpus, minutes)
    work = np.array([chance.gauss(1, 0.01) for _ in nodes])
    work *= 1 + program.slope * np.linspace(0, 1, len(nodes))
    for place, extra in program.extra_work.items():
        work[min(place, len(nodes) - 1)] *= 1 + extra
    speeds = np.array([_speed(program, node, gpus) for node in nodes])
    left = np.array([1 if gpus else node.cpu_left for node in nodes])
    steps = work / speeds / left
    computing = left * (1 if program.waits == "loose" else steps / steps.max())
    is_spinning = program.waits == "spin"
    busy = 0.995 * left if is_spinning else program.busy * computing
    for place, (task, node) in enumerate(zip(run.tasks, nodes, strict=True)):
        loads = task.rates[:, GPU : GPU + gpus] if gpus else task.rates[:, CPU : CPU + 1]
        whole, is_working = 1 if gpus else NODE_CPUS, loads > 0.3 * np.median(loads)
        shares = busy[place] * (1 if is_spinning else loads / np.median(loads))
        loads[:] = np.where(is_working, np.minimum(shares, 1) * whole, loads)
        hertz = node.top_hertz * node.clock * (1 - _TURBO * computing[place])
        useful = program.instructions * speeds[place]
        if is_spinning:
            share = computing[place] / left[place]
            useful = useful * share + program.spinning * hertz * (1 - share)
        gpu_hertz = tuple(_GPU_HERTZ * clock for clock in node.gpu_clocks)
        task.pace = TaskPace(float(hertz), float(useful), gpu_hertz, node.throttles)
    workloads.vary(run, chance)
    run.program = program.name
    return run


def _speed(program: ParallelProgram, node: NodeCondition, gpus: int) -> float:
    """In cycles of a sound node a second."""
    clock, bound = min(node.gpu_clocks) if gpus else node.clock, program.memory_bound
    return node.top_hertz * (1 - _TURBO) * node.memory / (bound + (1 - bound) / clock)
