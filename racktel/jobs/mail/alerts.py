"""Tells of a running job that has a critical finding: its owner once, and a webhook once."""

import threading
from collections.abc import Iterator, Sequence

from racktel.errors import BadData, TryAgain
from racktel.jobs.mail import post
from racktel.jobs.mail.settings import MAX_QUIET_SECONDS, JobMailSettings
from racktel.jobs.model import RUNNING, Finding, Job, JobFilter, Severity
from racktel.jobs.reports.text import as_json
from racktel.jobs.storage import mailings
from racktel.jobs.store import JobStore
from racktel.net.smtp import MaybeSent

OWNER, WEBHOOK = "alert", "webhook"  # kinds of mailing, about a job
_TO_USER = "alert to user"
_FRESH_SECONDS = 900  # a job that was last heard of before this may be over
_DESCRIBED, _NAMED = 5, 200  # jobs in one mail


def about(job: Job, key: int | None = None) -> str:
    """With the id, since SQLite gives a deleted job's key to another."""
    return f"{job.key if key is None else key}:{job.raw_id or job.id}"


def untold(store: JobStore, kind: str, now: float) -> list[Job]:
    """The oldest first. A job stays told when its accounting joins it under another key."""
    ailing = [
        job
        for job in store.each(JobFilter(state=RUNNING, with_findings=True), "start")
        if _critical(job) and now - (job.last_seen or 0) < _FRESH_SECONDS
    ]
    if not ailing:
        return []
    told = mailings.sent(store.database, kind, min(job.start or 0 for job in ailing) - 86400)
    return [
        job
        for job in ailing
        if not any(about(job, key) in told for key in (job.key, *job.former_keys))
    ]


def claim(store: JobStore, kind: str, job: Job, now: float) -> bool:
    return mailings.claim(store.database, kind, about(job), now, 0)


def forget_old(store: JobStore, now: float) -> None:
    for kind in OWNER, WEBHOOK, _TO_USER:
        mailings.forget(store.database, kind, now - MAX_QUIET_SECONDS)


def tell_owners(
    store: JobStore, settings: JobMailSettings, now: float, stopping: threading.Event | None = None
) -> list[str]:
    """Returns the problems. Raises TryAgain if the mail server takes none."""
    by_user: dict[str, list[Job]] = {}
    for job in untold(store, OWNER, now):
        by_user.setdefault(job.user, []).append(job)
    opt_outs, problems = post.OptOuts(store, settings), []
    for user, jobs in by_user.items():
        if stopping and stopping.is_set():
            break
        if user and not opt_outs.cover(user, jobs):
            try:
                _tell_owner(store, settings, user, jobs, now)
            except (BadData, MaybeSent) as error:
                problems.append(str(error))
    return problems


def _tell_owner(
    store: JobStore, settings: JobMailSettings, user: str, jobs: list[Job], now: float
) -> None:
    if not mailings.claim(store.database, _TO_USER, user, now, now - settings.alerts.quiet_period):
        return
    settings.address_of(user)  # after that claim, so that a refusal comes once a quiet period
    if not (jobs := [job for job in jobs if claim(store, OWNER, job, now)]):
        return
    first = f"{post.heading(jobs[0])}: {_critical(jobs[0])[0].title}"
    subject = f"{len(jobs):,} of your running jobs need a look" if jobs[1:] else first
    letter = post.letter_to(user, subject, _lines(jobs), settings)
    try:
        post.send_claimed(letter, [(OWNER, about(job)) for job in jobs], now, store, settings)
    except TryAgain:
        mailings.release(store.database, _TO_USER, user, now)
        raise


def _lines(jobs: Sequence[Job]) -> Iterator[str]:
    for job in jobs[:_DESCRIBED]:
        yield f"{post.heading(job)} is running."
        yield from post.finding_lines(_critical(job))
        yield from post.wrapped(f"More: racktel jobs show {job.id}", "  ")
        yield ""
    if others := [job.id for job in jobs[_DESCRIBED:]]:
        rest = f" and {len(others) - _NAMED:,} more" * (len(others) > _NAMED)
        yield from post.wrapped(
            f"These have critical findings too: {', '.join(others[:_NAMED])}{rest}."
        )
        yield ""
    yield "Nothing has been cancelled. You are told of each job only once."


def webhook_document(job: Job) -> dict[str, object]:
    """`text` is what chat services show. It holds nothing that the job's user wrote."""
    codes = ", ".join(finding.code for finding in _critical(job))
    id = "".join(c for c in job.id if c.isalnum() or c in "_+.-")
    return {"text": f"Running job {id} has a critical finding: {codes}", "job": as_json(job)}


def _critical(job: Job) -> list[Finding]:
    return [finding for finding in job.findings if finding.severity is Severity.CRITICAL]
