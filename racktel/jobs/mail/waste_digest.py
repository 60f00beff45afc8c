"""Writes to the users whose jobs wasted more than the site's thresholds."""

import threading
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

from racktel.errors import BadData
from racktel.jobs.analysis.hours import hours_of
from racktel.jobs.mail import post
from racktel.jobs.mail.settings import DigestSettings, JobMailSettings
from racktel.jobs.model import Job, JobFilter
from racktel.jobs.reports.guidance import advice_text
from racktel.jobs.storage import mailings
from racktel.jobs.store import JobStore
from racktel.jobs.totals import Row
from racktel.jobs.units import counted, moment, number
from racktel.net.smtp import Letter, MaybeSent

KIND = "digest"
_UNITS = {"core": "core hours", "gpu": "GPU hours"}


class DigestDraft(NamedTuple):
    user: str
    letter: Letter | None
    why_not: str = ""  # if there is no letter
    is_problem: bool = False


def drafts(
    store: JobStore, settings: JobMailSettings, now: float, only_user: str = ""
) -> Iterator[DigestDraft]:
    """For each user over the thresholds. It changes nothing."""
    since = now - settings.digest.period
    recent = mailings.sent(store.database, KIND, now - settings.digest.quiet_period)
    opt_outs = post.OptOuts(store, settings)
    wanted = JobFilter(user=only_user, since=since, until=now)
    for row in store.report(wanted, ("user",), order="-wasted_core_hours", now=now).rows:
        user, units = row["user"], [unit for unit in _UNITS if _is_over(row, unit, settings.digest)]
        if not (user and units):
            continue
        if user in recent:
            yield DigestDraft(user, None, f"was written to at {moment(recent[user])}")
            continue
        worst = _worst_jobs(store, user, since, units, settings.digest.jobs)
        if opt_outs.cover(user, worst):
            yield DigestDraft(user, None, "has opted out")
            continue
        amounts = (f"{number(row[f'wasted_{unit}_hours'])} {_UNITS[unit]}" for unit in units)
        subject = f"Your jobs left {' and '.join(amounts)} unused"
        lines = chain(_summary(row, units, since, now), *(_described(store, job) for job in worst))
        try:
            yield DigestDraft(user, post.letter_to(user, subject, lines, settings))
        except BadData as error:
            yield DigestDraft(user, None, str(error), True)


def send_digests(
    store: JobStore,
    settings: JobMailSettings,
    now: float,
    only_user: str = "",
    stopping: threading.Event | None = None,
) -> Iterator[DigestDraft]:
    """Those with a letter were sent. Raises TryAgain if the mail server takes none."""
    quiet_since = now - settings.digest.quiet_period
    for draft in drafts(store, settings, now, only_user):
        if stopping and stopping.is_set():
            return
        if draft.letter and not mailings.claim(store.database, KIND, draft.user, now, quiet_since):
            draft = DigestDraft(draft.user, None, "was just written to")
        elif draft.letter:
            try:
                post.send_claimed(draft.letter, [(KIND, draft.user)], now, store, settings)
            except (BadData, MaybeSent) as error:
                draft = DigestDraft(draft.user, None, str(error), True)
        yield draft


def _hours(row: Row, unit: str) -> tuple[float, float, float]:
    """Given, wasted and unmeasured."""
    given, wasted, unmeasured = (
        row[f"{part}{unit}_hours"] or 0.0 for part in ("", "wasted_", "unmeasured_")
    )
    return given, wasted, unmeasured


def _is_over(row: Row, unit: str, digest: DigestSettings) -> bool:
    given, wasted, unmeasured = _hours(row, unit)
    threshold = digest.wasted_gpu_hours if unit == "gpu" else digest.wasted_core_hours
    return wasted >= threshold and 100 * wasted >= digest.wasted_percent * (given - unmeasured)


def _worst_jobs(store: JobStore, user: str, since: float, units: list[str], most: int) -> list[Job]:
    """The worst for cores and for GPUs, by turns."""
    lists = [mailings.most_wasteful(store.database, user, since, unit, most) for unit in units]
    keys = dict.fromkeys(key for rank in zip_longest(*lists) for key in rank if key is not None)
    return store.by_key([*keys][:most])


def _summary(row: Row, units: list[str], since: float, now: float) -> Iterator[str]:
    sentences = [f"From {moment(since)} to {moment(now)} you had {counted(row['jobs'], 'job')}."]
    for unit in units:
        given, wasted, unmeasured = _hours(row, unit)
        sentences.append(
            f"Of the {number(given)} {_UNITS[unit]} given, {number(wasted)} went unused."
        )
        if unmeasured >= given / 100:
            sentences.append(f"The use of {number(unmeasured)} is not known, and is not counted.")
    sentences.append("A job that asks only for what it uses starts sooner. These left the most:")
    yield from post.wrapped(" ".join(sentences))


def _described(store: JobStore, job: Job) -> Iterator[str]:
    hours = hours_of(job)
    unused = [
        f"{number(wasted)} of its {number(hours[f'{unit}_hours'] or 0)} {title}"
        for unit, title in _UNITS.items()
        if (wasted := hours[f"wasted_{unit}_hours"])
    ]
    yield ""
    yield post.heading(job)
    yield from post.wrapped(f"Unused{' so far' * job.running}: {' and '.join(unused)}.", "  ")
    yield from post.finding_lines(job.findings[:3])
    if (advice := store.guidance(job).advice) and advice.lines:
        yield from advice_text(advice)
    yield from post.wrapped(f"More: racktel jobs show {job.id}", "  ")
