"""The `bearertokenauth` extension."""

import hashlib
import re

from racktel.api import BadData, Context, Secret, Settings, setting
from racktel.net.auth import MAX_CREDENTIALS_FILE, Authenticator
from racktel.net.watched import Watched
from racktel.system.textfile import read_text

_CAUSES_SHOWN = 20


class BearerSettings(Settings):
    token: Secret = setting("The token.", default=Secret())
    tokens: list[Secret] = setting("Several: any is accepted, and the first is sent.", default=[])
    filename: str = setting(
        "Used in place of those: a token a line, optionally followed by its holder's name. "
        "It is read again when it changes.",
        default="",
    )
    scheme: str = setting("The word before the token; it may be empty.", default="Bearer")
    header: str = setting("The header that carries it.", default="Authorization")

    def check(self) -> None:
        if not (self.filename or self.token or any(self.tokens)):
            raise ValueError("give `token`, `tokens` or `filename`")
        if not re.fullmatch(r"[\w-]+ [\w-]*", f"{self.header} {self.scheme}", re.ASCII):
            raise ValueError("`header` and `scheme` must each be one word")


def _digest(token: str) -> bytes:
    """Tokens are looked up by digest, so the time taken says nothing about them."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


class BearerTokenAuth(Authenticator[BearerSettings]):
    """Checks senders' tokens on a listener, and sends a token from an exporter."""

    def __init__(self, settings: BearerSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.header = settings.header.lower()
        self.challenge = settings.scheme or "Bearer"
        self._tokens = Watched([settings.filename], self._load)

    def _load(self) -> tuple[str, dict[bytes, str]]:
        """The token to send, and the holder of each that is accepted."""
        settings, path = self.settings, self.settings.filename
        rows = [("token", t.reveal().strip(), "") for t in (settings.token, *settings.tokens) if t]
        if path:
            rows = []
            for number, line in enumerate(read_text(path, MAX_CREDENTIALS_FILE).split("\n"), 1):
                if words := re.sub(r"(^|\s)#.*", "", line).split():
                    rows.append((f"{path}:{number}", words[0], " ".join(words[1:])))
        holders: dict[str, str] = {}
        causes, shared = [], set()
        for where, token, name in rows:
            if not re.fullmatch(r"[!-~]+", token):
                causes.append(f"{where}: a token is printable ASCII with no spaces")
            elif token.lower() in ("bearer", "token") and name:
                causes.append(f"{where}: the line must start with the token itself")
            elif holders.setdefault(token, name) != name:
                causes.append(f"{where}: this token already belongs to another name")
                shared.add(token)
        holders = {token: name for token, name in holders.items() if token not in shared}
        if causes and not (holders and path):
            raise BadData(causes[0])
        if not rows and not self._started:
            raise BadData(f"{path} holds no token")
        for cause in causes[:_CAUSES_SHOWN]:
            self.log.warning("%s; the token is left out", cause)
        return next(iter(holders), ""), {_digest(token): name for token, name in holders.items()}

    _started = False  # from then on, emptying the file revokes the last token

    async def start(self) -> None:
        self._started = True

    async def authenticate(self, credentials: str) -> str | None:
        if self.settings.scheme:
            scheme, _, credentials = credentials.strip().partition(" ")
            if scheme.lower() != self.settings.scheme.lower():
                return None
        return self._tokens.get()[1].get(_digest(credentials.strip()))

    def credentials(self) -> str:
        return f"{self.settings.scheme} {self._tokens.get()[0]}".strip()
