"""From a raw record to the job store's quantities.

A record is reduced without knowing the one before, so that files and messages can come in any
order. Wraps and resets are dealt with when the samples are read.
"""

import re
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from racktel.jobs.catalog import QUANTITIES
from racktel.jobs.identity import short_host, storable
from racktel.jobs.importers.tacc.raw import RawRecord, Schema
from racktel.jobs.tracks import END, INSTEAD, START, Channel, Samples, info_channel

Devices: TypeAlias = Mapping[str, list[int]]
Values: TypeAlias = Iterator[tuple[Channel, float]]

SHARED = info_channel({"shared": "true"})

# Type, then quantity and the keys that add up to it.
_COUNTERS: dict[str, dict[str, str]] = {}
for _quantity in QUANTITIES.values():
    for _type, _keys in _quantity.tacc.items():
        _COUNTERS.setdefault(_type, {})[_quantity.name] = _keys
# They count the same traffic, so only the first that has any is taken.
_FABRICS = {name: _COUNTERS.pop(name) for name in QUANTITIES["fabric"].tacc}
_OMNI_PATH_BYTES = 2**20 / 125_000

_INTEL_CORE = re.compile(r"intel_(nhm|wtm|snb|ivb|hsw|bdw|knl|skx|\d?pmc3)")
_FIXED = {"fixed_ctr0": "instructions", "fixed_ctr1": "cycles", "fixed_ctr2": "reference_cycles"}
# By the low 16 bits of a control register: unit mask and event.
_LOADS = {0x81D0: "loads", 0x01D1: "l1_hits", 0x02D1: "l2_hits", 0x04D1: "llc_hits"}
_FLOATING = {
    **{mask << 8 | 0xC7: f"fp64_{n}" for mask, n in ((1, 1), (4, 2), (0x10, 4), (0x40, 8))},
    **{mask << 8 | 0xC7: f"fp32_{n}" for mask, n in ((2, 1), (8, 4), (0x20, 8), (0x80, 16))},
}
_SANDY_BRIDGE = {0x0211: "fp64_4"}  # as upstream, which leaves its SSE counter out
_DRAM = {0x0304: "dram_accesses", 0x0C04: "dram_accesses", 0x0001: "dram_activates"}
_DRAM |= {0x0B01: "dram_activates"}
_AMD = {0xFF03: "flop64"}
# Counters that wrap are added up modulo their width. So few together cannot wrap twice unseen.
_TOGETHER = 4


def samples_of(record: RawRecord, cluster: str = "") -> list[Samples]:
    """For each job that the record or its marks name."""
    jobs = dict.fromkeys((*record.jobs, *record.begins, *record.ends))
    values = [*_values(record)] if jobs else []
    channels, numbers = [channel for channel, _ in values], [number for _, number in values]
    found = []
    for job in jobs:
        times = [record.time] * len(values)
        own = Samples(
            storable(job), cluster, short_host(record.host), channels[:], times, numbers[:]
        )
        for channel, applies in (
            (START, job in record.begins),
            (END, job in record.ends),
            (SHARED, len(record.jobs) > 1),
        ):
            if applies:
                own.add(channel, record.time)
        found.append(own)
    return found


def _channel(quantity: str, member: str = "", wraps_at: float = 0.0) -> Channel:
    return Channel(quantity, storable(member), wraps_at, detailed=True)


def _values(record: RawRecord) -> Values:
    schemas = record.header.schemas
    for name, devices in record.values.items():
        schema = schemas[name]
        if name in _COUNTERS:
            yield from _counters(name, _COUNTERS[name], schema, devices)
        if events := _events(name):
            yield from _hardware(name, events, schema, devices)
        if name == "intel_rapl":
            yield from _energy(record, schema, devices)
        yield from _levels(name, schema, devices)
    for name, quantities in _FABRICS.items():
        # scif is the bus to a coprocessor, not the fabric.
        ports = {d: v for d, v in record.values.get(name, {}).items() if not d.startswith("scif")}
        found = [*_counters(name, quantities, schemas[name], ports)] if ports else []
        if any(value for _, value in found):
            for channel, value in found:
                in_flits = name == "opa" and channel.quantity == "fabric"
                yield channel, value * _OMNI_PATH_BYTES if in_flits else value
            break


def _counters(name: str, quantities: dict[str, str], schema: Schema, devices: Devices) -> Values:
    for quantity, names in quantities.items():
        keys = {key: schema[key] for key in names.split() if key in schema}
        plain = [key for key in keys.values() if key.bits == 64]
        totals = {d: sum(row[k.column] * k.scale for k in plain) for d, row in devices.items()}
        if name == "cpu" and plain:  # CPUs never reset one by one
            yield _channel(quantity, f"cpu{INSTEAD}{len(devices)}"), sum(totals.values())
        elif plain:
            # Most block devices are never used. A mount's zero is the baseline of its traffic.
            used = (d for d, total in totals.items() if total or not d.startswith(("ram", "loop")))
            yield from ((_channel(quantity, f"{name}/{d}"), totals[d]) for d in used)
        for label, key in keys.items():
            for device, row in devices.items() if key.bits < 64 else ():
                channel = _channel(quantity, f"{name}/{device}/{label}", 2**key.bits * key.scale)
                yield channel, row[key.column] * key.scale


def _events(name: str) -> dict[int, str]:
    """What the programmable counters of that type may be set to."""
    if core := _INTEL_CORE.fullmatch(name):
        if core[1] in ("nhm", "wtm", "knl"):
            return {-1: ""}  # their codes mean other things; the fixed counters are the same
        return _LOADS | (_SANDY_BRIDGE if core[1] in ("snb", "ivb") else _FLOATING)
    if name.startswith("intel_") and name.endswith("_imc"):
        return _DRAM
    return _AMD if name == "amd64_pmc" else {}


def _hardware(name: str, events: dict[int, str], schema: Schema, devices: Devices) -> Values:
    fixed = _FIXED if _INTEL_CORE.fullmatch(name) else {}
    pairs = [(f"ctl{n}", f"ctr{n}") for n in range(12) if {f"ctl{n}", f"ctr{n}"} <= schema.keys()]
    ordered = sorted(devices)
    for first in range(0, len(ordered), _TOGETHER):
        group = ordered[first : first + _TOGETHER]
        sums: dict[tuple[str, str], int] = {}
        for row in map(devices.__getitem__, group):
            counted = [(q, key) for key, q in fixed.items() if key in schema]
            counted += [(events.get(row[schema[c].column] & 0xFFFF, ""), key) for c, key in pairs]
            for quantity, key in counted:
                if quantity:
                    sums[quantity, key] = sums.get((quantity, key), 0) + row[schema[key].column]
        for (quantity, key), total in sums.items():
            wrap = 2 ** schema[key].bits
            channel = _channel(
                quantity, f"{key}/{first}{INSTEAD}{'+'.join(group)}", wrap if wrap < 2**64 else 0
            )
            yield channel, float(total % wrap)


def _energy(record: RawRecord, schema: Schema, devices: Devices) -> Values:
    """The file says mJ, but from version 2.3.5 holds the register's ticks."""
    package = 2.0**-14 if {"intel_snb", "intel_ivb"}.isdisjoint(record.values) else 2.0**-16
    # Earlier ones multiplied every register, DRAM's too, by the package's tick.
    to_ticks = 1e-3 / package if () < record.header.version < (2, 3, 5) else 1
    for name, tick in (("msr_pkg_energy_status", package), ("msr_dram_energy_status", 2.0**-16)):
        for device, row in devices.items() if name in schema else ():
            key = schema[name]
            yield (
                _channel("cpu_energy", f"{name}/{device}", 2**key.bits * tick),
                row[key.column] * to_ticks * tick,
            )


def _levels(name: str, schema: Schema, devices: Devices) -> Values:
    def total(key: str) -> float:
        return sum(row[schema[key].column] for row in devices.values()) * schema[key].scale

    if name == "cpu":
        yield _channel("node_cpus"), float(len(devices))
    elif name == "ps" and "load_15" in schema:
        yield _channel("load15"), total("load_15") / 100
    elif name == "mem" and {"memtotal", "memused", "slab", "filepages"} <= schema.keys():
        yield _channel("node_memory"), total("memused") - total("slab") - total("filepages")
        yield _channel("node_memory_total"), total("memtotal")
    elif name == "nvidia_gpu":
        if key := schema.get("gpu_util") or schema.get("utilization"):
            for device, row in devices.items():
                yield _channel("node_gpu", device), row[key.column] / 100
