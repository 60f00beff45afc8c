"""Addresses as users write them."""

import contextlib
import errno
import re
import socket
from collections.abc import Iterator
from urllib.parse import SplitResult, urlsplit

from racktel.errors import RacktelError

LOW_PORT_REMEDY = "a port under 1024 needs CAP_NET_BIND_SERVICE (systemd: low-ports.conf)"


@contextlib.contextmanager
def listening_on(endpoint: str) -> Iterator[tuple[str | list[str], int]]:
    """Gives the host and port, and turns a failure to bind them into a plain message.

    Where the machine has only some of a name's addresses, the host is those that it has:
    `localhost` also means ::1 on a machine without IPv6.
    """
    try:
        host, port = split_address(endpoint)
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
        ours = list(dict.fromkeys(str(one[4][0]) for one in found if _is_ours(one[0], one[4])))
        if len(ours) in (0, len(found)):
            yield host, port
        else:
            yield ours if ours[1:] else ours[0], port
    except OSError as error:
        cause = (error.strerror or str(error)).rpartition(": ")[2]
        if isinstance(error, PermissionError):
            cause += f"; {LOW_PORT_REMEDY}"
        raise RacktelError(f"cannot listen on {endpoint}: {cause}") from None


def _is_ours(family: int, address: tuple[object, ...]) -> bool:
    try:
        with socket.socket(family) as probe:
            probe.bind(address)
    except OSError as error:
        return error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
    return True


def split_address(endpoint: str, default_port: int | None = None) -> tuple[str, int]:
    """`host:port`, `[v6]:port` or `:port` (every interface). Raises ValueError."""
    found = re.fullmatch(r"(?:\[([^\]]+)\]|([^:/\s@]*))(?::([0-9]{1,5}))?", endpoint.strip())
    port = int(found[3]) if found and found[3] else default_port
    if not found or port is None or port > 65535:
        raise ValueError(f"`{without_login(endpoint)}` is not an address such as localhost:4317")
    return found[1] or found[2] or "0.0.0.0", port


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def without_login(url: str) -> str:
    """A URL that is fit for a log or a label: no user, password or query."""
    return re.sub(r"^([a-zA-Z][\w+.-]*://)?.*@", r"\1", url, flags=re.DOTALL).partition("?")[0]


def parse_url(url: str, schemes: tuple[str, ...] = ("http", "https")) -> SplitResult:
    """Raises ValueError unless it has one of the schemes, a host and a usable port."""
    try:
        parts = urlsplit(url.strip())
        if parts.scheme in schemes and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise ValueError(f"`{without_login(url)}` is not a URL such as {schemes[0]}://host:port")
