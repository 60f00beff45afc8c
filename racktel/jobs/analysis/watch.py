"""When a run had company on its node, and when nobody can say that it had none."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from racktel.jobs.analysis import attribution, unwatched
from racktel.jobs.analysis.attribution import Tenancy
from racktel.jobs.analysis.hearing import ByQuantity
from racktel.jobs.analysis.points import Points
from racktel.jobs.analysis.reporting import Reporting
from racktel.jobs.stretches import Stretches, united
from racktel.jobs.thinning import SHORTEST_INTERVAL
from racktel.jobs.tracks import SUSPENDED, Stay


class Watch(NamedTuple):
    company: Stretches
    # Another job may have passed in these: gaps in the reports, and the collector's absences.
    unheard: Stretches = ()
    absences: Stretches = ()
    maybe_over_from: float = np.inf  # if it ended in an absence
    away: Stretches = ()  # every absence, also where no other job can have passed


def watch_of(
    said: Points,
    as_sent: Points,
    points: ByQuantity,
    stay: Stay,
    neighbours: Sequence[Tenancy],
    reporting: Reporting,
    cpus: tuple[float, float],
) -> Watch:
    """Each report has `said` if there is company. `as_sent` has those after the run's end too.

    `cpus` are the job's and the node's, or 0.
    """
    gaps = unwatched.with_gaps(said, reporting)
    absences = _absences(said, as_sent, points, stay, neighbours, reporting)
    known = attribution.company(said, (), stay, neighbours, united(gaps, absences))
    counted, older_nodes_gaps = (
        _only(points, "job_company_time"),
        None if reporting.stated else gaps,
    )
    lost = attribution.unheard_company(said, counted, known, stay, neighbours, older_nodes_gaps)
    # After a hang, the report of the end can bear the time of a poll that was due before it.
    end = np.inf if stay.end is None else min(stay.end, said.times[-1]) - SHORTEST_INTERVAL
    last_gap, last_absence = ([s for s in own[-1:] if s[1] >= end] for own in (gaps, absences))
    has_epilog = any(channel.member == "epilog" for channel in points.get("job_ended", ()))
    own, every = cpus
    # Even a whole node can be given to a second job. Hooks or the id file would tell of that.
    is_sole = own >= every > 0 and (has_epilog or SUSPENDED.quantity not in points)
    return Watch(
        united(known, lost),
        gaps if own < every else () if has_epilog else last_gap,
        unwatched.with_polls_around(last_absence if is_sole else absences),
        last_absence[0][0] if last_absence else np.inf,
        absences,
    )


def _absences(
    said: Points,
    as_sent: Points,
    points: ByQuantity,
    stay: Stay,
    neighbours: Sequence[Tenancy],
    reporting: Reporting,
) -> Stretches:
    if counted := _only(points, "job_unwatched_time"):
        return unwatched.counted_absences(counted, said, stay)
    reports = as_sent if stay.overdue else said
    if reporting.stated or reporting.late_buckets:
        return ()
    if not (beat := unwatched.beat_of(reports, reporting)):
        return ()
    begins, calls = (one.since for one in neighbours), points.get("lustre_metadata", {}).values()
    found = united(
        unwatched.off_the_beat(reports, beat),
        unwatched.unseen_handover(said, stay, begins, calls),
        unwatched.hang_at_the_end(reports, stay),
    )
    return [(since, until) for since, until in found if since < stay.finish]


def _only(points: ByQuantity, quantity: str) -> Points | None:
    return next(iter(points.get(quantity, {}).values()), None)
