"""Sensor chips, under node_exporter's names."""

import os
import re

from racktel.model.attributes import Attributes
from racktel.system.kernel_files import names, number, text

from . import metrics
from .part import Column, HpcPart

_FILE = re.compile(
    r"(in|cpu|fan|pwm|temp|curr|power|energy|humidity|intrusion)([0-9]+)(?:_(\w+))?", re.ASCII
)
# Read at each poll. The rest are limits and settings, and a read can cost a bus transfer.
_LIVE = {"", "input", "average", "alarm", "fault"}
# Suffix, unit, and the kernel's units in one of them.
_UNITS = {
    "in": ("_volts", "V", 1000),
    "cpu": ("_volts", "V", 1000),
    "temp": ("_celsius", "Cel", 1000),
    "curr": ("_amps", "A", 1000),
    "energy": ("_joule_total", "J", 10**6),
    "power": ("_watt", "W", 10**6),
    "humidity": ("", "", 10**6),
}


def _column(kind: str, element: str, labels: Attributes) -> Column:
    suffix, unit, per = _UNITS.get(kind, ("", "", 1))
    if element in ("alarm", "fault") or (kind, element) == ("temp", "type"):
        suffix, unit, per = "", "", 1
    elif element == "beep":
        suffix, unit, per = "_enabled", "", 1
    elif (kind, element) == ("power", "accuracy"):
        suffix, unit = "", ""
    elif kind == "power" and element.startswith("average_interval"):
        suffix, unit, per = "_seconds", "s", 1000
    elif kind == "fan" and element in ("input", "min", "max", "target"):
        suffix = "_rpm"
    name = kind if element in ("", "input") else f"{kind}_{element.lower()}"
    return Column(metrics.hwmon(name + suffix, unit), labels, per=per)


def _clean(name: str) -> str:
    return re.sub(r"[^a-z0-9:_]", "_", name.lower()).strip("_")


def _chip(folder: str) -> str:
    """By its device where it has one: hwmonN changes between boots, and names repeat."""
    if os.path.exists(f"{folder}/device"):
        parent, device = os.path.split(os.path.realpath(f"{folder}/device"))
        return "_".join(filter(None, map(_clean, (os.path.basename(parent), device))))
    return _clean(text(f"{folder}/name") or os.path.basename(folder))


class Hwmon(HpcPart):
    name = "hwmon"

    def discover(self) -> None:
        top = f"{self.root}/sys/class/hwmon"
        live: dict[Column, str] = {}
        constants: dict[Column, int | None] = {}
        chips = set()
        for entry in names(top):
            folder = f"{top}/{entry}"
            if (name := _chip(folder)) in chips:  # one device can carry several chips
                name = f"{name}_{entry}"
            chips.add(name)
            chip = "chip", name
            if chip_name := _clean(text(f"{folder}/name")):
                constants[Column(metrics.HWMON_CHIP, (chip, ("chip_name", chip_name)))] = 1
            paths = {f: f"{at}/{f}" for at in (folder, f"{folder}/device") for f in names(at)}
            for file, path in paths.items():
                if not (found := _FILE.fullmatch(file)):
                    continue
                kind, index, element = found.groups("")
                labels = chip, ("sensor", f"{kind}{index}")
                if element == "label":
                    if label := text(path):
                        constants[Column(metrics.HWMON_LABEL, (*labels, ("label", label)))] = 1
                elif element in _LIVE:
                    live[_column(kind, element, labels)] = path
                else:
                    constants[_column(kind, element, labels)] = number(path)
        self.add_numbers((path, column) for column, path in live.items())
        self.add_constants(constants.items())
