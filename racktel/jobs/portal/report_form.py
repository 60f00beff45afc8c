"""From a query string to a report of totals."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC

from racktel.jobs.model import Rights
from racktel.jobs.periods import zone_named
from racktel.jobs.portal.search import parse_search
from racktel.jobs.store import JobStore
from racktel.jobs.totals import Report, keys_in

OWN_TERMS = ("by", "order", "compare", "zone")


def report_for(store: JobStore, rights: Rights | None, query: Mapping[str, str]) -> Report:
    """It takes a search's terms, and `by`, `order`, `compare` and `zone`.

    Raises BadData or ConfigError.
    """
    own = {name: query.get(name, "").strip() for name in OWN_TERMS}
    zone = zone_named(own["zone"]) or UTC
    terms = {name: text for name, text in query.items() if name not in OWN_TERMS}
    return store.report(
        replace(parse_search(terms, zone).filter, rights=rights),
        keys_in(own["by"] or "user"),
        order=own["order"],
        zone=zone,
        compare=own["compare"] not in ("", "0", "false"),
    )
