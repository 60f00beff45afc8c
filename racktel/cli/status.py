"""`racktel status`."""

import contextlib
import json
import os
import shutil
import sys
import time
from collections import deque
from typing import TYPE_CHECKING, Any

import click

from racktel.errors import BadData, ConfigError, RacktelError, TryAgain

if TYPE_CHECKING:
    from racktel.net.tls import ClientTls

TIER_ADDRESSES = {
    "node": "localhost:13133",
    "sidecar": "localhost:13134",
    "cluster": "localhost:13135",
}
_TIMEOUT_SECONDS = 10
_RATE_SECONDS = 10  # the usual interval of polls, which come in bursts
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


@click.command()
@click.argument("where", metavar="[TIER|ADDRESS]...", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="A JSON list, with an object a collector.")
@click.option(
    "--watch", is_flag=True, help="Show it afresh until Ctrl-C; with --json, a line each."
)
@click.option(
    "--interval",
    type=click.FloatRange(0.1, 3600),
    default=2.0,
    metavar="SECONDS",
    help="Between two looks of --watch; 2 by default.",
)
@click.option("--ca-file", default="", metavar="PEM", help="Trust this authority.")
@click.option("--cert-file", default="", metavar="PEM", help="Our certificate, for mutual TLS.")
@click.option("--key-file", default="", metavar="PEM", help="Its key.")
def status(
    where: tuple[str, ...],
    as_json: bool,
    watch: bool,
    interval: float,
    ca_file: str,
    cert_file: str,
    key_file: str,
) -> None:
    """Show a running collector's problems, rates, queues, drops and busiest senders.

    It asks the `health_check` extension: at $RACKTEL_STATUS if that is set, or else on the ports
    of the three built-in tiers. $RACKTEL_STATUS_AUTH is sent as the Authorization header.
    The exit status is 1 if none answers, or if one is degraded: a source keeps failing, a
    destination refuses, a reload failed, memory is short, or data was dropped in the last minute.

    \b
    Examples:
      racktel status
      racktel status --watch
      racktel status cluster --json
      racktel status https://c401-101:13133 --ca-file ca.pem
    """
    from racktel.net.tls import ClientTls

    try:
        tls = ClientTls(ca_file=ca_file, cert_file=cert_file, key_file=key_file)
        named = list(where or filter(None, [os.environ.get("RACKTEL_STATUS")]))
        urls = [_url(one, secure=bool(ca_file or cert_file)) for one in named or TIER_ADDRESSES]
    except ValueError as error:
        raise ConfigError(str(error)) from None
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(urls, tls, bool(named), as_json, interval)
        return
    found, pages, failure = _look(urls, tls, bool(named), {})
    if found:
        click.echo(json.dumps(found, indent=2) if as_json else "\n\n".join(pages))
    if failure:
        raise RacktelError(failure)
    if not all(one["healthy"] for one in found):
        raise click.exceptions.Exit(1)


def _watch(urls: list[str], tls: "ClientTls", named: bool, as_json: bool, interval: float) -> None:
    """A collector that does not answer may be restarting, so that does not end it."""
    earlier: dict[str, deque[dict[str, Any]]] = {}
    while True:
        found, pages, failure = _look(urls, tls, named, earlier)
        if as_json:
            click.echo(json.dumps(found))
            if failure:
                click.echo(failure, err=True)
        else:
            heading = time.strftime(f"%H:%M:%S, every {interval:g}s; Ctrl-C ends it")
            text = "\n\n".join([heading, *pages, *filter(None, [failure])])
            click.echo(_screenful(text) if sys.stdout.isatty() else text + "\n")
        time.sleep(interval)


def _screenful(text: str) -> str:
    """It overwrites the one before in place, so that nothing flickers or scrolls."""
    width, height = shutil.get_terminal_size()
    lines = (line[: width - 1] for line in text.split("\n")[: height - 1])
    return _HOME + f"{_CLEAR_LINE}\n".join(lines) + _CLEAR_BELOW


def _look(
    urls: list[str], tls: "ClientTls", named: bool, earlier: dict[str, deque[dict[str, Any]]]
) -> tuple[list[dict[str, Any]], list[str], str]:
    """Each collector's status and page, and what went wrong. `earlier` keeps some for rates."""
    import asyncio

    from racktel.engine.telemetry.report import page, set_rates

    found, pages, failures = [], [], []
    for url, answer in zip(urls, asyncio.run(_ask_all(urls, tls)), strict=True):
        if isinstance(answer, dict):
            try:
                before = earlier.setdefault(url, deque())
                while len(before) > 1 and answer["time"] - before[1]["time"] >= _RATE_SECONDS:
                    before.popleft()
                if before:
                    set_rates(answer, before[0])
                pages.append(page(answer, url.partition("://")[2]))
                found.append(answer | {"healthy": answer["health"]["status"] == "ok"})
                before.append(answer)
            except (KeyError, TypeError, ValueError, AttributeError):
                failures.append(f"{url}: its status is not in a form that this version knows")
        elif named or earlier.get(url) or not _is_nobody(answer):
            failures.append(str(answer))
    if not (found or failures):
        failures.append(
            f"no collector answers at {', '.join(TIER_ADDRESSES.values())}; "
            "give the address of its `health_check` extension"
        )
    return found, pages, "; ".join(failures)


def _is_nobody(error: RacktelError) -> bool:
    return isinstance(error, TryAgain) and "cannot connect" in str(error)


def _url(where: str, secure: bool) -> str:
    from racktel.net.address import join_address, parse_url, split_address

    if "://" in where:
        parts = parse_url(where)
        if parts.username:
            raise ValueError("put the login in RACKTEL_STATUS_AUTH, not in the URL")
        return parts.geturl().rstrip("/").removesuffix("/status")
    host, port = split_address(TIER_ADDRESSES.get(where, where), 13133)
    host = "localhost" if host in ("0.0.0.0", "::") else host  # an address to listen on
    return f"{'https' if secure else 'http'}://{join_address(host, port)}"


async def _ask_all(urls: list[str], tls: "ClientTls") -> list[dict[str, Any] | RacktelError]:
    import asyncio

    from racktel.net.http_client import HttpClient

    login = os.environ.get("RACKTEL_STATUS_AUTH", "").strip()
    if not login.isprintable():
        raise ConfigError("RACKTEL_STATUS_AUTH holds a line break or control character")
    client, headers = HttpClient(tls), {"Authorization": login} if login else {}

    async def ask(url: str) -> dict[str, Any] | RacktelError:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                reply = await client.request("GET", f"{url}/status", headers)
            answer = json.loads(reply.body) if reply.status == 200 else None
        except TimeoutError:
            return RacktelError(f"{url}: no answer within {_TIMEOUT_SECONDS}s")
        except RacktelError as error:
            return error
        except (ValueError, RecursionError):
            answer = None
        if reply.status == 401:
            return BadData(f"{url} wants a login; set RACKTEL_STATUS_AUTH, as in `Bearer TOKEN`")
        if isinstance(answer, dict) and "format" in answer:
            return answer
        return BadData(f"{url} is not racktel's `health_check` (HTTP {reply.status})")

    try:
        return await asyncio.gather(*map(ask, urls))
    finally:
        await client.close()
