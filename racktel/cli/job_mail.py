"""`racktel jobs mail`, `digest` and `opt-out`."""

import os
import pwd
import socket
from typing import TYPE_CHECKING

import click

from racktel.cli.job_source import db_option, open_source, open_store, source_options
from racktel.errors import BadData, ConfigError, RacktelError, describe

if TYPE_CHECKING:
    from racktel.jobs.mail.settings import JobMailSettings
    from racktel.net.smtp import Letter

MAX_RECIPIENTS = 50
_REPLY_SECONDS = 10  # of the tier and of the mail server; slurmctld kills its MailProg after 120


def _complain(text: str) -> None:
    click.echo(f"racktel: {text}", err=True)


def _own_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid:{os.getuid()}"


@click.command()
@click.argument("addresses", nargs=-1, required=True, metavar="ADDRESS")
@click.option("--subject", "-s", required=True, help="Slurm's, which names the job.")
@source_options
@click.option(
    "--wait",
    type=click.FloatRange(0, 80),
    default=70,
    envvar="RACKTEL_MAIL_WAIT",
    metavar="SECONDS",
    help="For the job's last samples and accounting. Default: $RACKTEL_MAIL_WAIT, or 70.",
)
@click.option("--waited", default=0, metavar="SECONDS", help="How much of that has passed.")
@click.option("--plain", is_flag=True, help="Add no report.")
@click.option("--preview", is_flag=True, help="Print the mail instead of sending it.")
def mail(
    addresses: list[str],
    subject: str,
    db: str,
    url: str,
    wait: float,
    waited: int,
    plain: bool,
    preview: bool,
) -> None:
    """Send Slurm's mail, with the job's report if it has ended.

    This is Slurm's MailProg, by way of deploy/slurm/mail.sh. Without a report the mail goes all
    the same, through sendmail or the server in $RACKTEL_SMTP. The exit status is 0 if it went.

    \b
    Example:
      racktel jobs mail --preview -s 'Slurm Job_id=7 Name=md Ended, Run time 00:20:00' user1
    """
    from racktel.net.smtp import Letter

    recipients = _recipients(addresses)
    letter = Letter(recipients, subject, "" if plain else _report(subject, db, url, wait - waited))
    if preview:
        _print(letter)
    else:
        _send(letter)


def _recipients(given: list[str]) -> tuple[str, ...]:
    from racktel.net.smtp import checked_address

    recipients, named = [], dict.fromkeys(" ".join(given).replace(",", " ").split())
    if len(named) > MAX_RECIPIENTS:
        raise ConfigError(f"a mail has at most {MAX_RECIPIENTS} recipients")
    for address in named:
        try:
            recipients.append(checked_address(address))
        except BadData as error:
            _complain(str(error))
    if not recipients:
        raise ConfigError("there is nobody to write to")
    return tuple(recipients)


def _report(subject: str, db: str, url: str, wait: float) -> str:
    try:
        from racktel.jobs.mail.slurm_notice import question_for, report_for

        if question := question_for(subject, os.environ):
            return report_for(question, open_source(db, url, _REPLY_SECONDS), wait, _complain)
    except Exception as error:  # whatever it is, Slurm's own mail must go
        _complain(f"no report: {describe(error)}")
    return ""


def _print(letter: "Letter") -> None:
    from racktel.jobs.reports.text import printable

    head = f"To: {', '.join(letter.recipients)}\nSubject: {printable(letter.subject)}"
    click.echo(f"{head}\n\n{letter.body}")


def _send(letter: "Letter") -> None:
    from racktel.config.settings import Duration, Secret
    from racktel.net import smtp
    from racktel.net.tls import ClientTls

    sender = os.environ.get("RACKTEL_MAIL_FROM", "")
    if not (url := os.environ.get("RACKTEL_SMTP")):
        smtp.send_by_sendmail(letter, sender, _REPLY_SECONDS)
        return
    try:
        server = smtp.SmtpSettings(
            url=Secret(url),
            username=os.environ.get("RACKTEL_SMTP_USERNAME", ""),
            password=Secret(os.environ.get("RACKTEL_SMTP_PASSWORD", "")),
            tls=ClientTls(ca_file=os.environ.get("RACKTEL_SMTP_CA_FILE", "")),
            timeout=Duration(_REPLY_SECONDS),
        )
    except ValueError as error:
        raise ConfigError(f"RACKTEL_SMTP: {error}") from None
    sender = sender or f"{_own_name()}@{socket.gethostname()}"
    for refusal in smtp.send_by_smtp(letter, sender, server):
        _complain(refusal)


@click.command()
@click.argument("configs", metavar="[CONFIG]...", nargs=-1)
@db_option
@click.option("--user", "-u", default="", help="Only this user's.")
@click.option("--send", is_flag=True, help="Send them, and begin each user's quiet period.")
def digest(configs: tuple[str, ...], db: str, user: str, send: bool) -> None:
    """Preview the mails to the users who are over the site's thresholds of waste.

    The thresholds are those of the `job_mail` extension in CONFIG: by default what the systemd
    service runs, or else the cluster tier.

    \b
    Examples:
      racktel jobs digest
      racktel jobs digest cluster site.yaml --user user1
    """
    import time

    from racktel.jobs.mail.waste_digest import drafts, send_digests
    from racktel.jobs.reports.text import printable
    from racktel.jobs.units import counted

    settings = _mail_settings(configs)
    if send and not settings.sender:
        raise ConfigError("mail needs a `sender` (in the cluster tier, RACKTEL_MAIL_FROM)")
    store, letters, problems = open_store(db or settings.url.reveal()), 0, 0
    for draft in (send_digests if send else drafts)(store, settings, time.time(), user):
        letters, problems = letters + bool(draft.letter), problems + draft.is_problem
        if draft.letter:
            _print(draft.letter)
        else:
            click.echo(printable(f"Not to {draft.user}: {draft.why_not}."), err=True)
    click.echo(f"{counted(letters, 'mail')} {'sent' if send else 'would be sent'}.", err=True)
    if problems:
        raise RacktelError(f"{counted(problems, 'user')} cannot be written to")


def _mail_settings(configs: tuple[str, ...]) -> "JobMailSettings":
    from racktel.cli.service import choose_configs
    from racktel.engine.loading import Loader, read_configs
    from racktel.jobs.mail.settings import JobMailSettings

    names = choose_configs(configs, "cluster").names
    loader = Loader(read_configs(names))
    loader.mistakes.raise_any()
    for component in loader.loaded.values():
        if isinstance(component.settings, JobMailSettings):
            return component.settings
    raise ConfigError(f"{' '.join(names)} has no `job_mail` extension; try `cluster`")


@click.command("opt-out")
@source_options
@click.option("--user", "-u", default="", help="For administrators: another user than yourself.")
@click.option("--undo", is_flag=True, help="Get them again.")
def opt_out(db: str, url: str, user: str, undo: bool) -> None:
    """Get no digest, and no mail about running jobs. The mail that you ask of Slurm still comes.

    \b
    Examples:
      racktel jobs opt-out
      racktel jobs opt-out --undo
    """
    from racktel.jobs.remote.opting_out import OptOut

    open_source(db, url).ask(OptOut(user=user or _own_name(), is_own=not user, is_out=not undo))
    click.echo(f"Digests and alerts for {user or _own_name()} are {'on' if undo else 'off'}.")
