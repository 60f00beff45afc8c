"""Socket counts and protocol counters. The kernel walks its whole tables for the first."""

import contextlib
import re
from collections import Counter
from functools import lru_cache

from . import metrics
from .files import read_once, text
from .part import Values
from .settings import HostSettings

_INET_ROW = re.compile(rb": ([0-9A-F]+:[0-9A-F]{4} [0-9A-F]+:[0-9A-F]{4}) ([0-9A-F]{2}) ")
_UNIX_ROW = re.compile(rb"^\w+: \w+ \w+ \w+ (\w+) \w+ +\d+ ?(.*)", re.MULTILINE)
_DATAGRAM = b"0002"
_ALL_INTERFACES = {"interface": "all"}

_protocol_counter = lru_cache(maxsize=1024)(metrics.protocol_counter)


def count_sockets(settings: HostSettings) -> Values:
    """As in Telegraf, rows that are equal in type, addresses and state count once."""

    def table(name: str) -> bytes:
        with contextlib.suppress(FileNotFoundError):  # as without IPv6
            return read_once(settings.net_path(name))
        return b""

    tcp = set(_INET_ROW.findall(read_once(settings.net_path("tcp")) + table("tcp6")))
    udp = {addresses for addresses, _ in _INET_ROW.findall(table("udp") + table("udp6"))}
    unix = set(_UNIX_ROW.findall(table("unix")))
    states = Counter(state for _, state in tcp)
    datagrams = sum(kind == _DATAGRAM for kind, _ in unix)
    counts = {f"tcp_{name}": states[b"%02X" % n] for n, name in enumerate(metrics.TCP_STATES, 1)}
    counts |= {"tcp_none": len(unix) - datagrams, "udp_socket": len(udp) + datagrams}
    return [(metrics.NETSTAT[field], count, {}) for field, count in counts.items()]


def protocol_counters(settings: HostSettings) -> Values:
    lines = text(read_once(settings.net_path("snmp"))).lower().splitlines()
    values: Values = []
    for heading, numbers in zip(lines[::2], lines[1::2], strict=False):
        protocol, _, names = heading.partition(":")
        values += [
            (_protocol_counter(f"{protocol}_{name}"), int(number), _ALL_INTERFACES)
            for name, number in zip(names.split(), numbers.split()[1:], strict=True)
        ]
    return values
