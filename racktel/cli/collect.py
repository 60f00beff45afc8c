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
def collect(configs: tuple[str, ...], form: str) -> None:
    """Poll each source once and print what it reports.

    CONFIG needs only `receivers:`; by default it is what the systemd service runs. The
    exit status is 1 if a target could not be read.

    \b
    Examples:
      racktel collect node
      racktel collect bmc.yaml --format prometheus
    """
    from racktel.engine.loading import load_receivers, read_configs
    from racktel.engine.polling.once import poll_once

    configs = choose_configs(configs).names
    logging.getLogger("racktel").setLevel(logging.INFO)
    batch, healthy = asyncio.run(poll_once(load_receivers(read_configs(configs))))
    write = {"table": _table, "prometheus": _prometheus, "otlp-json": _json, "influx": _influx}
    sys.stdout.buffer.writelines(write[form](batch))
    sys.stdout.buffer.flush()
    sys.exit(0 if healthy else 1)


def _table(batch: "Batch") -> Iterator[bytes]:
    from racktel.model.attributes import as_text
    from racktel.model.points import Distribution, points

    def printable(text: str) -> bytes:
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text).encode() + b"\n"

    heading = None
    for point in points(batch):
        if point.value is None:  # it ended between the two polls of a source that warms up
            continue
        if point.resource is not heading:
            heading = point.resource
            yield printable(" ".join(f"{key}={as_text(value)}" for key, value in heading.items()))
        shown = str(point.value)
        if isinstance(point.value, float):  # byte counts come as doubles too: keep every digit
            whole = point.value.is_integer() and abs(point.value) <= 2**64
            shown = f"{point.value:.0f}" if whole else f"{point.value:.10g}"
        elif isinstance(point.value, Distribution):
            shown = f"{point.value.observations} samples"
        labels = " ".join(f"{key}={as_text(value)}" for key, value in point.attributes.items())
        yield printable(f"  {point.metric.name:<52} {shown:>18} {point.metric.unit:<4} {labels}")


def _prometheus(batch: "Batch") -> Iterator[bytes]:
    from racktel.formats.prometheus.store import render_batch

    return render_batch(batch)


def _json(batch: "Batch") -> Iterator[bytes]:
    from racktel.model.otlp_json import to_json

    yield to_json(batch.message()) + b"\n"


def _influx(batch: "Batch") -> Iterator[bytes]:
    from racktel.formats.influx.line_protocol import lines

    return (line.encode(errors="replace") for line in lines(batch))
