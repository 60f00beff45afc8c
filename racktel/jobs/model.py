"""What the job store answers with. Times are Unix seconds; what is not known is None or empty."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.model.hostlist import expand_hosts

# Besides the scheduler's own states. ENDED: the nodes saw the end, and there is no accounting.
# UNKNOWN: the nodes fell silent without reporting an end.
RUNNING, ENDED, UNKNOWN = "RUNNING", "ENDED", "UNKNOWN"
# States that say by themselves that something went wrong.
FAILURES = frozenset({"FAILED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL"})
OUT_OF_MEMORY_SIGNAL = 125  # Slurm's own mark in an exit code, and no signal
WELL_COVERED = 0.9  # a figure whose samples cover less of the run is shown as partial
WHOLLY_COVERED = 0.98  # the same for a total, which lacks what was not covered
YOUNG_SECONDS = 300.0  # until then a running job may only be starting up


class Severity(IntEnum):
    NOTE = 1
    WARNING = 2
    CRITICAL = 3


class Basis(StrEnum):
    """Where a figure comes from."""

    SAMPLES = "samples"
    ACCOUNTING = "accounting"
    ESTIMATE = "estimate"  # apportioned on a shared node, or drawn through short gaps


@dataclass(frozen=True)
class Coverage:
    sampled: float  # the share of the run's node-time that samples of the figure cover
    source: Basis
    # Samples miss a stretch of some node's stay. However short, it may hold much of a total.
    has_hole: bool = False
    # `sampled` is only likely: the sender shows no interval, or a store of 61cba75 kept too little.
    is_rough: bool = False

    @property
    def is_thin(self) -> bool:
        return self.source is not Basis.ACCOUNTING and self.sampled < WELL_COVERED

    @property
    def is_partial(self) -> bool:
        lacks = self.has_hole or self.sampled < WHOLLY_COVERED
        return self.source is not Basis.ACCOUNTING and lacks


class Verdict(StrEnum):
    FINDINGS = "findings"
    HEALTHY = "healthy"
    TOO_LITTLE_SEEN = "too_little_seen"


@dataclass(frozen=True)
class Measure:
    """Describes a timeline, a summary metric, or a number of the record."""

    name: str
    title: str
    unit: str


Signal = Measure  # its first name, which clashed with OpenTelemetry's word


@dataclass(frozen=True)
class Finding:
    code: str  # stable, such as `idle_nodes`
    severity: Severity
    title: str
    evidence: str
    advice: str
    signal: str = ""  # the timeline that shows it
    hosts: tuple[str, ...] = ()  # the first few concerned
    since: float | None = None  # when it happened
    until: float | None = None
    link: str = ""  # to a page of the site's
    part: str = ""  # of hardware as events name it, or a file system
    explains: tuple[str, ...] = ()  # codes of findings whose place it takes
    lost_core_hours: float = 0.0  # to a fault of hardware


@dataclass(frozen=True)
class IoSize:
    """A job's DAOS transfers of one direction and size class."""

    operation: str  # read or write
    size: str  # DAOS's upper bound, from 256B to GT4MB
    count: int
    latency: float | None  # mean, in seconds


@dataclass(frozen=True)
class Demand:
    """What a run needed on any one node, at most. None: too little was seen."""

    memory: float | None = None
    is_memory_sampled: bool = False
    cores: float | None = None  # in its busiest interval
    gpus: int | None = None  # that it used at all
    nodes: int | None = None  # likewise
    tasks: int | None = None  # on all nodes
    gpu_type: str = ""
    # What tells whether it had whole nodes.
    node_cpus: float | None = None
    has_no_limit: bool = False  # it could use all of a node's memory
    was_rounded_up: bool = False  # it got far more CPUs than it asked for


@dataclass(frozen=True)
class Job:
    """One run of a job. A requeued or reused id has several, which `key` tells apart."""

    key: int
    id: str  # as the scheduler shows it, such as 1004_2
    raw_id: str = ""  # as the nodes know it
    cluster: str = ""
    name: str = ""
    user: str = ""
    uid: int | None = None
    account: str = ""
    queue: str = ""
    state: str = UNKNOWN
    exit_code: str = ""  # status:signal
    cancelled_by: str = ""  # a uid
    submit: float | None = None
    start: float | None = None
    end: float | None = None
    last_seen: float | None = None  # the newest sample; None if there are no timelines
    time_limit: float | None = None
    runtime: float | None = None  # less the time suspended
    wait: float | None = None
    nodes: int | None = None
    node_hours: float | None = None
    cpus: int | None = None
    gpus: int | None = None
    memory: int | None = None  # bytes allocated, over all nodes
    nodelist: str = ""  # as in node[001-004]
    shared: bool = False  # it shared a node with another job
    simulated: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)  # see catalog.METRICS
    findings: tuple[Finding, ...] = ()  # the gravest first
    daos_io: tuple[IoSize, ...] = ()
    # For each of `metrics`. Empty for a job that the first release analysed.
    coverage: Mapping[str, Coverage] = field(default_factory=dict, compare=False)
    suspended: float | None = None  # seconds
    failed_node: str = ""
    # Of rows that turned out to be this run too, whose addresses now lead here.
    former_keys: tuple[int, ...] = field(default=(), compare=False)
    application: str = ""  # such as GROMACS
    executables: tuple[str, ...] = ()  # that its nodes saw, the busiest first
    # The analysis's own notes, which reports leave out: what it needed, and its findings before
    # the site's rules changed them.
    demand: Demand | None = field(default=None, compare=False, repr=False)
    standard_findings: tuple[Finding, ...] | None = field(default=None, compare=False, repr=False)

    @property
    def hosts(self) -> list[str]:
        return expand_hosts(self.nodelist)

    @property
    def running(self) -> bool:
        return self.state == RUNNING

    @property
    def verdict(self) -> Verdict:
        """Finding nothing proves health only if the nodes saw what the job did."""
        if self.findings:
            return Verdict.FINDINGS
        needed = ["cpu_seconds", "cpu_efficiency", *(["gpu_efficiency"] if self.gpus else [])]
        is_seen = all(
            name in self.coverage and self.coverage[name].sampled >= WELL_COVERED for name in needed
        )
        is_young = self.end is None and (self.runtime or 0) < YOUNG_SECONDS
        if not is_seen or is_young or self.state in (*FAILURES, UNKNOWN):
            return Verdict.TOO_LITTLE_SEEN
        return Verdict.HEALTHY


@dataclass(frozen=True, eq=False)
class Timeline:
    """`values[h, t]` is the level on `hosts[h]` at `times[t]`, or the rate in the interval before.

    The first interval begins at `start`. NaN means no reading.
    """

    signal: Measure
    hosts: tuple[str, ...]
    start: float
    times: NDArray[np.float64]
    values: NDArray[np.float32]


@dataclass(frozen=True)
class Rights:
    """Whose jobs someone may see: their own, and those of the accounts that they lead."""

    user: str = ""
    uid: int | None = None  # decides only where their name, or that of a job's user, is not known
    accounts: tuple[str, ...] = ()

    def owns(self, job: Job) -> bool:
        if self.user and job.user:
            return self.user == job.user
        return self.uid is not None and self.uid == job.uid

    def covers(self, job: Job) -> bool:
        return self.owns(job) or (bool(job.account) and job.account in self.accounts)


@dataclass(frozen=True)
class JobFilter:
    """Every condition that is given must hold."""

    id: str = ""
    cluster: str = ""
    user: str = ""
    account: str = ""
    queue: str = ""
    host: str = ""
    state: str = ""
    name: str = ""  # the whole name
    since: float | None = None  # jobs that were still running then, or began later
    until: float | None = None  # jobs that began before
    # A name of catalog.NUMBERS to its lowest and highest value, both included; None is open.
    ranges: Mapping[str, tuple[float | None, float | None]] = field(default_factory=dict)
    with_findings: bool = False
    application: str = ""  # in any letter case
    rights: Rights | None = None  # of whoever asks; None sees every job
    parts_of: str = ""  # the id of an array or a heterogeneous job: 7 finds 7_1 and 7+0
    finding: str = ""  # a code, such as idle_nodes
    name_part: str = ""  # in any letter case
    any_case: bool = False  # for a user, account or queue that no job spells exactly so
    # Each is a job's or an array's id; or else, in any letter case, a user, account, queue,
    # application or host, or part of a name.
    words: tuple[str, ...] = ()
    lacking: tuple[str, ...] = ()  # of user, account, queue, cluster, application and finding


class Page(NamedTuple):
    jobs: list[Job]
    total: int
    more: bool  # counting stopped at `total`


class Histogram(NamedTuple):
    signal: Measure
    edges: list[float]  # one more than `counts`
    counts: list[int]
    logarithmic: bool


class Survey(NamedTuple):
    """A page of jobs, with the count and the histograms of all that match."""

    page: Page
    histograms: list[Histogram]


class Host(NamedTuple):
    name: str
    cluster: str
    last_seen: float


class Overview(NamedTuple):
    hosts: list[Host]  # by name
    jobs: int
    running: int
    with_findings: int
