"""Listens, and passes each request from the sign-in to a worker with its route."""

import asyncio
from urllib.parse import unquote

from aiohttp import web

from racktel.api import BadData, Context, Extension, HttpListener, RacktelError
from racktel.errors import ConfigError
from racktel.extensions.portal import json_routes, pages
from racktel.extensions.portal.responses import ASSETS, asset_response, response
from racktel.extensions.portal.settings import PortalSettings
from racktel.extensions.portal.sign_in import SignIn
from racktel.extensions.portal.visit import RouteReply, Visit
from racktel.jobs.access import Visitor
from racktel.jobs.portal.views import NotFound
from racktel.jobs.store import JobStore
from racktel.system.daemon_threads import DaemonThreads

MAX_WAITING = 64


class Portal(Extension[PortalSettings]):
    """Serves the job store as web pages, and the same under `/api/` as JSON.

    With no login set, whoever can reach it on loopback sees every job.
    """

    def __init__(self, settings: PortalSettings, context: Context) -> None:
        super().__init__(settings, context)
        routes = dict.fromkeys(ASSETS, asset_response)
        self.listener = HttpListener(settings, routes, self.log, self._serve, context)
        self._store = JobStore(settings.url.reveal())
        self._workers = DaemonThreads(2, "portal")  # few, so that pages cannot starve intake
        self._waiting = 0
        self._sign_in = SignIn(settings)

    async def start(self) -> None:
        await self.listener.start()

    async def stop(self) -> None:
        await self.listener.stop()
        self._workers.close()
        self._store.close()

    async def _serve(self, request: web.BaseRequest) -> web.Response:
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=405, headers={"Allow": "GET, HEAD"})
        try:
            visitor = self._sign_in.visitor(request)
        except BadData as refusal:
            self.stats.error("forbidden", f"{request.remote}: {refusal}")
            return web.Response(status=403, text=f"{refusal}\n")
        if self._waiting >= MAX_WAITING:
            return web.Response(status=503, text="too busy\n", headers={"Retry-After": "2"})
        path = [unquote(part) for part in request.rel_url.raw_path.removeprefix("/").split("/")]
        self._waiting += 1
        try:
            work = self._workers.submit(self._answer, path, dict(request.query), visitor)
            reply = await asyncio.wrap_future(work)
        finally:
            self._waiting -= 1
        return await response(request, reply)

    def _answer(self, path: list[str], query: dict[str, str], visitor: Visitor) -> RouteReply:
        is_api = path[0] == "api"
        visit = Visit(self._store, visitor, path[is_api:], query)
        answer = json_routes.answer if is_api else pages.answer
        failure = json_routes.failure if is_api else pages.failure
        try:
            return answer(visit)
        except NotFound as error:
            return failure(visit, 404, str(error))
        except (BadData, ConfigError) as error:
            return failure(visit, 400, str(error))
        except RacktelError as error:
            self.stats.error("store", str(error))
            return failure(visit, 503, "The job store is not answering.")
