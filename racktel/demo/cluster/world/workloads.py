"""Healthy jobs, as varied as real ones."""

from random import Random

import numpy as np

from racktel.demo.cluster.world import model
from racktel.demo.cluster.world.model import (
    CPU,
    DISK,
    ETHERNET,
    FABRIC,
    GIB,
    GPU,
    METADATA,
    MIB,
    READ,
    SLOT,
    WRITE,
    SimulatedRun,
    Task,
)

_MEMORY_A_CPU = model.NODE_MEMORY * 15 // 16 // model.NODE_CPUS


def slots_of(minutes: float) -> int:
    return max(round(minutes * 60 / SLOT), 1)


def steady(chance: Random, nodes: int, cpus: int, gpus: int, minutes: float) -> SimulatedRun:
    """It starts up, then works evenly to the end."""
    slots, memory = slots_of(minutes), cpus * _MEMORY_A_CPU
    noise = np.random.default_rng(chance.getrandbits(64))
    level = np.zeros(model.COLUMNS)
    level[CPU] = cpus * (chance.uniform(0.1, 0.6) if gpus else chance.uniform(0.7, 0.97))
    level[GPU : GPU + gpus] = chance.uniform(0.45, 0.93)
    level[[READ, WRITE, DISK]] = [chance.uniform(0.2, 2) * MIB for _ in range(3)]
    level[METADATA], level[ETHERNET] = chance.uniform(1, 40), chance.uniform(1, 100) * MIB
    level[FABRIC] = chance.uniform(50, 900) * MIB * (nodes > 1)
    startup = min(round(slots * chance.uniform(0.01, 0.08)), slots_of(5))
    is_serial, wanted = chance.random() < 0.5, memory * chance.uniform(0.45, 0.75)
    together = noise.normal(1, 0.02, (slots, 1))  # the ranks wait for each other
    tasks = []
    for place in range(nodes):
        rates = level * together * noise.normal(chance.uniform(0.97, 1), 0.02, (slots, len(level)))
        rates[:startup] *= 0.02
        if place == 0 or not is_serial:  # reading the input
            rates[:startup, CPU], rates[:startup, READ] = min(cpus, 2) * 0.45, 150 * MIB
            rates[:startup, METADATA] = 300
        rates[:, CPU] = rates[:, CPU].clip(0, cpus)
        rates[:, GPU:] = rates[:, GPU:].clip(0, 1)
        filled = np.minimum(np.arange(1, slots + 1) / (startup + 1), 1)
        need = wanted * filled * chance.uniform(0.95, 1) * noise.normal(1, 0.001, slots)
        tasks.append(Task(rates, need, filled * min(GIB, memory / 50)))
    run = SimulatedRun("train" if gpus else "solver", tasks, cpus, memory, gpus)
    run.time_limit = 60 * round(minutes * chance.uniform(1.2, 1.9) + 1)
    return run


def _checkpoints(run: SimulatedRun, chance: Random) -> None:
    period, length = slots_of(chance.uniform(6, 20)), slots_of(chance.uniform(0.3, 1.5))
    writing = np.arange(run.slots) % period >= period - length
    rate = chance.uniform(80, 600) * MIB
    for task in run.tasks:
        task.rates[writing, CPU] *= 0.06
        task.rates[writing, GPU:] = 0
        task.rates[writing, WRITE], task.rates[writing, METADATA] = rate, 400


def _io_rank(run: SimulatedRun, chance: Random) -> None:
    """The first node writes for all, and computes less."""
    if len(run.tasks) > 2:
        run.tasks[0].rates[:, CPU] *= chance.uniform(0.2, 0.9)
        run.tasks[0].rates[:, WRITE] += chance.uniform(40, 400) * MIB


def _phases(run: SimulatedRun, chance: Random) -> None:
    """All nodes go between a heavier and a lighter part of the work."""
    period, lighter = slots_of(chance.uniform(1, 8)), chance.uniform(0.55, 0.85)
    for task in run.tasks:
        task.rates[np.arange(run.slots) // period % 2 == 1, CPU] *= lighter


def _writes_results(run: SimulatedRun, chance: Random) -> None:
    last = min(round(run.slots * chance.uniform(0.02, 0.07)), slots_of(6))
    for task in run.tasks if last else ():
        task.rates[-last:, CPU] *= 0.04
        task.rates[-last:, GPU:] = 0
        task.rates[-last:, WRITE] = 250 * MIB


def _streams_files(run: SimulatedRun, chance: Random) -> None:
    """Its page cache grows until it fills the limit."""
    rate = chance.uniform(30, 300) * MIB
    for task in run.tasks:
        task.rates[:, READ] += rate
        task.cache += rate * SLOT * np.arange(run.slots)


def _spikes(run: SimulatedRun, chance: Random) -> None:
    """For seconds it needs far more, some time after it has dropped a large cache."""
    at = int(run.slots * chance.uniform(0.55, 0.7))
    for task in run.tasks if run.slots >= slots_of(10) else ():
        task.need *= 0.25
        task.cache[run.slots // 10 : run.slots // 4] = run.memory * 0.4
        task.need[at] = run.memory * chance.uniform(0.7, 0.82)


def _scratch_file(run: SimulatedRun, chance: Random) -> None:
    """Between two polls it writes a large file and removes it."""
    at = int(run.slots * chance.uniform(0.4, 0.7))
    for task in run.tasks if run.slots >= slots_of(10) else ():
        task.cache[at : at + 2] = run.memory


def vary(run: SimulatedRun, chance: Random) -> None:
    """Gives it habits that are no faults."""
    for habit, odds in (_checkpoints, 0.35), (_io_rank, 0.3), (_phases, 0.3):
        if chance.random() < odds:
            habit(run, chance)
    if chance.random() < 0.3:
        _writes_results(run, chance)
    if chance.random() < 0.45:
        chance.choice([_streams_files, _spikes, _scratch_file])(run, chance)


def suspend(run: SimulatedRun, first: int, slots: int) -> None:
    """It keeps its memory, and does nothing."""
    run.suspended = first, first + slots
    for task in run.tasks:
        task.rates = np.insert(task.rates, [first] * slots, 0, axis=0)
        task.need = np.insert(task.need, [first] * slots, task.need[first - 1])
        task.cache = np.insert(task.cache, [first] * slots, task.cache[first - 1])


def two_steps(run: SimulatedRun, chance: Random) -> None:
    """For a short while between two steps, only its batch script runs."""
    first = int(run.slots * chance.uniform(0.3, 0.6))
    last = first + max(int(run.slots * chance.uniform(0.01, 0.05)), 1)
    run.tasks[0].rates[first:last] *= 0.03
    for task in run.tasks[1:]:
        task.rates[first:last] = task.need[first:last] = task.cache[first:last] = 0
        task.pause = first, last
