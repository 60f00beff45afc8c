"""Adds up many jobs' comparisons, and calls a node slow only where chance cannot explain them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.jobs.nodes.model import MEASURES, THROTTLING, NodeSettings, Standing
from racktel.jobs.units import counted, moment

Indexes = NDArray[np.intp]

# How many of a node's newest comparisons are looked at: few show a fresh fault, many a faint one.
_LOOKS = (8, 20, 40)
LEAST_JOBS = 5  # in which it must keep up, to be called ok or repaired
_CHANCE = 3e-7  # for one node, measure and look; a site makes millions of those in a month
# The least share of jobs in which a healthy node is taken to be behind, by a clock or otherwise.
_BY_CLOCK, _BY_PROGRAM = 0.01, 0.03
_UNSEEN_PEERS = 10  # of which one is behind, so that a few peers who all kept up prove little
# Programs are each uneven to their own degree, while a slow node lags by the same in all.
_SAME_LAG, _SAME_BY_CHANCE = 0.04, 0.35
_LAST = -1  # in a job of any size
_OFTEN = 0.4
_DOUBTFUL = 3
_CLEARLY = 0.01  # below `behind_share`, or a node on the very edge would come and go


class ComparedJob(NamedTuple):
    key: int
    time: float  # its end
    user: str
    application: str
    simulated: bool


class Comparisons(NamedTuple):
    """`jobs` are the newest first. Each has `sizes` rows of the arrays, in the order of ranks."""

    jobs: Sequence[ComparedJob]
    sizes: Indexes
    nodes: NDArray[np.int32]
    ratios: NDArray[np.float16]  # a column a measure


@dataclass
class Pace:
    """What the comparisons say of one node."""

    jobs: int
    simulated: bool
    standings: list[Standing] = field(default_factory=list)
    speed: float | None = None  # set if it is slow
    since: float | None = None
    is_in_doubt: bool = False
    remarks: list[str] = field(default_factory=list)
    examples: list[int] = field(default_factory=list)  # keys, the newest first


class _Proof(NamedTuple):
    said: str
    speed: float
    jobs: list[ComparedJob]  # in which it was behind


def paces(found: Comparisons, count: int, settings: NodeSettings) -> dict[int, Pace]:
    """By the node's number, which is below `count`."""
    return _Tally(found, count, settings).paces() if len(found.nodes) else {}


class _Tally:
    def __init__(self, found: Comparisons, count: int, settings: NodeSettings) -> None:
        self._found, self._count, self._settings = found, count, settings
        self._firsts = np.cumsum(found.sizes) - found.sizes
        self._job_of = np.repeat(np.arange(len(found.sizes), dtype=np.int32), found.sizes)
        # For each measure: each node's newest rows; and each job's nodes, and those behind.
        self._rows: list[tuple[Indexes, Indexes]] = []
        self._crowds: list[tuple[Indexes, Indexes]] = []

    def paces(self) -> dict[int, Pace]:
        found, count = self._found, self._count
        nodes = found.nodes[reduce(np.logical_or, np.isfinite(found.ratios).T)]
        is_simulated = np.array([job.simulated for job in found.jobs])[self._job_of]
        simulated = np.bincount(found.nodes[is_simulated], minlength=count).astype(bool).tolist()
        totals = enumerate(np.bincount(nodes, minlength=count).tolist())
        result = {node: Pace(jobs, simulated[node]) for node, jobs in totals if jobs}
        # NumPy sorts 16 bits in one pass.
        by_node = np.argsort(found.nodes.astype(np.min_scalar_type(count)), kind="stable")
        suspects: set[int] = set()
        for column in range(len(MEASURES)):
            suspects.update(self._survey(column, by_node, result))
        for node in suspects:
            self._examine(node, result[node])
        return result

    def _survey(self, column: int, by_node: Indexes, result: dict[int, Pace]) -> list[int]:
        """Notes every node's standing, and returns those that are worth a closer look."""
        found, count, measure = self._found, self._count, MEASURES[column]
        ratios = found.ratios[:, column].astype(np.float32)
        is_known, is_behind = np.isfinite(ratios), ratios < self._settings.behind_share
        peers, lagging = (
            np.add.reduceat(one, self._firsts, dtype=np.intp) for one in (is_known, is_behind)
        )
        self._crowds.append((peers, lagging))
        rows = by_node[is_known[by_node]]
        rows = rows[_ages(found.nodes[rows], count) < _LOOKS[-1]]
        nodes = found.nodes[rows]
        jobs = np.bincount(nodes, minlength=count)
        self._rows.append((rows, np.append(0, np.cumsum(jobs))))
        behind = np.bincount(nodes[is_behind[rows]], minlength=count)
        means = (np.bincount(nodes, ratios[rows], count) / np.maximum(jobs, 1)).round(3)
        for node, (seen, late, mean) in enumerate(
            zip(jobs.tolist(), behind.tolist(), means.tolist(), strict=True)
        ):
            if seen:
                result[node].standings.append(
                    Standing(measure.name, measure.title, seen, late, mean)
                )
        # Nothing can be said of a node unless it was behind a few times in close succession.
        places = np.flatnonzero(is_behind[rows])
        first, last = places[: 1 - _DOUBTFUL], places[_DOUBTFUL - 1 :]
        is_close = (last - first < _LOOKS[0]) & (nodes[first] == nodes[last])
        return [*np.unique(nodes[first[is_close]]).tolist()]

    def _examine(self, node: int, pace: Pace) -> None:
        histories = [rows[starts[node] : starts[node + 1]] for rows, starts in self._rows]
        # One measure that shows a repair clears the others, which few jobs may be able to take.
        if repair := min(self._repairs(histories), key=lambda one: one[0], default=None):
            row, old = repair
            histories = [rows[self._job_of[rows] < self._job_of[row]] for rows in histories]
            pace.remarks.append(f"It was slow until {moment(old.jobs[0].time)}.")
        columns = [column for column in range(len(MEASURES)) if column != THROTTLING]
        if proofs := [*filter(None, (self._proof(c, histories[c]) for c in columns))]:
            pace.remarks = [proof.said for proof in proofs]
            pace.speed = min(proof.speed for proof in proofs)
            pace.since = min(proof.jobs[-1].time for proof in proofs)
            pace.examples = [job.key for job in proofs[0].jobs]
        elif doubts := [*filter(None, (self._doubt(c, histories[c]) for c in columns))]:
            pace.remarks += [*doubts, "The programs, or chance, could still explain that."]
            pace.is_in_doubt = True
        pace.remarks += filter(None, [self._doubt(THROTTLING, histories[THROTTLING])])

    def _repairs(self, histories: list[Indexes]) -> Iterator[tuple[int, _Proof]]:
        for column, rows in enumerate(histories):
            behind = np.flatnonzero(self._is_behind(column, rows))
            if column != THROTTLING and len(behind) > _DOUBTFUL:
                # An uneven program may have put it behind again since.
                for index in np.flatnonzero(np.diff(behind, prepend=-1) > LEAST_JOBS).tolist():
                    if index < _DOUBTFUL and (old := self._proof(column, rows[behind[index] :])):
                        yield int(rows[behind[index]]), old
                        break

    def _is_behind(self, column: int, rows: Indexes) -> NDArray[np.bool_]:
        ratios: NDArray[np.float32] = self._found.ratios[rows, column].astype(np.float32)
        return ratios < self._settings.behind_share

    def _proof(self, column: int, rows: Indexes) -> _Proof | None:
        is_behind = self._is_behind(column, rows)
        if not is_behind[:LEAST_JOBS].any():
            return None
        for look in sorted({min(look, len(rows)) for look in _LOOKS}, reverse=True):
            seen, behind = rows[:look], rows[:look][is_behind[:look]]
            if len(behind) >= max(_OFTEN * look, _DOUBTFUL) and self._is_proven(column, seen):
                speed = self._speed(column, behind)
                if speed <= self._settings.behind_share - _CLEARLY:
                    jobs = [self._found.jobs[job] for job in self._job_of[behind].tolist()]
                    return _Proof(self._said(column, seen, behind), round(speed, 3), jobs)
        return None

    def _is_proven(self, column: int, rows: Indexes) -> bool:
        """One user's program would repeat itself at the same rank, and so has one vote there."""
        is_behind, jobs = self._is_behind(column, rows), self._job_of[rows]
        votes: dict[tuple[str, str, int], int] = defaultdict(int)
        ranks = rows - self._firsts[jobs]
        places = np.where(ranks == self._found.sizes[jobs] - 1, _LAST, ranks).tolist()
        for index, place, vote in zip(jobs.tolist(), places, is_behind.tolist(), strict=True):
            job = self._found.jobs[index]
            votes[job.user, job.application, place] += 1 if vote else -1
        against = [witness for witness, balance in votes.items() if balance > 0]
        users, applications, roles = ({witness[n] for witness in against} for n in range(3))
        is_clock, programs = MEASURES[column].is_clock, len(applications - {""})
        if len(users) < self._settings.least_users - is_clock:
            return False
        if not is_clock and len(roles) < 2 and programs < 2:
            return False  # many users may run one uneven program
        peers, lagging = (int(one[jobs].sum()) for one in self._crowds[column])
        usual = (lagging - is_behind.sum() + 1) / (peers - len(rows) + _UNSEEN_PEERS)
        usual = max(float(usual), _BY_CLOCK if is_clock else _BY_PROGRAM)
        chance = _chance_of(len(against), len(votes), usual)
        if programs > 1 and self._is_same_lag(column, rows[is_behind]):
            chance *= _SAME_BY_CHANCE ** (programs - 1)
        return chance <= _CHANCE

    def _is_same_lag(self, column: int, rows: Indexes) -> bool:
        applications = np.array(
            [self._found.jobs[job].application for job in self._job_of[rows].tolist()]
        )
        lags = [self._speed(column, rows[applications == one]) for one in set(applications)]
        return max(lags) - min(lags) <= _SAME_LAG

    def _doubt(self, column: int, rows: Indexes) -> str:
        for seen in (
            rows[:look] for look in _LOOKS if self._is_behind(column, rows[:LEAST_JOBS]).any()
        ):
            behind = seen[self._is_behind(column, seen)]
            if len(behind) >= max(_DOUBTFUL, _OFTEN * len(seen)):
                return self._said(column, seen, behind)
        return ""

    def _speed(self, column: int, rows: Indexes) -> float:
        return float(np.median(self._found.ratios[rows, column].astype(np.float32)))

    def _said(self, column: int, seen: Indexes, behind: Indexes) -> str:
        users = {self._found.jobs[job].user for job in self._job_of[behind].tolist()}
        return (
            f"{MEASURES[column].said.format(self._speed(column, behind))} in {len(behind)} of "
            f"{counted(len(seen), 'job')} ({counted(len(users), 'user')})."
        )


def _ages(nodes: NDArray[np.int32], count: int) -> Indexes:
    """For sorted nodes: how many rows of the same node come before each."""
    sizes = np.bincount(nodes, minlength=count)
    ages: Indexes = np.arange(len(nodes)) - (np.cumsum(sizes) - sizes)[nodes]
    return ages


def _chance_of(least: int, tries: int, odds: float) -> float:
    ways = ((math.comb(tries, hits), hits) for hits in range(least, tries + 1))
    return sum(count * odds**hits * (1 - odds) ** (tries - hits) for count, hits in ways)
