"""Which programs a job runs, by the CPU time of a sample of its processes. It may block.

Only a program's name is kept, without its folder. For an interpreter that is the name of its
script or module; no other argument is ever taken, and the environment is not read.
"""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from racktel.jobs.node.cgroups import CgroupReading
from racktel.jobs.node.facts import label_text
from racktel.jobs.node.scripts import COMM_LENGTH, script_of
from racktel.jobs.node.tracked import TrackedJob
from racktel.jobs.programs import is_launcher, language_of
from racktel.system import kernel_files

_PROCESSES_A_LOOK, _JOBS_A_LOOK = 16, 16
_SHORTEST_WAIT, _LONGEST_WAIT = 2.0, 300.0  # between two looks at a job; else a tenth of its age
_KEPT_NAMES, _REPORTED_NAMES, _LONGEST_NAME = 32, 3, 64
_LEAST_SHARE = 0.1  # so a job cannot make many series by running ever new programs
_TICKS = os.sysconf("SC_CLK_TCK")
_STAT = re.compile(rb"(?s)\d+ \((.*)\) (\S)(?: \S+){10} (\d+) (\d+)(?: \S+){6} (\d+)")


@dataclass
class _Process:
    identity: tuple[bytes, bytes]  # its start, and its name for the kernel, which exec changes
    program: str
    ticks: int = 0


@dataclass
class _Watched:
    due: float = 0.0
    turn: int = 0
    processes: dict[int, _Process] = field(default_factory=dict)
    ticks: Counter[str] = field(default_factory=Counter)
    busiest: dict[str, float] = field(default_factory=dict)


Member = tuple[TrackedJob, CgroupReading]


class Executables:
    def __init__(self, root: Path) -> None:
        self._proc = str(root / "proc")
        self._jobs: dict[tuple[str, float], _Watched] = {}

    def due(
        self, jobs: Sequence[TrackedJob], members: Sequence[Member], now: float
    ) -> list[Member]:
        """Those to `look` at now. It forgets all but `jobs`."""
        keys = [(job.id, job.start) for job in jobs]
        self._jobs = {key: self._jobs.get(key) or _Watched() for key in keys}
        turns = [(self._jobs[job.id, job.start].due, (job, usage)) for job, usage in members]
        # A turn that is further off than the longest wait was set before the clock stepped back.
        ready = [turn for turn in turns if not now < turn[0] <= now + _LONGEST_WAIT]
        return [member for _, member in sorted(ready, key=lambda turn: turn[0])[:_JOBS_A_LOOK]]

    def look(self, members: Sequence[Member], now: float) -> None:
        for job, usage in members:
            if watched := self._jobs.get((job.id, job.start)):
                watched.due = now + min(max((now - job.start) / 10, _SHORTEST_WAIT), _LONGEST_WAIT)
                # Every v1 controller lists the same processes.
                folder = usage.folders.get("freezer") or usage.main
                self._sample(watched, CgroupReading(usage.name, {"": folder}).pids())

    def busiest(self, job: TrackedJob) -> dict[str, float]:
        """The CPU seconds that were seen of each."""
        watched = self._jobs.get((job.id, job.start))
        return watched.busiest if watched else {}

    def _sample(self, watched: _Watched, pids: list[int]) -> None:
        known, ticks = watched.processes, watched.ticks
        for pid in known.keys() - set(pids):
            del known[pid]
        stride = -(-len(pids) // _PROCESSES_A_LOOK) or 1
        watched.turn += 1
        for pid in pids[watched.turn % stride :: stride]:
            found = _STAT.match(kernel_files.read_start(f"{self._proc}/{pid}/stat", 1024))
            if not found:
                continue
            comm, state, user, system, start = found.groups()
            process = known.get(pid)
            if not process or process.identity != (start, comm):
                if state in b"DZ":  # asking one that waits for a dead server would hang us too
                    continue
                before = process.ticks if process and process.identity[0] == start else 0
                program = self._program(pid, kernel_files.decoded(comm))
                process = known[pid] = _Process((start, comm), program, before)
            gained, process.ticks = int(user) + int(system) - process.ticks, int(user) + int(system)
            if process.program and not is_launcher(process.program):
                ticks[process.program] += max(gained, 1)  # one that only waits is still seen
        watched.ticks = Counter(dict(ticks.most_common(_KEPT_NAMES)))
        least = _LEAST_SHARE * ticks.total()
        busiest = ticks.most_common(_REPORTED_NAMES)
        watched.busiest = {name: n / _TICKS for name, n in sorted(busiest) if n >= least}

    def _program(self, pid: int, comm: str) -> str:
        try:
            program = os.path.basename(os.readlink(f"{self._proc}/{pid}/exe"))
            program = program.removesuffix(" (deleted)")
        except OSError:  # without the right to trace it
            program = ""
        if not program or language_of(program):
            raw = kernel_files.read_start(f"{self._proc}/{pid}/cmdline", 4096)
            first, *rest = kernel_files.decoded(raw).split("\0")
            first = os.path.basename(first)
            if not program:
                is_its_name = language_of(first) or first[:COMM_LENGTH] == comm
                # A program can give itself a title, whose further words may be its arguments.
                program = re.split(r"[\s:]", first if is_its_name else comm)[0]
            # After a title come the remains of the command line that it overwrote.
            if (language := language_of(program)) and language_of(first):
                program = script_of(language, rest, comm) or program
        return label_text(program[:_LONGEST_NAME])
