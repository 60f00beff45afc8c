"""A snapshot as Prometheus text, under the Collector's `otelcol_*` names."""

import re
from collections import Counter
from typing import Any

from racktel.engine.telemetry.problems import KINDS, failing_since, problems, problems_of
from racktel.model.signal import Signal

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_ITEMS = {Signal.METRICS: "metric_points", Signal.LOGS: "log_records", Signal.TRACES: "spans"}


class _Page:
    def __init__(self, counter_suffix: str) -> None:
        self._suffix = counter_suffix
        self._families: dict[str, tuple[str, str, dict[str, float]]] = {}

    def counter(self, name: str, about: str, value: float, /, **labels: str) -> None:
        self.add(f"otelcol_{name}{self._suffix}", "counter", about, value, labels)

    def gauge(self, name: str, about: str, value: float, /, **labels: str) -> None:
        self.add(f"otelcol_{name}", "gauge", about, value, labels)

    def add(self, name: str, kind: str, about: str, value: float, labels: dict[str, str]) -> None:
        """Values of the same series add up, as for a processor that is in two pipelines."""
        series = self._families.setdefault(name, (kind, about, {}))[2]
        text = ",".join(f'{key}="{_escaped(value)}"' for key, value in labels.items())
        series[text] = series.get(text, 0) + value

    def text(self) -> str:
        lines: list[str] = []
        for name, (kind, about, series) in self._families.items():
            lines += f"# HELP {name} {about}", f"# TYPE {name} {kind}"
            lines += (f"{name}{{{k}}} {v}" if k else f"{name} {v}" for k, v in series.items())
        return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def render(status: dict[str, Any], counter_suffix: str = "") -> str:
    page = _Page(counter_suffix)
    resource = {"service.name": "racktel", "service.version": status["version"]} | status[
        "resource"
    ]
    labels = {re.sub(r"^\d|\W", "_", k, flags=re.ASCII): v for k, v in resource.items() if k and v}
    page.add("target_info", "gauge", "This collector", 1, labels)
    page.counter("process_uptime", "Seconds since the start", status["time"] - status["started_at"])
    page.counter("process_cpu_seconds", "CPU time, user and system", status["cpu_seconds"])
    page.gauge("process_memory_rss", "Resident bytes", status["memory_bytes"])
    for result, key in ("success", "reloads"), ("failure", "failed_reloads"):
        page.counter("config_reloads", "Reloads", status[key], result=result)
    page.gauge(
        "config_last_reload_successful",
        "0 if the running configuration is not the one last read",
        int(not status["reload_error"]),
    )
    found = Counter(one.kind for one in problems(status))
    for kind in KINDS:
        page.gauge("problems", "Faults that make it degraded now", found[kind], problem=kind)
    memory = status["memory"]
    page.gauge("in_flight_bytes", "What unanswered requests cost", memory["in_flight_bytes"])
    if "limit_bytes" in memory:
        page.gauge("memory_limit_bytes", "The limit of `memory_limiter`", memory["limit_bytes"])
    for component in status["components"]:
        _component(page, component)
    return page.text()


def _component(page: _Page, component: dict[str, Any]) -> None:
    kind, items = component["section"].removesuffix("s"), component["items"]
    own = {kind: component["id"]}
    signals = {*component["signals"], *(signal for counts in items.values() for signal in counts)}
    for signal in sorted(signals):
        what = _ITEMS[signal]
        count = Counter({event: counts.get(signal, 0) for event, counts in items.items()})
        if kind == "receiver":
            page.counter(f"receiver_accepted_{what}", "Taken in", count["accepted"], **own)
            page.counter(
                f"receiver_refused_{what}", "Left with the sender", count["refused"], **own
            )
        elif kind == "processor":
            for event in "incoming", "outgoing":
                labels = own | {"otel_signal": signal}
                page.counter(f"processor_{event}_items", f"Items {event}", count[event], **labels)
        elif kind == "exporter":
            lost = {why: counts.get(signal, 0) for why, counts in component["dropped"].items()}
            unqueued = lost.get("queue_full", 0)
            failed = sum(lost.values()) - unqueued
            page.counter(f"exporter_sent_{what}", "Delivered", count["sent"], **own)
            page.counter(f"exporter_send_failed_{what}", "Given up on", failed, **own)
            page.counter(f"exporter_enqueue_failed_{what}", "Found no room", unqueued, **own)
    named = {"kind": kind, "component": component["id"]}
    for reason, counts in component["dropped"].items():
        for signal, number in counts.items():
            labels = named | {"data_type": signal, "reason": reason}
            page.counter("dropped_items", "Items dropped, by reason", number, **labels)
    for problem in dict.fromkeys(one.kind for one in problems_of(component)):
        page.gauge("component_problem", "Above 0 while it has that", 1, **named, problem=problem)
    for one in component["losses"]:
        for reason, number in one["dropped"].items():
            labels = named | {"sender": one["sender"], "reason": reason}
            page.counter("sender_losses", "Items lost, of those who lost most", number, **labels)
    for reason, number in component["errors"].items():
        page.counter("errors", "Errors, by reason", number, **named, reason=reason)
    for queue in component["queues"]:
        labels = own | {"data_type": queue["signal"]}
        _queue(page, queue, labels)
    for state in ("up", "failing", "absent") if "targets" in component else ():
        number = component["targets"][state]
        page.gauge("scraper_targets", "Polled targets, by state", number, **own, state=state)


def _queue(page: _Page, queue: dict[str, Any], labels: dict[str, str]) -> None:
    page.gauge("exporter_queue_size", "Bytes that wait to be sent", queue["bytes"], **labels)
    page.gauge(
        "exporter_queue_capacity", "The most bytes that may wait", queue["capacity_bytes"], **labels
    )
    page.gauge("exporter_queue_items", "Items that wait to be sent", queue["items"], **labels)
    page.gauge("exporter_dead_letters", "Rejected batches kept", queue["dead_letters"], **labels)
    for one in queue["endpoints"] if len(queue["endpoints"]) > 1 else ():
        up = int(one["state"] != "failing")
        page.gauge("exporter_endpoint_up", "0 if it fails", up, **labels, endpoint=one["endpoint"])
    page.gauge(
        "exporter_failing_since_seconds",
        "Unix time from which the destination has been failing; 0 while it works",
        failing_since(queue) or 0,
        **labels,
    )
