"""The CPU time that jobs used between the last reading of their cgroups and their removal."""

from racktel.jobs.node.look import Look
from racktel.jobs.node.tracked import TrackedJob

_NOISE_SECONDS = 0.01
_LEAST_PACE = 0.01  # of its CPUs: a job that was idle may have woken to finish
LONG_UNSEEN_SECONDS = 120


def may_hold_others(jobs: list[TrackedJob], look: Look, was_away: bool) -> bool:
    """Whether a cgroup of none of those `jobs` may have come and gone since the last look.

    Prologs do not rule that out, since one can be lost.
    """
    own = {name for job in jobs for name in (job.id, job.cgroup)}
    return was_away or look.is_blind or bool(look.unread - own)


def share_out(
    rest: float, jobs: list[TrackedJob], since: float, look: Look, was_away: bool = False
) -> None:
    """`rest` is what the parent cgroup gained beyond all that its remaining children did.

    If the collector `was_away`, however briefly, a part may be that of jobs which it never saw.
    """
    if rest <= _NOISE_SECONDS:
        return
    ends = [min(job.latest_end or job.end or look.time, look.time) for job in jobs]
    spans = [max(end - max(since, job.start), 1e-3) for job, end in zip(jobs, ends, strict=True)]
    room = [_room(job, span, look) for job, span in zip(jobs, spans, strict=True)]
    was_away |= look.time - since > LONG_UNSEEN_SECONDS
    if was_away:
        rest = min(rest, sum(room))
    weights = [
        max(job.pace[0] * span, _LEAST_PACE * most)
        if job.pace and job.pace[1] >= span / 2
        else most
        for job, span, most in zip(jobs, spans, room, strict=True)
    ]
    for job, part, most in zip(jobs, _divide(rest, weights, room), room, strict=True):
        if job.latest_end and job.latest_end - since > LONG_UNSEEN_SECONDS:
            continue  # its total must go with the end that it is reported with
        job.counted, job.total_cpu = True, job.total_cpu + part
        if len(jobs) > 1 or was_away:
            fits = rest <= sum(room) + _NOISE_SECONDS  # unconfined jobs can use more than theirs
            low, high = (max(rest - sum(room) + most, 0), min(most, rest)) if fits else (0, rest)
            low = 0 if was_away else low
            job.estimated_cpu += round(max(part - low, high - part, 0), 3)


def _room(job: TrackedJob, seconds: float, look: Look) -> float:
    """What its CPUs can have done, beyond what a cgroup that it has got since has counted."""
    counted = job.cgroup_cpu if job.inode else 0.0
    return max((job.facts.cpus or job.cpus or look.cpus or 1) * seconds - counted, 1e-3)


def _divide(amount: float, weights: list[float], room: list[float]) -> list[float]:
    """In proportion to `weights`, and within `room` unless the amount exceeds all of it."""
    if amount >= sum(room):
        return [amount * most / sum(room) for most in room]
    parts, weight_left = [0.0] * len(room), sum(weights)
    for index in sorted(range(len(room)), key=lambda index: room[index] / weights[index]):
        weight = weights[index]
        parts[index] = min(amount * weight / max(weight_left, weight), room[index])
        amount, weight_left = amount - parts[index], weight_left - weight
    return parts


def take_from_node(job: TrackedJob, since: float, look: Look, is_mixed: bool = False) -> None:
    """With no parent cgroup to ask, the node's CPU time does for a job that was alone."""
    node_cpu = look.cpu if job.node_cpu_end is None else job.node_cpu_end
    if job.counted and job.node_cpu_mark is not None and node_cpu is not None:
        most = (job.cpus or look.cpus) * ((job.end or look.time) - since)
        part = max(min(node_cpu - job.node_cpu_mark, most), 0)
        job.total_cpu += part
        if is_mixed and job.node_cpu_end is None:  # no epilog has told its part from a successor's
            job.estimated_cpu += round(part, 3)


def doubt_the_nodes_count(job: TrackedJob, look: Look) -> None:
    """For a job that is first seen long after its prolog: its cgroup may have come and gone."""
    if not (job.counted or job.cgroup or job.node_cpu_start is None or look.cpu is None):
        job.estimated_cpu += round(max(look.cpu - job.node_cpu_start, 0), 3)
