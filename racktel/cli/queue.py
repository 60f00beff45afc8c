"""`racktel queue`."""

import json
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypeVar

import click

from racktel.errors import BadData, ConfigError, RacktelError

if TYPE_CHECKING:
    from racktel.engine.delivery.inspection import FoundQueue

F = TypeVar("F", bound=Callable[..., Any])

_COLUMNS = ("QUEUE", "BATCHES", "ITEMS", "BYTES", "OLDEST", "DEAD", "DAMAGED", "IN USE")


@click.group()
def queue() -> None:
    """See and manage what waits on disk, whether or not the collector is running.

    NAME is a queue as `list` prints it, or a part of one between slashes.

    \b
    Examples:
      racktel queue list
      racktel queue show node/otlp_http/cluster/logs --dead
      racktel queue replay node
      racktel queue purge node/otlp_http/cluster --dead
    """


def _selects_queues(command: F) -> F:
    for decorator in (
        click.argument("name", default=""),
        click.option(
            "-d",
            "--directory",
            type=click.Path(exists=True, file_okay=False),
            help="The `directory` of file_storage, if it is not the default.",
        ),
        click.option(
            "-c",
            "--config",
            "configs",
            multiple=True,
            metavar="CONFIG",
            help="Take the directory from this file or built-in tier; may be repeated.",
        ),
    ):
        command = decorator(command)
    return command


def _find(name: str, directory: str | None, configs: tuple[str, ...]) -> "list[FoundQueue]":
    from pathlib import Path

    from racktel.engine.delivery.inspection import find_queues
    from racktel.extensions.file_storage import FileStorageSettings

    roots = [Path(directory).absolute()] if directory else []
    if configs:
        from racktel.engine.loading import load_config, read_configs

        settings = [one.settings for one in load_config(read_configs(configs)).extensions]
        roots += [one.folder() for one in settings if isinstance(one, FileStorageSettings)]
        if not roots:
            raise ConfigError(f"{', '.join(configs)}: there is no `file_storage` extension")
    roots = roots or [FileStorageSettings().folder()]
    found = list({one.folder: one for root in roots for one in find_queues(root)}.values())
    chosen = [one for one in found if not name or f"/{name.strip('/')}/" in f"/{one.name}/"]
    where = ", ".join(map(str, roots))
    if name and not chosen:
        known = ", ".join(one.name for one in found) or "none"
        raise ConfigError(f"no queue in {where} matches `{name}`; there is: {known}")
    if not chosen:
        click.echo(f"no queues in {where}; for another place give --directory", err=True)
    return chosen


def _when(time_ns: int | None) -> str | None:
    return f"{datetime.fromtimestamp(time_ns / 1e9, UTC):%Y-%m-%dT%H:%M:%SZ}" if time_ns else None


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


@queue.command("list")
@_selects_queues
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_queues(name: str, directory: str | None, configs: tuple[str, ...], as_json: bool) -> None:
    """List the queues and check each record. The exit status is 1 if any is damaged.

    \b
    Example:
      racktel queue list --json
    """
    summaries = [one.summary() for one in _find(name, directory, configs)]
    for summary in summaries:
        summary["oldest"] = _when(summary["oldest"])
    if as_json:
        click.echo(json.dumps(summaries, indent=2))
    elif summaries:
        rows = [_COLUMNS, *map(_row, summaries)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for first, *rest in rows:
            cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
            click.echo("  ".join((first.ljust(widths[0]), *cells)))
    if problems := [problem for summary in summaries for problem in summary["problems"]]:
        raise RacktelError("\n".join(problems))


def _row(summary: dict[str, Any]) -> tuple[str, ...]:
    return (
        _printable(summary["name"]),
        *(f"{summary[key]:,}" for key in ("batches", "items", "bytes")),
        summary["oldest"] or "-",
        *(f"{summary[key]:,}" for key in ("dead_letters", "damaged_batches")),
        "yes" if summary["in_use"] else "no",
    )


@queue.command()
@_selects_queues
@click.option("--dead", is_flag=True, help="Only the dead letters.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "otlp-json"], case_sensitive=False),
    default="text",
    help="A line about each batch, or its data as one OTLP/JSON request a line.",
)
@click.option(
    "--limit",
    type=click.IntRange(0),
    help="Batches from each queue; 0 is all. By default 20 as text, and all as OTLP/JSON.",
)
def show(
    name: str,
    directory: str | None,
    configs: tuple[str, ...],
    dead: bool,
    form: str,
    limit: int | None,
) -> None:
    """Print dead letters with their reasons, then waiting batches, oldest first.

    \b
    Examples:
      racktel queue show logs --dead
      racktel queue show node --format otlp-json > saved.jsonl
    """
    from racktel.engine.delivery.payloads import unpack
    from racktel.model.otlp_json import to_json

    if limit is None:
        limit = 20 if form == "text" else 0
    for found in _find(name, directory, configs):
        for shown, (kind, payload) in enumerate(found.contents(dead_only=dead)):
            if 0 < limit == shown:
                click.echo(f"{_printable(found.name)} has more; --limit 0 shows all", err=True)
                break
            line = f"{found.name}  {_when(payload.time_ns)}  {kind}  {payload.items:,} items"
            if form == "text":
                why = "" if "costly" in kind else payload.note.decode(errors="replace")
                click.echo(_printable(f"{line}  {why if payload.intact else 'DAMAGED'}".rstrip()))
                continue
            try:
                click.echo(to_json(unpack(found.signal, payload).message()))
            except BadData as error:
                click.echo(_printable(f"{line}: left out: {error}"), err=True)


@queue.command()
@_selects_queues
def replay(name: str, directory: str | None, configs: tuple[str, ...]) -> None:
    """Put dead letters back at the end of their queue, to be sent again.

    \b
    Example:
      racktel queue replay cluster/otlp_http/backend
    """
    for found in _find(name, directory, configs):
        result = found.perform("replay")
        line = (
            f"{found.name}: {result.batches:,} dead letters ({result.items:,} items) queued again"
        )
        if result.damaged_batches:
            line += f"; {result.damaged_batches:,} were damaged and are lost"
        click.echo(_printable(line))


@queue.command()
@_selects_queues
@click.option("--dead", is_flag=True, help="Delete the dead letters, and not what waits.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
def purge(
    name: str, directory: str | None, configs: tuple[str, ...], dead: bool, yes: bool
) -> None:
    """Delete what waits, or with --dead the dead letters. It cannot be undone.

    \b
    Example:
      racktel queue purge node/otlp_http/cluster/metrics --yes
    """
    chosen = _find(name, directory, configs)
    what = "dead letters" if dead else "waiting batches"
    if chosen and not yes:
        names = _printable(", ".join(found.name for found in chosen))
        if not sys.stdin.isatty():
            raise ConfigError(f"this deletes the {what} of {names}; add --yes to go ahead")
        click.confirm(f"Delete the {what} of {names}?", abort=True, err=True)
    for found in chosen:
        result = found.perform("purge-dead" if dead else "purge")
        line = f"{found.name}: {result.batches:,} {what} ({result.items:,} items) deleted"
        click.echo(_printable(line))
