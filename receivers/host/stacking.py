"""Finds the devices whose bytes another reported device counts too, so that sums can skip them."""

import os
import re
from collections.abc import Callable

from racktel.system import kernel_files

_ARPHRD_INFINIBAND = 32
_NVME_PATH = re.compile(r"(nvme\d+)c\d+(n\d+)")
_ON_A_FILE_SYSTEM = re.compile(r"(loop|zd)\d+(p\d+)?")


def stacked_interfaces(sys_class_net: str, reported: list[str]) -> list[str]:
    def below(name: str) -> list[str]:
        entries = kernel_files.names(f"{sys_class_net}/{name}")
        members = kernel_files.text(f"{sys_class_net}/{name}/bonding/slaves").split()
        return members + [entry[6:] for entry in entries if entry.startswith("lower_")]

    # Tunnels and veth pairs name nothing below them, yet reach other hosts only through a card.
    virtual = {n for n in reported if "/devices/virtual/" in _link(f"{sys_class_net}/{n}")}
    if len(virtual) == len(reported):  # as in a container
        virtual = set()
    known = set(reported)
    return [
        name
        for name in reported
        if name in virtual
        or _rests_on(name, below, known)
        # The fabric's own counters have IP over InfiniBand.
        or kernel_files.number(f"{sys_class_net}/{name}/type") == _ARPHRD_INFINIBAND
    ]


def stacked_disks(sys_class_block: str, reported: list[str]) -> list[str]:
    def below(name: str) -> list[str]:
        folder = f"{sys_class_block}/{name.replace('/', '!')}"
        if os.path.exists(f"{folder}/partition"):
            return [os.path.basename(os.path.dirname(os.path.realpath(folder))).replace("!", "/")]
        if path := _NVME_PATH.fullmatch(name):  # one of several ways to a namespace
            return [path[1] + path[2]]
        return kernel_files.names(f"{folder}/slaves")

    known = set(reported)
    return [n for n in reported if _ON_A_FILE_SYSTEM.fullmatch(n) or _rests_on(n, below, known)]


def _rests_on(name: str, below: Callable[[str], list[str]], reported: set[str]) -> bool:
    seen, waiting = {name}, [name]
    while waiting:
        lower = set(below(waiting.pop())) - seen
        if lower & reported:
            return True
        seen |= lower
        waiting += lower
    return False


def _link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
