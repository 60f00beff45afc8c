"""A run's I/O as storage servers counted it, which is its own whoever shared its nodes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from racktel.jobs.analysis.contention.use import UseRow
from racktel.jobs.analysis.curves import Curve, summed
from racktel.jobs.analysis.points import counter_curve, points_of
from racktel.jobs.analysis.runs import Run
from racktel.jobs.analysis.usage import Usage
from racktel.jobs.file_systems import LUSTRE
from racktel.jobs.tracks import ANY_UID, Stay, Track

# Servers are polled seldom, have their own clocks, and get a job's last writes after its end.
_REACH = 3900.0
_IN_PLACE_OF = {"lustre_served_read": "lustre_read", "lustre_served_write": "lustre_write"}


class ServedCurve(NamedTuple):
    quantity: str
    file_system: str
    server: str
    uid: str
    curve: Curve


class WatchedTargets(NamedTuple):
    """The shares of a file system's targets whose counts were read."""

    data: float = 1.0
    metadata: float = 1.0
    are_all_known: bool = True  # only a metadata server lists them


def served_curves(
    tracks: Iterable[tuple[str, str, Track]], run: Run, runs: Sequence[Run]
) -> list[ServedCurve]:
    """`runs` are all of that id: servers know only the id."""
    start, end = run.span
    starts = [other.span[0] for other in runs if other.cluster == run.cluster]
    since = start if min(starts) < start else start - _REACH
    until = min([end + _REACH, *(later for later in starts if later > start)])
    found = []
    for server, uid, track in tracks:
        for channel, points in points_of(track, -np.inf, np.inf).items():
            first, last = float(points.times[0]), float(points.times[-1])
            whole = counter_curve(channel, points, Stay(first, None, last, np.inf), [])
            if whole and (own := _within(whole, since, until, start, end)):
                file_system = f"{LUSTRE}:{channel.member.partition('/')[0]}"
                found.append(ServedCurve(channel.quantity, file_system, server, uid, own))
    return found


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


def add_served(
    usage: Usage, served: Sequence[ServedCurve], watched: WatchedTargets, owner: int | None
) -> None:
    """Only the owner's I/O counts, since any process can call itself by a job's id."""
    believed = ANY_UID, usage.facts.get("uid") if owner is None else str(owner)
    parts: dict[str, list[Curve]] = {}
    for quantity, file_system, server, uid, part in served:
        if uid in believed:
            parts.setdefault(quantity, []).append(part)
            row = UseRow.OWN_BYTES if quantity in _IN_PLACE_OF else UseRow.OWN_METADATA
            usage.file_systems.add_served(file_system, server, row, part)
    curves = {name: whole for name, own in parts.items() if (whole := summed(*own))}
    if both := summed(*(curves.get(name) for name in _IN_PLACE_OF)):
        curves["lustre_served"] = both
    if usage.shared:  # a client's counts are not the job's, so the servers' take their place
        curves |= {new: curves[old] for old, new in _IN_PLACE_OF.items() if old in curves}
    for name, curve in curves.items():
        is_metadata = name == "lustre_served_metadata"
        usage.add_whole(name, curve, watched.metadata if is_metadata else watched.data)
    if not watched.are_all_known:
        usage.estimated.update(curves)
