"""Listens, and passes each request from the sign-in to a worker with its route."""

import asyncio
import time
from urllib.parse import unquote

from aiohttp import web

from racktel.api import (
    BadData,
    ConfigError,
    Context,
    Extension,
    HttpListener,
    RacktelError,
    TooLarge,
    TryAgain,
)
from racktel.extensions.portal import json_routes, pages, questions
from racktel.extensions.portal.responses import ASSETS, asset_response, response
from racktel.extensions.portal.settings import PortalSettings
from racktel.extensions.portal.sign_in import SignIn
from racktel.extensions.portal.turns import VisitorTurns
from racktel.extensions.portal.visit import RouteReply, Visit
from racktel.jobs.access import AccessRule
from racktel.jobs.portal.views import NotFound
from racktel.jobs.remote.question import CONTENT_TYPE, MAX_QUESTION_BYTES
from racktel.jobs.store import JobStore
from racktel.jobs.units import duration
from racktel.system.daemon_threads import DaemonThreads

_BODY_SECONDS = 10
_COMMANDS_PATIENCE = 10  # times a page's


class Portal(Extension[PortalSettings]):
    """Serves the job store as web pages, and the same under `/api/` as JSON.

    With no login set, whoever can reach it on loopback sees every job.
    """

    def __init__(self, settings: PortalSettings, context: Context) -> None:
        super().__init__(settings, context)
        routes = dict.fromkeys(ASSETS, asset_response)
        self._sign_in = SignIn(settings, self.stats)
        self.listener = HttpListener(
            settings, routes, self.log, self._serve, context, self._sign_in.is_by_munge
        )
        self._store = JobStore(settings.url.reveal())
        self._workers = DaemonThreads(2, "portal")  # few, so that pages cannot starve intake
        self._turns = VisitorTurns()

    @property
    def access_rule(self) -> AccessRule:
        return self._sign_in.rule

    async def start(self) -> None:
        await self._sign_in.start()
        await self.listener.start()

    async def stop(self) -> None:
        await self.listener.stop()
        self._sign_in.stop()
        self._workers.close()
        self._store.close()

    async def _serve(self, request: web.BaseRequest) -> web.Response:
        path = [unquote(part) for part in request.rel_url.raw_path.removeprefix("/").split("/")]
        is_question = len(path) == 3 and path[:2] == ["api", "ask"]
        methods = ("POST",) if is_question else ("GET", "HEAD")
        if request.method not in methods:
            return web.Response(status=405, headers={"Allow": ", ".join(methods)})
        body = await _question_in(request) if is_question else b""
        try:
            visitor = await self._sign_in.visitor(request, body)
        except BadData as refusal:
            self.stats.error("forbidden", f"{request.remote}: {refusal}")
            return web.Response(status=403, text=f"{refusal}\n")
        is_api = path[0] == "api"
        visit = Visit(self._store, visitor, path[is_api:], dict(request.query), body)
        visit = visit._replace(sign_out=self._sign_in.way_out(request))
        return await response(request, await self._answer_in_time(visit, is_api))

    async def _answer_in_time(self, visit: Visit, is_api: bool) -> RouteReply:
        """The store is told the deadline too, but one that hangs will not heed it."""
        failure = json_routes.failure if is_api else pages.failure
        seconds = self.settings.store_timeout * (_COMMANDS_PATIENCE if visit.body else 1)
        deadline = time.monotonic() + seconds
        try:
            async with asyncio.timeout(seconds), self._turns.turn(visit.visitor):
                work = self._workers.submit(self._answer, visit, is_api, deadline)
                return await asyncio.wrap_future(work)
        except TryAgain:
            busy = failure(visit, 503, "The portal is too busy.")
            return busy._replace(headers={"Retry-After": "2"})
        except TimeoutError:
            self.stats.error("store", f"no answer within {duration(seconds)}")
            return failure(visit, 503, f"The job store gave no answer within {duration(seconds)}.")

    def _answer(self, visit: Visit, is_api: bool, deadline: float) -> RouteReply:
        answer = json_routes.answer if is_api else pages.answer
        failure = json_routes.failure if is_api else pages.failure
        try:
            with self._store.database.reading_until(deadline):
                return questions.answer(visit) if visit.body else answer(visit)
        except NotFound as error:
            return failure(visit, 404, str(error))
        except (BadData, ConfigError) as error:
            return failure(visit, 400, str(error))
        except RacktelError as error:
            if time.monotonic() >= deadline:
                raise TimeoutError from error
            self.stats.error("store", str(error))
            return failure(visit, 503, "The job store is not answering.")


async def _question_in(request: web.BaseRequest) -> bytes:
    # No other site's page can make a signed-in browser send this type.
    if request.content_type != CONTENT_TYPE or not request.content_length:
        raise BadData(f"a question is a body of {CONTENT_TYPE}, with a Content-Length")
    if request.content_length > MAX_QUESTION_BYTES:
        raise TooLarge(f"a question is at most {MAX_QUESTION_BYTES:,} bytes")
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            return await request.content.read()
    except (TimeoutError, web.RequestPayloadError):
        raise BadData("the question did not arrive whole") from None
