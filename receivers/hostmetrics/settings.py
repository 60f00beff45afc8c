"""The Collector's keys."""

from typing import Any, Literal

from racktel.api import Duration, Settings, SourceSettings, setting, unhonoured
from racktel.config.bind import suggest
from racktel.model.patterns import pattern

from .metrics import BY_SCRAPER, labels_of

PROCESS_ATTRIBUTES = {
    **dict.fromkeys(("pid", "parent_pid", "owner", "command", "command_line"), True),
    "executable.name": True,
    "executable.path": True,
    "cgroup": False,
}


class MetricSwitch(Settings):
    enabled: bool | None = setting("Whether it is reported.", default=None)
    attributes: list[str] | None = setting("The labels to keep.", default=None)
    aggregation_strategy: Literal["sum", "avg", "min", "max"] | None = setting(
        "For series that then fall together; by default `avg` for a gauge, else `sum`.",
        default=None,
    )


class AttributeSwitch(Settings):
    enabled: bool = setting("Whether it is set.")


class RegexpCache(Settings):
    cacheenabled: bool = setting("Has no effect on results.", default=False)
    cachemaxnumentries: int = setting("Nor has this.", default=0)


class _NameMatch(Settings):
    match_type: Literal["strict", "regexp"] | None = setting("How to compare.", default=None)
    regexp: RegexpCache = setting("The Go Collector's tuning.", default=RegexpCache())

    def listed(self) -> list[str]:
        return next(value for value in vars(self).values() if isinstance(value, list))

    def check(self) -> None:
        if self.listed() and not self.match_type:
            raise ValueError("`match_type` is required: strict or regexp")
        self.matches("")

    def matches(self, name: str) -> bool:
        if self.match_type == "regexp":
            return any([pattern(text).search(name) for text in self.listed()])  # noqa: C419
        return name in self.listed()


def is_wanted(name: str, include: _NameMatch, exclude: _NameMatch) -> bool:
    return (not include.listed() or include.matches(name)) and not exclude.matches(name)


class DeviceMatch(_NameMatch):
    devices: list[str] = setting("Names of devices.", default=[])


class InterfaceMatch(_NameMatch):
    interfaces: list[str] = setting("Names of interfaces.", default=[])


class FsTypeMatch(_NameMatch):
    fs_types: list[str] = setting("Types of file system.", default=[])


class MountPointMatch(_NameMatch):
    mount_points: list[str] = setting("Paths, as the host sees them.", default=[])


class ProcessMatch(_NameMatch):
    names: list[str] = setting("Names of executables.", default=[])


class ScraperSettings(Settings):
    metrics: dict[str, MetricSwitch] = setting("By a metric's name.", default={})


class LoadScraperSettings(ScraperSettings):
    cpu_average: bool = setting("Divide by the number of CPUs.", default=False)


class DiskScraperSettings(ScraperSettings):
    include: DeviceMatch = setting("Only these.", default=DeviceMatch())
    exclude: DeviceMatch = setting("Not these.", default=DeviceMatch())


class NetworkScraperSettings(ScraperSettings):
    include: InterfaceMatch = setting("Only these.", default=InterfaceMatch())
    exclude: InterfaceMatch = setting("Not these.", default=InterfaceMatch())


class FilesystemScraperSettings(ScraperSettings):
    include_virtual_filesystems: bool = setting(
        "Also bind mounts and those with no device, such as tmpfs, NFS and Lustre.", default=False
    )
    include_devices: DeviceMatch = setting("Only these.", default=DeviceMatch())
    exclude_devices: DeviceMatch = setting("Not these.", default=DeviceMatch())
    include_fs_types: FsTypeMatch = setting("Only these.", default=FsTypeMatch())
    exclude_fs_types: FsTypeMatch = setting("Not these.", default=FsTypeMatch())
    include_mount_points: MountPointMatch = setting("Only these.", default=MountPointMatch())
    exclude_mount_points: MountPointMatch = setting("Not these.", default=MountPointMatch())


class ProcessScraperSettings(ScraperSettings):
    include: ProcessMatch = setting("Only these.", default=ProcessMatch())
    exclude: ProcessMatch = setting("Not these.", default=ProcessMatch())
    scrape_process_delay: Duration = setting("Skip younger processes.", default=Duration(0))
    resource_attributes: dict[str, AttributeSwitch] = setting(
        "By name. `process.command_line` can hold secrets.", default={}
    )
    mute_process_all_errors: bool = setting("Report nothing that cannot be read.", default=False)
    mute_process_io_error: bool = setting("Only not a process's I/O.", default=False)
    mute_process_exe_error: bool = setting("Only not its executable.", default=False)
    mute_process_name_error: bool = setting("Never reported: the process has gone.", default=True)
    mute_process_cgroup_error: bool = setting("Never reported either.", default=True)
    mute_process_user_error: bool = setting("Never reported either.", default=True)

    def check(self) -> None:
        known = [f"process.{name}" for name in PROCESS_ATTRIBUTES]
        for name in self.resource_attributes.keys() - known:
            raise ValueError(f"unknown attribute `{name}`; {suggest(name, known)}")


_ON = "On if the key is there."


class Scrapers(Settings):
    cpu: ScraperSettings | None = setting(_ON, default=None)
    load: LoadScraperSettings | None = setting(_ON, default=None)
    memory: ScraperSettings | None = setting(_ON, default=None)
    disk: DiskScraperSettings | None = setting(_ON, default=None)
    filesystem: FilesystemScraperSettings | None = setting(_ON, default=None)
    network: NetworkScraperSettings | None = setting(_ON, default=None)
    paging: ScraperSettings | None = setting(_ON, default=None)
    processes: ScraperSettings | None = setting(_ON, default=None)
    process: ProcessScraperSettings | None = setting(_ON, default=None)
    system: ScraperSettings | None = setting(_ON, default=None)
    nfs: ScraperSettings | None = setting("Refused: the `hpc` receiver reads NFS.", default=None)

    def chosen(self) -> dict[str, Any]:
        return {name: own for name, own in vars(self).items() if own}

    def check(self) -> None:
        if self.nfs:
            raise ValueError("`nfs` stays with the Go Collector; the `hpc` receiver reads NFS")
        if not self.chosen():
            raise ValueError(f"name at least one of: {', '.join(BY_SCRAPER)}")
        for scraper, own in self.chosen().items():
            known = {metric.name: labels_of(metric) for metric in BY_SCRAPER[scraper].values()}
            for name, switch in own.metrics.items():
                if name not in known:
                    raise ValueError(f"`{scraper}` has no metric `{name}`; {suggest(name, known)}")
                for label in set(switch.attributes or ()) - set(known[name]):
                    raise ValueError(f"`{name}` has no `{label}`; {suggest(label, known[name])}")


class HostMetricsSettings(SourceSettings):
    collection_interval: Duration = setting(
        "Polls fall on multiples of this on the wall clock.", default=Duration(60)
    )
    root_path: str = setting("Where the host's / is mounted, as in a container.", default="/")
    scrapers: Scrapers = setting("What to read.")
    initial_delay: Duration = setting("The wait before the first poll.", default=Duration(0))
    metadata_collection_interval: Duration = unhonoured(
        "no events about the host are sent as logs", default=Duration(0)
    )
