"""Nodes' verdicts as text, and the words by which people ask for some."""

from collections import Counter
from collections.abc import Iterator, Sequence

from racktel.errors import ConfigError
from racktel.jobs.nodes.model import NodeHealth, NodeVerdict
from racktel.jobs.reports.text import aligned


def verdicts_in(text: str) -> tuple[NodeVerdict, ...]:
    """They have commas between."""
    words = dict.fromkeys(text.lower().replace(",", " ").split())
    for word in words.keys() - set(NodeVerdict):
        raise ConfigError(f"`{word[:80]}` is not one of {', '.join(NodeVerdict)}")
    return tuple(map(NodeVerdict, words))


def counts(nodes: Sequence[NodeHealth]) -> dict[str, int]:
    found = Counter(node.verdict for node in nodes)
    return {verdict.value: found[verdict] for verdict in NodeVerdict}


def listing(nodes: Sequence[NodeHealth]) -> Iterator[str]:
    has_clusters = len({node.cluster for node in nodes} - {""}) > 1
    rows = [["HOST", "CLUSTER", "VERDICT", "JOBS", "EVIDENCE"]]
    for node in nodes:
        ids = ", ".join(job.id for job in node.examples)
        evidence = "[simulated] " * node.simulated + node.evidence + f" See {ids}." * bool(ids)
        rows.append([node.host, node.cluster, node.verdict, f"{node.jobs:,}", evidence])
    return aligned(rows if has_clusters else [[row[0], *row[2:]] for row in rows])
