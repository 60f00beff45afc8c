"""How Slurm numbers this node's GPUs, as far as its gres.conf says."""

import contextlib
import re
from collections.abc import Iterable
from enum import Enum, auto
from pathlib import Path

from racktel.errors import BadData
from racktel.jobs.identity import hosts_of, short_host
from racktel.model.hostlist import expand_hosts
from racktel.system.textfile import read_text

# The first is where a slurmd without configuration files keeps what it was sent.
USUAL_PLACES = "run/slurm/conf/gres.conf", "etc/slurm/gres.conf", "etc/slurm-llnl/gres.conf"
_MAX_BYTES = 2**20


class GpuOrder(Enum):
    PCI = auto()
    UNKNOWN = auto()


def gpu_order(paths: Iterable[Path], host: str) -> GpuOrder | list[int]:
    """A list is the minor numbers of the device files, in the order in which Slurm counts them."""
    for path in paths:
        with contextlib.suppress(BadData, OSError, ValueError):
            return _parse(read_text(path, _MAX_BYTES), short_host(host))
    return GpuOrder.UNKNOWN


def _parse(text: str, host: str) -> GpuOrder | list[int]:
    detect = {"everywhere": "off"}
    minors = []
    for line in re.sub(r"\\\s*\n", " ", text).splitlines():
        pairs = re.findall(r'(\w+)\s*=\s*"?([^\s"]+)', line.partition("#")[0])
        keys = {key.lower(): value for key, value in pairs}
        if "nodename" in keys and host not in hosts_of(keys["nodename"]):
            continue
        if "autodetect" in keys:
            detect["here" if "nodename" in keys else "everywhere"] = keys["autodetect"].lower()
        if keys.get("name", "").lower() == "gpu":
            files = expand_hosts(keys.get("file") or keys.get("files", ""))
            found = (
                re.fullmatch(r"/dev/(?:nvidia|dri/renderD)([0-9]{1,4})", file) for file in files
            )
            minors += [int(file[1]) for file in found if file]
    if detect.get("here", detect["everywhere"]) != "off":
        return GpuOrder.PCI
    return minors or GpuOrder.UNKNOWN
