"""Tells devices that are stacked on others by their names, for senders that do not say."""

import re
from collections.abc import Collection

# From the top of a stack down. A layer counts only if there is nothing below it.
_INTERFACE_LAYERS = (
    re.compile(r"all|(veth|docker|cni|cali|flannel|virbr|vnet|tun|tap|wg|vxlan|lxc|ifb|ovs-).*"),
    re.compile(r"(br|vmbr|bridge|macvlan|ipvlan)[-\d].*|br[a-z]+\d*"),
    re.compile(r"vlan.*|.+[.:@].+"),
    re.compile(r"(bond|team).*"),
)
_DISK_LAYERS = (
    re.compile(r"(loop|ram|zram|zd|sr)\d.*"),
    re.compile(r"dm-\d+|mpath.*|(bcache|drbd)\d+"),
    re.compile(r"md\d.*"),
    re.compile(r"(sd|vd|xvd|hd|dasd)[a-z]+\d+|.*\dp\d+|mmcblk\d+boot\d|nvme\d+c\d+n\d+"),
)
_OF_A_GUEST = re.compile(r"(veth|cali|lxc|tap|vnet|cni|docker|podman|br-).*")


def is_of_a_guest(interface: str) -> bool:
    """It comes and goes with a container or a virtual machine, and is no way out of the node."""
    return bool(_OF_A_GUEST.fullmatch(interface))


def stacked_interfaces(names: Collection[str]) -> set[str]:
    return _above_the_lowest(names, _INTERFACE_LAYERS)


def bonds(names: Collection[str]) -> set[str]:
    return {name for name in stacked_interfaces(names) if _INTERFACE_LAYERS[-1].fullmatch(name)}


def stacked_disks(names: Collection[str]) -> set[str]:
    return _above_the_lowest(names, _DISK_LAYERS)


def _above_the_lowest(names: Collection[str], layers: tuple[re.Pattern[str], ...]) -> set[str]:
    depths = {
        name: next((n for n, layer in enumerate(layers) if layer.fullmatch(name)), len(layers))
        for name in names
        if name != "lo"  # nothing is stacked on loopback
    }
    lowest = max(depths.values(), default=0)
    return {name for name, depth in depths.items() if depth < lowest}
