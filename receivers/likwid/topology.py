"""Which hardware threads make up each core, socket and memory domain."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .formula import Floats
from .settings import ScopeName


def memory_domains(nodes: Path = Path("/sys/devices/system/node")) -> dict[int, int]:
    """Each CPU's NUMA node."""
    return {int(cpu.name[3:]): int(cpu.parent.name[4:]) for cpu in nodes.glob("node*/cpu[0-9]*")}


class Topology:
    """Values are arrays with one entry a hardware thread; a socket's is repeated in its threads."""

    def __init__(self, threads: Sequence[Sequence[int]], domains: dict[int, int]) -> None:
        """`threads` holds each one's CPU number, socket, die and core."""
        self.size = len(threads)
        cores = sorted({tuple(thread[1:]) for thread in threads})  # numbers repeat across sockets
        core_ids = {core: index for index, core in enumerate(cores)}
        ids: dict[ScopeName, list[int]] = {
            "hwthread": [thread[0] for thread in threads],
            "core": [core_ids[tuple(thread[1:])] for thread in threads],
            "socket": [thread[1] for thread in threads],
            "memoryDomain": [domains.get(thread[0], 0) for thread in threads],
            "node": [0] * self.size,
        }
        # For each scope: its units' ids, each unit's first thread, and each thread's unit.
        self._units = {
            s: np.unique(v, return_index=True, return_inverse=True) for s, v in ids.items()
        }

    def count(self, scope: ScopeName) -> int:
        return len(self._units[scope][0])

    def each(self, scope: ScopeName, values: Floats) -> list[tuple[int, float]]:
        """The id and value of each unit."""
        ids, first, _ = self._units[scope]
        return list(zip(ids.tolist(), values[first].tolist(), strict=True))

    def first(self, scope: ScopeName, values: Floats) -> Floats:
        """The value of each unit's first thread."""
        _, first, unit = self._units[scope]
        return values[first][unit]

    def total(self, scope: ScopeName, values: Floats, given_for: ScopeName) -> Floats:
        """Sums within each unit of `scope`, which count each unit of `given_for` once."""
        unit, inner = self._units[scope][2], self._units[given_for][2]
        _, once = np.unique(unit * self.size + inner, return_index=True)
        return np.bincount(unit[once], values[once]).astype(np.float64)[unit]
