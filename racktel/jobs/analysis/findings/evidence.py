"""What every rule is given to judge a run by."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from racktel.config.settings import ByteSize, Duration, Settings, setting
from racktel.jobs.analysis.usage import MIB, Usage
from racktel.jobs.identity import host_order, nodelist_of
from racktel.jobs.model import Job, Timeline

IO_SIGNALS = ("daos_read", "daos_write", "lustre", "disk")
_NAMED_HOSTS = 20


class ActivitySettings(Settings):
    shortest_sampled: Duration = setting(
        "In a shorter run, start-up is all there is to see.", default=Duration(5)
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


class Evidence:
    """Unless `sampled`, there is only `job` to go by."""

    def __init__(
        self,
        job: Job,
        usage: Usage | None,
        timelines: Mapping[str, Timeline],
        activity: ActivitySettings,
    ) -> None:
        self.job, self.timelines, self.activity = job, timelines, activity
        self._usage = usage
        self.sampled = usage is not None and usage.last - usage.start >= activity.shortest_sampled

    @cached_property
    def usage(self) -> Usage:
        return self._usage or Usage(0, 0)

    @cached_property
    def gpu_hosts(self) -> set[str]:
        """Those with a GPU that did work."""
        return {
            host for (host, _), mean in self.usage.gpus.items() if mean >= self.activity.idle_gpu
        }

    @cached_property
    def idle(self) -> dict[str, float]:
        """The hosts that did no work of any kind, and the cores that each kept busy."""
        limits, cpus = self.activity, self.usage.cpus
        return {
            host: cores
            for host, cores in self.usage.means["cpu"].items()
            if cores < min(limits.idle_cores, limits.idle_share * cpus.get(host, 1))
            and host not in self.gpu_hosts
            and not self.does_io(host)
        }

    @cached_property
    def busy(self) -> dict[str, float]:
        """The other hosts, likewise."""
        return {h: cores for h, cores in self.usage.means["cpu"].items() if h not in self.idle}

    def does_io(self, host: str) -> bool:
        means, limits = self.usage.means, self.activity
        moved = sum(means[name].get(host, 0) for name in IO_SIGNALS)
        return moved >= limits.busy_io or means["metadata"].get(host, 0) >= limits.busy_metadata


def first_hosts(hosts: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(hosts), key=host_order)[:_NAMED_HOSTS])


def named_hosts(hosts: Iterable[str]) -> str:
    every = set(hosts)
    more = len(every) - _NAMED_HOSTS
    return nodelist_of(first_hosts(every)) + (f" and {more:,} more" if more > 0 else "")
