"""What the exporters share that POST a format other than OTLP."""

from collections.abc import Mapping
from typing import TypeVar

from yarl import URL

from racktel.api import (
    AuthSettings,
    BadData,
    ClientTls,
    Context,
    Exporter,
    HttpClient,
    PushSettings,
    Secret,
    TooLarge,
    TryAgain,
    setting,
)
from racktel.errors import RateLimited
from racktel.net.address import parse_url
from racktel.net.auth import client_headers
from racktel.net.http_client import Reply, header_values

# Beside server errors. A refused login is retried: an expired token is an outage.
_RETRIED = {401, 403, 408, 429}


class HttpPushSettings(PushSettings):
    endpoint: str = setting("The destination's URL.", default="")
    headers: dict[str, Secret] = setting("Sent with every request.", default={})
    tls: ClientTls = setting("For `https` endpoints.", default=ClientTls())
    auth: AuthSettings = setting("How to log in.", default=AuthSettings())

    def check(self) -> None:
        super().check()
        header_values(self.headers)
        if not self.endpoint:
            raise ValueError("`endpoint` is required: the destination's URL")
        parse_url(self.endpoint)


H = TypeVar("H", bound=HttpPushSettings)


class HttpPushExporter(Exporter[H]):
    default_consumers = 10
    orders_by_series = False  # in these formats, two of OTLP's series can become one

    def __init__(self, settings: H, context: Context) -> None:
        super().__init__(settings, context)
        self._client = HttpClient(settings.tls)
        self._headers = {k.title(): v for k, v in header_values(settings.headers).items()}

    def validate(self) -> None:
        super().validate()
        client_headers(self.context, self.settings.auth)

    async def stop(self) -> None:
        await self._client.close()

    async def post(self, url: str | URL, headers: Mapping[str, str], body: bytes) -> Reply:
        """`headers` are the protocol's, so the user's cannot replace them."""
        login = client_headers(self.context, self.settings.auth)
        address = url.strip() if isinstance(url, str) else url
        return await self._client.request(
            "POST", address, {**self._headers, **login, **headers}, body
        )

    async def get(self, url: str) -> Reply:
        login = client_headers(self.context, self.settings.auth)
        return await self._client.request("GET", url, {**self._headers, **login})


def failure(reply: Reply) -> BadData | TryAgain:
    """The error for a reply that is not a success."""
    message = f"HTTP {reply.status}: {reply.body[:300].decode(errors='replace').strip()}"
    if 300 <= reply.status < 400:
        return TryAgain(f"HTTP {reply.status}: redirects are not followed; correct `endpoint`")
    if reply.status >= 500 or reply.status in _RETRIED:
        return (RateLimited if reply.status == 429 else TryAgain)(message, reply.retry_after)
    return TooLarge(message) if reply.status == 413 else BadData(message)
