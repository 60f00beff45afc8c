"""The resources of a simulated BMC. Its readings drift with the clock."""

import math
import time
from typing import Any

_ROOT = "/redfish/v1"
_CHASSIS, _SYSTEM = f"{_ROOT}/Chassis/1", f"{_ROOT}/Systems/1"
_WELL = {"Status": {"State": "Enabled", "Health": "OK"}}


def _link(path: str) -> dict[str, str]:
    return {"@odata.id": path}


def _members(prefix: str, entries: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {"MemberId": str(index), "Name": f"{prefix} {name}", **_WELL, **fields}
        for index, (name, fields) in enumerate(entries.items())
    ]


def resources() -> dict[str, dict[str, Any]]:
    """Each resource by its path."""
    swing = math.sin(time.time() / 20)
    watts = round(420 + 60 * swing)
    temperatures = {
        name: {"ReadingCelsius": round(usual + 4 * swing), "UpperThresholdCritical": limit}
        for name, usual, limit in (("CPU 1", 58, 90), ("CPU 2", 61, 90), ("inlet", 23, 40))
    }
    fans = {
        f"fan {n}": {"Reading": round(6000 + 100 * n + 800 * swing), "ReadingUnits": "RPM"}
        for n in range(1, 5)
    }
    supply = {"PowerInputWatts": watts / 2, "LineInputVoltage": 230, "PowerCapacityWatts": 800}
    return {
        _ROOT: {"Chassis": _link(f"{_ROOT}/Chassis"), "Systems": _link(f"{_ROOT}/Systems")},
        f"{_ROOT}/Chassis": {"Members": [_link(_CHASSIS)]},
        f"{_ROOT}/Systems": {"Members": [_link(_SYSTEM)]},
        _SYSTEM: {"Name": "Simulated system", "HostName": "simulated", "PowerState": "On", **_WELL},
        _CHASSIS: {
            "Name": "Simulated chassis",
            "Thermal": _link(f"{_CHASSIS}/Thermal"),
            "Power": _link(f"{_CHASSIS}/Power"),
            **_WELL,
        },
        f"{_CHASSIS}/Thermal": {
            "Temperatures": _members("Simulated", temperatures),
            "Fans": _members("Simulated", fans),
        },
        f"{_CHASSIS}/Power": {
            "PowerControl": _members("Simulated", {"server": {"PowerConsumedWatts": watts}}),
            "Voltages": _members("Simulated", {"12 V": {"ReadingVolts": 12.1}}),
            "PowerSupplies": _members("Simulated", {"supply 1": supply, "supply 2": supply}),
        },
    }
