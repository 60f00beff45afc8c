"""Sites, nodes, runs and their loads. Times are true Unix seconds, whatever a node's clock says."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]

MIB, GIB = 2**20, 2**30
SLOT = 5  # seconds for which a load stays the same
NODE_CPUS, NODE_MEMORY, NODE_GPUS = 32, 128 * GIB, 4
# The columns of a load, each a rate: busy CPUs, bytes or calls a second, and each GPU's busy share.
CPU, READ, WRITE, METADATA, ETHERNET, FABRIC, DISK, GPU = range(8)
COLUMNS = GPU + NODE_GPUS


class SimulatedProcessor(NamedTuple):
    model: str
    top_hertz: float
    has_cpufreq: bool
    has_counters: bool  # the site runs the `perf` receiver


class TaskPace(NamedTuple):
    hertz: float  # of a busy CPU
    instructions: float  # in a second of it
    gpu_hertz: tuple[float, ...]
    throttles: float  # a second


@dataclass(eq=False)
class Task:
    """A run's part on one node, a row for each slot. Its figures are final once it is placed."""

    rates: Numbers
    need: Numbers  # bytes of memory
    cache: Numbers  # bytes of page cache, as far as its limit leaves room
    node: "SimulatedNode" = field(init=False)
    gpus: list[int] = field(default_factory=list)  # by place on the PCI bus
    loses_prolog: bool = False
    loses_epilog: bool = False
    pause: tuple[int, int] | None = None  # the slots between two steps, with no cgroup
    pace: TaskPace | None = None

    @cached_property
    def _sums(self) -> Numbers:
        return np.vstack([np.zeros(COLUMNS), np.cumsum(self.rates, axis=0) * SLOT])

    def slot(self, seconds: float) -> int:
        return min(max(int(seconds // SLOT), 0), len(self.rates) - 1)

    def done(self, seconds: float) -> Numbers:
        """Each rate's total, that long after the start."""
        slot = self.slot(seconds)
        total: Numbers = self._sums[slot] + self.rates[slot] * min(
            max(seconds - slot * SLOT, 0), SLOT
        )
        return total


@dataclass
class Planted:
    """A fault, and what should be said about it."""

    name: str
    codes: tuple[str, ...]  # any one of them will do; with none, nothing can be known of it
    tasks: list[Task] = field(default_factory=list)  # whose hosts to name; empty: not checked


@dataclass(eq=False)
class SimulatedRun:
    """One run of a job. `cpus`, `memory` and `gpus` are what it was given on each node."""

    name: str
    tasks: list[Task]
    cpus: int
    memory: int
    gpus: int = 0
    id: int = 0
    shown_id: str = ""  # of an array's task
    user: str = ""
    program: str = ""  # an executable, or a script for Python
    submit: float = 0.0
    start: float = 0.0
    time_limit: int = 0
    state: str = "COMPLETED"
    exit: tuple[int, int] = (0, 0)  # status and signal
    suspended: tuple[int, int] | None = None  # slots
    fault: Planted | None = None
    # Slots at which the node of a task crashes, or its collector dies.
    crashes: dict[Task, int] = field(default_factory=dict)
    silences: dict[Task, int] = field(default_factory=dict)

    @property
    def slots(self) -> int:
        return len(self.tasks[0].rates)

    @property
    def end(self) -> float:
        return self.at(self.slots)

    def at(self, slot: int) -> float:
        return self.start + slot * SLOT

    @property
    def active(self) -> list[tuple[float, float]]:
        """The stretches in which it was not suspended."""
        if not self.suspended:
            return [(self.start, self.end)]
        return [(self.start, self.at(self.suspended[0])), (self.at(self.suspended[1]), self.end)]


@dataclass(frozen=True)
class Outage:
    """A stretch from which a node's readings never arrive."""

    kind: str  # stop or kill (the collector), crash (the node), or loss (on the way)
    start: float
    end: float


@dataclass(eq=False)
class SimulatedNode:
    name: str
    gpu_minors: tuple[int, ...] = ()  # of each GPU, in PCI order
    processor: SimulatedProcessor | None = None  # without one, it shows nothing of its speed
    skew: float = 0.0  # how far its clock is ahead
    work: list[tuple[SimulatedRun, Task]] = field(default_factory=list)
    outages: list[Outage] = field(default_factory=list)
    delays: list[tuple[float, float]] = field(default_factory=list)  # held back until the end
    kernel_lines: list[tuple[float, str]] = field(default_factory=list)
    failed_parts: dict[str, float] = field(default_factory=dict)  # as its BMC says, from when


@dataclass
class SimulatedStorage:
    """A shared file system whose latency follows its load."""

    kind: str  # lustre, nfs or daos
    server: str
    start: float
    has_job_stats: bool = False
    troubles: list[tuple[float, float, float]] = field(default_factory=list)  # so many times slower
    rebuild: tuple[float, float] | None = None
    kernel_lines: list[tuple[float, str]] = field(default_factory=list)  # of its server
    sums: dict[Task, Numbers] = field(default_factory=dict)  # what each has asked, by slot


@dataclass
class Site:
    """A small cluster, and how it is set up."""

    name: str
    seed: str
    interval: int  # between polls
    cgroups: str  # v1, v2, or empty for whole nodes that have only TACC's job id file
    has_hooks: bool
    constrains_cores: bool
    contains: bool  # PrologFlags=Contain
    detects_gpus: bool  # AutoDetect in gres.conf; otherwise the files are listed by hand
    has_bmcs: bool
    has_accounting: bool
    nodes: list[SimulatedNode] = field(default_factory=list)
    runs: list[SimulatedRun] = field(default_factory=list)
    has_events: bool = False
    storage: SimulatedStorage | None = None
