"""What the digest and the alerts share: who may be written to, and sending only once."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from racktel.errors import BadData, TryAgain
from racktel.jobs.access import uid_name
from racktel.jobs.mail.settings import JobMailSettings
from racktel.jobs.model import Finding, Job
from racktel.jobs.reports.text import printable
from racktel.jobs.storage import mailings
from racktel.jobs.store import JobStore
from racktel.net.smtp import Letter, send_by_smtp

WIDTH = 78


class OptOuts:
    def __init__(self, store: JobStore, settings: JobMailSettings) -> None:
        self._names = mailings.opted_out(store.database) | {*settings.opted_out}

    def cover(self, user: str, jobs: Iterable[Job]) -> bool:
        """By uid too: the portal may not have known the name of whoever asked."""
        return not self._names.isdisjoint((user, *(uid_name(job.uid) for job in jobs)))


def letter_to(user: str, subject: str, lines: Iterable[str], settings: JobMailSettings) -> Letter:
    """Raises BadData if the user has no address."""
    ending = ["", "To get no more of these mails, run: racktel jobs opt-out"]
    ending += ["", "-- ", settings.signature.strip()] * bool(settings.signature)
    body = "".join(f"{line}\n" for line in (*lines, *ending))
    return Letter((settings.address_of(user),), subject, body)


def send_claimed(
    letter: Letter,
    claims: Sequence[tuple[str, str]],
    now: float,
    store: JobStore,
    settings: JobMailSettings,
) -> None:
    """Gives the claims, each a kind and what it is about, back if the mail surely did not go."""
    try:
        send_by_smtp(letter, settings.sender, settings.smtp)
    except (BadData, TryAgain):
        for kind, about in claims:
            mailings.release(store.database, kind, about, now)
        raise


def heading(job: Job) -> str:
    place = f" on {job.cluster}" * bool(job.cluster)
    name = f" ({job.name[:60]})" * bool(job.name)
    return printable(f"Job {job.id}{name}{place}") + " (simulated)" * job.simulated


def finding_lines(findings: Iterable[Finding]) -> Iterator[str]:
    for finding in findings:
        yield from wrapped(f"{finding.title}. {finding.evidence} {finding.advice}", "  ")
        yield from [f"  {printable(finding.link)}"] * bool(finding.link)


def wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_on_hyphens=False,
    )
