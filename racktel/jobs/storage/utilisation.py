"""What the scheduler had to give in each row of a report."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

import sqlalchemy as sa

from racktel.jobs.model import WELL_COVERED, JobFilter
from racktel.jobs.storage import capacity
from racktel.jobs.totals import PERIODS

Place: TypeAlias = tuple[int, str, str]  # a period's place, a cluster, and a queue or ""


def recorded_clusters(connection: sa.Connection, filter: JobFilter, by: Sequence[str]) -> list[str]:
    """Empty unless each row holds all jobs of its queues: only then is it a share of their time."""
    others = replace(filter, since=None, until=None, cluster="", queue="")
    if others != JobFilter() or not {"cluster", "queue", *PERIODS}.issuperset(by):
        return []
    return [name for name in capacity.clusters(connection) if filter.cluster.lower() in ("", name)]


class Supply:
    """Core and GPU hours by place, where readings cover nearly all of the period up to now."""

    def __init__(
        self,
        connection: sa.Connection,
        filter: JobFilter,
        clusters: Sequence[str],
        edges: Sequence[float],
        now: float,
        by_queue: bool,
    ) -> None:
        self._clusters, self._of_queues = clusters, by_queue or bool(filter.queue)
        self.hours: dict[Place, tuple[float, float] | None] = {}
        for place, seen in capacity.available(connection, edges, self._of_queues).items():
            period, cluster, queue = place
            if cluster in clusters and filter.queue in ("", queue):
                seconds = min(edges[period + 1], now) - edges[period]
                scale = seconds / seen.seconds / 3600
                is_known = seconds > 0 and seen.seconds >= WELL_COVERED * seconds
                hours = seen.cpu_seconds * scale, seen.gpu_seconds * scale
                self.hours[place] = hours if is_known else None

    def place_of(self, period: int, cluster: str, queue: str) -> Place:
        """Of jobs. Those that name no cluster belong to the only one, if there is only one."""
        only = self._clusters[0] if len(self._clusters) == 1 else ""
        return period, cluster.lower() or only, queue if self._of_queues else ""

    def total(self, places: Iterable[Place]) -> tuple[float, float] | None:
        found = [self.hours.get(place) for place in places]
        known = [hours for hours in found if hours]
        if not known or len(known) < len(found):
            return None
        return sum(cores for cores, _ in known), sum(gpus for _, gpus in known)
