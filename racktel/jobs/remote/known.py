"""The questions that the cluster tier answers."""

from typing import Any

from racktel.jobs.remote import events, reading
from racktel.jobs.remote.question import Question

_ALL: tuple[type[Question[Any]], ...] = (
    events.WhichEvents,
    reading.JobsByKey,
    reading.ShowJob,
    reading.TimelinesOf,
    reading.WhichJobs,
)
QUESTIONS = {kind.name: kind for kind in _ALL}
