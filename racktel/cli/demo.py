"""`racktel demo`."""

import click


@click.command()
@click.option("--seconds", type=click.FloatRange(min=0), help="Stop by itself after this long.")
@click.option(
    "--history",
    type=click.IntRange(0, 2000),
    default=0,
    metavar="JOBS",
    help="First add about this many past jobs from the cluster simulator, at about one a second.",
)
def demo(seconds: float | None, history: int) -> None:
    """Run all three tiers on this machine, fed with simulated data.

    It needs no Docker and no privilege. Ctrl-C stops it and leaves nothing behind.

    \b
    Example:
      racktel demo --seconds 60
    """
    from racktel.demo.stack import run_demo

    run_demo(seconds, history)
