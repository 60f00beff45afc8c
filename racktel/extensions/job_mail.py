"""The `job_mail` extension: runs the digest and the alerts in the cluster tier."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from racktel.api import Context, Extension, HttpClient, RacktelError, TryAgain, describe
from racktel.jobs.mail import alerts, waste_digest
from racktel.jobs.mail.settings import JobMailSettings
from racktel.jobs.model import Job
from racktel.jobs.storage import mailings
from racktel.jobs.store import JobStore
from racktel.net.address import parse_url
from racktel.net.http_client import header_values
from racktel.system.daemon_threads import DaemonThreads

T = TypeVar("T")

MAX_POSTS = 100  # to the webhook in a round; the rest follow in the next
_POST_SECONDS = 10
_PARTING_SECONDS = 5
_FIRST_WAIT = 60  # for what the nodes queued while the tier was down


class JobMail(Extension[JobMailSettings]):
    """Writes to users about waste, and about running jobs with a critical finding.

    It does nothing until `digest` or `alerts` is switched on. Replicas that share a job store
    send each message once.
    """

    def __init__(self, settings: JobMailSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._store = JobStore(settings.url.reveal())
        self._threads = DaemonThreads(3, "job-mail")  # so that a silent server costs only its own
        self._client = HttpClient(settings.alerts.tls)
        self._stopping, self._tell_threads = asyncio.Event(), threading.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        digest, wanted = self.settings.digest, self.settings.alerts
        rounds = (
            (digest.enabled, "digest", digest.interval, lambda: self._run(self._send_digests)),
            (wanted.owner, "alert", wanted.interval, lambda: self._run(self._tell_owners)),
            (wanted.webhook, "webhook", wanted.interval, self._tell_webhook),
            (wanted.owner or wanted.webhook, "upkeep", 86400, lambda: self._run(self._forget)),
        )
        self._tasks = [asyncio.create_task(self._repeat(*one[1:])) for one in rounds if one[0]]

    async def stop(self) -> None:
        self._stopping.set()
        self._tell_threads.set()
        if self._tasks:  # a message that is claimed and not yet sent would be lost
            await asyncio.wait(self._tasks, timeout=_PARTING_SECONDS)
        for task in self._tasks:
            task.cancel()
        self._threads.close()
        await self._client.close()
        self._store.close()

    async def _repeat(
        self, name: str, seconds: float, round: Callable[[], Awaitable[list[str]]]
    ) -> None:
        rest = min(seconds, _FIRST_WAIT)
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), rest)
                return
            try:
                problems = await round()
            except Exception as error:
                problems = [describe(error)]
            for problem in problems:
                self.stats.error(name, problem)
            rest = seconds

    async def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._threads.submit(work, *arguments))

    def _send_digests(self) -> list[str]:
        problems, now = [], time.time()
        for draft in waste_digest.send_digests(
            self._store, self.settings, now, stopping=self._tell_threads
        ):
            if draft.letter:
                self.log.info("sent a digest to %s", draft.letter.recipients[0])
            elif draft.is_problem:
                problems.append(draft.why_not)
        return problems

    def _tell_owners(self) -> list[str]:
        return alerts.tell_owners(self._store, self.settings, time.time(), self._tell_threads)

    def _forget(self) -> list[str]:
        alerts.forget_old(self._store, time.time())
        return []

    async def _tell_webhook(self) -> list[str]:
        problems, now = [], time.time()
        if jobs := await self._run(alerts.untold, self._store, alerts.WEBHOOK, now):
            await self._check_reachable()
        for job in jobs[:MAX_POSTS]:
            if self._stopping.is_set():
                break
            if await self._run(alerts.claim, self._store, alerts.WEBHOOK, job, now):
                try:
                    problems += await self._post(job)
                except TryAgain:
                    claim = alerts.WEBHOOK, alerts.about(job), now
                    await self._run(mailings.release, self._store.database, *claim)
                    raise
        return problems

    async def _check_reachable(self) -> None:
        """A post that times out may have arrived, so it is not repeated. Risk none in an outage."""
        url = parse_url(self.settings.alerts.webhook.reveal())
        port = url.port or (443 if url.scheme == "https" else 80)
        try:
            async with asyncio.timeout(_POST_SECONDS):
                (await asyncio.open_connection(url.hostname, port))[1].close()
        except OSError as error:
            raise TryAgain(f"the webhook cannot be reached: {describe(error)}") from None

    async def _post(self, job: Job) -> list[str]:
        """Raises TryAgain if the webhook has surely not taken it, and may yet."""
        url = self.settings.alerts.webhook.reveal().strip()
        headers = header_values(self.settings.alerts.headers) | {"Content-Type": "application/json"}
        body = msgspec.json.encode(alerts.webhook_document(job))
        try:
            async with asyncio.timeout(_POST_SECONDS):
                status = (await self._client.request("POST", url, headers, body)).status
        except TimeoutError:
            raise RacktelError("the webhook did not answer in time") from None
        except TryAgain as error:  # its text begins with the URL, whose path may be the secret
            cause = str(error).partition(": ")[2]
            is_unsent = cause.startswith(("cannot connect", "certificate", "the TLS"))
            raise (TryAgain if is_unsent else RacktelError)(f"the webhook: {cause}") from None
        if status in (400, 413, 422):  # about this job, which must not hold up the others
            return [f"the webhook refused a job with status {status}"]
        if status >= 300:
            raise TryAgain(f"the webhook answered with status {status}")
        return []
