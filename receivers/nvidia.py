"""NVIDIA GPUs, through the driver's management library (NVML)."""

import contextlib
import ctypes
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from racktel.api import (
    Absent,
    BlockingCalls,
    Context,
    Metric,
    RacktelError,
    Readings,
    SourceSettings,
    setting,
)
from racktel.model.resource import PID
from racktel.system import kernel_files

from .events.witness import WitnessedSource
from .nvidia_health import HEALTH_METRICS, GpuHealth

_GPU = "gpu, uuid"  # `gpu` is NVML's index, as nvidia-smi shows it
INFO = Metric.gauge("gpu.info", "", "Always 1", labels=f"{_GPU}, model, driver", integer=True)
UP = Metric.gauge("gpu.up", "", "0 if the GPU no longer answers", labels=_GPU, integer=True)
UTILIZATION = Metric.gauge("gpu.utilization", "1", "Share of time a kernel ran", labels=_GPU)
MEMORY_ACTIVITY = Metric.gauge(
    "gpu.memory.activity", "1", "Share of time memory was read or written", labels=_GPU
)
MEMORY_USAGE = Metric.gauge("gpu.memory.usage", "By", "Memory in use", labels=_GPU, integer=True)
MEMORY_LIMIT = Metric.gauge("gpu.memory.limit", "By", "Memory fitted", labels=_GPU, integer=True)
POWER = Metric.gauge("gpu.power", "W", "Power drawn", labels=_GPU)
POWER_LIMIT = Metric.gauge("gpu.power.limit", "W", "The enforced power limit", labels=_GPU)
ENERGY = Metric.counter(
    "gpu.energy", "J", "Energy since the driver loaded", labels=_GPU, integer=False
)
TEMPERATURE = Metric.gauge("gpu.temperature", "Cel", "Temperature of the die", labels=_GPU)
CLOCK = Metric.gauge(
    "gpu.clock", "Hz", "Clock of `sm` or `memory`", labels=f"{_GPU}, domain", integer=True
)
ECC_ERRORS = Metric.counter(
    "gpu.ecc.errors",
    "{error}",
    "Memory errors since the driver loaded: `corrected` or `uncorrected`",
    labels=f"{_GPU}, type",
)
PROCESSES = Metric.gauge(
    "gpu.processes", "{process}", "Compute processes", labels=_GPU, integer=True
)
PROCESS_INFO = Metric.gauge(
    "gpu.process.info",
    "",
    "1 for each process on a GPU; its resource has `process.pid`",
    labels=f"{_GPU}, command",
    integer=True,
)
PROCESS_MEMORY = Metric.gauge(
    "gpu.process.memory.usage", "By", "GPU memory of that process", labels=_GPU, integer=True
)

SONAME = "libnvidia-ml.so.1"
CONTROL_DEVICE = "/dev/nvidiactl"
LOOK_AGAIN_SECONDS = 60
MAX_PROCESSES = 256  # on one GPU


class NvidiaSettings(SourceSettings):
    root_path: str = setting("Where the host's /proc is, for the names of processes.", default="/")
    library: str = setting("NVML, by name or path.", default=SONAME)
    processes: bool = setting("Report each process that uses a GPU.", default=True)
    health: bool = setting(
        "Report retired memory, throttling, NVLink and MIG instances, as dcgm-exporter names them.",
        default=True,
    )


@dataclass
class _Sample:
    # A metric, its value, its labels, and the process that it is about (or 0).
    values: list[tuple[Metric, float | None, dict[str, str], int]] = field(default_factory=list)
    problems: list[tuple[str, str]] = field(default_factory=list)


@dataclass
class _Gpu:
    handle: Any
    labels: dict[str, str]
    model: str


def _is_barred(device: str) -> bool:
    """NVML can take a device that a sandbox bars for a driver that is not loaded."""
    try:
        os.close(os.open(device, os.O_RDWR))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


class _Nvml:
    """An open session. Every call may block."""

    def __init__(self, settings: NvidiaSettings) -> None:
        try:  # pynvml asks for the soname, and so gets the library that is loaded here
            ctypes.CDLL(settings.library)
        except OSError as error:
            if settings.library != SONAME:
                raise RacktelError(f"cannot load `library`: {error}") from None
            raise Absent(f"there is no NVIDIA driver ({SONAME})") from None
        import pynvml

        self._api = api = pynvml
        self._settings = settings
        self._gpus: dict[int, _Gpu] = {}
        try:
            api.nvmlInit()
        except api.NVMLError as error:
            if error.value == api.NVML_ERROR_NO_PERMISSION or _is_barred(CONTROL_DEVICE):
                raise RacktelError(
                    "NVML needs read and write access to /dev/nvidia* (systemd: the drop-in "
                    "nvidia.conf; Kubernetes: NVIDIA's container runtime)"
                ) from None
            if error.value == api.NVML_ERROR_DRIVER_NOT_LOADED:
                raise Absent("the NVIDIA driver is not loaded") from None
            raise RacktelError(f"NVML did not start: {error}") from None

    def close(self) -> None:
        with contextlib.suppress(self._api.NVMLError):
            self._api.nvmlShutdown()

    def sample(self) -> _Sample:
        api, sample = self._api, _Sample()
        try:
            count, driver = api.nvmlDeviceGetCount(), api.nvmlSystemGetDriverVersion()
        except api.NVMLError as error:
            raise RacktelError(f"NVML: {error}") from None
        if not count:
            raise Absent("there is no NVIDIA GPU")
        for index in range(count):
            up = 1
            try:
                if index not in self._gpus:
                    handle = api.nvmlDeviceGetHandleByIndex(index)
                    labels = {"gpu": str(index), "uuid": api.nvmlDeviceGetUUID(handle)}
                    self._gpus[index] = _Gpu(handle, labels, api.nvmlDeviceGetName(handle))
                self._read(self._gpus[index], driver, sample)
            except api.NVMLError as error:
                up = 0
                sample.problems.append(("gpu_failed", f"GPU {index}: {error}"))
            known = self._gpus.get(index)
            sample.values.append((UP, up, known.labels if known else {"gpu": str(index)}, 0))
        return sample

    def _read(self, gpu: _Gpu, driver: str, sample: _Sample) -> None:
        api = self._api

        def ask(function: Callable[..., Any], *arguments: object, handle: Any = None) -> Any:
            """None for what this GPU does not offer, as utilization under MIG."""
            try:
                return function(gpu.handle if handle is None else handle, *arguments)
            except api.NVMLError as error:
                if error.value in (api.NVML_ERROR_GPU_IS_LOST, api.NVML_ERROR_RESET_REQUIRED):
                    raise
                quiet = api.NVML_ERROR_NOT_SUPPORTED, api.NVML_ERROR_FUNCTION_NOT_FOUND
                # These come for a link past the last, and for an empty place among MIG instances.
                missing = api.NVML_ERROR_INVALID_ARGUMENT, api.NVML_ERROR_NOT_FOUND
                if error.value not in (*quiet, *missing):
                    detail = f"GPU {gpu.labels['gpu']}: {function.__name__}: {error}"
                    if error.value == api.NVML_ERROR_NO_PERMISSION:
                        detail += " (it needs CAP_SYS_ADMIN, or the MIG monitor capability)"
                    sample.problems.append(("query_failed", detail))
                return None

        def add(metric: Metric, value: int | None, per: int = 1, **labels: str) -> None:
            if value is not None:
                number = value if metric.integer else value / per
                sample.values.append((metric, number, gpu.labels | labels, 0))

        add(INFO, 1, model=gpu.model, driver=driver)
        if (rates := ask(api.nvmlDeviceGetUtilizationRates)) is not None:
            add(UTILIZATION, rates.gpu, 100)
            add(MEMORY_ACTIVITY, rates.memory, 100)
        # The first version of this call counts the driver's reserve as used; nvidia-smi does not.
        memory = ask(api.nvmlDeviceGetMemoryInfo, api.nvmlMemory_v2)
        if (memory := memory or ask(api.nvmlDeviceGetMemoryInfo)) is not None:
            add(MEMORY_USAGE, memory.used)
            add(MEMORY_LIMIT, memory.total)
        add(POWER, ask(api.nvmlDeviceGetPowerUsage), 1000)
        add(POWER_LIMIT, ask(api.nvmlDeviceGetEnforcedPowerLimit), 1000)
        add(ENERGY, ask(api.nvmlDeviceGetTotalEnergyConsumption), 1000)
        add(TEMPERATURE, ask(api.nvmlDeviceGetTemperature, api.NVML_TEMPERATURE_GPU))
        for domain, clock in ("sm", api.NVML_CLOCK_SM), ("memory", api.NVML_CLOCK_MEM):
            megahertz = ask(api.nvmlDeviceGetClockInfo, clock)
            add(CLOCK, megahertz and megahertz * 10**6, domain=domain)
        for name, kind in (
            ("corrected", api.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            ("uncorrected", api.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        ):
            errors = ask(api.nvmlDeviceGetTotalEccErrors, kind, api.NVML_VOLATILE_ECC)
            add(ECC_ERRORS, errors, type=name)
        if self._settings.health:
            health = GpuHealth(api, ask, gpu.labels, gpu.model).readings(memory)
            sample.values += [(metric, value, labels, 0) for metric, value, labels in health]
        if (running := ask(api.nvmlDeviceGetComputeRunningProcesses)) is not None:
            add(PROCESSES, len({process.pid for process in running}))
            if self._settings.processes:
                self._add_processes(gpu, running, sample)

    def _add_processes(self, gpu: _Gpu, running: list[Any], sample: _Sample) -> None:
        used: dict[int, list[int]] = {}  # under MIG a process comes once for each instance
        for process in running:
            sizes = used.setdefault(process.pid, [])
            if process.usedGpuMemory is not None:
                sizes.append(process.usedGpuMemory)
        used.pop(0, None)  # in another PID namespace
        if len(used) > MAX_PROCESSES:
            detail = f"GPU {gpu.labels['gpu']}: listing {MAX_PROCESSES} of {len(used)} processes"
            sample.problems.append(("too_many_processes", detail))
        for pid in sorted(used)[:MAX_PROCESSES]:
            command = kernel_files.text(Path(self._settings.root_path, f"proc/{pid}/comm"))
            sample.values.append((PROCESS_INFO, 1, gpu.labels | {"command": command}, pid))
            size = sum(used[pid]) if used[pid] else None
            sample.values.append((PROCESS_MEMORY, size, gpu.labels, pid))


class NvidiaSource(WitnessedSource[NvidiaSettings]):
    """Use, memory, power, ECC errors and processes of NVIDIA GPUs. Quiet where there are none."""

    metrics = (
        *(INFO, UP, UTILIZATION, MEMORY_ACTIVITY, MEMORY_USAGE, MEMORY_LIMIT, POWER, POWER_LIMIT),
        *(ENERGY, TEMPERATURE, CLOCK, ECC_ERRORS, PROCESSES, PROCESS_INFO, PROCESS_MEMORY),
        *HEALTH_METRICS,
    )
    absent_seconds = 5.0

    def __init__(self, settings: NvidiaSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._calls = BlockingCalls(self.id)
        self._nvml: _Nvml | None = None
        self._absent = ""
        self._look_again = 0.0

    async def collect(self, readings: Readings) -> None:
        if time.monotonic() < self._look_again:
            raise Absent(self._absent)
        try:
            sample = await self._calls.run(self._sample)
        except Absent as reason:
            self._absent, self._look_again = str(reason), time.monotonic() + LOOK_AGAIN_SECONDS
            raise
        for metric, value, labels, pid in sample.values:
            (readings.about({PID: pid}) if pid else readings).add(metric, value, **labels)
        for problem in sample.problems:
            readings.problem(*problem)

    def _sample(self) -> _Sample:
        nvml = self._nvml = self._nvml or _Nvml(self.settings)
        try:
            return nvml.sample()
        except RacktelError:  # a driver that was reloaded needs a new session
            self._nvml = None
            nvml.close()
            raise

    async def close(self) -> None:
        self._calls.close()  # no nvmlShutdown: it hangs with a GPU, and exit ends the session
