"""From a query string to a report on the file systems."""

from collections.abc import Mapping
from dataclasses import replace

from racktel.errors import BadData
from racktel.jobs.file_systems import StorageReport
from racktel.jobs.model import Rights
from racktel.jobs.portal.search import parse_search
from racktel.jobs.store import JobStore

_OWN = ("file_system", "limit")


def storage_for(store: JobStore, rights: Rights | None, query: Mapping[str, str]) -> StorageReport:
    """It takes a search's terms, `file_system` and `limit`. Raises BadData or ConfigError."""
    name, limit = (query.get(key, "").strip() for key in _OWN)
    if limit and not (limit.isdecimal() and len(limit) < 9):
        raise BadData("limit must be a whole number.")
    terms = parse_search({key: text for key, text in query.items() if key not in _OWN}).filter
    return store.storage(replace(terms, rights=rights), name, limit=int(limit or 10))
