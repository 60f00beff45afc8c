"""Talks to one BMC: its session, its redirects, its moods. Credentials go to no other host."""

import asyncio
import contextlib
import json
import time
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from yarl import URL

from racktel.api import HttpClient, RacktelError, TooLarge, TryAgain
from racktel.net.http_client import Reply, basic_login

from .settings import BmcAccess

ROOT = "/redfish/v1/"
Body = dict[str, Any]

_REDIRECTS = 4
_BUSY_RETRIES = 3
_LONGEST_PAUSE = 5  # a longer Retry-After ends the poll instead
_LONGEST_ABSENCE = 300
_LOCKOUT_PAUSE = 300  # BMCs lock an account after a few wrong passwords
_SESSION_RETRY = 600
_LOGOUT_SECONDS = 3


class UnreadableResource(RacktelError):
    """One resource cannot be read. The BMC's others may be fine."""

    def __init__(self, message: str, lasting: bool) -> None:
        super().__init__(message)
        self.lasting = lasting


class Unavailable(RacktelError):
    """The whole BMC cannot be read for now."""


def link_in(body: object, *keys: str) -> str | None:
    for key in (*keys, "@odata.id"):
        body = body.get(key) if isinstance(body, dict) else None
    return body if isinstance(body, str) and body else None


class BmcClient:
    def __init__(self, bmc: BmcAccess, http: HttpClient, max_requests: int, timeout: float) -> None:
        self._bmc = bmc
        self._http = http
        self._timeout = timeout
        self._slots = asyncio.Semaphore(max_requests)
        self._logging_in = asyncio.Lock()
        self._credentials: dict[str, str] | None = None if bmc.username else {}
        self._accepted = False  # whether the BMC has answered to these credentials
        self._session_link: str | None = None
        self._try_session_at = 0.0
        self._paused_until = 0.0
        self._pause_reason = ""

    async def get(self, link: str, odata: bool = True) -> Body:
        """Raises Unreadable or Unavailable."""
        self._url(link, self._bmc.url)
        headers = {"OData-Version": "4.0"} if odata else {}
        async with self._slots:
            credentials = await self._login()
            reply = await self._request("GET", link, headers | credentials)
            if reply.status in (401, 403) and "X-Auth-Token" in credentials:
                if reply.status == 401 or not await self._still_valid(credentials):
                    credentials = await self._login(expired=credentials)
                    reply = await self._request("GET", link, headers | credentials)
        if reply.status == 401 and not (self._accepted and "X-Auth-Token" in credentials):
            raise self._refused()
        if reply.status != 200:
            raise UnreadableResource(f"{link}: HTTP {reply.status}", lasting=reply.status < 500)
        self._accepted |= link != ROOT
        return _parse(link, reply.body)

    async def _still_valid(self, credentials: dict[str, str]) -> bool:
        """A 403 means either a dead token or a resource that this account may not read."""
        if not self._session_link:
            return False
        return (await self._request("GET", self._session_link, credentials)).status == 200

    async def _login(self, expired: dict[str, str] | None = None) -> dict[str, str]:
        async with self._logging_in:
            if self._credentials is not None and self._credentials is not expired:
                is_basic = "Authorization" in self._credentials
                if not is_basic or time.monotonic() < self._try_session_at:
                    return self._credentials
            await self.logout()
            self._credentials, self._accepted = None, False
            self._credentials = await self._open_session()
            return self._credentials

    async def _open_session(self) -> dict[str, str]:
        bmc, sessions = self._bmc, None
        root = await self._request("GET", ROOT, {})
        with contextlib.suppress(UnreadableResource):
            sessions = link_in(_parse(ROOT, root.body), "Links", "Sessions")
        login = json.dumps({"UserName": bmc.username, "Password": bmc.password.reveal()}).encode()
        with contextlib.suppress(UnreadableResource):
            sessions = sessions or f"{ROOT}SessionService/Sessions"
            reply = await self._follow(
                "POST", sessions, {"Content-Type": "application/json"}, login
            )
            if reply.status < 300 and (token := reply.headers.get("X-Auth-Token")):
                self._session_link = reply.headers.get("Location")
                with contextlib.suppress(UnreadableResource):
                    self._session_link = self._session_link or link_in(_parse("", reply.body))
                return {"X-Auth-Token": token}
        # No sessions here, or none free. A BMC with only Basic answers 401, as for a bad password.
        self._try_session_at = time.monotonic() + _SESSION_RETRY
        return {"Authorization": basic_login(bmc.username, bmc.password)}

    async def logout(self) -> None:
        link, self._session_link = self._session_link, None
        if link and self._credentials:
            with contextlib.suppress(RacktelError, TimeoutError):
                async with asyncio.timeout(_LOGOUT_SECONDS):
                    await self._follow("DELETE", link, self._credentials)

    def _refused(self) -> Unavailable:
        if not self._bmc.username:
            return Unavailable("it wants a login; set `username` and `password`")
        if "Authorization" in (self._credentials or {}):
            self._try_session_at = 0.0
        advice = f"not trying again for {_LOCKOUT_PAUSE}s, so as not to lock the account"
        return self._pause(
            _LOCKOUT_PAUSE, f"it refused the login of `{self._bmc.username}`; {advice}"
        )

    def _pause(self, seconds: float, reason: str) -> Unavailable:
        self._paused_until, self._pause_reason = time.monotonic() + seconds, reason
        return Unavailable(reason)

    async def _request(self, method: str, link: str, headers: dict[str, str]) -> Reply:
        for attempt in range(_BUSY_RETRIES + 1):
            if time.monotonic() < self._paused_until:
                raise Unavailable(self._pause_reason)
            reply = await self._follow(method, link, headers)
            if reply.status not in (429, 503):
                break
            wait = min(reply.retry_after or 0.25 * 2**attempt, _LONGEST_ABSENCE)
            if wait > _LONGEST_PAUSE:
                raise self._pause(
                    wait, f"it is busy (HTTP {reply.status}) and asks for {wait:.0f}s"
                )
            if attempt < _BUSY_RETRIES:
                await asyncio.sleep(wait)
        return reply

    async def _follow(
        self, method: str, link: str, headers: dict[str, str], body: bytes | None = None
    ) -> Reply:
        url, headers = self._url(link, self._bmc.url), {"Accept": "application/json"} | headers
        for _ in range(_REDIRECTS):
            try:
                async with asyncio.timeout(self._timeout):
                    reply = await self._http.request(method, URL(url, encoded=True), headers, body)
            except TimeoutError:
                raise UnreadableResource(
                    f"{link}: no answer within {self._timeout:g}s", False
                ) from None
            except (TryAgain, TooLarge) as error:
                raise UnreadableResource(str(error), isinstance(error, TooLarge)) from None
            if reply.status not in (301, 302, 307, 308) or "Location" not in reply.headers:
                return reply
            url = self._url(reply.headers["Location"], url)
        raise UnreadableResource(f"{link}: too many redirects", lasting=True)

    def _url(self, link: str, base: str) -> str:
        """The link as given, less its fragment. It may change port, but not host, nor lose TLS."""
        try:
            url = urljoin(base, quote(link.partition("#")[0], safe="%/:?=&$()*,;+@![]'~"))
            here, there = urlsplit(base), urlsplit(url)
            # Checked as the HTTP client will read it, too: two parsers can disagree on a host.
            hosts = {there.hostname, (URL(url, encoded=True).raw_host or "").lower()}
            if hosts == {here.hostname} and there.scheme in ("https", here.scheme):
                if "@" not in there.netloc and there.port != 0:
                    return url
        except ValueError:
            pass
        raise UnreadableResource(
            f"not following {link[:200]}: another host, or no TLS", lasting=True
        )


def _parse(link: str, raw: bytes) -> Body:
    try:
        body = json.loads(raw.decode("utf-8-sig", "replace"), strict=False)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise UnreadableResource(f"{link}: the reply is not a JSON object", lasting=False)
    return body
