"""`racktel jobs check-node`."""

import socket

import click

from racktel.cli.job_source import open_source, source_options

_ANSWER_SECONDS = 15  # Slurm gives a health check a minute


@click.command("check-node")
@click.argument("node", required=False, envvar=["SLURMD_NODENAME", "RACKTEL_HOST"])
@source_options
@click.option("--cluster", default="", envvar="RACKTEL_CLUSTER_NAME", help="Default: Slurm's name.")
@click.option("--drain", is_flag=True, envvar="RACKTEL_DRAIN", help="Or RACKTEL_DRAIN=true.")
@click.option(
    "--limit",
    type=click.IntRange(0),
    default=5,
    envvar="RACKTEL_DRAIN_LIMIT",
    help="The most nodes to have drained at a time. Default: $RACKTEL_DRAIN_LIMIT, or 5.",
)
@click.option(
    "--slow",
    is_flag=True,
    envvar="RACKTEL_DRAIN_SLOW",
    help="Drain a slow node too. Or RACKTEL_DRAIN_SLOW=true.",
)
@click.option("--quiet", is_flag=True, help="Say nothing unless it is faulty or slow.")
def check_node(
    node: str | None,
    db: str,
    url: str,
    cluster: str,
    drain: bool,
    limit: int,
    slow: bool,
    quiet: bool,
) -> None:
    """Say whether this node is faulty, and with --drain have Slurm drain it (for a health check).

    It never resumes a node, leaves one alone that is out of service already, and does nothing
    if the cluster tier does not answer. NODE defaults to Slurm's name for this host.

    \b
    Examples:
      racktel jobs check-node --url http://tier:8080
      racktel jobs check-node n017 --drain --limit 10
    """
    from racktel.jobs.draining import DrainPolicy, NodeCheck
    from racktel.jobs.nodes.model import NodeVerdict
    from racktel.system.paths import state_directory

    verdicts = (NodeVerdict.FAULTY, NodeVerdict.SLOW) if slow else (NodeVerdict.FAULTY,)
    source, policy = open_source(db, url, _ANSWER_SECONDS), DrainPolicy(drain, limit, verdicts)
    check = NodeCheck(source, node or socket.gethostname(), cluster, policy, state_directory())
    said, is_news = check.run()
    if is_news or not quiet:
        click.echo(said)
