"""`racktel jobs nodes`."""

import click

from racktel.cli.job_source import open_source, source_options


@click.command()
@source_options
@click.option("--host", default="", metavar="LIST", help="Such as n[001-004],gpu1.")
@click.option("--cluster", default="")
@click.option("--verdict", default="", help="faulty, slow, unknown or ok; several with commas.")
@click.option("--since", metavar="DATE", help="Also as in 7d. Default: 30 days before --until.")
@click.option("--until", metavar="DATE", help="Judge them as they were then. Default: now.")
@click.option("--limit", "-n", type=click.IntRange(1), help="Default 50, and all with --json.")
@click.option("--json", "as_json", is_flag=True, help="A JSON list.")
def nodes(
    db: str,
    url: str,
    host: str,
    cluster: str,
    verdict: str,
    since: str | None,
    until: str | None,
    limit: int | None,
    as_json: bool,
) -> None:
    """Say which nodes are faulty, or slower than their peers in the same jobs. The worst is first.

    \b
    Examples:
      racktel jobs nodes
      racktel jobs nodes --verdict slow,faulty --json
      racktel jobs nodes --host 'gpu[01-16]' --since 7d
    """
    import json
    from dataclasses import asdict

    from racktel.jobs.model import JobFilter
    from racktel.jobs.remote.nodes import WhichNodes
    from racktel.jobs.reports import nodes as report
    from racktel.jobs.reports.events import event_filter
    from racktel.jobs.reports.filters import parse_moment

    question = WhichNodes(
        filter=JobFilter(
            cluster=cluster,
            since=parse_moment(since) if since else None,
            until=parse_moment(until, end_of_day=True) if until else None,
        ),
        hosts=tuple(event_filter(host=host).hosts),
        verdicts=report.verdicts_in(verdict),
    )
    found = open_source(db, url).ask(question)
    shown = found[: limit or (None if as_json else 50)]
    if as_json:
        click.echo(json.dumps([*map(asdict, shown)], indent=2))
    elif found:
        click.echo("\n".join(report.listing(shown)))
    else:
        click.echo("No node matches.", err=True)
    if len(shown) < len(found):
        totals = ", ".join(f"{n:,} {name}" for name, n in report.counts(found).items() if n)
        click.echo(f"These are {len(shown):,} of {len(found):,} ({totals}); see --limit.", err=True)
