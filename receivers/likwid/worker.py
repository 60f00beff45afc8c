"""The child process that calls liblikwid. It runs as a script, on the standard library alone.

Each line on stdin is a JSON request, and gets one line of JSON on stdout. The first opens the
library; each later one measures an event set. The process ends with its stdin.
"""

import contextlib
import ctypes
import json
import os
import resource
import select
import sys
import time
from ctypes import POINTER, c_char_p, c_double, c_int, c_uint32, c_uint64
from typing import Any

_MODES = {"direct": 0, "accessdaemon": 1, "perf_event": -1}
_LOCK_CHECK_SECONDS = 0.05


class _Thread(ctypes.Structure):
    _fields_ = [(name, c_uint32) for name in ("thread", "core", "socket", "cpu", "die", "allowed")]


class _Topology(ctypes.Structure):
    _fields_ = [("count", c_uint32), ("_", c_uint32 * 6), ("threads", POINTER(_Thread))]


class _CpuInfo(ctypes.Structure):
    _fields_ = [
        ("_", c_uint32 * 5),
        ("clock", c_uint64),
        ("turbo", c_int),
        ("os_name", c_char_p),
        ("name", c_char_p),
        ("short_name", c_char_p),
    ]


class _Failed(Exception):
    pass


class _LockChanged(Exception):
    pass


class _Likwid:
    def open(self, libraries: list[str], access_mode: str, lock: str) -> dict[str, Any]:
        for name in libraries:
            try:
                self._library = library = ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
                break
            except OSError as error:
                reason = str(error)
        else:
            return {"missing": reason}
        with contextlib.suppress(OSError):  # a collector pinned to one core measures them all
            os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
        library.get_cpuTopology.restype = POINTER(_Topology)
        library.get_cpuInfo.restype = POINTER(_CpuInfo)
        library.timer_getCycleClock.restype = c_uint64
        library.perfmon_getLastResult.restype = c_double
        library.perfmon_getLastTimeOfGroup.restype = c_double
        self._call("topology_init")
        library.timer_init()
        topology = library.get_cpuTopology().contents
        threads = sorted(
            (one.cpu, one.socket, one.die, one.core)
            for one in topology.threads[: topology.count]
            if one.allowed
        )
        self._cpus = [thread[0] for thread in threads]
        self._access_mode, self._lock = access_mode, lock
        with open("/proc/self/maps", errors="replace") as maps:
            paths = [line[line.index("/") :].strip() for line in maps if "/liblikwid" in line]
        return {
            "threads": threads,
            "architecture": (library.get_cpuInfo().contents.short_name or b"unknown").decode(),
            "clock_hz": library.timer_getCycleClock(),
            "library": paths[0] if paths else name,
        }

    def measure(self, events: str, count: int, seconds: float) -> dict[str, Any]:
        library, cpus, lock = self._library, self._cpus, self._lock_state()
        if lock and lock[0] != os.getuid():
            raise _LockChanged
        library.HPMmode(_MODES[self._access_mode])
        # Everything is set up afresh, so that between measurements the counters are free.
        with contextlib.ExitStack() as undo:
            try:
                if self._access_mode == "accessdaemon":
                    self._call("HPMinit")
                    for cpu in cpus:
                        self._call("HPMaddThread", cpu)
                self._call("perfmon_init", len(cpus), (c_int * len(cpus))(*cpus))
                undo.callback(library.perfmon_finalize)
                group = self._call("perfmon_addEventSet", events.encode())
                self._call("perfmon_setupCounters", group)
                self._call("perfmon_startCounters")
                undo.callback(library.perfmon_stopCounters)  # after the results: it reads again
                self._call("perfmon_readCounters")
                self._wait(seconds, lock)
                self._call("perfmon_readCounters")
            finally:
                if self._lock_state() != lock:
                    raise _LockChanged
            library.perfmon_getCounterName.restype = c_char_p
            kept = range(min(count, library.perfmon_getNumberOfEvents(group)))
            return {
                "seconds": library.perfmon_getLastTimeOfGroup(group),
                "counters": [
                    (library.perfmon_getCounterName(group, i) or b"").decode() for i in kept
                ],
                "counts": [
                    [library.perfmon_getLastResult(group, i, thread) for thread in range(len(cpus))]
                    for i in kept
                ],
            }

    def _call(self, name: str, *arguments: Any) -> int:
        result: int = getattr(self._library, name)(*arguments)
        if result < 0 or (result and name != "perfmon_addEventSet"):
            raise _Failed(f"{name} returned {result}")
        return result

    def _lock_state(self) -> tuple[int, int, int] | None:
        """The change time shows an owner that came and went between two looks."""
        try:
            info = os.stat(self._lock)
        except OSError:
            return None
        return info.st_uid, info.st_ino, info.st_ctime_ns

    def _wait(self, seconds: float, lock: object) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0 and self._lock_state() == lock:
            if select.select([0], [], [], min(left, _LOCK_CHECK_SECONDS))[0]:
                raise _Failed("the collector is stopping")


def _resident_bytes() -> int:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    replies = os.fdopen(os.dup(1), "w")
    # Some failures show only in what the library prints. The bundle's Python has no such os call.
    printed = ctypes.CDLL(None).memfd_create(b"likwid", 0)
    os.dup2(printed, 1)
    os.dup2(printed, 2)
    likwid = _Likwid()
    for number, line in enumerate(sys.stdin):
        try:
            reply = (likwid.measure if number else likwid.open)(**json.loads(line))
        except _LockChanged:
            reply = {"abandoned": True}
        except (_Failed, AttributeError) as error:  # the second: a symbol that it lacks
            reply = {"error": str(error)}
        ctypes.CDLL(None).fflush(None)
        reply["printed"] = os.pread(printed, 2**16, 0).decode(errors="replace")
        reply["resident_bytes"] = _resident_bytes()
        os.ftruncate(printed, 0)
        os.lseek(printed, 0, os.SEEK_SET)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
