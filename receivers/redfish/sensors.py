"""Finds the readings in a Redfish resource, whatever its vendor made of the standard."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from .client import Body, link_in
from .walker import identity

_NOT_LIVE = ("Absent", "Disabled", "UnavailableOffline")
_HEALTH = {"ok": 0, "warning": 1, "critical": 2}
_NO_WATTS = (2**16 - 1, 2**32 - 1)  # a register that was never written
_WHOLE_MACHINE = re.compile(r"total|system|chassis|server|node|^power( meter)?$", re.IGNORECASE)
_DECIMAL = re.compile(r"\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?\s*")

# The unit is trusted before the type, which vendors get wrong.
_UNITS = {
    **dict.fromkeys(("cel", "c", "celsius"), ("temperature", "reading_celsius")),
    **dict.fromkeys(("rpm", "{rev}/min"), ("fan", "reading_rpm")),
    **dict.fromkeys(("%", "percent"), ("fan", "reading_percent")),
    **dict.fromkeys(("v", "volts"), ("voltage", "reading_volts")),
    **dict.fromkeys(("w", "watts"), ("power", "power_consumed_watts")),
}
_UNIT_OF_TYPE = {"Temperature": "cel", "Rotational": "rpm", "Voltage": "v", "Power": "w"}
_THRESHOLDS = {  # field: its property in the old model, and in a Sensor
    f"{side.lower()}_threshold_{old.lower()}": (f"{side}Threshold{old}", side + new)
    for side in ("Upper", "Lower")
    for old, new in (("NonCritical", "Caution"), ("Critical", "Critical"), ("Fatal", "Fatal"))
}
_LEGACY = {  # array: kind, and the property of each measured field
    "Temperatures": ("temperature", {"reading_celsius": "ReadingCelsius"}),
    "Fans": ("fan", {}),
    "Voltages": ("voltage", {"reading_volts": "ReadingVolts"}),
    "PowerControl": ("power", {"power_consumed_watts": "PowerConsumedWatts"}),
    "PowerSupplies": (
        "power_supply",
        {
            "power_input_watts": "PowerInputWatts",
            "power_output_watts": "PowerOutputWatts",
            "last_power_output_watts": "LastPowerOutputWatts",
            "line_input_voltage": "LineInputVoltage",
        },
    ),
}
_POWER_CONTROL = {
    f"power_{word.lower()}_watts": f"Power{word}Watts"
    for word in ("Allocated", "Available", "Capacity", "Requested")
}
_POWER_HISTORY = {
    f"{word.lower()}_consumed_watts": f"{word}ConsumedWatts" for word in ("Average", "Max", "Min")
} | {"interval_in_min": "IntervalInMin"}
_SUPPLY_EXCERPTS = {
    "power_input_watts": "InputPowerWatts",
    "power_output_watts": "OutputPowerWatts",
    "line_input_voltage": "InputVoltage",
}


@dataclass
class BmcItem:
    """A sensor or a component."""

    kind: str
    member_id: str
    name: str
    state: str = ""
    health: str = ""
    measured: dict[str, float | None] = field(default_factory=dict)
    limits: dict[str, float | None] = field(default_factory=dict)  # thresholds and ratings
    other_ratings: tuple[str, ...] = ()  # its rollup, and the severities of its conditions
    failure_predicted: bool | None = None

    @property
    def values(self) -> dict[str, float]:
        """An absent or disabled sensor often reads 0, which is no reading."""
        measured = {} if self.state in _NOT_LIVE else self.measured
        limits = {} if self.state == "Absent" else self.limits
        return {name: value for name, value in (measured | limits).items() if value is not None}

    @property
    def is_live(self) -> bool:
        return not self.values.keys().isdisjoint(self.measured)

    @property
    def health_code(self) -> int | None:
        """The worst that the BMC says of it, or of anything in it."""
        codes = [_HEALTH.get(word.lower()) for word in (self.health, *self.other_ratings)]
        if self.failure_predicted or self.state == "Degraded":
            codes.append(_HEALTH["warning"])
        known = [code for code in codes if code is not None]
        return None if self.state == "Absent" else max(known, default=None)


def number(value: object) -> float | None:
    if isinstance(value, str) and len(value) < 64 and _DECIMAL.fullmatch(value):
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if abs(value) < 1e300 and math.isfinite(value) else None


def text(*candidates: object) -> str:
    """The first that is a string or a number, and not empty."""
    given = (str(one).strip() for one in candidates if type(one) in (str, int, float))
    return next(filter(None, given), "")[:256]


def part(body: object, *keys: str) -> Body:
    for key in keys:
        body = body.get(key) if isinstance(body, dict) else None
    return body if isinstance(body, dict) else {}


def objects(value: object) -> list[Body]:
    return [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, dict)]


def last_part(link: str) -> str:
    return identity(link).rpartition("/")[2]


def component(kind: str, member_id: str, body: Body) -> BmcItem:
    status = part(body, "Status")
    name = text(body.get("FanName"), body.get("Name"))
    item = BmcItem(kind, member_id, name, text(status.get("State")), text(status.get("Health")))
    severities = (text(one.get("Severity")) for one in objects(status.get("Conditions")))
    rollup = text(status.get("HealthRollup"), status.get("HealthRollUp"))  # the second is iLO 4's
    item.other_ratings = (rollup, *(word for word in severities if word != "OK"))
    if item.state != "Absent":
        predicted = str(body.get("FailurePredicted")).lower()
        item.failure_predicted = {"true": True, "false": False}.get(predicted)
    return item


def _watts(value: object) -> float | None:
    watts = number(value)
    return None if watts is None or watts < 0 or watts in _NO_WATTS else watts


def _drop_zeros_without_meter(item: BmcItem) -> None:
    """A BMC with no meter fills in zeros. One with a meter has seen more, if only its own draw."""
    history = (item.limits.get(name) for name in _POWER_HISTORY if name.endswith("_watts"))
    has_failed = item.kind == "power_supply" and item.health_code
    if not (any(item.measured.values()) or any(history) or has_failed):
        item.measured = dict.fromkeys(item.measured)
        item.limits = {name: value for name, value in item.limits.items() if value}


def _threshold(value: object, kind: str) -> float | None:
    limit = number(value)
    return None if limit == 0 or (limit == 255 and kind != "fan") else limit  # "not set"


def legacy_items(body: Body) -> Iterator[BmcItem]:
    """From `Thermal` or `Power`."""
    for array, (kind, properties) in _LEGACY.items():
        for index, entry in enumerate(objects(body.get(array))):
            fragment = (link_in(entry) or "").partition("#")[2].rpartition("/")[2]
            member_id = text(entry.get("MemberId"), entry.get("MemberID"), fragment, index)
            item = component(kind, member_id, entry)
            read = _watts if kind.startswith("power") else number
            item.measured = {name: read(entry.get(key)) for name, key in properties.items()}
            if kind == "fan":
                unit = text(entry.get("ReadingUnits"), entry.get("Units")).lower()
                speed = number(entry.get("Reading"))
                speed = number(entry.get("CurrentReading")) if speed is None else speed
                is_rpm = _UNITS.get(unit) == ("fan", "reading_rpm")
                item.measured = {"reading_rpm" if is_rpm else "reading_percent": speed}
            if kind == "power":
                history = part(entry, "PowerMetrics")
                item.limits = {name: number(entry.get(key)) for name, key in _POWER_CONTROL.items()}
                item.limits |= {n: _watts(history.get(key)) for n, key in _POWER_HISTORY.items()}
            elif kind == "power_supply":
                item.limits = {"power_capacity_watts": number(entry.get("PowerCapacityWatts"))}
            else:
                item.limits = {
                    n: _threshold(entry.get(k), kind) for n, (k, _) in _THRESHOLDS.items()
                }
            if kind.startswith("power"):
                _drop_zeros_without_meter(item)
            yield item


def sensor_item(link: str, body: Body) -> BmcItem | None:
    """From a `Sensor`. None if it measures nothing that we report; its name is never a guide."""
    unit = body.get("ReadingUnits")
    if unit is None:
        unit = _UNIT_OF_TYPE.get(text(body.get("ReadingType")))
    kind, reading = _UNITS.get(text(unit).lower(), ("", ""))
    context = f"{body.get('Name')} {body.get('PhysicalContext')}".lower()
    if not kind or (reading == "reading_percent" and "fan" not in context):
        return None
    item = component(kind, last_part(link), body)
    item.measured = {"reading_rpm": number(body.get("SpeedRPM"))} if kind == "fan" else {}
    if item.measured.get(reading) is None or number(body.get("Reading")) is not None:
        item.measured[reading] = number(body.get("Reading"))
    if kind != "power":
        for name, (_, key) in _THRESHOLDS.items():
            item.limits[name] = _threshold(part(body, "Thresholds", key).get("Reading"), kind)
    elif body.get("PhysicalContext") == "Chassis" or _WHOLE_MACHINE.search(item.name):
        _drop_zeros_without_meter(item)  # whereas a part that is off does draw nothing
    return item


def _own(excerpt: Body, sensors: frozenset[str]) -> Body:
    """An excerpt copies a Sensor, often wrongly, so it counts only if there is no such Sensor."""
    return {} if identity(text(excerpt.get("DataSourceUri"))) in sensors else excerpt


def supply_item(link: str, body: Body, metrics: Body, sensors: frozenset[str]) -> BmcItem:
    item = component("power_supply", last_part(link), body)
    for name, key in _SUPPLY_EXCERPTS.items():
        item.measured[name] = number(_own(part(metrics, key), sensors).get("Reading"))
    item.limits = {"power_capacity_watts": number(body.get("PowerCapacityWatts"))}
    _drop_zeros_without_meter(item)
    return item


def fan_item(link: str, body: Body, sensors: frozenset[str]) -> BmcItem:
    item = component("fan", last_part(link), body)
    speed = _own(part(body, "SpeedPercent"), sensors)
    percent = number(speed.get("Reading"))
    item.measured = {
        "reading_rpm": number(speed.get("SpeedRPM")),
        "reading_percent": None if percent is None or percent > 100 else percent,
    }
    return item


def excerpt_items(body: Body, sensors: frozenset[str]) -> Iterator[BmcItem]:
    """From `ThermalMetrics` or `EnvironmentMetrics`."""
    for key, unit in (
        ("TemperatureReadingsCelsius", "cel"),
        ("TemperatureCelsius", "cel"),
        ("PowerWatts", "w"),
    ):
        kind, reading = _UNITS[unit]
        for index, excerpt in enumerate(objects(body.get(key))):
            value = number(_own(excerpt, sensors).get("Reading"))
            # With no status to go by, exactly 0 is an absent sensor.
            if value and (kind != "power" or _watts(value)):
                member_id = last_part(text(excerpt.get("DataSourceUri"))) or f"{key}{index}"
                name = text(excerpt.get("DeviceName"), member_id)
                yield BmcItem(kind, member_id, name, measured={reading: value})


def part_excerpt_items(path: str, name: str, body: Body, sensors: frozenset[str]) -> list[BmcItem]:
    """From the metrics of the part at `path`. Its power must not pass for the machine's."""
    items = list(excerpt_items(body, sensors))
    for index, excerpt in enumerate(objects(body.get("FanSpeedsPercent"))):
        fan = {"Name": excerpt.get("DeviceName"), "SpeedPercent": excerpt}
        items.append(fan_item(f"FanSpeedsPercent{index}", fan, sensors))
    for item in items:
        own_name = "" if item.name == item.member_id else item.name
        item.kind = "component_power" if item.kind == "power" else item.kind
        item.member_id, item.name = f"{path}#/{item.member_id}", own_name or name
    return [item for item in items if item.is_live]


def has_own_excerpts(body: Body, sensors: frozenset[str]) -> bool:
    keys = ("TemperatureCelsius", "PowerWatts", "FanSpeedsPercent")
    return any(_own(excerpt, sensors) for key in keys for excerpt in objects(body.get(key)))


def source_links(body: Body) -> list[str]:
    """The Sensors behind the excerpts of an `EnvironmentMetrics`."""
    excerpts = (excerpt for value in body.values() for excerpt in objects(value))
    return [link for excerpt in excerpts if (link := text(excerpt.get("DataSourceUri")))]
