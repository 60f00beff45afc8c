"""When a run had a node to itself, when it was suspended, and what part of the node was its."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from racktel.jobs.analysis.curves import Curve
from racktel.jobs.analysis.points import Points
from racktel.jobs.analysis.unwatched import rises_of
from racktel.jobs.stretches import (
    Floats,
    Stretches,
    common,
    length,
    outside,
    overlaps,
    united,
    where,
)
from racktel.jobs.thinning import HANDOVER, SHORTEST_INTERVAL
from racktel.jobs.tracks import Stay, Track

_FROZEN_CORES = 0.02


class Tenancy(NamedTuple):
    """A stretch in which a run was at work on a host, by that host's clock."""

    since: float
    until: float
    cpus: float | None
    reported_until: float  # later than `until` if the node did not learn of the end


class Surroundings(NamedTuple):
    """What else is known about a host during a run."""

    neighbours: Sequence[Tenancy] = ()
    # Its readings that bore no job's id, since it had several.
    node_tracks: Callable[[], Sequence[Track]] = tuple


def flagged(points: Points, stay: Stay) -> Stretches:
    """When a state held. It is sampled at each change, so each sample speaks until the next.

    A node's last report says whether the job ever had company, and so it speaks for no time.
    """
    times, values, extras, longest, *_ = points
    holds = values[:-1] > 0
    if extras is not None and longest is not None:
        holds |= (longest[1:] > 0) & (extras[1:] > 0)
    found = [*where(holds, times)]
    if values[0] > 0:
        found.append((stay.start, max(float(times[0]), stay.start + 1e-3)))
    if values[-1] > 0 and (stay.end is None or times[-1] < stay.end - HANDOVER):
        found.append((float(times[-1]), stay.finish))
    return united(found)


def as_of_the_moment(said: Points, end_reports: Floats) -> Points:
    """The report of a step's end, too, says whether the job ever had company. It is passed over."""
    values = said.values.copy()
    for place in np.flatnonzero(np.isin(said.times[1:-1], end_reports)):
        values[place + 1] = values[place]
    return said._replace(values=values)


def suspensions(state: Points, seconds: Points) -> Stretches:
    """From a counter of suspended time. The state tells at which end of an interval that lay."""
    times, lengths = seconds.times, np.diff(seconds.values)
    was_suspended = np.interp(times[:-1], state.times, state.values) > 0.5
    since = np.where(was_suspended, times[:-1], times[1:] - lengths)
    until = np.where(was_suspended, times[:-1] + lengths, times[1:])
    throughout = np.abs(lengths - np.diff(times)) < np.minimum(SHORTEST_INTERVAL, lengths)
    since, until = np.where(throughout, times[:-1], since), np.where(throughout, times[1:], until)
    return united(zip(since[lengths > 0].tolist(), until[lengths > 0].tolist(), strict=True))


def company(
    said: Points | None,
    hinted: Stretches,
    stay: Stay,
    neighbours: Sequence[Tenancy],
    gaps: Stretches = (),
) -> Stretches:
    """When the node had another job. `hinted` stands in where it does not say so at each sample."""
    if not (neighbours or hinted or (said and said.values.any())):
        return ()
    whole = [(stay.start, max(stay.finish, stay.start + 1e-3))]
    if said:
        claimed = flagged(said, stay)
        ends = (stay.start, float(said.times[0])), (float(said.times[-1]), stay.finish)
        unsure = united(gaps, ends, where(said.values[1:] > 0, said.times))
    else:
        claimed, unsure = hinted, whole
    there = united((one.since, one.until) for one in neighbours)
    ghosts = united((one.until, one.reported_until) for one in neighbours)
    found = [one for one in common(unsure, there) if one[1] - one[0] > HANDOVER]
    for stretch in claimed:
        found += common([stretch], there) if common([stretch], ghosts) else [stretch]
    return common(united(found), whole)


def unheard_company(
    said: Points,
    counted: Points | None,
    known: Stretches,
    stay: Stay,
    neighbours: Sequence[Tenancy],
    older_nodes_gaps: Stretches | None,
) -> Stretches:
    """Where another job may have come and gone, of whose stay all reports were lost.

    `counted` is the node's running total of the time with company.
    """
    if not (counted or said.values[-1] > 0):
        return ()
    there = common([(stay.start, stay.finish)], united(one[:2] for one in neighbours))
    reported = united(known, flagged(said, stay))
    if counted:
        times, rises = rises_of(counted, said, stay)
        ghosts = ((one.until, one.reported_until) for one in neighbours)
        unreported, unexplained = (
            where(rises > overlaps(one, times) + HANDOVER, times)
            for one in (reported, united(reported, there, ghosts))
        )
        found = united(common(unreported, there), unexplained)
    elif older_nodes_gaps is not None:
        # An older node says only that the job had some.
        untold = (one for one in there if not common([one], reported))
        found = united(older_nodes_gaps, (s for s in untold if s[1] - s[0] > HANDOVER))
        if not (found or reported or neighbours):
            found = [(stay.start, stay.finish)]
    else:
        return ()
    return common(found, [(stay.start, stay.finish)])


def fellow_tenants(shared: Stretches, stay: Stay, neighbours: Sequence[Tenancy]) -> Stretches:
    """When the node's power is divided. A job between two steps is no company, but has its part."""
    there = common([(stay.start, stay.finish)], united(one[:2] for one in neighbours))
    return united(shared, (one for one in outside(there, shared) if one[1] - one[0] > HANDOVER))


def touched(curve: Curve, stretches: Stretches) -> Stretches:
    """Those, and the rest of each interval of the curve that reaches into them."""
    slack = np.minimum(HANDOVER, 0.1 * np.diff(curve.times))
    return where(overlaps(stretches, curve.times) > slack, curve.times)


def shares(
    stay: Stay,
    cpus: float | None,
    shared: Stretches,
    paused: Stretches,
    neighbours: Sequence[Tenancy],
    otherwise: Callable[[Floats], Floats],
) -> tuple[Floats, Floats]:
    """Edges, and the run's part of the node between them: by CPUs, among the jobs at work.

    `otherwise` gives it for intervals where the node had company of which nothing is known.
    """
    there = [(one.since, one.until) for one in neighbours]
    moments = [stay.start, stay.finish, *(t for one in (*shared, *paused, *there) for t in one)]
    edges = np.unique(np.clip(moments, stay.start, stay.finish))
    half = np.diff(edges) / 2

    def held(amounts: Sequence[float]) -> Floats:
        """The sum in each interval, over the neighbours there."""
        steps = np.zeros(len(edges) + 1)
        places = edges.searchsorted(np.reshape(there, (-1, 2)))
        np.add.at(steps, places[:, 0], amounts)
        np.subtract.at(steps, places[:, 1], amounts)
        return steps.cumsum()[: len(half)]

    others = held([1.0] * len(there))
    parts = 1 / (1 + others)
    if cpus:
        unsized = held([float(not one.cpus) for one in neighbours])
        parts = np.where(unsized, parts, cpus / (cpus + held([n.cpus or 0 for n in neighbours])))
    known = united(there)
    if strangers := [stretch for stretch in shared if not common([stretch], known)]:
        parts = np.where(overlaps(strangers, edges) > half, otherwise(edges), parts)
    parts = np.where(overlaps(shared, edges) > half, parts, 1.0)
    return edges, np.where(overlaps(paused, edges) > half, np.nan, parts)


def mean_share(own: Tenancy, neighbours: Sequence[Tenancy]) -> float:
    """By accounting's times alone."""
    there = common([own[:2]], united(one[:2] for one in neighbours))
    if length(there) <= HANDOVER:
        return 1.0
    stay = Stay(own.since, own.until, own.until, own.until)
    edges, parts = shares(stay, own.cpus, there, (), neighbours, np.diff)
    return float(np.average(parts, weights=np.diff(edges)))


def frozen(cpu: Curve, seconds: float) -> Stretches:
    """Where a suspension of that length fell, for nodes that do not report one."""
    still = where(np.diff(cpu.totals) < _FROZEN_CORES * np.diff(cpu.times), cpu.times)
    step = float(np.median(np.diff(cpu.times)))
    found: list[tuple[float, float]] = []
    for since, until in sorted(still, key=lambda one: (abs(one[1] - one[0] - seconds), one)):
        if (left := seconds - length(found)) < step / 2:
            break
        # It began and ended somewhere in the intervals around.
        rest = min(left - (until - since), 2 * step)
        found.append((since - rest / 2, until + rest / 2) if rest > 0 else (since, since + left))
    return common(united(found), cpu.extent)
