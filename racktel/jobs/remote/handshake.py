"""Signing in with MUNGE, over HTTP. Both ends are here; neither does I/O.

    Authorization: MUNGE                        ->  401, WWW-Authenticate: MUNGE nonce=N, uid=U
    Authorization: MUNGE N CREDENTIAL           ->  the answer

The credential can be decoded only by the uid U, and carries `payload`: a digest of the nonce and
the whole request. So it fits no other request or service. munged alone would stop a replay only
on its own host and until it restarts; a nonce is good once, and in one process.
"""

import hashlib
import hmac
import re
import secrets
from typing import NamedTuple

from racktel.errors import BadData

SCHEME = "MUNGE"
NONCE_SECONDS = 60


class Challenge(NamedTuple):
    nonce: str
    reader: int  # the uid of the tier

    def header(self) -> str:
        return f"{SCHEME} nonce={self.nonce}, uid={self.reader}"


def challenge_in(header: str) -> Challenge | None:
    found = re.fullmatch(rf"{SCHEME} nonce=([0-9a-f.]{{1,100}}), uid=([0-9]{{1,10}})", header)
    # The highest uid would mean that anyone may decode it.
    return Challenge(found[1], int(found[2])) if found and int(found[2]) < 2**32 - 1 else None


def payload(nonce: str, method: str, target: str, body: bytes) -> bytes:
    """`target` is the path and query as sent, less any prefix that a proxy removes."""
    request = f"{nonce}\n{method}\n{target}\n".encode(errors="surrogateescape") + body
    return b"racktel-jobs-1 " + hashlib.sha256(request).hexdigest().encode()


class Nonces:
    """Only those that were used take memory, so asking for many displaces nobody's."""

    def __init__(self) -> None:
        self._secret = secrets.token_bytes(32)
        self._used: dict[str, float] = {}

    def new(self, now: float) -> str:
        return self._signed(f"{int(now)}.{secrets.token_hex(8)}")

    def is_open(self, nonce: str, now: float) -> bool:
        text = nonce.rpartition(".")[0]
        if not (nonce.isascii() and hmac.compare_digest(nonce, self._signed(text))):
            return False
        return now - int(text.partition(".")[0]) < NONCE_SECONDS and nonce not in self._used

    def use(self, nonce: str, now: float) -> None:
        if not self.is_open(nonce, now):
            raise BadData("the challenge is used or out of date")
        while self._used and now - next(iter(self._used.values())) > NONCE_SECONDS:
            del self._used[next(iter(self._used))]
        self._used[nonce] = now

    def _signed(self, text: str) -> str:
        return f"{text}.{hmac.new(self._secret, text.encode(), 'sha256').hexdigest()[:32]}"
