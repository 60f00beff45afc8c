"""The scrapers that count processes, and that report each."""

import contextlib
import os
import pwd
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import NamedTuple

from racktel.api import Readings
from racktel.model.attributes import Value
from racktel.model.resource import INSTANCE
from racktel.system import kernel_files

from ..host.process_table import ProcessStat, process_stats
from .scraper import PAGE, TICKS, Row, Scraper, share
from .settings import PROCESS_ATTRIBUTES, is_wanted

MAX_PROCESSES = 10_000
MAX_COMMAND_LINE = 4096

_STATES = {"S": "sleeping", "I": "idle", "T": "stopped", "t": "stopped", "Z": "zombies"}
_STATES |= {"R": "running", "D": "blocked", "W": "paging"}
_LONGEST_NAME = 15  # the kernel cuts a process's name here
# Fields of /proc/PID/stat, numbered as in proc(5).
_PARENT, _THREADS, _BEGAN, _VIRTUAL, _RESIDENT = 4, 20, 22, 23, 24
_CPU = {"user": 14, "system": 15, "wait": 42}
_FAULTS = {"minor": 10, "major": 12}


class ProcessesScraper(Scraper):
    kind = "processes"

    def rows(self) -> Iterator[Row]:
        stat = self.counts("proc/stat")
        yield "created", stat.get("processes"), ()
        if self.wants("count"):
            states = [
                _STATES.get(one.state, "unknown") for one in process_stats(self.host.path("proc"))
            ]
            counts = dict(Counter(states))
            # As in the Collector, these two count threads.
            counts |= {state: stat.get(f"procs_{state}", 0) for state in ("running", "blocked")}
            for status in sorted(counts):
                yield "count", counts[status], (status,)


class _Found(NamedTuple):
    pid: int
    attributes: dict[str, Value]
    began_ns: int
    rows: list[Row]


class ProcessScraper(Scraper):
    kind = "process"
    _before: Mapping[tuple[int, int], tuple[float, list[int]]] = MappingProxyType({})

    async def collect(self, readings: Readings) -> None:
        unread = Counter[str]()
        for one in await self.thread.run(self._read_all, unread):
            instance = f"{self.attributes[INSTANCE]!s}/{one.pid}"
            resource = readings.about({**one.attributes, INSTANCE: instance}).resource
            readings.add_frame(resource, self.frame(one.rows, readings.time_ns, one.began_ns))
        if skipped := unread.pop("limit", 0):
            readings.problem(
                "too_many", f"{skipped:,} processes over {MAX_PROCESSES:,} are left out"
            )
        for what, count in unread.items():
            if not (
                self.own.mute_process_all_errors or getattr(self.own, f"mute_process_{what}_error")
            ):
                readings.problem(f"process_{what}", f"may not read `{what}` of {count:,} processes")

    def _read_all(self, unread: Counter[str]) -> list[_Found]:
        found: list[_Found] = []
        before, cpu_times = self._before, {}
        memory, cpus = self.counts("proc/meminfo")["MemTotal"], self.cpus()
        for stat in process_stats(self.host.path("proc")):
            began_ns = self.boot_ns() + stat.field(_BEGAN) * 10**9 // TICKS
            age = time.time() - began_ns / 1e9
            if self.own.scrape_process_delay > max(age, 0):
                continue
            if len(found) >= MAX_PROCESSES:
                unread["limit"] += 1
                continue
            with contextlib.suppress(OSError):  # it has just gone
                if (attributes := self._described(stat, unread)) is None:
                    continue
                now, ticks = time.monotonic(), [stat.field(at) for at in _CPU.values()]
                cpu_times[stat.pid, began_ns] = now, ticks
                rows = [*self._rows(stat, memory, unread), ("uptime", age, ())]
                then, earlier = before.get((stat.pid, began_ns), (now, []))
                for state, new, old in zip(_CPU, ticks, earlier, strict=False):
                    rows.append(
                        (
                            "cpu.utilization",
                            share((new - old) / TICKS, (now - then) * cpus),
                            (state,),
                        )
                    )
                found.append(_Found(stat.pid, attributes, began_ns, rows))
        self._before = cpu_times
        return found

    def _described(self, stat: ProcessStat, unread: Counter[str]) -> dict[str, Value] | None:
        folder, own = self.host.path(f"proc/{stat.pid}"), self.own
        line = kernel_files.decoded(kernel_files.read_start(f"{folder}/cmdline", MAX_COMMAND_LINE))
        words, name = line.rstrip("\0").split("\0"), stat.name
        if len(name) >= _LONGEST_NAME and os.path.basename(words[0]).startswith(name):
            name = os.path.basename(words[0])
        if not is_wanted(name, own.include, own.exclude):
            return None
        executable = ""
        try:
            executable = os.readlink(f"{folder}/exe")
        except OSError as error:
            if isinstance(error, PermissionError):
                unread["exe"] += 1
        known: dict[str, Value] = {
            "pid": stat.pid,
            "parent_pid": stat.field(_PARENT),
            "executable.name": name,
            "executable.path": executable,
            "command": words[0],
            "command_line": " ".join(words),
            "owner": _user(self.counts(f"proc/{stat.pid}/status").get("Uid", -1)),
            "cgroup": kernel_files.text(f"{folder}/cgroup"),
        }
        switches = {
            name[len("process.") :]: one.enabled for name, one in own.resource_attributes.items()
        }
        wanted = PROCESS_ATTRIBUTES | switches
        return {
            f"process.{key}": value for key, value in known.items() if wanted[key] and value != ""
        }

    def _rows(self, stat: ProcessStat, memory: int, unread: Counter[str]) -> Iterator[Row]:
        folder, resident = f"proc/{stat.pid}", stat.field(_RESIDENT) * PAGE
        yield from (("cpu.time", stat.field(at) / TICKS, (state,)) for state, at in _CPU.items())
        yield from (("paging.faults", stat.field(at), (kind,)) for kind, at in _FAULTS.items())
        yield "memory.usage", resident, ()
        yield "memory.virtual", stat.field(_VIRTUAL), ()
        yield "memory.utilization", share(100 * resident, memory), ()
        yield "threads", stat.field(_THREADS), ()
        if self.wants("context_switches", "signals_pending"):
            status = {words[0]: words[-1] for words in self.lines(f"{folder}/status") if words}
            for kind, name in ("voluntary", "voluntary"), ("involuntary", "nonvoluntary"):
                yield "context_switches", int(status[f"{name}_ctxt_switches:"]), (kind,)
            yield "signals_pending", int(status["SigPnd:"], 16).bit_count(), ()
        try:
            io = self.counts(f"{folder}/io") if self.wants("disk.io", "disk.operations") else {}
            for way in "read", "write":
                yield "disk.io", io.get(f"{way}_bytes"), (way,)
                yield "disk.operations", io.get(f"sysc{way[0]}"), (way,)
            if self.wants("open_file_descriptors"):
                yield "open_file_descriptors", len(os.listdir(self.host.path(f"{folder}/fd"))), ()
        except (PermissionError, FileNotFoundError) as error:
            if isinstance(error, PermissionError):
                unread["io"] += 1


@lru_cache(maxsize=4096)
def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return ""
