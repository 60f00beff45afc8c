"""The `nginx` source: the stub_status page, under Telegraf's names."""

import re
from collections.abc import Mapping, Sequence

from racktel.api import (
    BadData,
    ClientTls,
    Context,
    HttpClient,
    Metric,
    Readings,
    Source,
    SourceSettings,
    setting,
)
from racktel.model.attributes import Value
from racktel.net.address import parse_url, without_login

MAX_PAGE_BYTES = 2**16

# All are gauges, as in Telegraf: a counter would gain `_total`.
METRICS = tuple(
    Metric.gauge(f"nginx_{field}", "", description, labels="server, port", integer=True)
    for field, description in (
        ("active", "Open connections"),
        ("accepts", "Connections accepted since the start"),
        ("handled", "Connections handled since the start"),
        ("requests", "Requests since the start"),
        ("reading", "Connections whose request is being read"),
        ("writing", "Connections whose reply is being written"),
        ("waiting", "Idle connections"),
    )
)
_NUMBER = rb"\s+(\d{1,20})"
_PAGE = re.compile(
    rb"\s*Active connections:%b\s+server accepts handled requests[a-z_ ]{0,40}%b%b%b[\d\s]{1,40}"
    rb"Reading:%b\s+Writing:%b\s+Waiting:%b" % ((_NUMBER,) * 7)
)


class NginxSettings(SourceSettings):
    urls: list[str] = setting("The stub_status pages, as in http://localhost/nginx_status.")
    tls: ClientTls = setting("For https.", default=ClientTls())

    def check(self) -> None:
        super().check()
        if not self.urls:
            raise ValueError("`urls` needs at least one page")
        for url in self.urls:
            parse_url(url)


class StatusPage:
    def __init__(self, url: str, http: HttpClient) -> None:
        parts = parse_url(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
        self.name = without_login(url)
        self.attributes: Mapping[str, Value] = {}
        self._url = url
        self._http = http
        self._labels = {"server": parts.hostname or "", "port": str(port)}

    async def collect(self, readings: Readings) -> None:
        reply = await self._http.request("GET", self._url, {})
        if reply.status != 200:
            raise BadData(f"HTTP {reply.status}; is `stub_status` on there, and open to us?")
        found = _PAGE.match(reply.body)
        if not found:
            raise BadData(f"this is not a stub_status page: it starts with {reply.body[:40]!r}")
        for metric, number in zip(METRICS, found.groups(), strict=True):
            readings.add(metric, int(number), **self._labels)


class NginxSource(Source[NginxSettings]):
    """Reads connections and requests from nginx's stub_status page."""

    metrics = METRICS

    def __init__(self, settings: NginxSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._http = HttpClient(settings.tls, MAX_PAGE_BYTES)
        pages = (StatusPage(url.strip(), self._http) for url in settings.urls)
        self._pages = list({page.name: page for page in pages}.values())

    def targets(self) -> Sequence[StatusPage]:
        return self._pages

    async def close(self) -> None:
        await self._http.close()
