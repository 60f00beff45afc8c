"""`racktel logs`."""

import re
import sys
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import click

from racktel.errors import ConfigError, RacktelError

if TYPE_CHECKING:
    from racktel.logs.store.search import FoundRecord, LogSearch

_FOLLOW_SECONDS = 0.25
_LINES_BEFORE_FOLLOWING = 10


@click.command()
@click.option("--host", "hosts", multiple=True, metavar="NAMES", help="Such as n1 or n[01-16].")
@click.option("--job", "jobs", multiple=True, metavar="ID", help="As the nodes know it.")
@click.option("--since", default="", metavar="WHEN", help="A date, a time, or an age such as 1h.")
@click.option("--until", default="", metavar="WHEN", help="The same; a date includes its day.")
@click.option("--severity", default="", metavar="LEVEL", help="This and graver, such as warn.")
@click.option("--text", default="", help="Messages that hold this, in any case.")
@click.option("--grep", default="", metavar="REGEX", help="Messages that match this.")
@click.option("-n", "--lines", "--limit", type=click.IntRange(0), help="Only the last so many.")
@click.option("-f", "--follow", is_flag=True, help="Go on with what arrives.")
@click.option("--json", "as_json", is_flag=True, help="An object a line, with all attributes.")
@click.option("--tier", default="", metavar="NAME", help="Only this tier's; by default all.")
def logs(
    hosts: tuple[str, ...],
    jobs: tuple[str, ...],
    since: str,
    until: str,
    severity: str,
    text: str,
    grep: str,
    lines: int | None,
    follow: bool,
    as_json: bool,
    tier: str,
) -> None:
    """Show the logs that the tiers on this machine have kept, the oldest first.

    Administrators see all. Others see what their jobs wrote, and those of accounts that they lead.

    \b
    Examples:
      racktel logs --since 1h --severity warn
      racktel logs --job 4242 --json
      racktel logs --host 'n[01-16]' --text lustre --follow
    """
    import heapq

    from racktel.logs import showing
    from racktel.logs.store.access import find_stores
    from racktel.logs.store.search import FoundRecord, LogSearch
    from racktel.logs.store.selection import END_OF_TIME, BlockSelection

    selection = BlockSelection(
        _hosts(hosts),
        tuple(job.strip() for given in jobs for job in given.split(",")),
        _moment_ns(since, False) if since else 0,
        _moment_ns(until, True) if until else END_OF_TIME,
        _severity(severity),
    )
    matches = _matcher(text, grep)
    for job in selection.jobs:
        if re.fullmatch(r"[0-9]+[_+][0-9]+", job):
            own = f"sacct -X -n -j {job} -o JobIDRaw"
            click.echo(f"Slurm's nodes know {job} by another number: see `{own}`.", err=True)
    stores = find_stores(tier)
    if not stores:
        raise RacktelError(
            f"no {tier or 'tier'} on this machine keeps logs that this user can read. A tier that "
            "forwards its logs keeps none; for another state directory set RACKTEL_STATE_DIR"
        )
    searches = [LogSearch(store, selection, matches) for store in stores]
    if any(search.is_limited for search in searches):
        click.echo("Only the logs of jobs that you may see are shown.", err=True)
    if lines is None and follow and not since:
        lines = _LINES_BEFORE_FOLLOWING
    found: Iterable[FoundRecord]
    if lines is None:
        found = heapq.merge(*(search.oldest_first() for search in searches), key=FoundRecord.order)
    else:
        found = sorted((r for one in searches for r in one.last(lines)), key=FoundRecord.order)
        found = found[-lines:]
    show = showing.json_line if as_json else showing.text_line
    sys.stdout.writelines(map(show, found))
    sys.stdout.flush()
    if follow:
        _follow(searches, show)
    sys.exit(1 if any(search.damaged_blocks for search in searches) else 0)


def _follow(searches: "list[LogSearch]", show: "Callable[[FoundRecord], str]") -> None:
    failing: set[LogSearch] = set()
    try:
        while True:
            shown: list[str] = []
            for search in searches:
                try:
                    shown += map(show, search.arrived())
                    failing.discard(search)
                except RacktelError as error:  # the tier may be restarting
                    if search not in failing:
                        click.echo(f"racktel: {error}; trying again", err=True)
                    failing.add(search)
            sys.stdout.writelines(shown)
            sys.stdout.flush()
            if not any(search.has_more for search in searches):
                time.sleep(_FOLLOW_SECONDS)
    except KeyboardInterrupt:
        pass


def _hosts(given: tuple[str, ...]) -> tuple[str, ...]:
    from racktel.jobs.identity import hosts_of

    try:
        names = sorted({name for nodelist in given for name in hosts_of(nodelist)})
    except ValueError as error:
        raise ConfigError(f"--host: {error}") from None
    if given and not names:
        raise ConfigError("--host names no host")
    return tuple(names)


def _moment_ns(text: str, end_of_day: bool) -> int:
    from racktel.jobs.reports.filters import parse_moment

    return min(max(int(parse_moment(text, end_of_day) * 1e6) * 1000, 0), 2**63 - 1)


def _severity(word: str) -> int:
    from racktel.logs.severity import LEVELS, severity_named

    if word and not severity_named(word):
        raise ConfigError(f"--severity is one of {', '.join(LEVELS)}, or a number from 1 to 24")
    return severity_named(word)


def _matcher(text: str, grep: str) -> Callable[[str], object]:
    from racktel.model.patterns import pattern

    try:
        regex = pattern(grep) if grep else None
    except ValueError as error:
        raise ConfigError(f"--grep: {error}") from None
    folded = text.casefold()
    return lambda message: (
        (not folded or folded in message.casefold())
        and (not regex or regex.search(message.encode()))
    )
