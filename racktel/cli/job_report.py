"""`racktel jobs report`."""

from typing import Any

import click

from racktel.cli.job_filters import filter_of, filter_options
from racktel.cli.job_source import open_source, source_options
from racktel.errors import ConfigError


@click.command()
@source_options
@click.option(
    "--by",
    multiple=True,
    metavar="KEY[,KEY]",
    help="user (the default), account, queue, cluster, application, finding, day, week or month.",
)
@filter_options
@click.option("--sort", default="", metavar="COLUMN", help="As named in --csv; - reverses.")
@click.option("--limit", "-n", type=click.IntRange(0), default=0, help="Only the first rows.")
@click.option("--compare", is_flag=True, help="Show the period before beside each figure.")
@click.option("--timezone", metavar="ZONE", help="Of dates and periods. Default: this machine's.")
@click.option("--csv", "as_csv", is_flag=True, help="Every column, for a spreadsheet.")
@click.option("--json", "as_json", is_flag=True, help="A JSON list of rows.")
def report(
    db: str,
    url: str,
    by: list[str],
    sort: str,
    limit: int,
    compare: bool,
    timezone: str | None,
    as_csv: bool,
    as_json: bool,
    **conditions: Any,
) -> None:
    """Total the hours given, wasted and unmeasured, the energy, waiting and failures.

    Of each job only the time within the dates counts, and a running job counts up to now.

    \b
    Examples:
      racktel jobs report --by user --since 30d --sort -wasted_core_hours -n 10
      racktel jobs report --by account --since 2026-04 --until 2026-04 --compare
      racktel jobs report --by queue,month --csv > queues.csv
    """
    import json
    from dataclasses import replace

    from racktel.jobs.periods import local_zone, zone_named
    from racktel.jobs.remote.totals import TotalsOf
    from racktel.jobs.reports import totals
    from racktel.jobs.totals import keys_in

    if as_csv and as_json:
        raise ConfigError("give --csv or --json, not both")
    keys, zone = keys_in(",".join(by) or "user"), zone_named(timezone)
    wanted = filter_of(zone=zone, **conditions)
    name = named.key if (named := zone or local_zone()) else ""
    question = TotalsOf(filter=wanted, by=tuple(keys), order=sort, compare=compare, zone=name)
    found = open_source(db, url).ask(question)
    shown = replace(found, rows=found.rows[: limit or None])
    if as_json:
        click.echo("[" + ",".join(f"\n{json.dumps(row)}" for row in shown.rows) + "\n]")
    else:
        click.echo(totals.as_csv(shown) if as_csv else totals.table(shown), nl=False)
    if len(shown.rows) < len(found.rows):
        click.echo(f"These are {len(shown.rows):,} of {len(found.rows):,} rows.", err=True)
    for note in found.notes:
        click.echo(note, err=True)
