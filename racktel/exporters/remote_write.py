"""The `prometheus_remote_write` exporter."""

import asyncio
import contextlib
import dataclasses
import math
import re
import time
from bisect import bisect
from collections import Counter
from collections.abc import Hashable
from typing import Literal

import numpy as np

from racktel.api import (
    BadData,
    Batch,
    BoundedCache,
    ClientTls,
    Context,
    Duration,
    Frame,
    RacktelError,
    Rejected,
    Resource,
    Secret,
    Settings,
    Signal,
    TryAgain,
    setting,
    unhonoured,
)
from racktel.engine.delivery.losses import Itemised, Loss
from racktel.exporters.fault_search import all_of
from racktel.exporters.http_push import HttpPushExporter, HttpPushSettings, failure
from racktel.exporters.lost_rows import UNCONFIRMED, RefusedRows, SilentlyDroppedRows, Why
from racktel.exporters.read_back import ReadBack
from racktel.formats.labels import Enabled, Labeller, MappingSettings
from racktel.formats.prometheus.exemplars import count_left_out
from racktel.formats.prometheus.refusals import Refusal, read_refusal
from racktel.formats.prometheus.request import Request, Row
from racktel.formats.prometheus.write_format import compress
from racktel.formats.prometheus.write_plan import EncodedLabels
from racktel.formats.prometheus.writer import (
    MAX_RESOURCE_LABEL_BYTES,
    Writer,
)
from racktel.model.batch import Part
from racktel.model.subsets import subset_with_rests
from racktel.model.varying import Varying, steadied, steady_frame
from racktel.net.http_client import Reply
from racktel.system.turns import ShortSteps

_PROTOCOL_HEADERS = {
    "Content-Encoding": "snappy",
    "Content-Type": "application/x-protobuf",
    "X-Prometheus-Remote-Write-Version": "0.1.0",
}
_READ_HEADERS = {
    "Content-Encoding": "snappy",
    "Content-Type": "application/x-protobuf",
    "X-Prometheus-Remote-Read-Version": "0.1.0",
}
_WRITE_PATH = re.compile(r"/api/v1/write(?=$|\?)")
_NO_NATIVE_HISTOGRAMS = b"native histograms are disabled"
# Seconds from now. Prometheus refuses a request whole, so data from a wrong clock, or with a wrong
# precision, must not share one with good data. No request spans one of these.
_PERIOD_EDGES = (-86400, -3600, 600)
_WHY_LEFT_OUT = {
    "untranslatable": "they have no Prometheus name, too much text, or buckets that do not add up",
    "duplicate": "their series already has a value for that millisecond; do two processes share "
    "one `service.instance.id`?",
    "late_delta": "newer deltas of their series came long before, so these may be repeats",
}
_VICTORIA_HEADER = "X-Server-Hostname"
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
        "Drop and count data older than this, without asking the store; 0 is no limit.",
        default=Duration(0),
    )
    sample_future_limit: Duration = setting(
        "The same for data this far ahead of our clock, which would make Prometheus 2 take all "
        "other data for too old; 0 is no limit.",
        default=Duration(600),
    )
    max_batch_size_bytes: int = setting("A request's size before compression.", default=3_000_000)
    max_batch_request_parallelism: int = setting(
        "The most requests at once for one large batch. They never share a series.", default=5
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


@dataclasses.dataclass(eq=False, slots=True)
class _Parcel:
    """A frame, or the piece of one that lies in a period, and what has become of it."""

    target: EncodedLabels
    frame: Frame | Varying
    newest_ns: int
    is_done: bool = False
    may_have_arrived: bool = False
    was_refused: bool = False
    lost: dict[int, Why] = dataclasses.field(default_factory=dict)  # by point

    def lose_all(self, reason: str, message: str) -> None:
        self.is_done, self.lost = True, dict.fromkeys(range(self.frame.items), (reason, message))


class RemoteWriteExporter(HttpPushExporter[RemoteWriteSettings]):
    """Writes to Prometheus, VictoriaMetrics, Mimir or Thanos, each series in order of time.

    `endpoint` is the whole URL, such as `http://prometheus:9090/api/v1/write`.
    """

    signals = frozenset({Signal.METRICS})
    default_consumers = 5
    reads_steadily = True

    def __init__(self, settings: RemoteWriteSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._writer = Writer(
            Labeller(settings, settings.external_labels, not settings.disable_scope_info),
            settings.max_batch_size_bytes,
            target_info=settings.target_info.enabled,
            native_histograms=settings.native_histograms,
            metadata=settings.send_metadata,
        )
        self.folds_exponentials = not settings.native_histograms
        # Of batches that failed half way. What the store took would be out of order if sent again.
        self._begun: BoundedCache[Part, list[_Parcel]]
        self._begun = BoundedCache(64 * 2**20, patience=math.inf)
        endpoint, timeout = settings.endpoint.strip(), settings.timeout
        self._read_url, can_read = _WRITE_PATH.subn("/api/v1/read", endpoint)
        read_back = ReadBack(self._read, timeout / 4) if can_read else None
        self._refused = RefusedRows(self._post, read_back, self.stats, timeout / 2)
        self._dropped = SilentlyDroppedRows(endpoint, self.get, self.stats, timeout / 4)
        self._is_victoria = False

    def expect_repeats(self) -> None:
        self._refused.allowance.expect_repeats()

    def order_key(self, resource: Resource) -> Hashable:
        return self._writer.target(resource).lane

    async def send(self, batch: Batch) -> Rejected | None:
        return await self._send(batch, again=False)

    async def send_again(self, batch: Batch) -> Rejected | None:
        return await self._send(batch, again=True)

    async def _send(self, batch: Batch, again: bool) -> Rejected | None:
        if (totals := self._writer.totals).why_forgotten:
            what = f"{totals.forgotten:,} totals of deltas have made way, to start again from zero"
            self.stats.error("totals_forgotten", f"{what}: {totals.why_forgotten}")
            self.stats.note_loss("totals_forgotten")
            totals.why_forgotten = ""
        now = time.time_ns()
        age, ahead = self.settings.sample_age_limit, self.settings.sample_future_limit
        limits = now - round(age * 1e9) if age else 0, now + round(ahead * 1e9) if ahead else 2**64
        edges = sorted((*limits, *(now + seconds * 10**9 for seconds in _PERIOD_EDGES)))
        parts: list[tuple[Part, list[_Parcel]]] = []
        pace = ShortSteps()
        for part in batch.parts:
            await pace.turn()
            begun = self._begun.get(part) if len(self._begun) else None
            parts.append((part, begun or self._parcels(part, edges, limits, now)))
        parcels = [parcel for _, own in parts for parcel in own]
        for parcel in parcels if again else ():
            parcel.may_have_arrived = True
        try:
            try:
                await self._write_all(parcels, edges, batch.size)
            except _NoNativeHistograms:
                self.log.warning("the store takes no native histograms, so it gets classic ones")
                self._writer.fold_histograms()
                self.folds_exponentials = True
                await self._write_all(parcels, edges, batch.size)
        except BaseException:
            for part, own in parts:
                if any(parcel.is_done or parcel.lost for parcel in own):
                    self._begun.put(part, own, 1000 + 2 * part[1].size)
            raise
        return self._conclude(parts)

    def _conclude(self, parts: list[tuple[Part, list[_Parcel]]]) -> Rejected | None:
        losses, taken = [], dict[int, bool]()
        for part, own in parts:
            if len(self._begun):
                self._begun.discard(part)  # the key alone would keep its layout in memory
            for parcel in own:
                sender = parcel.target.lane
                taken[sender] = taken.get(sender, True) and not parcel.was_refused
                if parcel.lost:
                    messages = dict(parcel.lost.values())
                    for reason, count in Counter(why for why, _ in parcel.lost.values()).items():
                        blames = reason != UNCONFIRMED
                        losses.append(Loss(part, reason, count, messages[reason], blames))
        for sender, was_taken in taken.items():
            self._refused.was_taken.put(sender, was_taken)
        return Itemised.of(losses)

    def _parcels(
        self, part: Part, edges: list[int], limits: tuple[int, int], now: int
    ) -> list[_Parcel]:
        """None spans an edge. A point without a time is of now."""
        target, frame = self._writer.target(part[0]), steadied(part[1])
        times = steady_frame(frame).times
        oldest, newest = times.item(times.argmin()), times.item(times.argmax()) or now
        if oldest and bisect(edges, oldest) == bisect(edges, newest):
            parcels = [_Parcel(target, frame, newest)]
        else:
            periods = np.array([bisect(edges, time_ns or now) for time_ns in times.tolist()])
            parcels = [
                _Parcel(target, subset_with_rests(frame, keep), int(times[keep].max()) or now)
                for keep in (periods == period for period in np.unique(periods))
            ]
        for parcel in parcels:
            if target.size > MAX_RESOURCE_LABEL_BYTES:
                why = f"a resource's labels are over {MAX_RESOURCE_LABEL_BYTES:,} bytes"
                parcel.lose_all("rejected", why)
            elif parcel.newest_ns >= limits[1]:
                parcel.lose_all("rejected", "they are past `sample_future_limit`")
            elif parcel.newest_ns < limits[0]:
                parcel.lose_all("rejected", "they are past `sample_age_limit`")
        return parcels

    async def _write_all(self, parcels: list[_Parcel], edges: list[int], otlp_bytes: int) -> None:
        """Oldest first. Senders whose last data was refused share no request with the others."""
        groups: dict[tuple[bool, int], list[_Parcel]] = {}
        for parcel in parcels:
            if not parcel.is_done:
                is_suspect = self._refused.was_taken.get(parcel.target.lane) is False
                groups.setdefault((is_suspect, bisect(edges, parcel.newest_ns)), []).append(parcel)
        for _, group in sorted(groups.items()):
            group.sort(key=lambda parcel: steady_frame(parcel.frame).row.item(parcel.frame.items))
            await self._write_period(group, otlp_bytes)

    async def _write_period(self, parcels: list[_Parcel], otlp_bytes: int) -> None:
        # A request repeats the resource in each series, which about doubles OTLP's size.
        wanted = 1 + 2 * otlp_bytes // self.settings.max_batch_size_bytes
        count = min(wanted, self.settings.max_batch_request_parallelism)
        if count == 1:
            await self._write_lane(parcels)
            return
        lanes = ([one for one in parcels if one.target.lane % count == n] for n in range(count))
        await all_of(self._write_lane(lane) for lane in lanes)

    async def _write_lane(self, parcels: list[_Parcel]) -> None:
        frames, pace = [(parcel.target, parcel.frame) for parcel in parcels], ShortSteps()
        with contextlib.closing(self._writer.requests(frames, pauses=True)) as requests:
            for request in requests:
                await (self._write(request, parcels) if request else pace.turn())

    async def _write(self, request: Request, parcels: list[_Parcel]) -> None:
        lost: dict[Row, Why] = {}
        # Even with nothing left to write, only the store's answer shows that it works.
        is_due = request.size or any(why == "duplicate" for *_, why in request.left_out)
        try:
            if is_due and (refusal := await self._post_compressed(request.compressed())):
                repeated = {number for number, one in enumerate(parcels) if one.may_have_arrived}
                lost = await self._refused.find(request, refusal, repeated)
            elif self._is_victoria and parcels:
                lost = await self._dropped.find(request, parcels[0].newest_ns)
        except BaseException:
            self._refused.note_unanswered(request)
            raise
        for row, why in lost.items():
            if row.point is not None:
                parcels[row.frame].lost[row.point] = why
            if why[0] != UNCONFIRMED:
                parcels[row.frame].was_refused = True
            if row.written:
                row.written.is_void = True
        for number, points, reason in request.left_out:
            parcels[number].lost |= dict.fromkeys(map(int, points), (reason, _WHY_LEFT_OUT[reason]))
        for number in request.finished:
            parcels[number].is_done = True
        if request.exemplars_left_out:
            count_left_out(self.stats, request.exemplars_left_out)
        if request.exemplars and self._writer.exemplars:
            await self._write_exemplars(b"".join(request.exemplars))

    async def _write_exemplars(self, plain: bytes) -> None:
        """After their samples, apart and once, so that no store refuses a sample over them."""
        try:
            async with asyncio.timeout(self.settings.timeout / 4):
                refusal = await self._post(plain)
            why = refusal.message if refusal else ""
        except (RacktelError, TimeoutError) as error:
            why = str(error) or "no answer"
        if why:
            self.stats.error("exemplars", f"the store did not take some exemplars: {why}")

    async def _read(self, plain: bytes) -> Reply:
        return await self.post(self._read_url, _READ_HEADERS, compress(plain))

    async def _post(self, plain: bytes | bytearray) -> Refusal | None:
        return await self._post_compressed(compress(plain))

    async def _post_compressed(self, body: bytes) -> Refusal | None:
        reply = await self.post(self.settings.endpoint, _PROTOCOL_HEADERS, body)
        if 200 <= reply.status < 300:
            self._is_victoria = _VICTORIA_HEADER in reply.headers
            self._writer.exemplars = not self._is_victoria  # it would throw them away
            return None
        error = failure(reply)
        if _NO_NATIVE_HISTOGRAMS in reply.body and self._writer.native_histograms:
            raise _NoNativeHistograms(str(error))
        if refusal := read_refusal(reply.status, reply.body):
            return refusal
        if reply.status in (404, 405):
            raise BadData(f"{error}; `endpoint` is the whole URL, such as .../api/v1/write")
        raise error
