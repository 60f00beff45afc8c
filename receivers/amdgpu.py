"""AMD GPUs, through the files of the kernel's `amdgpu` driver."""

import re
from collections.abc import Iterator
from pathlib import Path

from racktel.api import Absent, BlockingCalls, Context, Metric, Readings, SourceSettings, setting
from racktel.jobs.node.amd_gpus import AmdCard, amd_cards, amd_processes
from racktel.system.kernel_files import names, number, read_start, text

from . import nvidia as common
from .events.witness import WitnessedSource
from .hpc.metrics import node_metric

INFO = Metric.gauge("gpu.info", "", "Always 1", labels="gpu, uuid, model, pci_bus_id", integer=True)
_CARD_LABELS = "card, memory_vendor, power_performance_level, unique_id, vendor"
CARD_INFO = node_metric("node_drm_card_info", "", "Always 1", _CARD_LABELS)
# node_exporter's, by file.
_DRM = {"gpu_busy_percent": node_metric("node_drm_gpu_busy_percent", "", "Time busy", "card")} | {
    f"mem_info_{pool}_{file}": node_metric(
        f"node_drm_memory_{pool}_{name}_bytes", "By", f"{words}: {name}", "card"
    )
    for pool, words in (
        ("vram", "Own memory"),
        ("vis_vram", "Mapped memory"),
        ("gtt", "Host memory"),
    )
    for file, name in (("total", "size"), ("used", "used"))
}
# A metric; the files that may have it, of the device or its sensors; their units in one of its.
_COMMON = (
    (common.UTILIZATION, "gpu_busy_percent", 100),
    (common.MEMORY_ACTIVITY, "mem_busy_percent", 100),
    (common.MEMORY_USAGE, "mem_info_vram_used", 1),
    (common.MEMORY_LIMIT, "mem_info_vram_total", 1),
    (common.POWER, "{0}/power1_average {0}/power1_input", 10**6),
    (common.POWER_LIMIT, "{0}/power1_cap", 10**6),
    (common.TEMPERATURE, "{0}/temp2_input {0}/temp1_input", 1000),  # its hottest spot, or its edge
)
_ECC_TYPES = {b"ce": "corrected", b"ue": "uncorrected"}

_Reading = tuple[Metric, float | None, dict[str, str]]


class AmdGpuSettings(SourceSettings):
    root_path: str = setting("Where the host's /sys is.", default="/")


class AmdGpuSource(WitnessedSource[AmdGpuSettings]):
    """Use, memory, power and ECC errors of AMD GPUs, under the names that `nvidia` has and those
    of node_exporter. Quiet where there are none."""

    metrics = (
        *(INFO, *(metric for metric, _, _ in _COMMON), common.CLOCK, common.ECC_ERRORS),
        *(common.PROCESSES, CARD_INFO, *_DRM.values()),
    )
    absent_seconds = 5.0

    def __init__(self, settings: AmdGpuSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._root, self._calls = Path(settings.root_path), BlockingCalls(self.id)

    async def collect(self, readings: Readings) -> None:
        if not (self._root / "sys/module/amdgpu").exists():
            raise Absent("the amdgpu driver is not loaded")
        for metric, value, labels in await self._calls.run(self._sample):
            readings.add(metric, value, **labels)

    def _sample(self) -> list[_Reading]:
        if not (cards := amd_cards(self._root)):
            raise Absent("there is no AMD GPU")
        processes = amd_processes(self._root)
        return [
            reading
            for index, card in enumerate(cards)
            for reading in _readings(card, index, processes.get(card.render_minor))
        ]

    async def close(self) -> None:
        self._calls.close()


def _readings(card: AmdCard, index: int, processes: dict[int, int] | None) -> Iterator[_Reading]:
    folder, gpu = card.folder, {"gpu": str(index), "uuid": card.uuid}
    sensors = f"hwmon/{min(names(f'{folder}/hwmon'), default='')}"
    yield INFO, 1, gpu | {"model": text(f"{folder}/product_name"), "pci_bus_id": card.address}
    for metric, files, per in _COMMON:
        found = (number(f"{folder}/{file}") for file in files.format(sensors).split())
        if (value := next((one for one in found if one is not None), None)) is not None:
            yield metric, value if per == 1 else value / per, gpu
    for domain, file in ("sm", "freq1_input"), ("memory", "freq2_input"):
        yield common.CLOCK, number(f"{folder}/{sensors}/{file}"), gpu | {"domain": domain}
    for kind, count in re.findall(
        rb"^([cu]e): (\d+)", read_start(f"{folder}/ras/umc_err_count"), re.M
    ):
        yield common.ECC_ERRORS, int(count), gpu | {"type": _ECC_TYPES[kind]}
    yield common.PROCESSES, None if processes is None else len(processes), gpu
    facts = {
        "memory_vendor": "mem_info_vram_vendor",
        "power_performance_level": "power_dpm_force_performance_level",
        "unique_id": "unique_id",
    }
    said = {label: text(f"{folder}/{file}") for label, file in facts.items()}
    yield CARD_INFO, 1, {"card": card.name, "vendor": "amd", **said}
    for file, metric in _DRM.items():
        yield metric, number(f"{folder}/{file}"), {"card": card.name}
