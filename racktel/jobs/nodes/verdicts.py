"""A node's verdict and its evidence, from its pace and its past."""

from collections.abc import Sequence
from typing import NamedTuple

from racktel.jobs.identity import host_order
from racktel.jobs.nodes import faults
from racktel.jobs.nodes.model import MEASURES, THROTTLING, NodeHealth, NodeSettings, NodeVerdict
from racktel.jobs.nodes.slowness import LEAST_JOBS, Pace
from racktel.jobs.units import counted

_ORDER = {verdict: place for place, verdict in enumerate(NodeVerdict)}


class Judged(NamedTuple):
    health: NodeHealth  # with no `examples` yet, since those depend on who asks
    examples: Sequence[int]
    is_in_doubt: bool

    @property
    def rank(self) -> tuple[object, ...]:
        one = self.health
        worst = _ORDER[one.verdict], one.speed or 1, not self.is_in_doubt
        return *worst, host_order(one.host), one.cluster


def judge(
    host: str, cluster: str, pace: Pace, past: faults.NodePast, until: float, settings: NodeSettings
) -> Judged:
    found = faults.faults(past, until, settings)
    told = [one for one in pace.standings if one.measure != MEASURES[THROTTLING].name]
    enough = [one.title for one in told if one.jobs >= LEAST_JOBS]
    is_in_doubt = pace.is_in_doubt or any(one.stands for one in past.symptoms)
    said = [fault.said for fault in found] + pace.remarks
    if found:
        verdict = NodeVerdict.FAULTY
    elif pace.speed:
        verdict = NodeVerdict.SLOW
    elif enough and not is_in_doubt:
        verdict = NodeVerdict.OK
        by = "; ".join(title if title[:3].isupper() else title.lower() for title in enough)
        said.insert(0, f"It keeps up with its peers ({by}).")
    else:
        verdict = NodeVerdict.UNKNOWN
        if not is_in_doubt:
            said.insert(0, _too_little(pace.jobs))
    health = NodeHealth(
        host,
        cluster,
        verdict,
        pace.jobs,
        " ".join([*said, *faults.remarks(past, bool(found))]),
        pace.speed,
        max((fault.since for fault in found), default=pace.since),
        tuple(pace.standings),
        simulated=pace.simulated or past.simulated,
    )
    examples = [key for fault in found for key in fault.examples] + pace.examples
    return Judged(health, examples, is_in_doubt)


def _too_little(jobs: int) -> str:
    if jobs:
        return f"Too little is known: it was compared with its peers in {counted(jobs, 'job')}."
    return "No job could compare it with two more nodes of its kind."
