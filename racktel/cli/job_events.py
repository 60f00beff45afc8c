"""`racktel jobs events`."""

import click

from racktel.cli.job_source import open_source, source_options
from racktel.errors import RacktelError


@click.command()
@click.argument("id", required=False, default="")
@source_options
@click.option("--host", default="", metavar="LIST", help="Such as n[001-004],gpu1.")
@click.option("--cluster", default="")
@click.option("--since", metavar="DATE", help="Still holding then, or later; also as in 7d.")
@click.option("--until", metavar="DATE", help="Begun by then.")
@click.option("--kind", default="", help="Such as gpu_lost; several with commas between.")
@click.option("--nature", default="", help="hardware, wear, program, unclear, recovery or notice.")
@click.option("--part", default="", help="A type such as gpu, or a name such as disk:sda.")
@click.option("--severity", default="", help="The least: note, warning or critical.")
@click.option("--standing", is_flag=True, help="Only faults that still hold.")
@click.option("--limit", "-n", type=click.IntRange(1, 100_000), default=100, help="Default 100.")
@click.option("--json", "as_json", is_flag=True, help="A JSON list.")
def events(
    id: str,
    db: str,
    url: str,
    since: str | None,
    until: str | None,
    standing: bool,
    limit: int,
    as_json: bool,
    **texts: str,
) -> None:
    """List what happened to hosts, or to those of the job ID during its run. The newest is last.

    \b
    Examples:
      racktel jobs events 1837137
      racktel jobs events --standing --nature hardware
      racktel jobs events --host 'gpu[01-16]' --part gpu --since 7d --json
    """
    import json

    from racktel.jobs.model import JobFilter
    from racktel.jobs.remote.events import WhichEvents
    from racktel.jobs.reports import events as report
    from racktel.jobs.reports.filters import parse_moment

    wanted = report.event_filter(
        since=parse_moment(since) if since else None,
        until=parse_moment(until, end_of_day=True) if until else None,
        standing=standing,
        **texts,
    )
    source = open_source(db, url)
    found = source.ask(WhichEvents(filter=JobFilter(id=id), events=wanted, limit=limit + 1))
    if found is None:
        raise RacktelError(f"there is no job {id!r} {source.place}")
    if as_json:
        click.echo(json.dumps([*map(report.as_json, found[-limit:])], indent=2))
    else:
        click.echo("\n".join(report.listing(found[-limit:])))
    if len(found) > limit:
        click.echo(f"There are older ones than these {limit:,}; see --limit.", err=True)
