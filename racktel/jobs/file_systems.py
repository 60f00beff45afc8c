"""Who loads the shared file systems, and when those were slow. Rates are per second."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

LUSTRE, NFS, DAOS = "lustre", "nfs", "daos"


class SlowdownCause(StrEnum):
    JOB = "job"  # one job, or several of one user
    REBUILD = "rebuild"
    DEVICE = "device"  # a device or a server failed
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class JobLoad:
    """What one run itself asked of a file system, as means over some time. None is not known."""

    key: int
    id: str
    cluster: str
    user: str
    account: str
    name: str
    metadata_rate: float | None
    request_rate: float | None  # reads and writes
    byte_rate: float | None
    share: float | None  # of all jobs' known load, by whichever of those three is largest
    simulated: bool = False


@dataclass(frozen=True)
class FileSystemLoad:
    """The rates are sums over all jobs whose own load is known."""

    name: str  # lustre:FSNAME, nfs:SERVER or daos:POOL
    metadata_rate: float
    request_rate: float
    byte_rate: float
    metadata_latency: float | None  # seconds, the median over the jobs
    data_latency: float | None
    job_count: int
    unknown_jobs: int  # those of them whose own load cannot be told from their neighbours'
    jobs: tuple[JobLoad, ...]  # the heaviest first; only those that the asker may see


@dataclass(frozen=True)
class Slowdown:
    """A stretch in which a file system answered several nodes much more slowly than usual."""

    file_system: str
    cluster: str
    since: float
    until: float
    service: str  # metadata or data, whichever slowed more
    latency: float  # seconds
    usual_latency: float
    cause: SlowdownCause
    evidence: str  # names no job and no user
    victim_count: int
    host: str = ""  # of the event that caused it; only for administrators
    part: str = ""
    # Only jobs that the asker may see, with their loads at that time.
    aggressors: tuple[JobLoad, ...] = ()
    victims: tuple[JobLoad, ...] = ()
    heaviest: tuple[JobLoad, ...] = ()  # being here is no accusation
    simulated: bool = False


@dataclass(frozen=True)
class StorageReport:
    since: float  # the loads are means from here
    until: float
    file_systems: tuple[FileSystemLoad, ...]
    slowdowns_since: float
    slowdowns: tuple[Slowdown, ...]  # the newest first


def title_of(file_system: str) -> str:
    kind, _, name = file_system.partition(":")
    nouns = {LUSTRE: "Lustre file system", NFS: "NFS server", DAOS: "DAOS pool"}
    return f"{nouns.get(kind, kind)} {name}"


class TargetHour(NamedTuple):
    """A server knew of a Lustre target in that hour, counted from 1970."""

    file_system: str
    hour: int
    target: str  # such as OST0003
    is_watched: bool  # it read the target's `job_stats`
