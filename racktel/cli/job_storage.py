"""`racktel jobs storage`."""

from typing import Any

import click

from racktel.cli.job_filters import filter_of, filter_options
from racktel.cli.job_source import open_source, source_options


@click.command()
@click.argument("file_system", required=False, default="")
@source_options
@filter_options
@click.option("--limit", "-n", type=int, default=10, help="Jobs in each list; default 10.")
@click.option("--json", "as_json", is_flag=True, help="A JSON object.")
def storage(file_system: str, db: str, url: str, limit: int, as_json: bool, **filters: Any) -> None:
    """Show who loads the Lustre, NFS and DAOS file systems, and what made them slow.

    Loads are means from --since to --until, or over the last 15 minutes; slowdowns then go back a
    day. The other filters choose the jobs to list. FILE_SYSTEM is Lustre's name for it, an NFS
    server or a DAOS pool.

    \b
    Examples:
      racktel jobs storage
      racktel jobs storage scratch --since '2026-04-30 14:00' --until '2026-04-30 15:00'
      racktel jobs storage --since 7d --json
    """
    import json
    from dataclasses import asdict

    from racktel.jobs.remote.storage import WhoLoadsStorage
    from racktel.jobs.reports.storage import description

    question = WhoLoadsStorage(filter=filter_of(**filters), file_system=file_system, limit=limit)
    report = open_source(db, url).ask(question)
    click.echo(json.dumps(asdict(report), indent=2) if as_json else "\n".join(description(report)))
