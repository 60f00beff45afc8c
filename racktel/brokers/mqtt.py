"""One MQTT connection for the event loop, on paho, which can hold back an acknowledgement."""

import asyncio
import contextlib
import socket
import ssl
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.subscribeoptions import SubscribeOptions

from racktel.errors import TryAgain
from racktel.model.resource import local_host_name
from racktel.net.tls import explain

from .provenance import COLLECTOR_PROPERTY, collector_in, own_collector
from .settings import MqttSettings

ANSWER_SECONDS = 15
_CONNECT = 0  # in place of a packet's id
_MOST_HEADER_BYTES = 2**17  # a topic, and properties
_READ_BYTES = 2**18
_PAUSE_SECONDS = 0.1


def default_client_id(section: str, component: str) -> str:
    return f"racktel-{local_host_name()}-{section}-{component}"


def signal_suffix(signal: str) -> str:
    """A topic that ends like this carries OTLP."""
    return f"/v1/{signal}"


def collector_of(message: paho.MQTTMessage) -> str:
    pairs = getattr(message.properties, "UserProperty", ())
    return collector_in(next((text for name, text in pairs if name == COLLECTOR_PROPERTY), None))


@lru_cache(maxsize=2)
def _naming(collector: str) -> Properties:
    properties = Properties(PacketTypes.PUBLISH)  # type: ignore[no-untyped-call]
    properties.UserProperty = COLLECTOR_PROPERTY, collector
    return properties


class _Client(paho.Client):
    """paho keeps a packet whole, and one may be 256 MiB. This one forgets all past `most_bytes`.

    It can also stop reading, while its acknowledgements and keep-alives go on.
    """

    most_bytes = 2**28
    may_read: Callable[[], bool] = staticmethod(lambda: True)

    def _sock_recv(self, bufsize: int) -> bytes:
        if not self.may_read():
            self._ping_t = 0  # the answer to a keep-alive waits behind the messages
            raise BlockingIOError
        data = super()._sock_recv(min(bufsize, _READ_BYTES))
        if len(data) > 1 and len(self._in_packet["packet"]) >= self.most_bytes:
            self._in_packet["to_process"] -= len(data) - 1
            return data[:1]  # none at all would mean that the connection has ended
        return data


class Connection:
    """It is used once: after a loss, make another. paho's thread does the I/O."""

    def __init__(
        self,
        settings: MqttSettings,
        client_id: str,
        tls: ssl.SSLContext | None,
        on_lost: Callable[[str], None],
        on_message: Callable[[paho.MQTTMessage], None] | None = None,
    ) -> None:
        """With `on_message`, the broker keeps the session while we are away."""
        self.lost = ""
        self.max_packet_bytes = 2**28
        self.max_unsettled_bytes = 2**28
        self._unsettled_bytes = 0
        self._settled = threading.Condition()
        self._settings = settings
        self._on_lost = on_lost
        self._keeps_session = on_message is not None
        self._is_v5 = settings.protocol_version == "5"
        self._loop = asyncio.get_running_loop()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._started = False
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._paused: asyncio.Future[None] = self._loop.create_future()
        self._client = client = _Client(
            CallbackAPIVersion.VERSION2,
            client_id,
            clean_session=None if self._is_v5 else not self._keeps_session,
            protocol=paho.MQTTv5 if self._is_v5 else paho.MQTTv311,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        if settings.username:
            client.username_pw_set(settings.username, settings.password.reveal() or None)
        if tls:
            client.tls_set_context(tls)
        client.connect_timeout = ANSWER_SECONDS
        client.max_inflight_messages = 0  # the caller keeps to `window`
        self.window = 20
        soon, answer = self._soon, self._answer
        client.on_connect = lambda _c, _u, _f, code, more: soon(answer, _CONNECT, (code, more))
        client.on_publish = lambda _c, _u, packet, code, _p: soon(answer, packet, code)
        client.on_subscribe = lambda _c, _u, packet, codes, _p: soon(answer, packet, codes)
        client.on_disconnect = lambda _c, _u, _f, code, _p: soon(self._end, str(code))
        client.on_socket_open = lambda _c, _u, opened: _no_delay(opened)
        if on_message:
            client.on_message = lambda _c, _u, message: self._arrive(on_message, message)
            client.may_read = self._wait_for_room

    def cut_payloads_past(self, size: int) -> None:
        """A longer one arrives cut short, but still longer than `size`."""
        self._client.most_bytes = size + _MOST_HEADER_BYTES

    def _arrive(self, take: Callable[[paho.MQTTMessage], None], message: paho.MQTTMessage) -> None:
        """On paho's thread."""
        with self._settled:
            self._unsettled_bytes += len(message.payload) if message.qos else 0
        self._soon(take, message)

    def _wait_for_room(self) -> bool:
        """On paho's thread, briefly. Returns whether there is any."""
        if self._unsettled_bytes > self.max_unsettled_bytes and not self.lost:
            self._soon(self._note_pause)
            with self._settled:
                self._settled.wait(_PAUSE_SECONDS)
            return False
        return True

    def _note_pause(self) -> None:
        if not self._paused.done():
            self._paused.set_result(None)

    async def open(self, session_seconds: int = 0, prefetch: int = 0) -> None:
        """Raises TryAgain."""
        options: dict[str, Any] = {}
        if self._is_v5 and self._keeps_session:
            properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            properties.SessionExpiryInterval = session_seconds
            properties.ReceiveMaximum = prefetch
            options = {"clean_start": False, "properties": properties}
        answer = self._expect(_CONNECT)
        # Not the loop's executor: a slow look-up there would hold up the process's exit.
        threading.Thread(target=self._dial, args=(options,), name="mqtt", daemon=True).start()
        try:
            code, granted = await self._within_time(answer)
            if code.is_failure:
                raise TryAgain(f"{self._settings.where} refused the connection: {code}")
        except BaseException:
            self.close()
            raise
        self.window = min(self.window, getattr(granted, "ReceiveMaximum", self.window))
        self.max_packet_bytes = getattr(granted, "MaximumPacketSize", self.max_packet_bytes)

    def _dial(self, options: dict[str, Any]) -> None:
        settings = self._settings
        try:
            self._client.connect(*settings.address, round(settings.keep_alive), **options)
        except (OSError, ValueError) as error:
            self._soon(self._lose, explain(error))
        else:
            self._soon(self._start)

    def _start(self) -> None:
        if self.lost:
            self._client.disconnect()
        else:
            self._started = True
            self._client.loop_start()

    async def subscribe(self, topics: list[str]) -> None:
        # A retained message would come again at each reconnection.
        at_least_once: Any = SubscribeOptions(1, retainHandling=2) if self._is_v5 else 1
        _, packet = self._client.subscribe([(topic, at_least_once) for topic in topics])
        answer = self._expect(packet or -1)

        def refusal(codes: Any) -> str:
            for topic, code in zip(topics, codes or (), strict=False):
                if code.is_failure:
                    return f"{self._settings.where} refused the topic `{topic}`: {code}"
            return ""

        def check_late(_: object) -> None:
            if why := refusal(answer.result()):
                self._on_lost(why)

        either = answer, self._paused
        await asyncio.wait(either, timeout=ANSWER_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if answer.done():
            if why := self.lost or refusal(answer.result()):
                raise TryAgain(why)
        elif self._paused.done():  # the answer is behind a backlog, which must be settled first
            answer.add_done_callback(check_late)
        else:
            raise self._silence()

    def publish(self, topic: str, payload: bytes) -> "asyncio.Future[Any]":
        """The broker's reason code to come, or None if the connection is lost first."""
        if self.lost:
            return self._expect(-1)
        properties = _naming(own_collector()) if self._is_v5 else None
        return self._expect(self._client.publish(topic, payload, 1, properties=properties).mid)

    def acknowledge(self, message: paho.MQTTMessage) -> None:
        if not self.lost:
            self._client.ack(message.mid, message.qos)
        with self._settled:
            self._unsettled_bytes -= len(message.payload) if message.qos else 0
            self._settled.notify()

    def close(self) -> None:
        if not self.lost:
            self._on_lost = lambda _: None
            self._lose("closed")
            if self._started:
                self._client.disconnect()  # its thread sends what waits, and then ends

    async def wait_closed(self) -> None:
        """So that the last acknowledgements leave before the process does."""
        if self._started:
            await asyncio.wait([self._ended], timeout=1)

    def _end(self, reason: str) -> None:
        if not self._ended.done():
            self._ended.set_result(None)
        self._lose(reason)

    def _expect(self, packet: int) -> "asyncio.Future[Any]":
        answer = self._loop.create_future()
        if self.lost:
            answer.set_result(None)
        else:
            self._answers[packet] = answer
        return answer

    async def _within_time(self, answer: "asyncio.Future[Any]") -> Any:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                result = await answer
        except TimeoutError:
            raise self._silence() from None
        if result is None:
            raise TryAgain(self.lost)
        return result

    def _silence(self) -> TryAgain:
        return TryAgain(f"{self._settings.where} does not answer as an MQTT broker")

    def _soon(self, function: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop closed meanwhile
            self._loop.call_soon_threadsafe(function, *arguments)

    def _answer(self, packet: int, result: object) -> None:
        answer = self._answers.pop(packet, None)
        if answer and not answer.done():
            answer.set_result(result)

    def _lose(self, reason: str) -> None:
        if not self.lost:
            reason = "it was cut" if reason == "Unspecified error" else reason
            self.lost = f"no connection to {self._settings.where}: {reason}"
            for packet in list(self._answers):
                self._answer(packet, None)
            self._on_lost(self.lost)


def _no_delay(opened: Any) -> None:
    opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
