"""`racktel jobs`. Prologs run it, so all that is heavy is imported where it is used."""

import os
import sys
from typing import TYPE_CHECKING, Any

import click

from racktel.cli.job_events import events
from racktel.cli.job_filters import filter_of as _filter
from racktel.cli.job_filters import filter_options as _filters
from racktel.cli.job_hooks import begin, end
from racktel.cli.job_mail import digest, mail, opt_out
from racktel.cli.job_node_check import check_node
from racktel.cli.job_nodes import nodes
from racktel.cli.job_report import report as report_command
from racktel.cli.job_rules import keep_rules, open_with_rules, rules_option, show_rules
from racktel.cli.job_source import db_option, open_source, source_options
from racktel.cli.job_storage import storage
from racktel.errors import ConfigError, RacktelError

if TYPE_CHECKING:
    from racktel.jobs.model import Job
    from racktel.jobs.remote.question import JobSource


_SHOWN_PROBLEMS = 100


def _runs(source: "JobSource", id: str, cluster: str) -> "list[Job]":
    from racktel.jobs.model import JobFilter
    from racktel.jobs.remote.reading import each_job

    if id and (runs := [*each_job(source, JobFilter(id=id, cluster=cluster), limit=1000)]):
        return sorted(runs, key=lambda job: job.id != id)
    raise _no_job(id, source)


def _no_job(id: str, source: "JobSource") -> RacktelError:
    return RacktelError(f"there is no job {id!r} {source.place}")


@click.group()
def jobs() -> None:
    """What jobs used, what they wasted, and what to change.

    \b
    Examples:
      racktel jobs show 1837137
      racktel jobs list --user user1 --since 7d --findings
      racktel jobs import accounting/ archive/ --timezone America/Chicago
    """


jobs.add_command(begin)
jobs.add_command(end)
jobs.add_command(events)
jobs.add_command(nodes)
jobs.add_command(check_node)
jobs.add_command(mail)
jobs.add_command(digest)
jobs.add_command(opt_out)
jobs.add_command(report_command)
jobs.add_command(show_rules)
jobs.add_command(storage)


@jobs.command("list")
@source_options
@_filters
@click.option(
    "--sort", default="-start", show_default=True, help="start, or any metric; - reverses."
)
@click.option("--limit", "-n", type=click.IntRange(0), default=50, help="Default 50; 0 lists all.")
@click.option(
    "--json", "as_json", is_flag=True, help="A list of what `show --json` gives, less advice."
)
def list_jobs(db: str, url: str, sort: str, limit: int, as_json: bool, **conditions: Any) -> None:
    """List jobs, the newest first.

    \b
    Examples:
      racktel jobs list --host node042 --since 2026-03-01 --until 2026-03-07
      racktel jobs list -w 'cpu_efficiency<20' -w 'nodes>=4' --sort -node_hours
    """
    import itertools
    import json

    from racktel.jobs.remote.reading import each_job
    from racktel.jobs.reports import text as report

    wanted = _filter(**conditions)
    found = each_job(open_source(db, url), wanted, sort, limit + 1 if limit else None)
    shown = itertools.islice(found, limit or None)
    if as_json:
        click.echo("[", nl=False)
        for index, job in enumerate(shown):
            click.echo(f"{',' * bool(index)}\n{json.dumps(report.as_json(job))}", nl=False)
        click.echo("\n]")
    else:
        columns = dict.fromkeys((*wanted.ranges, sort.removeprefix("-")))
        for line in report.listing(shown, [name for name in columns if name != "start"]):
            click.echo(line)
    if next(found, None):
        click.echo(f"There are more than these {limit:,}; --limit 0 lists all.", err=True)


@jobs.command()
@click.argument("id")
@source_options
@click.option("--cluster", default="", help="If several clusters have a job with this id.")
@click.option("--run", type=click.IntRange(1), help="Of a requeued or reused id; 1 is the first.")
@click.option("--json", "as_json", is_flag=True, help="The summary is under `metrics`.")
def show(id: str, db: str, url: str, cluster: str, run: int | None, as_json: bool) -> None:
    """Show a job: its findings, what it used over time, and what to ask for next.

    \b
    Examples:
      racktel jobs show 1837137
      racktel jobs show 1004_2 --json | jq .metrics.avg_cpuusage
    """
    import json

    from racktel.jobs.model import JobFilter
    from racktel.jobs.remote.reading import ShowJob
    from racktel.jobs.reports import text as report

    source = open_source(db, url)
    shown = source.ask(ShowJob(filter=JobFilter(id=id, cluster=cluster), run=run))
    if shown is None:
        raise _no_job(id, source)
    if as_json:
        click.echo(json.dumps(report.as_json(shown.job, shown.guidance), indent=2))
    else:
        click.echo("\n".join(shown.report()))
    if shown.runs > 1:
        click.echo(f"This is run {shown.run} of {shown.runs} with this id; see --run.", err=True)


@jobs.command()
def metrics() -> None:
    """List the names that --where, --sort and --signal take.

    \b
    Example:
      racktel jobs metrics
    """
    from racktel.jobs.catalog import NUMBERS, SIGNALS

    for title, table in (("Metrics (--where, --sort)", NUMBERS), ("Signals (--signal)", SIGNALS)):
        click.echo(title)
        for one in table.values():
            click.echo(f"  {one.name:22}{one.unit:9}{one.title}")


@jobs.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@source_options
@_filters
@click.option("--signal", "signals", multiple=True, help="Only these; see `jobs metrics`.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "json", "parquet"], case_sensitive=False),
    help="Default: by the name of the output, or else csv.",
)
@click.option("--output", "-o", default="-", metavar="FILE", help="Default: standard output.")
def export(
    ids: list[str],
    db: str,
    url: str,
    signals: list[str],
    form: str | None,
    output: str,
    **conditions: Any,
) -> None:
    """Write timelines, one row a value: job, host, signal, time, value, unit, cluster.

    \b
    Examples:
      racktel jobs export 1837137 > job.csv
      racktel jobs export --user user1 --since 30d --signal cpu -o user1.parquet
    """
    from racktel.jobs.catalog import SIGNALS
    from racktel.jobs.remote.reading import TimelinesOf, each_job
    from racktel.jobs.reports import export as writers

    if unknown := [name for name in signals if name not in SIGNALS]:
        raise ConfigError(f"there is no signal `{unknown[0]}`; there are {', '.join(SIGNALS)}")
    suffix = os.path.splitext(output)[1][1:].lower()
    form = form or (suffix if suffix in writers.WRITERS else "csv")
    if form == "parquet":
        writers.check_parquet()
        if output == "-" and sys.stdout.isatty():
            raise ConfigError("Parquet is not text; name a file with --output")
    wanted, source = _filter(**conditions), open_source(db, url)
    named = [job for id in ids for job in _runs(source, id, wanted.cluster)]
    for id in ids:
        if not any(job.last_seen for job in named if id in (job.id, job.raw_id)):
            click.echo(f"Job {id} has no timelines: no node has sent samples for it.", err=True)
    pieces = (
        (job, timeline)
        for job in named or each_job(source, wanted, "start")
        if job.last_seen
        for timeline in source.ask(
            TimelinesOf(key=job.key, signals=[*(signals or SIGNALS)])
        ).values()
    )
    with click.open_file(output, "wb") as file:
        writers.WRITERS[form](pieces, file)


@jobs.command("import")
@click.argument("paths", nargs=-1, required=True, metavar="FILE...")
@db_option
@click.option("--timezone", metavar="ZONE", help="Of sacct's local times. Default: this machine's.")
@click.option("--cluster", default="", help="For data that does not name its cluster.")
@click.option(
    "--nominal-ghz",
    type=click.FloatRange(0.1, 20),
    help="The CPUs' nominal clock, which raw files lack and avg_freq needs.",
)
@rules_option
def import_files(
    paths: list[str],
    db: str,
    rules: str,
    timezone: str | None,
    cluster: str,
    nominal_ghz: float | None,
) -> None:
    """Load Slurm accounting and TACC Stats raw files, gzipped or not.

    Each is recognised by its content. Folders are searched, and - is standard input. Loading a
    file twice does no harm. Bad lines are named and left out, and the exit status is then 1.

    \b
    Examples:
      racktel jobs import accounting/*.txt --timezone America/Chicago
      racktel jobs import archive/ --nominal-ghz 2.7
      sacct --allusers --duplicates --starttime 2026-01-01 --json | racktel jobs import -
    """
    from racktel.cli.job_progress import Progress
    from racktel.jobs.identity import storable
    from racktel.jobs.importers.files import Importer, files_in
    from racktel.jobs.periods import zone_named
    from racktel.jobs.reports.text import printable
    from racktel.jobs.units import counted

    zone, files = zone_named(timezone), files_in(paths)
    if missing := [path for path in files if path != "-" and not os.path.exists(path)]:
        raise ConfigError(f"there is no file {missing[0]}")
    store = open_with_rules(db, rules, create=True)
    keep_rules(store, rules)

    def complain(message: str) -> None:
        if importer.totals.problems <= _SHOWN_PROBLEMS:
            progress.say(printable(message))

    with Progress("Reading", sum(os.path.getsize(f) for f in files if f != "-")) as progress:
        importer = Importer(store, complain, progress.advance, zone, storable(cluster), nominal_ghz)
        for path in files:
            importer.load(path)
        importer.flush()
    with Progress("Summarising", 0) as progress:
        store.settle(progress.update)
    totals = importer.totals
    click.echo(
        f"Read {counted(totals.files, 'file')}: {counted(totals.records, 'accounting record')} "
        f"({totals.new_records:,} new), and {counted(totals.samples, 'sample')} "
        f"of {counted(len(totals.sampled_jobs), 'job')}."
    )
    if totals.problems:
        hidden = f", of which {_SHOWN_PROBLEMS} are shown" * (totals.problems > _SHOWN_PROBLEMS)
        raise RacktelError(f"{counted(totals.problems, 'problem')}{hidden}; the rest was loaded")


@jobs.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@db_option
@_filters
@click.option("--outdated", is_flag=True, help="Only jobs that an earlier release analysed.")
@rules_option
@click.option("--dry-run", is_flag=True, help="List what would change, and change nothing.")
def reanalyse(
    ids: list[str], db: str, outdated: bool, rules: str, dry_run: bool, **conditions: Any
) -> None:
    """Apply today's rules to stored jobs, the newest first.

    It can run beside the cluster tier, and be interrupted: what is done stays done. A job whose
    timelines have expired keeps what was made of them.

    \b
    Examples:
      racktel jobs reanalyse --outdated
      racktel jobs reanalyse --rules rules.yaml --since 30d --dry-run
    """
    from racktel.cli.job_progress import Progress
    from racktel.jobs.remote.question import LocalJobs
    from racktel.jobs.reports.rules import Changes
    from racktel.jobs.reports.text import printable
    from racktel.jobs.units import counted

    wanted, store = _filter(**conditions), open_with_rules(db, rules)
    keys = store.keys(wanted, outdated=outdated)
    if ids:
        named = {job.key for id in ids for job in _runs(LocalJobs(store), id, wanted.cluster)}
        keys = [key for key in keys if key in named]
    if not dry_run:
        keep_rules(store, rules)
    done = changed = problems = 0
    changes = Changes()
    try:
        with Progress("Reanalysing", len(keys)) as progress:
            for step in store.reanalyse(keys, dry_run=dry_run):
                for old, new in step.changes if dry_run else ():
                    click.echo(printable(changes.line(old, new)))
                done, changed = done + step.count, changed + len(step.changes)
                for problem in step.problems:
                    if (problems := problems + 1) <= _SHOWN_PROBLEMS:
                        progress.say(printable(problem))
                progress.advance(step.count)
        if not (problems or dry_run):
            with Progress("Summarising their neighbours", 0) as progress:
                store.settle(progress.update)
    except KeyboardInterrupt:
        if dry_run:
            raise
        raise RacktelError(
            f"interrupted after {done:,} of {counted(len(keys), 'job')}, which are saved; "
            "--outdated takes those that an earlier release analysed"
        ) from None
    total = counted(done - problems, "job")
    if dry_run:
        click.echo(f"Of {total}, {changed:,} would change. Nothing was saved.")
        for line in changes.totals():
            click.echo(printable(line))
    else:
        click.echo(f"Reanalysed {total}: {changed:,} changed.")
    if problems:
        raise RacktelError(f"{counted(problems, 'job')} could not be reanalysed")
