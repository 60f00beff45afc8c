"""Who a sender is, and how we prove who we are."""

from collections.abc import Iterable, Mapping

from racktel.component import Context, Extension, S
from racktel.config.settings import Settings, setting
from racktel.errors import ConfigError

MAX_CREDENTIALS_FILE = 16 * 2**20
_SECRET_HEADERS = {"authorization", "proxy-authorization", "cookie"}


class AuthSettings(Settings):
    authenticator: str = setting(
        "The id of a `basicauth` or `bearertokenauth` extension; empty is none.", default=""
    )


class ListenerAuth(AuthSettings):
    """An `auth:` that checks senders, rather than one that logs us in."""


class Authenticator(Extension[S]):
    """Checks the credentials of senders, supplies our own, or both."""

    header = "authorization"  # in lower case
    challenge = ""  # for WWW-Authenticate

    def check_role(self, server: bool) -> None:
        """Raises ConfigError if its settings do not allow it to serve on that side."""

    async def authenticate(self, credentials: str) -> str | None:
        """The login for that header value; empty if it is right but nameless, None if wrong.

        May raise TryAgain.
        """
        raise NotImplementedError

    def credentials(self) -> str:
        """The header value to send."""
        raise NotImplementedError


def authenticator(
    context: Context, auth: AuthSettings | None, server: bool
) -> Authenticator[Settings] | None:
    """Raises ConfigError. Ask each time: a reload may have replaced the extension."""
    if auth is None or not auth.authenticator:
        return None
    found: Authenticator[Settings] = context.extension(auth.authenticator, Authenticator)
    try:
        found.check_role(server)
    except ConfigError as error:
        raise ConfigError(f"{context.id}: `{auth.authenticator}` {error}") from None
    return found


def client_headers(context: Context, auth: AuthSettings | None) -> dict[str, str]:
    """Call it for every request, and not before `validate`: token files change."""
    found = authenticator(context, auth, server=False)
    return {found.header.title(): found.credentials()} if found else {}


def make_origin(
    address: str,
    login: str = "",
    certificate: str = "",
    headers: Iterable[tuple[str, str]] = (),
    credentials_header: str = "",
) -> dict[str, str]:
    """A batch's `origin`. With only a login or only a certificate, both `auth` keys hold it."""
    origin = {"client.address": address}
    if login or certificate:
        origin["auth.username"] = login or certificate
        origin["auth.subject"] = certificate or login
    for name, value in headers:
        if (name := name.lower()) not in _SECRET_HEADERS and name != credentials_header:
            key, value = f"metadata.{name}", value.encode(errors="replace").decode()
            origin[key] = f"{origin[key]};{value}" if key in origin else value
    return origin


def with_credentials(
    headers: Mapping[str, str], context: Context, auth: AuthSettings | None
) -> Mapping[str, str]:
    """`headers`, with the authenticator's in place of any of the same name."""
    if not (own := client_headers(context, auth)):
        return headers
    return {name: value for name, value in headers.items() if name.title() not in own} | own
