"""Memory: NUMA nodes, vmstat, System V objects and tmpfs."""

import os
import re
from functools import partial

from racktel.system.kernel_files import numbered, text

from . import metrics
from .part import Block, Column, HpcPart, NamedLines, WhenChanged


def _numa_memory(node: str, field: str, unit: int) -> Column:
    name = re.sub(r"\W", "_", field.replace(")", ""), flags=re.ASCII)  # Active(anon)
    return Column(metrics.numa_memory(name), (("node", node),), unit)


def _numa_pages(node: str, field: str, unit: int) -> Column:
    return Column(metrics.numa_pages(field), (("node", node),))


class Numa(HpcPart):
    name = "numa"

    def discover(self) -> None:
        top = f"{self.root}/sys/devices/system/node"
        for node in numbered(top, "node"):
            for file, describe in ("meminfo", _numa_memory), ("numastat", _numa_pages):
                if os.path.exists(path := f"{top}/node{node}/{file}"):
                    self.readers.append(NamedLines(self.files, path, partial(describe, node)).read)


class Vmstat(HpcPart):
    name = "vmstat"

    def discover(self) -> None:
        if os.path.exists(path := f"{self.root}/proc/vmstat"):
            self.readers.append(NamedLines(self.files, path, self._describe).read)

    def _describe(self, field: str, unit: int) -> Column | None:
        chosen = re.search(self.settings.vmstat_fields, field)
        return Column(metrics.vmstat(field)) if chosen else None


_SEGMENT_COLUMNS = (
    Column(metrics.SYSV_OBJECTS, (("kind", "shm"),)),
    Column(metrics.SYSV_SIZE),
    Column(metrics.SYSV_UNATTACHED),
    Column(metrics.SYSV_USAGE, (("state", "resident"),)),
    Column(metrics.SYSV_USAGE, (("state", "swapped"),)),
)


def _segments(data: bytes) -> Block:
    header, *rows = filter(None, map(bytes.split, data.splitlines()))
    size, attached = header.index(b"size"), header.index(b"nattch")
    values = [
        len(rows),
        sum(int(row[size]) for row in rows),
        sum(int(row[size]) for row in rows if row[attached] == b"0"),
    ]
    if b"rss" in header:
        places = header.index(b"rss"), header.index(b"swap")
        values += [sum(int(row[place]) for row in rows) for place in places]
    return _SEGMENT_COLUMNS[: len(values)], values


def _objects(kind: str, data: bytes) -> Block:
    return (Column(metrics.SYSV_OBJECTS, (("kind", kind),)),), [data.strip().count(b"\n")]


class SystemV(HpcPart):
    name = "sysv"

    def discover(self) -> None:
        for kind in "shm", "sem", "msg":
            if os.path.exists(path := f"{self.root}/proc/sysvipc/{kind}"):
                parse = _segments if kind == "shm" else partial(_objects, kind)
                self.readers.append(WhenChanged(self.files, path, parse))


# Those of sessions, services and containers come and go, and hold nothing of a job's.
_PLUMBING = re.compile(r"/dev$|/(run|var/run|var/lib|var/snap|sys|proc|etc)/")
MAX_TMPFS = 64


class Tmpfs(HpcPart):
    name = "tmpfs"

    def discover(self) -> None:
        visible = {}  # a later mount hides an earlier one
        for words in map(str.split, text(self.of_host("mountinfo")).splitlines()):
            if "-" in words[6:-1]:
                place = re.sub(r"\\([0-3][0-7]{2})", lambda code: chr(int(code[1], 8)), words[4])
                visible[place] = words[2], words[words.index("-", 6) + 1]
        places: dict[str, str] = {}  # one for each file system, however often it is bound
        for place, (device, kind) in visible.items():
            if kind == "tmpfs" and not _PLUMBING.match(place) and self._is_at(device, place):
                places.setdefault(device, place)
        if len(places) > MAX_TMPFS:
            self.faults.append(f"reporting {MAX_TMPFS} of {len(places)} mounts")
        for place in list(places.values())[:MAX_TMPFS]:
            kinds = metrics.TMPFS_USAGE, metrics.TMPFS_LIMIT, metrics.TMPFS_FILES
            columns = tuple(Column(kind, (("mountpoint", place),)) for kind in kinds)
            self.readers.append(partial(self._usage, self.root + place, columns))

    def _is_at(self, device: str, place: str) -> bool:
        """Under another root the folder can be there without its mount."""
        try:
            found = os.stat(self.root + place).st_dev
        except (OSError, ValueError):
            return False
        return device == f"{os.major(found)}:{os.minor(found)}"

    def _usage(self, path: str, columns: tuple[Column, ...]) -> Block:
        try:
            info = os.statvfs(path)
        except OSError:  # a job's own, gone with the job
            self.changed = True
            return (), []
        if not info.f_blocks:  # mounted without a limit: the kernel then keeps no count
            return (), []
        used, limit = (info.f_blocks - info.f_bfree) * info.f_frsize, info.f_blocks * info.f_frsize
        return columns, [used, limit, info.f_files - info.f_ffree]
