"""Who has the node: which jobs had company, and what share of the node each had."""

import math
from itertools import pairwise

from racktel.jobs.node.tracked import TrackedJob

_OVERLAP_SECONDS = 0.001


def occupants(jobs: list[TrackedJob]) -> list[TrackedJob]:
    """The active jobs. With none, a job between two steps still has the node."""
    waiting = [job for job in jobs if job.end is None and job.missed]
    return [job for job in jobs if job.is_active] or waiting


def mark_company(jobs: list[TrackedJob]) -> None:
    """The node's CPU time says nothing about a job that has had company."""
    present = {job.id for job in occupants(jobs)}
    reach = 0.0  # the latest end among the jobs that began earlier
    ordered = sorted(jobs, key=lambda job: job.start)
    for job, following in zip(ordered, [*ordered[1:], None], strict=False):
        end = (job.missed[0] if job.missed else job.end or math.inf) - _OVERLAP_SECONDS
        had_company = job.start < reach or bool(following and following.start < end)
        reach = max(reach, end)
        job.had_company |= had_company
        job.shared = bool(present - {job.id}) if job.end is None else job.had_company
        if had_company:
            job.node_cpu_start = job.node_cpu_mark = None


def add_node_time(jobs: list[TrackedJob], away: set[int], since: float, now: float) -> None:
    """Divides the time between two looks. `away` has the `id` of those that had no part in it."""
    spans = [
        (max(job.start, since), min(job.end or now, now), job)
        for job in jobs
        if id(job) not in away
    ]
    for first, last in pairwise(sorted({edge for span in spans for edge in span[:2]})):
        there = [job for start, end, job in spans if start <= first and last <= end]
        for job, share in zip(there, _shares(there), strict=True):
            job.node_time += share * (last - first)
            job.shared_time += (last - first) * (len(there) > 1)
    for job in jobs:
        job.share = 0.0
    present = occupants(jobs)
    for job, share in zip(present, _shares(present), strict=True):
        job.share = share


def _shares(jobs: list[TrackedJob]) -> list[float]:
    """By allocated CPUs; equal if any job's are unknown."""
    cpus = [job.cpus or 0 for job in jobs]
    weights = cpus if all(cpus) else [1] * len(jobs)
    total = sum(weights)
    return [weight / total for weight in weights]
