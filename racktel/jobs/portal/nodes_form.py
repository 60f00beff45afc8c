"""From a query string to nodes' verdicts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from racktel.jobs.model import Rights
from racktel.jobs.nodes.model import NodeHealth
from racktel.jobs.portal.search import parse_search
from racktel.jobs.reports.events import event_filter
from racktel.jobs.reports.nodes import counts, verdicts_in
from racktel.jobs.store import JobStore


@dataclass(frozen=True)
class NodeList:
    nodes: list[NodeHealth]  # the worst first
    counts: dict[str, int]  # by verdict, whichever were asked for


def nodes_for(store: JobStore, rights: Rights | None, query: Mapping[str, str]) -> NodeList:
    """It takes `host`, `cluster`, `verdict`, `since` and `until`. Raises BadData or ConfigError."""
    terms = {name: query[name] for name in ("since", "until", "cluster") if name in query}
    verdicts = verdicts_in(query.get("verdict", ""))
    hosts = event_filter(host=query.get("host", "").strip()).hosts
    found = store.nodes(replace(parse_search(terms).filter, rights=rights), hosts=hosts)
    return NodeList(
        [one for one in found if not verdicts or one.verdict in verdicts], counts(found)
    )
