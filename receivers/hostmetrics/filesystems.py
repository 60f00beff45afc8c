"""The `filesystem` scraper."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from racktel.api import Readings
from racktel.model.attributes import Value
from racktel.system.kernel_files import decoded, read_once

from ..host.disk import Disks, Mount
from ..host.metrics import DISK
from ..host.settings import HostSettings
from .scraper import Row, Scraper, share
from .settings import FilesystemScraperSettings, is_wanted

_MOUNT = re.compile(r"^\d+ \d+ (\S+) (\S+) (\S+) (\S+) .*?- (\S+) (\S*) ?(\S*)", re.MULTILINE)
_LABELS = "device", "mode", "path", "fstype"


class _ChosenDisks(Disks):
    """Asks as the `host` source does, so that a hung mount costs only itself."""

    def __init__(self, own: FilesystemScraperSettings, host: HostSettings) -> None:
        super().__init__(host)
        self._own = own

    def _current_mounts(self) -> list[Mount]:
        try:
            table = read_once(self._settings.path("proc/1/mountinfo"))
        except OSError:
            table = read_once(self._settings.path("proc/self/mountinfo"))
        if table != self._table:
            visible = {mount.place: mount for mount in self._chosen(decoded(table))}
            self._table = table
            self._mounts = sorted(visible.values(), key=lambda mount: not mount.is_local)
        return self._mounts

    def _chosen(self, table: str) -> Iterator[Mount]:
        own, root = self._own, self._settings.root_path.rstrip("/")
        kinds = decoded(read_once(self._settings.path("proc/filesystems")))
        on_devices = {*re.findall(r"^\s+(\S+)", kinds, re.MULTILINE), "zfs"}
        devices: dict[str, str] = {}
        for number, inside, path, options, kind, source, shared in _MOUNT.findall(table):
            flags = f"{options},{shared}".split(",")
            is_bind = source[:1] == "/" and inside != "/" and f"subvol={inside}" not in flags
            is_plain = kind in on_devices and not is_bind
            if kind == "autofs" or not (is_plain or own.include_virtual_filesystems):
                continue  # asking autofs would mount what it stands for
            name = source if source[:1] == "/" or inside == "/" else inside
            device = self._resolved(devices.setdefault(number, name), number)
            path = re.sub(r"\\([0-3][0-7]{2})", lambda found: chr(int(found[1], 8)), path)
            if (
                is_wanted(device, own.include_devices, own.exclude_devices)
                and is_wanted(kind, own.include_fs_types, own.exclude_fs_types)
                and is_wanted(path, own.include_mount_points, own.exclude_mount_points)
                and "\0" not in path
            ):
                mode = "ro" if "ro" in flags else "rw" if "rw" in flags else "unknown"
                labels = dict(zip(_LABELS, (device, mode, path, kind), strict=True))
                place = path if f"{path}/".startswith(f"{root}/") else root + path
                yield Mount(place, labels, kind in on_devices)

    def _resolved(self, device: str, number: str) -> str:
        if device == "/dev/root" or device.startswith("/dev/mapper/"):
            with contextlib.suppress(OSError):
                link = os.readlink(self._settings.path(f"sys/dev/block/{number}"))
                return f"/dev/{os.path.basename(link)}"
        return device


class FilesystemScraper(Scraper):
    kind = "filesystem"

    def __init__(self, own: Any, host: HostSettings, attributes: Mapping[str, Value]) -> None:
        super().__init__(own, host, attributes)
        self._disks = _ChosenDisks(own, host)

    async def collect(self, readings: Readings) -> None:
        mounts: dict[tuple[str, ...], dict[object, Any]] = {}
        for metric, value, labels in await self._disks.read(readings):
            mounts.setdefault(tuple(labels[name] for name in _LABELS), {})[metric] = value
        rows: list[Row] = []
        for mount, values in mounts.items():
            total, used, free = (values[DISK[name]] for name in ("total", "used", "free"))
            rows.append(("utilization", share(used, used + free), mount))
            rows.append(("usage", total - used - free, (*mount, "reserved")))
            for state in "used", "free":
                rows.append(("usage", values[DISK[state]], (*mount, state)))
                rows.append(("inodes.usage", values[DISK[f"inodes_{state}"]], (*mount, state)))
        readings.add_frame(readings.resource, self.frame(rows, readings.time_ns, self.boot_ns()))

    def close(self) -> None:
        self._disks.close()
