"""Which job and which host something belongs to. No other module decides either."""

import re
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from itertools import groupby

from racktel.model.hostlist import expand_hosts

MAX_TEXT = 512  # characters; PostgreSQL cannot index much more
_MAX_BYTES = 800  # three texts form one key, and PostgreSQL indexes 2,704 bytes

JOB_ID = re.compile(r"[\w.+:@\[\]-]{1,79}", re.ASCII)  # what a hook or the job id file may give
DFUSE = "dfuse"  # DAOS's id for the daemon that serves every job's POSIX calls
UNKNOWN_JOB = "unknown"  # of a DAOS client that was told no id, and has exited
SHARED = "job.shared"  # true on the own readings of a node that has several jobs
SHARING = "job.ids"  # on a shared node's own readings: the jobs that were active there
ORIGIN, BY_COMMAND = "job.origin", "command"  # says that `job.id` is only a program's name

# A BMC that another machine polls goes on reporting under a dead host's name. These do not.
_OWN_SOURCES = "host", "hpc", "jobs"
_SCHEDULER_VARIABLES = ("SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID")
_SLURM_CGROUP = re.compile(r"job_([0-9]{1,20})|(s[0-9A-HJKMNP-TV-Z]{13})")
_PBS_CGROUP = re.compile(r"/pbs_jobs\.service/jobid/([^/\n]+)")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})")
_ADDRESS = re.compile(r"[0-9.]+|.*:.*")
_NOT_IN_HOST = re.compile(r"[\s,\[\]]")


class Origin(Enum):
    """Where a resource's `job.id` came from."""

    NONE = auto()  # it has none, or only what DAOS calls a client outside any job
    COMMAND = auto()  # the program's name stands in for one
    NAMED = auto()  # by the scheduler or by the user


def origin_of(attributes: Mapping[str, object]) -> Origin:
    # Here, because it loads protobuf, which the hooks in each job's prolog have no use for.
    from racktel.model.resource import DAOS_JOB, HOST, JOB, PID

    job = str(attributes.get(JOB, ""))
    if job in ("", DFUSE, UNKNOWN_JOB):
        return Origin.NONE
    if attributes.get(ORIGIN) == BY_COMMAND:
        return Origin.COMMAND
    host = short_host(attributes.get(HOST, ""))
    if host and re.fullmatch(rf"{re.escape(host)}(\..*)?-\d+", job, re.IGNORECASE):
        return Origin.NONE
    daos_job = str(attributes.get(DAOS_JOB, job))
    if PID in attributes and _is_daos_default(daos_job, attributes[PID]):
        if job == daos_job:
            return Origin.NONE
        if not job[:1].isdecimal():
            return Origin.COMMAND
    return Origin.NAMED


def is_nodes_own(attributes: Mapping[str, object]) -> bool:
    """Whether these readings show that a node tier runs on their host."""
    from racktel.model.resource import HOST, INSTANCE

    host, _, source = str(attributes.get(INSTANCE, "")).partition("/")
    return source in _OWN_SOURCES and short_host(host) == short_host(attributes.get(HOST, ""))


def jobs_sharing(attributes: Mapping[str, object]) -> tuple[str, ...]:
    """The jobs that were on a shared node when it took these readings of itself."""
    return tuple(filter(JOB_ID.fullmatch, str(attributes.get(SHARING, "")).split(",")))


def job_of_daos_client(
    daos_job: str | None,
    pid: int,
    *,
    is_chosen: bool = False,
    scheduler_job: str | None = None,
    command: str | None = None,
) -> str | None:
    """DAOS's id, unless it is the default, which would make each rank a job.

    `is_chosen` says that the process's environment sets that very id.
    """
    if daos_job and (is_chosen or not _is_daos_default(daos_job, pid)):
        return daos_job
    return scheduler_job or command or (UNKNOWN_JOB if daos_job else None)


def _is_daos_default(daos_job: str, pid: object) -> bool:
    """DAOS calls a client that was told no id `<host>-<pid>`."""
    return daos_job.endswith(f"-{pid}")


def job_of_cgroup(folder: str) -> str | None:
    """The job id, or from Slurm 26.05 the SLUID, that a cgroup's own name holds."""
    found = _SLURM_CGROUP.fullmatch(folder)
    return found and (found[1] or found[2])


def job_of_process(cgroups: str, environment: Mapping[str, str]) -> str | None:
    """The scheduler's id. /proc/PID/cgroup comes first, since a process cannot choose its own."""
    for line in cgroups.split("\n"):
        for job in map(job_of_cgroup, line.partition("slurm")[2].split("/")[1:]):
            if job and job.isdecimal():
                return job
    if found := _PBS_CGROUP.search(cgroups):
        return found[1]
    return next(filter(None, map(environment.get, _SCHEDULER_VARIABLES)), None)


def storable(value: object) -> str:
    """PostgreSQL refuses NUL, and no database takes half a surrogate pair."""
    text = str(value)[:MAX_TEXT].replace("\0", "\ufffd")
    return (
        text
        if text.isascii()
        else text.encode(errors="replace")[:_MAX_BYTES].decode(errors="ignore")
    )


def short_host(name: object) -> str:
    """Without its domain, as the scheduler knows it."""
    text = _NOT_IN_HOST.sub("_", storable(name)).lower()
    return text if "." not in text or _ADDRESS.fullmatch(text) else text.partition(".")[0]


def same_host(one: str, other: str) -> bool:
    """For names in lower case. One without a domain matches the same name in any domain."""
    return one in (other, short_host(other)) or other == short_host(one)


def hosts_of(nodelist: str) -> set[str]:
    return {short_host(name) for name in expand_hosts(nodelist)}


def host_order(name: str) -> tuple[str, int, int]:
    found = _NUMBERED.fullmatch(name)
    return (found[1], len(found[2]), int(found[2])) if found else (name, 0, 0)


def nodelist_of(hosts: Iterable[str]) -> str:
    """The reverse of `expand_hosts`."""
    items = []
    for (prefix, width), group in groupby(sorted(map(host_order, hosts)), lambda key: key[:2]):
        numbers = [key[2] for key in group]
        ranges = []
        for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
            ends = [f"{number:0{width}d}" for _, number in run]
            ranges.append(ends[0] if len(ends) == 1 else f"{ends[0]}-{ends[-1]}")
        if not width:
            items.append(prefix)
        else:
            items.append(prefix + (ranges[0] if len(numbers) == 1 else f"[{','.join(ranges)}]"))
    return ",".join(items)
