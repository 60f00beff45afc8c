"""The centre's report: totals, their trends, and a table whose rows lead to their jobs."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from racktel.jobs.model import Rights
from racktel.jobs.portal import formats, trends
from racktel.jobs.portal.address import Pager
from racktel.jobs.portal.report_form import report_for
from racktel.jobs.portal.search import is_set, page_in
from racktel.jobs.portal.view import View
from racktel.jobs.reports.totals import as_csv
from racktel.jobs.store import JobStore
from racktel.jobs.totals import KEYS, PERIODS, Report, Row


class TotalsColumn(NamedTuple):
    figure: str
    title: str
    needs: str = ""  # it is left out unless some row has this figure
    unit: str = ""
    scale: float = 1

    def shown(self, row: Row, prefix: str = "") -> str:
        value = row.get(prefix + self.figure)
        if prefix + self.figure in _WASTE and not measured(row, self.figure, prefix):
            value = None
        return formats.amount(value and value * self.scale, self.unit)


_WASTE = {f"{when}wasted_{unit}_hours" for when in ("", "previous_") for unit in ("core", "gpu")}
_COLUMNS = (
    TotalsColumn("jobs", "Jobs"),
    TotalsColumn("failed_jobs", "Failed"),
    TotalsColumn("core_hours", "Core hours"),
    TotalsColumn("wasted_core_hours", "Wasted core hours"),
    TotalsColumn("unmeasured_core_hours", "Unmeasured core hours"),
    TotalsColumn("lost_core_hours", "Core hours lost to hardware", "lost_core_hours"),
    TotalsColumn("utilisation", "Utilisation", "available_core_hours", "%", 100),
    TotalsColumn("gpu_hours", "GPU hours", "gpu_hours"),
    TotalsColumn("wasted_gpu_hours", "Wasted GPU hours", "gpu_hours"),
    TotalsColumn("unmeasured_gpu_hours", "Unmeasured GPU hours", "unmeasured_gpu_hours"),
    TotalsColumn("gpu_utilisation", "GPU utilisation", "available_gpu_hours", "%", 100),
    TotalsColumn("energy_kwh", "Energy", "energy_kwh", "kWh"),
    TotalsColumn("mean_wait_hours", "Mean wait", "wait_hours", "s", 3600),
)


def measured(row: Row, waste: str, prefix: str = "") -> float:
    """The hours of which that figure of waste is a part."""
    given = waste.removeprefix("wasted_")
    return float((row.get(prefix + given) or 0) - (row.get(f"{prefix}unmeasured_{given}") or 0))


def columns_of(report: Report) -> list[TotalsColumn]:
    every = *report.rows, report.total
    return [one for one in _COLUMNS if not one.needs or any(row.get(one.needs) for row in every)]


def report_page(store: JobStore, rights: Rights | None, given: Mapping[str, str]) -> View:
    query = trends.with_dates(given)
    report = report_for(store, rights, query)
    period = next((key for key in report.by if key in PERIODS), trends.period_for(report))
    over_time = report
    if report.by != (period,):
        over_time = report_for(store, rights, query | {"by": period, "order": "", "compare": ""})
    in_time = [key for key in report.by if key in PERIODS]
    extra = {
        "dated": query,
        "date_choices": trends.date_choices(given),
        "keys": KEYS,
        "columns": columns_of(report),
        "measured": measured,
        "order": query.get("order") or next(iter(in_time), "-core_hours"),
        "compares": is_set(query, "compare"),
        "can_compare": bool(in_time) or report.since is not None,
        "pager": Pager(page_in(query), len(report.rows)),
        "jobs_link": partial(trends.jobs_link, query, report),
        "rights": rights,
    }
    plots = [*trends.trends(query, over_time)]
    return View("report.html", {"report": report}, extra, plots, {"table": partial(as_csv, report)})
