"""What the centre's report and a user's page share: their dates, their trends and their links."""

import time
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime, timedelta, tzinfo

import numpy as np

from racktel.jobs.periods import LAST_MOMENT, Calendar, moment_named, zone_named
from racktel.jobs.portal import address, formats
from racktel.jobs.portal.plots import Plot
from racktel.jobs.portal.report_form import OWN_TERMS
from racktel.jobs.totals import PERIODS, Report, Row

USUAL_DAYS = 30
_MOST_PERIODS = 400  # beyond, those without jobs are left out
_NOT_OF_A_LIST = dict.fromkeys((*OWN_TERMS, "page", "csv"))

_Figure = Callable[[Row], float | None]


def _days_ago(days: int) -> str:
    return (datetime.now(UTC).date() - timedelta(days=days)).isoformat()


def with_dates(query: Mapping[str, str]) -> dict[str, str]:
    """A page with no dates is of the last days, today among them."""
    given = address.tidied(query)
    has_dates = "since" in given or "until" in given
    return given if has_dates else given | {"since": _days_ago(USUAL_DAYS - 1)}


def date_choices(query: Mapping[str, str]) -> list[tuple[str, str, bool]]:
    """Each with its title, its link, and whether it is the one in force."""
    months = Calendar("month", UTC)
    this, last, first = (months.label(months.start(time.time(), n)) for n in (0, -1, -11))
    choices = {
        "7 days": (_days_ago(6), None),
        f"{USUAL_DAYS} days": (_days_ago(USUAL_DAYS - 1), None),
        "This month": (this, None),
        "Last month": (last, last),
        "12 months": (first, None),
        "All time": (None, _days_ago(0)),
    }
    chosen = tuple(with_dates(query).get(key) for key in ("since", "until"))
    return [
        (title, address.link(query, since=dates[0], until=dates[1], page=None), dates == chosen)
        for title, dates in choices.items()
    ]


def period_for(report: Report) -> str:
    """The one that gives a trend of the report's time a readable number of bars."""
    if report.since is None:
        return "month"
    days = (min(report.until or LAST_MOMENT, time.time()) - report.since) / 86400
    return "day" if days <= 62 else "week" if days <= 200 else "month"


def jobs_link(query: Mapping[str, str], report: Report, row: Row, **changes: str) -> str:
    """To the jobs that a row counts, from the front page."""
    terms: dict[str, str | None] = {}
    lacking = query.get("without", "").replace(",", " ").split()
    zone, since, until = zone_of(query), report.since, report.until
    for key in (key for key in report.by if key in row):
        if key not in PERIODS:
            terms[key] = row[key] or None
            lacking += [key] * (not row[key])
            continue
        first, last = (moment_named(row[key], zone, is_end) for is_end in (False, True))
        if since is None or first > since:
            since, terms["since"] = first, row[key]
        if until is None or last < until:
            until, terms["until"] = last, row[key]
    if zone is not UTC:  # a list's dates are
        for key, moment in ("since", since), ("until", until):
            terms[key] = formats.moment(moment, "%Y-%m-%dT%H:%M:%S") if moment else None
    without = ",".join(dict.fromkeys(lacking))
    return address.link(query, **{**_NOT_OF_A_LIST, **terms, "without": without, **changes})


def zone_of(query: Mapping[str, str]) -> tzinfo:
    return zone_named(query.get("zone")) or UTC


def trends(query: Mapping[str, str], report: Report) -> Iterator[Plot]:
    """From a report by one period."""
    if not report.rows:
        return
    period = report.by[0]
    rows = {row[period]: row for row in report.rows}
    labels = _every_period(period, zone_of(query), report)
    links = [jobs_link(query, report, {period: label}) for label in labels]

    def plot(id: str, title: str, unit: str, parts: dict[str, tuple[str, _Figure]]) -> Plot:
        """In a period without a row no job ran, but nothing is known of its utilisation."""
        absent = np.nan if unit == "%" else 0.0
        values = [
            [figure(rows[label]) if label in rows else absent for label in labels]
            for _, figure in parts.values()
        ]
        return Plot(
            id,
            f"{title} by {period}",
            unit,
            [*parts],
            np.array(values, np.float64),
            periods=labels,
            period_links=links,
            tones=[tone for tone, _ in parts.values()],
        )

    for unit, title in ("core", "Core hours"), ("gpu", "GPU hours"):
        if report.total[f"{unit}_hours"]:
            yield plot(f"{unit}-hours", title, "", _hours(unit))
    if any(row.get("utilisation") is not None for row in report.rows):
        yield plot("utilisation", "Utilisation", "%", {"Cores given out": ("c0", _utilisation)})
    others: dict[str, tuple[str, _Figure]] = {
        "Other jobs": ("c0", lambda row: row["jobs"] - row["failed_jobs"]),
        "Failed": ("critical", lambda row: row["failed_jobs"]),
    }
    yield plot("jobs", "Jobs", "", others)
    if report.total["energy_kwh"]:
        yield plot("energy", "Energy", "kWh", {"Energy": ("c0", lambda row: row["energy_kwh"])})


def _every_period(period: str, zone: tzinfo, report: Report) -> list[str]:
    calendar, labels = Calendar(period, zone), sorted(row[period] for row in report.rows)
    first, last = (moment_named(labels[place], zone, False) for place in (0, -1))
    if report.since is not None:
        first, last = max(report.since, 0), max(min(report.until or LAST_MOMENT, time.time()), last)
    every: list[str] = []
    while (start := calendar.start(first, len(every))) < last:
        every.append(calendar.label(start))
        if len(every) > _MOST_PERIODS:
            return labels
    return sorted({*every, *labels})


def _hours(unit: str) -> dict[str, tuple[str, _Figure]]:
    given, wasted, unmeasured = (f"{part}{unit}_hours" for part in ("", "wasted_", "unmeasured_"))
    return {
        "Used": ("c0", lambda row: max(row[given] - row[wasted] - row[unmeasured], 0)),
        "Wasted": ("c1", lambda row: row[wasted]),
        "Unmeasured": ("c7", lambda row: row[unmeasured]),
    }


def _utilisation(row: Row) -> float | None:
    return None if row["utilisation"] is None else 100 * float(row["utilisation"])
