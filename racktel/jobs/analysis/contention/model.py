"""What a survey of a file system goes by, and what it tells a run."""

from dataclasses import dataclass

from racktel.config.settings import Duration, Settings, setting
from racktel.errors import BadData
from racktel.jobs.file_systems import SlowdownCause
from racktel.jobs.identity import short_host
from racktel.model.hostlist import expand_hosts


class ContentionSettings(Settings):
    rise: float = setting("Latency is high from this many times a job's usual.", default=3)
    witness_share: float = setting(
        "A file system is slow if this share of the jobs with a steady load see that.", default=0.33
    )
    shortest: Duration = setting("No slowdown is shorter than this.", default=Duration(180))
    least_waiting: float = setting(
        "A job suffers only if one of its nodes waits this many seconds a second.", default=0.1
    )
    servers: dict[str, str] = setting(
        "The hosts that serve a file system, as in `{'lustre:scratch': 'oss[1-8],mds1'}`.",
        default={},
    )

    def check(self) -> None:
        if self.rise < 1.5 or not 0 < self.witness_share <= 1:
            raise ValueError("`rise` is at least 1.5, and `witness_share` above 0 and at most 1")
        for name in self.servers:
            try:
                self.servers_of(name)
            except BadData as error:
                raise ValueError(f"the servers of {name}: {error}") from None

    def servers_of(self, file_system: str) -> set[str]:
        named = self.servers.get(file_system) or self.servers.get(file_system.partition(":")[2], "")
        return {*map(short_host, expand_hosts(named))}


@dataclass(frozen=True)
class Involvement:
    """A run's part in a slowdown. Findings are made from it, so it tells of no other job."""

    file_system: str
    since: float
    until: float
    blur: float  # seconds by which those times may be off
    service: str
    latency: float  # that a victim saw; for an aggressor, that the victims saw
    usual_latency: float
    cause: SlowdownCause
    evidence: str  # of the cause
    is_aggressor: bool = False
    speed: float | None = None  # of a victim, against its other times
    load: str = ""  # of an aggressor, in words
    victim_count: int = 0  # for an aggressor
