"""Each process's line in /proc."""

from collections.abc import Iterator
from typing import NamedTuple

from racktel.system import kernel_files

_STATE = 3


class ProcessStat(NamedTuple):
    pid: int
    name: str
    words: list[bytes]  # from the state on

    @property
    def state(self) -> str:
        return self.words[0].decode()

    def field(self, number: int) -> int:
        """By its number in proc(5)."""
        return int(self.words[number - _STATE]) if number - _STATE < len(self.words) else 0


def process_stats(proc: str) -> Iterator[ProcessStat]:
    for pid in kernel_files.numbered(proc, ""):
        # A process chooses its name, which may hold brackets and spaces.
        head, _, rest = kernel_files.read_start(f"{proc}/{pid}/stat", 4096).rpartition(b") ")
        if head:
            yield ProcessStat(int(pid), kernel_files.decoded(head.partition(b"(")[2]), rest.split())
