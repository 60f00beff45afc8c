"""The `mqtt` exporter."""

import asyncio
import time
from collections import deque
from typing import Literal, NamedTuple

from racktel.api import (
    Batch,
    ConfigError,
    Context,
    Duration,
    Exporter,
    Rejected,
    SerialSettings,
    Signal,
    TooLarge,
    TryAgain,
    describe,
    setting,
)
from racktel.brokers.cockpit import CockpitWriter
from racktel.brokers.mqtt import Connection, default_client_id, signal_suffix
from racktel.brokers.provenance import COLLECTOR_PROPERTY, own_collector
from racktel.brokers.settings import MqttSettings
from racktel.engine.delivery.backoff import Backoff
from racktel.formats.influx.parser import NANOSECONDS
from racktel.model.split import split
from racktel.net.compression import compress

MAX_REPLAY_BYTES = 32 * 2**20
_NO_SUBSCRIBER = 0x10
_PACKET_OVERHEAD = 24


class MqttExporterSettings(MqttSettings, SerialSettings):
    format: Literal["otlp", "line_protocol"] = setting(
        "`line_protocol` is ClusterCockpit's, and carries only metrics.", default="otlp"
    )
    topic: str = setting(
        "OTLP goes to `<topic>/v1/<signal>`. The default is `racktel`; for line protocol it is "
        "`client_id`, if that is set, as in cc-metric-collector.",
        default="",
    )
    compression: Literal["zstd", "gzip", "none"] = setting("For OTLP.", default="zstd")
    meta_as_tags: list[str] = setting(
        "For line protocol: which of `unit`, `group` and `source` become tags.", default=[]
    )
    precision: Literal["ns", "us", "ms", "s"] = setting("Of line protocol's times.", default="ns")
    batch_size: int = setting(
        "The most items in a message; 0 leaves it to `max_request_bytes`.", default=0
    )
    flush_delay: Duration = setting(
        "The least time between messages that are not full. What comes meanwhile is merged.",
        default=Duration(0),
    )
    require_subscriber: bool = setting(
        "Keep data for which the broker has no subscriber, connected or not.", default=True
    )
    replay_window: Duration = setting(
        "After a lost connection, send again what was acknowledged in this time before it. "
        "Mosquitto acknowledges before it saves: keep this above its `autosave_interval`.",
        default=Duration(5),
    )

    @property
    def base_topic(self) -> str:
        return self.topic or (self.format == "line_protocol" and self.client_id) or "racktel"

    def check(self) -> None:
        super().check()
        if set(self.base_topic) & set("+#\0") or len(self.base_topic) > 1000:
            raise ValueError("`topic` must have no `+` or `#`, and at most 1,000 characters")
        if self.batch_size < 0 or self.flush_delay > self.timeout / 2:
            raise ValueError("`batch_size` must be 0 or more, `flush_delay` at most half `timeout`")


class _Sent(NamedTuple):
    at: float
    topic: str
    payload: bytes


class MqttExporter(Exporter[MqttExporterSettings]):
    """Publishes OTLP, or ClusterCockpit's line protocol, to an MQTT broker with QoS 1."""

    def __init__(self, settings: MqttExporterSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.reads_items = settings.format != "otlp"
        self._tls = settings.tls_context()
        self._writer = CockpitWriter(settings.meta_as_tags, NANOSECONDS[settings.precision])
        self._connection: Connection | None = None
        self._turn = asyncio.Lock()
        self._flush_at: dict[Signal, float] = {}
        self._recent: deque[_Sent] = deque()  # acknowledged, but perhaps not yet on its disk
        self._recent_bytes = 0
        self._in_doubt = False
        self._replayer: asyncio.Task[None] | None = None

    def check_signal(self, signal: Signal) -> None:
        if self.settings.format == "line_protocol" and signal is not Signal.METRICS:
            raise ConfigError(f"exporters.{self.id}: line protocol cannot carry {signal}")

    async def stop(self) -> None:
        if self._replayer:
            self._replayer.cancel()
        if self._in_doubt and self._recent:
            self.stats.error("replay", f"stopped with {len(self._recent)} messages yet to replay")
        if self._connection:
            self._connection.close()

    async def send(self, batch: Batch) -> Rejected | None:
        settings = self.settings
        is_full = (
            batch.size > settings.max_request_bytes / 2 or 0 < settings.batch_size <= batch.items
        )
        if settings.flush_delay and not is_full:
            await asyncio.sleep(self._flush_at.get(batch.signal, 0) - time.monotonic())
            self._flush_at[batch.signal] = time.monotonic() + settings.flush_delay
        async with self._turn:
            connection = await self._ready()
            topic = settings.base_topic
            topic += signal_suffix(batch.signal) if settings.format == "otlp" else ""
            naming = f"{COLLECTOR_PROPERTY}{own_collector()}"
            room = connection.max_packet_bytes - len((topic + naming).encode()) - _PACKET_OVERHEAD
            payloads, left_out = self._encode(batch, min(room, settings.max_request_bytes))
            if any(len(payload) > room for payload in payloads):
                raise TooLarge(f"an item is over the broker's limit of {room:,} bytes")
            await self._publish(connection, [(topic, payload) for payload in payloads])
            now = time.monotonic()
            self._recent += (_Sent(now, topic, payload) for payload in payloads)
            self._recent_bytes += sum(map(len, payloads))
            self._forget(now - settings.replay_window)
        return Rejected(left_out, "line protocol has no infinity or NaN") if left_out else None

    def _encode(self, batch: Batch, max_bytes: int) -> tuple[list[bytes], int]:
        settings = self.settings
        if settings.format == "otlp":
            pieces = split(batch, max_bytes, settings.batch_size)
            return [compress(settings.compression, piece.encode()) for piece in pieces], 0
        lines, left_out = self._writer.lines(batch)
        messages: list[list[bytes]] = []
        size = max_bytes
        for line in map(str.encode, lines):
            if size + len(line) > max_bytes or len(messages[-1]) == settings.batch_size:
                messages.append([])
                size = 0
            messages[-1].append(line)
            size += len(line)
        return [b"".join(message) for message in messages], left_out

    async def _ready(self) -> Connection:
        """A connection whose broker has everything that was acknowledged."""
        if self._connection is None or self._connection.lost:
            client_id = self.settings.client_id or default_client_id("exporter", self.id)
            connection = Connection(self.settings, client_id, self._tls, self._doubt)
            await connection.open()
            self._connection = connection
        if self._in_doubt:
            await self._publish(self._connection, [(m.topic, m.payload) for m in self._recent])
            now = time.monotonic()
            self._recent = deque(message._replace(at=now) for message in self._recent)
            self._in_doubt = bool(self._connection.lost)
        return self._connection

    async def _publish(self, connection: Connection, messages: list[tuple[str, bytes]]) -> None:
        for start in range(0, len(messages), connection.window):
            answers = [connection.publish(*m) for m in messages[start : start + connection.window]]
            try:
                codes = [await answer for answer in answers]
            except asyncio.CancelledError:  # timed out: this connection is no longer trusted
                connection.close()
                self._doubt("")
                raise
            for code, (topic, _) in zip(codes, messages[start:], strict=False):
                if code is None:
                    raise TryAgain(connection.lost)
                if code.is_failure:
                    raise TryAgain(f"the broker refused a message to `{topic}`: {code}")
                if code.value == _NO_SUBSCRIBER and self.settings.require_subscriber:
                    raise TryAgain(f"nobody subscribes to `{topic}` yet (see `require_subscriber`)")

    def _forget(self, before: float) -> None:
        recent = self._recent
        while recent and (recent[0].at <= before or self._recent_bytes > MAX_REPLAY_BYTES):
            self._recent_bytes -= len(recent.popleft().payload)

    def _doubt(self, _reason: str) -> None:
        if not self._in_doubt:  # a dead broker is noticed within twice the keep-alive
            settings = self.settings
            self._forget(time.monotonic() - settings.replay_window - 2 * settings.keep_alive)
        self._in_doubt = bool(self._recent)
        if self._in_doubt and (self._replayer is None or self._replayer.done()):
            self._replayer = asyncio.create_task(self._replay())

    async def _replay(self) -> None:
        """No new data may come that would set it off."""
        backoff = Backoff(self.settings.retry_on_failure)
        while self._in_doubt:
            await asyncio.sleep(backoff.next_wait())
            try:
                async with asyncio.timeout(self.settings.timeout), self._turn:
                    await self._ready()
            except (TryAgain, TimeoutError) as error:
                self.stats.error("send_failed", f"cannot replay: {describe(error)}")
