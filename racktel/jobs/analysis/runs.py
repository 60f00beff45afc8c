"""Decides which stays on hosts make up one run of a job id, and whose accounting is that run's."""

from dataclasses import dataclass, field

from racktel.jobs.records import Record, same_cluster
from racktel.jobs.tracks import Stay

_CLOCK_SLACK = 5.0
_LATE_JOIN = 86400.0  # a host may begin this long after the last sample of a run with no end
_LAST_EPILOG = 120.0  # a host that goes on this long after another's end is still running
_WRONG_ZONE = 15 * 3600.0  # accounting that is off by no more than this still finds its samples


@dataclass
class Run:
    cluster: str
    start: float
    last: float
    stays: dict[str, Stay] = field(default_factory=dict)
    latest_end: float | None = None

    @property
    def end(self) -> float | None:
        if self.latest_end is None:
            return None
        going = max((stay.last for stay in self.stays.values() if stay.end is None), default=0.0)
        return self.latest_end if going <= self.latest_end + _LAST_EPILOG else None

    def takes(self, cluster: str, host: str, stay: Stay) -> bool:
        ended = self.latest_end
        until = self.last + _LATE_JOIN if ended is None else ended + _CLOCK_SLACK
        # An epilog with no prolog before it is an end alone, and may be slow.
        if ended is not None and stay.end is not None and stay.end - stay.start < 0.5:
            until = ended + _LAST_EPILOG
        return cluster == self.cluster and host not in self.stays and stay.start <= until


def runs_of(stays: list[tuple[str, str, Stay]]) -> list[Run]:
    """From each stay's cluster and host."""
    runs: list[Run] = []
    for cluster, host, stay in sorted(stays, key=lambda item: (item[2].start, *item[:2])):
        run = next((run for run in reversed(runs) if run.takes(cluster, host, stay)), None)
        if run is None:
            runs.append(run := Run(cluster, stay.start, stay.last))
        run.stays[host] = stay
        run.last = max(run.last, stay.last)
        if stay.end is not None:
            run.latest_end = max(run.latest_end or 0.0, stay.end)
    return runs


def pair(runs: list[Run], records: dict[int, Record]) -> dict[int, int]:
    """The key of each run's record, by the run's index."""
    candidates = []
    for index, run in enumerate(runs):
        for key, record in records.items():
            if record.start is None or not same_cluster(run.cluster, record.cluster):
                continue
            gap = max(record.start - run.last, run.start - (record.end or run.start), 0.0)
            if gap <= (_CLOCK_SLACK if record.state == "REQUEUED" else _WRONG_ZONE):
                candidates.append((gap, abs(record.start - run.start), index, key))
    pairs: dict[int, int] = {}
    for _, _, index, key in sorted(candidates):
        if index not in pairs and key not in pairs.values():
            pairs[index] = key
    return pairs
