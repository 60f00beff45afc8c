"""Finds AMD's GPUs and their processes in sysfs. It may block."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from racktel.jobs.node.gpus import Gpu, Gpus
from racktel.system.kernel_files import names, number, numbered, read_start, text


class AmdCard(NamedTuple):
    address: str  # on the PCI bus
    name: str  # such as card1
    folder: str  # of its device
    render_minor: int  # of /dev/dri/renderD<minor>

    @property
    def uuid(self) -> str:
        """As ROCm spells it. Older cards have none, and go by their address."""
        unique = text(f"{self.folder}/unique_id")
        return f"GPU-{unique}" if unique else self.address


def amd_cards(root: Path) -> list[AmdCard]:
    """In PCI order, which is also how they are numbered."""
    cards = []
    for place in numbered(top := f"{root}/sys/class/drm", "card"):
        folder = f"{top}/card{place}/device"
        said = dict(re.findall(r"(\w+)=(\S+)", read_start(f"{folder}/uevent").decode("latin-1")))
        if said.get("DRIVER") == "amdgpu" and "PCI_SLOT_NAME" in said:
            minor = min(map(int, numbered(f"{folder}/drm", "renderD")), default=-1)
            cards.append(AmdCard(said["PCI_SLOT_NAME"], f"card{place}", folder, minor))
    return sorted(cards)


def amd_processes(root: Path) -> dict[int, dict[int, int]]:
    """By a card's render minor, the bytes of each process that holds any of its memory."""
    top, minors = f"{root}/sys/class/kfd/kfd", {}
    for node in names(f"{top}/topology/nodes"):
        folder = f"{top}/topology/nodes/{node}"
        found = re.search(rb"^drm_render_minor (\d+)", read_start(f"{folder}/properties"), re.M)
        if found and (id := number(f"{folder}/gpu_id")):  # 0 is a CPU
            minors[id] = int(found[1])
    used: dict[int, Counter[int]] = {minor: Counter() for minor in minors.values()}
    for pid in filter(str.isdecimal, names(f"{top}/proc")):
        for id, minor in minors.items():
            # A process has such a file for every GPU, also for those that it never touches.
            if size := number(f"{top}/proc/{pid}/vram_{id}"):
                used[minor][int(pid)] += size
    return {minor: dict(own) for minor, own in used.items()}


class AnyGpus(Gpus):
    """NVIDIA's if the node has their driver, and else AMD's."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._root = root

    def present(self) -> bool:
        return super().present() or os.path.isdir(self._root / "sys/class/kfd")

    def read(self) -> list[Gpu]:
        if super().present():
            return super().read()
        processes, found = amd_processes(self._root), []
        for index, card in enumerate(amd_cards(self._root)):
            busy = number(f"{card.folder}/gpu_busy_percent")
            share = None if busy is None else busy / 100
            memory = number(f"{card.folder}/mem_info_vram_used")
            by_pid = processes.get(card.render_minor, {})
            found.append(Gpu(str(index), card.uuid, card.render_minor, share, memory, by_pid, None))
        return found
