"""Finds out who sent a request, and what they may see."""

import asyncio
import shutil
import time
from dataclasses import replace

from aiohttp import web

from racktel.api import BadData, RacktelError, TryAgain, describe, origin_of
from racktel.component.stats import Stats
from racktel.extensions.portal.munge_sign_in import MungeSignIn
from racktel.extensions.portal.settings import PortalSettings, is_loopback
from racktel.jobs.access import AccessRule, Visitor
from racktel.jobs.coordinators import coordinators
from racktel.jobs.remote import handshake
from racktel.net.address import split_address

_COORDINATORS_SECONDS = 300
_STALE_COORDINATORS_SECONDS = 3600  # a right that was taken away must end, even in an outage


class SignIn:
    def __init__(self, settings: PortalSettings, stats: Stats) -> None:
        self._settings, self._stats = settings, stats
        self._munge = MungeSignIn(settings.munge.socket) if settings.munge.enabled else None
        self._following: asyncio.Task[None] | None = None
        self.rule = AccessRule(
            bool(settings.auth.authenticator),
            bool(settings.user_header),
            settings.trusted_proxies,
            settings.proxy_logins,
            settings.administrators,
            takes_munge=settings.munge.enabled,
            unix_administrators=settings.munge.administrator_names if self._munge else (),
            leaders=settings.leaders,
        )

    async def start(self) -> None:
        self._following = asyncio.create_task(self._look_around())

    def stop(self) -> None:
        if self._following:
            self._following.cancel()
        if self._munge:
            self._munge.close()

    def is_by_munge(self, request: web.BaseRequest) -> bool:
        """Then nothing else that the request carries counts."""
        scheme = request.headers.get("Authorization", "").partition(" ")[0]
        return bool(self._munge) and scheme.upper() == handshake.SCHEME

    def way_out(self, request: web.BaseRequest) -> str:
        """The link that signs the visitor out. A certificate or a ticket has none."""
        is_basic = request.headers.get("Authorization", "").lower().startswith("basic ")
        return self._settings.sign_out_url or ("sign-out" if is_basic else "")

    async def visitor(self, request: web.BaseRequest, body: bytes) -> Visitor:
        """Raises BadData if the request names no one, TryAgain, or MUNGE's challenge."""
        settings = self._settings
        if self._munge and (self.is_by_munge(request) or not settings.has_web_login):
            user = await self._munge.user(request, body)
            return self.rule.unix_visitor(user.uid, user.name)
        # Or a hostile page could point a name of its own at loopback and read the jobs.
        if not (settings.has_login or _names_loopback(request.host)):
            raise BadData("with no login set, the portal answers only as localhost")
        login = origin_of(request).get("auth.username", "")
        claimed = request.headers.getall(settings.user_header, [])
        return self.rule.visitor(request.remote or "", login, claimed)

    async def _look_around(self) -> None:
        try:
            if self._munge:
                await self._munge.own_uid()
        except (BadData, TryAgain) as error:  # munged may yet start; nodes must not wait for it
            self._stats.error("sign_in", str(error))
        if self._settings.slurm_coordinators and (sacctmgr := shutil.which("sacctmgr")):
            await self._follow_coordinators(sacctmgr)

    async def _follow_coordinators(self, sacctmgr: str) -> None:
        read_at = time.monotonic()
        while True:
            try:
                found = await coordinators(sacctmgr)
                self.rule, read_at = replace(self.rule, coordinators=found), time.monotonic()
            except (RacktelError, OSError) as error:
                self._stats.error("coordinators", f"cannot read Slurm's: {describe(error)}")
                if time.monotonic() - read_at > _STALE_COORDINATORS_SECONDS:
                    self.rule = replace(self.rule, coordinators={})
            await asyncio.sleep(_COORDINATORS_SECONDS)


def _names_loopback(host_header: str) -> bool:
    try:
        return is_loopback(split_address(host_header, 80)[0])
    except ValueError:
        return False
