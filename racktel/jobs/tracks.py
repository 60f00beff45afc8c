"""A track: the samples of one job id on one host. `thinning` keeps its size bounded."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from racktel.jobs.packing import pack, unpack
from racktel.jobs.pauses import NO_PAUSES, Pauses
from racktel.jobs.stretches import Floats

BUCKETS = 128  # a channel keeps about this many samples of a run at most
# However long the run, its last hours are kept in steps of this many seconds, to show a hang.
RECENT_STEP, RECENT_STEPS = 1024, 14
# In a member's name, between what is summed and the devices that there were at the time.
INSTEAD = "~"
WITNESS = INSTEAD  # the member of a counter that has no devices, only series that bear on them
PART_END = "\t"  # in a member's name, after what `Feed.part` calls it
EARLIEST, LATEST = 1e6, 2.0**33  # times outside these are no dates
END_SLACK = 5.0  # the closing sample is taken a moment after the end
# What belongs to no one job is kept under ids that begin like this, one for each host and period.
NODE_PREFIX = "\tnode "
NODE_PERIOD = 8192
# What a storage server counted for a job is a track too, on a host whose name begins like this.
# After the server's name and a tab it has the uid that did the I/O, or ANY_UID.
SERVER_PREFIX = "\tserver "
ANY_UID = "any"

_REUSED_AFTER = 30 * 86400  # a start with no end before it is a new run only after this long
_STRAY_SECONDS = 86400
_SAME_MARK = 1e-3  # marks are rounded, and values are not
_VANISHED_SECONDS = 120


class Channel(NamedTuple):
    """One series of a quantity."""

    quantity: str
    member: str = ""  # a GPU, a process, a set of devices
    wraps_at: float = 0.0  # 0: a drop is a reset
    zero_at: float = 0.0  # when an own counter began; 0: with the job
    detailed: bool = False  # the store is the only home of this data, so keep more of it
    terms: bytes = b""  # the series that bore on it, if those could be several; see `terms.py`
    source: bytes = b""  # whose series those are, among the host's receivers


START = Channel("start")
END = Channel("end")  # its value is the time of the report that said so, or else 1
COMPANY = Channel("job_company")  # 1 from each sample at which the node had another job
SUSPENDED = Channel("job_suspended")  # likewise
TENANTS = Channel("node_tenants")  # of a shared node: a number that changes when its jobs do
# How often a source is polled. The members list the quantities that it gave, with spaces between.
STATED_INTERVAL = "source_interval"
# Quantities that begin like this are in a job's own reports, which have their interval in them.
OF_A_REPORT = "job_"
_OWN_CPU, _OWN_CPUS, _OWN_MEMORY = Channel("job_cpu"), Channel("job_cpus"), Channel("job_memory")
_RESTARTS, _NODES = Channel("job_restarts"), Channel("job_nodes")
_OVERDUE_POLL = 1.0  # seconds
_BY_ID_FILE, _LATEST_END = Channel("job_ended", "id_file"), Channel("job_latest_end")
_CHANNELS = msgspec.msgpack.Decoder(list[Channel])
_RECENT_LISTS = 4


def info_channel(facts: dict[str, str]) -> Channel:
    return Channel("info", msgspec.json.encode(facts, order="sorted").decode())


def node_id(host: str, time: float) -> str:
    return f"{NODE_PREFIX}{int(time // NODE_PERIOD)} {host}"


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


class StoredSamples(msgspec.Struct, array_like=True):
    """`Samples` as they are read back. Each report repeats its channels, so those stay encoded."""

    raw_id: str
    cluster: str
    host: str
    channels: msgspec.Raw
    times: list[float]
    values: list[float]


class Stay(NamedTuple):
    """One run on one host, by that host's clock: its points are from `start` up to `until`."""

    start: float
    end: float | None
    last: float
    until: float
    vanished: float | None = None  # when its cgroup went, if the node still reports it after that
    cpus: float | None = None  # as the node says
    began: bool = False  # `start` is a start, and not merely the first sample
    skew: float = 0.0  # how far the host's clock is ahead
    overdue: bool = False  # the node went on reporting it after `end`, which is known otherwise
    restarts: float = 0.0  # how often the job had been requeued, if a hook said so
    nodes: int = 0  # how many the job has in all, if the node says so
    by_id_file: bool = False  # that gave its end, which may be only the next job's begin
    latest_end: float | None = None  # set if `end` is only when it is last known to have run
    held_until: float = 0.0  # accounting's end, if the node was not heard or did not look so long
    end_reported: float = 0.0  # the time on the report that gave the end, if that is known
    hung_at_the_end: bool = False  # that report bears the time of a poll that was long overdue

    @property
    def finish(self) -> float:
        return self.last if self.end is None else self.end


class _Packed(msgspec.Struct, array_like=True):
    """It is stored by position. The first release wrote the first four fields."""

    channels: list[Channel]
    index: bytes
    times: bytes
    values: bytes
    extras: bytes = b""
    longest: bytes = b""
    cuts: list[float] = []
    dropped: int = 0
    pause_counts: bytes = b""
    pause_seconds: bytes = b""
    pause_rows: bytes = b""  # how many of those each point has


@dataclass
class Track:
    """Points are sorted by channel, then time.

    Where samples were dropped before a point, `longest` is the longest time between any two of
    them, `pauses` has all those times, and `extras` what the kept points alone would not tell: a
    level's integral, or what a counter lost by resets and wraps. The two columns are 0 elsewhere,
    and empty if nothing was dropped.
    """

    channels: list[Channel]
    index: NDArray[np.int32]
    times: Floats
    values: Floats
    extras: Floats = field(default_factory=lambda: np.empty(0))
    longest: Floats = field(default_factory=lambda: np.empty(0))
    cuts: list[float] = field(default_factory=list)  # times around which samples were kept
    dropped: int = 0  # how many samples those columns stand for
    pauses: Pauses = NO_PAUSES

    @property
    def summaries(self) -> list[Floats]:
        """Those two columns, with zeros for one that is empty."""
        columns = self.extras, self.longest
        return [column if len(column) else np.zeros(len(self.times)) for column in columns]

    @summaries.setter
    def summaries(self, columns: Sequence[Floats]) -> None:
        self.extras, self.longest = columns

    def pack(self) -> bytes:
        index, times, values, extras, longest = (
            self.index.astype("<i4").tobytes(),
            *(
                c.astype("<f8").tobytes()
                for c in (self.times, self.values, self.extras, self.longest)
            ),
        )
        columns = index, times, values, extras, longest
        places, counts, seconds = self.pauses
        pauses = counts.astype("<f4"), seconds.astype("<f8"), np.bincount(places).astype("u1")
        as_bytes = (column.tobytes() for column in pauses)
        return pack(_Packed(self.channels, *columns, self.cuts, self.dropped, *as_bytes))

    @staticmethod
    def unpack(data: bytes) -> "Track":
        found = unpack(data, _Packed)
        times, values, extras, longest = (
            np.frombuffer(column, "<f8")
            for column in (found.times, found.values, found.extras, found.longest)
        )
        index = np.frombuffer(found.index, "<i4")
        rows = np.frombuffer(found.pause_rows, "u1")
        places = np.repeat(np.arange(len(rows)), rows)
        counts = np.frombuffer(found.pause_counts, "<f4", len(places)).astype(np.float64)
        pauses = Pauses(places, counts, np.frombuffer(found.pause_seconds, "<f8", len(places)))
        columns = index, times, values, extras, longest
        return Track(found.channels, *columns, found.cuts, found.dropped, pauses)

    def without(self, places: Sequence[int]) -> "Track":
        """Less the channels at those places."""
        is_kept = ~np.isin(np.arange(len(self.channels)), places)
        kept = is_kept[self.index]
        index = (np.cumsum(is_kept, dtype=np.int32) - 1)[self.index[kept]]
        channels = [*compress(self.channels, is_kept.tolist())]
        rest = Track(channels, index, self.times[kept], self.values[kept])
        rest.cuts, rest.dropped = self.cuts, self.dropped
        if len(self.longest):
            rest.summaries = [column[kept] for column in self.summaries]
            rest.pauses = self.pauses.of_points(np.flatnonzero(kept), rest.longest > 0)
        return rest

    def points(self, channel: Channel) -> slice:
        if channel not in self.channels:
            return slice(0, 0)
        place = self.channels.index(channel)
        return slice(*self.index.searchsorted(np.array((place, place + 1), np.int32)).tolist())

    def marks(self, channel: Channel) -> list[float]:
        found: list[float] = self.times[self.points(channel)].tolist()
        return found

    def run_starts(self, accounted_ends: Sequence[float] = ()) -> list[float]:
        """A start that is only said again, as by a restarted collector, opens no run."""
        ends = [*self.marks(END), *accounted_ends]
        starts: list[float] = []
        for start in self.marks(START):
            if (
                not starts
                or start - starts[-1] > _REUSED_AFTER
                or any(starts[-1] <= end <= start for end in ends)
            ):
                starts.append(start)
        return starts

    def stays(self, accounted_ends: Sequence[float] = ()) -> list[Stay]:
        starts, ends = self.run_starts(accounted_ends), self.marks(END)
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
            end = max(own, default=None)
            if end is not None and self._goes_on(end, until):
                end = None
            reported = 0.0 if end is None else self._reported(end)
            has_hung = 0 < reported < (end or 0) - _OVERDUE_POLL
            cpus, latest_end = self._last(_OWN_CPUS, first, until), None
            if end is not None and (latest_end := self._latest_end(end, until)):
                end = max(end, self._ran_until(first, min(latest_end, last), until, cpus))
            vanished = self._vanished(first, end or last)
            stay = Stay(first, end, last, until, vanished, cpus, start > -np.inf)
            restarts, nodes = (self._last(one, first, until) or 0.0 for one in (_RESTARTS, _NODES))
            stay = stay._replace(
                by_id_file=self._has(_BY_ID_FILE, first, until),
                latest_end=latest_end,
                end_reported=reported,
                hung_at_the_end=has_hung,
            )
            stays.append(stay._replace(restarts=restarts, nodes=int(nodes) * (0 < nodes < 1e6)))
        return stays

    def _latest_end(self, end: float, until: float) -> float | None:
        """It goes by its value, since its report may come after the id's next start."""
        said = self.values[self.points(_LATEST_END)]
        own = said[(said >= end) & (said <= until + _SAME_MARK)]
        return float(own[-1]) if len(own) else None

    def _ran_until(self, start: float, latest: float, until: float, cpus: float | None) -> float:
        """For a run whose end nobody saw. A collector that was killed knows only what it had
        saved, while later samples may be here, and CPU time that it cannot have used at once.
        """
        heard = self.times[self.points(COMPANY)]
        seen = float(heard[heard < latest - END_SLACK].max(initial=start))
        own = self.points(_OWN_CPU)
        times, used = self.times[own], self.values[own]
        before, whole = used[(times >= start) & (times <= seen)], self._last(_OWN_CPU, start, until)
        if not (len(before) and whole):
            return seen
        pace = max(cpus or 0, float(before[-1]) / max(seen - start, END_SLACK))
        return min(seen + max(whole - float(before[-1]), 0) / pace, latest) if pace else seen

    def _last(self, channel: Channel, since: float, until: float) -> float | None:
        own = self.points(channel)
        values = self.values[own][(self.times[own] >= since) & (self.times[own] < until)]
        return float(values[-1]) if len(values) else None

    def _has(self, wanted: Channel, since: float, until: float) -> bool:
        """Whatever its terms."""
        own = (one for one in self.channels if one[:2] == wanted[:2])
        return any(self._last(one, since, until) is not None for one in own)

    def late_reports(self) -> list[tuple[float, float]]:
        """Ends that were reported only after the id's next start, and the times of the reports."""
        ends, starts = self.points(END), self.marks(START)
        pairs = zip(self.times[ends].tolist(), self.values[ends].tolist(), strict=True)
        return [(end, at) for end, at in pairs if any(end <= start < at for start in starts[1:])]

    def _goes_on(self, end: float, until: float) -> bool:
        """Slurm can remove a job's cgroup between two steps, which looks like an end at first."""
        reported, heard = self._reported(end), self.times[self.points(COMPANY)]
        return bool(reported and ((heard > reported + END_SLACK) & (heard < until)).any())

    def _reported(self, end: float) -> float:
        """The time on the last report of that end, or 0 if it was not kept."""
        ends = self.points(END)
        reported = float(self.values[ends][self.times[ends] == end].max())
        return reported * (reported > EARLIEST)

    def _vanished(self, start: float, finish: float) -> float | None:
        """A node of the first release reports a job whose cgroup is gone, but with no memory."""
        points = self.points(_OWN_MEMORY)
        memory = self.times[points]
        memory = memory[: memory.searchsorted(finish, "right")]
        if not len(memory) or not start < memory[-1] < finish - _VANISHED_SECONDS:
            return None
        cpu = self.points(_OWN_CPU)
        used = self.values[cpu][(self.times[cpu] > memory[-1]) & (self.times[cpu] <= finish)]
        if len(used) < 3 or used[0] != used[-1]:
            return None
        thinned = self.longest[points][len(memory) - 1] if len(self.longest) else 0.0
        interval = thinned or (memory[-1] - memory[-2] if len(memory) > 1 else 0.0)
        return float(memory[-1] + interval)


class Arrivals:
    """Gathers samples compactly, in any order."""

    def __init__(self) -> None:
        self._places: dict[Channel, int] = {}
        self._recent: dict[bytes, array[int]] = {}  # the places of a list of channels
        self._index, self._times, self._values = array("i"), array("d"), array("d")

    def add(self, samples: StoredSamples) -> None:
        encoded, places = bytes(samples.channels), self._places
        if (index := self._recent.get(encoded)) is None:
            if len(self._recent) >= _RECENT_LISTS:
                self._recent.clear()
            own = [places.setdefault(one, len(places)) for one in _CHANNELS.decode(encoded)]
            index = self._recent[encoded] = array("i", own)
        self._index.extend(index)
        self._times.extend(samples.times)
        self._values.extend(samples.values)

    def track(self) -> Track:
        """Not yet sorted: pass it to `thinning.joined`."""
        numbers = np.array(self._times), np.array(self._values)
        return Track([*self._places], np.array(self._index, np.int32), *numbers)
