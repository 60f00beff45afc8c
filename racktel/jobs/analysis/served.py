"""A run's I/O as storage servers counted it, which is its own whoever shared its nodes."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from racktel.jobs.analysis.curves import Curve, summed
from racktel.jobs.analysis.points import counter_curve, points_of
from racktel.jobs.analysis.runs import Run
from racktel.jobs.analysis.usage import Usage
from racktel.jobs.tracks import Stay, Track

# Servers are polled seldom, have their own clocks, and get a job's last writes after its end.
_REACH = 3900.0
_IN_PLACE_OF = {"lustre_served_read": "lustre_read", "lustre_served_write": "lustre_write"}


def served_curves(tracks: Iterable[Track], run: Run, runs: Sequence[Run]) -> dict[str, Curve]:
    """By quantity, over all servers. `runs` are all of that id: servers know only the id."""
    start, end = run.span
    starts = [other.span[0] for other in runs if other.cluster == run.cluster]
    since = start if min(starts) < start else start - _REACH
    until = min([end + _REACH, *(later for later in starts if later > start)])
    found: dict[str, list[Curve]] = {}
    for track in tracks:
        for channel, points in points_of(track, -np.inf, np.inf).items():
            first, last = float(points.times[0]), float(points.times[-1])
            whole = counter_curve(channel, points, Stay(first, None, last, np.inf), [])
            if whole and (own := _within(whole, since, until, start, end)):
                found.setdefault(channel.quantity, []).append(own)
    return {name: curve for name, curves in found.items() if (curve := summed(*curves))}


def _within(curve: Curve, since: float, until: float, start: float, end: float) -> Curve | None:
    """What it counted from `since` to `until`, drawn into the time from `start` to `end`."""
    times, totals = curve.times, curve.totals
    if not (inside := (times > since) & (times <= until)).any():
        return None
    before = totals[max(int(inside.argmax()) - 1, 0)]
    during = inside & (times > start) & (times < end)
    totals = np.concatenate(([before], totals[during], totals[inside][-1:])) - before
    times = np.concatenate(([start], times[during], [max(end, start + 1e-3)]))
    return Curve(times, totals, totals, True)


def add_served(usage: Usage, curves: Mapping[str, Curve]) -> None:
    """On a shared node a client's counts are not the job's, so the servers' take their place."""
    for name, curve in curves.items():
        usage.add_whole(name, curve)
        if usage.shared and name in _IN_PLACE_OF:
            usage.add_whole(_IN_PLACE_OF[name], curve)
    if both := summed(*(curves.get(name) for name in _IN_PLACE_OF)):
        usage.add_whole("lustre_served", both)
