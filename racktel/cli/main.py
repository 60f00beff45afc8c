"""Finds subcommands by entry point, and turns errors into exit statuses."""

import io
import logging
import os
import sys
from typing import Any

import click

from racktel import __version__
from racktel.cli.service import adopt_service_variables
from racktel.errors import ConfigError, RacktelError, describe
from racktel.system import registry

# Before anything imports them: BLAS would start a thread a core, gRPC would log to stderr.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

# These find the service's stores and ports through its variables.
_ABOUT_THE_SERVICE = {"jobs", "logs", "queue", "status", "tap"}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return registry.names("commands")

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in registry.names("commands"):
            return None
        command: click.Command = registry.load("commands", cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except (RacktelError, OSError) as error:
            click.echo(f"racktel: {describe(error)}", err=True)
            try:
                sys.stdout.flush()
            except OSError:  # a full disk: Python would complain again as it exits
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(2 if isinstance(error, ConfigError) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="racktel", message="%(prog)s %(version)s")
def main() -> None:
    """An OpenTelemetry collector for HPC nodes, storage servers and DPUs.

    \b
    Examples:
      racktel demo            all three tiers on this machine, with simulated data
      racktel collect node    what this machine's sources report, once
      racktel run node        the node tier; /metrics is on localhost:9464
    """
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # job names and units need not be ASCII
    if click.get_current_context().invoked_subcommand in _ABOUT_THE_SERVICE:
        adopt_service_variables()
    logging.basicConfig(
        stream=sys.stderr,
        format="%(asctime)s %(levelname)s %(name)s: %(message)s",
        datefmt="%Y-%m-%dT%H:%M:%S%z",
    )
