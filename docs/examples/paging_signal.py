"""A signal: pages that a job's nodes had to fetch from disk."""

from racktel.api import Feed, Figure, JobSignal, average, counter, peak

PAGING = JobSignal(
    "paging",
    "Major page faults",
    "1/s",
    quantities=[counter("paging", Feed("node_vmstat_pgmajfault"))],
    figures=[
        Figure("avg_paging", "Major page faults", "1/s", average("paging")),
        Figure("max_paging", "Peak major page faults", "1/s", peak("paging")),
    ],
)
