"""Takes from a host's points those that are not the job's, or that cannot be true."""

from collections.abc import Mapping

import numpy as np

from racktel.jobs.analysis.hearing import ByQuantity
from racktel.jobs.analysis.points import Points
from racktel.jobs.signals.compute import fills_its_node
from racktel.jobs.thinning import HANDOVER, SHORTEST_INTERVAL
from racktel.jobs.tracks import COMPANY, END_SLACK, SUSPENDED, Channel, Stay

MOST_CPUS = 8192  # that Linux can run
_SAME_MEMORY = 0.02
_CPU_SLACK = 1.05
_NEARLY_ALL = 0.9

_Sifted = dict[str, dict[Channel, Points]]


def last_of(points: ByQuantity, quantity: str) -> float | None:
    """Of something that does not vary, such as a limit. Of several members, the largest."""
    return max((float(one.values[-1]) for one in points.get(quantity, {}).values()), default=None)


def was_over_when_seen(points: ByQuantity, stay: Stay) -> bool:
    """An older node that missed all of a job's work takes it for one with no cgroup."""
    counts = [*points.get("job_cpu", {}).values()]
    if "job_interval" in points or not (counts and stay.began and stay.end):
        return False
    times, used, *_ = counts[0]
    return bool(times[0] > stay.start + HANDOVER and used[0] > _NEARLY_ALL * used[-1])


def drop_later_absences(points: _Sifted, stay: Stay, as_sent: Mapping[Channel, Points]) -> None:
    """A node that missed the end may begin to count them long after it."""
    reports = as_sent[COMPANY].times if COMPANY in as_sent else np.empty(0)
    for channel in points.get("job_unwatched_time", {}):
        if ((reports > stay.finish) & (reports < as_sent[channel].times[0])).any():
            del points["job_unwatched_time"]


def drop_node_memory(points: _Sifted, given: float | None, was_over: bool) -> None:
    """A job with no cgroup is reported with its node's, also after an end that went unseen."""
    own, of_the_node = _highest(points, "job_memory"), _highest(points, "node_memory")
    has_cgroup = SUSPENDED.quantity in points
    if was_over or ("job_cpu_doubt" in points and not (own or has_cgroup)):
        for name in "node_memory", "node_memory_total":  # its cgroup may have gone unread
            points.pop(name, None)
    # A node of the first release does not say whether there is a cgroup.
    is_alike = own and abs(own - of_the_node) <= _SAME_MEMORY * own
    if not has_cgroup and ("job_interval" in points or is_alike):
        total = last_of(points, "node_memory_total") or last_of(points, "job_memory_limit")
        if not own or was_over or not fills_its_node(given, total):
            points.pop("job_memory", None)
            points.pop("job_memory_peak", None)


def drop_impossible_cpu(points: _Sifted, stay: Stay, given: float | None) -> None:
    """More than all the node's CPUs can do, as from a hook that read another /proc."""
    if stay.began and SUSPENDED.quantity not in points and (used := last_of(points, "job_cpu")):
        # CPUs may go offline, and a container may show only some. A foreign count is one
        # leap, so a pace that was seen twice is true.
        times, values, *_ = next(iter(points["job_cpu"].values()))
        paces = np.sort(np.diff(values) / np.maximum(np.diff(times), SHORTEST_INTERVAL))
        cpus = _highest(points, "node_cpus") or MOST_CPUS
        cpus = max(cpus, given or 0, last_of(points, "job_cpus") or 0, *paces[-2:-1])
        seconds = max(stay.finish, stay.last, last_of(points, "job_latest_end") or 0) - stay.start
        if used > _CPU_SLACK * cpus * (seconds + END_SLACK):
            del points["job_cpu"]


def _highest(points: ByQuantity, quantity: str) -> float:
    return max((float(one.values.max()) for one in points.get(quantity, {}).values()), default=0)
