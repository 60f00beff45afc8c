"""Finds out who sent a request."""

from aiohttp import web

from racktel.api import BadData, origin_of
from racktel.extensions.portal.settings import PortalSettings, is_loopback
from racktel.jobs.access import AccessRule, Visitor
from racktel.net.address import split_address


class SignIn:
    def __init__(self, settings: PortalSettings) -> None:
        self._settings = settings
        self._rule = AccessRule(
            bool(settings.auth.authenticator),
            bool(settings.user_header),
            settings.trusted_proxies,
            settings.proxy_logins,
            settings.administrators,
        )

    def visitor(self, request: web.BaseRequest) -> Visitor:
        """Raises BadData if the request names no one."""
        # Or a hostile page could point a name of its own at loopback and read the jobs.
        if not (self._settings.has_login or _names_loopback(request.host)):
            raise BadData("with no login set, the portal answers only as localhost")
        login = origin_of(request).get("auth.username", "")
        claimed = request.headers.getall(self._settings.user_header, [])
        return self._rule.visitor(request.remote or "", login, claimed)


def _names_loopback(host_header: str) -> bool:
    try:
        return is_loopback(split_address(host_header, 80)[0])
    except ValueError:
        return False
