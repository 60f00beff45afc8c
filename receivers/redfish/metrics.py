"""What the `redfish` source reports. Telegraf's are gauges with no unit, to keep their names."""

from racktel.api import Metric

MEASUREMENTS = {
    "temperature": "redfish_thermal_temperatures",
    "fan": "redfish_thermal_fans",
    "voltage": "redfish_power_voltages",
    "power": "redfish_power_powercontrol",
    "power_supply": "redfish_power_powersupplies",
    "component_power": "redfish_component",
}
_THRESHOLDS = {
    f"{side}_threshold_{level}": f"The {side} {level} threshold, if set"
    for side in ("upper", "lower")
    for level in ("noncritical", "critical", "fatal")
}
_FIELDS = {
    "temperature": {"reading_celsius": "Temperature", **_THRESHOLDS},
    "fan": {"reading_rpm": "Speed", "reading_percent": "Speed, on BMCs that give no RPM"}
    | _THRESHOLDS,
    "voltage": {"reading_volts": "Voltage", **_THRESHOLDS},
    "power": {
        "power_consumed_watts": "Power drawn; members may be parts of each other, so do not sum",
        "power_allocated_watts": "Power allocated",
        "power_available_watts": "Power not yet allocated",
        "power_capacity_watts": "Power that can be allocated",
        "power_requested_watts": "Power requested",
        "average_consumed_watts": "Mean over the BMC's interval",
        "max_consumed_watts": "Highest in that interval",
        "min_consumed_watts": "Lowest in that interval",
        "interval_in_min": "That interval, in minutes",
    },
    "component_power": {"power_consumed_watts": "Power drawn by one part, such as a processor"},
    "power_supply": {
        "power_input_watts": "Power going in",
        "power_output_watts": "Power going out",
        "last_power_output_watts": "Mean power going out",
        "line_input_voltage": "Line voltage",
        "power_capacity_watts": "Rated output",
    },
}
_LABELS = "address, source, chassis, member_id, name"

READINGS = {
    (kind, field): Metric.gauge(
        f"{MEASUREMENTS[kind]}_{field}",
        "",
        description,
        labels=_LABELS + (", state, health" if not kind.endswith("power") else ""),
        integer=kind == "fan" or field == "interval_in_min",
    )
    for kind, fields in _FIELDS.items()
    for field, description in fields.items()
}
HEALTH = Metric.gauge(
    "redfish.health",
    "",
    "0 OK, 1 warning, 2 critical: the worst of it and its parts; absent if unknown",
    labels=f"kind, {_LABELS}",
    integer=True,
)
FAILURE_PREDICTED = Metric.gauge(
    "redfish.failure_predicted",
    "",
    "1 if the part expects to fail soon, which also makes its health a warning",
    labels=f"kind, {_LABELS}",
    integer=True,
)
POWERED = Metric.gauge(
    "redfish.system.powered", "", "1 if the system is on", labels=_LABELS, integer=True
)
ALL = (*READINGS.values(), HEALTH, FAILURE_PREDICTED, POWERED)
