"""The readings that make events: a state that a part is in, or a count of errors that rises."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from racktel.api import Batch, Frame, Layout, PerLayout, frame_of
from racktel.jobs.events.kinds import KINDS, event_of
from racktel.jobs.events.model import Event, Nature
from racktel.jobs.identity import storable
from racktel.model.attributes import as_text
from racktel.model.resource import HOST, SIMULATED

_Labels = Mapping[str, str]
_Names = tuple[str, ...]  # a part, then its aliases


class _Rule(NamedTuple):
    part: Callable[[_Labels], _Names]  # none: this series makes no event
    rise: str = ""  # the kind of event when it rises
    state: Callable[[int], str] | None = None  # or the kind that its value means


def card_of(address: str) -> str:
    """A PCI address as Xids have it: `00000000:3B:00.0` is `0000:3b:00`."""
    domain, _, rest = address.lower().partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest.partition('.')[0]}"


def _gpu(labels: _Labels) -> _Names:
    """A GPU that never told its UUID may only be closed to this process."""
    uuid = labels.get("uuid") or labels.get("UUID")
    card = card_of(labels["pci_bus_id"]) if labels.get("pci_bus_id") else ""
    names = [f"gpu:{name}" for name in (uuid, labels.get("gpu"), card) if name]
    return (*names, *([f"pci:{card}"] if card else [])) if uuid else ()


def _named(part_type: str, label: str, prefix: str = "") -> Callable[[_Labels], _Names]:
    return lambda labels: (f"{part_type}:{prefix}{labels.get(label, '')}",)


def _if_set(bad: str, good: str) -> Callable[[int], str]:
    return lambda value: bad if value else good


_BMC_TYPES = {
    "processor": "cpu",
    "drive": "disk",
    "volume": "disk",
    "power_supply": "power",
    "voltage": "power",
    "component_power": "power",
    "pump": "fan",
    "pcie_device": "pci",
}
# Their health sums up others', or turns critical with an open lid or a cable that is not used.
_VAGUE = {"system", "chassis", "manager", "subsystem", "summary", "storage", "redundancy", "port"}
_VAGUE |= {"network_adapter"}


def _bmc_part(labels: _Labels) -> _Names:
    kind, name = labels.get("kind", ""), labels.get("name", "")
    is_gpu = kind == "processor" and "gpu" in f"{name}{labels.get('member_id')}".lower()
    part_type = "gpu" if is_gpu else _BMC_TYPES.get(kind, kind)
    # Names repeat, so the part goes by its place.
    place = "/".join(filter(None, (labels.get("chassis"), labels.get("member_id"))))
    place = f"{kind}/{place}" if part_type == "power" else place
    return f"{part_type}:{place}", *([f"{part_type}:{name}"] if name else [])


# NVMe's critical warnings: bit 2 is "reliability degraded", bit 3 "read-only".
_NVME_FAILED = 0b1100
_BMC_HEALTH, _BDEV = "redfish.health", "spdk.bdev.info"
_RULES = {
    _BMC_HEALTH: _Rule(
        _bmc_part, state=("part_recovered", "part_degraded", "part_failed").__getitem__
    ),
    _BDEV: _Rule(_named("bdev", "name"), state=lambda _: "device_back"),
    "spdk.bdev.errors": _Rule(_named("bdev", "name"), "device_error"),
    "spdk.raid.degraded": _Rule(
        lambda labels: (f"raid:{labels['name']}",), state=_if_set("raid_degraded", "device_back")
    ),
    "spdk.nvme.critical_warning": _Rule(
        _named("disk", "controller"),
        state=lambda bits: (
            "device_failed" if bits & _NVME_FAILED else "device_warning" if bits else "device_back"
        ),
    ),
    "spdk.nvme.media_errors": _Rule(_named("disk", "controller"), "disk_error"),
    "node_infiniband_link_downed_total": _Rule(_named("port", "device"), "link_flap"),
    "node_edac_uncorrectable_errors_total": _Rule(
        _named("memory", "controller", "mc"), "memory_error"
    ),
    "node_edac_correctable_errors_total": _Rule(
        _named("memory", "controller", "mc"), "memory_error_corrected"
    ),
    "gpu.info": _Rule(_gpu),  # it can tell a GPU's address
    "DCGM_FI_DEV_FB_USED": _Rule(_gpu),  # and so can this
    "gpu.up": _Rule(_gpu, state=_if_set("gpu_back", "gpu_lost")),
    "gpu.ecc.errors": _Rule(
        lambda labels: _gpu(labels) if labels.get("type") == "uncorrected" else (),
        "gpu_memory_error",
    ),
    "DCGM_FI_DEV_ROW_REMAP_FAILURE": _Rule(
        _gpu, state=_if_set("gpu_remap_failed", "gpu_remap_cleared")
    ),
    **{
        f"DCGM_FI_DEV_{rows}": _Rule(_gpu, "gpu_memory_wear")
        for rows in (
            *("CORRECTABLE_REMAPPED_ROWS", "UNCORRECTABLE_REMAPPED_ROWS"),
            *("RETIRED_SBE", "RETIRED_DBE"),
        )
    },
}
_MOST_UNSEEN = 1000
_BLADE_NODE = re.compile(r"Systems/(?:Node)?\d+", re.IGNORECASE)


class _Watched(NamedTuple):
    cell: int
    metric: str
    rule: _Rule
    names: _Names
    labels: _Labels


def _watched(layout: Layout) -> list[_Watched]:
    found = []
    for cell, series in zip(layout.first_cell.tolist(), layout.series, strict=False):
        if (rule := _RULES.get(series.metric.name)) and not series.ended:
            labels = {key: as_text(value) for key, value in series.attributes}
            if names := tuple(map(storable, rule.part(labels))):
                found.append(_Watched(cell, series.metric.name, rule, names, labels))
    return found


_plan = PerLayout(_watched)


@dataclass
class TargetWatch:
    """What one target's polls have shown."""

    source: str
    counts: dict[tuple[str, str], float] = field(default_factory=dict)
    bdevs: set[str] = field(default_factory=set)  # those of drives
    gpus: dict[str, _Names] = field(default_factory=dict)  # by `pci:` name
    serves_several: bool = False  # it is a BMC with several nodes behind it

    def events(
        self, batch: Batch, host: str, now: float, stands: Callable[[str, str], bool]
    ) -> Iterator[Event]:
        """`stands` says whether a host's part has a fault; only then is its health news."""
        seen: list[tuple[_Watched, float]] = []
        simulated = False
        for resource, chunk in batch.parts:
            frame: Frame = frame_of(chunk)
            if plan := _plan(frame.layout):
                numbers = frame.numbers()[[one.cell for one in plan]].tolist()
                seen += zip(plan, numbers, strict=True)
                host = host or as_text(resource.attributes.get(HOST))
                simulated = bool(resource.attributes.get(SIMULATED))
        self._learn([one for one, _ in seen])
        # A poll that failed leaves the counts as they were. Those of parts that went are bounded.
        counts = dict(self.counts) if len(self.counts) <= len(seen) + _MOST_UNSEEN else {}
        for one, value in seen:
            kind, count = self._kind(one, value, counts)
            if kind and (KINDS[kind].nature is not Nature.RECOVERY or stands(host, one.names[0])):
                yield self._event(one, kind, now, host, value, count=count, simulated=simulated)
        self.counts = counts
        if bdevs := [one for one, _ in seen if one.metric == _BDEV]:
            drives = {one.names[0] for one in bdevs if one.labels.get("product") == "NVMe disk"}
            for gone in sorted(self.bdevs - drives):
                yield event_of("device_removed", now, host, gone, source=self.source)
            self.bdevs = drives

    def _learn(self, watched: list[_Watched]) -> None:
        self.gpus |= {one.names[-1]: one.names for one in watched if "pci_bus_id" in one.labels}
        systems = [one.labels["member_id"] for one in watched if one.labels.get("kind") == "system"]
        self.serves_several |= sum(bool(_BLADE_NODE.fullmatch(one)) for one in systems) > 1

    def _kind(
        self, one: _Watched, value: float, counts: dict[tuple[str, str], float]
    ) -> tuple[str, int]:
        if one.rule.state:
            return one.rule.state(int(value)), 1
        key = one.metric, one.names[0]
        # What was counted before the first poll happened at a time that is not known.
        rise = int(value - self.counts.get(key, value))
        counts[key] = value
        return one.rule.rise if rise > 0 else "", rise

    def _event(
        self, one: _Watched, kind: str, now: float, host: str, value: float, **fields: Any
    ) -> Event:
        names = next((known for known in self.gpus.values() if known[0] == one.names[0]), one.names)
        event = event_of(kind, now, host, names[0], aliases=names[1:], source=self.source, **fields)
        if one.metric != _BMC_HEALTH:
            return replace(event, text=f"{event.summary}: {one.metric} is {value:.0f}")
        name = one.labels.get("name") or one.labels.get("member_id")
        summary = storable(f"{event.summary} ({name})")
        event = replace(event, summary=summary, text=summary)
        return doubted(event) if self.serves_several or one.labels.get("kind") in _VAGUE else event


def doubted(event: Event) -> Event:
    """For what may not be a fault of this host's."""
    is_blame = event.nature in (Nature.HARDWARE, Nature.WEAR)
    return replace(event, nature=Nature.UNCLEAR) if is_blame else event
