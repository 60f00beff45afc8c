"""`racktel run` and `racktel validate`."""

import asyncio
import gc
import logging
import resource
import signal

import click

_log = logging.getLogger("racktel")


@click.command()
@click.argument("configs", metavar="CONFIG...", nargs=-1, required=True)
def run(configs: tuple[str, ...]) -> None:
    """Run a YAML file, or the built-in tier sidecar, node or cluster.

    Several are merged in order. SIGTERM or Ctrl-C drains the queues and stops.

    \b
    Examples:
      racktel run node
      RACKTEL_CLUSTER=http://collector:4328 racktel run node
      racktel run node site.yaml
    """
    import uvloop

    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # a socket for each node
    uvloop.run(_serve(configs))


async def _serve(configs: tuple[str, ...]) -> None:
    from racktel.config.load import load_config, read_configs
    from racktel.service import Service

    stopping = asyncio.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    config = load_config(read_configs(configs))
    _log.setLevel(config.service.telemetry.logs.level.upper())
    service = Service(config)
    await service.start()
    # Layouts are many long-lived tuples, which the collector would otherwise scan again and again.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    _log.info("ready: %s", ", ".join(pipeline.id for pipeline in config.pipelines))
    await stopping.wait()
    _log.info("stopping: draining for up to %gs", config.service.shutdown_timeout)
    await service.stop()


@click.command()
@click.argument("configs", metavar="CONFIG...", nargs=-1, required=True)
def validate(configs: tuple[str, ...]) -> None:
    """Check a configuration without starting anything.

    \b
    Example:
      racktel validate node site.yaml
    """
    from racktel.config.load import load_config, read_configs
    from racktel.service import Service

    config = load_config(read_configs(configs))
    Service(config)
    for pipeline in config.pipelines:
        stages = pipeline.receivers, pipeline.processors, pipeline.exporters
        route = " -> ".join(", ".join(member.id for member in stage) for stage in stages if stage)
        click.echo(f"{pipeline.id}: {route}")
    click.echo("the configuration is valid")
