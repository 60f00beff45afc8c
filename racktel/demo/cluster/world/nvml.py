"""Stands in for the `pynvml` module on one simulated node."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from racktel.demo.cluster.world import books, processors
from racktel.demo.cluster.world.model import GIB, GPU, SimulatedNode
from racktel.demo.cluster.world.slurmd import pid_of

_PROCESS_MEMORY = 20 * GIB


class _NvmlError(Exception):
    value = "NVML_ERROR_NOT_SUPPORTED"


class SimulatedNvml:
    """A handle is a GPU's place on the PCI bus. What is not here is "not supported"."""

    NVMLError = _NvmlError

    def __init__(self, node: SimulatedNode) -> None:
        self._node = node
        self._busy: dict[int, float] = {}
        self._pids: dict[int, list[int]] = {}
        self._joules: list[float] = []
        self._now = 0.0
        self._calls: dict[str, Callable[..., Any]] = {
            "Init": lambda: None,
            "Shutdown": lambda: None,
            "SystemGetDriverVersion": lambda: "simulated",
            "DeviceGetCount": lambda: len(node.gpu_minors),
            "DeviceGetHandleByIndex": lambda index: index,
            "DeviceGetName": lambda gpu: "Simulated GPU",
            "DeviceGetUUID": lambda gpu: f"GPU-{node.name}-{gpu}",
            "DeviceGetMinorNumber": lambda gpu: node.gpu_minors[gpu],
            "DeviceGetPciInfo": lambda gpu: SimpleNamespace(domain=0, bus=16 * gpu, device=0),
            "DeviceGetTotalEnergyConsumption": lambda gpu: int(self._joules[gpu] * 1000),
            "DeviceGetUtilizationRates": lambda gpu: SimpleNamespace(
                gpu=round(100 * self._busy.get(gpu, 0)), memory=0
            ),
            "DeviceGetMemoryInfo": lambda gpu, *_: SimpleNamespace(
                used=_PROCESS_MEMORY * len(self._pids.get(gpu, ())), total=80 * GIB
            ),
            "DeviceGetComputeRunningProcesses": lambda gpu: [
                SimpleNamespace(pid=pid, usedGpuMemory=_PROCESS_MEMORY)
                for pid in self._pids.get(gpu, ())
            ],
        }
        if node.processor:
            self._calls["DeviceGetClockInfo"] = lambda gpu, _: round(
                processors.gpu_hertz(node, gpu, self._now) / 1e6
            )

    def show(self, booted: float, now: float) -> None:
        self._now = now
        totals, gpus = books.node_totals(self._node, booted, now), self._node.gpu_minors
        self._joules = [books.gpu_joules(totals, now - booted, gpu) for gpu in range(len(gpus))]
        self._busy, self._pids = {}, {}
        for run, task in self._node.work:
            for own, gpu in enumerate(task.gpus if run.start <= now < run.end else ()):
                rates = task.rates[:, GPU + own]
                self._busy[gpu] = self._busy.get(gpu, 0) + rates[task.slot(now - run.start)]
                if rates.any():
                    self._pids.setdefault(gpu, []).append(pid_of(run))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("NVML_"):
            return name
        if not name.startswith("nvml"):
            raise AttributeError(name)
        return self._calls.get(name[4:], _refuse)


def _refuse(*arguments: object) -> None:
    raise _NvmlError
