"""`python -m racktel.demo.cluster`: simulate jobs, and score what racktel makes of them."""

import math
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import click

from racktel.demo.cluster.node_trial import NODE_CHECKS
from racktel.demo.cluster.score import CHECKS, Score
from racktel.demo.cluster.score_causes import CAUSE_CHECKS
from racktel.demo.cluster.trial import JOBS_A_SITE, try_fleet, try_site, try_troubled_site


@click.command()
@click.option("--jobs", type=click.IntRange(1), default=200, help="At least this many runs.")
@click.option(
    "--causes", type=click.IntRange(1), help="Instead, so many sites with planted causes."
)
@click.option("--fleets", type=click.IntRange(1), help="Instead, so many sites with slow nodes.")
@click.option("--direct", is_flag=True, help="Feed those to the store without their receivers.")
@click.option("--seed", type=int, default=1, help="The same seed gives the same cluster.")
@click.option("--site", type=click.IntRange(0), help="Only this one of the seed's sites.")
@click.option("--longest", type=click.IntRange(50), default=1440, help="Minutes that a job lasts.")
@click.option("--processes", type=click.IntRange(1), default=1, help="Sites to run at a time.")
@click.option("--keep", type=click.Path(file_okay=False), help="Leave each site's job store here.")
@click.option("--replay", is_flag=True, help="Record there what the nodes send, and use it again.")
@click.option("--cuts", is_flag=True, help="Cut the nodes' requests at random points.")
@click.option("--misses", type=click.IntRange(0), default=5, help="How many to list of each kind.")
def main(
    jobs: int,
    causes: int | None,
    fleets: int | None,
    direct: bool,
    seed: int,
    site: int | None,
    longest: int,
    processes: int,
    keep: str,
    replay: bool,
    cuts: bool,
    misses: int,
) -> None:
    """Simulates small clusters of about 40 jobs each. Exits 1 if a check fails."""
    sites = range(causes or fleets or math.ceil(jobs / JOBS_A_SITE)) if site is None else [site]
    total, checks = Score(), CAUSE_CHECKS if causes else NODE_CHECKS if fleets else CHECKS
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(processes) as pool:
        (folder := Path(keep or scratch)).mkdir(parents=True, exist_ok=True)
        one = partial(
            try_site,
            folder,
            seed,
            jobs=min(jobs, JOBS_A_SITE),
            longest=longest,
            replay=replay,
            cuts=cuts,
        )
        if causes:
            one = partial(try_troubled_site, folder, seed, replay=replay)
        elif fleets:
            one = partial(try_fleet, folder, seed, replay=replay, direct=direct)
        for done, score in enumerate(pool.map(one, sites), 1):
            total.add(score)
            click.echo(f"{done} of {len(sites)} simulated sites", err=True)
    for check in checks:
        verdict = "ok" if total.passes(check) else "FAILED"
        click.echo("{}: {:,} of {:,} right, {}".format(check, *total.count(check), verdict))
        for subject in sorted(subject for own, subject in total.cases if own == check):
            click.echo("  {}: {:,} of {:,}".format(subject, *total.count(check, subject)))
            for *_, detail in [m for m in total.misses if m[:2] == (check, subject)][:misses]:
                click.echo(f"    {detail}")
    sys.exit(not all(map(total.passes, checks)))


if __name__ == "__main__":
    main()
