"""A node's processors: how fast they run each task, and what /sys and the counters show of that."""

from random import Random
from typing import NamedTuple

from racktel.demo.cluster.world.files import Files
from racktel.demo.cluster.world.model import CPU, GPU, NODE_CPUS, SimulatedNode

_IDLE_CLOCK = 0.4  # of the highest
_SHOWN_CPUS = 2  # each stands for half of them, to save time
_IDLE_GPU_HERTZ = 210e6


class Counted(NamedTuple):
    cycles: float
    instructions: float
    throttles: int


def counted(node: SimulatedNode, now: float) -> Counted:
    cycles = instructions = throttles = 0.0
    for run, task in node.work:
        if task.pace and run.start < now:
            busy = task.done(now - run.start)[CPU]
            cycles += busy * task.pace.hertz
            instructions += busy * task.pace.instructions
            throttles += task.pace.throttles * (min(now, run.end) - run.start)
    return Counted(cycles, instructions, int(throttles))


def cpu_hertz(node: SimulatedNode, now: float) -> float:
    """The mean over its CPUs at one glance, at which some of them sleep."""
    assert node.processor
    hertz = idle = _IDLE_CLOCK * node.processor.top_hertz
    for run, task in node.work:
        if task.pace and run.start <= now < run.end:
            busy = task.rates[task.slot(now - run.start), CPU] / NODE_CPUS
            hertz += (task.pace.hertz - idle) * busy
    return float(hertz * Random(f"{node.name}/{now}").gauss(1, 0.02))


def gpu_hertz(node: SimulatedNode, gpu: int, now: float) -> float:
    for run, task in node.work:
        if task.pace and run.start <= now < run.end and gpu in task.gpus:
            if task.rates[task.slot(now - run.start), GPU + task.gpus.index(gpu)] > 0.1:
                return task.pace.gpu_hertz[gpu] * Random(f"{node.name}/{gpu}/{now}").gauss(1, 0.01)
    return _IDLE_GPU_HERTZ


def show(node: SimulatedNode, files: Files, now: float) -> None:
    assert node.processor
    model, top_hertz, has_cpufreq, _ = node.processor
    files.write("proc/cpuinfo", f"processor\t: 0\nmodel name\t: {model}\n\nprocessor\t: 1")
    hertz, throttles = cpu_hertz(node, now), counted(node, now).throttles
    for cpu in range(_SHOWN_CPUS if has_cpufreq else 0):
        folder = f"sys/devices/system/cpu/cpu{cpu}"
        files.write(f"{folder}/cpufreq/scaling_cur_freq", round(hertz / 1000))
        files.write(f"{folder}/cpufreq/cpuinfo_max_freq", round(top_hertz / 1000))
        files.write(f"{folder}/topology/physical_package_id", 0)
        files.write(f"{folder}/topology/core_id", cpu)
        files.write(f"{folder}/thermal_throttle/package_throttle_count", throttles)
