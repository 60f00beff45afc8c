"""Asks the cluster tier, as the Unix user that runs this process."""

import http.client
import json
import os
import ssl
import time
from typing import NamedTuple, Self
from urllib.parse import SplitResult

from racktel.errors import ConfigError, RacktelError, TryAgain, describe
from racktel.jobs.remote import handshake
from racktel.jobs.remote.question import CONTENT_TYPE, A, Question, decode_answer, encode
from racktel.jobs.reports.text import printable
from racktel.net.address import parse_url, without_login
from racktel.system import munge

URL_VARIABLE = "RACKTEL_JOBS_URL"
MAX_REPLY_BYTES = 256 * 2**20
_CONNECT_SECONDS = 5
_CHALLENGES = 4  # a proxy may pass the answer to another replica than the one that challenged
_BUSY_PAUSES = (0.5, 1, 2)


class _Received(NamedTuple):
    status: int
    challenge: str
    body: bytes
    is_busy: bool  # unlike a question that took too long, this is worth asking again

    @property
    def cause(self) -> str:
        try:
            text = str(json.loads(self.body[:10_000])["error"])
        except (ValueError, KeyError, TypeError, RecursionError):
            text = self.body[:500].decode(errors="replace")
        return printable(text.strip())


class RemoteJobs:
    """`urls` are the portal's on each replica, with commas between. They are tried in turn."""

    def __init__(self, urls: str, seconds: float = 120) -> None:
        try:
            self._urls = [parse_url(url) for url in urls.split(",")]
        except ValueError as error:
            raise ConfigError(f"{error} (check --url or {URL_VARIABLE})") from None
        self._seconds = seconds
        self._connection: http.client.HTTPConnection | None = None

    @property
    def name(self) -> str:
        return without_login(self._urls[0].geturl())

    @property
    def place(self) -> str:
        return f"that you may see at {self.name}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def ask(self, question: Question[A]) -> A:
        """Raises TryAgain if no replica answers, ConfigError for a wrong question."""
        try:
            body = encode(question)
        except (UnicodeError, OverflowError) as error:
            raise ConfigError(f"an option's value cannot be sent: {error}") from None
        reply = self.request("POST", f"/api/ask/{question.name}", body)
        if reply.status == 400:
            raise ConfigError(reply.cause)
        if reply.status in (404, 405):
            raise RacktelError(f"{self.name} is no racktel portal, or too old for this command")
        if reply.status == 401 and not handshake.challenge_in(reply.challenge):
            raise RacktelError(f"{self.name} does not take MUNGE; set RACKTEL_MUNGE=true there")
        if reply.status != 200:
            raise RacktelError(f"{self.name} refused ({reply.status}): {reply.cause}")
        try:
            return decode_answer(question, reply.body)
        except (ValueError, RecursionError) as error:
            raise RacktelError(f"cannot read the answer of {self.name}: {error}") from None

    def request(self, method: str, target: str, body: bytes = b"") -> _Received:
        """For any route of the portal. Raises TryAgain."""
        failures = []
        for _ in self._urls:
            try:
                reply = self._signed(method, target, body)
                for pause in _BUSY_PAUSES:
                    if reply.is_busy:
                        time.sleep(pause)
                        reply = self._signed(method, target, body)
                if reply.status < 500:
                    return reply
                failures.append(f"{self.name}: {reply.cause}")
            except (OSError, http.client.HTTPException) as error:
                failures.append(f"{self.name}: {printable(describe(error))}")
            self.close()
            self._urls.append(self._urls.pop(0))
        raise TryAgain(f"the cluster tier does not answer: {'; '.join(failures)}")

    def _signed(self, method: str, target: str, body: bytes) -> _Received:
        reply = self._exchange(method, target, body, handshake.SCHEME)
        for _ in range(_CHALLENGES):
            if reply.status != 401 or not (challenge := handshake.challenge_in(reply.challenge)):
                break
            credential = munge.encode(
                handshake.payload(challenge.nonce, method, target, body),
                os.environ.get("RACKTEL_MUNGE_SOCKET", ""),
                challenge.reader,
            )
            login = f"{handshake.SCHEME} {challenge.nonce} {credential}"
            reply = self._exchange(method, target, body, login)
        return reply

    def _exchange(self, method: str, target: str, body: bytes, login: str) -> _Received:
        url, is_reused = self._urls[0], bool(self._connection)
        headers = {"Authorization": login, "Content-Type": CONTENT_TYPE}
        connection = self._connection = self._connection or self._connect(url)
        try:
            connection.request(method, url.path.rstrip("/") + target, body or None, headers)
            response = connection.getresponse()
        except ConnectionError:
            if not is_reused:
                raise
            self.close()  # it was closed while it lay idle, as behind a pager
            return self._exchange(method, target, body, login)
        data = response.read(MAX_REPLY_BYTES + 1)
        if len(data) > MAX_REPLY_BYTES:
            raise RacktelError(f"the reply is over the limit of {MAX_REPLY_BYTES:,} bytes")
        if response.will_close:
            self.close()
        challenge = response.getheader("WWW-Authenticate", "")
        return _Received(response.status, challenge, data, "Retry-After" in response.headers)

    def _connect(self, url: SplitResult) -> http.client.HTTPConnection:
        host, seconds = url.hostname or "", min(_CONNECT_SECONDS, self._seconds)
        if url.scheme == "http":
            connection = http.client.HTTPConnection(host, url.port or 80, timeout=seconds)
        else:
            port = url.port or 443
            connection = http.client.HTTPSConnection(host, port, timeout=seconds, context=_tls())
        connection.connect()
        connection.sock.settimeout(self._seconds)
        return connection


def _tls() -> ssl.SSLContext:
    authorities = os.environ.get("RACKTEL_JOBS_CA_FILE") or None
    try:
        return ssl.create_default_context(cafile=authorities)
    except OSError as error:
        raise ConfigError(f"RACKTEL_JOBS_CA_FILE: {authorities}: {describe(error)}") from None
