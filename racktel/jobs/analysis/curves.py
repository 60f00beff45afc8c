"""From a track's points to what one host did during one run, as curves over time."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from racktel.jobs.catalog import SAMPLING
from racktel.jobs.signals.declaration import Sampling
from racktel.jobs.tracks import INSTEAD, START, Channel, Floats, Stay, Track

_END_SLACK = 5.0  # the closing sample is taken a moment after the end
_PROCESS_SLACK = 60.0  # a process that is older than the job by more did not count for it alone
_SHORTEST_INTERVAL = 0.5  # a rate over less is mostly rounding
_IMPOSSIBLE_RATE = 1e12  # events a second, on one group of hardware counters


class Curve(NamedTuple):
    """A level, or a counter's running total."""

    times: Floats
    values: Floats
    cumulative: bool

    @property
    def span(self) -> float:
        return float(self.times[-1] - self.times[0])

    @property
    def total(self) -> float:
        if self.cumulative:
            return float(self.values[-1] - self.values[0])
        return float(np.trapezoid(self.values, self.times))

    @property
    def mean(self) -> float:
        """Of the level, or of the counter's rate."""
        return self.total / self.span if self.span else float(self.values[-1])

    @property
    def peak(self) -> float:
        if not self.cumulative:
            return float(self.values.max())
        lengths = np.diff(self.times)
        rates = (np.diff(self.values) / lengths)[lengths >= _SHORTEST_INTERVAL]
        return float(rates.max()) if len(rates) else self.mean

    def scaled(self, factor: float) -> "Curve":
        return Curve(self.times, self.values * factor, self.cumulative)

    def on(self, edges: Floats) -> Floats:
        """For each interval: its rate, or the level at its end. NaN where there is no reading."""
        at_edges: Floats = np.interp(edges, self.times, self.values)
        if not self.cumulative:
            gap = self.span / max(len(self.times) - 1, 1)  # a level holds until the next is due
            seen = (edges[1:] >= self.times[0]) & (edges[:-1] <= self.times[-1] + gap)
            return np.where(seen, at_edges[1:], np.nan)
        covered = np.diff(np.clip(edges, self.times[0], self.times[-1]))
        return np.diff(at_edges) / np.where(covered > 0.05 * np.diff(edges), covered, np.nan)


def summed(*curves: Curve | None) -> Curve | None:
    present = [curve for curve in curves if curve]
    if len(present) <= 1:
        return present[0] if present else None
    times = _all_times(present)
    values = np.zeros(len(times))
    for curve in present:
        values += np.interp(times, curve.times, curve.values)
    return Curve(times, values, present[0].cumulative)


def _all_times(curves: Sequence[Curve]) -> Floats:
    return np.unique(np.concatenate([curve.times for curve in curves]))


def _without_overlaps(members: dict[str, Curve]) -> Iterator[Curve]:
    """When a device comes and goes again, the sum without it spans the sum with it."""
    taken: dict[str, list[Curve]] = {}
    for name, curve in sorted(members.items(), key=lambda item: -item[1].span):
        what, is_sum, _ = name.partition(INSTEAD)
        if is_sum and curve.cumulative:
            for longer in taken.setdefault(what, []):
                if not np.isin(curve.times, longer.times).any():  # else they exist side by side
                    covered = np.clip(curve.times, longer.times[0], longer.times[-1])
                    outside = curve.values - np.interp(covered, curve.times, curve.values)
                    curve = Curve(curve.times, outside, True)
            taken[what].append(curve)
        yield curve


class HostCurves:
    def __init__(self, track: Track, stay: Stay) -> None:
        self.facts: dict[str, str] = {}
        self.members: dict[str, dict[str, Curve]] = {}
        self._stay = stay
        self._combined: dict[str, Curve | None] = {}
        self._begins = track.marks(START)[1:]
        inside = (track.times >= stay.start) & (track.times < stay.until)
        times, values = track.times[inside], track.values[inside]
        bounds = np.searchsorted(track.index[inside], np.arange(len(track.channels) + 1)).tolist()
        facts, erratic = [], set()
        for channel, low, high in zip(track.channels, bounds, bounds[1:], strict=False):
            kind = SAMPLING.get(channel.quantity, Sampling.MARK)
            if low == high or kind is Sampling.MARK:
                continue
            if kind is Sampling.FACT:
                facts.append((times[high - 1], channel.member))
            elif curve := self._curve(channel, kind, times[low:high], values[low:high]):
                if channel.wraps_at and curve.peak > _IMPOSSIBLE_RATE:
                    erratic.add(channel.quantity)
                name = f"{channel.member}@{channel.zero_at}" if channel.zero_at else channel.member
                self.members.setdefault(channel.quantity, {})[name] = curve
        for quantity in erratic:
            del self.members[quantity]
        for _, text in sorted(facts):
            said = msgspec.json.decode(text, type=dict[str, str])
            if self.facts.get("shared") == "true":  # once shared, node figures stay in doubt
                said.pop("shared", None)
            self.facts |= said

    def get(self, quantity: str) -> Curve | None:
        """Over all its members."""
        if quantity not in self.members:
            return None
        if quantity not in self._combined:
            curves = [*_without_overlaps(self.members[quantity])]
            if SAMPLING[quantity] is Sampling.PEAK and len(curves) > 1:
                times = _all_times(curves)
                highest = np.max([np.interp(times, c.times, c.values) for c in curves], axis=0)
                self._combined[quantity] = Curve(times, highest, False)
            else:
                self._combined[quantity] = summed(*curves)
        return self._combined[quantity]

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

    def _curve(
        self, channel: Channel, kind: Sampling, times: Floats, values: Floats
    ) -> Curve | None:
        stay = self._stay
        if stay.end is not None and times[-1] > stay.end + _END_SLACK:
            count = int(np.searchsorted(times, stay.end + _END_SLACK, "right"))
            if kind is Sampling.OWN_COUNTER or channel.quantity.startswith("job_"):
                # A job's own totals are final, however late they are read.
                end = stay.end + _END_SLACK if count and times[count - 1] >= stay.end else stay.end
                times, values = np.append(times[:count], end), np.append(values[:count], values[-1])
            else:
                times, values = times[:count], values[:count]
        if kind >= Sampling.LEVEL:
            return Curve(times, values, False) if len(times) else None
        if kind is Sampling.OWN_COUNTER and not 0 < channel.zero_at < stay.start - _PROCESS_SLACK:
            zero_at = min(max(channel.zero_at, stay.start), times[0])
            # What an opening sample already holds goes to the first interval, not into a spike.
            opening = int(times[0] - zero_at < _SHORTEST_INTERVAL and len(times) > 1)
            times, values = np.append(zero_at, times[opening:]), np.append(0.0, values[opening:])
            if times[1] == zero_at:
                times[0] -= 1e-3
        if len(times) < 2:
            return None
        steps = values[1:] - values[:-1]
        if steps.min() < 0:
            after_drop = steps + channel.wraps_at if channel.wraps_at else values[1:]
            steps = np.where(steps < 0, after_drop, steps)
        if channel.wraps_at and self._begins and channel.quantity != "cpu_energy":
            restarted = np.isin(times[1:], self._begins)  # as event counters are at a begin
            if restarted.all():
                return None
            steps[restarted] = 0
        totals = np.zeros(len(times))
        np.cumsum(steps, out=totals[1:])
        return Curve(times, totals, True)
