"""The state of a running collector as plain data, behind /status, /metrics and the probes."""

import os
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from racktel import __version__
from racktel.component.budget import BUDGET
from racktel.engine.delivery.sender import Sender
from racktel.engine.graph import Graph, Member, Place
from racktel.engine.polling.source import Source
from racktel.errors import TryAgain
from racktel.model.batch import Batch, Encoded
from racktel.model.resource import Resource, local_host_name
from racktel.model.signal import Signal

FORMAT = 1
_TARGETS_NAMED = 10
_SENDERS_NAMED = 20


@dataclass
class Life:
    state: str = "starting"  # then running, then stopping
    started_at: float = field(default_factory=time.time)
    configs: tuple[str, ...] = ()
    reloads: int = 0
    failed_reloads: int = 0
    reload_error: str = ""  # of the last one


def snapshot(graph: Graph, life: Life) -> dict[str, Any]:
    with open("/proc/self/statm") as file:
        resident_pages = int(file.read().split()[1])
    return {
        "format": FORMAT,
        "version": __version__,
        "host": local_host_name(),
        "pid": os.getpid(),
        "time": time.time(),
        **vars(life),
        "cpu_seconds": time.process_time(),
        "memory_bytes": resident_pages * os.sysconf("SC_PAGE_SIZE"),
        "memory": BUDGET.status(),
        "resource": graph.config.service.telemetry.resource,
        "left_out": graph.config.left_out,
        "components": [_component(place, member) for place, member in graph.members.items()],
    }


def _component(place: Place, member: Member) -> dict[str, Any]:
    stats = member.component.stats
    found = {
        **place._asdict(),
        "signals": sorted({*member.gate.routes, *member.senders}),
        "items": _nested(stats.items),
        "dropped": _nested(stats.dropped),
        "errors": dict(stats.errors),
        "last_error": stats.last_error,
        "last_error_at": stats.last_error_at or None,
        "failing": stats.failing,
        "skipped": stats.skipped,
        "losing": stats.recent_losses(),
        "busiest": stats.rates.busiest(_SENDERS_NAMED),
        "losses": stats.losses.worst(_SENDERS_NAMED),
        "queues": [_queue(sender) for sender in member.senders.values()],
    }
    if stats.siding:
        found["siding"] = stats.siding()
    if isinstance(member.component, Source):
        found["targets"] = targets(member.component)
    return found


def _nested(counts: Counter[tuple[str, Signal]]) -> dict[str, dict[str, int]]:
    nested: dict[str, dict[str, int]] = {}
    for (word, signal), count in counts.items():
        nested.setdefault(word, {})[signal] = int(count)
    return nested


def _queue(sender: Sender) -> dict[str, Any]:
    return {"signal": sender.signal, **sender.status(), "refusing": _refuses(sender)}


def _refuses(sender: Sender) -> bool:
    """Whether a batch of ordinary size would be turned away because of this exporter."""
    queue = sender.queue
    if not sender.required or sender.dispatcher.has_stopped:  # in a reload, senders wait
        return False
    if queue.disk_error or (sender.dispatcher.is_known_to_fail and not queue.durable):
        return True
    probe = Encoded(b"", 1)
    # Senders reach their shares a little before the queue is at its bound.
    probe.size = max(min(queue.capacity_bytes // 16, 2**16), queue.capacity_bytes // 32)
    try:
        sender.check_room([Batch(sender.signal, [(Resource.of({}), probe)])])
    except TryAgain:
        return True
    return False


def targets(source: Source[Any]) -> dict[str, Any]:
    """How many answer, fail or are not there, with the reasons of the first few."""
    pollers = list(source.pollers.values())
    worst_first = sorted((p for p in pollers if p.error), key=lambda p: not p.keeps_failing)
    failing = [(p.target.name, p.error) for p in worst_first]
    absent = [(p.target.name, p.absent) for p in pollers if p.absent]
    return {
        "up": len(pollers) - len(failing) - len(absent),
        "failing": len(failing),
        "keep_failing": sum(p.keeps_failing for p in worst_first),
        "absent": len(absent),
        "why_failing": dict(failing[:_TARGETS_NAMED]),
        "why_absent": dict(absent[:_TARGETS_NAMED]),
    }
