"""The `portal` extension: serves the job pages, and decides who may see what."""

import asyncio
import ipaddress
from collections.abc import Iterator
from urllib.parse import unquote

from aiohttp import web

from racktel.api import (
    BadData,
    Context,
    Extension,
    HttpListener,
    ListenerSettings,
    RacktelError,
    Secret,
    origin_of,
    setting,
)
from racktel.jobs.access import AccessRule, Visitor
from racktel.jobs.portal import render
from racktel.jobs.portal.views import NotFound, View, Views
from racktel.jobs.store import JobStore
from racktel.net.address import split_address
from racktel.system.daemon_threads import DaemonThreads

MAX_WAITING = 64
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _names_loopback(host_header: str) -> bool:
    try:
        return _is_loopback(split_address(host_header, 80)[0])
    except ValueError:
        return False


class PortalSettings(ListenerSettings):
    endpoint: str = setting("Loopback only, unless visitors log in.", default="localhost:8080")
    url: Secret = setting("The job store, as for the `job_store` exporter.", default=Secret())
    user_header: str = setting(
        "The header in which a trusted proxy names the visitor. Their own login wins over it.",
        default="",
    )
    trusted_proxies: list[str] = setting(
        "The addresses or networks from which that header is believed.",
        default=["127.0.0.1", "::1"],
    )
    proxy_logins: list[str] = setting(
        "The logins or certificate names that are the proxy's, not a visitor's own.", default=[]
    )
    administrators: list[str] = setting("Visitors who see every job, not just theirs.", default=[])

    @property
    def has_login(self) -> bool:
        return bool(self.auth.authenticator or self.user_header)

    def unhonoured_keys(self) -> Iterator[tuple[str, str]]:
        yield from super().unhonoured_keys()
        if self.auth.authenticator and self.user_header and not self.proxy_logins:
            instead = "a login wins over the header; if the proxy has one, list it in"
            yield "user_header", f"{instead} `proxy_logins`"

    def check(self) -> None:
        super().check()
        for network in self.trusted_proxies:
            ipaddress.ip_network(network, strict=False)
        if not (self.has_login or _is_loopback(split_address(self.endpoint)[0])):
            raise ValueError("to listen beyond loopback, set `auth` or `user_header`")
        if self.administrators and not self.has_login:
            raise ValueError("without `auth` or `user_header` all visitors are `administrators`")


class Portal(Extension[PortalSettings]):
    """Serves the job store as web pages, and the same under `/api/` as JSON.

    With no login set, whoever can reach it on loopback sees every job.
    """

    def __init__(self, settings: PortalSettings, context: Context) -> None:
        super().__init__(settings, context)
        routes = {"/style.css": self._style}
        self.listener = HttpListener(settings, routes, self.log, self._serve, context)
        self._store = JobStore(settings.url.reveal())
        self._workers = DaemonThreads(2, "portal")  # few, so that pages cannot starve intake
        self._waiting = 0
        self._access = AccessRule(
            bool(settings.auth.authenticator),
            bool(settings.user_header),
            settings.trusted_proxies,
            settings.proxy_logins,
            settings.administrators,
        )

    async def start(self) -> None:
        await self.listener.start()

    async def stop(self) -> None:
        await self.listener.stop()
        self._workers.close()
        self._store.close()

    async def _style(self, request: web.BaseRequest) -> web.Response:
        return web.Response(body=render.STYLE, content_type="text/css")

    async def _serve(self, request: web.BaseRequest) -> web.Response:
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=405, headers={"Allow": "GET, HEAD"})
        try:
            visitor = self._visitor(request)
        except BadData as refusal:
            self.stats.error("forbidden", f"{request.remote}: {refusal}")
            return web.Response(status=403, text=f"{refusal}\n")
        if self._waiting >= MAX_WAITING:
            return web.Response(status=503, text="too busy\n", headers={"Retry-After": "2"})
        path = [unquote(part) for part in request.rel_url.raw_path.removeprefix("/").split("/")]
        self._waiting += 1
        try:
            page = self._workers.submit(self._page, path, dict(request.query), visitor)
            status, content_type, body = await asyncio.wrap_future(page)
        finally:
            self._waiting -= 1
        return web.Response(status=status, body=body, content_type=content_type, headers=_HEADERS)

    def _visitor(self, request: web.BaseRequest) -> Visitor:
        # Or a hostile page could point a name of its own at loopback and read the jobs.
        if not (self.settings.has_login or _names_loopback(request.host)):
            raise BadData("with no login set, the portal answers only as localhost")
        login = origin_of(request).get("auth.username", "")
        claimed = request.headers.getall(self.settings.user_header, [])
        return self._access.visitor(request.remote or "", login, claimed)

    def _page(
        self, path: list[str], query: dict[str, str], visitor: Visitor
    ) -> tuple[int, str, bytes]:
        views, is_api = Views(self._store, visitor.only_user), path[0] == "api"
        status = 200
        try:
            match path[is_api : None if path[-1] else -1]:  # a slash at the end changes nothing
                case [] | ["jobs"]:
                    view = views.jobs(query)
                case ["job", id]:
                    view = views.job(id, query)
                case ["host", name]:
                    view = views.host(name, query)
                case ["overview"]:
                    view = views.overview()
                case _:
                    raise NotFound("There is no such page.")
        except (NotFound, BadData) as error:
            status = 404 if isinstance(error, NotFound) else 400
            view = View("error.html", {"error": str(error)})
        except RacktelError as error:
            self.stats.error("store", str(error))
            status, view = 503, View("error.html", {"error": "The job store is not answering."})
        if is_api:
            return status, "application/json", render.json(view)
        root = "../" * (len(path) - 1) or "./"
        return status, "text/html", render.html(view, root, query, visitor.name)
