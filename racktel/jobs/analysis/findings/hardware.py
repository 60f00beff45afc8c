"""A part that the job used was faulty. Did that harm the job, and what did it cost?"""

import math
import warnings
from bisect import bisect
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from racktel.config.settings import Duration, Settings, setting
from racktel.jobs.analysis.findings.evidence import Evidence, first_hosts, named_hosts
from racktel.jobs.analysis.findings.rule import FindingRule
from racktel.jobs.events.model import Event, Nature
from racktel.jobs.identity import host_order, hosts_of
from racktel.jobs.model import Finding, Severity, Timeline
from racktel.jobs.stretches import Floats
from racktel.jobs.units import counted, duration, moment, number

# These slow a node or stop it altogether, but make no program fail or hang on a node that goes on.
_SUPPLIES = "fan", "power", "temperature"
_OF_EVERY_JOB = "host", "cpu", "memory", *_SUPPLIES
_SURVIVED = ("raid_member_failed",)  # the array goes on
_CLOCK_SLACK = 5.0
_LEAST_DISK_RATE = 4096  # bytes a second; less is the system's own logging
_LEAST_STEPS = 3
_HABIT, _HABIT_SECONDS = 3, 3600  # a job that outlived so many like faults lately is used to them
_BUS_ERRORS = "0:7", "135:0"  # SIGBUS, and a shell's word for it
_SOUND_CLOCK = 0.97  # of the peers'
_OF_WASTE = "idle_nodes", "idle_gpus", "low_cpu", "one_core", "imbalance", "straggler"
_OF_AN_EARLY_END = "time_overrequest", "memory_overrequest"
_PACES = {"frequency": "clock", "flops": "floating-point rate", "gpu": "GPU use", "cpu": "CPU use"}


class HardwareSettings(Settings):
    window: Duration = setting(
        "A fault explains a failure or a stall that follows within this.", default=Duration(300)
    )
    slow_share: float = setting(
        "A faulty node is slowed under this share of its usual pace.", default=0.85
    )


class _Use(Enum):
    YES = auto()
    MAYBE = auto()  # then only a failure or a stall at that very time speaks for it
    NO = auto()


class _Fault(NamedTuple):
    """Its times are corrected for the host's clock."""

    event: Event
    since: float
    until: float
    use: _Use
    is_habitual: bool = False


class _Harm(NamedTuple):
    fault: _Fault
    what: str  # as in "The job ..."
    evidence: str
    lost: float  # seconds of the whole job
    explains: set[str]
    signal: str = ""


class HardwareFault(FindingRule[HardwareSettings]):
    """A part that the job used was faulty. Without visible harm it is a note."""

    rank = 900
    needs_samples = False
    blames = False

    def findings(self, run: Evidence) -> Iterator[Finding]:
        if not run.circumstances.events or run.job.start is None:
            return
        faults = [fault for fault in _faults(run) if fault.use is not _Use.NO]
        faults = [*_with_habits(run, faults, self.settings.window)]
        found = {finding.code: finding for finding in run.found}
        harms = [harm for fault in faults if (harm := self._harm(run, found, fault, faults))]
        if harms:
            yield _finding(run, harms)
        elif used := [fault for fault in faults if fault.use is _Use.YES]:
            yield _note(run, used)

    def _harm(
        self, run: Evidence, found: dict[str, Finding], fault: _Fault, every: list[_Fault]
    ) -> _Harm | None:
        if _program_erred_first(run, fault, self.settings.window):
            return None
        stall = found.get("stall")
        if stall and not self._explains_stall(run, stall, fault):
            stall = None
        return (
            self._failure(run, found, fault, stall)
            or (stall and _stalled(run, found, fault, stall))
            or _unusable_gpus(run, found, fault, every)
            or self._slowing(run, found, fault, every)
        )

    def _comes_before(self, fault: _Fault, when: float, blur: float = 0.0) -> bool:
        """A fault that has long stood, or repeated, with the job at work explains nothing now."""
        is_near = -blur - _CLOCK_SLACK <= when - fault.since <= self.settings.window + blur
        return is_near and not fault.is_habitual

    def _explains_stall(self, run: Evidence, stall: Finding, fault: _Fault) -> bool:
        if (
            stall.since is None
            or fault.event.kind in _SURVIVED
            or fault.event.part_type in _SUPPLIES
        ):
            return False
        is_partial = len(stall.hosts) < min(len(run.usage.hosts), 20)
        if is_partial and fault.event.host not in stall.hosts:
            return False
        times = run.timelines[stall.signal].times
        at = int(times.searchsorted(stall.since))
        blur = float(np.diff(times[max(at - 1, 0) : at + 2]).max(initial=0))
        return self._comes_before(fault, stall.since, blur)

    def _failure(
        self, run: Evidence, found: dict[str, Finding], fault: _Fault, stall: Finding | None
    ) -> _Harm | None:
        job, event = run.job, fault.event
        if job.end is None or event.kind in _SURVIVED:
            return None
        if lost_node := found.get("node_failed"):
            # The scheduler gives a node up minutes after it went, and a BMC is read only at times.
            went = min(lost_node.since or job.end, job.end)
            went -= self.settings.window * (went == job.end)
            is_there = event.host in (hosts_of(job.failed_node) or lost_node.hosts)
            stood = event.part_type in _OF_EVERY_JOB and fault.until >= went
            is_cause = is_there and (stood or went - self.settings.window <= fault.since)
        elif "failed" in found and event.part_type not in _SUPPLIES:
            hung = found.get("stall")
            hung_before = hung and not stall and _is_final(run, hung)
            is_cause = not (hung_before or _may_be_a_neighbours(run, event)) and (
                self._comes_before(fault, job.end)
                or bool(stall and _is_final(run, stall))
                or (_is_dead_gpu(fault) and fault.until >= job.end and not _went_on(run, fault))
            )
        else:
            return None
        if not is_cause:
            return None
        explains = {"failed", *_OF_AN_EARLY_END, *_blame_for_faulty_parts(run, found, [fault])}
        explains |= _of_stall(run, stall) if stall else set()
        later = duration(max(job.end - max(fault.since, job.start or 0), 0))
        after = "later" if fault.since >= (job.start or 0) else "after its start"
        return _Harm(fault, "failed", f"The job ended {later} {after}.", run.seconds, explains)

    def _slowing(
        self, run: Evidence, found: dict[str, Finding], fault: _Fault, every: list[_Fault]
    ) -> _Harm | None:
        host, faulty = fault.event.host, {one.event.host for one in every}
        since, until = max(fault.since, run.usage.start), min(fault.until, run.usage.last)
        if fault.use is not _Use.YES or until <= since:
            return None
        behind = {c: found[c] for c in ("straggler", "imbalance") if c in found}
        behind = {c: f for c, f in behind.items() if host in f.hosts and faulty >= set(f.hosts)}
        is_throttled = host in run.hosts_named("throttled")
        for name in ("frequency", "flops", "gpu" if run.gpu_hosts else "cpu"):
            if not (timeline := run.timelines.get(name)) or host not in timeline.hosts:
                continue
            pace, has_peers = _pace(timeline, host, faulty)
            # Alone, a node's lighter phase looks the same, unless its clock or its sensors tell.
            if not (has_peers or is_throttled or name == "frequency"):
                continue
            starts = np.append(timeline.start, timeline.times[:-1])
            is_during = (starts >= since - 1) & (timeline.times <= until + 1)
            during = _median(pace[is_during])
            before = _median(pace[timeline.times <= since - self.settings.window / 2][-20:])
            if math.isnan(before) and has_peers:  # it came early in the run
                before = _median(pace[timeline.times <= since])
            if math.isnan(before) and has_peers:
                lags = "straggler" in behind and not _may_be_uneven(run, fault, faulty)
                before = 1.0 if lags or is_throttled else before
            speed, first = during / before, _median(pace[is_during][: 2 * _LEAST_STEPS]) / before
            came_with_it = first < (1 + self.settings.slow_share) / 2
            if speed < self.settings.slow_share and (came_with_it or is_throttled):
                against = "the other nodes'" if has_peers else "what it was before"
                evidence = (
                    f"For {duration(until - since)} its {_PACES[name]} was "
                    f"{during if has_peers else speed:.0%} of {against}."
                )
                lost = (1 - speed) * (until - since)
                explains = {*behind, *_blame_for_faulty_parts(run, found, every)}
                explains |= {"timeout"} if lost >= 0.05 * run.seconds else set()
                return _Harm(fault, "was slowed", evidence, lost, explains, name)
        return None


def _faults(run: Evidence) -> Iterator[_Fault]:
    job = run.job
    start, end = job.start or 0.0, job.end or job.last_seen or math.inf
    for event in run.circumstances.events:
        skew = run.usage.skews.get(event.host, 0.0)
        since = event.time - skew
        until = math.inf if event.stands else (event.ended or event.until) - skew
        is_its_own = _names_the_job(run, event)
        if event.nature is Nature.HARDWARE and since <= end + _CLOCK_SLACK and until >= start:
            # One that names another job's process and is over did its harm there.
            is_foreign = bool(event.job) and not is_its_own and event.part_type in ("cpu", "memory")
            use = _Use.YES if is_its_own else _Use.NO if is_foreign else _use_of(run, event)
            yield _Fault(event, since, until, use)


def _with_habits(run: Evidence, faults: list[_Fault], window: float) -> Iterator[_Fault]:
    """Beside a part that errs every few minutes, any failure follows one of its errors."""
    earlier: dict[tuple[str, str, str], list[float]] = {}
    for fault in sorted(faults, key=lambda fault: fault.since):
        event = fault.event
        times = earlier.setdefault((event.host, event.part, event.kind), [])
        lately = bisect(times, fault.since - window) - bisect(times, fault.since - _HABIT_SECONDS)
        yield fault._replace(is_habitual=lately >= _HABIT and not _names_the_job(run, event))
        times.append(fault.since)


def _names_the_job(run: Evidence, event: Event) -> bool:
    return bool(event.job) and event.job == run.job.raw_id


def _may_be_a_neighbours(run: Evidence, event: Event) -> bool:
    """Bad memory kills only the processes that touch it, and with SIGBUS."""
    is_unplaced = event.kind == "memory_error" and not _names_the_job(run, event)
    presence = run.usage.hosts.get(event.host)
    return (
        is_unplaced and bool(presence and presence.shared) and run.job.exit_code not in _BUS_ERRORS
    )


def _went_on(run: Evidence, fault: _Fault) -> bool:
    """Whether its other GPUs on that host worked on after the fault."""
    host, timeline = fault.event.host, run.timelines.get("gpu")
    others = {gpu for gpu in run.usage.gpus if gpu[0] == host} - _faulty_gpus(run, [fault])
    if not (others and timeline and host in timeline.hosts):
        return False
    later = timeline.values[timeline.hosts.index(host)][timeline.times > fault.since]
    return _median(later.astype(np.float64)) >= 100 * run.activity.idle_gpu


def _may_be_uneven(run: Evidence, fault: _Fault, faulty: set[str]) -> bool:
    """For a node that lagged from the start: the program may just have given it less to do."""
    host, clocks = fault.event.host, run.timelines.get("frequency")
    if clocks and host in clocks.hosts and not run.gpu_hosts:
        pace, has_peers = _pace(clocks, host, faulty)
        if has_peers and not math.isnan(clock := _median(pace)):
            return clock >= _SOUND_CLOCK
    # Most nodes have a spare power supply, and a job's first node often has another role.
    return fault.event.part_type == "power" or host == min(run.usage.hosts, key=host_order)


def _use_of(run: Evidence, event: Event) -> _Use:
    job, part = run.job, event.part_type
    if part in _OF_EVERY_JOB:
        return _Use.YES
    if part == "gpu":
        return _use_of_gpu(run, event)
    if part in ("disk", "bdev", "raid"):  # which of the node's disks a job uses is not recorded
        rate = run.usage.peaks["disk"].get(event.host)
        return _Use.NO if rate is not None and rate < _LEAST_DISK_RATE else _Use.MAYBE
    is_network = part == "port" or event.kind == "adapter_error"
    return (
        _Use.NO
        if is_network and (job.nodes or 1) < 2 and not run.circumstances.uses
        else _Use.MAYBE
    )


def _use_of_gpu(run: Evidence, event: Event) -> _Use:
    names = {name.partition(":")[2].lower() for name in (event.part, *event.aliases)}
    own = run.usage.gpu_names.get(event.host)
    if not own:
        return _Use.MAYBE if run.job.gpus and own is None else _Use.NO
    # A number can move to another card when one falls off the bus, so the UUID decides.
    uuids = [{name for name in side if name.startswith("gpu-")} for side in (names, own)]
    numbers = [
        {n.partition("/")[0] for n in side if n[:1].isdigit() and ":" not in n}
        for side in (names, own)
    ]
    for theirs, ours in uuids, numbers:
        if theirs and ours:
            return _Use.YES if theirs & ours else _Use.NO
    return _Use.MAYBE


def _is_dead_gpu(fault: _Fault) -> bool:
    return fault.event.kind == "gpu_lost" and fault.use is _Use.YES


def _program_erred_first(run: Evidence, fault: _Fault, window: float) -> bool:
    """An error of the hardware also brings the program's in its wake, but not before it."""
    return any(
        event.nature is Nature.PROGRAM
        and _names_the_job(run, event)
        and _CLOCK_SLACK < fault.since - (event.time - run.usage.skews.get(event.host, 0)) <= window
        for event in run.circumstances.events
    )


def _is_final(run: Evidence, stall: Finding) -> bool:
    return (stall.until or 0) >= float(run.timelines[stall.signal].times[-1]) - 120


def _of_stall(run: Evidence, stall: Finding) -> set[str]:
    """If the job hardly got to work, its averages say nothing of the program."""
    seconds = (stall.until or 0) - (stall.since or 0)
    return {"stall", *(_OF_WASTE if seconds >= 0.75 * run.seconds else ())}


def _stalled(run: Evidence, found: dict[str, Finding], fault: _Fault, stall: Finding) -> _Harm:
    explains = _of_stall(run, stall) | _blame_for_faulty_parts(run, found, [fault])
    lost = (stall.until or 0) - (stall.since or 0)
    if _is_final(run, stall) and run.job.state in ("TIMEOUT", "CANCELLED"):
        lost, explains = run.seconds, {*explains, "timeout", *_OF_AN_EARLY_END}
    return _Harm(fault, "stalled", stall.evidence, lost, explains, stall.signal)


def _idle_gpus(run: Evidence) -> set[tuple[str, str]]:
    return {gpu for gpu, mean in run.usage.gpus.items() if mean < run.activity.idle_gpu}


def _faulty_gpus(run: Evidence, faults: list[_Fault]) -> set[tuple[str, str]]:
    return {
        (host, name)
        for host, name in run.usage.gpus
        for event in (fault.event for fault in faults if fault.use is _Use.YES)
        if event.host == host and event.concerns(f"gpu:{name.partition('/')[0]}")
    }


def _blame_for_faulty_parts(
    run: Evidence, found: dict[str, Finding], faults: list[_Fault]
) -> set[str]:
    """The codes of findings that are about nothing but those."""
    hosts = {fault.event.host for fault in faults}
    since = min(fault.since for fault in faults)
    is_early = since - run.usage.start < 0.25 * run.seconds
    codes = {
        code
        for code in ("idle_nodes", "imbalance", "straggler")
        if (one := found.get(code)) and one.hosts and hosts >= set(one.hosts)
        if is_early or (one.since or 0) > since - 600
    }
    if is_early and _idle_gpus(run) <= _faulty_gpus(run, faults):
        codes.add("idle_gpus")
    return codes


def _unusable_gpus(
    run: Evidence, found: dict[str, Finding], fault: _Fault, every: list[_Fault]
) -> _Harm | None:
    """The job went on without a GPU that it was given."""
    if not _is_dead_gpu(fault) or not run.job.gpus:
        return None
    seconds = min(fault.until, run.usage.last) - max(fault.since, run.usage.start)
    if not run.sampled or seconds < run.activity.shortest_running:
        return None
    evidence = f"The job was without that GPU for {duration(seconds)}."
    explains = _blame_for_faulty_parts(run, found, every)
    return _Harm(fault, "was slowed", evidence, seconds / run.job.gpus, explains, "gpu")


def _pace(timeline: Timeline, host: str, faulty: set[str]) -> tuple[Floats, bool]:
    """The host's readings, and whether they are shares of those of sound peers."""
    own = timeline.values[timeline.hosts.index(host)].astype(np.float64)
    peers = timeline.values[[name not in faulty for name in timeline.hosts]]
    if not len(peers):
        return own, False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a step with no readings
        usual = np.nanmedian(peers, axis=0)
    return own / np.where(usual > 0.3 * np.nan_to_num(usual).max(), usual, np.nan), True


def _median(values: Floats) -> float:
    known = values[np.isfinite(values)]
    return float(np.median(known)) or 1e-9 if len(known) >= _LEAST_STEPS else math.nan


def _what_happened(fault: _Fault, others: list[_Fault]) -> str:
    """Only an event's summary is for all to read: its text can name a neighbour's process."""
    event = fault.event
    more = {(one.event.host, one.event.part) for one in others} - {(event.host, event.part)}
    hosts = named_hosts(host for host, _ in more)
    also = f" So did {counted(len(more), 'other part')}, on {hosts}." if more else ""
    when = f"{'from' if event.lasting else 'at'} {moment(fault.since)}"
    return f"On {event.host}, {event.part} had a fault {when}.{also} {event.summary}."


def _span(run: Evidence, fault: _Fault) -> tuple[float, float]:
    last = run.job.end or run.job.last_seen or fault.since
    return fault.since, max(min(fault.until, last), fault.since)


def _finding(run: Evidence, harms: list[_Harm]) -> Finding:
    worst = min(harms, key=lambda h: (-h.lost, h.fault.use is not _Use.YES, h.fault.since))
    faults = [harm.fault for harm in harms]
    # A parallel job goes at the pace of its slowest node, so all its cores lose that time.
    lost = (run.job.cpus or 0) * min(worst.lost, run.seconds) / 3600
    cost = f" That cost {number(lost)} core hours." if lost else ""
    explained = {finding.code for finding in run.found} & {c for h in harms for c in h.explains}
    advice = "Tell the administrators." if worst.what == "was slowed" else "Run it again."
    return Finding(
        "hardware_fault",
        Severity.WARNING if worst.what == "was slowed" else Severity.CRITICAL,
        f"The job {worst.what} through a fault of the hardware",
        f"{_what_happened(worst.fault, faults)} {worst.evidence}{cost}",
        f"This is not the program's fault. {advice}",
        worst.signal,
        first_hosts(fault.event.host for fault in faults),
        *_span(run, worst.fault),
        part=worst.fault.event.part,
        explains=tuple(sorted(explained)),
        lost_core_hours=lost,
    )


def _note(run: Evidence, faults: list[_Fault]) -> Finding:
    first = min(faults, key=lambda fault: (-fault.event.severity, fault.since))
    return Finding(
        "hardware_fault",
        Severity.NOTE,
        "A part that the job used had a fault",
        f"{_what_happened(first, faults)} No harm to the job was seen.",
        "This is not the program's fault. Check the results if they matter.",
        "",
        first_hosts(fault.event.host for fault in faults),
        *_span(run, first),
        part=first.event.part,
    )
