"""Simulated jobs as the demo's past."""

from pathlib import Path

from racktel.demo.cluster.feeding import AFTERWARDS_SECONDS, feed
from racktel.demo.cluster.playing import play
from racktel.demo.cluster.trial import JOBS_A_SITE
from racktel.demo.cluster.world.scheduler import make_site
from racktel.jobs.store import JobStore

_SEED = 1
_LONGEST_MINUTES = 120
_LATEST_NEWS_SECONDS = 2 * 3600  # after a site's last job, as from slow accounting


def add_history(database: Path, jobs: int, now: float) -> None:
    """It replaces the process's clock meanwhile, so no other thread may be at work."""
    with JobStore(str(database)) as store:
        for number, first in enumerate(range(0, jobs, JOBS_A_SITE)):
            count = min(jobs - first, JOBS_A_SITE)
            draft = make_site(_SEED, number, count, 0, _LONGEST_MINUTES)
            length = max(run.end for run in draft.runs) + _LATEST_NEWS_SECONDS + AFTERWARDS_SECONDS
            site = make_site(_SEED, number, count, round(now - length), _LONGEST_MINUTES)
            feed(store, site, play(site))
