"""The `syslog` receiver's settings, under the Collector's keys."""

from datetime import UTC, tzinfo
from typing import Any, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from racktel.api import ByteSize, Duration, Settings, setting
from racktel.net.address import split_address
from racktel.net.tls import ServerTls


class UdpSettings(Settings):
    listen_address: str = setting("Address to listen on.", default="localhost:5514")
    add_attributes: bool = setting(
        "Add the sender's address to each record, as `net.peer.ip` and `net.peer.port`.",
        default=False,
    )

    def check(self) -> None:
        split_address(self.listen_address)


class TcpSettings(UdpSettings):
    tls: ServerTls = setting("On once it has a certificate.", default=ServerTls())
    max_log_size: ByteSize = setting("The longest message.", default=ByteSize(2**20))
    max_connections: int = setting("The most open connections.", default=20_000)

    def check(self) -> None:
        super().check()
        if not 0 < self.max_log_size <= 16 * 2**20 or self.max_connections < 1:
            raise ValueError("`max_log_size` is from 1 to 16MiB, and `max_connections` at least 1")


class SyslogRetrySettings(Settings):
    enabled: bool = setting(
        "While the pipeline is full, stop reading from TCP senders; else drop the oldest.",
        default=True,
    )
    initial_interval: Duration = setting("The first pause.", default=Duration(1))
    max_interval: Duration = setting("The longest pause.", default=Duration(30))
    max_elapsed_time: Duration = setting(
        "Then queue the records all the same; 0 is never.", default=Duration(300)
    )

    def check(self) -> None:
        if not (self.initial_interval and self.max_interval):
            raise ValueError("`initial_interval` and `max_interval` must be above 0")


class SyslogSettings(Settings):
    udp: UdpSettings | None = setting("On if the key is there.", default=None)
    tcp: TcpSettings | None = setting("On if the key is there.", default=None)
    protocol: Literal["auto", "rfc3164", "rfc5424", "none"] = setting(
        "`auto` takes both RFCs; `none` reads only the priority.", default="auto"
    )
    location: str = setting("The time zone of times that name none.", default="UTC")
    enable_octet_counting: bool = setting(
        "Needed only for messages without a priority; else the framing is recognised.",
        default=False,
    )
    max_octets: int = setting("The longest counted message; 0 is `tcp.max_log_size`.", default=0)
    non_transparent_framing_trailer: Literal["LF", "NUL"] = setting(
        "What ends a message that is not counted.", default="LF"
    )
    allow_skip_pri_header: bool = setting("Take messages without a priority.", default=False)
    on_error: Literal["drop", "drop_quiet", "send", "send_quiet"] = setting(
        "`send` passes a malformed message on, with its fault in `syslog.error`.", default="drop"
    )
    retry_on_failure: SyslogRetrySettings = setting("For TCP.", default=SyslogRetrySettings())
    attributes: dict[str, str] = setting("Added to each record.", default={})
    resource: dict[str, str] = setting("Added to each resource.", default={})
    operators: list[Any] = setting("Not supported; it must be empty.", default=[])

    def check(self) -> None:
        if not (self.udp or self.tcp):
            raise ValueError("name `udp:`, `tcp:` or both")
        if self.operators:
            raise ValueError("`operators` are not supported; use processors")
        if not 0 <= self.max_octets <= 16 * 2**20:
            raise ValueError("`max_octets` is from 0 to 16777216")
        self.zone()

    def zone(self) -> tzinfo:
        try:
            return UTC if self.location == "UTC" else ZoneInfo(self.location)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(
                f"`{self.location}` is not a time zone known here, such as Europe/Berlin"
            ) from None
