"""The `basicauth` extension."""

import asyncio
import base64
import hmac
import os

from racktel.api import (
    BadData,
    BoundedCache,
    ConfigError,
    Context,
    Secret,
    Settings,
    TryAgain,
    setting,
)
from racktel.net.auth import MAX_CREDENTIALS_FILE, Authenticator
from racktel.net.htpasswd import matches, parse_htpasswd, scheme_of
from racktel.net.watched import Watched
from racktel.system.textfile import read_text

_MAX_HEADER = 1024
_MAX_WAITING = 64
_REMEMBERED = 100_000
_CAUSES_SHOWN = 20


class Htpasswd(Settings):
    file: str = setting("An htpasswd file; it is read again when it changes.", default="")
    inline: Secret = setting("The same lines, which win over the file's.", default=Secret())


class ClientAuth(Settings):
    username: str = setting("Our login.", default="")
    password: Secret = setting("Its password.", default=Secret())
    username_file: str = setting("Used in place of `username`, and read again.", default="")
    password_file: str = setting("Used in place of `password`, and read again.", default="")


class BasicSettings(Settings):
    htpasswd: Htpasswd = setting("For a listener: who may log in.", default=Htpasswd())
    client_auth: ClientAuth = setting("For an exporter: how to log in.", default=ClientAuth())

    def check(self) -> None:
        if (self.htpasswd == Htpasswd()) == (self.client_auth == ClientAuth()):
            raise ValueError(
                "give either `htpasswd` (to check logins) or `client_auth` (to log in)"
            )


class BasicAuth(Authenticator[BasicSettings]):
    """Checks logins on a listener (each format that `htpasswd` writes), or logs an exporter in."""

    challenge = 'Basic realm="racktel", charset="UTF-8"'

    def __init__(self, settings: BasicSettings, context: Context) -> None:
        super().__init__(settings, context)
        client = settings.client_auth
        self._serves = settings.htpasswd != Htpasswd()
        self._has_loaded = False
        self._users = Watched([settings.htpasswd.file], self._load_users)
        self._login = Watched([client.username_file, client.password_file], self._load_login)
        # Hashing is slow on purpose, so verdicts are kept. Wrong ones cannot evict right ones.
        self._right: BoundedCache[bytes, bool] = BoundedCache(_REMEMBERED)
        self._wrong: BoundedCache[bytes, bool] = BoundedCache(_REMEMBERED // 10)
        self._key = os.urandom(32)
        self._hashing = asyncio.Lock()
        self._waiting = 0

    def _load_users(self) -> dict[str, str]:
        source = self.settings.htpasswd
        text = read_text(source.file, MAX_CREDENTIALS_FILE) if source.file else ""
        causes: list[str] = []
        users = parse_htpasswd(text, source.file, causes.append)
        users |= parse_htpasswd(source.inline.reveal(), "htpasswd.inline", causes.append)
        # Later on the same text must be obeyed: it may be how the last user is locked out.
        if not (users or self._has_loaded) and any("damaged" in cause for cause in causes):
            raise BadData(causes[0])
        self._has_loaded = True
        for cause in causes[:_CAUSES_SHOWN]:
            self.log.warning("%s; the line is left out", cause)
        if weak := [user for user, stored in users.items() if scheme_of(stored) == "des_crypt"]:
            self.log.warning(
                "the lines of %s are taken as DES hashes, which check only 8 characters; use"
                " `htpasswd -B`, or put {PLAIN} before a plain password of 13 characters",
                ", ".join(weak[:_CAUSES_SHOWN]),
            )
        return users

    def _load_login(self) -> str:
        if self._serves:
            return ""
        client = self.settings.client_auth
        user = _one_line(client.username_file) or client.username
        password = _one_line(client.password_file) or client.password.reveal()
        if not user or ":" in user:
            raise BadData("`client_auth` needs a username, with no colon in it")
        return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()

    async def start(self) -> None:
        if self._serves and not self._users.get():
            self.log.warning("`htpasswd` names no user, so every login is refused")

    def check_role(self, server: bool) -> None:
        if server != self._serves:
            raise ConfigError(f"needs `{'htpasswd' if server else 'client_auth'}` to be used here")

    def credentials(self) -> str:
        return self._login.get()

    async def authenticate(self, credentials: str) -> str | None:
        scheme, _, encoded = credentials.strip().partition(" ")
        if scheme.lower() != "basic" or len(encoded) > _MAX_HEADER:
            return None
        try:
            name, _, password = base64.b64decode(encoded.strip(), validate=True).partition(b":")
            user = name.decode()
        except ValueError:
            return None
        if not (users := self._users.get()):
            return None
        # An unknown user costs the same work, so that timing does not reveal who exists.
        stored = users.get(user) or next(iter(users.values()))
        key = hmac.digest(self._key, repr((user, stored, password)).encode(), "sha256")
        right = self._known(key)
        if right is None:
            right = await self._verify(key, password, stored)
        return user if right and user in users else None

    def _known(self, key: bytes) -> bool | None:
        return self._right.get(key) or self._wrong.get(key)

    async def _verify(self, key: bytes, password: bytes, stored: str) -> bool:
        if self._waiting >= _MAX_WAITING:
            raise TryAgain("too many logins are being checked", 1)
        self._waiting += 1
        try:
            async with self._hashing:
                if (right := self._known(key)) is None:
                    right = await asyncio.to_thread(matches, password, stored)
                return (self._right if right else self._wrong).put(key, right)
        finally:
            self._waiting -= 1


def _one_line(path: str) -> str:
    if not path:
        return ""
    text = read_text(path, _MAX_HEADER).strip()
    if not text or "\n" in text:
        raise BadData(f"{path} must hold exactly one line")
    return text
