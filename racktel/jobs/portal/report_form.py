"""From a query string to a report of totals."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC

from racktel.errors import BadData
from racktel.jobs.model import Rights
from racktel.jobs.periods import moment_named, zone_named
from racktel.jobs.portal.search import parse_search
from racktel.jobs.store import JobStore
from racktel.jobs.totals import Report, keys_in

_OWN = ("by", "order", "compare", "zone", "since", "until")


def report_for(store: JobStore, rights: Rights | None, query: Mapping[str, str]) -> Report:
    """It takes a search's terms, and `by`, `order`, `compare` and `zone`.

    Raises BadData or ConfigError.
    """
    own = {name: query.get(name, "").strip() for name in _OWN}
    zone, dates = zone_named(own["zone"]) or UTC, {}
    for name in "since", "until":
        try:
            dates[name] = moment_named(own[name], zone, name == "until") if own[name] else None
        except (ValueError, OverflowError):
            raise BadData(f"{name} must be a date such as 2026-01-31 or 2026-01.") from None
    terms = parse_search({name: text for name, text in query.items() if name not in _OWN}).filter
    return store.report(
        replace(terms, since=dates["since"], until=dates["until"], rights=rights),
        keys_in(own["by"] or "user"),
        order=own["order"],
        zone=zone,
        compare=own["compare"] not in ("", "0", "false"),
    )
