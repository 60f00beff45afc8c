"""`racktel convert`."""

import os
from pathlib import Path

import click

MAX_FILE_BYTES = 4 * 2**20


@click.command()
@click.argument(
    "paths",
    metavar="TELEGRAF.CONF...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, path_type=Path),
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False),
    help="Write to this new file, readable only by you, instead of to stdout.",
)
def convert(paths: tuple[Path, ...], output: str | None) -> None:
    """Translate Telegraf's configuration into racktel's.

    A folder stands for its *.conf files. What could not be carried over is listed on stderr,
    and in comments at the top. Passwords are copied, and variables stay variables.

    \b
    Examples:
      racktel convert telegraf.conf > racktel.yaml
      racktel convert /etc/telegraf/telegraf.conf /etc/telegraf/telegraf.d -o racktel.yaml
    """
    from racktel.convert.telegraf import Conversion
    from racktel.errors import BadData, ConfigError
    from racktel.system.textfile import read_text

    files = [
        f for path in paths for f in (sorted(path.rglob("*.conf")) if path.is_dir() else [path])
    ]
    try:
        conversion = Conversion({str(file): read_text(file, MAX_FILE_BYTES) for file in files})
    except BadData as error:
        raise ConfigError(str(error)) from None
    converted = conversion.as_yaml().encode()
    if output is None:
        click.echo(converted, nl=False)
    elif os.path.lexists(output):
        raise ConfigError(f"{output} exists already; remove it, or name another file")
    else:
        with open(output, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(converted)
    for note in conversion.notes:
        click.echo(f"note: {note}", err=True)
