"""When a node was not watching, so that another job may have come and gone unseen."""

from collections.abc import Iterable

import numpy as np

from racktel.jobs.analysis.curves import Curve
from racktel.jobs.analysis.gaps import gaps_in
from racktel.jobs.analysis.points import Points
from racktel.jobs.analysis.reporting import Reporting
from racktel.jobs.analysis.steps import Steps
from racktel.jobs.analysis.timers import has_too_few_polls, step_among_hooks
from racktel.jobs.intervals import ALIKE, OLDER_NODE
from racktel.jobs.pauses import GRAIN
from racktel.jobs.stretches import Floats, Stretches, common, length, overlaps, united, where
from racktel.jobs.thinning import HANDOVER, SHORTEST_INTERVAL
from racktel.jobs.tracks import END_SLACK, Stay

_PROMPT = 1.5  # seconds, within which a node that is watching notices a begin or an end
_LEAP, _STORMY = 10, 1000  # times the mean so far, and calls a second
_SAME_POLL = 1e-3
_SLACK, _NOTICEABLE = 0.8, 0.02  # of a job's usual pace, and of all its work


def with_gaps(reports: Points, reporting: Reporting) -> Stretches:
    """The whole steps, since thinning has lost where in them a gap lay."""
    gaps = united(gaps_in(reports, reporting).stretches)
    return where(overlaps(gaps, reports.times) > 0, reports.times)


def counted_absences(counted: Points, reports: Points, stay: Stay) -> Stretches:
    """From the node's running total of them, which falls if the collector has lost its state."""
    times, rises = rises_of(counted, reports, stay)
    return where(rises != 0, times)


def rises_of(counted: Points, reports: Points, stay: Stay) -> tuple[Floats, Floats]:
    """Edges, and the rises between them, of a total that is sent only once it is above zero."""
    before = reports.times[reports.times < counted.times[0]].max(initial=stay.start)
    return np.append(before, counted.times), np.diff(counted.values, prepend=0)


def beat_of(reports: Points, reporting: Reporting) -> float:
    """An older node's interval, or its likely one. 0 for a sender that polls in another way."""
    if has_too_few_polls(reports.times):
        return reporting.interval or OLDER_NODE.shipped
    return step_among_hooks(reports.times)


def off_the_beat(reports: Points, step: float) -> Stretches:
    """An older node counts no absences, but it reports at once when it is back."""
    times = reports.times
    steps = Steps.of(times, reports.longest, reports.pauses)
    if steps.is_thinned:  # only every so many turns may have been kept
        step = min(step, float(np.median(steps.pauses.listed())))
    places, counts, _ = steps.pauses
    lengths, due = steps.pauses.lengths, steps.slower_turns(step)[places]
    exact = GRAIN if steps.is_thinned else _SAME_POLL
    if (due > step).any() and (abs(lengths - step) > exact).all():
        return ()  # it keeps to another timer, which that step merely divides
    is_odd = abs(lengths - due) > np.where(due > step, ALIKE * due + exact, exact)
    # The job's own begin and end each bring several reports, and cut one pause short.
    ends = np.add(times[:-1] <= times[0] + HANDOVER, times[1:] >= times[-1] - HANDOVER, dtype=int)
    is_odd &= (lengths > HANDOVER) | (ends[places] == 0)
    is_late = steps.sums(is_odd & (lengths > due)) > 0
    return where(is_late | (steps.sums(counts * is_odd) > ends), times)


def unseen_handover(
    reports: Points, stay: Stay, begins: Iterable[float], calls: Iterable[Points]
) -> Stretches:
    """An older node's last step, if it may hold a successor's work: its return looks like an end.

    That shows in a late last report, in other jobs' `begins`, or in `calls` that leap only there.
    """
    times = reports.times
    place = int(times.searchsorted(stay.finish - SHORTEST_INTERVAL))
    if stay.end is None or not place:
        return ()
    since, until = times.item(place - 1), times.item(place) if place < len(times) else stay.last
    if stay.overdue:  # no report was due at that end
        until = min(until, stay.end + END_SLACK)
    is_late = any(
        since < one < until - _PROMPT for one in (*[stay.end] * (not stay.overdue), *begins)
    )
    return [(since, until)] if is_late or any(_leaps(one, since) for one in calls) else ()


def hang_at_the_end(reports: Points, stay: Stay) -> Stretches:
    """An older node that wakes gives its overdue poll the time that it was due."""
    before = reports.times[reports.times < stay.end_reported - _SAME_POLL].max(initial=stay.start)
    return [(float(before), stay.last)] if stay.hung_at_the_end else ()


def slack_absences(cpu: Curve, absences: Stretches) -> Stretches:
    """Those in which a job did so little that it may have been suspended, or already over."""
    parts = common(absences, cpu.extent)
    used = [float(np.ptp(np.interp(part, cpu.times, cpu.totals))) for part in parts]
    if (watched := cpu.span - length(parts)) <= SHORTEST_INTERVAL:
        return ()
    pace = (cpu.total - sum(used)) / watched
    return [
        (since, until)
        for (since, until), own in zip(parts, used, strict=True)
        if own < _SLACK * pace * (until - since)
        if pace * (until - since) - own > _NOTICEABLE * pace * cpu.span
    ]


def uncounted_end(cpu: Curve) -> Stretches:
    """An older node may lose what a job used after its last poll. Then the total stands still."""
    rose = np.flatnonzero(np.diff(cpu.totals) > 0)
    if not (len(rose) and (step := step_among_hooks(cpu.times))):
        return ()
    since, until = cpu.times.item(rose[-1] + 1), cpu.times.item(-1)
    return [(since, until)] if since % step == 0 and 0 < until - since <= step + END_SLACK else ()


def with_polls_around(absences: Stretches) -> Stretches:
    """A poll bears the time that it was due, though a hang may come between its sources' reads."""
    return united((since - _SAME_POLL, until + _SAME_POLL) for since, until in absences)


def _leaps(calls: Points, since: float) -> bool:
    times, values = calls.times, calls.values
    last = max(int(times.searchsorted(since + SHORTEST_INTERVAL)) - 1, 0)
    if last == len(times) - 1:
        return False
    usual = (values[last] - values[0]) / max(times[last] - times[0], SHORTEST_INTERVAL)
    rate = (values[-1] - values[last]) / (times[-1] - times[last])
    return bool(rate > max(_LEAP * usual, _STORMY))
