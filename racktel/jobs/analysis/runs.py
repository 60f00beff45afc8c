"""Decides which stays on hosts make up one run of a job id, whose accounting is that run's, how
far each host's clock is off, and when the run ended.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from racktel.jobs.identity import hosts_of
from racktel.jobs.records import Record, same_cluster
from racktel.jobs.tracks import Stay

_CLOCK_SLACK = 5.0
_SKEW = 10.0  # prologs and epilogs differ by less, even with right clocks
_UNACCOUNTED_SKEW = 3900.0  # without accounting, stays further apart than this are two runs
_TOLERATED_SKEW = 300.0  # with more, munge shuts a node out
_REQUEUE_WAIT = 115.0  # two minutes, less what prologs differ by
_CUT_SECOND = 1.5
_CLEARING = 3.0  # seconds, in which a node is rid of a job whose tasks have all ended
_LATE_JOIN = 86400.0  # a host may begin this long after the last sample of a run with no end
_LAST_EPILOG = 120.0  # a host that goes on this long after another's end is still running
_LINGERING = 30.0  # how long a node may take to clear a job away
_WRONG_ZONE = 15 * 3600.0  # accounting that is off by no more than this still finds its samples
# After these the job runs again, and that run's record may not be here yet.
_RUNS_AGAIN = "REQUEUED", "NODE_FAIL", "PREEMPTED"

Placed = tuple[str, str, Stay]  # with its cluster and host


@dataclass
class Run:
    """`start`, `last` and `latest_end` are by the hosts' own clocks; `span` corrects for them."""

    cluster: str
    start: float
    last: float
    record: int | None = None  # its key
    stays: dict[str, Stay] = field(default_factory=dict)
    latest_end: float | None = None

    @property
    def span(self) -> tuple[float, float]:
        stays = self.stays.values()
        return min(s.start - s.skew for s in stays), max(s.finish - s.skew for s in stays)

    @property
    def whole(self) -> Stay:
        return Stay(self.start, None, self.last, self.last)

    @property
    def nodes(self) -> int:
        """As its hosts say; 0 if they do not."""
        return max(stay.nodes for stay in self.stays.values())

    @property
    def has_ended(self) -> bool:
        ends = [stay.end - stay.skew for stay in self.stays.values() if stay.end is not None]
        return bool(ends) and self.span[1] <= max(ends) + _LAST_EPILOG

    def add(self, host: str, stay: Stay) -> None:
        self.stays[host] = stay
        self.start, self.last = min(self.start, stay.start), max(self.last, stay.last)
        if stay.end is not None:
            self.latest_end = max(self.latest_end or 0.0, stay.end)

    def takes(self, stay: Stay) -> bool:
        # A node that knows the job's size has usually been told of restarts too.
        told = next((one for one in self.stays.values() if one.nodes), stay)
        is_apart = abs(stay.start - told.start) > _REQUEUE_WAIT
        if is_apart and stay.nodes and stay.restarts != told.restarts:
            return False
        ended = self.latest_end
        if ended is None:
            return self.start - _LATE_JOIN <= stay.finish and stay.start <= self.last + _LATE_JOIN
        # An epilog with no prolog before it is an end alone, and may be slow.
        slack = _LAST_EPILOG if stay.finish - stay.start < 0.5 else _CLOCK_SLACK
        return self.start - slack <= stay.finish and stay.start <= ended + slack

    def is_skewed_part_of(self, other: "Run") -> bool:
        """Whether these are more of its hosts, with wrong clocks, and not the job run again."""
        own, its = (next(iter(run.stays.values())) for run in (self, other))
        offset, seconds = abs(own.start - its.start), its.finish - its.start
        if not same_cluster(self.cluster, other.cluster) or self.stays.keys() & other.stays.keys():
            return False
        if offset > _UNACCOUNTED_SKEW or own.restarts != its.restarts:
            return False
        if not all(_as_long(stay, seconds) for stay in self.stays.values()):
            return False
        if nodes := max(self.nodes, other.nodes):
            return len(self.stays) + len(other.stays) <= nodes
        # A requeued job has as many nodes as before, and waits before it starts again.
        may_be_requeued = len(self.stays) == len(other.stays) and offset >= seconds + _REQUEUE_WAIT
        return not may_be_requeued or (len(self.stays) == 1 and offset <= _TOLERATED_SKEW)


def _as_long(stay: Stay, seconds: float) -> bool:
    return abs(stay.finish - stay.start - seconds) <= _CLOCK_SLACK + 0.01 * seconds


def runs_of(stays: list[Placed], records: Mapping[int, Record]) -> list[Run]:
    """The oldest first. Stays that a record lists are its run; the others go by their times."""
    stays = sorted(stays, key=lambda item: (item[2].start, *item[:2]))
    homes = _homes(stays, records)
    listed = {key: hosts_of(records[key].nodelist) for key in set(homes.values())}
    accounted: dict[int, Run] = {}
    for place, key in sorted(homes.items()):
        cluster, host, stay = stays[place]
        accounted.setdefault(key, Run(cluster, stay.start, stay.last, key)).add(host, stay)
    runs = [*accounted.values()]
    for place, (cluster, host, stay) in enumerate(stays):
        if place in homes:
            continue
        able = [
            run
            for run in runs
            if same_cluster(cluster, run.cluster) and host not in run.stays and run.takes(stay)
            if run.record is None or _is_guest(host, stay, listed[run.record], records[run.record])
        ]
        if not able:
            runs.append(Run(cluster, stay.start, stay.last))
        min(able or runs[-1:], key=lambda run: _misfit(run, stay)).add(host, stay)
    _join_skewed(runs)
    _pair(runs, records)
    for run in runs:
        _correct(run, None if run.record is None else records[run.record])
    return sorted(runs, key=lambda run: run.start)


def _join_skewed(runs: list[Run]) -> None:
    """The smallest first, each to the nearest run that it can be a part of."""
    for run in sorted(runs, key=lambda run: len(run.stays)):
        others = [one for one in runs if one is not run and one.record is run.record is None]
        if able := [one for one in others if run.is_skewed_part_of(one)]:
            home = min(able, key=lambda one: abs(one.start - run.start))
            for host, stay in run.stays.items():
                home.add(host, stay)
            runs[:] = [one for one in runs if one is not run]


def _misfit(run: Run, stay: Stay) -> tuple[bool, float]:
    first = next(iter(run.stays.values()), stay)
    return not _as_long(stay, first.finish - first.start), abs(stay.start - run.start)


def _is_guest(host: str, stay: Stay, listed: set[str], record: Record) -> bool:
    """Whether a stay that is not matched to a record may still belong to that run."""
    began, ended = record.start or 0.0, record.end or float("inf")
    return host not in listed and began - _LAST_EPILOG <= stay.start <= ended + _CLOCK_SLACK


def _distance(record: Record, cluster: str, stay: Stay) -> tuple[float, float] | None:
    """None if they cannot be the same run."""
    if record.start is None or not same_cluster(cluster, record.cluster):
        return None
    gap = max(record.start - stay.finish, stay.start - (record.end or stay.start), 0.0)
    is_alike = record.end is not None and _as_long(stay, record.end - record.start)
    if gap > (_CLOCK_SLACK if _may_be_next_run(record, stay, is_alike) else _WRONG_ZONE):
        return None
    offset = abs(record.start - stay.start)
    # A stay of just the run's length is that run by a wrong clock, sooner than one that touches it.
    return (0.0 if is_alike and offset < _UNACCOUNTED_SKEW else gap + min(offset, 1.0)), offset


def _may_be_next_run(record: Record, stay: Stay, is_alike: bool) -> bool:
    if record.state not in _RUNS_AGAIN or record.end is None or stay.start <= record.end:
        return False
    if stay.restarts:
        return not is_alike or stay.start >= record.end + _REQUEUE_WAIT
    # Whoever told the node the job's size would have told it of a restart too.
    return not (is_alike or stay.nodes)


def may_be(record: Record, run: Run) -> bool:
    """By their times alone."""
    return _distance(record, run.cluster, run.whole) is not None


def _homes(stays: list[Placed], records: Mapping[int, Record]) -> dict[int, int]:
    """By a stay's place, the key of its record. A record takes one stay on each of its hosts."""
    candidates = [((-1.0, 0.0), *match) for match in _in_step(stays, records)]
    for key, record in records.items():
        listed = hosts_of(record.nodelist)
        for place, (cluster, host, stay) in enumerate(stays):
            if host in listed and (distance := _distance(record, cluster, stay)):
                candidates.append((distance, place, key, host))
    homes: dict[int, int] = {}
    taken = set()
    for _, place, key, host in sorted(candidates):
        if place not in homes and (key, host) not in taken:
            homes[place] = key
            taken.add((key, host))
    return homes


def _in_step(stays: list[Placed], records: Mapping[int, Record]) -> Iterator[tuple[int, int, str]]:
    """The place, key and host of stays that repeat a requeued job's runs, all by one offset.

    A wrong clock may put one of them just at the time of another run.
    """
    ran = sorted((r.start, r.end, key) for key, r in records.items() if r.start and r.end)
    if len(ran) < 2:
        return
    listed = {key: hosts_of(records[key].nodelist) for *_, key in ran}
    places: dict[str, list[int]] = {}
    for place, (_, host, _) in enumerate(stays):
        places.setdefault(host, []).append(place)
    for host, own in places.items():
        runs = [run for run in ran if host in listed[run[2]]]
        if len(own) != len(runs) or len(own) < 2:
            continue
        offset = stays[own[0]][2].start - runs[0][0]
        if abs(offset) < _UNACCOUNTED_SKEW and all(
            same_cluster(stays[place][0], records[key].cluster)
            and abs(stays[place][2].start - start - offset) <= _SKEW
            and _as_long(stays[place][2], end - start)
            for place, (start, end, key) in zip(own, runs, strict=True)
        ):
            yield from ((place, run[2], host) for place, run in zip(own, runs, strict=True))


def _pair(runs: list[Run], records: Mapping[int, Record]) -> None:
    """For records that name no hosts, or name them otherwise than they name themselves."""
    taken = {run.record for run in runs}
    candidates = []
    for index, run in enumerate(runs):
        for key, record in records.items():
            # At another time and on other hosts, it is more likely the job's next run.
            is_later = record.state in _RUNS_AGAIN and run.start > (record.end or math.inf)
            if not is_later and (distance := _distance(record, run.cluster, run.whole)):
                candidates.append((distance, index, key))
            elif _still_waits(record, run):
                candidates.append(((float("inf"), -run.start), index, key))
    for _, index, key in sorted(candidates):
        if runs[index].record is None and key not in taken:
            runs[index].record = key
            taken.add(key)


def _still_waits(record: Record, run: Run) -> bool:
    """The nodes know of a start before the next poll of the accounting does."""
    waits = record.start is None and record.end is None
    since = (record.submit or run.start) - _LAST_EPILOG
    return waits and same_cluster(run.cluster, record.cluster) and run.start >= since


def _correct(run: Run, record: Record | None) -> None:
    """Sets each stay's skew, and ends those whose node missed the end."""
    stays = run.stays
    middle = sorted(stays.values(), key=lambda stay: stay.start)[(len(stays) - 1) // 2]
    start, finish = middle.start, middle.finish
    if record and record.start is not None:
        start = record.start
        finish = record.end or finish - (middle.start - start)
    is_accounted = bool(record and record.start is not None and record.end is not None)
    is_finished = is_accounted and record and record.state in ("COMPLETED", "FAILED")
    for host, stay in stays.items():
        early, late = stay.start - start, stay.finish - finish
        # A host that only joins late still ends with the others; a wrong clock moves both.
        agree = abs(early - late) <= max(_SKEW, abs(early) / (2 if stay.end is None else 4))
        lingers = is_accounted and late - max(early, 0.0) > _LINGERING
        # An end that the node did not see is too early, so it need not move as far as the start.
        agree |= is_accounted and stay.latest_end is not None and _LINGERING < late < early
        # Nor can it begin before both the scheduler and most of the others.
        is_too_early = early < (-_SKEW if stay.start < middle.start - _SKEW else -_LAST_EPILOG)
        if abs(early) > _SKEW and (agree or lingers or (record and is_too_early)):
            stay = stay._replace(skew=early)
        if is_accounted and stay.finish - stay.skew > finish + _LINGERING:
            # Accounting's times are cut to whole seconds, which the host's own start tells.
            offset = early if 0 < early < _CUT_SECOND else stay.skew
            stay = stay._replace(end=max(finish + offset, stay.start), overdue=True)
        elif is_finished and (stay.by_id_file or (stay.began and abs(early) <= _SKEW)):
            # No task outlives such a run, but an epilog may be slow or lost, or the collector away.
            end = finish + (early if abs(early) <= _SKEW else stay.skew)
            if stay.finish > end + (_CUT_SECOND if stay.by_id_file else _CLEARING):
                stay = stay._replace(end=max(end, stay.start), overdue=True)
        if is_accounted and (stay.end is None or stay.latest_end) and not stay.overdue:
            stay = stay._replace(held_until=min(finish + stay.skew, stay.latest_end or math.inf))
        stays[host] = stay
    if not is_accounted:
        _end_ghosts(stays)


def _end_ghosts(stays: dict[str, Stay]) -> None:
    """A run is over when all its cgroups are gone, or most of its nodes have had their epilog."""
    ends = {
        host: end - stay.skew
        for host, stay in stays.items()
        if (end := stay.vanished or stay.end) is not None
    }
    # Slurm also removes a cgroup between two steps, so one alone says little.
    said = sorted(stay.end - stay.skew for stay in stays.values() if stay.end is not None)
    if len(ends) == len(stays):
        end = max(ends.values())
    elif 2 * len(said) > len(stays) and said[-1] - said[0] < _LAST_EPILOG:
        end = said[-1]
    else:
        return
    for host, stay in stays.items():
        if stay.finish - stay.skew > end + _LAST_EPILOG:
            stays[host] = stay._replace(end=max(end + stay.skew, stay.start), overdue=True)
