"""Holds a report's totals for each user against the simulator's books."""

from collections.abc import Iterator

from racktel.demo.cluster.world import model
from racktel.demo.cluster.world.books import Books
from racktel.demo.cluster.world.model import SimulatedRun, Site
from racktel.jobs.model import FAILURES, JobFilter
from racktel.jobs.store import JobStore
from racktel.jobs.totals import Row

Case = tuple[str, bool, str]  # the subject, whether it is right, and what was found

_SLACK_SECONDS = 2  # accounting's times are whole seconds, and hooks run a moment off them


def report_cases(store: JobStore, site: Site, books: Books, tolerance: float) -> Iterator[Case]:
    """Over all time, and up to a moment at which some jobs were running."""
    middle = sorted(run.start for run in site.runs)[len(site.runs) // 2] + 100
    rows, early_rows = (
        {row["user"]: row for row in store.report(JobFilter(until=until)).rows}
        for until in (None, middle)
    )
    for user in sorted({run.user for run in site.runs}):
        runs = [run for run in site.runs if run.user == user]
        was_watched = all(books.runs[run].was_watched for run in runs)
        # Without accounting, only a hook tells whose job it is.
        is_named = site.has_hooks and not any(
            all(task.loses_prolog for task in run.tasks) for run in runs
        )
        if not (site.has_accounting or (was_watched and is_named)):
            continue
        bounds = _bounds(site, books, runs, tolerance, was_watched)
        found = _with_sums(rows.get(user, {}))
        found["core_hours, cut"] = early_rows.get(user, {}).get("core_hours", 0)
        bounds["core_hours, cut"] = _given_until(site, runs, middle)
        for name, (low, high) in bounds.items():
            value = found.get(name)
            detail = f"{user} of job {runs[0].id}: {value}, not from {low:.5g} to {high:.5g}"
            yield name, value is not None and low <= value <= high, detail


def _with_sums(row: Row) -> Row:
    return row and row | {
        f"wasted or unmeasured {unit} hours": row[f"wasted_{unit}_hours"]
        + row[f"unmeasured_{unit}_hours"]
        for unit in ("core", "gpu")
    }


def _bounds(
    site: Site, books: Books, runs: list[SimulatedRun], tolerance: float, was_watched: bool
) -> dict[str, tuple[float, float]]:
    """No more is called wasted than was; and all that was is called wasted or unmeasured."""
    bounds: dict[str, tuple[float, float]] = {"jobs": (len(runs), len(runs))}
    units = [("core", [run.cpus for run in runs], slice(model.CPU, model.CPU + 1))]
    units += [("gpu", [run.gpus for run in runs], slice(model.GPU, None))]
    for unit, counts, columns in units:
        given = used = slack = 0.0
        for run, count in zip(runs, counts, strict=True):
            given += count * len(run.tasks) * books.runs[run].seconds / 3600
            used += float(books.runs[run].totals[columns].sum()) / 3600
            slack += count * len(run.tasks) * _slack(site, run) / 3600
        bounds[f"{unit}_hours"] = given - slack, given + slack
        slack += tolerance * given
        if unit == "gpu":
            slack += sum(_sampling_error(site, run) for run in runs if run.gpus) / 3600
        bounds[f"wasted_{unit}_hours"] = 0, given - used + slack
        bounds[f"wasted or unmeasured {unit} hours"] = given - used - slack, given + slack
    if was_watched and not site.has_bmcs:
        kwh = sum(books.runs[run].joules for run in runs) / 3.6e6
        bounds["energy_kwh"] = kwh * (1 - tolerance), kwh * (1 + tolerance)
    if site.has_accounting:
        failed = sum(run.state in FAILURES for run in runs)
        waited = sum(run.start - run.submit for run in runs) / 3600
        bounds["failed_jobs"] = failed, failed
        bounds["wait_hours"] = waited - len(runs) / 3600, waited + len(runs) / 3600
    return bounds


def _sampling_error(site: Site, run: SimulatedRun) -> float:
    """In GPU seconds. A GPU gives only its use of the moment, so much depends on when polls fall.

    This is what their worst timing costs, and at least one poll.
    """
    step, worst = site.interval // model.SLOT, 0.0
    for task in run.tasks:
        use = task.rates[:, model.GPU :].sum(axis=1)
        errors = (abs(use[first::step].mean() - use.mean()) for first in range(min(step, len(use))))
        worst += max(float(max(errors)) * len(use) * model.SLOT, run.gpus * site.interval)
    return worst


def _given_until(site: Site, runs: list[SimulatedRun], moment: float) -> tuple[float, float]:
    given = slack = 0.0
    for run in runs:
        cores = run.cpus * len(run.tasks) / 3600
        given += cores * sum(max(min(end, moment) - start, 0) for start, end in run.active)
        slack += cores * _slack(site, run)
        if run.start < moment < run.end:  # the store knows how long it was suspended, not when
            slack += cores * (run.end - run.start - sum(end - start for start, end in run.active))
    return given - slack, given + slack


def _slack(site: Site, run: SimulatedRun) -> float:
    """With no accounting, times are the nodes' own, and a suspension is seen at polls."""
    if site.has_accounting:
        return _SLACK_SECONDS
    skew = max(abs(task.node.skew) for task in run.tasks)
    return _SLACK_SECONDS + 2 * skew + 2 * site.interval * bool(run.suspended)
