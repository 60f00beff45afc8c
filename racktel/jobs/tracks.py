"""A track: the samples of one job id on one host, thinned to a bounded size.

Which samples stay depends only on their times and values, never on when or how often they
arrived. That is what makes duplicate, late and out-of-order data harmless.
"""

from array import array
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from racktel.jobs.catalog import SAMPLING
from racktel.jobs.packing import pack, unpack
from racktel.jobs.signals.declaration import Sampling

Floats: TypeAlias = NDArray[np.float64]

MAX_CHANNELS = 50_000
BUCKETS = 128  # a channel keeps about this many samples of a run at most
_DETAILED_BUCKETS = 512
_FULL_DETAIL_CHANNELS = 256
_MARK_BUCKETS = 2**16
_REUSED_AFTER = 30 * 86400  # a start with no end before it is a new run only after this long
_STRAY_SECONDS = 86400
# In a member's name, between what is summed and the devices that there were at the time.
INSTEAD = "~"
EARLIEST, LATEST = 1e6, 2.0**33  # times outside these are no dates


class Channel(NamedTuple):
    """One series of a quantity."""

    quantity: str
    member: str = ""  # a GPU, a process, a set of devices
    wraps_at: float = 0.0  # 0: a drop is a reset
    zero_at: float = 0.0  # when an own counter began; 0: with the job
    detailed: bool = False  # the store is the only home of this data, so keep more of it


START, END = Channel("start"), Channel("end")


def info_channel(facts: dict[str, str]) -> Channel:
    return Channel("info", msgspec.json.encode(facts, order="sorted").decode())


class Samples(msgspec.Struct, array_like=True):
    """Points of one job on one host, as they wait in the inbox."""

    raw_id: str
    cluster: str
    host: str
    channels: list[Channel] = []
    times: list[float] = []
    values: list[float] = []

    def add(self, channel: Channel, time: float, value: float = 1.0) -> None:
        self.channels.append(channel)
        self.times.append(time)
        self.values.append(value)


class Stay(NamedTuple):
    """One run on one host: its points are those from `start` up to `until`."""

    start: float
    end: float | None
    last: float
    until: float


@dataclass
class Track:
    """Points are sorted by channel, then time."""

    channels: list[Channel]
    index: NDArray[np.int32]
    times: Floats
    values: Floats

    def pack(self) -> bytes:
        columns = self.index.astype("<i4"), self.times.astype("<f8"), self.values.astype("<f8")
        return pack((self.channels, *(column.tobytes() for column in columns)))

    @staticmethod
    def unpack(data: bytes) -> "Track":
        channels, index, times, values = unpack(data, tuple[list[Channel], bytes, bytes, bytes])
        numbers = np.frombuffer(times, "<f8"), np.frombuffer(values, "<f8")
        return Track(channels, np.frombuffer(index, "<i4"), *numbers)

    def marks(self, channel: Channel) -> list[float]:
        if channel not in self.channels:
            return []
        found: list[float] = self.times[self.index == self.channels.index(channel)].tolist()
        return found

    def run_starts(self) -> list[float]:
        """A start that is only said again, as by a restarted collector, opens no run."""
        ends = self.marks(END)
        starts: list[float] = []
        for start in self.marks(START):
            if (
                not starts
                or start - starts[-1] > _REUSED_AFTER
                or any(starts[-1] <= end <= start for end in ends)
            ):
                starts.append(start)
        return starts

    def stays(self) -> list[Stay]:
        starts, ends = self.run_starts(), self.marks(END)
        stays = []
        for start, until in zip([-np.inf, *starts], [*starts, np.inf], strict=True):
            times = self.times[(self.times >= start) & (self.times < until)]
            if not len(times):
                continue
            first, last = float(times.min()), float(times.max())
            # An end at the very time of a start closes the run before, if there is one.
            own = [t for t in ends if start < t <= until or (t == start == starts[0])]
            if start == -np.inf and until < np.inf:
                own = [t for t in own if t < until]
                if not own and until - last < _STRAY_SECONDS:
                    continue  # taken a moment before the begin, where counters restart
            stays.append(Stay(first, min(own, default=None), last, until))
        return stays


class Arrivals:
    """Gathers samples compactly, in any order."""

    def __init__(self) -> None:
        self._places: dict[Channel, int] = {}
        self._index, self._times, self._values = array("i"), array("d"), array("d")

    def add(self, samples: Samples) -> None:
        places = self._places
        self._index.extend([places.setdefault(one, len(places)) for one in samples.channels])
        self._times.extend(samples.times)
        self._values.extend(samples.values)

    def track(self) -> Track:
        """Not yet sorted: pass it to `merge`."""
        numbers = np.array(self._times), np.array(self._values)
        return Track([*self._places], np.array(self._index, np.int32), *numbers)


def merge(tracks: list[Track]) -> tuple[Track, int]:
    """Their union, thinned; and how many points were lost to the limit on channels."""
    channels = sorted({one for track in tracks for one in track.channels}, key=_priority)
    places = {channel: place for place, channel in enumerate(channels)}
    index = np.concatenate(
        [np.array([places[c] for c in track.channels], np.int32)[track.index] for track in tracks]
    )
    times = np.concatenate([track.times for track in tracks])
    values = np.concatenate([track.values for track in tracks])
    order = np.lexsort((-values, times, index))
    kept = order[index[order] < MAX_CHANNELS]
    lost = len(order) - len(kept)
    kept = kept[_changes(index[kept], times[kept])]
    return _thinned(Track(channels[:MAX_CHANNELS], index[kept], times[kept], values[kept])), lost


def _priority(channel: Channel) -> tuple[bool, Channel]:
    """Only DAOS has a channel for each process, so those are the ones to lose."""
    return channel.quantity.startswith("daos_"), channel


def _changes(*columns: NDArray[np.generic]) -> NDArray[np.bool_]:
    """Where a run of equal rows begins."""
    begins = np.zeros(len(columns[0]), np.bool_)
    begins[:1] = True
    for column in columns:
        begins[1:] |= column[1:] != column[:-1]
    return begins


def _thinned(track: Track) -> Track:
    """Keep each run's first and last point, and one in each bucket of time.

    Buckets are a power of two long and aligned on the epoch, so that a longer run's buckets are
    unions of a shorter one's, and thinning twice is the same as thinning once.
    """
    index, times, values = track.index, track.times, track.values
    kinds = [SAMPLING.get(channel.quantity, Sampling.LEVEL) for channel in track.channels]
    halvings = (len(kinds) // _FULL_DETAIL_CHANNELS).bit_length()
    limits = np.array([_limit(c, k, halvings) for c, k in zip(track.channels, kinds, strict=True)])
    firsts = _changes(index, np.searchsorted(track.run_starts(), times, "right"))
    lasts = np.roll(firsts, -1)
    wanted = (times[lasts] - times[firsts]) / limits[index[firsts]]
    widths = 2.0 ** np.ceil(np.log2(np.maximum(wanted, 2.0**-6)))
    group = np.cumsum(firsts) - 1
    keep = _changes(group, np.floor(times / widths[group]))
    peaks = np.flatnonzero((np.array(kinds) == Sampling.PEAK)[index])
    bucket = np.cumsum(keep)[peaks]
    by_height = np.lexsort((-values[peaks], bucket))
    keep[peaks] = False
    keep[peaks[by_height[_changes(bucket[by_height])]]] = True
    keep |= firsts | lasts
    return Track(track.channels, index[keep], times[keep], values[keep])


def _limit(channel: Channel, kind: Sampling, halvings: int) -> int:
    if kind is Sampling.MARK:
        return _MARK_BUCKETS
    if kind is Sampling.FACT or "/" in channel.quantity:  # only their totals are shown
        return 4
    if channel.detailed:
        return _DETAILED_BUCKETS
    return max(BUCKETS >> halvings, 8) if channel.quantity.startswith("daos_") else BUCKETS
