"""Which GPUs are which job's, by what the scheduler gave and where the jobs' processes are."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from racktel.jobs.node.gpus import Gpu
from racktel.jobs.node.gres import GpuOrder
from racktel.jobs.node.tracked import TrackedJob


class GpuUse(NamedTuple):
    gpu: Gpu
    utilization: float | None
    memory: int | None


class GpuOwners:
    def __init__(self) -> None:
        self._counts_by_minor = False  # as the jobs' processes have shown, where no file says

    def uses(
        self,
        gpus: list[Gpu],
        jobs: list[TrackedJob],
        pids: Mapping[str, set[int]],
        order: GpuOrder | list[int],
    ) -> dict[str, list[GpuUse]]:
        """By job id. `gpus` are in PCI order. A job of which nothing is known is left out."""
        numbered = self._as_slurm_counts(gpus, jobs, pids, order)
        given = {job.id: _given(job, gpus, numbered) for job in jobs}
        holders = Counter(name for names in given.values() for name in names)
        in_jobs = set().union(*pids.values())
        found = {}
        for job in jobs:
            own, uses = pids.get(job.id, set()), []
            others = in_jobs - own
            for gpu in gpus:
                here = gpu.memory_by_pid.keys()
                is_given = gpu.name in given[job.id]
                # Its processes may be unknown, or have other numbers in a container.
                is_sole = holders[gpu.name] == 1 if is_given else job.owns_node and bool(here)
                if is_given or is_sole or own & here:
                    uses.append(_use(gpu, own, is_sole and not others & here))
            if uses or job.facts.lists_gpus:
                found[job.id] = uses
        return found

    def _as_slurm_counts(
        self,
        gpus: list[Gpu],
        jobs: list[TrackedJob],
        pids: Mapping[str, set[int]],
        order: GpuOrder | list[int],
    ) -> Mapping[int, Gpu]:
        by_pci = dict(enumerate(gpus))
        by_minor = {gpu.minor: gpu for gpu in gpus}
        if order is GpuOrder.PCI or len(by_minor) < len(gpus):  # slices are always detected
            return by_pci
        if isinstance(order, list):
            return {at: by_minor[minor] for at, minor in enumerate(order) if minor in by_minor}

        def matches(numbered: Mapping[int, Gpu]) -> int:
            return sum(
                bool(pids.get(job.id, set()) & numbered[number].memory_by_pid.keys())
                for job in jobs
                for number in job.facts.gpus
                if number in numbered
            )

        if lead := matches(by_minor) - matches(by_pci):
            self._counts_by_minor = lead > 0
        return by_minor if self._counts_by_minor else by_pci


def _given(job: TrackedJob, gpus: list[Gpu], numbered: Mapping[int, Gpu]) -> set[str]:
    facts = job.facts
    named = {gpu.name for gpu in gpus if gpu.uuid in facts.gpu_uuids}
    if named and len(named) >= len(facts.gpus):
        return named
    if facts.gpus or facts.lists_gpus:
        return {numbered[number].name for number in facts.gpus if number in numbered}
    return {gpu.name for gpu in gpus} if job.owns_node else set()


def _use(gpu: Gpu, pids: set[int], is_sole: bool) -> GpuUse:
    own = pids & gpu.memory_by_pid.keys()
    memory = sum(gpu.memory_by_pid[pid] for pid in own)
    if own == gpu.memory_by_pid.keys() and (own or is_sole):
        return GpuUse(gpu, gpu.utilization, memory if own or gpu.memory is not None else None)
    if is_sole:
        return GpuUse(gpu, gpu.utilization, sum(gpu.memory_by_pid.values()) or gpu.memory)
    if gpu.utilization_by_pid is None:  # not even a 0, or only its idle moments would be known
        return GpuUse(gpu, None, memory)
    return GpuUse(gpu, min(sum(gpu.utilization_by_pid.get(pid, 0) for pid in own), 1.0), memory)
