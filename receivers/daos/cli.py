"""`racktel daos`."""

import shutil
import sys
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import click

from racktel.api import RacktelError

if TYPE_CHECKING:
    from .api import Client
    from .report import Rates


def _offset(context: click.Context, parameter: click.Parameter, value: str) -> int:
    try:
        return int(value, 0)
    except ValueError:
        raise click.BadParameter(f"`{value}` is not a number such as 0 or 0x60000000") from None


@click.group()
def daos() -> None:
    """DAOS clients on this node. No collector needs to be running.

    \b
    Example:
      racktel daos metrics --jobid 1837137
    """


@daos.command()
@click.option("--jobid", metavar="ID", help="Show this job, by our id or DAOS's.")
@click.option("--csv", "as_csv", is_flag=True, help="Every metric, one a row.")
@click.option("--json", "as_json", is_flag=True, help="Every metric, and each job's summary.")
@click.option("--watch", is_flag=True, help="Redraw until interrupted.")
@click.option(
    "--interval",
    type=click.FloatRange(0.05, 3600),
    default=1.0,
    show_default=True,
    metavar="SECONDS",
    help="The time over which current bandwidth is measured.",
)
@click.option(
    "--dump",
    type=click.Path(exists=True),
    help="Read this dump file or folder instead of shared memory.",
)
@click.option(
    "--key-offset",
    callback=_offset,
    default="0",
    metavar="NUMBER",
    help="As the `daos` source's `key_offset`.",
)
def metrics(
    jobid: str | None,
    as_csv: bool,
    as_json: bool,
    watch: bool,
    interval: float,
    dump: str | None,
    key_offset: int,
) -> None:
    """List the jobs that use DAOS on this node, or show one job's I/O.

    \b
    Examples:
      racktel daos metrics                          the jobs, busiest first
      racktel daos metrics --jobid 880123           bandwidth, latency, slowest ranks
      racktel daos metrics --jobid 880123 --csv     every metric of every process
      racktel daos metrics --watch                  a live view
      racktel daos metrics --dump /scratch/dumps    jobs that have finished
    """
    if as_csv + as_json + watch > 1:
        raise click.UsageError("choose one of --csv, --json and --watch")
    if watch and dump:
        raise click.UsageError("--watch shows running clients, so it cannot go with --dump")
    from . import report
    from .api import Reader, read_dumps

    with Reader(key_offset=key_offset) as reader:

        def read() -> "list[Client]":
            return _chosen(read_dumps(dump) if dump else reader.read(), jobid, must_exist=not watch)

        if watch:
            _watch(read, jobid, interval)
            return
        clients, read_at, now = read(), time.monotonic(), dict[str, report.Rates]()
        if not clients:
            click.echo(f"{dump} has no <job>-<pid>.csv files" if dump else _no_clients(), err=True)
        if as_csv or as_json:
            (report.write_csv if as_csv else report.write_json)(clients, sys.stdout)
        elif clients:
            if any(client.running for client in clients):
                clients, _, now = _read_again(read, clients, read_at, interval)
            click.echo("\n".join(_lines(clients, now, jobid)))


def _chosen(clients: "list[Client]", jobid: str | None, must_exist: bool) -> "list[Client]":
    from .report import NO_JOB, by_job

    if jobid is None:
        return clients
    chosen = [one for one in clients if jobid in (one.jobid or NO_JOB, one.daos_jobid)]
    if must_exist and not chosen:
        jobs = ", ".join(map(ascii, list(by_job(clients))[:20]))
        raise RacktelError(f"no job {jobid!a}; " + (f"there are {jobs}" if jobs else _no_clients()))
    return chosen


def _read_again(
    read: "Callable[[], list[Client]]", before: "list[Client]", before_at: float, interval: float
) -> "tuple[list[Client], float, dict[str, Rates]]":
    from .report import rates

    time.sleep(interval)
    clients, read_at = read(), time.monotonic()
    # Each read takes its values at the same point, so end to end is also value to value.
    return clients, read_at, rates(before, clients, read_at - before_at)


def _lines(clients: "list[Client]", now: "Mapping[str, Rates]", jobid: str | None) -> list[str]:
    from .report import job_list, job_summary

    if not clients:
        return [_no_clients() if jobid is None else f"waiting for job {jobid!a}"]
    return list(job_list(clients, now) if jobid is None else job_summary(jobid, clients, now))


def _watch(read: "Callable[[], list[Client]]", jobid: str | None, interval: float) -> None:
    clients, read_at, now = read(), time.monotonic(), dict[str, "Rates"]()
    try:
        while True:
            lines = [f"{time.strftime('%X')}, every {interval:g}s", *_lines(clients, now, jobid)]
            if sys.stdout.isatty():
                lines = lines[: shutil.get_terminal_size().lines - 2]
                click.clear()
            click.echo("\n".join(lines) + "\n")
            clients, read_at, now = _read_again(read, clients, read_at, interval)
    except KeyboardInterrupt:
        pass


def _no_clients() -> str:
    from racktel.shm import sysv
    from racktel.shm.format import NEEDS_HOST_IPC

    hint = "`racktel health` checks whether telemetry is switched on"
    if not sysv.in_host_namespace():
        hint += f"; to see clients outside this container, {NEEDS_HOST_IPC}"
    return f"no DAOS client has metrics in shared memory here; {hint}"
