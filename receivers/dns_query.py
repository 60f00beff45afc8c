"""The `dns_query` source: does a resolver answer, and how fast? The names are Telegraf's."""

import asyncio
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Literal

import dns.asyncquery
import dns.exception
import dns.inet
import dns.message
import dns.name
import dns.rcode

from racktel.api import Context, Duration, Metric, Readings, Source, SourceSettings, setting
from racktel.model.attributes import Value
from racktel.net.address import split_address

MAX_QUERIES = 1000
RecordType = Literal["A", "AAAA", "ANY", "CNAME", "MX", "NS", "PTR", "SOA", "SPF", "SRV", "TXT"]

_LABELS = "server, domain, record_type, result, rcode"
RESULT_CODE = Metric.gauge(
    "dns_query_result_code", "", "0 success, 1 timeout, 2 error", labels=_LABELS, integer=True
)
QUERY_TIME = Metric.gauge(
    "dns_query_query_time_ms", "", "Milliseconds to the reply, if one came", labels=_LABELS
)
RCODE = Metric.gauge("dns_query_rcode_value", "", "The reply's code", labels=_LABELS, integer=True)
_RESULTS = ("success", "timeout", "error")


class DnsQuerySettings(SourceSettings):
    servers: list[str] = setting("The resolvers, as host or host:port.")
    domains: list[str] = setting("The names to ask each for.", default=["."])
    record_type: RecordType = setting("The kind of record.", default="NS")
    network: Literal["udp", "tcp"] = setting("How to ask.", default="udp")
    port: int = setting("For servers that name none.", default=53)
    timeout: Duration = setting("The limit for one query.", default=Duration(2))

    def check(self) -> None:
        super().check()
        if not 0 < len(self.servers) * len(self.domains) <= MAX_QUERIES:
            raise ValueError(f"`servers` times `domains` must be from 1 to {MAX_QUERIES:,} queries")
        if not self.timeout or not 0 < self.port < 2**16:
            raise ValueError("`timeout` must be above 0, and `port` from 1 to 65535")
        for server in self.servers:
            self.address(server)
        for domain in self.domains:
            try:
                dns.name.from_text(domain)
            except (dns.exception.DNSException, ValueError) as error:
                raise ValueError(f"`{domain[:80]}` is not a domain name: {error}") from None

    def address(self, server: str) -> tuple[str, int]:
        if dns.inet.is_address(server):
            return server, self.port
        if not server.strip().partition(":")[0]:
            raise ValueError(f"the server `{server}` names no host")
        return split_address(server, self.port)


class Resolver:
    """A resolver that fails is a reading, not a failed poll."""

    def __init__(self, server: str, settings: DnsQuerySettings) -> None:
        self.name = server
        self.attributes: Mapping[str, Value] = {}
        self._host, self._port = settings.address(server)
        self._settings = settings

    async def collect(self, readings: Readings) -> None:
        domains = list(dict.fromkeys(self._settings.domains))
        outcomes = await asyncio.gather(*map(self._outcome, domains))
        for domain, (result, rcode, milliseconds) in zip(domains, outcomes, strict=True):
            labels = {
                "server": self._host,
                "domain": domain,
                "record_type": self._settings.record_type,
                "result": result,
                "rcode": None if rcode is None else dns.rcode.to_text(rcode),
            }
            readings.add(RESULT_CODE, _RESULTS.index(result), **labels)
            readings.add(RCODE, None if rcode is None else int(rcode), **labels)
            readings.add(QUERY_TIME, milliseconds, **labels)

    async def _outcome(self, domain: str) -> tuple[str, dns.rcode.Rcode | None, float | None]:
        query = dns.message.make_query(domain, self._settings.record_type)
        ask = dns.asyncquery.udp if self._settings.network == "udp" else dns.asyncquery.tcp
        try:
            async with asyncio.timeout(self._settings.timeout):
                address = await self._address()
                began = time.perf_counter()
                rcode = (await ask(query, address, port=self._port)).rcode()
        except TimeoutError:
            return "timeout", None, None
        except (OSError, EOFError, ValueError, dns.exception.DNSException):
            return "error", None, None
        result = "success" if rcode == dns.rcode.NOERROR else "error"
        return result, rcode, (time.perf_counter() - began) * 1000

    async def _address(self) -> str:
        if dns.inet.is_address(self._host):
            return self._host
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(self._host, self._port, type=socket.SOCK_DGRAM)
        return str(min(found, key=lambda one: one[0] != socket.AF_INET)[4][0])


class DnsQuerySource(Source[DnsQuerySettings]):
    """Asks DNS resolvers for names, and reports the outcome and the time it took."""

    metrics = (RESULT_CODE, QUERY_TIME, RCODE)

    def __init__(self, settings: DnsQuerySettings, context: Context) -> None:
        super().__init__(settings, context)
        self._resolvers = [Resolver(server, settings) for server in dict.fromkeys(settings.servers)]

    def targets(self) -> Sequence[Resolver]:
        return self._resolvers

    @property
    def poll_timeout(self) -> float:
        return self.settings.timeout + 5  # so that a query times out first, and is reported
