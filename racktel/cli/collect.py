"""`racktel collect`."""

import asyncio
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from racktel.cli.run import service_configs_argument
from racktel.cli.service import choose_configs

if TYPE_CHECKING:
    from racktel.model.batch import Batch


@click.command()
@service_configs_argument
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "prometheus", "otlp-json", "influx"]),
    default="table",
    show_default=True,
)
@click.option("--pipeline", metavar="NAME", help="Its sources, after its processors.")
def collect(configs: tuple[str, ...], form: str, pipeline: str | None) -> None:
    """Poll each source once and print what it reports.

    CONFIG needs only `receivers:`; by default it is what the systemd service runs. The
    exit status is 1 if a target could not be read.

    \b
    Examples:
      racktel collect node
      racktel collect node --pipeline metrics
      racktel collect bmc.yaml --format prometheus
    """
    from racktel.engine.loading import load_receivers, read_configs
    from racktel.engine.polling.once import poll_once
    from racktel.engine.rehearsal import rehearse

    configs = choose_configs(configs).names
    logging.getLogger("racktel").setLevel(logging.INFO)
    document = read_configs(configs)
    poll = poll_once(load_receivers(document)) if pipeline is None else rehearse(document, pipeline)
    batch, healthy = asyncio.run(poll)
    write = {"table": _table, "prometheus": _prometheus, "otlp-json": _json, "influx": _influx}
    sys.stdout.buffer.writelines(write[form](batch))
    sys.stdout.buffer.flush()
    sys.exit(0 if healthy else 1)


def _table(batch: "Batch") -> Iterator[bytes]:
    from racktel.cli.items import item_lines, under_headings

    return (line.encode() for line in under_headings(item_lines(batch)))


def _prometheus(batch: "Batch") -> Iterator[bytes]:
    from racktel.formats.prometheus.store import render_batch

    return render_batch(batch)


def _json(batch: "Batch") -> Iterator[bytes]:
    from racktel.model.otlp_json import to_json

    yield to_json(batch.message()) + b"\n"


def _influx(batch: "Batch") -> Iterator[bytes]:
    from racktel.formats.influx.line_protocol import lines

    return (line.encode(errors="replace") for line in lines(batch))
