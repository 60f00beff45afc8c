"""What the node knows of one job. It is saved by field name, so add fields with defaults."""

from dataclasses import dataclass, field
from enum import StrEnum

from racktel.jobs.node.facts import Facts


class EndReason(StrEnum):
    """What told the node that a job was over."""

    EPILOG = "epilog"
    CGROUP_GONE = "cgroup_gone"
    REBOOT = "reboot"
    ID_FILE = "id_file"
    REQUEUED = "requeued"
    DISPLACED = "displaced"  # its CPUs were given to another job


@dataclass
class MemoryMark:
    """A cgroup's memory at its last reading."""

    need: int = 0
    cache: int = 0
    peak: int = 0
    faults: int = 0
    huge_faults: int | None = None
    limit_hits: int = 0
    oom_kills: int = 0
    is_held: bool = False  # over from the reading before, which left a rise of the peak unexplained


@dataclass
class TrackedJob:
    id: str
    start: float
    facts: Facts = field(default_factory=Facts)
    end: float | None = None
    latest_end: float | None = None  # set if `end` is only when it was last known to run
    ending: EndReason | None = None
    hooked: bool = False  # a prolog began it
    shared: bool = False  # now; once it has ended, at any time
    had_company: bool = False
    owns_node: bool = False  # the node's memory and GPUs count as its own
    share: float = 0.0  # of the node, now
    node_time: float = 0.0  # that share, summed over time
    shared_time: float = 0.0  # in which other jobs were at work there
    is_suspended: bool = False
    suspended_time: float = 0.0
    unwatched_time: float = 0.0  # for which the collector was away
    cpu: float | None = None
    estimated_cpu: float = 0.0  # by how much `cpu` may be off, if it ended with other jobs
    cpus: int | None = None
    memory: int | None = None
    peak: int | None = None
    kernel_peak: int | None = None
    possible_peak: int | None = None  # if the last reading's faults do not explain that one
    oom_kills: int | None = None
    limit: int | None = None
    io: tuple[int, int] | None = None
    # The node's CPU time at its start, last cgroup reading and end, while it has the node alone.
    node_cpu_start: float | None = None
    node_cpu_mark: float | None = None
    node_cpu_end: float | None = None
    # Its cgroup as last read. One that Slurm removes and makes again counts from 0.
    cgroup: str = ""
    inode: int = 0  # 0 while there is none
    has_steps: bool = False
    is_held: bool = False  # a step keeps the cgroup for as long as the job lasts
    missed: tuple[float, float] | None = None  # when its cgroup was last there, and first not
    went_unseen: bool = False  # the collector was away between those two
    ended_unread: bool = False  # it was over, cgroup and all, before the collector could look
    counted: bool = False  # whether a cgroup has ever given its CPU time
    cgroup_cpu: float = 0.0
    cgroup_io: tuple[int, int] = (0, 0)
    total_cpu: float = 0.0
    pace: tuple[float, float] | None = None  # busy CPUs of late, and over how many seconds
    memory_mark: MemoryMark | None = None
    most_cache: int = 0

    @property
    def is_active(self) -> bool:
        """Whether it can be the cause of anything that the node does now."""
        return self.end is None and not self.is_suspended and self.missed is None

    def finish(self, ending: EndReason, earliest: float, latest: float | None = None) -> None:
        self.ending, self.end = ending, max(earliest, self.start)
        self.latest_end = latest if latest is not None and latest > self.end else None
