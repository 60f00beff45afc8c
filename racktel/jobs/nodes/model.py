"""What is said about a node. Times are Unix seconds."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from racktel.config.settings import Duration, Settings, setting


class NodeVerdict(StrEnum):
    """The worst first."""

    FAULTY = "faulty"
    SLOW = "slow"
    UNKNOWN = "unknown"
    OK = "ok"


@dataclass(frozen=True)
class Standing:
    """A node against its peers by one measure, in the newest jobs that could tell."""

    measure: str
    title: str
    jobs: int
    behind: int  # of those jobs
    ratio: float  # its mean speed in them, as a share of the peers'


@dataclass(frozen=True)
class JobLink:
    key: int
    id: str


@dataclass(frozen=True)
class NodeHealth:
    host: str
    cluster: str
    verdict: NodeVerdict
    jobs: int  # in which it was compared with its peers
    evidence: str  # names no job and no user
    speed: float | None = None  # of a slow node, as a share of its peers'
    since: float | None = None  # when its newest trouble was first seen
    measures: tuple[Standing, ...] = ()
    examples: tuple[JobLink, ...] = ()  # the newest jobs that show the trouble
    simulated: bool = False


class PeerMeasure(NamedTuple):
    name: str
    title: str
    said: str  # what a ratio below 1 means
    is_clock: bool = False  # programs have little say in it


# The columns of stored comparisons. Add to the end only.
MEASURES = (
    PeerMeasure("cpu_clock", "CPU clock", "Its CPU clock was {:.0%} of its peers'", True),
    PeerMeasure("gpu_clock", "GPU clock", "Its slowest GPU's clock was {:.0%} of its peers'", True),
    PeerMeasure("work", "Work a busy second", "It did {:.0%} of its peers' work in a busy second"),
    PeerMeasure(
        "waited_for", "Who waits for whom", "Its peers waited for it, being {:.0%} as busy"
    ),
    PeerMeasure("cpu_time", "CPU time", "Jobs got {:.0%} of the CPU time that they got elsewhere"),
    PeerMeasure("throttling", "Time without throttling", "Heat slowed it, and not its peers,"),
)
THROTTLING = len(MEASURES) - 1  # 0 or 1. It says why a node is slow, but not that it is


class NodeSettings(Settings):
    behind_share: float = setting(
        "In one job, a node is behind under this share of its peers' speed.", default=0.95
    )
    least_users: int = setting(
        "It is slow only if that many users' jobs show it; for a clock, one fewer will do.",
        default=3,
    )
    fault_lasts: Duration = setting(
        "After a single hardware error a node is faulty for this long, or until it restarts.",
        default=Duration(86400),
    )

    def check(self) -> None:
        if not 0 < self.behind_share < 1:
            raise ValueError("`behind_share` is between 0 and 1, such as 0.9 for 90%")
        if self.least_users < 1:
            raise ValueError("`least_users` must be 1 or more")
