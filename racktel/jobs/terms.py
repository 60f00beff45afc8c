"""Says which series a stored sum was made of, so that a part of a reading never passes for all.

Anything on the way may cut a reading into pieces, and repeat, delay or lose one. So each set of
series is a channel of its own, and `analysis/whole_sums.py` decides which to believe.
"""

import zlib
from collections.abc import Iterable

import numpy as np

from racktel.jobs.catalog import SAMPLING
from racktel.jobs.signals.declaration import Sampling
from racktel.jobs.tracks import INSTEAD, PART_END, Channel, Track
from racktel.model.series import Series

Family = tuple[str, str, float, bytes]


def terms_of(series: Iterable[Series]) -> bytes:
    """Two bytes for each, in order."""
    names = {f"{one.metric.name}{sorted(map(repr, one.attributes))}" for one in series}
    hashes = sorted(zlib.crc32(name.encode(errors="replace")) >> 16 for name in names)
    return np.array(hashes, "<u2").tobytes()


def lacks(one: Channel, other: Channel) -> bool:
    """Whether `other` has a series that `one` has not."""
    if len(other.terms) > len(one.terms):
        return True
    own, others = (np.frombuffer(channel.terms, "<u2") for channel in (one, other))
    return bool((own.take(own.searchsorted(others), mode="clip") != others).any())


def families(channels: Iterable[Channel]) -> list[list[Channel]]:
    """Those that are one source's word on one thing, by different series. The widest first."""
    found: dict[Family, list[Channel]] = {}
    for one in channels:
        if one.terms:
            member = one.member
            if INSTEAD in member and SAMPLING.get(one.quantity) is Sampling.COUNTER:
                member = member.rpartition(PART_END)[0]
            found.setdefault((one.quantity, member, one.zero_at, one.source), []).append(one)
    return [sorted(own, key=lambda one: -len(one.terms)) for own in found.values()]


def without_pieces(track: Track) -> Track:
    """Less each sum whose samples a wider one has too, or a track would grow with each new cut."""
    places = {channel: place for place, channel in enumerate(track.channels)}
    bounds = track.index.searchsorted(np.arange(len(places) + 1)).tolist()
    useless = []
    for family in families(places):
        wider: dict[float, Channel] = {}  # the widest at each time
        for one in family if len(family) > 1 else ():
            own = slice(bounds[places[one]], bounds[places[one] + 1])
            times = track.times[own].tolist()
            others = {wider.setdefault(time, one) for time in times}
            if not track.longest[own].any() and not any(o is one or lacks(o, one) for o in others):
                useless.append(places[one])
    return track.without(useless) if useless else track
