"""Which job uses which GPU, from NVML and the jobs' processes. It may block."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from racktel.errors import RacktelError


@dataclass
class Gpu:
    index: int
    minor: int  # /dev/nvidia<minor>, the order in which Slurm counts
    utilization: float | None
    memory: int | None
    memory_by_pid: dict[int, int]
    utilization_by_pid: dict[int, float] | None


def share_of(
    gpu: Gpu, pids: set[int], allocated: list[int], owns_node: bool
) -> tuple[float | None, int | None] | None:
    """A job's utilization and memory, or None if the GPU is not the job's."""
    own = pids & gpu.memory_by_pid.keys()
    is_given = gpu.minor in allocated if allocated else owns_node
    if not own and not is_given:
        return None
    memory = sum(gpu.memory_by_pid[pid] for pid in own)
    if own == gpu.memory_by_pid.keys():
        return gpu.utilization, memory
    if owns_node and not own:  # its processes are not known, or have other numbers in a container
        return gpu.utilization, gpu.memory
    if gpu.utilization_by_pid is None:
        return None, memory
    return min(sum(gpu.utilization_by_pid.get(pid, 0) for pid in own), 1.0), memory


class Gpus:
    def __init__(self, root: Path) -> None:
        self._signs = root / "proc/driver/nvidia", root / "dev/nvidiactl"
        self._nvml: Any = None
        self._sampled_until: dict[int, int] = {}

    def present(self) -> bool:
        return any(path.exists() for path in self._signs)

    def read(self) -> list[Gpu]:
        import pynvml

        try:
            if self._nvml is None:
                pynvml.nvmlInit()
                self._nvml = pynvml
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            raise RacktelError(f"NVML: {error}") from None
        found = []
        for index in range(count):
            if (handle := self._ask("GetHandleByIndex", index)) is not None:
                found.append(self._read_one(index, handle))
        return found

    def _ask(self, call: str, *arguments: object) -> Any:
        """None for what this GPU cannot say; one in MIG mode has no utilization."""
        try:
            return getattr(self._nvml, f"nvmlDevice{call}")(*arguments)
        except self._nvml.NVMLError:
            return None

    def _read_one(self, index: int, handle: Any) -> Gpu:
        rates, memory = self._ask("GetUtilizationRates", handle), self._ask("GetMemoryInfo", handle)
        by_pid: dict[int, int] = {}
        for process in self._ask("GetComputeRunningProcesses", handle) or ():
            by_pid[process.pid] = by_pid.get(process.pid, 0) + (process.usedGpuMemory or 0)
        busy = None
        since = self._sampled_until.get(index, 0)
        if len(by_pid) > 1 and (samples := self._ask("GetProcessUtilization", handle, since)):
            samples = sorted(samples, key=lambda sample: sample.timeStamp)
            self._sampled_until[index] = samples[-1].timeStamp
            busy = {sample.pid: sample.smUtil / 100 for sample in samples}
        minor = self._ask("GetMinorNumber", handle)
        return Gpu(
            index,
            index if minor is None else minor,
            None if rates is None else rates.gpu / 100,
            None if memory is None else memory.used,
            by_pid,
            busy,
        )

    def close(self) -> None:
        if self._nvml:
            with contextlib.suppress(self._nvml.NVMLError):
                self._nvml.nvmlShutdown()
            self._nvml = None
