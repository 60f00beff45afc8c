"""A remote-write request that knows where each of its samples came from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from racktel.formats.prometheus.history import Written
from racktel.formats.prometheus.write_format import SAMPLE_BYTES, WriteRequest
from racktel.formats.prometheus.write_plan import SampleGroup
from racktel.model.template import Indices, Words


@dataclass(eq=False, slots=True)
class Row:
    """One sample of a request that has to be taken apart."""

    encoded: bytes
    series: bytes  # equal for the samples of one series
    time_ms: int
    frame: int  # its place among those given to `Writer.requests`
    point: int | None  # in that frame; None for `target_info`
    sender: int
    run: int  # equal for neighbours that share no series
    written: Written | None
    is_total: bool  # of deltas


class SampleRun(NamedTuple):
    """Samples that were added together."""

    frame: int
    sender: int
    points: Indices | Sequence[int | None]
    times_ns: Words | Sequence[int]
    written: Written | None
    series: Sequence[bytes] = ()  # of each sample, if they are not numbers from a template
    group: SampleGroup | None = None


class Request(WriteRequest):
    """A request, and the frames that are complete once it has been sent."""

    def __init__(self) -> None:
        super().__init__()
        self.finished: list[int] = []
        self.points = 0.0  # a histogram that is cut between requests counts in part
        self.left_out: list[tuple[int, Iterable[int], str]] = []  # frame, its points, reason
        self.families: set[bytes] = set()
        self.runs: list[SampleRun] = []
        self.others: list[SampleRun | None] = []  # for the encoded fields; None for metadata
        self.exemplars: list[
            bytes | bytearray
        ] = []  # TimeSeries that follow in a request of their own
        self.exemplar_bytes = 0
        self.exemplars_left_out = 0

    def add_other(self, fields: Iterable[bytes], run: SampleRun | None) -> None:
        for field in fields:
            self.add_encoded(field)
        self.others.append(run)

    def rows(self) -> list[Row]:
        """In the order of the request, without its metadata."""
        fields, rows = iter(self.fields()), []
        for number, run in enumerate([*self.runs, *self.others]):
            if run is None:
                next(fields)
                continue
            points, times = np.asarray(run.points).tolist(), np.asarray(run.times_ns).tolist()
            totals = set(run.group.series[run.group.delta].tolist()) if run.group else ()
            for at, (point, time_ns, field) in enumerate(zip(points, times, fields, strict=False)):
                series = run.series[at] if run.series else field[:-SAMPLE_BYTES]
                place = run.frame, point, run.sender, number
                rows.append(
                    Row(field, series, time_ns // 10**6, *place, run.written, point in totals)
                )
        return rows

    def forget(self) -> None:
        """It was not taken, so its samples are no repeats when they come again."""
        for run in (*self.runs, *self.others):
            if run and run.written:
                run.written.is_void = True
