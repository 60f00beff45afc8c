"""Joins samples into a track, and thins it without changing a total or a peak.

Which samples stay depends only on their times and values. New ones at a track's end are simply
added. For one that belongs among those already dropped, the track must be made again from all of
them, which is why the store keeps dropped samples for a while.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.jobs.catalog import QUANTITIES, SAMPLING
from racktel.jobs.pauses import Pauses
from racktel.jobs.signals.declaration import Sampling, Whose
from racktel.jobs.stretches import Floats
from racktel.jobs.tracks import (
    BUCKETS,
    COMPANY,
    END,
    END_SLACK,
    RECENT_STEP,
    RECENT_STEPS,
    STATED_INTERVAL,
    SUSPENDED,
    TENANTS,
    Channel,
    Track,
)

MAX_CHANNELS = 50_000
SHORTEST_INTERVAL = 0.5  # a rate over less is mostly rounding
HANDOVER = 2.5  # a node samples its sources within this long of a job's begin or end

_DETAILED_BUCKETS = 512
_FULL_DETAIL_CHANNELS = 256
_MARK_BUCKETS = 2**16
_TOTAL_BUCKETS = 4
_INTERVAL_BUCKETS = 32
_MOST_TURNS = 128  # of company or suspension, around which samples are kept
_MOST_DROPS = 16  # of a node's counter between two cuts, likewise
_AREA_STEP = 2.0**-16  # sums of multiples of this come out the same in any order

_Choice = NDArray[np.bool_]


class Joined(NamedTuple):
    track: Track
    lost: int  # points over the limit on channels
    is_late: bool  # something new lies before the end of the first track, which was thinned


class Thinned(NamedTuple):
    track: Track
    dropped: Track | None
    is_stale: bool  # it was thinned before at places where samples should have been kept


def joined(tracks: Sequence[Track]) -> Joined:
    """Their union. What lies among the samples that the first has dropped counts as a repeat."""
    channels = sorted({one for track in tracks for one in track.channels}, key=_priority)
    places = {channel: place for place, channel in enumerate(channels)}
    index = np.concatenate(
        [np.array([places[c] for c in track.channels], np.int32)[track.index] for track in tracks]
    )
    times = np.concatenate([track.times for track in tracks])
    values = np.concatenate([track.values for track in tracks])
    order = np.lexsort((-values, times, index))
    kept = order[index[order] < MAX_CHANNELS]
    lost, is_late, base = len(order) - len(kept), False, tracks[0]
    if len(base.longest):
        repeated, is_late = _against(base, index, times, values)
        kept = kept[~repeated[kept]]
    kept = kept[_changes(index[kept], times[kept])]
    track = Track(channels[:MAX_CHANNELS], index[kept], times[kept], values[kept])
    if any(len(one.longest) for one in tracks):
        # A summary of dropped samples holds only while the point before it is the same.
        since = np.concatenate([np.roll(one.times, 1) for one in tracks])[kept]
        holds = since == np.roll(track.times, 1)
        columns = zip(*(one.summaries for one in tracks), strict=True)
        track.summaries = [np.concatenate(column)[kept] * holds for column in columns]
        firsts = accumulate((len(one.times) for one in tracks), initial=0)
        every = Pauses.together(one.pauses.shifted(next(firsts)) for one in tracks)
        track.pauses = every.of_points(kept, holds)
        track.cuts, track.dropped = base.cuts, sum(one.dropped for one in tracks)
    return Joined(track, lost, is_late)


def _against(
    base: Track, index: NDArray[np.int32], times: Floats, values: Floats
) -> tuple[_Choice, bool]:
    """Which of the points after `base`'s own lie where it has dropped some; whether any is late."""
    count = len(base.times)
    keys = index + 1j * times  # complex numbers sort by their real part first
    at = np.minimum(keys[:count].searchsorted(keys[count:]), count - 1)
    is_before = (index[at] == index[count:]) & (times[at] >= times[count:])
    is_on = is_before & (times[at] == times[count:])
    thinned = np.append(base.longest > 0, False)
    repeated = (is_before & thinned[at]) | (is_on & thinned[at + 1])
    is_new = is_before & ~(is_on & (values[at] == values[count:]))
    matters = np.bincount(index[:count], thinned[:-1], int(index.max()) + 1) > 0
    return np.append(np.zeros(count, np.bool_), repeated), bool(
        matters[index[count:][is_new]].any()
    )


def _priority(channel: Channel) -> tuple[bool, Channel]:
    """Only DAOS has a channel for each process, so those are the ones to lose."""
    return channel.quantity.startswith("daos_"), channel


def _changes(*columns: NDArray[np.generic]) -> _Choice:
    """Where a run of equal rows begins."""
    begins = np.zeros(len(columns[0]), np.bool_)
    begins[:1] = True
    for column in columns:
        begins[1:] |= column[1:] != column[:-1]
    return begins


def thinned(track: Track, accounted_ends: Sequence[float] = ()) -> Thinned:
    """Keep one point in each bucket of time, those around each cut, and the highest between cuts.

    Buckets are a power of two long and aligned on the epoch, so that a longer run's buckets are
    unions of a shorter one's, and thinning twice is the same as thinning once.
    """
    index, times = track.index, track.times
    kinds = np.array([SAMPLING.get(one.quantity, Sampling.LEVEL) for one in track.channels])
    halvings = (len(kinds) // _FULL_DETAIL_CHANNELS).bit_length()
    limits = np.array([_limit(channel, halvings) for channel in track.channels])
    summarised = ((limits > _TOTAL_BUCKETS) & (kinds != Sampling.MARK))[index]
    was_thinned = track.longest > 0 if len(track.longest) else np.zeros(len(times), np.bool_)
    # A job that lingers after its end must not cost the run itself its detail.
    overdue = [end + END_SLACK for end in accounted_ends if end + 60 < times.max()]
    splits = sorted((*track.run_starts(accounted_ends), *overdue))
    firsts = _changes(index, np.searchsorted(splits, times, "right"))
    lasts, run = np.roll(firsts, -1), np.cumsum(firsts) - 1
    allowed = limits[index[firsts]]
    fits = (np.bincount(run) <= allowed) & (np.bincount(run, was_thinned) == 0)
    whole = fits[run] & summarised
    widths = 2.0 ** np.ceil(np.log2(np.maximum((times[lasts] - times[firsts]) / allowed, 2.0**-6)))
    keep = _changes(run, np.floor(times / widths[run]))
    cuts: list[float] = []
    if not (keep | whole | lasts).all() or track.dropped:
        cuts, pieces = _pieces(track, run)
        cuts = sorted((*cuts, *splits))
        by_height = np.flatnonzero((kinds == Sampling.PEAK)[index] & ~whole)
        buckets = np.cumsum(keep, dtype=np.intp)
        keep[by_height] = False
        keep[_highest(track.values, buckets, by_height)] = True
        recent = times // RECENT_STEP > times[lasts][run] // RECENT_STEP - RECENT_STEPS
        recent &= summarised & (widths[run] > RECENT_STEP)
        keep |= recent & _changes(run, times // RECENT_STEP)
        keep |= pieces | np.roll(pieces, -1)
        keep |= _extremes(track, kinds[index], summarised, was_thinned, np.cumsum(pieces))
    keep |= whole | lasts
    if keep.all() and not track.dropped:
        return Thinned(track, None, False)
    moved = set(cuts).symmetric_difference(track.cuts)
    is_stale = bool(moved) and min(moved) < times[was_thinned].max(initial=0)
    result = _summarised(track, keep, kinds[index], summarised, was_thinned)
    gone = ~keep & summarised
    result.dropped = track.dropped + int(gone.sum())
    if result.dropped:
        result.cuts = cuts
    dropped = Track(track.channels, index[gone], times[gone], track.values[gone])
    return Thinned(result, dropped if gone.any() else None, is_stale)


def _limit(channel: Channel, halvings: int) -> int:
    kind = SAMPLING.get(channel.quantity)
    if kind is Sampling.MARK:
        return _MARK_BUCKETS
    if kind is Sampling.FACT or "/" in channel.quantity:  # only their totals are shown
        return _TOTAL_BUCKETS
    if channel.quantity == STATED_INTERVAL:
        return _INTERVAL_BUCKETS
    if channel.detailed:
        return _DETAILED_BUCKETS
    return max(BUCKETS >> halvings, 8) if channel.quantity.startswith("daos_") else BUCKETS


def _pieces(track: Track, run: NDArray[np.intp]) -> tuple[list[float], _Choice]:
    """The times at which it changes whose a reading is, and each channel's first point after."""
    cuts = [end + END_SLACK for end in track.marks(END)] + _turns(track, SUSPENDED)
    cuts = sorted(cuts + [at + side for _, at in track.late_reports() for side in (-1e-3, 1e-3)])
    piece = np.searchsorted(cuts, track.times, "right")
    if turns := _turns(track, COMPANY) + _turns(track, TENANTS):
        cuts = sorted((*cuts, *turns, *(turn + HANDOVER for turn in turns)))
        minds = np.array([_minds_company(channel) for channel in track.channels])
        piece = np.where(minds[track.index], np.searchsorted(cuts, track.times, "right"), piece)
    return cuts, _changes(run, piece)


def _minds_company(channel: Channel) -> bool:
    quantity = QUANTITIES.get(channel.quantity)
    of_the_node = quantity is not None and quantity.whose in (Whose.NODE, Whose.APPORTIONED)
    return of_the_node or channel in (COMPANY, TENANTS) or channel.zero_at > 0


def _turns(track: Track, channel: Channel) -> list[float]:
    """A moment before each sample that differs from the one before."""
    points = track.points(channel)
    turns = track.times[points][1:][np.diff(track.values[points]) != 0]
    found: list[float] = (turns[:_MOST_TURNS] - 1e-3).tolist()
    return found


def _highest(
    heights: Floats, groups: NDArray[np.intp], among: NDArray[np.intp]
) -> NDArray[np.intp]:
    """The first of each group's highest points."""
    if not len(among):
        return among
    begins = _changes(groups[among])
    tops = np.maximum.reduceat(heights[among], np.flatnonzero(begins))
    reaching: NDArray[np.intp] = among[heights[among] == tops[np.cumsum(begins) - 1]]
    return reaching[_changes(groups[reaching])]


def _extremes(
    track: Track,
    kinds: NDArray[np.intp],
    summarised: _Choice,
    was_thinned: _Choice,
    pieces: NDArray[np.intp],
) -> _Choice:
    """In each piece: a level's highest point, or the two between which a counter rose fastest."""
    keep = np.zeros(len(kinds), np.bool_)
    keep[_highest(track.values, pieces, np.flatnonzero(summarised & (kinds == Sampling.LEVEL)))] = 1
    lengths = np.diff(track.times, prepend=0)
    counts = summarised & (kinds <= Sampling.OWN_COUNTER) & ~was_thinned & ~_changes(pieces)
    rises = np.diff(track.values, prepend=0) + _lost_counts(track)
    # In single precision, so that rounding does not choose among the equal rates of a steady job.
    rates = (rises / np.maximum(lengths, SHORTEST_INTERVAL)).astype(np.float32).astype(np.float64)
    # Whether a node's counter began again at zero is judged later, from the samples around it.
    wraps = np.array([channel.wraps_at > 0 for channel in track.channels])[track.index]
    has_dropped = track.values < np.roll(track.values, 1)
    drops = np.flatnonzero(counts & has_dropped & ~wraps & (kinds == Sampling.COUNTER))
    drops = drops[np.arange(len(drops)) - pieces[drops].searchsorted(pieces[drops]) < _MOST_DROPS]
    counts[drops] = False
    fastest = _highest(rates, pieces, np.flatnonzero(counts & (lengths >= SHORTEST_INTERVAL)))
    keep[fastest] = keep[fastest - 1] = keep[drops] = keep[drops - 1] = True
    return keep


def _lost_counts(track: Track) -> Floats:
    """What to add to the step up to each point, if that is a counter's wrap or reset."""
    before = np.roll(track.values, 1)
    wraps = np.array([channel.wraps_at for channel in track.channels])[track.index]
    return np.where(track.values < before, np.where(wraps > 0, wraps, before), 0.0)


def _summarised(
    track: Track, keep: _Choice, kinds: NDArray[np.intp], summarised: _Choice, was_thinned: _Choice
) -> Track:
    times, values, kept = track.times, track.values, np.flatnonzero(keep)
    result = Track(track.channels, track.index[kept], times[kept], values[kept])
    after_kept = np.append(0, kept[:-1] + 1)
    is_thinned = ((kept > after_kept) & summarised[kept]) | was_thinned[kept]
    if is_thinned.any():
        lengths = np.diff(times, prepend=0)
        areas = np.round((values + np.roll(values, 1)) / 2 * lengths / _AREA_STEP) * _AREA_STEP
        extras = np.where(kinds <= Sampling.OWN_COUNTER, _lost_counts(track), areas)
        fresh, ways = (extras, lengths), (np.add, np.maximum)
        result.summaries = [
            np.where(is_thinned, way.reduceat(np.where(was_thinned, old, new), after_kept), 0.0)
            for way, old, new in zip(ways, track.summaries, fresh, strict=True)
        ]
        next_kept = kept.searchsorted(np.arange(len(times)))
        news = np.flatnonzero(is_thinned[next_kept] & ~was_thinned)
        every = Pauses.together((track.pauses, Pauses.single(news, lengths[news])))
        result.pauses = every._replace(places=next_kept[every.places]).merged()
    return result
