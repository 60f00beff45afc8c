"""Settings of the `hpc` source."""

import re
from typing import Literal, TypeAlias

from racktel.api import Duration, SourceSettings, setting

PartName: TypeAlias = Literal[
    "infiniband", "lustre", "lnet", "nfs", "numa", "vmstat", "cpufreq", "rapl", "hwmon", "sysv",
    "tmpfs", "throttle", "edac", "cpuinfo",
]  # fmt: skip


class HpcSettings(SourceSettings):
    root_path: str = setting("Where the host's /proc and /sys are.", default="/")
    parts: list[PartName] = setting("Read only these; empty means all that are found.", default=[])
    exclude: list[PartName] = setting("Never read these.", default=[])
    discovery_interval: Duration = setting(
        "How often to look for devices and mounts, and to read limits and labels again.",
        default=Duration(60),
    )
    vmstat_fields: str = setting(
        "A regular expression for the fields of /proc/vmstat to report.",
        default="^(oom_kill|pgpg|pswp|pg.*fault|thp_fault_(alloc|fallback)$|compact_stall)",
    )
    infiniband_hw_counters: list[str] = setting(
        "Files under a port's hw_counters to report.",
        default=[
            "local_ack_timeout_err",
            "out_of_buffer",
            "out_of_sequence",
            "packet_seq_err",
            "rnr_nak_retry_err",
        ],
    )
    lustre_per_target: bool = setting(
        "Report each OST and MDT, rather than one sum for a file system.", default=False
    )
    nfs_unused_operations: bool = setting(
        "Report operations that were never called, as node_exporter does; most never are.",
        default=True,
    )

    def check(self) -> None:
        super().check()
        try:
            re.compile(self.vmstat_fields)
        except re.error as error:
            raise ValueError(f"`vmstat_fields` is no regular expression: {error}") from None
        if any("/" in name for name in self.infiniband_hw_counters):
            raise ValueError("`infiniband_hw_counters` takes file names, not paths")
