"""`racktel run`, `reload` and `validate`."""

import glob
import os
import resource
import signal
from pathlib import Path

import click
from click.shell_completion import CompletionItem

from racktel.cli.job_rules import validate_rules
from racktel.cli.service import choose_configs
from racktel.errors import ConfigError


def _tiers_or_files(_: click.Context, __: click.Parameter, begun: str) -> list[CompletionItem]:
    """Shells take either words or file names from us, not both."""
    from racktel.engine.loading import built_in_configs

    tiers = [name for name in built_in_configs() if name.startswith(begun)]
    if not tiers:
        return [CompletionItem(begun, type="file")]
    return [CompletionItem(name) for name in tiers + sorted(glob.glob(f"{begun}*.y*ml"))]


configs_argument = click.argument(
    "configs", metavar="CONFIG...", nargs=-1, required=True, shell_complete=_tiers_or_files
)
# For `choose_configs`: without any, a command looks at what the service runs.
service_configs_argument = click.argument(
    "configs", metavar="[CONFIG]...", nargs=-1, shell_complete=_tiers_or_files
)


@click.command()
@configs_argument
def run(configs: tuple[str, ...]) -> None:
    """Run a YAML file, or the built-in tier sidecar, node or cluster.

    Several are merged in order. SIGTERM or Ctrl-C drains the queues and stops. SIGHUP reads
    the files again; if they are wrong, the old configuration runs on.

    \b
    Examples:
      racktel run node
      RACKTEL_CLUSTER=http://collector:4338 racktel run node
      racktel run node site.yaml
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the files have yet to be read anyway

    import asyncio

    import uvloop

    from racktel.engine.daemon import Daemon
    from racktel.system import heap

    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # a socket for each node
    heap.use_one_arena()

    async def serve() -> None:
        tidying = asyncio.create_task(heap.keep_tidy())
        await Daemon(configs).run()
        tidying.cancel()

    uvloop.run(serve())


@click.command()
def reload() -> None:
    """Make the systemd service read its files again, and say how that went.

    The exit status is 1 if they are wrong; the old configuration then runs on.

    \b
    Example:
      sudo racktel reload
    """
    from racktel.system.reload_socket import request_reload, socket_path

    # As the unit's ExecReload=, this process has the variables that a new start would have.
    variables = dict(os.environ) if "MAINPID" in os.environ else None
    request_reload(socket_path() or Path("/run/racktel/reload.sock"), variables, seconds=80)
    click.echo("reloaded")


@click.command()
@service_configs_argument
@click.option("--strict", is_flag=True, help="Refuse keys that are accepted but not honoured.")
def validate(configs: tuple[str, ...], strict: bool) -> None:
    """Check a configuration without starting anything.

    It lists every mistake, also in components that `only_if` leaves out. Without CONFIG it checks
    what the systemd service would run, from /etc/racktel. A file of the site's rules for jobs can
    be named too.

    \b
    Examples:
      sudo racktel validate
      racktel validate rules.yaml
      racktel validate node site.yaml
    """
    from racktel.engine.checking import check_config
    from racktel.engine.loading import read_configs

    if configs and not (configs := tuple(validate_rules(configs))):
        return
    chosen = choose_configs(configs)
    if chosen.unreadable and not configs:
        raise ConfigError(chosen.unreadable)
    config = check_config(read_configs(chosen.names))
    for warning in config.unhonoured:
        click.echo(f"{'error' if strict else 'warning'}: {warning}", err=True)
    if strict and config.unhonoured:
        raise ConfigError("--strict refuses the keys above; remove them")
    for pipeline in config.pipelines:
        stages = pipeline.receivers, pipeline.processors, pipeline.exporters
        route = " -> ".join(", ".join(member.id for member in stage) for stage in stages if stage)
        click.echo(f"{pipeline.id}: {route}")
    for name, why in config.left_out.items():
        click.echo(f"left out {name}: {why}")
    click.echo("the configuration is valid")
