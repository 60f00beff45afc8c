"""A DNS resolver that asks nobody: `python -m racktel.demo.resolver HOST:PORT`.

It knows the root's name server and the address of every name under `.test`.
"""

import contextlib
import signal
import socket
import sys

import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.rrset
from dns.rdatatype import NS, A

from racktel.net.address import split_address

_OURS = dns.name.from_text("test")
_RECORDS = {A: "192.0.2.1", NS: "resolver.test."}


def answer(packet: bytes) -> bytes | None:
    """None for a packet that is not one question."""
    try:
        query = dns.message.from_wire(packet)
        reply = dns.message.make_response(query)
        (question,) = query.question
    except (dns.exception.DNSException, ValueError):
        return None
    reply.flags |= dns.flags.RA
    if question.name != dns.name.root and not question.name.is_subdomain(_OURS):
        reply.set_rcode(dns.rcode.NXDOMAIN)
    elif record := _RECORDS.get(question.rdtype):
        reply.answer.append(dns.rrset.from_text(question.name, 60, "IN", question.rdtype, record))
    return reply.to_wire()


def main(address: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # a container's first process has none
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as server:
        server.bind(split_address(address))
        while True:
            packet, sender = server.recvfrom(512)
            if reply := answer(packet):
                with contextlib.suppress(OSError):
                    server.sendto(reply, sender)


if __name__ == "__main__":
    main(sys.argv[1])
