"""The `mqtt` receiver."""

import contextlib
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Literal

from paho.mqtt.client import MQTTMessage

from racktel.api import Batch, Context, Duration, Signal, setting
from racktel.brokers.inbox import Inbox
from racktel.brokers.intake import BrokerReceiver, most_waiting_bytes
from racktel.brokers.mqtt import Connection, collector_of, default_client_id, signal_suffix
from racktel.brokers.reading import (
    sections_of_lines,
    sections_of_otlp,
    senders_of_lines,
    senders_of_otlp,
    unpacked,
)
from racktel.brokers.settings import ConsumerSettings, MqttSettings
from racktel.brokers.unsettled import Envelope, Message
from racktel.component.budget import Claim
from racktel.formats.influx.parser import LineConverter, LineError
from racktel.formats.influx.reading import read_lines
from racktel.model.decoding import decoding

MAX_UNPACED_BYTES = 64 * 2**20  # of QoS 0 messages, which a broker sends without waiting
_MESSAGE_OVERHEAD = 1000
_MOST_BLAMED = 20  # hosts, for the bad lines of one message
_SIGNALS = {signal_suffix(signal): signal for signal in Signal}
_FILTER = re.compile(r"((\+|[^+#/\0]*)/)*(\+|#|[^+#/\0]*)")


class MqttReceiverSettings(MqttSettings, ConsumerSettings):
    topics: list[str] = setting(
        "Topic filters. Those that end in `/v1/<signal>` carry OTLP, all others line protocol. "
        "Replicas share `$$share/<group>/<filter>`.",
        default=["racktel/#"],
    )
    session_expiry: Duration = setting(
        "How long the broker keeps messages for this receiver while it is away.",
        default=Duration(7 * 86400),
    )
    precision: Literal["auto", "ns", "us", "ms", "s"] = setting(
        "Of line protocol's times. `auto` is ns, or s for ClusterCockpit's lines that look so.",
        default="auto",
    )
    counters: list[str] = setting(
        "Patterns for the names of line protocol's metrics that are counters.", default=[]
    )

    def check(self) -> None:
        super().check()
        if not self.topics:
            raise ValueError("`topics` cannot be empty")
        for topic in self.topics:
            if not (0 < len(topic) <= 1000 and _FILTER.fullmatch(topic)):
                raise ValueError(f"`{topic[:60]}` is no topic filter, such as nodes/+/power or a/#")


class MqttReceiver(BrokerReceiver[MqttReceiverSettings]):
    """Takes OTLP and line protocol from an MQTT broker, and acknowledges each once it is safe."""

    def __init__(self, settings: MqttReceiverSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._tls = settings.tls_context()
        self._converter = LineConverter(self.id, settings.counters)

    @contextlib.asynccontextmanager
    async def session(self, inbox: Inbox) -> AsyncIterator[None]:
        settings = self.settings
        unpaced = 0

        def weight(message: MQTTMessage) -> int:
            return 0 if message.qos else len(message.payload) + _MESSAGE_OVERHEAD

        async def settle(message: MQTTMessage, _taken: bool) -> None:
            nonlocal unpaced
            unpaced -= weight(message)
            connection.acknowledge(message)  # MQTT has no way to refuse one

        def arrive(message: MQTTMessage) -> None:
            nonlocal unpaced
            topic = message.topic
            source = f"on `{topic[:200]}`"
            if not message.qos and unpaced > min(MAX_UNPACED_BYTES, most_waiting_bytes()):
                self.stats.error("overflow", f"dropped a QoS 0 message {source}: too many wait")
                self.stats.note_loss("overflow", topic)
                return
            unpaced += weight(message)
            # Messages are decoded in any order, so lines without a time get that of their arrival.
            body, collector = bytes(message.payload), collector_of(message)
            envelope = Envelope(_signal_of(topic), topic, time.time_ns(), body, collector)
            inbox.put(self.message_of(envelope, partial(settle, message)))

        client_id = settings.client_id or default_client_id("receiver", self.id)
        connection = Connection(settings, client_id, self._tls, inbox.lose, arrive)
        # One message, however long it takes, must not stop the reading of all others.
        largest = settings.max_message_bytes * 5 // 4
        connection.max_unsettled_bytes = max(most_waiting_bytes(), largest)
        connection.cut_payloads_past(settings.max_message_bytes)
        try:
            session_seconds = min(round(settings.session_expiry), 2**32 - 1)
            await connection.open(session_seconds, settings.prefetch)
            await connection.subscribe(settings.topics)
            yield
        finally:
            connection.close()
            await connection.wait_closed()
            if unpaced:
                self.stats.error("overflow", f"dropped about {unpaced:,} bytes of QoS 0 messages")

    def message_of(self, envelope: Envelope, settle: Callable[[bool], Awaitable[None]]) -> Message:
        signal, topic, arrived_ns, body, _ = envelope
        decode, limit = (
            partial(self._decode, signal, topic, arrived_ns),
            self.settings.max_message_bytes,
        )
        senders = partial(senders_of_otlp, signal) if signal else senders_of_lines
        return Message(
            f"on `{topic[:200]}`",
            len(body),
            partial(decode, body),
            settle,
            partial(senders, body, limit),
            author=topic,
            sections=partial(sections_of_otlp if signal else sections_of_lines, body, limit),
            decode_sections=decode,
            envelope=envelope,
        )

    async def _decode(
        self, signal: Signal | None, topic: str, arrived_ns: int, packed: bytes, claim: Claim
    ) -> Batch:
        body = await unpacked(packed, self.settings.max_message_bytes, claim)
        if signal:
            return await claim.run(decoding(signal, body, {}, claim.charge))
        precision = self.settings.precision.replace("auto", "")
        batch, _, errors, strings = await read_lines(
            self._converter, body, precision, {}, claim, arrived_ns
        )
        if errors:
            self._count_bad_lines(errors, topic)
        if strings:
            self.stats.drop("string_field", Signal.METRICS, strings, "text cannot be a metric")
        return batch

    def _count_bad_lines(self, errors: list[LineError], topic: str) -> None:
        firsts = {error.host: error for error in reversed(errors)}
        blamed = Counter(dict(Counter(error.host for error in errors).most_common(_MOST_BLAMED)))
        blamed[""] += len(errors) - blamed.total()
        for host, count in (+blamed).items():
            detail = f"on `{topic[:200]}`, {firsts.get(host, errors[0])}"
            self.stats.drop("malformed", Signal.METRICS, count, detail, host or topic)


def _signal_of(topic: str) -> Signal | None:
    """None for line protocol."""
    return _SIGNALS.get(topic[topic.rfind("/v1/") :])
