"""What is known of where data is from, beyond the names in it, which are free to invent."""

import zlib
from typing import NamedTuple

from racktel.component.accounts import is_node
from racktel.component.senders import printable
from racktel.model.resource import local_host_name

# An AMQP header, or an MQTT 5 user property: `node HOST` or `relay HOST`.
COLLECTOR_PROPERTY = "racktel-collector"
_NODE, _RELAY = "node", "relay"
_NAME_LENGTH = 100  # as far as a resource's host is read


def own_collector() -> str:
    return f"{_NODE if is_node() else _RELAY} {local_host_name()[:_NAME_LENGTH]}"


def collector_in(value: object) -> str:
    """From the property, which any publisher may have set to anything."""
    return printable(value, 2 * _NAME_LENGTH) if isinstance(value, str) else ""


class Provenance(NamedTuple):
    collector: str = ""  # empty if the publisher names none
    user: int | None = None
    host: str = ""  # empty unless the name can be believed

    @staticmethod
    def of(collector: str, user: int | None, host: str, is_known: bool) -> "Provenance":
        """A node's user answers for all that they send there, under whichever host's name."""
        role, _, own_host = collector.partition(" ")
        if role == _NODE and user is not None:
            return Provenance(collector, user)
        return Provenance(collector, user, host if is_known or host == own_host else "")

    @property
    def is_a_nodes_user(self) -> bool:
        return self.user is not None and self.collector.startswith(f"{_NODE} ")

    def is_from(self, host: str) -> bool:
        return self.collector.partition(" ")[2] == host

    @property
    def name(self) -> str:
        """For people."""
        who = printable(self.host) or "unknown hosts"
        if self.user is not None:
            who = f"uid {self.user}" + f" on {who}" * bool(self.host)
        return f"{who} from {self.collector}" if self.collector else who

    @property
    def label(self) -> str:
        """The same after a restart."""
        return f"{zlib.crc32(repr(tuple(self)).encode(errors='replace')):x}"
