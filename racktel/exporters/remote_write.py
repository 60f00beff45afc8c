"""The `prometheus_remote_write` exporter."""

import asyncio
import dataclasses
import re
import time
from bisect import bisect
from collections.abc import Iterator
from typing import Literal

import cramjam
import numpy as np

from racktel.api import (
    BadData,
    Batch,
    ClientTls,
    Context,
    Duration,
    Frame,
    Rejected,
    Secret,
    Settings,
    Signal,
    TryAgain,
    setting,
    unhonoured,
)
from racktel.exporters.http_push import HttpPushExporter, HttpPushSettings, failure
from racktel.formats.labels import Enabled, Labeller, MappingSettings
from racktel.formats.prometheus.writer import (
    MAX_RESOURCE_LABEL_BYTES,
    EncodedLabels,
    Request,
    Writer,
)
from racktel.model.subsets import subset

_PROTOCOL_HEADERS = {
    "Content-Encoding": "snappy",
    "Content-Type": "application/x-protobuf",
    "X-Prometheus-Remote-Write-Version": "0.1.0",
}
# Known by their text, because Prometheus 2 answers 500 to a sample that is too old.
_MISTIMED = re.compile(
    rb"out.of.order|out.of.bounds|too.old|duplicate.(sample|timestamp)|too.far.in", re.IGNORECASE
)
_NO_NATIVE_HISTOGRAMS = b"native histograms are disabled"
# Seconds from now. Prometheus refuses a request whole, so data from a wrong clock, or with a wrong
# precision, must not share one with good data. No request spans one of these.
_PERIOD_EDGES = (-86400, -3600, 600)
_NO_WAL = "data is kept on disk only with `sending_queue.storage`"


class HttpSection(Settings):
    endpoint: str = setting("As `endpoint` one level up.", default="")
    headers: dict[str, Secret] = setting("As `headers` one level up.", default={})
    tls: ClientTls = setting("As `tls` one level up.", default=ClientTls())
    timeout: Duration = setting("As `timeout` one level up.", default=Duration(0))


class RemoteWriteQueue(Settings):
    enabled: bool = unhonoured(
        "data still passes through `sending_queue`, where requests are merged",
        default=True,
        unless=[True],
    )
    queue_size: int = setting("As in `sending_queue`, unless it is set there.", default=0)
    num_consumers: int = setting("As in `sending_queue`, unless it is set there.", default=0)


class WriteAheadLog(Settings):
    directory: str = setting("Refused: `sending_queue.storage` keeps data on disk.", default="")
    buffer_size: int = unhonoured(_NO_WAL, default=0)
    truncate_frequency: Duration = unhonoured(_NO_WAL, default=Duration(0))

    def check(self) -> None:
        if self.directory:
            raise ValueError(
                "in place of `wal`, add a `file_storage` extension and name it in "
                "`sending_queue.storage`"
            )


class RemoteWriteSettings(HttpPushSettings, MappingSettings):
    external_labels: dict[str, str] = setting("Labels for every series.", default={})
    target_info: Enabled = setting(
        "Write each resource's other attributes as `target_info`, once a minute.",
        default=Enabled(enabled=True),
    )
    disable_scope_info: bool = setting("Leave out the `otel_scope_*` labels.", default=False)
    send_metadata: bool = setting("Send each metric's type and help text.", default=False)
    native_histograms: bool = setting(
        "Write exponential histograms as native ones; otherwise as classic ones.", default=True
    )
    sample_age_limit: Duration = setting(
        "Drop and count data older than this, which the store would refuse together with the "
        "rest of its request; 0 is no limit.",
        default=Duration(0),
    )
    sample_future_limit: Duration = setting(
        "The same for data this far ahead of our clock, which would make Prometheus 2 take all "
        "other data for too old; 0 is no limit.",
        default=Duration(0),
    )
    max_batch_size_bytes: int = setting("A request's size before compression.", default=3_000_000)
    max_batch_request_parallelism: int = setting(
        "The most requests at once. They never share a series.", default=5
    )
    protobuf_message: Literal["prometheus.WriteRequest"] = setting(
        "Only remote write 1.0 is spoken.", default="prometheus.WriteRequest"
    )
    compression: Literal["snappy"] = setting("The protocol allows no other.", default="snappy")
    http: HttpSection = setting("The Collector's newer place for four keys.", default=HttpSection())
    remote_write_queue: RemoteWriteQueue = setting("The Collector's.", default=RemoteWriteQueue())
    wal: WriteAheadLog = setting("The Collector's.", default=WriteAheadLog())

    def check(self) -> None:
        for key in "endpoint", "headers", "tls", "timeout":
            if (nested := getattr(self.http, key)) != getattr(HttpSection(), key):
                object.__setattr__(self, key, nested)
        object.__setattr__(self, "http", HttpSection())
        queue, theirs = self.sending_queue, self.remote_write_queue
        if theirs.queue_size > 0 and not queue.queue_size:
            queue = dataclasses.replace(queue, queue_size=theirs.queue_size, sizer="requests")
        consumers = queue.num_consumers or theirs.num_consumers
        object.__setattr__(
            self, "sending_queue", dataclasses.replace(queue, num_consumers=consumers)
        )
        super().check()
        if self.max_batch_size_bytes < 1024 or self.max_batch_request_parallelism < 1:
            raise ValueError(
                "`max_batch_size_bytes` must be at least 1024, `max_batch_request_parallelism` 1"
            )


class _NoNativeHistograms(TryAgain):
    pass


def _cut(frame: Frame, edges: list[int], now: int) -> list[Frame]:
    periods = np.array([bisect(edges, time_ns or now) for time_ns in frame.times.tolist()])
    return [subset(frame, periods == period) for period in np.unique(periods)]


class RemoteWriteExporter(HttpPushExporter[RemoteWriteSettings]):
    """Writes to Prometheus, VictoriaMetrics, Mimir or Thanos, each series in order of time.

    `endpoint` is the whole URL, such as `http://prometheus:9090/api/v1/write`.
    """

    signals = frozenset({Signal.METRICS})
    default_consumers = 1

    def __init__(self, settings: RemoteWriteSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._writer = Writer(
            Labeller(settings, settings.external_labels, not settings.disable_scope_info),
            settings.max_batch_size_bytes,
            target_info=settings.target_info.enabled,
            native_histograms=settings.native_histograms,
            metadata=settings.send_metadata,
        )
        # What the store took of a batch that then failed. Sent again, it would be out of order.
        self._written: set[tuple[EncodedLabels, Frame]] = set()
        self._rejected: list[Rejected] = []  # of those, to be counted when the batch is through
        self._pieces: dict[Frame, list[Frame]] = {}  # so that a retry finds them in `_written`

    async def send(self, batch: Batch) -> Rejected | None:
        periods, rejections = self._usable(batch)
        try:
            await self._write_all(periods, batch.size)
        except _NoNativeHistograms:
            self.log.warning("the store takes no native histograms, so it gets classic ones")
            self._writer.fold_histograms()
            await self._write_all(periods, batch.size)
        rejections += self._rejected
        self._written.clear()
        self._pieces.clear()
        if not rejections:
            return None
        return Rejected(sum(one.items for one in rejections), rejections[-1].message)

    def _usable(
        self, batch: Batch
    ) -> tuple[list[list[tuple[EncodedLabels, Frame]]], list[Rejected]]:
        """The frames to write for each period, oldest first, and what was wrong with the others."""
        age, ahead = self.settings.sample_age_limit, self.settings.sample_future_limit
        now = time.time_ns()
        earliest = now - round(age * 1e9) if age else 0
        latest = now + round(ahead * 1e9) if ahead else 2**64
        edges = sorted((earliest, *(now + seconds * 10**9 for seconds in _PERIOD_EDGES), latest))
        periods: list[list[tuple[EncodedLabels, Frame]]] = [[] for _ in range(len(edges) + 1)]
        rejections = []
        for target, frame, time_ns in self._within_periods(batch, edges, now):
            if target.size > MAX_RESOURCE_LABEL_BYTES:
                why = f"a resource's labels are over {MAX_RESOURCE_LABEL_BYTES:,} bytes"
                rejections.append(Rejected(frame.items, why))
            elif time_ns >= latest:
                rejections.append(Rejected(frame.items, "they are past `sample_future_limit`"))
            elif time_ns < earliest:
                rejections.append(Rejected(frame.items, "they are past `sample_age_limit`"))
            else:
                periods[bisect(edges, time_ns)].append((target, frame))
        for frames in periods:
            frames.sort(key=lambda pair: pair[1].row.item(pair[1].items))
        return [frames for frames in periods if frames], rejections

    def _within_periods(
        self, batch: Batch, edges: list[int], now: int
    ) -> Iterator[tuple[EncodedLabels, Frame, int]]:
        """Frames that span no edge, and the newest time of each. A point without one is of now."""
        earlier, self._pieces = self._pieces, {}
        for resource, frame in batch.frames():
            target = self._writer.target(resource)
            oldest, newest = int(frame.times.min()), int(frame.times.max()) or now
            if oldest and bisect(edges, oldest) == bisect(edges, newest) and frame not in earlier:
                yield target, frame, newest
                continue
            pieces = self._pieces[frame] = earlier.get(frame) or _cut(frame, edges, now)
            for piece in pieces:
                yield target, piece, int(piece.times.max()) or now

    async def _write_all(
        self, periods: list[list[tuple[EncodedLabels, Frame]]], otlp_bytes: int
    ) -> None:
        if self._written:
            self._written &= {pair for frames in periods for pair in frames}
            periods = [[pair for pair in frames if pair not in self._written] for frames in periods]
        if not self._written:
            self._rejected.clear()
        for frames in periods:
            await self._write_period(frames, otlp_bytes)

    async def _write_period(
        self, frames: list[tuple[EncodedLabels, Frame]], otlp_bytes: int
    ) -> None:
        # A request repeats the resource in each series, which about doubles OTLP's size.
        wanted = 1 + 2 * otlp_bytes // self.settings.max_batch_size_bytes
        count = min(wanted, self.settings.max_batch_request_parallelism)
        if count == 1:
            await self._write_lane(frames)
            return
        lanes = ([pair for pair in frames if pair[0].lane % count == n] for n in range(count))
        writes = (self._write_lane(lane) for lane in lanes)
        for outcome in await asyncio.gather(*writes, return_exceptions=True):
            if outcome:
                raise outcome

    async def _write_lane(self, frames: list[tuple[EncodedLabels, Frame]]) -> None:
        for request in self._writer.requests(frames):
            if request.size and (rejected := await self._write(request)):
                self._rejected.append(rejected)
            if request.unusable:
                why = "they have no Prometheus name, too much text, or buckets that do not add up"
                self._rejected.append(Rejected(request.unusable, why))
            self._written.update(request.finished)

    async def _write(self, request: Request) -> Rejected | None:
        body = bytes(cramjam.snappy.compress_raw(request.encode()))
        reply = await self.post(self.settings.endpoint, _PROTOCOL_HEADERS, body)
        if 200 <= reply.status < 300:
            return None
        error = failure(reply)
        if reply.status in (400, 409, 500) and _MISTIMED.search(reply.body):
            # Splitting would send the good samples twice, and earn more such answers.
            self.stats.error("out_of_order", f"{error}; widen the store's out-of-order window")
            return Rejected(round(request.points), str(error))
        if _NO_NATIVE_HISTOGRAMS in reply.body and self._writer.native_histograms:
            raise _NoNativeHistograms(str(error))
        if reply.status in (404, 405):
            raise BadData(f"{error}; `endpoint` is the whole URL, such as .../api/v1/write")
        raise error
