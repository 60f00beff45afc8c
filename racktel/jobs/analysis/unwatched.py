"""When a node was not watching, so that another job may have come and gone unseen."""

import numpy as np

from racktel.jobs.analysis.gaps import gaps_in
from racktel.jobs.analysis.points import Points
from racktel.jobs.analysis.reporting import Reporting
from racktel.jobs.analysis.steps import Steps
from racktel.jobs.analysis.timers import step_among_hooks
from racktel.jobs.intervals import ALIKE
from racktel.jobs.stretches import Floats, Stretches, overlaps, united, where
from racktel.jobs.thinning import HANDOVER
from racktel.jobs.tracks import Stay


def with_gaps(reports: Points, reporting: Reporting) -> Stretches:
    """The whole steps, since thinning has lost where in them a gap lay."""
    gaps = united(gaps_in(reports, reporting).stretches)
    return where(overlaps(gaps, reports.times) > 0, reports.times)


def absences(
    reports: Points, counted: Points | None, stay: Stay, reporting: Reporting
) -> Stretches:
    """Also those too short for a gap. `counted` is the node's running total of them."""
    if counted:
        times, rises = rises_of(counted, reports, stay)
        return where(rises != 0, times)  # it falls if the collector has lost its state
    if reporting.stated or reporting.late_buckets:
        return ()
    return _off_the_beat(reports)


def rises_of(counted: Points, reports: Points, stay: Stay) -> tuple[Floats, Floats]:
    """Edges, and the rises between them, of a total that is sent only once it is above zero."""
    before = reports.times[reports.times < counted.times[0]].max(initial=stay.start)
    return np.append(before, counted.times), np.diff(counted.values, prepend=0)


def _off_the_beat(reports: Points) -> Stretches:
    """An older node counts no absences, but it reports at once when it is back."""
    if not (step := step_among_hooks(reports.times)):
        return ()
    steps = Steps.of(reports.times, reports.longest, reports.pauses)
    # Thinning may have kept only every so many turns.
    step = min(step, float(np.median(steps.pauses.listed()))) if steps.is_thinned else step
    lengths, due = steps.pauses.lengths, steps.slower_turns(step)[steps.pauses.places]
    is_odd = (lengths > HANDOVER) & ~np.isclose(lengths, due, ALIKE)
    too_short = steps.sums(steps.pauses.counts * (is_odd & (lengths < due)))
    # The job's own begin and end each cut one pause short.
    np.subtract.at(too_short, reports.times.searchsorted(_inner_ends(reports.times)) - 1, 1)
    return where((too_short > 0) | (steps.sums(is_odd & (lengths > due)) > 0), reports.times)


def _inner_ends(times: Floats) -> tuple[float, float]:
    """Past the several reports that a begin or an end can bring."""
    slack = min(HANDOVER, (times.item(-1) - times.item(0)) / 2)
    return times.item(0) + slack, times.item(-1) - slack
