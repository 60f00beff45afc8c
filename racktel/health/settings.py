"""What to check, and where the limits lie."""

from racktel.config.settings import ByteSize, Duration, Settings, setting
from racktel.net.address import split_address


class CheckSettings(Settings):
    deadline: Duration = setting(
        "What has not answered by then is a finding.", default=Duration(20)
    )
    ask_servers: bool = setting(
        "Check the DAOS system, pools and containers. Switch it on for one node only.",
        default=False,
    )
    pools: list[str] = setting("Pools to check besides those that DAOS lists.", default=[])
    containers: list[str] = setting("Containers to check besides those, as pool/name.", default=[])
    low_space_percent: float = setting("A pool with less free in a tier is low.", default=10.0)
    agent_config: str = setting("The agent's file.", default="/etc/daos/daos_agent.yml")
    configs: list[str] = setting(
        "racktel configurations whose SPDK targets, BMCs, certificates and next tier to check.",
        default=[],
    )
    collectors: list[str] = setting(
        "Addresses of `health_check` extensions that must answer.", default=[]
    )
    certificates: list[str] = setting(
        "PEM files to check besides the collector's own and DAOS's.", default=[]
    )
    certificate_warning: Duration = setting(
        "Warn this long before a certificate expires.", default=Duration(30 * 86400)
    )
    max_clock_skew: Duration = setting(
        "Warn if the next tier's clock differs by more.", default=Duration(5)
    )

    def check(self) -> None:
        super().check()
        if self.deadline <= 0:
            raise ValueError("`deadline` must be above 0")
        if not 0 <= self.low_space_percent <= 100:
            raise ValueError("`low_space_percent` must be from 0 to 100")
        for name in self.containers:
            if not all(name.partition("/")):
                raise ValueError(f"`{name}` is not a container written as pool/name")
        for name in self.pools + [part for one in self.containers for part in one.split("/", 1)]:
            if name.startswith("-") or not name or not name.isprintable():
                raise ValueError(f"{name!a} is not a label or UUID")
        for address in self.collectors:
            if "://" not in address:
                split_address(address, 13133)


class NetTest(Settings):
    ranks: list[int] = setting("The servers to test; all if empty.", default=[])
    size: ByteSize = setting("Of each message and each reply.", default=ByteSize(65536))
    repetitions: int = setting("Messages to each server.", default=2000)
    min_bandwidth: ByteSize = setting("Expected bytes a second.", default=ByteSize(100 * 2**20))
    max_latency: Duration = setting("Expected mean latency.", default=Duration(0.02))
