"""The UDP listener."""

from racktel.api import Receiver, Signal
from racktel.net.auth import make_origin
from racktel.net.datagrams import DatagramListener

from .intake import Intake, Peer
from .settings import SyslogSettings, UdpSettings


class UdpListener(DatagramListener):
    def __init__(
        self, settings: UdpSettings, intake: Intake, receiver: Receiver[SyslogSettings]
    ) -> None:
        super().__init__(self._offer, receiver.stats, Signal.LOGS)
        self._settings = settings
        self._intake = intake
        self._receiver = receiver

    async def start(self) -> None:
        await self.listen(self._settings.listen_address)
        self._receiver.log.info("listening for UDP on %s:%d", self.host, self.port)

    async def stop(self) -> None:
        self.close()

    def _offer(self, ip: str, port: int, packets: list[bytes]) -> None:
        messages, peer = [(0, packet) for packet in packets], Peer(ip, port, "UDP")
        batch = self._intake.batch(messages, peer, self._settings.add_attributes, make_origin(ip))
        self._receiver.context.outlet.offer(batch)
