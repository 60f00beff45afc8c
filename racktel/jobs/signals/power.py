"""Energy and heat."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from racktel.jobs.signals.declaration import (
    Feed,
    Figure,
    JobSignal,
    apportioned,
    condition,
    counter,
    high_water,
    level,
    peak,
    total,
)
from racktel.jobs.stretches import outside, united

if TYPE_CHECKING:
    from racktel.jobs.analysis.curves import Curve
    from racktel.jobs.analysis.host import HostCurves

_APART_SECONDS = 2.5  # two receivers sample within this long of each other
# A temperature, and its sensor's thresholds; the first that is set counts.
HEAT_THRESHOLDS = {
    "redfish_thermal_temperatures_reading_celsius": (
        "redfish_thermal_temperatures_upper_threshold_noncritical",
        "redfish_thermal_temperatures_upper_threshold_critical",
    ),
    "node_hwmon_temp_celsius": ("node_hwmon_temp_crit_celsius",),
}


def _power(host: HostCurves) -> Curve | None:
    """A BMC sees the whole node, and so is better than its parts' meters unless it saw little."""
    whole, meters = host.get("power"), [*filter(None, map(host.get, ("cpu_energy", "gpu_energy")))]
    if parts := host.sum(*meters):  # it lacks something wherever either of them does
        unread = (outside(parts.extent, one.sampled) for one in meters)
        gaps = (one for one in united(*unread) if one[1] - one[0] > _APART_SECONDS)
        parts = replace(parts, gaps=united(parts.gaps, gaps))
    return parts if not whole or (parts and parts.span > 2 * whole.span) else whole


POWER = JobSignal(
    "power",
    "Power",
    "W",
    quantities=[
        apportioned(
            level("power", Feed("redfish_power_powercontrol_power_consumed_watts"), rivals=True)
        ),
        apportioned(
            counter(
                "cpu_energy",
                Feed("node_rapl_package_joules_total"),
                Feed("node_rapl_dram_joules_total"),
            )
        ),
        apportioned(counter("gpu_energy", Feed("gpu.energy"))),
    ],
    curve=_power,
    figures=[Figure("energy_kwh", "Energy", "kWh", total("power"))],
)
TEMPERATURE = JobSignal(
    "temperature",
    "Hottest sensor",
    "°C",
    quantities=[
        condition(
            high_water(
                "temperature", *map(Feed, (*HEAT_THRESHOLDS, "gpu.temperature")), rivals=True
            )
        ),
        condition(high_water("heat")),  # how far the worst sensor is above its threshold
        condition(
            counter(
                "throttles",
                Feed("node_cpu_core_throttles_total"),
                Feed("node_cpu_package_throttles_total"),
            )
        ),
    ],
    figures=[Figure("max_temperature", "Highest temperature", "°C", peak("temperature"))],
)

SIGNALS = POWER, TEMPERATURE
