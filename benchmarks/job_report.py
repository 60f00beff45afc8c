"""A year's report of totals at a large site's size, with simulated jobs.

    python -m benchmarks.job_report [--jobs 1000000] [--db URL]

An empty store is filled first; one that has jobs is only timed.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from zoneinfo import ZoneInfo

from benchmarks.job_store import NOW, YEAR, measure, measure_import, write_accounting
from racktel.jobs.model import JobFilter, Rights
from racktel.jobs.store import JobStore
from racktel.jobs.totals import KEYS


def measure_reports(store: JobStore) -> None:
    year = partial(JobFilter, since=NOW - YEAR - 2 * 86400)
    report = partial(store.report, zone=ZoneInfo("America/Chicago"))
    total = report(year(), ()).total
    print(f"{total['jobs']:,} jobs, {total['core_hours']:,.0f} core hours")
    for by in *KEYS, "user,month", "account,queue", "finding,week", "queue,day":
        measure(f"a year by {by}", partial(report, year(), by.split(",")))
    measure("a year by month, compared", partial(report, year(), ["month"], compare=True))
    for what, wanted in (
        ("the last 30 days", JobFilter(since=NOW - 30 * 86400)),
        ("a year of the busiest user", year(rights=Rights("user1", 1001))),
        ("a year of a rare user", year(user="user900")),
        ("a year of a host", year(host="n2000")),
        ("a year of a finding", year(finding="failed")),
        ("a year of 4 nodes or more", year(ranges={"nodes": (4, None)})),
    ):
        measure(f"{what} by month", partial(report, wanted, ["month"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--db", default="")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        url, accounting = options.db or f"{folder}/jobs.db", Path(folder, "accounting")
        with JobStore(url) as store:
            if not store.search(limit=1).jobs:
                write_accounting(accounting, options.jobs)
                measure_import(f"{options.jobs:,} jobs", accounting, url)
            measure_reports(store)


if __name__ == "__main__":
    main()
