"""Sending one mail, by SMTP or through the machine's sendmail. Calls block."""

import contextlib
import re
import smtplib
import socket
import subprocess
from email import utils
from email.header import Header
from email.message import Message
from email.mime.text import MIMEText
from typing import NamedTuple

from racktel.config.settings import Duration, Secret, Settings, setting
from racktel.errors import BadData, RacktelError, TryAgain, describe
from racktel.net.address import parse_url
from racktel.net.tls import ClientTls, client_context

SENDMAIL = "/usr/sbin/sendmail"
MAX_SUBJECT = 2000
_PORTS = {"smtp": 25, "smtp+starttls": 587, "smtps": 465}
# Narrower than the standard's, so that nothing is an option, a file, a pipe or a route.
_ADDRESS = re.compile(r"\w[\w.+='-]{0,63}(@[A-Za-z0-9][A-Za-z0-9.-]{0,252})?", re.ASCII)


class MaybeSent(RacktelError):
    """The server had the whole mail, and did not say whether it took it."""


class SmtpSettings(Settings):
    url: Secret = setting(
        "smtp://HOST, smtp+starttls://HOST or smtps://HOST, with a port if it is not the usual.",
        default=Secret("smtp://localhost"),
    )
    username: str = setting("For a server that wants a login. It needs TLS.", default="")
    password: Secret = setting("Of that login.", default=Secret())
    tls: ClientTls = setting("For `smtp+starttls` and `smtps`.", default=ClientTls())
    timeout: Duration = setting("For each of the server's replies.", default=Duration(30))

    def check(self) -> None:
        url = parse_url(self.url.reveal(), tuple(_PORTS))
        if url.username:
            raise ValueError("give the login in `username` and `password`, not in `url`")
        if url.scheme == "smtp" and (self.username or self.tls != ClientTls()):
            raise ValueError("a login or `tls` needs smtp+starttls:// or smtps://")
        if not (self.username + self.password.reveal()).isascii():
            raise ValueError("the login must be ASCII")
        if self.timeout <= 0:
            raise ValueError("`timeout` must be above 0")


class Letter(NamedTuple):
    recipients: tuple[str, ...]
    subject: str
    body: str


def checked_address(text: str) -> str:
    """Raises BadData."""
    if not _ADDRESS.fullmatch(text):
        raise BadData(f"{ascii(text[:80])} is not a mail address such as user@example.org")
    return text


def sender_address(sender: str) -> str:
    """Of `help@example.org` or `HPC help <help@example.org>`. Raises BadData."""
    return checked_address(utils.parseaddr(sender)[1] if sender.isprintable() else sender)


def message_of(letter: Letter, sender: str) -> Message:
    """With no sender, sendmail adds one."""
    message = MIMEText(letter.body, "plain", "utf-8")
    if sender:
        message["From"] = utils.formataddr((utils.parseaddr(sender)[0], sender_address(sender)))
    message["To"] = ", ".join(map(checked_address, letter.recipients))
    subject = "".join(c if c.isprintable() else " " for c in letter.subject[:MAX_SUBJECT])
    # Text that looks like an encoded word is encoded itself, and so is what cannot be folded.
    is_plain = subject.isascii() and not re.search(r"=\?|\S{900}", subject)
    message["Subject"] = Header(subject, None if is_plain else "utf-8", None, "Subject").encode()
    message["Date"] = utils.formatdate(localtime=True)
    message["Message-ID"] = utils.make_msgid(domain=socket.gethostname())
    message["Auto-Submitted"] = "auto-generated"
    return message


def send_by_smtp(letter: Letter, sender: str, server: SmtpSettings) -> list[str]:
    """Returns a line for each recipient that was refused, if others were not.

    Raises BadData if this mail was refused, TryAgain if the server takes none now, or MaybeSent.
    """
    message = message_of(letter, sender)
    data = message.as_bytes(policy=message.policy.clone(linesep="\r\n", max_line_length=None))
    place, is_handed_over = f"the mail server {server.url.reveal()}", False
    try:
        with contextlib.ExitStack() as stack:
            smtp = _greeted(server, stack)
            if (reply := smtp.mail(sender_address(sender)))[0] != 250:
                raise TryAgain(f"{place} refused the sender: {_said(*reply)}")
            replies = [(address, smtp.rcpt(address)) for address in letter.recipients]
            refused = [f"{place} refused {to}: {_said(*r)}" for to, r in replies if r[0] >= 300]
            if len(refused) == len(replies):
                raise BadData("; ".join(refused))
            is_handed_over = True
            if (reply := smtp.data(data))[0] != 250:
                raise smtplib.SMTPDataError(*reply)
            with contextlib.suppress(OSError):
                smtp.quit()
            return refused
    except smtplib.SMTPResponseException as error:
        kind = BadData if is_handed_over else TryAgain
        raise kind(f"{place} refused: {_said(error.smtp_code, error.smtp_error)}") from None
    except OSError as error:
        raise (MaybeSent if is_handed_over else TryAgain)(f"{place}: {describe(error)}") from None


def _greeted(server: SmtpSettings, stack: contextlib.ExitStack) -> smtplib.SMTP:
    url = parse_url(server.url.reveal(), tuple(_PORTS))
    place = url.hostname or "", url.port or _PORTS[url.scheme], socket.gethostname()
    if url.scheme == "smtps":
        context = client_context(server.tls)
        smtp: smtplib.SMTP = smtplib.SMTP_SSL(*place, timeout=server.timeout, context=context)
    else:
        smtp = smtplib.SMTP(*place, timeout=server.timeout)
    stack.callback(smtp.close)
    if url.scheme == "smtp+starttls":
        smtp.starttls(context=client_context(server.tls))
    smtp.ehlo_or_helo_if_needed()
    if server.username:
        smtp.login(server.username, server.password.reveal())
    return smtp


def _said(code: int, text: bytes | str) -> str:
    words = text.decode(errors="replace") if isinstance(text, bytes) else text
    return f"{code} {ascii(words[:200])[1:-1]}"


def send_by_sendmail(letter: Letter, sender: str, seconds: float) -> None:
    """Raises RacktelError. Recipients are arguments, so that no header can add one."""
    data = message_of(letter, sender).as_bytes()
    envelope = ["-f", sender_address(sender)] if sender else []
    command = [SENDMAIL, "-i", *envelope, "--", *letter.recipients]
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=seconds)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RacktelError(f"{describe(error)}; name a mail server in RACKTEL_SMTP") from None
    if done.returncode:
        raise RacktelError(f"{SENDMAIL} ended with status {_said(done.returncode, done.stderr)}")
