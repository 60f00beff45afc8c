"""Processors: frequency, thermal throttling and RAPL energy."""

import os
import re
from collections import Counter
from functools import cached_property, partial

from racktel.system.kernel_files import decoded, names, number, numbered, read_start, text

from . import metrics
from .part import Block, Column, HpcPart, Numbers, block_of
from .settings import HpcSettings

_CPUS = "sys/devices/system/cpu"


class Frequency(HpcPart):
    name = "cpufreq"

    def discover(self) -> None:
        folders = {
            (("cpu", cpu),): folder
            for cpu in numbered(f"{self.root}/{_CPUS}", "cpu")
            if os.path.isdir(folder := f"{self.root}/{_CPUS}/cpu{cpu}/cpufreq")
        }
        self.add_numbers(
            (f"{folder}/scaling_cur_freq", Column(metrics.CPU_FREQUENCY, labels, 1000))
            for labels, folder in folders.items()
        )
        self.add_constants(
            (Column(metric, labels, 1000), number(f"{folder}/{file}"))
            for file, metric in metrics.CPU_FREQUENCY_LIMITS.items()
            for labels, folder in folders.items()
        )


class Model(HpcPart):
    name = "cpuinfo"

    def discover(self) -> None:
        if self._model:
            self.add_constants([(Column(metrics.CPU_INFO, (("model", self._model),)), 1)])

    @cached_property
    def _model(self) -> str:
        """Read once, since older kernels interrupt every CPU for this file."""
        first = decoded(read_start(f"{self.root}/proc/cpuinfo", 4096)).partition("\n\n")[0]
        said = dict(re.findall(r"^(\w[\w ]*?)\s*: *(.+)$", first, re.MULTILINE))
        # Arm has numbers in place of a name, and POWER calls it `cpu`.
        keys = ["CPU implementer", "CPU part"] if "CPU part" in said else ["model name", "cpu"]
        return " ".join(word for key in keys for word in said.get(key, "").split())


class Throttling(HpcPart):
    name = "throttle"

    def discover(self) -> None:
        paths: dict[Column, str] = {}  # every thread shows its core's and its package's count
        for cpu in numbered(f"{self.root}/{_CPUS}", "cpu"):
            folder = f"{self.root}/{_CPUS}/cpu{cpu}"
            if os.path.isdir(counts := f"{folder}/thermal_throttle"):
                package = "package", text(f"{folder}/topology/physical_package_id")
                core = "core", text(f"{folder}/topology/core_id")
                for column, file in (
                    (Column(metrics.CORE_THROTTLES, (package, core)), "core"),
                    (Column(metrics.PACKAGE_THROTTLES, (package,)), "package"),
                ):
                    paths.setdefault(column, f"{counts}/{file}_throttle_count")
        self.add_numbers((path, column) for column, path in paths.items())


class Rapl(HpcPart):
    name = "rapl"

    def __init__(self, settings: HpcSettings) -> None:
        super().__init__(settings)
        self._last: dict[str, tuple[int, int]] = {}  # path: its last reading, and the wraps' sum

    def discover(self) -> None:
        top = "/sys/class/powercap"
        seen: Counter[str] = Counter()
        zones = []
        # intel-rapl-mmio is left out: it shows a package's energy a second time.
        for entry in names(self.root + top):
            folder = f"{self.root}{top}/{entry}"
            if entry.startswith("intel-rapl:") and (name := text(f"{folder}/name")):
                if found := re.fullmatch(r"(\w+)-([0-9]+)(-die-[0-9]+)?", name):
                    name, index = found[1], found[2]
                else:
                    index = str(seen[name])
                    seen[name] += 1
                metric = metrics.rapl_energy(re.sub(r"\W", "_", name, flags=re.ASCII))
                labels = ("index", index), ("path", f"{top}/{entry}")
                zones.append((f"{folder}/energy_uj", Column(metric, labels, per=10**6)))
        numbers = Numbers(self, zones)
        ranges = [number(f"{os.path.dirname(p)}/max_energy_range_uj") for p in numbers.paths]
        if numbers.columns:
            self.readers.append(partial(self._read, numbers, ranges))

    def _read(self, numbers: Numbers, ranges: list[int | None]) -> Block:
        values = numbers.values() or numbers.each()
        totals = map(self._unwrap, numbers.paths, values, ranges)
        return block_of(zip(numbers.columns, totals, strict=True))

    def _unwrap(self, path: str, value: int | None, wraps_at: int | None) -> int | None:
        if value is None:
            return None
        before, wrapped = self._last.get(path, (0, 0))
        if value < before:
            wrapped += wraps_at or 0
        self._last[path] = value, wrapped
        return value + wrapped
