"""What the parts share. Those of every poll hand over packed numbers, not points."""

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from racktel.api import Frame, Layout, Metric, Scope, Series
from racktel.model.attributes import Attributes
from racktel.system.kernel_files import KernelFile

from .settings import HostSettings

# What a slow part gives instead: metric, value and labels.
Values: TypeAlias = list[tuple[Metric, float | None, dict[str, str]]]

_SCOPE = Scope("racktel.host")


class PartSeries:
    """A part's series: each metric with each row of labels, metric by metric."""

    def __init__(self, metrics: Iterable[Metric], rows: Sequence[Attributes] = ((),)) -> None:
        self.series = [
            Series.number(metric, row, not metric.integer) for metric in metrics for row in rows
        ]
        self.pack: Callable[..., bytes] = struct.Struct(
            "".join("d" if s.is_float else "Q" for s in self.series)
        ).pack

    def with_flags(self, metric: Metric, rows: Sequence[Attributes]) -> "PartSeries":
        """Adds series that are always 1, which `pack` fills in by itself."""
        self.series += [Series.number(metric, row, False) for row in rows]
        pack, ones = self.pack, struct.pack("Q", 1) * len(rows)
        self.pack = lambda *values: pack(*values) + ones
        return self


class ProcStat:
    """/proc/stat is the costliest file and three parts need it, so a poll reads it once."""

    def __init__(self, file: KernelFile) -> None:
        self.file = file
        self._content: bytes | None = None

    def read(self) -> bytes:
        if self._content is None:
            self._content = self.file.read()
        return self._content

    def forget(self) -> None:
        self._content = None


class HostPart:
    """`read` gives the cells of `shape`, which it replaces only when the series change."""

    name = ""

    def __init__(self, settings: HostSettings, stat: ProcStat) -> None:
        self.settings = settings
        self.stat = stat
        self.shape = PartSeries(())
        self._files: list[KernelFile] = []
        self.prepare()

    def prepare(self) -> None:
        pass

    def read(self) -> bytes:
        raise NotImplementedError

    def file(self, path: str) -> KernelFile:
        self._files.append(KernelFile(path))
        return self._files[-1]

    def close(self) -> None:
        for file in self._files:
            file.close()


class Joiner:
    """Makes one frame of several parts: every stage of a pipeline pays for each frame."""

    def __init__(self) -> None:
        self._shapes: list[PartSeries] = []
        self._layout = Layout(_SCOPE, ())

    def frame(self, shapes: list[PartSeries], cells: list[bytes], time_ns: int) -> Frame:
        if shapes != self._shapes:
            self._shapes = shapes
            self._layout = Layout(_SCOPE, (one for shape in shapes for one in shape.series))
        return self._layout.unsigned_frame(np.frombuffer(b"".join(cells), np.uint64), time_ns)
