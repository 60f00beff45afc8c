"""From the points of one channel in a track to a curve of one stay."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.jobs.analysis.curves import Curve
from racktel.jobs.analysis.gaps import gaps_in, reaches
from racktel.jobs.analysis.reporting import UNSTATED, Reporting
from racktel.jobs.catalog import QUANTITIES, SAMPLING
from racktel.jobs.intervals import SLOWEST
from racktel.jobs.pauses import NO_PAUSES, Pauses
from racktel.jobs.signals.declaration import Sampling, Whose
from racktel.jobs.stretches import Floats, Stretches, common, length, where
from racktel.jobs.thinning import HANDOVER, SHORTEST_INTERVAL
from racktel.jobs.tracks import END_SLACK, INSTEAD, Channel, Stay, Track

_PROCESS_SLACK = 60.0  # a process that is older than the job by more did not count for it alone
_FASTER = 2.0  # than in any other interval, a counter is not believed to have risen from zero
_SAME_MOMENT = 0.01
_BRIDGED_SHARE = 0.1  # a level is drawn through its gaps if they are no more of its time


class Points(NamedTuple):
    """A track's columns, for one channel. Two of them are None where nothing was dropped."""

    times: Floats
    values: Floats
    extras: Floats | None = None
    longest: Floats | None = None
    pauses: Pauses = NO_PAUSES

    @property
    def summaries(self) -> tuple[Floats, Floats]:
        """Those two, with zeros for None."""
        if self.extras is None or self.longest is None:
            return np.zeros(len(self.times)), np.zeros(len(self.times))
        return self.extras, self.longest

    def part(self, first: int, end: int) -> "Points":
        times, values = self.times[first:end], self.values[first:end]
        if self.longest is None or not self.longest[first + 1 : end].any():
            return Points(times, values)
        extras, longest = (column[first:end] for column in self.summaries)
        pauses = self.pauses.between(first + 1, end).shifted(-first)
        return Points(times, values, extras, longest, pauses)

    def after(self, time: float, value: float) -> "Points":
        """With a point put before them."""
        times, values = (
            np.concatenate(((time,), self.times)),
            np.concatenate(((value,), self.values)),
        )
        if self.longest is None:
            return Points(times, values)
        extras, longest = (np.append((0.0, 0.0), column[1:]) for column in self.summaries)
        return Points(times, values, extras, longest, self.pauses.shifted(1))

    def before(self, time: float, value: float, extra: float = 0, longest: float = 0) -> "Points":
        """With a point put after them. The last two tell of samples dropped on the way to it."""
        times, values = np.append(self.times, time), np.append(self.values, value)
        if self.longest is None and not longest:
            return Points(times, values)
        extras, longests = map(np.append, self.summaries, (extra, longest))
        return Points(times, values, extras, longests, self.pauses)


def points_of(track: Track, since: float, until: float) -> dict[Channel, Points]:
    inside = (track.times >= since) & (track.times < until)
    # A node's opening sample may bear a time just before the start, and its closing one a time
    # just after the next run's.
    if (
        near := (track.times >= since - HANDOVER) & (track.times < until + HANDOVER) & ~inside
    ).any():
        inside |= near & _of_the_node(track)
    for end, reported in track.late_reports():
        is_then = track.times == reported
        if since < end <= until:
            inside |= is_then
        else:  # a node's reading of that moment opens the next run too
            inside &= ~is_then | _of_the_node(track)
    every = Points(track.times[inside], track.values[inside])
    if len(track.longest):
        extras, longest = (column[inside] for column in track.summaries)
        pauses = track.pauses.of_points(np.flatnonzero(inside), longest > 0)
        every = Points(every.times, every.values, extras, longest, pauses)
    bounds = track.index[inside].searchsorted(np.arange(len(track.channels) + 1)).tolist()
    return {
        channel: every.part(low, high)
        for channel, low, high in zip(track.channels, bounds, bounds[1:], strict=False)
        if low < high
    }


def _of_the_node(track: Track) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = np.array([*map(_counts_for_the_node, track.channels)])[track.index]
    return found


def _counts_for_the_node(channel: Channel) -> bool:
    return SAMPLING.get(channel.quantity) is Sampling.COUNTER and not channel.detailed


def whose(channel: Channel, stay: Stay) -> Whose:
    """A daemon that was there before the job, such as dfuse, works for all on its node."""
    is_older = 0 < channel.zero_at < stay.start - _PROCESS_SLACK
    return Whose.NODE if is_older else QUANTITIES[channel.quantity].whose


def until_the_end(channel: Channel, points: Points, stay: Stay, next_job: float) -> Points:
    """`next_job` is when another job was first on the node after this one's end."""
    quantity = QUANTITIES[channel.quantity]
    is_own = quantity.sampling is Sampling.OWN_COUNTER and whose(channel, stay) is Whose.OWN
    # The wait for an epilog that never comes must not thin out a job's own rates.
    is_left_over = stay.overdue and stay.by_id_file  # no sample was taken for its end
    slack = SHORTEST_INTERVAL if is_own or is_left_over else END_SLACK
    if stay.end is not None and _counts_for_the_node(channel):
        # The first sample since the end closes the run. A later one is of an empty node.
        closing = int(points.times.searchsorted(stay.end - _SAME_MOMENT))
        if stay.overdue and not closing:
            return points.part(0, 0)
        if closing < len(points.times) and points.times[closing] <= stay.end + slack:
            return _closed_by(points, closing, stay.end, quantity.whose)
    if stay.end is None:
        # The reading that opens the id's next run closes this one only if it lasted until then.
        latest = max(stay.last, stay.held_until) + END_SLACK
        is_later = stay.until > latest and _counts_for_the_node(channel)
        return points.part(0, int(points.times.searchsorted(latest))) if is_later else points
    if is_own and points.times[-1] == stay.end_reported < stay.end - SHORTEST_INTERVAL:
        # After a hang, the final total can bear the time of a poll that was due before the end.
        return points._replace(times=np.append(points.times[:-1], stay.end))
    if points.times[-1] <= stay.end + slack:
        return points
    count = int(points.times.searchsorted(stay.end + slack, "right"))
    own = points.part(0, count)
    # If the end lies among samples that were dropped, the way to it is no gap.
    longest = 0.0
    if count and points.longest is not None:
        longest = max(min(float(points.longest[count]), stay.end - own.times[-1]), 0.0)
    if quantity.sampling is Sampling.OWN_COUNTER or quantity.is_final:
        # A job's own totals hold however late they are read, but a node that does not know of
        # the end goes on adding to them.
        end = stay.end + slack if count and own.times[-1] >= stay.end else stay.end
        return own.before(end, points.values[count if stay.overdue else -1], 0, longest)
    following, value = points.times[count], points.values[count]
    is_short = count and own.times[-1] < stay.end - (_SAME_MOMENT if is_left_over else HANDOVER)
    if is_short and quantity.sampling is Sampling.LEVEL and longest:
        level = own.values[-1]
        return own.before(stay.end, level, level * (stay.end - own.times[-1]), longest)
    if is_short and quantity.sampling is Sampling.COUNTER and following < stay.end + SLOWEST:
        # No sample was taken at the end. An empty node draws power, but does nothing else.
        if quantity.whose is Whose.APPORTIONED and value >= own.values[-1]:
            return own.before(stay.end, _meter_at(stay.end, points, count), 0, longest)
        if quantity.whose is not Whose.APPORTIONED and following < next_job + HANDOVER:
            return own.before(stay.end, value, 0, longest)
    return own


def _closed_by(points: Points, closing: int, end: float, owner: Whose) -> Points:
    """The wait for a late sample must not thin out a short job's rates, nor add to its energy."""
    if not closing or points.times[closing] <= end + SHORTEST_INTERVAL:
        return points.part(0, max(closing + 1, 2))
    whole = points.part(0, closing + 1)
    times, values = whole.times.copy(), whole.values.copy()
    if owner is Whose.APPORTIONED and values[-1] >= values[-2]:
        values[-1] = _meter_at(end, points, closing)
    times[-1] = end
    return whole._replace(times=times, values=values)


def _meter_at(end: float, points: Points, count: int) -> float:
    """Power falls when a job ends, so until then the last interval's is likelier than the mean."""
    times, values = points.times, points.values
    evenly = float(np.interp(end, times, values))
    if count < 2 or (seconds := times[count - 1] - times[count - 2]) < HANDOVER:
        return evenly
    power = (values[count - 1] - values[count - 2]) / seconds
    return float(
        np.clip(values[count - 1] + power * (end - times[count - 1]), evenly, values[count])
    )


def level_curve(
    points: Points, stay: Stay, holds: bool, reporting: Reporting = UNSTATED
) -> Curve | None:
    """If it `holds`, its first and last samples also count for the time to the stay's ends."""
    if not len(points.times):
        return None
    gaps, reach, is_rough = gaps_in(points, reporting)
    ahead, behind = reaches(points.times, stay, reach, reporting.stated)
    # A shared node's readings from before and after the stay may lie with another job.
    gaps = [(a, b) for a, b in gaps if not _is_at_the_edge(a, b, stay, ahead, behind)]
    edges = (points.times[0] - stay.start, ahead), (stay.finish - points.times[-1], behind)
    lead, tail = (float(edge) if 0 < edge <= most else 0.0 for edge, most in edges)
    if holds and lead:
        points = points.after(stay.start, points.values[0])
    if holds and tail:
        points = points.before(stay.finish, points.values[-1])
    times, values, extras, longest, *_ = points
    areas = (values[1:] + values[:-1]) / 2 * (times[1:] - times[:-1])
    if extras is not None and longest is not None:
        areas = np.where(longest[1:] > 0, extras[1:], areas)
    totals = np.zeros(len(times))
    areas.cumsum(out=totals[1:])
    margin = 0.0 if holds else lead + tail
    curve = Curve(times, values, totals, False, gaps, (), longest is not None, margin, is_rough)
    if holds and gaps and _are_much(gaps, common(curve.extent, [(stay.start, stay.finish)])):
        return curve.without(gaps) if curve.span - length(gaps) > HANDOVER else None
    return curve


def _are_much(gaps: Stretches, within: Stretches) -> bool:
    return length(common(gaps, within)) > _BRIDGED_SHARE * length(within)


def _is_at_the_edge(since: float, until: float, stay: Stay, ahead: float, behind: float) -> bool:
    """Whether a gap lies outside the stay, but for so many seconds at its start or finish."""
    is_before = since < stay.start - HANDOVER and until <= stay.start + ahead
    return is_before or (until > stay.finish + END_SLACK and since >= stay.finish - behind)


def counter_curve(
    channel: Channel,
    points: Points,
    stay: Stay,
    begins: list[float],
    reporting: Reporting = UNSTATED,
) -> Curve | None:
    """`begins` are when other runs began, at which TACC Stats restarts event counters."""
    is_own = QUANTITIES[channel.quantity].sampling is Sampling.OWN_COUNTER
    if is_own and whose(channel, stay) is Whose.OWN:
        points = _from_zero(points, min(max(channel.zero_at, stay.start), points.times[0]))
    times, values, extras, longest, *_ = points
    if len(times) < 2:
        return None
    steps = values[1:] - values[:-1]
    counted, (gaps, _, is_rough) = steps, gaps_in(points, reporting)
    skipped: Stretches = ()
    if steps.min() < 0:
        after_drop = steps + channel.wraps_at if channel.wraps_at else values[1:]
        untold = _untold(channel, points)
        if untold.all():
            return None
        is_reset = ~untold & ~_outdated(points) if is_own else ~untold
        counted = np.where(steps < 0, after_drop * is_reset, steps)
        skipped = where(untold, times)
    if extras is not None and longest is not None:
        counted = np.where(longest[1:] > 0, steps + extras[1:], counted)
    if channel.wraps_at and begins and channel.quantity != "cpu_energy":
        restarted = np.isin(times[1:], begins)
        if restarted.all():
            return None
        counted[restarted] = 0
    totals = np.zeros(len(times))
    counted.cumsum(out=totals[1:])
    return Curve(times, totals, totals, True, gaps, skipped, longest is not None, 0.0, is_rough)


def _untold(channel: Channel, points: Points) -> NDArray[np.bool_]:
    """The intervals in which a counter dropped, and did not begin again at zero."""
    drops = (np.diff(points.values) < 0) & (not channel.wraps_at)
    if points.longest is not None:
        drops &= points.longest[1:] == 0
    # A restarted collector begins a meter at whatever its register holds.
    if QUANTITIES[channel.quantity].whose is Whose.APPORTIONED:
        return drops
    # If only one device of a sum counts afresh, what is left is the others' whole past.
    return drops & _too_much_from_zero(points) & (INSTEAD in channel.member)


def _outdated(points: Points) -> NDArray[np.bool_]:
    """A collector that was killed may report the total that it had last saved, a little lower."""
    return _too_much_from_zero(points) & (points.values[1:] > points.values[:-1] / 2)


def _too_much_from_zero(points: Points) -> NDArray[np.bool_]:
    """For each interval, whether a counter cannot have reached its value within that."""
    steps, lengths = np.diff(points.values), np.diff(points.times)
    fastest = (steps / np.maximum(lengths, SHORTEST_INTERVAL)).max(initial=0)
    is_too_much: NDArray[np.bool_] = points.values[1:] > _FASTER * fastest * lengths
    return is_too_much


def _from_zero(points: Points, zero_at: float) -> Points:
    """What an opening sample already holds goes to the first interval, not into a spike."""
    if points.times[0] - zero_at >= SHORTEST_INTERVAL or len(points.times) == 1:
        return points.after(min(zero_at, points.times[0] - 1e-3), 0.0)
    times, values = points.times.copy(), points.values.copy()
    times[0], values[0] = zero_at, 0.0
    return points._replace(times=times, values=values)
