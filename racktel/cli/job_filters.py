"""The options by which commands choose jobs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from datetime import tzinfo

    from racktel.jobs.model import JobFilter

F = TypeVar("F", bound=Callable[..., Any])


def filter_options(command: F) -> F:
    for option in reversed(
        (
            click.option("--user", "-u", default=""),
            click.option("--account", "-A", default=""),
            click.option("--queue", "--partition", "-p", default=""),
            click.option("--host", default="", help="Jobs that ran on this node."),
            click.option("--state", "-s", default="", help="Such as RUNNING or FAILED."),
            click.option("--cluster", default=""),
            click.option("--name", default="", help="The job's whole name."),
            click.option("--application", default="", help="Such as GROMACS."),
            click.option("--since", metavar="DATE", help="Running then or later; also as in 7d."),
            click.option("--until", metavar="DATE", help="Begun by then."),
            click.option(
                "--where",
                "-w",
                multiple=True,
                metavar="RANGE",
                help="Such as 'nodes>=4', 'runtime<10m' or mem_hwm=8..16; see `jobs metrics`.",
            ),
            click.option("--findings", "with_findings", is_flag=True, help="Only jobs with some."),
            click.option("--finding", default="", metavar="CODE", help="Such as idle_nodes."),
        )
    ):
        command = option(command)
    return command


def filter_of(
    since: str | None,
    until: str | None,
    where: list[str],
    zone: "tzinfo | None" = None,
    **exact: Any,
) -> "JobFilter":
    from racktel.jobs.model import JobFilter
    from racktel.jobs.reports.filters import parse_moment, parse_ranges

    return JobFilter(
        since=parse_moment(since, zone=zone) if since else None,
        until=parse_moment(until, end_of_day=True, zone=zone) if until else None,
        ranges=parse_ranges(where),
        **exact,
    )
