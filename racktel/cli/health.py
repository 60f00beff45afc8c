"""`racktel health`."""

import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from racktel.cli.service import choose_configs
from racktel.config.settings import parse_byte_size, parse_duration
from racktel.errors import ConfigError

F = TypeVar("F", bound=Callable[..., Any])
_MAX_RANKS = 10_000


def _ranks(text: str) -> list[int]:
    ranks: list[int] = []
    for part in filter(None, text.replace(" ", "").split(",")):
        found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not 0 < len(span) <= _MAX_RANKS - len(ranks):
            raise ValueError(f"expected up to {_MAX_RANKS:,} ranks, such as 0-3,8")
        ranks += span
    return list(dict.fromkeys(ranks))


def _parsed(
    name: str, parse: Callable[[str], Any], default: str, metavar: str, text: str
) -> Callable[[F], F]:
    def convert(context: click.Context, parameter: click.Parameter, value: str) -> Any:
        try:
            return parse(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return click.option(
        name,
        default=default,
        callback=convert,
        show_default=bool(default),
        metavar=metavar,
        help=text,
    )


@click.command()
@click.argument("configs", metavar="[CONFIG]...", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Everything, for a support ticket.")
@click.option("--all", "everything", is_flag=True, help="Do not fold alike findings together.")
@click.option("--pool", "pools", multiple=True, metavar="NAME", help="Also check this pool.")
@click.option("--container", "containers", multiple=True, metavar="POOL/NAME", help="And this.")
@click.option("--local", is_flag=True, help="Ask the DAOS servers nothing.")
@_parsed("--deadline", parse_duration, "20s", "TIME", "What has not answered by then is a finding.")
@click.option(
    "--low-space",
    type=click.FloatRange(0, 100),
    default=10.0,
    show_default=True,
    metavar="PERCENT",
    help="A pool with less free is low.",
)
@click.option(
    "--agent-config", default="/etc/daos/daos_agent.yml", show_default=True, metavar="FILE"
)
@click.option(
    "--collector",
    "collectors",
    multiple=True,
    metavar="ADDRESS",
    help="A `health_check` that must answer, or `none`. By default the service's, or any tier's.",
)
@click.option(
    "--certificate", "certificates", multiple=True, metavar="PEM", help="Also check this."
)
@click.option("--net-test", is_flag=True, help="Measure the network to each DAOS server in turn.")
@_parsed("--ranks", _ranks, "", "LIST", "Test only these servers, as in 0-3,8.")
@_parsed("--expect-bandwidth", parse_byte_size, "100MiB", "SIZE", "A second, to each server.")
@_parsed("--expect-latency", parse_duration, "20ms", "TIME", "The mean, to each server.")
def health(
    configs: tuple[str, ...],
    as_json: bool,
    everything: bool,
    pools: tuple[str, ...],
    containers: tuple[str, ...],
    local: bool,
    deadline: Any,
    low_space: float,
    agent_config: str,
    collectors: tuple[str, ...],
    certificates: tuple[str, ...],
    net_test: bool,
    ranks: list[int],
    expect_bandwidth: Any,
    expect_latency: Any,
) -> None:
    """Say what is wrong on this node, worst first, and what to do about it.

    It checks DAOS, racktel's collectors and the clock, and the SPDK targets, BMCs and certificates
    in CONFIG: by default what the systemd service runs, or else the built-in `node`. The exit
    status is 0 if all is healthy, else 1.

    \b
    Examples:
      racktel health
      racktel health --json > ticket.json
      racktel health --pool tank --container tank/results
      racktel health --net-test --expect-bandwidth 5GiB
      racktel health /etc/racktel/node.yaml
    """
    import asyncio

    from racktel.cli.status import TIER_ADDRESSES
    from racktel.health import report
    from racktel.health.run import load_components, run_checks, status_addresses
    from racktel.health.settings import CheckSettings, NetTest

    if local and (net_test or pools or containers):
        raise click.UsageError("--net-test, --pool and --container ask the servers; drop --local")
    if ranks and not net_test:
        raise click.UsageError("--ranks goes with --net-test")
    chosen = choose_configs(configs, default="node")
    components = load_components(chosen.names)
    own = status_addresses(components)
    # Without the service's variables, its address is a guess.
    is_known = chosen.are_the_services and not chosen.unreadable
    expected = own if is_known else filter(None, [os.environ.get("RACKTEL_STATUS")])
    named = list(collectors or expected)
    optional = [] if collectors or (named and not is_known) else [*own, *TIER_ADDRESSES.values()]
    try:
        settings = CheckSettings(
            deadline=deadline,
            ask_servers=not local,
            pools=list(pools),
            containers=list(containers),
            low_space_percent=low_space,
            agent_config=agent_config,
            configs=list(chosen.names),
            collectors=[TIER_ADDRESSES.get(one, one) for one in named if one != "none"],
            certificates=list(certificates),
        )
    except ValueError as error:
        raise ConfigError(str(error)) from None
    test = NetTest(ranks=ranks, min_bandwidth=expect_bandwidth, max_latency=expect_latency)
    checks = run_checks(
        settings,
        components,
        optional_collectors=[one for one in dict.fromkeys(optional) if one not in named],
        test=test if net_test else None,
    )
    findings = asyncio.run(checks)
    click.echo(report.as_json(findings) if as_json else report.as_text(findings, everything))
    if not report.is_healthy(findings):
        raise click.exceptions.Exit(1)
