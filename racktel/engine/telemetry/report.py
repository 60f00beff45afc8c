"""A snapshot in words: the health verdict, and the page that `racktel status` prints."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from racktel.engine.telemetry.problems import (
    error_of,
    failing_endpoints,
    failing_queues,
    failing_since,
    name_of,
    problems,
    problems_of,
)

_MAIN_EVENT = {"receivers": "accepted", "processors": "outgoing", "exporters": "sent"}
_SENDERS_SHOWN = 5


def passed(component: dict[str, Any]) -> int:
    """The items that it has passed on."""
    return sum(component["items"].get(_MAIN_EVENT.get(component["section"]), {}).values())


def set_rates(status: dict[str, Any], earlier: dict[str, Any]) -> None:
    """Gives each component its `rate` since an earlier snapshot of the same process."""
    seconds = status["time"] - earlier["time"]
    if seconds > 0 and status["started_at"] == earlier["started_at"]:
        totals = {name_of(one): passed(one) for one in earlier["components"]}
        for one in status["components"]:
            one["rate"] = max(passed(one) - totals.get(name_of(one), 0), 0) / seconds


def health(status: dict[str, Any]) -> dict[str, Any]:
    """Ready means that a sender would be acknowledged now. A disk queue with room is enough."""
    failing = [
        {
            "exporter": component["id"],
            "signal": queue["signal"],
            "since": (since := failing_since(queue)) and _timestamp(since),
            "refusing": queue["refusing"],
            "endpoints": [
                {"endpoint": one["endpoint"], "since": _timestamp(one["failing_since"])}
                for one in failing_endpoints(queue)
            ],
            "error": error_of(queue, component),
        }
        for component in status["components"]
        for queue in failing_queues(component)
    ]
    running = status["state"] == "running"
    found = problems(status)
    verdict = "degraded" if found else "ok"
    refusing = status.get("memory", {}).get("refusing") or any(one["refusing"] for one in failing)
    return {
        "status": verdict if running else status["state"],
        "live": True,
        "ready": running and not refusing,
        "up_since": _timestamp(status["started_at"]),
        "failing": failing,
        "reload_error": status["reload_error"],
        "problems": [one._asdict() for one in found],
    }


def _timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _age(seconds: float) -> str:
    for unit, size in ("d", 86400), ("h", 3600), ("m", 60):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def _size(size: float) -> str:
    for unit in "B", "KiB", "MiB":
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def page(status: dict[str, Any], where: str) -> str:
    verdict = health(status)
    refusing = status["state"] == "running" and not verdict["ready"]
    lines = [
        f"{' '.join(status['configs']) or 'racktel'} on {status['host']} ({where}): "
        + verdict["status"]
        + (", refusing data" if refusing else ""),
        f"racktel {status['version']}, pid {status['pid']}, "
        f"up {_age(status['time'] - status['started_at'])}, {_size(status['memory_bytes'])}, "
        f"{status['cpu_seconds']:.1f}s of CPU",
        *(f"problem: {': '.join(filter(None, one[1:3]))}" for one in problems(status)),
        "",
    ]
    rows: list[tuple[str, ...]] = [
        ("COMPONENT", "ITEMS/S", "ITEMS", "REFUSED", "DROPPED", "ERRORS", "QUEUED", "STATE")
    ]
    notes: list[str] = []
    for section in *_MAIN_EVENT, "extensions":
        for component in (one for one in status["components"] if one["section"] == section):
            name = name_of(component)
            if section in _MAIN_EVENT:
                rows.append((name, *_cells(component)))
            notes += (f"{name}: {note}" for note in _notes(component, status["time"]))
    notes += (f"left out {name}: {why}" for name, why in status["left_out"].items())
    lines += _table(rows)
    if len(senders := _sender_rows(status)) > 1:
        lines += ["", *_table(senders)]
    lines += ["", *notes] if notes else []
    # Errors quote what peers sent, which must not steer the terminal.
    return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)


def _table(rows: list[tuple[str, ...]]) -> Iterator[str]:
    """The first and last columns are text, the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *numbers, state in rows:
        cells = map(str.rjust, numbers, widths[1:])
        yield "  ".join((name.ljust(widths[0]), *cells, state)).rstrip()


def _sender_rows(status: dict[str, Any]) -> list[tuple[str, ...]]:
    """The busiest senders, and those that lost data last."""
    rates: defaultdict[str, float] = defaultdict(float)
    losses: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
    for component in status["components"]:
        for one in component.get("busiest", ()):
            rates[one["sender"]] += one["rate"]
        for one in component.get("losses", ()):
            losses[one["sender"]].append(one)
    busiest = sorted(rates, key=lambda name: -rates[name])[:_SENDERS_SHOWN]
    latest = sorted(losses, key=lambda name: -max(one["last_at"] for one in losses[name]))
    rows: list[tuple[str, ...]] = [("SENDER", "ITEMS/S", "DROPPED", "REFUSALS", "WHY")]
    for name in dict.fromkeys(busiest + latest[:_SENDERS_SHOWN]):
        dropped, refused = (
            sum((Counter(one[key]) for one in losses[name]), Counter[str]())
            for key in ("dropped", "refused")
        )
        counts = (f"{one.total():,}" if one else "-" for one in (dropped, refused))
        rate = f"{rates[name]:,.1f}" if name in rates else "-"
        rows.append((name[:60], rate, *counts, ", ".join(sorted({*dropped, *refused}))))
    return rows


def _cells(component: dict[str, Any]) -> tuple[Any, ...]:
    queues, state = component["queues"], "ok"
    if any(map(failing_since, queues)):
        state = "failing"
    elif any(queue["refusing"] for queue in queues):
        state = "full"
    elif (targets := component.get("targets")) and targets["failing"]:
        polled = targets["failing"] + targets["up"]
        state = f"{targets['failing']} of {polled} failing" if polled > 1 else "failing"
    elif kinds := {one.kind for one in problems_of(component)}:
        state = "dropping" if kinds == {"dropping"} else "failing"
    elif component.get("skipped") or (targets and not targets["up"]):
        state = "skipped"
    counts = (
        sum(component["items"].get("refused", {}).values()),
        sum(sum(counts.values()) for counts in component["dropped"].values()),
        sum(component["errors"].values()),
    )
    return (
        f"{component.get('rate', 0):,.1f}",
        f"{passed(component):,}",
        *(f"{count:,}" if count else "-" for count in counts),
        _size(sum(queue["bytes"] for queue in queues)) if queues else "-",
        state,
    )


def _notes(component: dict[str, Any], now: float) -> Iterator[str]:
    for queue in component["queues"]:
        if since := queue["failing_since"]:
            yield (
                f"{queue['signal']} failing for {_age(now - since)}, since {_timestamp(since)}; "
                f"{queue['items']:,} items wait {'on disk' if queue['durable'] else 'in memory'} "
                f"({_size(queue['bytes'])} of {_size(queue['capacity_bytes'])})"
            )
        elif since := queue["rejecting_since"]:
            yield f"every batch of {queue['signal']} is rejected, since {_timestamp(since)}"
        if queue["disk_error"]:
            yield f"the {queue['signal']} queue cannot be written: {queue['disk_error']}"
        if letters := queue["dead_letters"]:
            yield f"{letters:,} rejected batches of {queue['signal']} are kept; see `racktel queue`"
    endpoints = component["queues"][0]["endpoints"] if component["queues"] else []
    for one in endpoints if len(endpoints) > 1 else ():
        since = one["failing_since"] and f" for {_age(now - one['failing_since'])}"
        yield f"{one['endpoint']} is {one['state']}{since or ''}"
    for reason, counts in component["dropped"].items():
        yield f"dropped {sum(counts.values()):,} ({reason})"
    if (siding := component.get("siding")) and siding["messages"]:
        age = f", the oldest for {_age(now - siding['oldest_at'])}" if siding["oldest_at"] else ""
        whose = f"; most are of {siding['most_of']}" if siding["most_of"] else ""
        size = f"{_size(siding['bytes'])} of {_size(siding['capacity_bytes'])}"
        yield f"{siding['messages']:,} messages wait in the siding ({size}){age}{whose}"
    if why := component.get("skipped"):
        yield f"skipped: {why}"
    targets = component.get("targets", {})
    for word, key in ("failing", "why_failing"), ("skipped", "why_absent"):
        for target, why in targets.get(key, {}).items():
            yield f"{word} {target}".rstrip() + f": {why}"
    last = component["last_error"]
    if last and not any(last.endswith(why) for why in targets.get("why_failing", {}).values()):
        yield f"last error, {_age(now - component['last_error_at'])} ago: {last}"
