"""Finds Slurm's job cgroups, v1 and v2, and reads their totals."""

import contextlib
import os
import re
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from racktel.jobs.identity import job_of_cgroup
from racktel.system import kernel_files

FREEZER_FILES = "freezer.state", "cgroup.freeze"

_BASE = re.compile(r"slurm|slurm_.+|(.+_)?slurmstepd\.scope")
_CONTROLLERS = ("cpuacct", "memory", "cpuset", "freezer", "devices", "blkio")
_SEARCH_SECONDS = 60
_SEARCH_DEPTH = 6
_SEARCH_FOLDERS = 5000
_NO_LIMIT = 2**60
_V2_CACHE = "active_file", "inactive_file", "slab_reclaimable"
_STEPS_ASKED = 8
_STAT_SLACK = 4 * 2**20


@dataclass
class CgroupReading:
    """One job's cgroup at one moment. Its steps are included."""

    name: str  # the job id, or from Slurm 26.05 the SLUID
    folders: dict[str, Path] = field(default_factory=dict)  # by v1 controller; "" is v2
    uid: str = ""
    created: float = 0.0
    inode: int = 0  # tells a new cgroup from an earlier one of the same name
    cpu: float | None = None
    cpus: int | None = None  # that it may run on
    is_confined: bool = False  # those were chosen for it, and not merely inherited
    memory: int | None = None  # without the page cache, which the kernel takes back when needed
    cache: int = 0
    peak: int | None = None  # with the page cache
    limit: int | None = None
    io: tuple[int, int] | None = None
    faults: int | None = None
    huge_faults: int | None = None
    anonymous: int = 0  # by memory.stat, which the kernel may bring up to date only every 2 s
    is_stale: bool = False  # that is more than the cgroup holds, so `faults` is behind too
    limit_hits: int | None = None
    oom_kills: int | None = None
    steps: list[str] = field(default_factory=list)  # such as 0, batch and extern
    is_frozen: bool = False
    freezers: list[Path] = field(default_factory=list)  # the folders in which that is set

    @property
    def main(self) -> Path:
        """The folder that counts its CPU time, if any does."""
        return self.folders.get("cpuacct") or next(iter(self.folders.values()))

    def again(self) -> "CgroupReading | None":
        """A new reading, unless the cgroup has gone."""
        fresh = CgroupReading(self.name, self.folders, self.uid)
        return fresh if _read(fresh) and fresh.inode == self.inode else None

    def pids(self) -> list[int]:
        found: set[int] = set()
        for top in self.folders.values():
            for folder, _, _ in os.walk(top):
                words = kernel_files.text(Path(folder, "cgroup.procs")).split()
                found.update(int(word) for word in words if word.isdecimal())
        return sorted(found - {0})  # 0 stands for a process outside our pid namespace


def _table(path: Path) -> dict[str, int]:
    return {
        k: int(v) for k, v in re.findall(r"(?m)^(\w+) ([0-9]{1,20})\s*$", kernel_files.text(path))
    }


def _children(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return [Path(one.path) for one in entries if one.is_dir(follow_symlinks=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _cpu_seconds(folder: Path, controller: str) -> float | None:
    if controller:
        used = kernel_files.number(folder / "cpuacct.usage")
        return None if used is None else used / 1e9
    used = _table(folder / "cpu.stat").get("usage_usec")
    return None if used is None else used / 1e6


def _count_cpus(listing: str) -> int | None:
    ranges = re.findall(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", listing)
    return sum(max(int(last or first) - int(first) + 1, 0) for first, last in ranges) or None


class Cgroups:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._deep: set[tuple[str, Path]] = set()
        self._next_search = 0.0
        self.bases: list[tuple[str, Path]] = []  # (controller, the folder that holds the jobs)
        self.watched: set[Path] = set()  # where a job's folder, or a base, may appear

    def _hierarchies(self) -> dict[str, Path]:
        if (self._root / "cgroup.controllers").exists():
            return {"": self._root}
        found = {}
        for folder in _children(self._root):
            if folder.name == "unified" or folder.name.endswith(".slice"):
                found[""] = folder if folder.name == "unified" else self._root
            found |= {name: folder for name in folder.name.split(",") if name in _CONTROLLERS}
        return found

    def _find_bases(self) -> None:
        hierarchies = self._hierarchies()
        near = set()
        self.watched = set()
        for controller, top in hierarchies.items():
            slices = [] if controller else [f for f in _children(top) if f.suffix == ".slice"]
            for folder in top, *slices:
                self.watched.add(folder)
                near |= {(controller, f) for f in _children(folder) if _BASE.fullmatch(f.name)}
        if time.monotonic() >= self._next_search:  # containers add a prefix of any depth
            self._next_search = time.monotonic() + _SEARCH_SECONDS
            self._deep |= {(c, base) for c, top in hierarchies.items() for base in _search(top)}
            self._deep = {(c, base) for c, base in self._deep if base.parent.exists()}
        self.watched |= {base.parent for _, base in self._deep}
        self.bases = sorted(one for one in near | self._deep if one[1].exists())

    def jobs(self) -> list[CgroupReading]:
        self._find_bases()
        found: dict[str, CgroupReading] = {}
        for controller, base in self.bases:
            users = [f for f in _children(base) if re.fullmatch(r"uid_[0-9]+", f.name)]
            for parent in base, *users:
                self.watched.add(parent)
                for folder in _children(parent):
                    if name := job_of_cgroup(folder.name):
                        usage = found.setdefault(name, CgroupReading(name))
                        usage.folders.setdefault(controller, folder)
                        usage.uid = usage.uid if parent is base else parent.name[4:]
        present = [usage for usage in found.values() if _read(usage)]
        if any("cpuset" in usage.folders for usage in present):
            # A v1 cpuset starts as a copy of its parent's, so only a smaller one was chosen.
            base = next(base for controller, base in self.bases if controller == "cpuset")
            inherited = _count_cpus(kernel_files.text(base / "cpuset.cpus"))
            for usage in present:
                usage.is_confined = usage.cpus is not None and usage.cpus != inherited
        return present

    def all_jobs_cpu(self) -> tuple[int, float] | None:
        """The base's inode and CPU time, which keeps that of jobs whose cgroups are gone."""
        counting = [(c, base) for c, base in self.bases if c in ("", "cpuacct")]
        if len(counting) != 1:
            return None
        [(controller, base)] = counting
        with contextlib.suppress(OSError):
            if (total := _cpu_seconds(base, controller)) is not None:
                return base.stat().st_ino, total - (_cpu_seconds(base / "system", controller) or 0)
        return None


def unread_cgroups(folders: set[str], read: list[CgroupReading]) -> set[str]:
    """The jobs among those folders' names that no reading is of. In v1 a user's stands for them."""
    names = {job_of_cgroup(name) or name * name.startswith("uid_") for name in folders}
    return names - {"", *(usage.name for usage in read), *(f"uid_{usage.uid}" for usage in read)}


def _search(top: Path) -> list[Path]:
    bases, waiting = [], deque([(top, 1)])
    for _ in range(_SEARCH_FOLDERS):
        if not waiting:
            break
        folder, depth = waiting.popleft()
        with contextlib.suppress(PermissionError):
            for child in _children(folder):
                if _BASE.fullmatch(child.name):
                    bases.append(child)
                # Users make cgroups of their own there, and could invent jobs.
                elif depth < _SEARCH_DEPTH and child.name != "user.slice":
                    waiting.append((child, depth + 1))
    return bases


def _read(usage: CgroupReading) -> bool:
    """False if it has just gone."""
    folders, main = usage.folders, usage.main
    if "" in folders:
        _read_v2(usage, folders[""])
    if "cpuacct" in folders:
        usage.cpu = _cpu_seconds(main, "cpuacct")
    if folder := folders.get("cpuset"):
        usage.cpus = _count_cpus(kernel_files.text(folder / "cpuset.cpus"))
    _read_steps(usage)
    if folder := folders.get("memory"):
        table = _table(folder / "memory.stat")
        usage.cache = table.get("total_active_file", 0) + table.get("total_inactive_file", 0)
        # v1 has no figure for the kernel's books on that cache, but they are most of its memory.
        usage.cache += kernel_files.number(folder / "memory.kmem.usage_in_bytes") or 0
        usage.memory = kernel_files.number(folder / "memory.usage_in_bytes")
        usage.peak = kernel_files.number(folder / "memory.max_usage_in_bytes")
        usage.limit = kernel_files.number(folder / "memory.limit_in_bytes")
        usage.faults, usage.anonymous = table.get("total_pgfault"), table.get("total_rss", 0)
        usage.limit_hits = kernel_files.number(folder / "memory.failcnt")
        # v1 counts a kill only in the victim's cgroup, which soon goes, so 0 proves nothing.
        if usage.limit_hits:
            tables = (_table(Path(below, "memory.oom_control")) for below, _, _ in os.walk(folder))
            usage.oom_kills = sum(table.get("oom_kill", 0) for table in tables) or None
    if folder := folders.get("blkio"):
        text = kernel_files.text(folder / "blkio.throttle.io_service_bytes_recursive")
        usage.io = _io(
            text or kernel_files.text(folder / "blkio.throttle.io_service_bytes"), "Read ", "Write "
        )
    if usage.memory is not None:
        usage.is_stale = usage.anonymous > usage.memory + _STAT_SLACK
        usage.memory = max(usage.memory - usage.cache, 0)
    if usage.limit is not None and usage.limit >= _NO_LIMIT:
        usage.limit = None
    try:
        found = main.stat()
    except OSError:
        return False
    usage.inode, usage.created = found.st_ino, found.st_mtime
    return True


def _read_v2(usage: CgroupReading, folder: Path) -> None:
    table = _table(folder / "memory.stat")
    usage.cpu = _cpu_seconds(folder, "")
    usage.cpus = _count_cpus(kernel_files.text(folder / "cpuset.cpus"))
    usage.is_confined = usage.cpus is not None
    usage.cache = sum(table.get(kind, 0) for kind in _V2_CACHE)
    usage.faults, usage.huge_faults = table.get("pgfault"), table.get("thp_fault_alloc")
    usage.anonymous = table.get("anon", 0)
    events = _table(folder / "memory.events")
    usage.limit_hits, usage.oom_kills = events.get("max"), events.get("oom_kill")
    usage.memory = kernel_files.number(folder / "memory.current")
    usage.peak = kernel_files.number(folder / "memory.peak")
    usage.limit = kernel_files.number(folder / "memory.max")
    usage.io = _io(kernel_files.text(folder / "io.stat"), "rbytes=", "wbytes=")


def _read_steps(usage: CgroupReading) -> None:
    """Slurm suspends a job by freezing each step but `extern`, which only holds the allocation."""
    top = usage.folders.get("freezer") or usage.folders.get("") or usage.main
    steps = {f.name[5:]: f for f in _children(top) if f.name.startswith("step_")}
    usage.steps = sorted(steps)
    working = [folder for name, folder in steps.items() if name != "extern"][:_STEPS_ASKED]
    if "freezer" in usage.folders:
        usage.freezers = working
        states = (kernel_files.text(folder / "freezer.state") for folder in working or [top])
        usage.is_frozen = all(state in ("FROZEN", "FREEZING") for state in states)
    else:
        usage.freezers = [folder / "user" for folder in working]
        usage.is_frozen = _is_frozen(top) or (
            bool(working) and all(_is_frozen(f / "user") or _is_frozen(f) for f in working)
        )


def _is_frozen(folder: Path) -> bool:
    return kernel_files.number(folder / "cgroup.freeze") == 1


def _io(text: str, read: str, written: str) -> tuple[int, int] | None:
    counts = [re.findall(rf"\b{word}([0-9]{{1,20}})", text) for word in (read, written)]
    return (sum(map(int, counts[0])), sum(map(int, counts[1]))) if counts[0] else None
