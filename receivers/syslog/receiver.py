"""The `syslog` receiver."""

from typing import ClassVar

from racktel.api import Context, Receiver, Signal

from .intake import Intake
from .settings import SyslogSettings
from .tcp import TcpListener
from .udp import UdpListener


class SyslogReceiver(Receiver[SyslogSettings]):
    """Takes RFC 3164 and RFC 5424 messages over UDP and TCP, as log records.

    The resource's `host.name` is the message's host, or else the sender's address.
    """

    signals: ClassVar[frozenset[Signal]] = frozenset({Signal.LOGS})

    def __init__(self, settings: SyslogSettings, context: Context) -> None:
        super().__init__(settings, context)
        intake = Intake(settings, self.stats)
        self.listeners: dict[str, UdpListener | TcpListener] = {}
        if settings.udp:
            self.listeners["udp"] = UdpListener(settings.udp, intake, self)
        if settings.tcp:
            self.listeners["tcp"] = TcpListener(settings.tcp, intake, self)

    async def start(self) -> None:
        for listener in self.listeners.values():
            await listener.start()

    async def stop(self) -> None:
        for listener in self.listeners.values():
            await listener.stop()
