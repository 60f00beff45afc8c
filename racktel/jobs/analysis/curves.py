"""A curve: one reading on one host over time, which knows where it has no samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from racktel.jobs.stretches import Floats, Stretches, common, length, outside, overlaps, united
from racktel.jobs.thinning import SHORTEST_INTERVAL


@dataclass(slots=True)
class Curve:
    """A level, or a counter's running total."""

    times: Floats
    values: Floats
    totals: Floats  # from the first time on: the level's integral, or the counter itself
    cumulative: bool
    gaps: Stretches = ()  # with no samples, though a counter still tells their total
    skipped: Stretches = ()  # that do not count at all
    is_thinned: bool = False
    margin: float = 0.0  # seconds beyond its ends for which its samples still speak
    is_rough: bool = False  # it may have more gaps, since its sender's interval is only likely

    @property
    def extent(self) -> Stretches:
        return [(self.times.item(0), self.times.item(-1))]

    @property
    def span(self) -> float:
        """The seconds that `total` is about."""
        whole: float = self.times.item(-1) - self.times.item(0)
        return whole - length(self.skipped) if self.skipped else whole

    @property
    def sampled(self) -> Stretches:
        if not self.gaps and not self.skipped:
            return self.extent
        return outside(self.extent, united(self.gaps, self.skipped))

    @property
    def total(self) -> float:
        return float(self.totals[-1] - self.totals[0])

    @property
    def mean(self) -> float:
        """Of the level, or of the counter's rate."""
        span = self.span
        if span > 0:
            return self.total / span
        return 0.0 if self.cumulative else float(self.values[-1])

    @property
    def peak(self) -> float:
        if not self.cumulative:
            return float(self.values.max())
        lengths = self.times[1:] - self.times[:-1]
        rates = ((self.values[1:] - self.values[:-1]) / lengths)[lengths >= SHORTEST_INTERVAL]
        return float(rates.max()) if len(rates) else self.mean

    def scaled(self, factor: float) -> "Curve":
        return replace(self, values=self.values * factor, totals=self.totals * factor)

    def on(self, edges: Floats, means: bool = True) -> Floats:
        """For each interval: its rate, or the level at its end. NaN where there is no reading.

        Of a thinned level it gives the `means`, since the kept samples may be in step with a cycle.
        """
        times, widths = self.times, edges[1:] - edges[:-1]
        inside = np.minimum(np.maximum(edges, times[0]), times[-1])
        counted = inside[1:] - inside[:-1]
        if self.cumulative or (self.is_thinned and means):
            seen = counted > 0.05 * widths
            if self.skipped:
                counted = counted - overlaps(self.skipped, edges)
            totals = np.interp(edges, times, self.totals)
            found = (totals[1:] - totals[:-1]) / counted
        else:
            usual = (times[-1] - times[0]) / max(len(times) - 1, 1)  # it holds until the next
            seen = (edges[1:] >= times[0]) & (edges[:-1] <= times[-1] + usual)
            found = np.interp(edges[1:], times, self.values)
        if self.gaps or self.skipped:
            unseen = overlaps(united(self.gaps, self.skipped), edges)
            seen &= (unseen < 0.5 * (inside[1:] - inside[:-1])) | (unseen == 0)
        return np.where(seen, found, np.nan)

    def weighted(self, edges: Floats, weights: Floats) -> "Curve | None":
        """As a counter of what it adds up to between the edges, each interval by its weight.

        An interval whose weight is NaN is skipped.
        """
        since, until = max(edges[0], self.times[0]), min(edges[-1], self.times[-1])
        if since >= until:
            return None
        times = np.unique(np.clip(np.concatenate((self.times, edges)), since, until))
        own = weights[edges.searchsorted(times[:-1], "right") - 1]
        steps = np.diff(np.interp(times, self.times, self.totals)) * np.nan_to_num(own)
        totals, extent = np.append(0.0, np.cumsum(steps)), [(float(since), float(until))]
        unknown = zip(times[:-1][np.isnan(own)], times[1:][np.isnan(own)], strict=True)
        skipped = common(united(self.skipped, ((float(a), float(b)) for a, b in unknown)), extent)
        gaps = common(self.gaps, extent)
        result = Curve(times, totals, totals, True, gaps, skipped, is_rough=self.is_rough)
        return result if result.span > 1e-3 else None

    def without(self, stretches: Stretches) -> "Curve | None":
        """Nothing of those stretches counts: not their time, their total or their peak."""
        stretches = outside(common(stretches, self.extent), self.skipped)
        if not stretches:
            return self
        skipped = united(self.skipped, stretches)
        if length(self.extent) - length(skipped) < 1e-3:
            return None
        times = np.unique(np.concatenate((self.times, np.ravel(stretches))))
        counts = overlaps(stretches, times) < np.diff(times) / 2
        steps = np.diff(np.interp(times, self.times, self.totals)) * counts
        values = totals = np.append(0.0, np.cumsum(steps))
        if not self.cumulative:
            touches = np.append(counts, False) | np.append(False, counts)
            levels = np.interp(times[touches], self.times, self.values)
            values = np.interp(times, times[touches], levels)
        return replace(self, times=times, values=values, totals=totals, skipped=skipped)


def summed(*curves: Curve | None) -> Curve | None:
    """It counts wherever any of them does."""
    present = [curve for curve in curves if curve]
    if len(present) <= 1:
        return present[0] if present else None
    times = _all_times(present)
    totals = np.zeros(len(times))
    for curve in present:
        totals += np.interp(times, curve.times, curve.totals)
    cumulative = any(curve.cumulative for curve in present)
    values = totals if cumulative else np.sum(_levels(present, times), axis=0)
    return _together(present, Curve(times, values, totals, cumulative))


def highest(curves: Sequence[Curve]) -> Curve:
    times = _all_times(curves)
    values = np.max(_levels(curves, times), axis=0)
    return _together(curves, Curve(times, values, integral(times, values), False))


def integral(times: Floats, values: Floats) -> Floats:
    totals = np.zeros(len(times))
    np.cumsum((values[1:] + values[:-1]) / 2 * (times[1:] - times[:-1]), out=totals[1:])
    return totals


def _all_times(curves: Sequence[Curve]) -> Floats:
    return np.unique(np.concatenate([curve.times for curve in curves]))


def _levels(curves: Sequence[Curve], times: Floats) -> list[Floats]:
    return [np.interp(times, curve.times, curve.values) for curve in curves]


def _together(parts: Sequence[Curve], whole: Curve) -> Curve:
    whole.is_thinned = any(part.is_thinned for part in parts)
    whole.is_rough = any(part.is_rough for part in parts)
    whole.margin = min(part.margin for part in parts)
    if any(part.gaps or part.skipped for part in parts):
        counted = united(*(outside(part.extent, part.skipped) for part in parts))
        sampled = united(*(part.sampled for part in parts))
        whole.skipped = outside(united(*(part.skipped for part in parts)), counted)
        whole.gaps = outside(united(*(part.gaps for part in parts)), sampled)
    return whole
