"""What is wrong with a collector now, from its snapshot. Any of these makes it degraded."""

from collections.abc import Iterator
from typing import Any, NamedTuple

KINDS = ("source", "destination", "reload", "dropping", "memory")
_LONGEST_ANSWER = 10  # seconds


class Problem(NamedTuple):
    kind: str
    component: str
    cause: str
    sender: str = ""


def failing_since(queue: dict[str, Any]) -> float | None:
    """Since when its destination has taken nothing, by not answering or by rejecting all."""
    since: float | None = queue["failing_since"] or queue["rejecting_since"]
    return since


def failing_endpoints(queue: dict[str, Any]) -> list[dict[str, Any]]:
    return [one for one in queue["endpoints"] if one["failing_since"]]


def failing_queues(component: dict[str, Any]) -> list[dict[str, Any]]:
    """All signals share the endpoints, so one that has not failed itself only repeats another."""
    queues = component["queues"]
    own = [queue for queue in queues if failing_since(queue) or queue["refusing"]]
    return own or [
        one for one in queues[:1] if len(one["endpoints"]) > 1 and failing_endpoints(one)
    ]


def error_of(queue: dict[str, Any], component: dict[str, Any]) -> str:
    endpoints = () if failing_since(queue) or queue["refusing"] else failing_endpoints(queue)
    of_endpoints = "; ".join(one["last_error"] for one in endpoints)
    why: str = queue["disk_error"] or queue.get("last_error") or of_endpoints
    return why or component["last_error"]


def name_of(component: dict[str, Any]) -> str:
    name = f"{component['section'][:-1]} {component['id']}"
    return f"{name} ({component['pipeline']})" if component["pipeline"] else name


def problems(status: dict[str, Any]) -> list[Problem]:
    """An earlier release's snapshot lacks some keys."""
    found = [one for component in status["components"] for one in problems_of(component)]
    if status["reload_error"]:
        cause = f"the last reload failed, so the old file runs: {status['reload_error']}"
        found.append(Problem("reload", "", cause))
    if shortage := status.get("memory", {}).get("shortage"):
        found.append(Problem("memory", "", shortage))
    return found


def problems_of(component: dict[str, Any]) -> Iterator[Problem]:
    name, targets = name_of(component), component.get("targets", {})
    if count := targets.get("keep_failing"):
        target, why = next(iter(targets["why_failing"].items()))
        more = f" (and {count - 1:,} more)" if count > 1 else ""
        yield Problem("source", name, f"{target}: {why}{more}".removeprefix(": "))
    if why := component.get("failing"):
        yield Problem("destination" if component["section"] == "exporters" else "source", name, why)
    for queue in failing_queues(component):
        why = error_of(queue, component) or "its queue is full"
        yield Problem("destination", name, f"{queue['signal']}: {why}")
    for queue in component["queues"]:
        is_explained = failing_since(queue) or queue.get("kept_apart")
        if (seconds := queue.get("unanswered_seconds", 0)) > _LONGEST_ANSWER and not is_explained:
            why = f"a request has had no answer for {seconds:.0f}s"
            yield Problem("destination", name, f"{queue['signal']}: {why}")
        for sender in queue.get("kept_apart", ()):
            why = f"the destination fails or is slow for {sender}, whose data is sent apart"
            yield Problem("destination", name, f"{queue['signal']}: {why}", sender)
        if sender := queue.get("over_share"):
            why = f"{sender} is over its share of the queue, and is told to retry"
            yield Problem("destination", name, f"{queue['signal']}: {why}", sender)
    if (siding := component.get("siding")) and siding["is_full"]:
        why = "its siding is full, so senders may wait in the broker's line"
        yield Problem("source", name, why, siding["most_of"])
    for loss in component.get("losing", ()):
        yield Problem("dropping", name, loss["cause"], loss["sender"])
