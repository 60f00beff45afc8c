"""Faults of hardware under a job, and what looks like them. Each case has nodes of its own."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from racktel.demo.cluster.world import workloads
from racktel.demo.cluster.world.model import (
    CPU,
    DISK,
    GPU,
    NODE_CPUS,
    NODE_GPUS,
    SLOT,
    Outage,
    SimulatedNode,
    SimulatedRun,
    Task,
)
from racktel.demo.cluster.world.slurmd import pid_of

_MEMORY_ERROR = "EDAC MC1: 1 UE memory read error on CPU_SrcID#1_MC#0_Chan#2_DIMM#0"
_CORRECTED = "EDAC MC0: 1 CE memory read error on CPU_SrcID#0_MC#0_Chan#1_DIMM#0"
_MACHINE_CHECK = "mce: [Hardware Error]: CPU 7: Machine Check Exception: 5 Bank 4: b200000000070005"
_DISK_ERROR = "I/O error, dev sda, sector 81234 op 0x1:(WRITE) flags 0x0 phys_seg 1 prio class 2"


class Truth(NamedTuple):
    """What should be said about the run."""

    host: SimulatedNode | None = None  # whose part it used while that was faulty
    lost: float = 0.0  # seconds of the whole job; 0 if it was not harmed
    keeps: tuple[str, ...] = ()  # codes of blame, one of which must stay


class Breakdown(NamedTuple):
    name: str
    plant: Callable[[SimulatedRun, Task, Random], Truth]  # with the task that is struck
    nodes: tuple[int, int] = (1, 2)
    gpus: int = 0


def _log(task: Task, when: float, line: str) -> None:
    task.node.kernel_lines.append((when, line))


def _xid(run: SimulatedRun, task: Task, when: float, number: int, gpu: int | None = None) -> None:
    place = task.gpus[0] if gpu is None else gpu
    process = f"pid={pid_of(run)}, name=python3" if number < 46 else "pid='<unknown>'"
    _log(task, when, f"NVRM: Xid (PCI:0000:{16 * place:02x}:00): {number}, {process}, Ch 00000008")


def _fail(run: SimulatedRun, *exits: tuple[int, int], chance: Random) -> float:
    run.state, run.exit = "FAILED", chance.choice(exits or ((1, 0), (0, 11), (0, 6)))
    return run.end - run.start


def _midway(run: SimulatedRun, chance: Random) -> int:
    return int(run.slots * chance.uniform(0.3, 0.6))


def _hang(run: SimulatedRun, at: int) -> None:
    for task in run.tasks:
        task.rates[at:] *= 0.001


def _gpu_falls_off(run: SimulatedRun, task: Task, chance: Random) -> Truth:
    _xid(run, task, run.end - chance.uniform(2, 150), 79)
    return Truth(task.node, _fail(run, chance=chance))


def _gpu_memory_hangs(run: SimulatedRun, task: Task, chance: Random) -> Truth:
    _hang(run, at := _midway(run, chance))
    _xid(run, task, run.at(at) - 3, 48)
    _xid(run, task, run.at(at) - 2, 43)  # the driver then stops the program's channel
    run.state = chance.choice(["TIMEOUT", "CANCELLED"])
    return Truth(task.node, run.end - run.start)


def _kills(line: str, *exits: tuple[int, int]) -> Callable[[SimulatedRun, Task, Random], Truth]:
    def plant(run: SimulatedRun, task: Task, chance: Random) -> Truth:
        _log(task, run.end - chance.uniform(1, 90), line)
        return Truth(task.node, _fail(run, *exits, chance=chance))

    return plant


def _machine_check(run: SimulatedRun, task: Task, chance: Random) -> Truth:
    at = run.slots - workloads.slots_of(chance.uniform(2, 6))
    _hang(run, at)
    task.rates[at:] = 0
    run.state, run.exit, run.crashes = "NODE_FAIL", (1, 0), {task: at}
    _log(task, run.at(at) - chance.uniform(1, 20), _MACHINE_CHECK)
    task.node.outages.append(Outage("crash", run.at(at), run.end + 300))
    return Truth(task.node, run.end - run.start)


def _fan(is_old: bool) -> Callable[[SimulatedRun, Task, Random], Truth]:
    def plant(run: SimulatedRun, task: Task, chance: Random) -> Truth:
        at, speed = 0 if is_old else _midway(run, chance), chance.uniform(0.45, 0.75)
        task.rates[at:, CPU] *= speed
        task.node.failed_parts["fan"] = run.at(at) - (3600 if is_old else chance.uniform(5, 60))
        return Truth(task.node, (1 - speed) * (run.slots - at) * SLOT)

    return plant


def _spare_supply(run: SimulatedRun, task: Task, chance: Random) -> Truth:
    workloads.vary(run, chance)
    task.node.failed_parts["power_supply"] = run.at(_midway(run, chance))
    return Truth(task.node)


def _unbalanced(has_fault: bool) -> Callable[[SimulatedRun, Task, Random], Truth]:
    def plant(run: SimulatedRun, task: Task, chance: Random) -> Truth:
        task.rates[:, CPU] *= chance.uniform(0.3, 0.6)
        when = run.at(_midway(run, chance))
        _log(task, when, _CORRECTED)
        if has_fault:
            task.node.failed_parts["power_supply"] = when
        return Truth(task.node if has_fault else None, keeps=("imbalance", "straggler"))

    return plant


def _other_gpu(run: SimulatedRun, task: Task, chance: Random) -> Truth:
    other = chance.choice([gpu for gpu in range(NODE_GPUS) if gpu not in task.gpus])
    _xid(run, task, run.end - chance.uniform(2, 150), chance.choice([79, 48]), other)
    _fail(run, chance=chance)
    return Truth(keeps=("failed",))


def _unused_disk(run: SimulatedRun, task: Task, chance: Random) -> Truth:
    task.rates[:, DISK] = 0
    _kills(_DISK_ERROR)(run, task, chance)
    return Truth(keeps=("failed",))


def _afterwards(run: SimulatedRun, task: Task, chance: Random) -> Truth:
    _log(task, run.end + chance.uniform(20, 200), _MEMORY_ERROR)
    _fail(run, chance=chance)
    return Truth(keeps=("failed",))


def _programs_xid(run: SimulatedRun, task: Task, chance: Random) -> Truth:
    _xid(run, task, run.end - chance.uniform(2, 30), chance.choice([13, 31, 43]))
    _fail(run, chance=chance)
    return Truth(keeps=("failed",))


def _out_of_memory(run: SimulatedRun, task: Task, chance: Random) -> Truth:
    run.state, run.exit, task.need[-2:] = "OUT_OF_MEMORY", (0, 125), run.memory
    cgroup = f"/system.slice/slurmstepd.scope/job_{run.id}"
    line = "oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=task_0,mems_allowed=0-1,"
    _log(task, run.end - 2, f"{line}oom_memcg={cgroup},task_memcg={cgroup}/step_0,task=lmp,pid=7")
    return Truth(keeps=("out_of_memory",))


def _old_fault_own_failure(run: SimulatedRun, task: Task, chance: Random) -> Truth:
    if chance.random() < 0.5:
        task.node.failed_parts[chance.choice(["fan", "power_supply"])] = run.start - 3600
    else:
        _log(task, run.start + chance.uniform(60, 300), _MEMORY_ERROR)
    _fail(run, chance=chance)
    return Truth(task.node, keeps=("failed",))


def _hang_then_fault(run: SimulatedRun, task: Task, chance: Random) -> Truth:
    _hang(run, at := _midway(run, chance))
    _log(task, run.at(at) + chance.uniform(240, 360), _MEMORY_ERROR)
    run.state = "CANCELLED"
    return Truth(task.node, keeps=("stall",))


def _idle_gpu_and_wear(run: SimulatedRun, task: Task, chance: Random) -> Truth:
    task.rates[:, GPU] = 0
    _xid(run, task, run.at(_midway(run, chance)), 63)
    return Truth(keeps=("idle_gpus",))


HARMFUL = (
    Breakdown("GPU falls off the bus", _gpu_falls_off, gpus=2),
    Breakdown("GPU memory error hangs it", _gpu_memory_hangs, gpus=1),
    Breakdown("memory error kills it", _kills(_MEMORY_ERROR, (0, 7), (135, 0))),
    Breakdown("disk error kills it", _kills(_DISK_ERROR, (1, 0))),
    Breakdown("machine check", _machine_check),
    Breakdown("fan fails", _fan(False), (2, 4)),
    Breakdown("fan had failed", _fan(True), (4, 4)),
)
LOOK_ALIKES = (
    Breakdown("spare power supply fails", _spare_supply, (1, 3)),
    Breakdown("unbalanced program", _unbalanced(False), (2, 3)),
    Breakdown("unbalanced program, harmless fault", _unbalanced(True), (2, 4)),
    Breakdown("fault of another GPU", _other_gpu, (1, 1), 2),
    Breakdown("fault of an unused disk", _unused_disk, (1, 1)),
    Breakdown("fault after the end", _afterwards, (1, 1)),
    Breakdown("program's Xid", _programs_xid, (1, 1), 1),
    Breakdown("out of memory", _out_of_memory, (1, 1)),
    Breakdown("own failure, long after a fault", _old_fault_own_failure, (1, 1)),
    Breakdown("own hang, then a fault", _hang_then_fault, (1, 1)),
    Breakdown("idle GPU that corrects an error", _idle_gpu_and_wear, (1, 1), 2),
)


def run_for(case: Breakdown, chance: Random) -> SimulatedRun:
    cpus = 8 if case.gpus else NODE_CPUS
    return workloads.steady(
        chance, chance.randint(*case.nodes), cpus, case.gpus, chance.uniform(16, 26)
    )
