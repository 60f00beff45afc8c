"""Reads the node's GPUs, and their MIG slices, through NVML. It may block."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from racktel.errors import RacktelError


@dataclass
class Gpu:
    """What a scheduler hands out: a whole GPU, or one slice of a GPU in MIG mode."""

    name: str  # NVML's index, and for a slice `/` and its own
    uuid: str
    minor: int  # of /dev/nvidia<minor>
    utilization: float | None
    memory: int | None
    memory_by_pid: dict[int, int]
    utilization_by_pid: dict[int, float] | None

    def without(self, pids: set[int]) -> "Gpu":
        rest = {pid: size for pid, size in self.memory_by_pid.items() if pid not in pids}
        return replace(self, memory_by_pid=rest)


class Gpus:
    def __init__(self, root: Path) -> None:
        self._signs = root / "proc/driver/nvidia", root / "dev/nvidiactl"
        self._nvml: Any = None
        self._sampled_until: dict[str, int] = {}
        self._known: dict[int, tuple[tuple[int, ...], list[Gpu]]] = {}

    def present(self) -> bool:
        return any(path.exists() for path in self._signs)

    def read(self) -> list[Gpu]:
        """In PCI order. One that does not answer keeps its place, or the rest would move up."""
        import pynvml

        try:
            if self._nvml is None:
                pynvml.nvmlInit()
                self._nvml = pynvml
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            raise RacktelError(f"NVML: {error}") from None
        for index in range(count):
            place, parts = self._known.get(index, ((), [Gpu(str(index), "", index, *_unread())]))
            if (handle := self._ask("GetHandleByIndex", index)) is None:
                parts = [Gpu(part.name, part.uuid, part.minor, *_unread()) for part in parts]
            else:
                if pci := self._ask("GetPciInfo", handle):
                    place = pci.domain, pci.bus, pci.device
                parts = self._read_parts(index, handle)
            self._known[index] = place, parts
        cards = [self._known[index] for index in range(count)]
        if all(place for place, _ in cards):
            cards.sort(key=lambda card: card[0])
        return [part for _, parts in cards for part in parts]

    def _ask(self, call: str, *arguments: object) -> Any:
        """None for what this GPU cannot say; one in MIG mode has no utilization."""
        function = getattr(self._nvml, f"nvmlDevice{call}", None)
        try:
            return function and function(*arguments)
        except self._nvml.NVMLError:
            return None

    def _read_parts(self, index: int, handle: Any) -> list[Gpu]:
        minor = self._ask("GetMinorNumber", handle)
        minor = index if minor is None else minor
        parts = []
        if (self._ask("GetMigMode", handle) or [0])[0]:
            # An unprivileged caller is answered only through each slice's own handle.
            for number in range(self._ask("GetMaxMigDeviceCount", handle) or 0):
                if (part := self._ask("GetMigDeviceHandleByIndex", handle, number)) is not None:
                    parts.append(self._read_one(f"{index}/{number}", minor, part))
        return parts or [self._read_one(str(index), minor, handle)]

    def _read_one(self, name: str, minor: int, handle: Any) -> Gpu:
        rates, memory = self._ask("GetUtilizationRates", handle), self._ask("GetMemoryInfo", handle)
        by_pid: dict[int, int] = {}
        for process in self._ask("GetComputeRunningProcesses", handle) or ():
            by_pid[process.pid] = by_pid.get(process.pid, 0) + (process.usedGpuMemory or 0)
        busy = None
        since = self._sampled_until.get(name, 0)
        if len(by_pid) > 1 and (samples := self._ask("GetProcessUtilization", handle, since)):
            samples = sorted(samples, key=lambda sample: sample.timeStamp)
            self._sampled_until[name] = samples[-1].timeStamp
            busy = {sample.pid: sample.smUtil / 100 for sample in samples}
        return Gpu(
            name,
            self._ask("GetUUID", handle) or "",
            minor,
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


def _unread() -> tuple[None, None, dict[int, int], None]:
    return None, None, {}, None
