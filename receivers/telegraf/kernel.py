"""The sources that read /proc and /sys."""

import contextlib
import glob
import os
from collections.abc import Iterator
from typing import Literal

from racktel.api import Absent, SourceSettings, setting
from racktel.system import kernel_files

from ..host.process_table import process_stats
from ..host.settings import HostSettings
from .fields import FileSource, Measured, declared

_PAGE = 4096  # Telegraf's, on every machine
_THREADS = 20  # its field in /proc/PID/stat
_STATES = {"R": "running", "S": "sleeping", "D": "blocked", "Z": "zombies", "X": "dead"}
_STATES |= {"T": "stopped", "t": "stopped", "W": "paging", "I": "idle"}


class RootSettings(SourceSettings):
    root_path: str = setting("Where the host's / is mounted, as in a container.", default="/")

    def path(self, inside: str) -> str:
        return os.path.join(self.root_path or "/", inside)


def _rows(path: str) -> list[list[str]]:
    lines = kernel_files.decoded(kernel_files.read_once(path)).splitlines()
    return [line.split() for line in lines if line.strip()]


class NstatSettings(RootSettings):
    dump_zeros: bool = setting("Also report counters that are 0.", default=False)
    proc_net_netstat: str = setting("Instead of /proc/net/netstat.", default="")
    proc_net_snmp: str = setting("Instead of /proc/net/snmp.", default="")
    proc_net_snmp6: str = setting("Instead of /proc/net/snmp6.", default="")


class NstatSource(FileSource[NstatSettings]):
    """The kernel's network counters, such as `nstat_TcpExtListenDrops`."""

    metrics = declared("nstat", "COUNTER", "name")

    def read(self) -> Iterator[Measured]:
        for name in "netstat", "snmp":
            rows = _rows(self._path(name))
            pairs = (
                (names[0].rstrip(":") + key, number)
                for names, numbers in zip(rows[::2], rows[1::2], strict=False)
                for key, number in zip(names[1:], numbers[1:], strict=False)
            )
            yield self._measured(name, dict(pairs))
        with contextlib.suppress(FileNotFoundError):  # no IPv6
            yield self._measured("snmp6", {row[0]: row[-1] for row in _rows(self._path("snmp6"))})

    def _path(self, name: str) -> str:
        own: str = getattr(self.settings, f"proc_net_{name}")
        return own or HostSettings(root_path=self.settings.root_path).net_path(name)

    def _measured(self, name: str, words: dict[str, str]) -> Measured:
        fields = {key: int(n) for key, n in words.items() if n != "0" or self.settings.dump_zeros}
        return "nstat", fields, {"name": name}


class SwapSource(FileSource[RootSettings]):
    """Swap space, and the bytes moved to and from it."""

    metrics = declared("swap", "total used free used_percent in out")

    def read(self) -> Iterator[Measured]:
        rows = _rows(self.settings.path("proc/meminfo")) + _rows(self.settings.path("proc/vmstat"))
        counts = {row[0]: int(row[1]) for row in rows if row[0].startswith(("Swap", "pswp"))}
        total, free = counts["SwapTotal:"] * 1024, counts["SwapFree:"] * 1024
        fields: dict[str, float] = {"total": total, "free": free, "used": total - free}
        fields["used_percent"] = 100 * (total - free) / total if total else 0.0
        fields |= {w: counts[f"pswp{w}"] * _PAGE for w in ("in", "out") if f"pswp{w}" in counts}
        yield "swap", fields, {}


class ProcessesSource(FileSource[RootSettings]):
    """Counts the processes in each state."""

    _ALWAYS = (*dict.fromkeys(_STATES.values()), "unknown", "total", "total_threads")
    metrics = declared("processes", " ".join((*_ALWAYS, "parked")))

    def read(self) -> Iterator[Measured]:
        counts = dict.fromkeys(self._ALWAYS, 0)
        for one in process_stats(self.settings.path("proc")):
            state = "parked" if one.state == "P" else _STATES.get(one.state, "unknown")
            counts[state] = counts.get(state, 0) + 1
            counts["total"] += 1
            counts["total_threads"] += one.field(_THREADS)
        if not counts["total"]:
            raise FileNotFoundError(f"there is no process in {self.settings.path('proc')}")
        yield "processes", counts, {}


class InfinibandSettings(RootSettings):
    gather_rdma: bool = setting("Also the driver's `hw_counters`.", default=False)


class InfinibandSource(FileSource[InfinibandSettings]):
    """Each port's counters as the kernel gives them: data is counted in units of 4 bytes."""

    metrics = declared("infiniband", "COUNTER", "device, port")

    def read(self) -> Iterator[Measured]:
        top = self.settings.path("sys/class/infiniband")
        if not (devices := kernel_files.names(top)):
            raise Absent(f"there is no device in {top}")
        for device in devices:
            for port in kernel_files.names(f"{top}/{device}/ports"):
                for kind in ("counters", "hw_counters")[: 1 + self.settings.gather_rdma]:
                    folder = f"{top}/{device}/ports/{port}/{kind}"
                    names = (name for name in kernel_files.names(folder) if name != "lifespan")
                    fields = {name: kernel_files.number(f"{folder}/{name}") for name in names}
                    yield "infiniband", fields, {"device": device, "port": port}


class TempSettings(RootSettings):
    metric_format: Literal["v1", "v2"] = setting(
        "`v1` also reports each sensor's limits, under other names.", default="v2"
    )
    add_device_tag: bool = setting("Tells apart sensors of one name.", default=False)
    thermal_zones: bool = setting("Read these even if there is hwmon.", default=False)


class TempSource(FileSource[TempSettings]):
    """Temperatures in degrees Celsius, from hwmon or else the thermal zones."""

    metrics = declared("temp", "temp", "sensor, device")

    def read(self) -> Iterator[Measured]:
        top = glob.escape(self.settings.path("sys/class"))
        inputs = glob.glob(f"{top}/hwmon/hwmon*/temp*_input")
        inputs = inputs or glob.glob(f"{top}/hwmon/hwmon*/device/temp*_input")
        sensors = [sensor for path in sorted(inputs) for sensor in self._of_hwmon(path)]
        if not sensors or self.settings.thermal_zones:
            suffix = "_input" if self.settings.metric_format == "v1" else ""
            for zone in sorted(glob.glob(f"{top}/thermal/thermal_zone*")):
                sensors.append((kernel_files.text(f"{zone}/type") + suffix, "", f"{zone}/temp"))
        if not sensors:
            raise Absent("there is no temperature sensor")
        # Of those that would be one series, Telegraf's outputs keep the last.
        paths = {(name, device * self.settings.add_device_tag): p for name, device, p in sensors}
        for (name, device), path in paths.items():
            if (thousandths := kernel_files.number(path)) is not None:
                yield "temp", {"temp": thousandths / 1000}, {"sensor": name, "device": device}

    def _of_hwmon(self, path: str) -> Iterator[tuple[str, str, str]]:
        """A sensor's name, device and file."""
        folder, stem, device = os.path.dirname(path), path.removesuffix("input"), ""
        with contextlib.suppress(OSError):
            device = os.path.basename(os.readlink(f"{folder}/device"))
        is_v1 = self.settings.metric_format == "v1"
        label = kernel_files.text(f"{stem}label").lower().replace(" ", "" if is_v1 else "_")
        name = "_".join(filter(None, (kernel_files.text(f"{folder}/name") or device, label)))
        for other in sorted(glob.glob(f"{glob.escape(stem)}*")) if is_v1 else [path]:
            if other != f"{stem}label":
                yield f"{name}_{other.removeprefix(stem)}" if is_v1 else name, device, other
