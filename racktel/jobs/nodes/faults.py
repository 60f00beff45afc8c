"""Whether a node's events, and the jobs that failed on it, show that it is faulty."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from racktel.jobs.events.kinds import REBOOTS
from racktel.jobs.events.model import WHOLE_HOST, Event, Nature
from racktel.jobs.nodes.model import NodeSettings
from racktel.jobs.units import counted, moment

EPISODE_SECONDS = 6 * 3600  # errors that follow each other more closely are one breakdown
REPEATEDLY = 3
PROBATION_JOBS = 5  # that must go well after the last of repeated breakdowns
LEAST_FAILING_USERS = 4
_CHANCE = 1e-9  # of a row of failed jobs; every job that ends is another try
_FAILURES_OF_A_USER = 3
_LEAST_FAILURE_RATE = 0.03
_MOST_NAMED = 3
_OF_THE_ROOM = "power", "temperature"  # work on a feed or the cooling fails them on every node


class Failure(NamedTuple):
    key: int
    time: float
    user: str


class Outcomes(NamedTuple):
    """Of one user's jobs, on all nodes."""

    failed: int
    ended: int  # by themselves


class Symptom(NamedTuple):
    """Events of one kind that prove nothing."""

    summary: str
    times: int
    stands: bool


@dataclass
class NodePast:
    events: list[Event] = field(default_factory=list)  # of hardware, and what may have ended them
    symptoms: list[Symptom] = field(default_factory=list)
    crashes: list[Failure] = field(default_factory=list)  # jobs that ended with the node
    good_ends: list[float] = field(default_factory=list)  # of its newest jobs that went well
    failures: list[Failure] = field(default_factory=list)  # of all its jobs since
    odds: Mapping[str, float] = field(default_factory=dict)  # of each user's, on a sound node
    simulated: bool = False


class NodeFault(NamedTuple):
    said: str
    since: float
    examples: Sequence[int] = ()


def faults(past: NodePast, until: float, settings: NodeSettings) -> list[NodeFault]:
    """Those that hold at `until`."""
    holding: dict[tuple[str, str], NodeFault] = {}
    for event in sorted(past.events, key=lambda event: event.time):
        if event.nature is Nature.HARDWARE and _holds(event, past, until, settings):
            part = "" if event.part == WHOLE_HOST else f" ({event.part})"
            said = (
                f"{event.summary}{part}, {'since' if event.lasting else 'at'} {moment(event.time)}."
            )
            holding[event.kind, event.part] = NodeFault(said, event.time)
    found = sorted(holding.values(), key=lambda fault: -fault.since)[:_MOST_NAMED]
    if more := len(holding) - len(found):
        found.append(NodeFault(f"It has {counted(more, 'more fault')}.", found[-1].since))
    return [*found, *_repeated(past), *_fails_every_job(past)]


def remarks(past: NodePast, is_faulty: bool) -> Iterator[str]:
    """What is worth knowing, and decides nothing."""
    errors = [event for event in past.events if event.nature is Nature.HARDWARE]
    if errors and not is_faulty:
        last = max(errors, key=_end_of)
        yield f"Its last fault was over at {moment(_end_of(last))}: {last.summary}."
    if past.crashes:
        yield f"{counted(len(past.crashes), 'job')} ended when it failed."
    for one in sorted(past.symptoms, key=lambda one: (not one.stands, -one.times))[:_MOST_NAMED]:
        yield f"{one.summary} ({'still so' if one.stands else counted(one.times, 'time')})."


def breakdowns(past: NodePast) -> list[tuple[float, float]]:
    """From when to when each lasted."""
    own = (one for one in past.events if one.part_type not in _OF_THE_ROOM)
    spans = [(one.time, _end_of(one)) for one in own if one.nature is Nature.HARDWARE]
    if len({crash.user for crash in past.crashes}) > 1:  # or it may be that user's program
        spans += [(crash.time, crash.time) for crash in past.crashes]
    found: list[tuple[float, float]] = []
    for since, until in sorted(spans):
        if found and since < found[-1][1] + EPISODE_SECONDS:
            found[-1] = found[-1][0], max(until, found[-1][1])
        else:
            found.append((since, until))
    return found


def _end_of(event: Event) -> float:
    return event.ended or event.until


def _holds(event: Event, past: NodePast, until: float, settings: NodeSettings) -> bool:
    if event.lasting:
        return event.ended is None or event.ended > until
    return event.until + settings.fault_lasts > until and not any(
        later.until >= event.until
        and (
            later.kind in REBOOTS
            or (later.nature is Nature.RECOVERY and later.concerns(event.part))
        )
        for later in past.events
    )


def _repeated(past: NodePast) -> Iterator[NodeFault]:
    """A restart is no repair for a node that keeps breaking down."""
    if len(spans := breakdowns(past)) >= REPEATEDLY:
        since, until = spans[-1]
        if (good := sum(end > until for end in past.good_ends)) < PROBATION_JOBS:
            yield NodeFault(
                f"It broke down {len(spans)} times, last at {moment(since)}, and has finished "
                f"{counted(good, 'job')} since.",
                since,
                [crash.key for crash in sorted(past.crashes, key=lambda crash: -crash.time)],
            )


def odds_of_failing(
    here: Mapping[str, int], meanwhile: Mapping[str, Outcomes], usually: Mapping[str, Outcomes]
) -> dict[str, float]:
    """By user: that their jobs on one node, which are `here`, all fail for reasons of their own."""
    elsewhere = {
        user: Outcomes(max(failed - here.get(user, 0), 0), ended - here.get(user, 0))
        for user, (failed, ended) in meanwhile.items()
        if ended > here.get(user, 0)
    }
    if not elsewhere:  # a file system may be down for all
        return {}
    common = sum(failed / ended for failed, ended in elsewhere.values()) / len(elsewhere)
    odds = {}
    for user in here.keys() & usually.keys():
        failed, ended = (max(count - here[user], 0) for count in usually[user])
        rate = max((failed + 0.5) / (ended + 3), _LEAST_FAILURE_RATE)
        if own := elsewhere.get(user):
            # Unless as many went well elsewhere, they may be one mistake, repeated.
            tries = min(here[user], 1 + own.ended - own.failed, _FAILURES_OF_A_USER)
            odds[user] = max(rate, own.failed / own.ended) ** tries
        else:
            odds[user] = max(rate, common)
    return odds


def _fails_every_job(past: NodePast) -> Iterator[NodeFault]:
    rates = past.odds
    if len(rates) >= LEAST_FAILING_USERS and math.prod(rates.values()) <= _CHANCE:
        newest_first = sorted(past.failures, key=lambda failure: -failure.time)
        yield NodeFault(
            f"{len(newest_first):,} jobs in a row failed on it, of {len(rates):,} users whose jobs "
            "seldom fail elsewhere.",
            newest_first[-1].time,
            [failure.key for failure in newest_first],
        )
