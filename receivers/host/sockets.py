"""Socket counts and protocol counters. The kernel walks its whole tables for the first."""

import contextlib
import re
import socket
import struct
from collections import Counter
from functools import lru_cache

from racktel.system.kernel_files import decoded, read_once

from . import metrics
from .part import Values
from .settings import HostSettings

_INET_ROW = re.compile(rb": ([0-9A-F]+:[0-9A-F]{4} [0-9A-F]+:[0-9A-F]{4}) ([0-9A-F]{2}) ")
_UNIX_ROW = re.compile(rb"^\w+: \w+ \w+ \w+ (\w+) \w+ +\d+ ?(.*)", re.MULTILINE)
_DATAGRAM = b"0002"
_ALL_INTERFACES = {"interface": "all"}

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, _ALL_STATES = 4, 20, 0x301, 0xFFF
_NLMSG_DONE = 3
_REQUEST = struct.Struct("IHH8xBB2xI48x")  # nlmsghdr and inet_diag_req_v2
_HEADER = struct.Struct("IH10xi")  # length, type, and what is an error number at the end

_protocol_counter = lru_cache(maxsize=1024)(metrics.protocol_counter)


def count_sockets(settings: HostSettings) -> Values:
    """As in Telegraf, rows that are equal in type, addresses and state count once."""

    def table(name: str) -> bytes:
        with contextlib.suppress(FileNotFoundError):  # as without IPv6
            return read_once(settings.net_path(name))
        return b""

    states = None
    if not settings.root_path.strip("/"):
        with contextlib.suppress(OSError):  # no tcp_diag in this kernel, or netlink is barred
            states = tcp_states_by_netlink()
    if states is None:
        tcp = set(_INET_ROW.findall(read_once(settings.net_path("tcp")) + table("tcp6")))
        states = Counter(int(state, 16) for _, state in tcp)
    udp = {addresses for addresses, _ in _INET_ROW.findall(table("udp") + table("udp6"))}
    unix = set(_UNIX_ROW.findall(table("unix")))
    datagrams = sum(kind == _DATAGRAM for kind, _ in unix)
    counts = {f"tcp_{name}": states[n] for n, name in enumerate(metrics.TCP_STATES, 1)}
    counts |= {"tcp_none": len(unix) - datagrams, "udp_socket": len(udp) + datagrams}
    return [(metrics.NETSTAT[field], count, {}) for field, count in counts.items()]


def tcp_states_by_netlink() -> Counter[int]:
    """Of this process's namespace. Printing /proc/net/tcp costs several times as much."""
    rows = set()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        for family in socket.AF_INET, socket.AF_INET6:
            header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST
            kernel.send(_REQUEST.pack(*header, family, socket.IPPROTO_TCP, _ALL_STATES))
            kind = _SOCK_DIAG_BY_FAMILY
            while kind == _SOCK_DIAG_BY_FAMILY:
                reply, at = kernel.recv(2**16), 0
                while at < len(reply):
                    length, kind, status = _HEADER.unpack_from(reply, at)
                    if kind == _SOCK_DIAG_BY_FAMILY:  # family and state; ports and addresses
                        rows.add(reply[at + 16 : at + 18] + reply[at + 20 : at + 56])
                    elif kind != _NLMSG_DONE or status:
                        raise OSError(-status, "sock_diag failed")
                    at += (length + 3) & ~3
    return Counter(row[1] for row in rows)


def protocol_counters(settings: HostSettings) -> Values:
    lines = decoded(read_once(settings.net_path("snmp"))).lower().splitlines()
    values: Values = []
    for heading, numbers in zip(lines[::2], lines[1::2], strict=False):
        protocol, _, names = heading.partition(":")
        values += [
            (_protocol_counter(f"{protocol}_{name}"), int(number), _ALL_INTERFACES)
            for name, number in zip(names.split(), numbers.split()[1:], strict=True)
        ]
    return values
