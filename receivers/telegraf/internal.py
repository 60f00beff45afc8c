"""The `internal` source."""

from collections.abc import Iterator, Mapping
from typing import Any

from racktel.api import Readings, Source, SourceSettings

from .fields import Measured, declared, report


def _metrics_in(*counts: Mapping[str, int]) -> int:
    return sum(by_signal.get("metrics", 0) for by_signal in counts)


class InternalSource(Source[SourceSettings]):
    """The collector's own counts under Telegraf's names. They count points, not lines."""

    metrics = (
        *declared("internal_agent", "metrics_gathered metrics_written metrics_dropped"),
        *declared("internal_agent", "gather_errors write_errors"),
        *declared("internal_gather", "metrics_gathered errors", "input, version"),
        *declared("internal_write", "metrics_written metrics_dropped errors", "output, version"),
        *declared("internal_write", "buffer_size", "output, version"),
        *declared("internal_memstats", "sys_bytes"),
    )

    async def collect(self, readings: Readings) -> None:
        if status := self.context.status():
            report(readings, _measured(status))


def _measured(status: dict[str, Any]) -> Iterator[Measured]:
    names = (
        "metrics_gathered",
        "metrics_written",
        "metrics_dropped",
        "gather_errors",
        "write_errors",
    )
    agent, version = dict.fromkeys(names, 0), {"version": status["version"]}
    for one in status["components"]:
        errors = sum(one["errors"].values())
        if one["section"] == "receivers":
            fields = {"metrics_gathered": _metrics_in(one["items"].get("accepted", {}))}
            yield "internal_gather", fields | {"errors": errors}, {"input": one["id"], **version}
            fields["gather_errors"] = errors
        elif one["section"] == "exporters":
            fields = {"metrics_written": _metrics_in(one["items"].get("sent", {}))}
            fields["metrics_dropped"] = _metrics_in(*one["dropped"].values())
            waiting = sum(q["items"] for q in one["queues"] if q["signal"] == "metrics")
            own = fields | {"errors": errors, "buffer_size": waiting}
            yield "internal_write", own, {"output": one["id"], **version}
            fields["write_errors"] = errors
        else:
            continue
        for name, count in fields.items():
            agent[name] += count
    yield "internal_agent", agent, {}
    yield "internal_memstats", {"sys_bytes": status["memory_bytes"]}, {}
