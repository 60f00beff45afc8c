"""Leaves out each sum that lacks series which its source had at the time. See `terms.py`."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from racktel.jobs.analysis.points import Points
from racktel.jobs.catalog import SAMPLING
from racktel.jobs.pauses import Pauses
from racktel.jobs.signals.declaration import Sampling
from racktel.jobs.stretches import Floats
from racktel.jobs.terms import families, lacks
from racktel.jobs.tracks import WITNESS, Channel

_LASTING = 3  # readings without a series, after which its device counts as gone or not yet there
_LONG_LASTING = 20  # the same, where a reading was also cut just so
_MOST_SETS = 256  # of series for one sum; with more, the narrowest are only witnesses

_Chosen = tuple[Points, NDArray[np.bool_] | None]  # None chooses all


def whole_sums(found: Mapping[Channel, Points]) -> dict[Channel, Points]:
    """By channels that no longer name their terms."""
    believed: dict[Channel, list[_Chosen]] = {}
    for channel, points in found.items():
        if not channel.terms:
            believed[channel] = [(points, None)]
    for family in families(found):
        for channel, chosen in _believed(family, found):
            if channel.member != WITNESS:
                believed.setdefault(Channel(*channel[:5]), []).append((found[channel], chosen))
    return {channel: _together(believed[channel]) for channel in sorted(believed)}


def _believed(
    family: Sequence[Channel], found: Mapping[Channel, Points]
) -> Iterator[tuple[Channel, NDArray[np.bool_] | None]]:
    if len(family) == 1:
        yield family[0], None
        return
    firsts, lasts = np.array([found[one].times[[0, -1]] for one in family]).T
    for place, channel in enumerate(family[:_MOST_SETS]):
        points = found[channel]
        chosen, was_a_piece = np.ones(len(points.times), np.bool_), False
        for other in np.flatnonzero((firsts <= lasts[place]) & (lasts >= firsts[place])).tolist():
            if other != place and lacks(channel, family[other]):
                chosen &= (points.times < firsts[other]) | (points.times > lasts[other])
                was_a_piece |= bool(np.isin(points.times, found[family[other]].times).any())
                if not chosen.any():
                    break
        if was_a_piece and chosen.sum() < _LONG_LASTING:
            continue
        if 0 < chosen.sum() < _LASTING:  # the rest of such a reading may be lost, or on its way
            wider = [n for n, other in enumerate(family) if n != place and lacks(channel, other)]
            # A job's own counters begin at zero, and a process has more of them as it goes on.
            is_own = SAMPLING[channel.quantity] is Sampling.OWN_COUNTER
            if wider:
                chosen &= is_own & (points.times < firsts[wider].min())
        if chosen.any():
            yield channel, chosen


def _together(parts: list[_Chosen]) -> Points:
    """Where two sources say the same thing, the one that lasted longer speaks."""
    if len(parts) == 1 and parts[0][1] is None:
        return parts[0][0]
    tables: list[Floats] = []
    pauses: list[Pauses] = []
    for points, chosen in sorted(parts, key=lambda part: -np.ptp(part[0].times)):
        times = points.times
        if chosen is None:
            chosen = np.ones(len(times), np.bool_)
            for table in tables:
                chosen &= (times < table[0, 0]) | (times > table[0, -1])
        if chosen.any():
            own = points.pauses.of_points(np.flatnonzero(chosen), chosen[chosen])
            pauses.append(own.shifted(sum(table.shape[1] for table in tables)))
            columns = times, points.values, np.roll(times, 1), *points.summaries
            tables.append(np.stack(columns)[:, chosen])
    table = np.hstack(tables)
    taken = np.unique(table[0], return_index=True)[1]
    times, values, since, extras, longest = table[:, taken]
    # A summary of dropped samples holds only while the point before it is the same.
    holds = since == np.roll(times, 1)
    held = Pauses.together(pauses).of_points(taken, holds)
    return Points(times, values, extras * holds, longest * holds, held).part(0, len(times))
