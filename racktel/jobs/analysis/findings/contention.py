"""A slow file system: the jobs that it held up, and the one that made it slow."""

from collections.abc import Iterator

from racktel.config.settings import Settings
from racktel.jobs.analysis.contention.model import ContentionSettings, Involvement
from racktel.jobs.analysis.findings.evidence import Evidence, first_hosts
from racktel.jobs.analysis.findings.rule import FindingRule
from racktel.jobs.events.model import Event
from racktel.jobs.file_systems import LUSTRE, NFS, title_of
from racktel.jobs.model import Finding, Severity
from racktel.jobs.stretches import Stretches, common, length, united
from racktel.jobs.units import counted, duration, moment, number

_ADVICE = "This is not the program's fault. If it recurs, tell the administrators."
_OF_LOW_USE = "low_cpu", "one_core", "idle_nodes", "idle_gpus", "imbalance", "straggler"
_MOST_OF = 0.75
_TIMEOUT_SLACK = 180.0  # a client says only after a while that its server does not answer


class StorageContention(FindingRule[ContentionSettings]):
    """The job waited for a file system that was slow for others too, or did not answer."""

    rank = 910
    blames = False

    def findings(self, run: Evidence) -> Iterator[Finding]:
        suffered = [one for one in run.circumstances.involvements if not one.is_aggressor]
        if not suffered:
            yield from _unanswered(run)
            return
        worst = max(suffered, key=_cost)
        own = _within(run, [(worst.since, worst.until)])
        since, until = own[0] if own else (worst.since, worst.until)
        speed = "" if worst.speed is None else f" It went at {worst.speed:.0%} of its usual pace."
        more = f" There were {len(suffered):,} such times." * (len(suffered) > 1)
        yield Finding(
            "storage_contention",
            Severity.WARNING,
            "A slow file system held the job up",
            f"For {duration(until - since)} from {moment(since)}, {_latency(worst)}, as it did "
            f"for other nodes.{speed} {worst.evidence}{more}",
            _ADVICE,
            "gpu" if run.gpu_hosts else "cpu",
            first_hosts(run.usage.hosts),
            since,
            until,
            part=worst.file_system,
            explains=_explained(run, suffered),
        )


def _cost(one: Involvement) -> tuple[float, float]:
    return (1 - (one.speed or 0)) * (one.until - one.since), one.since


def _latency(one: Involvement) -> str:
    return (
        f"{title_of(one.file_system)} took {number(1e3 * one.latency)} ms for a {one.service} "
        f"request instead of {number(1e3 * one.usual_latency)} ms"
    )


def _within(run: Evidence, stretches: Stretches) -> Stretches:
    return common(stretches, [(run.usage.start, run.usage.last)])


def _covers(stretches: Stretches, finding: Finding) -> bool:
    if finding.since is None or finding.until is None:
        return False
    whole = [(finding.since, finding.until)]
    return length(common(stretches, whole)) >= _MOST_OF * length(whole)


def _explained(run: Evidence, suffered: list[Involvement]) -> tuple[str, ...]:
    """A stall that outlasts the slowdown is still the job's own, and so is low use outside it."""
    slow = _within(run, united((one.since, one.until) for one in suffered))
    near = united((one.since - one.blur, one.until + one.blur) for one in suffered)
    codes = {f.code for f in run.found if f.code in ("stall", "straggler") and _covers(near, f)}
    if length(slow) >= _MOST_OF * run.seconds:
        codes |= {finding.code for finding in run.found if finding.code in _OF_LOW_USE}
    elif run.worked_outside(near):
        codes |= {finding.code for finding in run.found if finding.code == "low_cpu"}
    if length(slow) >= 0.2 * run.seconds:
        codes |= {finding.code for finding in run.found if finding.code == "timeout"}
    return tuple(sorted(codes))


def _file_system_of(event: Event) -> str:
    for name in event.part, *event.aliases:
        kind, _, rest = name.partition(":")
        if kind in ("file_system", "server"):
            return f"{LUSTRE if kind == 'file_system' else NFS}:{rest}"
    return ""


def _unanswered(run: Evidence) -> Iterator[Finding]:
    """With no answers there is no latency to measure, but the kernel logs the server's silence."""
    used = {use.file_system for use in run.circumstances.uses}
    lost = [e for e in run.circumstances.events if e.kind == "server_lost"]
    for stall in (finding for finding in run.found if finding.code == "stall"):
        for name in sorted(used & {*map(_file_system_of, lost)}):
            own = [event for event in lost if _file_system_of(event) == name]
            silent = united((e.time - _TIMEOUT_SLACK, e.ended or run.usage.last) for e in own)
            if _covers(silent, stall):
                yield Finding(
                    "storage_contention",
                    Severity.WARNING,
                    "The job waited for a file server that did not answer",
                    f"From {moment(own[0].time)}, {own[0].host} had no answer from "
                    f"{title_of(name)}. {stall.evidence}",
                    _ADVICE,
                    stall.signal,
                    first_hosts(event.host for event in own),
                    stall.since,
                    stall.until,
                    part=name,
                    explains=("stall",),
                )
                return


class StorageOverload(FindingRule[Settings]):
    """The job's load made a file system slow for others."""

    rank = 920
    blames = False  # even a young job is told, since the harm is to others

    def findings(self, run: Evidence) -> Iterator[Finding]:
        if caused := [one for one in run.circumstances.involvements if one.is_aggressor]:
            worst = max(caused, key=lambda one: (one.victim_count, _cost(one)))
            more = f" There were {len(caused):,} such times." * (len(caused) > 1)
            yield Finding(
                "storage_overload",
                Severity.WARNING,
                "The job slowed a file system for others",
                f"For {duration(worst.until - worst.since)} from {moment(worst.since)} its load "
                f"was {worst.load}. Meanwhile {_latency(worst)}, which held up "
                f"{counted(worst.victim_count, 'other job')}.{more}",
                "Use fewer and larger files and requests, run fewer such tasks at once, or work "
                "on the node's own disk.",
                hosts=first_hosts(run.usage.hosts),
                since=worst.since,
                until=worst.until,
                part=worst.file_system,
            )
