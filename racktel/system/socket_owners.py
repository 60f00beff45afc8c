"""Asks the kernel which user is at the other end of a TCP connection within this machine."""

import socket
import struct

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST_ONE, _ALL_STATES = 4, 20, 1, 0xFFF
_ESTABLISHED = 1
_QUESTION = struct.Struct("IHH8xBB2xI")  # nlmsghdr, and inet_diag_req_v2 up to the socket's id
_SOCKET_ID = struct.Struct("!HH16s16s4x8s")
_NO_COOKIE = b"\xff" * 8
_ANSWER = struct.Struct("4xH11xB62xI")  # nlmsghdr's type, and inet_diag_msg's state and uid


def owner_of(address: str, client_port: int, server_port: int) -> int | None:
    """None if the client is elsewhere or has gone, or if the kernel does not say."""
    address = address.removeprefix("::ffff:")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    size = _QUESTION.size + _SOCKET_ID.size
    question = _QUESTION.pack(
        size, _SOCK_DIAG_BY_FAMILY, _REQUEST_ONE, family, socket.IPPROTO_TCP, _ALL_STATES
    )
    try:
        packed = socket.inet_pton(family, address)  # such a client has the address that it calls
        question += _SOCKET_ID.pack(client_port, server_port, packed, packed, _NO_COOKIE)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(question)
            kind, state, uid = _ANSWER.unpack_from(kernel.recv(4096, socket.MSG_DONTWAIT))
    except (OSError, struct.error):
        return None
    return int(uid) if (kind, state) == (_SOCK_DIAG_BY_FAMILY, _ESTABLISHED) else None
