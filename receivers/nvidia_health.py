"""An NVIDIA GPU's errors, throttling, links and MIG instances.

The series named `DCGM_*` are dcgm-exporter's, with its labels.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from racktel.api import Metric
from racktel.model.series import PROMETHEUS_NAME

_LABELS = "gpu, UUID, pci_bus_id, device, modelName"
_ALL_LINKS = 2**32 - 1
_MAX_LINKS = 36


def _dcgm(name: str, description: str, is_counter: bool = True, labels: str = "") -> Metric:
    name, make = f"DCGM_FI_DEV_{name}", Metric.counter if is_counter else Metric.gauge
    metric = make(name, "", description, labels=_LABELS + labels, integer=True)
    return replace(metric, metadata=((PROMETHEUS_NAME, name),))


# The keys are NVML's numbers. Here: corrected or not, and since the driver loaded or ever.
_ECC = {
    (kind, span): _dcgm(f"ECC_{short}_{period}_TOTAL", f"{words} memory errors {since}")
    for kind, (short, words) in enumerate((("SBE", "Corrected"), ("DBE", "Uncorrected")))
    for span, (period, since) in enumerate((("VOL", "since the driver loaded"), ("AGG", "ever")))
}
_RETIRED = {
    0: _dcgm("RETIRED_SBE", "Pages retired for corrected errors"),
    1: _dcgm("RETIRED_DBE", "Pages retired for uncorrected errors"),
}
_RETIRED_PENDING = _dcgm("RETIRED_PENDING", "1 if a page waits for a reset to be retired", False)
_ROWS = (
    _dcgm("CORRECTABLE_REMAPPED_ROWS", "Rows replaced for corrected errors"),
    _dcgm("UNCORRECTABLE_REMAPPED_ROWS", "Rows replaced for uncorrected errors"),
    _dcgm("ROW_REMAP_PENDING", "1 if a row waits for a reset to be replaced", False),
    _dcgm("ROW_REMAP_FAILURE", "1 if a row could not be replaced", False),
)
_REASONS = _dcgm("CLOCK_THROTTLE_REASONS", "Why the clock is held down, as NVML's bits", False)
_VIOLATIONS = {
    0: _dcgm("POWER_VIOLATION", "Nanoseconds throttled by the power limit"),
    1: _dcgm("THERMAL_VIOLATION", "Nanoseconds throttled by heat"),
}
_PCIE_REPLAYS = _dcgm("PCIE_REPLAY_COUNTER", "Retries on the PCIe link")
_LINK_ERRORS = {
    field: _dcgm(f"NVLINK_{name}_ERROR_COUNT_TOTAL", f"{words} on all NVLinks")
    for field, name, words in (
        (38, "CRC_FLIT", "Flow control errors"),
        (45, "CRC_DATA", "Data errors"),
        (52, "REPLAY", "Retries"),
        (59, "RECOVERY", "Recoveries"),
    )
}
_LINK_KIBIBYTES = {138: "transmit", 139: "receive"}
_LINK_IO = Metric.counter("gpu.nvlink.io", "By", "Data over NVLinks", labels="gpu, uuid, direction")
_LINK_UP = Metric.gauge(
    "gpu.nvlink.up", "", "1 if the link is active", labels="gpu, uuid, link", integer=True
)
_OF_AN_INSTANCE = ", GPU_I_PROFILE, GPU_I_ID"
_USED = _dcgm("FB_USED", "MiB in use on the GPU, or on each MIG instance", False, _OF_AN_INSTANCE)
_FREE = _dcgm("FB_FREE", "MiB free, likewise", False, _OF_AN_INSTANCE)

HEALTH_METRICS = (
    *(*_ECC.values(), *_RETIRED.values(), _RETIRED_PENDING, *_ROWS),
    *(_REASONS, *_VIOLATIONS.values(), _PCIE_REPLAYS),
    *(*_LINK_ERRORS.values(), _LINK_IO, _LINK_UP, _USED, _FREE),
)

_Reading = tuple[Metric, int | None, dict[str, str]]


class GpuHealth:
    """`ask` calls NVML about this GPU, or about `handle`, and gives None if it cannot."""

    def __init__(self, api: Any, ask: Callable[..., Any], gpu: dict[str, str], model: str) -> None:
        self._api, self._ask, self._gpu = api, ask, gpu
        pci, minor = ask(api.nvmlDeviceGetPciInfo), ask(api.nvmlDeviceGetMinorNumber)
        self._labels = {
            "gpu": gpu["gpu"],
            "UUID": gpu["uuid"],
            "pci_bus_id": f"{pci.domain:08X}:{pci.bus:02X}:{pci.device:02X}.0" if pci else "",
            "device": "" if minor is None else f"nvidia{minor}",
            "modelName": model,
        }

    def readings(self, memory: Any) -> Iterator[_Reading]:
        for metric, value in self._counts():
            yield metric, value, self._labels
        yield from self._links()
        for own, labels in self._instances() or [(memory, self._labels)]:
            if own is not None:
                yield _USED, own.used >> 20, labels
                yield _FREE, getattr(own, "free", own.total - own.used) >> 20, labels

    def _counts(self) -> Iterator[tuple[Metric, int | None]]:
        api, ask = self._api, self._ask
        for (kind, span), metric in _ECC.items():
            yield metric, ask(api.nvmlDeviceGetTotalEccErrors, kind, span)
        if (rows := ask(api.nvmlDeviceGetRemappedRows)) is not None:  # from Ampere on
            yield from zip(_ROWS, rows, strict=True)
        else:
            for cause, metric in _RETIRED.items():
                pages = ask(api.nvmlDeviceGetRetiredPages, cause)
                yield metric, None if pages is None else len(pages)
            yield _RETIRED_PENDING, ask(api.nvmlDeviceGetRetiredPagesPendingStatus)
        yield _REASONS, ask(api.nvmlDeviceGetCurrentClocksThrottleReasons)
        for policy, metric in _VIOLATIONS.items():
            if (status := ask(api.nvmlDeviceGetViolationStatus, policy)) is not None:
                yield metric, status.violationTime
        yield _PCIE_REPLAYS, ask(api.nvmlDeviceGetPcieReplayCounter)

    def _links(self) -> Iterator[_Reading]:
        api, link = self._api, 0
        while (
            link < _MAX_LINKS and (up := self._ask(api.nvmlDeviceGetNvLinkState, link)) is not None
        ):
            yield _LINK_UP, up, self._gpu | {"link": str(link)}
            link += 1
        wanted = [*_LINK_ERRORS, *((field, _ALL_LINKS) for field in _LINK_KIBIBYTES)]
        for field in (self._ask(api.nvmlDeviceGetFieldValues, wanted) or ()) if link else ():
            if field.nvmlReturn:
                continue
            if direction := _LINK_KIBIBYTES.get(field.fieldId):
                yield _LINK_IO, field.value.ullVal * 1024, self._gpu | {"direction": direction}
            else:
                yield _LINK_ERRORS[field.fieldId], field.value.ullVal, self._labels

    def _instances(self) -> list[tuple[Any, dict[str, str]]]:
        """The compute instances of one GPU instance share its memory, so it is listed once."""
        api, ask, found = self._api, self._ask, {}
        is_on = (ask(api.nvmlDeviceGetMigMode) or [0])[0]
        for place in range((ask(api.nvmlDeviceGetMaxMigDeviceCount) or 0) if is_on else 0):
            if (handle := ask(api.nvmlDeviceGetMigDeviceHandleByIndex, place)) is None:
                continue
            if (id := ask(api.nvmlDeviceGetGpuInstanceId, handle=handle)) is not None:
                name = ask(api.nvmlDeviceGetName, handle=handle) or ""
                profile = name.partition(" MIG ")[2].rpartition("c.")[2]  # as in 1c.3g.40gb
                labels = self._labels | {"GPU_I_PROFILE": profile, "GPU_I_ID": str(id)}
                found[id] = ask(api.nvmlDeviceGetMemoryInfo, handle=handle), labels
        return [*found.values()]
