"""When a host reported on a run, and when it was away."""

from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise

import numpy as np

from racktel.jobs.analysis.attribution import Surroundings
from racktel.jobs.analysis.gaps import node_gaps
from racktel.jobs.analysis.points import Points, level_curve, until_the_end
from racktel.jobs.analysis.reporting import (
    UNSTATED,
    Reporting,
    likely_reporting,
    longest_kept,
    reporting_of,
)
from racktel.jobs.analysis.steps import ThinnedGaps, longest_pauses
from racktel.jobs.catalog import QUANTITIES
from racktel.jobs.intervals import OLDER_NODE, TACC_STATS, IntervalSettings
from racktel.jobs.signals.declaration import Sampling, Whose
from racktel.jobs.stretches import Stretches, outside, united
from racktel.jobs.thinning import HANDOVER, SHORTEST_INTERVAL
from racktel.jobs.tracks import END_SLACK, Channel, Stay

_HEARTBEATS = ("job_company", "job_cpu", "cpu_user", "job_memory", "busy_share")
_METERS = {
    name
    for name, quantity in QUANTITIES.items()
    if quantity.whose is Whose.APPORTIONED and quantity.sampling is Sampling.COUNTER
}

ByQuantity = Mapping[str, Mapping[Channel, Points]]


def host_reporting(
    points: ByQuantity,
    said_company: Points | None,
    stay: Stay,
    around: Surroundings,
    site: IntervalSettings,
) -> Reporting:
    """By the interval that the host states, or else by the likely one."""
    for intervals in points.get("job_interval", {}).values():
        if "cpu_user" not in points or said_company:  # TACC Stats' is only a guess
            return reporting_of(said_company, stay, intervals, site.passed_on or 0.0)
    changes = [time for one in around.neighbours for time in (one.since, one.until)]
    if not (reports := _reports(points)):
        return UNSTATED
    kind, stated = OLDER_NODE, site.older_nodes
    if _heartbeat(points) == "cpu_user":
        kind, stated = TACC_STATS, site.tacc_stats
    earlier = max(map(longest_kept, points.get("job_interval", {}).values()), default=None)
    return likely_reporting(reports, stay, kind, changes, stated, earlier)


def _heartbeat(points: ByQuantity) -> str:
    """A quantity that is in each of the node's reports; empty if it has none."""
    return next((name for name in _HEARTBEATS if name in points), "")


def _reports(points: ByQuantity) -> Points | None:
    channels = points.get(_heartbeat(points), {})
    return max(channels.values(), key=lambda one: len(one.times), default=None)


class Hearing:
    def __init__(
        self,
        stay: Stay,
        points: ByQuantity,
        as_sent: Mapping[Channel, Points],
        step_ends: list[float],
        next_job: float,
        reporting: Reporting,
    ) -> None:
        """`points` are whole sums up to the stay's end. `as_sent` has their pieces, and more."""
        self._stay, self._points, self._as_sent = stay, points, as_sent
        self._step_ends, self._next_job = step_ends, next_job
        self._reporting = reporting

    @cached_property
    def heard(self) -> Stretches:
        """When the node reported on the run at all."""
        names = [name] if (name := _heartbeat(self._points)) else self._points
        every = [points for name in names for points in self._points[name].values()]
        is_by_the_host = self._points.keys().isdisjoint(_HEARTBEATS[:-1])
        # A piece of a reading gives no figure, but shows that the node was there.
        every += [
            until_the_end(channel, points, self._stay, self._next_job)
            for channel, points in self._as_sent.items()
            if channel.terms and channel.quantity == "busy_share" and is_by_the_host
        ]
        placed = self._reporting._replace(true_times_only=True)  # or a sum would seem one silence
        found = (level_curve(points, self._stay, False, placed) for points in every)
        heard = united(*(curve.sampled for curve in found if curve))
        # Between two steps a job may have no cgroup, and then there is nothing to report.
        between = [
            (before[1], after[0])
            for before, after in pairwise(heard)
            if any(before[0] <= end <= before[1] + HANDOVER for end in self._step_ends)
            if not self._was_away(before[1], after[0])
        ]
        longest = self.thinned_gaps.outages.stretches(longest_only=True)
        return outside(united(heard, between), longest)

    @cached_property
    def reported(self) -> Stretches:
        """`heard`, less the outages of which thinning has left only the sum."""
        late = self._reporting.late_buckets
        return outside(self.heard, late.likely if late else self.thinned_gaps.outages.stretches())

    @cached_property
    def thinned_gaps(self) -> ThinnedGaps:
        name = _heartbeat(self._points)
        every = [points for channel, points in self._as_sent.items() if channel.quantity == name]
        is_tacc_stats = name == "cpu_user"
        if len(every) != 1 and not is_tacc_stats:  # pieces of a sum have gaps of their own
            return ThinnedGaps()
        fullest = max(every, key=lambda points: len(points.times))
        if fullest.longest is None:
            return ThinnedGaps()
        return node_gaps(fullest, self._stay, self._step_ends, self._reporting, is_tacc_stats)

    @cached_property
    def unmetered_end(self) -> float:
        """The seconds before its end for which energy is shared out from a much later reading."""
        end, seconds = self._stay.finish, 0.0
        for channel, points in self._as_sent.items():
            if channel.quantity in _METERS:
                after = int(points.times.searchsorted(end - SHORTEST_INTERVAL))
                if 0 < after < len(points.times) and points.times[after] > end + END_SLACK:
                    seconds = max(seconds, end - float(points.times[after - 1]))
        return seconds

    @property
    def unwatched_begin(self) -> float:
        """A node that states its interval reports each begin at once, unless it is away."""
        reports = _reports(self._points) if "job_interval" in self._points else None
        return max(reports.times.item(0) - self._stay.start, 0.0) if reports else 0.0

    @property
    def lone_reports(self) -> list[float]:
        """The times of those that have a gap on either side."""
        if not (reports := _reports(self._points)):
            return []
        edges, times = np.ravel(self.heard), reports.times
        is_lone = (edges.searchsorted(times) % 2 == 0) & ~np.isin(times, edges)
        return [*map(float, times[is_lone])]

    def _was_away(self, since: float, until: float) -> bool:
        """Whether the collector was, by its own count, for long enough to make a gap."""
        ends, least = (since, until + SHORTEST_INTERVAL), longest_pauses(self._reporting.interval)
        return any(
            np.ptp(np.interp(ends, times, values, left=0)) > least
            for times, values, *_ in self._points.get("job_unwatched_time", {}).values()
        )
