"""The state of network interfaces."""

from racktel.system.kernel_files import read_once

IFF_UP, IFF_LOOPBACK = 0x1, 0x8


def is_up_and_not_loopback(sys_class_net: str, name: str) -> bool:
    try:
        flags = int(read_once(f"{sys_class_net}/{name}/flags"), 16)
    except (OSError, ValueError):  # /sys may be of another network namespace
        return name != "lo"
    return flags & (IFF_UP | IFF_LOOPBACK) == IFF_UP
