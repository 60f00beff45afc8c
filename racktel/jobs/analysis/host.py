"""What a run did on one host: a track's points as curves, of which only its own part counts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from racktel.jobs import devices
from racktel.jobs.analysis import attribution, sifting
from racktel.jobs.analysis.attribution import Surroundings, Tenancy
from racktel.jobs.analysis.curves import Curve, highest, summed
from racktel.jobs.analysis.hearing import Hearing, host_reporting
from racktel.jobs.analysis.points import (
    Points,
    counter_curve,
    level_curve,
    points_of,
    until_the_end,
    whose,
)
from racktel.jobs.analysis.reporting import Reporting
from racktel.jobs.analysis.stated import stated_intervals
from racktel.jobs.analysis.unwatched import slack_absences, uncounted_end
from racktel.jobs.analysis.watch import Watch, watch_of
from racktel.jobs.analysis.whole_sums import whole_sums
from racktel.jobs.catalog import QUANTITIES, SAMPLING
from racktel.jobs.intervals import IntervalSettings
from racktel.jobs.signals.declaration import Sampling, Whose
from racktel.jobs.stretches import (
    Floats,
    Stretches,
    common,
    length,
    outside,
    overlaps,
    united,
    where,
)
from racktel.jobs.thinning import HANDOVER, SHORTEST_INTERVAL, joined
from racktel.jobs.tracks import (
    COMPANY,
    END,
    INSTEAD,
    OF_A_REPORT,
    PART_END,
    START,
    SUSPENDED,
    Channel,
    Stay,
    Track,
)

_IMPOSSIBLE_RATE = 1e12  # events a second, on one group of hardware counters
_REACH = 900.0  # samples this far outside a stay help to tell the power at its ends
_USED_GPU = 0.05
_SAME_PEAK = 1.02
# TACC Stats' devices are kept one by one, as members such as `net/bond0`. Its avg_ethbw is defined
# with bridges and VLANs in it.
_STACKED = {"ethernet": devices.bonds, "disk": devices.stacked_disks}


class Given(NamedTuple):
    """What accounting says that a run had on a host."""

    cpus: float | None = None
    gpus: float | None = None
    memory: float | None = None
    suspended: float = 0.0  # seconds
    is_suspended: bool = False
    confirms_cpus: bool = False  # it agrees with the nodes' own counts, and so `cpus` is None


_NOTHING_ELSE, _UNACCOUNTED, _UNSAID = Surroundings(), Given(), IntervalSettings()


class HostCurves:
    def __init__(
        self,
        track: Track,
        stay: Stay,
        around: Surroundings = _NOTHING_ELSE,
        given: Given = _UNACCOUNTED,
        intervals: IntervalSettings = _UNSAID,
    ) -> None:
        self.stay, self.given = stay, given
        self.facts: dict[str, str] = {}
        self._track, self._around = track, around
        self._begins = track.marks(START)[1:]
        self._points: dict[str, dict[Channel, Points]] = {}
        self._members: dict[str, dict[str, Curve]] = {}
        self._combined: dict[str, Curve | None] = {}
        facts = []
        next_job = min([stay.until, *(n.since for n in around.neighbours if n.until > stay.finish)])
        as_sent = points_of(track, stay.start, stay.until)
        self._stated = stated_intervals(as_sent)
        for channel, points in whole_sums(as_sent).items():
            kind = SAMPLING.get(channel.quantity, Sampling.MARK)
            if kind is Sampling.FACT:
                facts.append((float(points.times[-1]), channel.member, float(points.times[0])))
            elif kind is not Sampling.MARK:
                if len((points := until_the_end(channel, points, stay, next_job)).times):
                    self._points.setdefault(channel.quantity, {})[channel] = points
        sifting.drop_impossible_cpu(self._points, stay, given.cpus)
        self.was_over_when_seen = sifting.was_over_when_seen(self._points, stay)
        sifting.drop_node_memory(self._points, given.memory, self.was_over_when_seen)
        sifting.drop_later_absences(self._points, stay, as_sent)
        hinted = []
        for last, text, first in sorted(facts):
            said = msgspec.json.decode(text, type=dict[str, str])
            if said.pop("shared", "") == "true":
                hinted.append((first, last))
            self.facts |= said
        said_company = self._points.get(COMPANY.quantity, {}).get(COMPANY)
        if said_company and len(end_reports := track.values[track.points(END)]):
            said_company = attribution.as_of_the_moment(said_company, end_reports)
        self.reporting = host_reporting(self._points, said_company, stay, around, intervals)
        if said_company:
            self.watch = watch_of(
                said_company,
                as_sent[COMPANY],
                self._points,
                stay,
                around.neighbours,
                self.reporting,
                self._cpu_counts(),
            )
        else:
            self.watch = Watch(attribution.company(None, united(hinted), stay, around.neighbours))
        self.company: Stretches = self.watch.company
        self.dividing = attribution.fellow_tenants(self.company, stay, around.neighbours)
        step_ends = track.marks(END)
        self.hearing = Hearing(stay, self._points, as_sent, step_ends, next_job, self.reporting)
        self.paused = self._pauses()
        if self.dividing:
            self._add_node_readings()

    @property
    def quantities(self) -> list[str]:
        return [*self._points]

    def members(self, quantity: str) -> dict[str, Curve]:
        """Such as each GPU's."""
        if quantity not in self._members:
            self._members[quantity] = dict(self._each_member(quantity))
        return self._members[quantity]

    def get(self, quantity: str) -> Curve | None:
        """Over all its members."""
        if quantity not in self._points:
            return None
        if quantity not in self._combined:
            curves = [*_without_overlaps(self.members(quantity))]
            by_height = SAMPLING[quantity] is Sampling.PEAK and len(curves) > 1
            whole = highest(curves) if by_height else summed(*curves)
            if whole and len(curves) > 1 and SAMPLING[quantity] is Sampling.COUNTER:
                # Between two sets of devices nothing was counted, which is not to say idle.
                whole = whole.without(outside(whole.extent, united(*(c.extent for c in curves))))
            self._combined[quantity] = whole
        return self._combined[quantity]

    def parts(self, quantity: str) -> dict[str, Curve]:
        """By the names that its feeds' `part` gave."""
        groups: dict[str, dict[str, Curve]] = {}
        for member, curve in self.members(quantity).items():
            name, _, rest = member.rpartition(PART_END)
            groups.setdefault(name, {})[rest] = curve
        sums = {name: summed(*_without_overlaps(own)) for name, own in groups.items()}
        return {name: whole for name, whole in sums.items() if whole}

    def first(self, *quantities: str) -> Curve | None:
        """The first that the host has."""
        return next(filter(None, map(self.get, quantities)), None)

    def sum(self, *parts: str | Curve | None) -> Curve | None:
        """Of those quantities or curves that the host has."""
        return summed(*(self.get(part) if isinstance(part, str) else part for part in parts))

    def weighted(self, weights: Mapping[str, float]) -> Curve | None:
        found = ((self.get(quantity), weight) for quantity, weight in weights.items())
        return summed(*(curve.scaled(weight) for curve, weight in found if curve))

    def peak(self, *quantities: str) -> float | None:
        """Of the first that the host has."""
        return curve.peak if (curve := self.first(*quantities)) else None

    def last(self, quantity: str) -> float | None:
        """Of something that does not vary, such as a limit. Of several members, the largest."""
        return sifting.last_of(self._points, quantity)

    def highest_of_each(self, quantity: str) -> dict[str, float]:
        members = self._points.get(quantity, {})
        return {channel.member: float(points.values.max()) for channel, points in members.items()}

    def labels(self, quantity: str) -> set[str]:
        return {channel.member for channel in self._points.get(quantity, ())}

    @cached_property
    def cpus(self) -> float | None:
        """What the scheduler gave. Without its word, a node's counters are about all its CPUs."""
        of_the_node = None if "job_cpu" in self._points else self.last("node_cpus")
        said = None if self._is_given_all_for_want_of_better() else self.last("job_cpus")
        return self.given.cpus or said or of_the_node

    @cached_property
    def memory_limit(self) -> float | None:
        """A cgroup's limit can be far above what was asked for, or the whole node's memory."""
        limits = [limit for limit in (self.given.memory, self.last("job_memory_limit")) if limit]
        return min(limits, default=None if self.company else self.last("node_memory_total"))

    @cached_property
    def gpus(self) -> dict[str, Curve]:
        """Utilisation of those that the run was given, or is seen to use."""
        own = self.members("job_gpu")
        if "job_gpus" in self._points:  # this node knows which they are
            return own
        found, given = own or self.members("node_gpu"), self.given.gpus
        busiest = sorted(found, key=lambda name: (-found[name].mean, name))
        used = sum(curve.mean >= _USED_GPU for curve in found.values())
        if given is not None:
            count = max(int(np.ceil(given)), used)
        elif own or (used and (self.cpus or np.inf) >= (self.last("node_cpus") or 0)):
            count = len(found)
        else:
            count = used
        return {name: found[name] for name in sorted(busiest[:count])}

    @cached_property
    def share(self) -> float | None:
        """Its mean part of the node."""
        if not self.dividing:
            return 1.0
        edges, parts = self._shares
        seconds = np.diff(edges)[np.isfinite(parts)]
        return (
            float(np.average(parts[np.isfinite(parts)], weights=seconds)) if len(seconds) else None
        )

    @property
    def may_lack_peak(self) -> bool:
        """A cgroup that goes while the collector is away takes the kernel's peak along."""
        possible, sure = (
            self.last(f"job_memory_{name}") or 0 for name in ("possible_peak", "peak")
        )
        if possible > _SAME_PEAK * sure:  # a last spike, or a file that came and went
            return True
        lost_a_step = self.watch.away and "job_cpu_doubt" in self._points
        return bool(self.stay.latest_end or self.watch.maybe_over_from < np.inf or lost_a_step)

    def tenancies(self) -> list[Tenancy]:
        """A process that only bears the job's id, as a DAOS client may, takes no part of a node."""
        stay = self.stay
        if all(name.startswith("daos_") for name in self._points) and not self._track.marks(START):
            return []
        is_left_paused = bool(self.paused) and self.paused[-1][1] >= stay.finish
        finish = stay.finish if is_left_paused else max(stay.finish, stay.held_until)
        reported_until = stay.last if stay.overdue else finish
        return [
            Tenancy(since, until, self.cpus, reported_until if until == finish else until)
            for since, until in outside([(stay.start, finish)], self.paused)
        ]

    def _pauses(self) -> Stretches:
        said = self._points.get(SUSPENDED.quantity, {}).get(SUSPENDED)
        if said and (counted := self._points.get("job_suspended_time")):
            return attribution.suspensions(said, next(iter(counted.values())))
        if said and said.values.any():
            return attribution.flagged(said, self.stay)
        if self.given.suspended or self.given.is_suspended:
            channels = self._points.get("job_cpu") or self._points.get("cpu_user", {})
            if cpu := summed(*(counter_curve(*one, self.stay, []) for one in channels.items())):
                if not self.given.is_suspended:
                    return attribution.frozen(cpu, self.given.suspended)
                return attribution.frozen(cpu, cpu.span)
        return ()

    def _add_node_readings(self) -> None:
        """A reading bears the job's id only while the job is alone. This fills in the rest."""
        if not (tracks := self._around.node_tracks()):
            return
        whole = joined([self._track, *tracks]).track
        since, until = self.stay.start - _REACH, self.stay.finish + _REACH
        as_sent = points_of(whole, since, until)
        self._stated |= stated_intervals(as_sent)
        for channel, points in whole_sums(as_sent).items():
            quantity = QUANTITIES.get(channel.quantity)
            if quantity and (
                quantity.whose is Whose.APPORTIONED
                or quantity.is_kept_when_shared
                or quantity.name == "node_cpus"
            ):
                self._points.setdefault(quantity.name, {})[channel] = points

    @cached_property
    def _shares(self) -> tuple[Floats, Floats]:
        def otherwise(edges: Floats) -> Floats:
            if node_time := self.get("job_node_time"):
                return np.diff(np.interp(edges, node_time.times, node_time.totals)) / np.diff(edges)
            own, every = self.given.cpus or self.last("job_cpus"), self.last("node_cpus")
            return np.full(len(edges) - 1, own / every if own and every and own < every else np.nan)

        return attribution.shares(
            self.stay, self.cpus, self.dividing, self.paused, self._around.neighbours, otherwise
        )

    def _each_member(self, quantity: str) -> Iterator[tuple[str, Curve]]:
        channels, kind = self._points.get(quantity, {}), SAMPLING[quantity]
        if quantity in _STACKED and len(channels) > 1:
            names = {c: c.member.split("/")[1] for c in channels if "/" in c.member}
            stacked = _STACKED[quantity](names.values())
            channels = {c: points for c, points in channels.items() if names.get(c) not in stacked}
        found, reporting = {}, self._reporting_of(quantity)
        any_unwatched = self.watch.unheard or self.watch.absences
        for channel, points in channels.items():
            if kind >= Sampling.LEVEL:
                curve = level_curve(points, self.stay, kind is Sampling.LEVEL, reporting)
            else:
                curve = counter_curve(channel, points, self.stay, self._begins, reporting)
            if curve and channel.wraps_at and curve.peak > _IMPOSSIBLE_RATE:
                return
            if curve and quantity == "job_cpu":
                curve.gaps = self._cpu_gaps(curve)
            is_in_doubt = any_unwatched and whose(channel, self.stay) is Whose.NODE
            if curve and (self.dividing or self.paused or is_in_doubt):
                curve = self._own_part(channel, kind, curve)
            if curve:
                name = f"{channel.member}@{channel.zero_at}" if channel.zero_at else channel.member
                found[name] = curve
        yield from found.items()

    def _is_given_all_for_want_of_better(self) -> bool:
        """An older node does that. A small part of the memory gives it away."""
        own, every = self._cpu_counts()
        limit, total = self.last("job_memory_limit"), self.last("node_memory_total")
        is_small = bool(limit and total and limit < total / 2)
        return is_small and not own and self.last("job_cpus") == every

    def _cpu_counts(self) -> tuple[float, float]:
        """The job's and all, or 0. An older node that does not know a job's CPUs gives it all."""
        said = self.last("job_cpus") if self.reporting.stated or self.given.confirms_cpus else None
        return self.given.cpus or said or 0, self.last("node_cpus") or 0

    def _reporting_of(self, quantity: str) -> Reporting:
        stated = self.reporting.stated
        if not quantity.startswith(OF_A_REPORT):
            own = self._stated.get(quantity)
            stated = own.at_least(self.reporting.least_interval) if own else None
        return self.reporting._replace(thinned=self.hearing.thinned_gaps, stated=stated)

    def _cpu_gaps(self, cpu: Curve) -> Stretches:
        gaps: Stretches = [gap for gap in cpu.gaps if not self._had_no_step(cpu, gap)]
        if self._ends_in_a_guess(cpu):
            gaps = united(gaps, [(cpu.times.item(-2), cpu.times.item(-1))])
        if self.stay.end and not self.reporting.stated:
            gaps = united(gaps, uncounted_end(cpu))
        if self.watch.away:
            gaps = united(gaps, slack_absences(cpu, outside(self.watch.away, self.paused)))
        return gaps

    def _had_no_step(self, cpu: Curve, gap: tuple[float, float]) -> bool:
        """With no step there may be no cgroup to read. Its count shows that nothing was missed."""
        before, after = np.interp(gap, cpu.times, cpu.totals)
        is_still = after - before <= SHORTEST_INTERVAL * (self.cpus or 1)
        return bool(is_still) and length(outside([gap], self.hearing.heard)) <= HANDOVER

    def _ends_in_a_guess(self, cpu: Curve) -> bool:
        """Where accounting cuts an absence short, what was guessed for it would be a spike."""
        possible = (self.cpus or sifting.MOST_CPUS) * (cpu.times[-1] - cpu.times[-2])
        return self.stay.overdue and (self.last("job_cpu_doubt") or 0) > possible

    def _own_part(self, channel: Channel, kind: Sampling, curve: Curve) -> Curve | None:
        owner = whose(channel, self.stay)
        if owner is Whose.APPORTIONED:
            return curve.weighted(*self._shares)
        if owner is Whose.NODE:
            there = united((one.since, one.until) for one in self._around.neighbours)
            # While it is suspended, the node is its successor's; or anyone's, if none is known.
            paused = (common([one], there) or [one] for one in self.paused)
            foreign = united(self.company, self.watch.unheard, *paused)
            if len(curve.times) == 1:
                return None if any(a <= curve.times[0] <= b for a, b in foreign) else curve
            absent = where(overlaps(self.watch.absences, curve.times) > 0, curve.times)
            if not (rest := curve.without(united(attribution.touched(curve, foreign), absent))):
                return None
            curve = rest
        if owner is Whose.CONDITION or kind is Sampling.PEAK or not self.paused:
            return curve
        if curve.cumulative:  # all that it counted is the job's, whenever that was
            skipped = united(curve.skipped, common(self.paused, curve.extent))
            is_left = length(skipped) < length(curve.extent)
            return replace(curve, skipped=skipped) if is_left else curve
        return curve.without(self.paused)


def _without_overlaps(members: dict[str, Curve]) -> Iterator[Curve]:
    """When a device comes and goes again, the sum without it spans the sum with it."""
    if len(members) == 1:
        yield from members.values()
        return
    taken: dict[str, list[Curve]] = {}
    for name, curve in sorted(members.items(), key=lambda item: -item[1].span):
        what, is_sum, _ = name.partition(INSTEAD)
        if is_sum and curve.cumulative:
            for longer in taken.setdefault(what, []):
                if not np.isin(curve.times, longer.times).any():  # else they exist side by side
                    covered = np.clip(curve.times, longer.times[0], longer.times[-1])
                    rest = curve.values - np.interp(covered, curve.times, curve.values)
                    curve = replace(curve, values=rest, totals=rest)
            taken[what].append(curve)
        yield curve
