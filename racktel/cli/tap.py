"""`racktel tap`."""

import itertools
import json
import os
import socket
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from racktel.errors import ConfigError, RacktelError, describe

if TYPE_CHECKING:
    from racktel.model.batch import Batch
    from racktel.system.local_sockets import LocalListener

_MAX_SAMPLE_BYTES = 300 * 2**20


@click.command()
@click.argument("component", default="")
@click.option("--tier", default="", metavar="NAME|PID", help="Which, if several are running.")
@click.option("--signal", type=click.Choice(["metrics", "logs", "traces"]), help="Only this one.")
@click.option("--text", default="", help="Only items whose line or resource holds this.")
@click.option("--items", type=click.IntRange(1), default=20, show_default=True, help="Of a batch.")
@click.option("-n", "--count", type=click.IntRange(1), help="End after so many batches.")
@click.option("--seconds", type=click.FloatRange(0, 10**6, True), help="End after this long.")
@click.option("--json", "as_json", is_flag=True, help="Each sampled batch whole, as OTLP/JSON.")
def tap(
    component: str,
    tier: str,
    signal: str | None,
    text: str,
    items: int,
    count: int | None,
    seconds: float | None,
    as_json: bool,
) -> None:
    """Show a sample of what passes a component of a running tier.

    That is what a receiver takes in, what a processor passes on, or what an exporter is given.
    With no COMPONENT it lists them. It is open to the tier's own user and to root.

    \b
    Examples:
      racktel tap
      racktel tap otlp --signal logs
      racktel tap processors.rollup@metrics --tier node --text daos --count 3
    """
    from racktel.logs.showing import escaped
    from racktel.system import local_sockets

    try:
        with _tier(tier).connect() as connection:
            offer = json.loads(local_sockets.receive(connection, 2**20))
            if "error" in offer:
                raise RacktelError(escaped(offer["error"]))
            names = [escaped(name) for name in offer["components"]]
            if not component:
                click.echo("\n".join(names))
                return
            chosen = _chosen(component, names)
            local_sockets.send(connection, "\n".join([signal or "", *chosen]).encode())
            click.echo(f"Watching {', '.join(chosen)}", err=True)
            shown = (_shown(*one, text, items, as_json) for one in _samples(connection, seconds))
            for sample in itertools.islice(filter(None, shown), count):
                sys.stdout.write(sample)
                sys.stdout.flush()
    except (EOFError, ConnectionResetError) as error:
        raise RacktelError(
            f"the tier has stopped, or has too many taps: {describe(error)}"
        ) from None
    except KeyboardInterrupt:
        pass


def _tier(wanted: str) -> "LocalListener":
    from racktel.engine.tap import PURPOSE
    from racktel.system.local_sockets import listeners

    running = list(listeners(PURPOSE))
    fitting = [one for one in running if wanted in ("", one.label, str(one.pid))]
    fitting = [one for one in fitting if one.is_trusted] or fitting
    if len(fitting) == 1:
        return fitting[0]
    if not running:
        place = "with this RACKTEL_STATE_DIR" if os.environ.get("RACKTEL_STATE_DIR") else "here"
        raise RacktelError(f"no tier is running {place}; tap one in a container from within it")
    names = ", ".join(f"{one.label} (process {one.pid})" for one in running)
    raise ConfigError(f"choose one with --tier: {names}")


def _chosen(wanted: str, names: list[str]) -> list[str]:
    """A name can leave out its section, and a processor's its pipeline."""
    from racktel.config.bind import suggest

    def forms(name: str) -> set[str]:
        short = name.partition(".")[2]
        return {name, short, name.partition("@")[0], short.partition("@")[0]}

    found = [name for name in names if wanted in forms(name)]
    if not found:
        raise ConfigError(f"the tier has no `{wanted}`; {suggest(wanted, names)}")
    return found


def _samples(connection: socket.socket, seconds: float | None) -> Iterator[tuple[Any, "Batch"]]:
    from racktel.model.batch import Batch
    from racktel.model.signal import Signal
    from racktel.system.local_sockets import receive

    deadline = time.monotonic() + (seconds or 0)
    while not seconds or time.monotonic() < deadline:
        connection.settimeout(max(deadline - time.monotonic(), 0.001) if seconds else None)
        try:
            head = json.loads(receive(connection, 2**16))
            data = receive(connection, _MAX_SAMPLE_BYTES)
        except TimeoutError:
            return
        yield head, Batch.decode(Signal(head["signal"]), data)


def _shown(head: Any, batch: "Batch", text: str, most: int, as_json: bool) -> str:
    """Empty if no item has the text."""
    from racktel.cli.items import item_lines, under_headings
    from racktel.logs.showing import escaped
    from racktel.model.otlp_json import to_json

    fitting = (pair for pair in item_lines(batch) if text in pair[0] or text in pair[1])
    if not (lines := list(itertools.islice(fitting, most))):
        return ""
    if as_json:
        return to_json(batch.message()).decode() + "\n"
    what = batch.signal.item_name.replace("_", " ")
    share = f"{len(lines):,} of {batch.items:,} {what}; {head['passed']:,} have passed"
    title = escaped(f"--- {time.strftime('%H:%M:%S')} {head['component']}: {share}")
    return f"{title}\n" + "".join(under_headings(iter(lines)))
