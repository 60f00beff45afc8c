"""How to reach a broker."""

import re
import ssl
from typing import ClassVar, Literal

from racktel.config.settings import ByteSize, Duration, Secret, Settings, setting
from racktel.net.address import join_address, parse_url, without_login
from racktel.net.tls import ClientTls, client_context

DEFAULT_STORAGE = "file_storage"
LEAST_SIDING_BYTES = 2**20
_AMQP_NAME = re.compile(r"[-\w.:@#,/ ]+", re.ASCII)  # the library refuses to send any other


class BrokerSettings(Settings):
    ports: ClassVar[dict[str, int]]  # by scheme: the plain one, then the one with TLS

    endpoint: str = setting("The broker's URL.", default="")
    username: str = setting("The login.", default="")
    password: Secret = setting("Its password.", default=Secret())
    tls: ClientTls = setting("For an endpoint with TLS.", default=ClientTls())

    def check(self) -> None:
        super().check()
        plain, secure = self.ports
        url = parse_url(self.endpoint, (plain, secure))
        if "@" in url.netloc:
            raise ValueError("give the login as `username` and `password`, not in `endpoint`")
        if url.query:
            raise ValueError(f"`endpoint` takes no options after {without_login(self.endpoint)}")
        if self.password and not self.username:
            raise ValueError("`password` needs a `username`")
        if url.scheme == plain and self.tls not in (ClientTls(), ClientTls(insecure=True)):
            raise ValueError(f"`tls` has no effect unless `endpoint` begins with {secure}://")

    @property
    def address(self) -> tuple[str, int]:
        url = parse_url(self.endpoint, tuple(self.ports))
        return url.hostname or "", url.port or self.ports[url.scheme]

    @property
    def where(self) -> str:
        return join_address(*self.address)

    def tls_context(self) -> ssl.SSLContext | None:
        scheme = parse_url(self.endpoint, tuple(self.ports)).scheme
        return client_context(self.tls) if scheme.endswith("s") else None


class MqttSettings(BrokerSettings):
    ports = {"mqtt": 1883, "mqtts": 8883}

    endpoint: str = setting("`mqtt://`, or `mqtts://` for TLS.", default="mqtt://localhost:1883")
    client_id: str = setting(
        "Unique among the broker's clients. The default is made of the host's and this "
        "component's names.",
        default="",
    )
    keep_alive: Duration = setting(
        "A connection that is silent for about this long is tested.", default=Duration(30)
    )
    protocol_version: Literal["5", "3.1.1"] = setting(
        "Under 3.1.1 a broker cannot say that it refused a message.", default="5"
    )

    def check(self) -> None:
        super().check()
        if not 1 <= self.keep_alive <= 65535:
            raise ValueError("`keep_alive` must be from 1s to 18h")


class AmqpSettings(BrokerSettings):
    ports = {"amqp": 5672, "amqps": 5671}

    endpoint: str = setting(
        "`amqp://`, or `amqps://` for TLS; a path names the virtual host.",
        default="amqp://localhost:5672",
    )
    queue: str = setting("The durable queue, which is also the routing key.", default="racktel")
    exchange: str = setting("The exchange that the queue is bound to.", default="amq.direct")
    declare: bool = setting(
        "Create and bind the queue. Switch it off for one that an administrator set up.",
        default=True,
    )
    queue_type: Literal["classic", "quorum"] = setting(
        "For `declare`. A quorum queue is replicated across a RabbitMQ cluster.", default="classic"
    )
    heartbeat: Duration = setting("How often each side shows that it lives.", default=Duration(30))

    def check(self) -> None:
        super().check()
        if not 0 < len(self.queue) <= 255 or len(self.exchange) > 127:
            raise ValueError("`queue` takes 1 to 255 characters, and `exchange` at most 127")
        if not _AMQP_NAME.fullmatch(self.queue + self.exchange):
            raise ValueError("`queue` and `exchange` take ASCII letters, digits and -_.:@#,/")
        if not 1 <= self.heartbeat <= 65535:
            raise ValueError("`heartbeat` must be from 1s to 18h")


class ConsumerSettings(Settings):
    max_message_bytes: ByteSize = setting(
        "Larger messages are dropped; measured after decompression.", default=ByteSize(20 * 2**20)
    )
    prefetch: int = setting("The most messages held unacknowledged.", default=32)
    ack_timeout: Duration = setting(
        "How long one attempt to make a message safe may take.", default=Duration(30)
    )
    storage: str = setting(
        "The `file_storage` for the siding, where the messages of senders that crowd the broker's "
        "line wait. The default is used if it is there.",
        default=DEFAULT_STORAGE,
    )
    max_siding_bytes: ByteSize = setting(
        "What may wait in the siding; with 0, all wait in the broker's one line.",
        default=ByteSize(2 * 2**30),
    )
    max_backlog_bytes: ByteSize = setting(
        "What one host, one user of a node, or all unknown hosts of one collector may bring while "
        "they fill the siding, before that counts as a flood whatever its times. Keep it above "
        "the publishers' `sending_queue.max_bytes`.",
        default=ByteSize(3 * 2**29),
    )

    def check(self) -> None:
        super().check()
        if 0 < self.max_siding_bytes < LEAST_SIDING_BYTES:
            raise ValueError("`max_siding_bytes` must be 0, or at least 1MiB")
        if self.max_backlog_bytes < LEAST_SIDING_BYTES:
            raise ValueError("`max_backlog_bytes` must be at least 1MiB")
        if not 1 <= self.prefetch <= 1000 or not self.ack_timeout:
            raise ValueError("`prefetch` must be from 1 to 1000, and `ack_timeout` above 0")
