"""The HTTP client that exporters and sources use."""

import base64
import email.utils
import os
import re
import ssl
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import aiohttp
from yarl import URL

from racktel import __version__
from racktel.config.settings import Secret
from racktel.errors import TooLarge, TryAgain, Unreachable
from racktel.net.address import without_login
from racktel.net.tls import ClientTls, client_context, explain

USER_AGENT = f"racktel/{__version__}"


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes

    @property
    def retry_after(self) -> float:
        """The Retry-After header in seconds, whichever form it has; 0 without one."""
        hint = self.headers.get("Retry-After", "").strip()
        if re.fullmatch(r"[0-9]{1,9}", hint):
            return float(hint)
        try:
            return max(0.0, email.utils.parsedate_to_datetime(hint).timestamp() - time.time())
        except (ValueError, OverflowError):
            return 0.0


def header_values(headers: Mapping[str, Secret]) -> dict[str, str]:
    """Configured headers, less the empty ones. Raises ValueError if one could break a request."""
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ValueError(f"`{name}` is not a header name")
        if not value.reveal().strip().isprintable():
            raise ValueError(f"the header `{name}` holds a line break or control character")
    return {name: value.reveal().strip() for name, value in headers.items() if value}


def basic_login(username: str, password: Secret) -> str:
    """The value of an Authorization header."""
    return "Basic " + base64.b64encode(f"{username}:{password.reveal()}".encode()).decode()


class HttpClient:
    """Keeps connections open. It follows no redirect, so credentials stay where they were sent.

    It sets no timeout: the engine puts one around every poll and every send.
    """

    def __init__(
        self,
        tls: ClientTls | ssl.SSLContext,
        max_reply_bytes: int = 4 * 2**20,
        *,
        proxy: str = "",
        keepalive: float = 90,
    ) -> None:
        self._proxy = proxy or None
        self._keepalive = keepalive  # how long a connection may idle; 0 closes it after each use
        self._tls = tls
        self._max_reply_bytes = max_reply_bytes
        self._session: aiohttp.ClientSession | None = None
        if isinstance(tls, ClientTls) and tls != ClientTls():
            self._tls = client_context(tls)  # now, so that a wrong file stops the start

    async def request(
        self,
        method: str,
        url: str | URL,
        headers: Mapping[str, str],
        body: bytes | None = None,
        charge: Callable[[int], None] | None = None,
    ) -> Reply:
        """Any status is a Reply. Raises TryAgain if there is none, TooLarge if it is too long.

        `charge` is told of each piece of the reply, and may raise.
        """
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(
                    ssl=self._tls if isinstance(self._tls, ssl.SSLContext) else True,
                    limit=0,
                    keepalive_timeout=self._keepalive or None,
                    force_close=not self._keepalive,
                ),
                timeout=aiohttp.ClientTimeout(),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"User-Agent": USER_AGENT},
            )
        try:
            async with self._session.request(
                method, url, headers=headers, data=body, allow_redirects=False, proxy=self._proxy
            ) as response:
                return Reply(response.status, response.headers, await self._read(response, charge))
        except aiohttp.ClientError as error:
            cause = _cause(error, str(url).startswith("https:"))
            kind = Unreachable if isinstance(error, aiohttp.ClientConnectorError) else TryAgain
            raise kind(f"{without_login(str(url))}: {cause}") from None

    async def _read(
        self, response: aiohttp.ClientResponse, charge: Callable[[int], None] | None
    ) -> bytes:
        body = bytearray()
        try:
            while piece := await response.content.readany():
                if charge:
                    charge(len(piece))
                body += piece
                if len(body) > self._max_reply_bytes:
                    raise TooLarge(
                        f"the reply is over the limit of {self._max_reply_bytes:,} bytes"
                    )
        except aiohttp.ClientPayloadError:
            if response.status < 400:  # some devices cut off an error's body; its status stands
                raise
        return bytes(body)

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None


def _cause(error: aiohttp.ClientError, tls: bool) -> str:
    """aiohttp's own texts can hold the whole URL, with its secrets."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        why = getattr(error.certificate_error, "verify_message", "not trusted")
        return f"certificate: {why}; set tls.ca_file, or tls.insecure_skip_verify"
    if isinstance(error, aiohttp.ClientConnectorSSLError):
        return f"the TLS handshake failed: {explain(error.os_error)}"
    if isinstance(error, aiohttp.ClientConnectorError):
        cause = error.os_error
        if isinstance(cause, ConnectionError) and cause.errno:  # its own text is only the address
            return f"cannot connect: {os.strerror(cause.errno)}"
        return f"cannot connect: {cause.strerror or type(cause).__name__}"
    if isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientOSError):
        # In TLS 1.3 this is all that a client learns when its certificate is refused.
        hint = "; does it want a client certificate, or another one?" if tls else ""
        return f"the connection was closed with no reply{hint}"
    return f"broken reply ({type(error).__name__})"
