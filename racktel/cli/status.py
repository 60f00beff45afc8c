"""`racktel status`."""

import json
import os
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


@click.command()
@click.argument("where", metavar="[TIER|ADDRESS]...", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="A JSON list, with an object a collector.")
@click.option("--ca-file", default="", metavar="PEM", help="Trust this authority.")
@click.option("--cert-file", default="", metavar="PEM", help="Our certificate, for mutual TLS.")
@click.option("--key-file", default="", metavar="PEM", help="Its key.")
def status(
    where: tuple[str, ...], as_json: bool, ca_file: str, cert_file: str, key_file: str
) -> None:
    """Show a running collector's rates, queues, drops and last errors.

    It asks the `health_check` extension: at $RACKTEL_STATUS if that is set, or else on the ports
    of the three built-in tiers. $RACKTEL_STATUS_AUTH is sent as the Authorization header.
    The exit status is 1 if none answers, or if one is degraded.

    \b
    Examples:
      racktel status
      racktel status cluster --json
      racktel status https://c401-101:13133 --ca-file ca.pem
    """
    import asyncio

    from racktel.engine.telemetry.report import page
    from racktel.net.tls import ClientTls

    try:
        tls = ClientTls(ca_file=ca_file, cert_file=cert_file, key_file=key_file)
        named = list(where or filter(None, [os.environ.get("RACKTEL_STATUS")]))
        urls = [_url(one, secure=bool(ca_file or cert_file)) for one in named or TIER_ADDRESSES]
    except ValueError as error:
        raise ConfigError(str(error)) from None
    found, pages, failures = [], [], []
    for url, answer in zip(urls, asyncio.run(_ask_all(urls, tls)), strict=True):
        if isinstance(answer, dict):
            try:
                pages.append(page(answer, url.partition("://")[2]))
                found.append(answer | {"healthy": answer["health"]["status"] == "ok"})
            except (KeyError, TypeError, ValueError, AttributeError):
                failures.append(f"{url}: its status is not in a form that this version knows")
        elif named or not (isinstance(answer, TryAgain) and "cannot connect" in str(answer)):
            failures.append(str(answer))
    if found:
        click.echo(json.dumps(found, indent=2) if as_json else "\n\n".join(pages))
    if failures:
        raise RacktelError("; ".join(failures))
    if not found:
        raise RacktelError(
            f"no collector answers at {', '.join(TIER_ADDRESSES.values())}; "
            "give the address of its `health_check` extension"
        )
    if not all(one["healthy"] for one in found):
        raise click.exceptions.Exit(1)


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
