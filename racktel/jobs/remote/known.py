"""The questions that the cluster tier answers."""

from typing import Any

from racktel.jobs.remote import ending, events, nodes, opting_out, reading, storage, totals
from racktel.jobs.remote.question import Question

_ALL: tuple[type[Question[Any]], ...] = (
    ending.WhichJobEnded,
    events.WhichEvents,
    nodes.WhichNodes,
    opting_out.OptOut,
    totals.TotalsOf,
    reading.JobsByKey,
    reading.ShowJob,
    reading.TimelinesOf,
    reading.WhichJobs,
    storage.WhoLoadsStorage,
)
QUESTIONS = {kind.name: kind for kind in _ALL}
