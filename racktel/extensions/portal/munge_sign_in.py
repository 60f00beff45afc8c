"""Learns a request's uid from MUNGE. racktel/jobs/remote/handshake.py describes the exchange."""

import asyncio
import hmac
import pwd
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from aiohttp import web

from racktel.api import BadData, RacktelError, TryAgain
from racktel.jobs.remote import handshake
from racktel.system import munge
from racktel.system.daemon_threads import DaemonThreads

T = TypeVar("T")

MAX_WAITING = 256
_MAX_HEADER = 2048
_SECONDS = 10  # for munged, and for the directory that knows users' names


class UnixUser(NamedTuple):
    uid: int
    name: str  # empty if this machine does not know it


class MungeSignIn:
    def __init__(self, socket: str) -> None:
        self._socket = socket
        self._nonces = handshake.Nonces()
        self._threads = DaemonThreads(4, "portal-munge")
        self._waiting = 0
        self._own_uid: int | None = None

    def close(self) -> None:
        self._threads.close()

    async def own_uid(self) -> int:
        """As munged sees it, which in a user namespace is not as we do. Raises TryAgain."""
        if self._own_uid is None:
            self._own_uid = await self._in_thread(
                lambda: munge.decode(munge.encode(b"racktel", self._socket), self._socket).uid
            )
        return self._own_uid

    async def challenge(self) -> web.HTTPUnauthorized:
        header = handshake.Challenge(self._nonces.new(time.monotonic()), await self.own_uid())
        return web.HTTPUnauthorized(
            headers={"WWW-Authenticate": header.header(), "Cache-Control": "no-store"},
            text="sign in with MUNGE, as `racktel jobs` does; browsers need `auth` or a proxy\n",
        )

    async def user(self, request: web.BaseRequest, body: bytes) -> UnixUser:
        """Raises a challenge if there is no answer to one, BadData for a wrong one, or TryAgain."""
        header = request.headers.get("Authorization", "")
        nonce, _, credential = header.partition(" ")[2].partition(" ")
        if not self._nonces.is_open(nonce, time.monotonic()):
            raise await self.challenge()
        if len(header) > _MAX_HEADER or not (credential and credential.isascii()):
            raise BadData("this is not a MUNGE credential")
        attested = await self._in_thread(munge.decode, credential, self._socket)
        wanted = handshake.payload(nonce, request.method, request.raw_path, body)
        if not hmac.compare_digest(attested.payload, wanted):
            raise BadData("the MUNGE credential was made for another request")
        self._nonces.use(nonce, time.monotonic())
        return UnixUser(attested.uid, await self._in_thread(_name_of, attested.uid))

    async def _in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        if self._waiting >= MAX_WAITING:
            raise TryAgain("too many are signing in")
        self._waiting += 1
        try:
            async with asyncio.timeout(_SECONDS):
                return await asyncio.wrap_future(self._threads.submit(work, *arguments))
        except TimeoutError:
            raise TryAgain("the tier's munged, or its directory of users, is silent") from None
        except BadData:
            raise
        except RacktelError as error:
            raise TryAgain(f"the tier cannot check who you are: {error}") from None
        finally:
            self._waiting -= 1


def _name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return ""
