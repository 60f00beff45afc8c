"""What every rule is given to judge a run by."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from racktel.config.settings import ByteSize, Duration, Settings, setting
from racktel.jobs.analysis.contention.model import Involvement
from racktel.jobs.events.model import Event
from racktel.jobs.identity import host_order, nodelist_of
from racktel.jobs.model import ENDED, YOUNG_SECONDS, Finding, Job, Timeline
from racktel.jobs.stretches import Stretches, common, length, outside, overlaps, united

# Importing it loads plugins' signals, and a plugin may have a rule in the same module.
if TYPE_CHECKING:
    from racktel.jobs.analysis.contention.use import FileSystemUse
    from racktel.jobs.analysis.usage import Usage

MIB = 2**20
IO_SIGNALS = ("daos_read", "daos_write", "lustre", "disk")
# NFS, GPFS, BeeGFS and downloads show only here, but so do a program's own messages.
NETWORK_SIGNALS = ("ethernet", "fabric")
_NAMED_HOSTS = 20
_MUCH_OF_A_RUN = 0.2
_NOISE = 0.03  # by which nodes that do the same I/O may differ
HIDDEN_IO = (
    " It may have been reading or writing files, which cannot be told from other jobs' traffic "
    "while a node is shared or unwatched."
)


class ActivitySettings(Settings):
    shortest_sampled: Duration = setting(
        "In a shorter run, start-up is all there is to see.", default=Duration(5)
    )
    shortest_running: Duration = setting(
        "A job that still runs is not judged before this, nor one that was stopped by then. "
        "One that finished by then gets only notes.",
        default=Duration(YOUNG_SECONDS),
    )
    least_seen: float = setting(
        "A node's averages are judged if they are over this share of the run.", default=0.75
    )
    idle_cores: float = setting("An idle node keeps fewer cores busy than this.", default=0.25)
    idle_share: float = setting("It also uses less than this share of its cores.", default=0.05)
    idle_gpu: float = setting(
        "An idle GPU is busy for less than this share of the time.", default=0.05
    )
    busy_io: ByteSize = setting(
        "A node that moves this much a second is waiting, not idle.", default=ByteSize(10 * MIB)
    )
    busy_metadata: float = setting("So is one with this many metadata calls a second.", default=100)


class Circumstances(NamedTuple):
    """What went on around a run."""

    events: Sequence[Event] = ()  # of its hosts, by their clocks; some lie just outside its time
    involvements: Sequence[Involvement] = ()  # in slowdowns of file systems
    uses: "Sequence[FileSystemUse]" = ()  # its own, of those
    is_watched: bool = False  # its hosts had collectors, whether or not their samples came


UNEVENTFUL = Circumstances()


class Evidence:
    """Unless `sampled`, there is only `job` to go by. `usage` holds none of a neighbour's doing."""

    def __init__(
        self,
        job: Job,
        usage: "Usage | None",
        timelines: Mapping[str, Timeline],
        activity: ActivitySettings,
        is_silent: bool = False,
        requested_cpus: int | None = None,
        circumstances: Circumstances = UNEVENTFUL,
    ) -> None:
        self.circumstances = circumstances
        self.job, self.timelines, self.activity = job, timelines, activity
        self._usage = usage
        self.sampled = usage is not None
        self.is_silent = is_silent  # it has not ended, and nothing has come for long
        self.requested_cpus = requested_cpus  # the scheduler may have given more
        self.found: list[Finding] = []  # by the rules so far

    @property
    def seconds(self) -> float:
        """That it has worked."""
        runtime = self.job.runtime
        return self.usage.last - self.usage.start if runtime is None else runtime

    @property
    def is_brief(self) -> bool:
        return self.seconds < self.activity.shortest_running

    @property
    def is_too_young(self) -> bool:
        """Whether all that was seen of it may be start-up."""
        finished = self.job.state in ("COMPLETED", ENDED) and not any(
            finding.code in ("failed", "node_failed", "out_of_memory") for finding in self.found
        )
        return self.seconds < self.activity.shortest_sampled or (self.is_brief and not finished)

    def hosts_named(self, code: str) -> set[str]:
        return {host for finding in self.found if finding.code == code for host in finding.hosts}

    def means(self, curve: str) -> dict[str, float]:
        """Of the hosts on which enough of it was seen."""
        spans, enough = self.usage.spans[curve], self.activity.least_seen * self.seconds
        # A counter spans an outage, but lacks the steps whose cgroups went meanwhile.
        return {
            host: mean
            for host, mean in self.usage.means[curve].items()
            if min(spans[host], self._heard[host]) >= enough
            if curve != "cpu" or host not in self.usage.cpu_in_doubt
        }

    @cached_property
    def _heard(self) -> dict[str, float]:
        """While the run was not suspended."""
        hosts = self.usage.hosts.items()
        return {host: length(outside(one.heard, one.paused)) for host, one in hosts}

    @cached_property
    def usage(self) -> "Usage":
        from racktel.jobs.analysis.usage import Usage

        return self._usage or Usage(0, 0)

    @cached_property
    def gpu_hosts(self) -> set[str]:
        """Those with a GPU that did work."""
        return {
            host for (host, _), mean in self.usage.gpus.items() if mean >= self.activity.idle_gpu
        }

    @cached_property
    def unseen_gpu_hosts(self) -> set[str]:
        """Those on which it may have worked on GPUs, of which too little was seen."""
        seen = () if self.is_brief else self.means("gpu")
        return self.usage.hosts.keys() - seen if self.job.gpus else set()

    @cached_property
    def idle(self) -> dict[str, float]:
        """The hosts that did no work of any kind, and the cores that each kept busy."""
        limits, cpus = self.activity, self.usage.cpus
        return {
            host: cores
            for host, cores in self.means("cpu").items()
            if cores < min(limits.idle_cores, limits.idle_share * cpus.get(host, 1))
            and host not in self.gpu_hosts
            and not self.does_io(host)
            and self._moved(host, NETWORK_SIGNALS) < limits.busy_io
            and host not in self.unseen_gpu_hosts
        }

    @cached_property
    def busy(self) -> dict[str, float]:
        """The other hosts, likewise."""
        return {h: cores for h, cores in self.means("cpu").items() if h not in self.idle}

    @cached_property
    def io_ranks(self) -> set[str]:
        """The hosts that do clearly more of the job's I/O than most, and so have another role."""
        moved = dict.fromkeys(self.usage.hosts, 0.0)
        for timeline in filter(None, map(self.timelines.get, IO_SIGNALS)):
            # One node often reads the input for all, and then works like the others.
            widths = np.diff(timeline.times, prepend=timeline.start)
            seen = np.isfinite(timeline.values) * widths  # not while suspended, say
            seen[seen.cumsum(axis=1) < _MUCH_OF_A_RUN * seen.sum(axis=1, keepdims=True)] = 0
            means = MIB * np.nansum(timeline.values * seen, axis=1) / seen.sum(axis=1).clip(1e-3)
            for host, rate in zip(timeline.hosts, means.tolist(), strict=True):
                moved[host] += rate
        # A node that was hardly heard says nothing of what is usual.
        rates = [moved[host] for host in self.means("cpu") or moved]
        if not rates:
            return set()
        middle = statistics.median if len(rates) > 2 else statistics.median_low
        usual = middle(rates)
        spread = middle(abs(rate - usual) for rate in rates)
        # Its extra traffic may come on top of much that all nodes have. A slow node has less.
        extra = max(self.activity.busy_io, _NOISE * usual, 6 * spread)
        least = max(min(3 * usual, usual + extra), MIB)
        return {host for host, rate in moved.items() if rate > least}

    def does_io(self, host: str) -> bool:
        means, limits = self.usage.means, self.activity
        calls = means["metadata"].get(host, 0)
        return self._moved(host) >= limits.busy_io or calls >= limits.busy_metadata

    def waits_for_io(self, host: str) -> bool:
        """For much of the run, and not only to read its input or write its results."""
        share = 0.0
        for name in (*IO_SIGNALS, "metadata"):
            if (timeline := self.timelines.get(name)) and host in timeline.hosts:
                busy = (
                    self.activity.busy_metadata
                    if name == "metadata"
                    else self.activity.busy_io / MIB
                )
                rates = timeline.values[timeline.hosts.index(host)]
                widths = np.diff(timeline.times, prepend=timeline.start)
                share += widths[rates >= busy / 2].sum() / (widths[np.isfinite(rates)].sum() or 1)
        return share >= _MUCH_OF_A_RUN and self.does_io(host)

    def worked_outside(self, stretches: Stretches) -> bool:
        """Whether it kept at least half of its cores busy at other times."""
        if not (timeline := self.timelines.get("cpu")) or not self.usage.cpus:
            return False
        is_outside = overlaps(stretches, np.append(timeline.start, timeline.times)) == 0
        cores = timeline.values[:, is_outside]
        known, given = cores[np.isfinite(cores)], statistics.mean(self.usage.cpus.values())
        return bool(len(known) and known.mean() >= given / 2)

    def may_hide_io(self, hosts: Iterable[str], since: float, until: float) -> bool:
        """Whether all those nodes may have had other jobs, and their I/O, for most of that time."""
        stays = (self.usage.hosts[host] for host in hosts)
        shared = (common(united(one.shared, one.unwatched), [(since, until)]) for one in stays)
        return all(length(own) > (until - since) / 2 for own in shared)

    def _moved(self, host: str, signals: Iterable[str] = IO_SIGNALS) -> float:
        return sum(self.usage.means[name].get(host, 0) for name in signals)


def first_hosts(hosts: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(hosts), key=host_order)[:_NAMED_HOSTS])


def named_hosts(hosts: Iterable[str]) -> str:
    every = set(hosts)
    more = len(every) - _NAMED_HOSTS
    return nodelist_of(first_hosts(every)) + (f" and {more:,} more" if more > 0 else "")
