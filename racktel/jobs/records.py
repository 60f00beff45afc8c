"""What the scheduler says about a run or a queue, and how two statements of a run become one."""

import msgspec

# Zones differ from each other by quarters of an hour, and by 26 hours at most.
_ZONE_STEP, _ZONE_SPAN = 900, 26 * 3600
_SUMMER_TIME = 3600  # it may begin or end between a job's times


class Record(msgspec.Struct, array_like=True, omit_defaults=True):
    """It is stored by position, so add fields only at the end."""

    id: str
    raw_id: str = ""
    cluster: str = ""
    name: str = ""
    user: str = ""
    uid: int | None = None
    account: str = ""
    queue: str = ""
    state: str = ""
    exit_code: str = ""
    cancelled_by: str = ""
    submit: float | None = None
    start: float | None = None
    end: float | None = None
    exact_times: bool = False  # Unix times, which depend on no one's idea of the zone
    time_limit: float | None = None
    nodes: int | None = None
    cpus: int | None = None
    requested_cpus: int | None = None
    gpus: int | None = None
    memory: int | None = None
    nodelist: str = ""
    cpu_seconds: float | None = None
    max_rss: int | None = None
    energy_joules: float | None = None
    suspended: float | None = None  # seconds between start and end in which it did not run
    used_memory: int | None = None  # as seff has it: the peaks of all tasks of its largest step
    tasks: int | None = None  # of its widest step
    gpu_types: str = ""  # as `a100=2,h100=1`; these are among `gpus`
    failed_node: str = ""  # whose failure ended it
    concurrent_memory: int | None = None  # of steps that ran side by side, if over `used_memory`
    concurrent_tasks: int | None = None  # likewise, if over `tasks`


class Capacity(msgspec.Struct, frozen=True):
    """What was in service at one time, in use or idle."""

    cluster: str
    queue: str  # empty for the whole cluster, whose queues may share nodes
    time: float
    cpus: float
    gpus: float = 0.0


def same_cluster(one: str, other: str) -> bool:
    """Much data names no cluster, and then fits any."""
    return one.lower() == other.lower() or not one or not other


def same_run(one: Record, other: Record) -> bool:
    """For two records with the same id."""
    if not same_cluster(one.cluster, other.cluster):
        return False
    if one.start is None or other.start is None:
        return one.submit == other.submit or _in_another_zone(one, other)
    return one.start == other.start or _in_another_zone(one, other)


def merged(stored: Record, new: Record) -> Record:
    """The more advanced statement wins, whichever came first; the other fills its gaps."""
    better, worse = (new, stored) if _rank(new) >= _rank(stored) else (stored, new)
    pairs = zip(msgspec.structs.astuple(better), msgspec.structs.astuple(worse), strict=True)
    result = Record(*(other if own is None or own == "" else own for own, other in pairs))
    if better.end is not None and worse.end is None:  # totals so far are no final totals
        result.cpu_seconds, result.energy_joules = better.cpu_seconds, better.energy_joules
        result.used_memory, result.concurrent_memory = better.used_memory, better.concurrent_memory
    return result


def _rank(record: Record) -> tuple[bool, ...]:
    return (
        record.end is not None,
        record.start is not None,
        record.exact_times,
        record.cpus is not None,
        record.id != record.raw_id,
    )


def _in_another_zone(one: Record, other: Record) -> bool:
    """Whether all their times differ by a zone's offset, as after a wrong --timezone."""
    if one.exact_times and other.exact_times:
        return False
    pairs = (one.submit, other.submit), (one.start, other.start), (one.end, other.end)
    shifts = [a - b for a, b in pairs if a is not None and b is not None]
    if len(shifts) < 2 or max(shifts) - min(shifts) not in (0, _SUMMER_TIME):
        return False
    return all(abs(shift) <= _ZONE_SPAN and not shift % _ZONE_STEP for shift in shifts)
