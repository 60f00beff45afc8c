"""Who sent something, and a bounded account of what each sender has sent and lost."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from racktel.caching import BoundedCache
from racktel.model.batch import Batch
from racktel.model.resource import Resource

OTHERS = "(others)"
TARGET = "racktel.target"  # in a batch's origin: the other party that was polled for it
DEFAULT_HOST = "racktel.default_host"  # likewise: what a processor will call a nameless host
_LOCAL = "(local)"
_NAME_LENGTH = 200
_KEPT = 512  # senders in a table; it is cut back to this many when it has twice as many
_RATE_SECONDS = 30


def sender_of(resource: Resource, origin: Mapping[str, str] | None = None) -> str:
    """`host`, or `host/job` or `host/service`. With no `host.name`, now or later in its
    pipeline, the peer stands for it. A scraped page goes by its own address.
    """
    if origin and TARGET in origin:
        return origin[TARGET]
    host, part = resource.author
    name = host or (origin or {}).get(DEFAULT_HOST) or peer_of(origin or {})
    return f"{name}/{part}" if part else name


def holder_of(resource: Resource, origin: Mapping[str, str]) -> tuple[str, str]:
    """Whose share it counts against: a host, and a job, a service or a scraped page on it."""
    host, part = resource.author
    return host or peer_of(origin), origin.get(TARGET, part)


def peer_of(origin: Mapping[str, str]) -> str:
    """The other end of the connection, for data that is not yet decoded."""
    return origin.get("client.address") or _LOCAL


def source_of_polled(origin: Mapping[str, str]) -> str:
    """The peer or the target that data with no waiting sender is from. Empty for our own."""
    return origin.get("client.address") or origin.get(TARGET, "")


def printable(text: str, length: int = _NAME_LENGTH) -> str:
    """What peers sent must not forge log lines or steer a terminal."""
    text = text[:length]
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


class SenderPeers:
    """Where senders with no `host.name` were. A queue keeps their data but not their address."""

    def __init__(self) -> None:
        self._peers: BoundedCache[str, str] = BoundedCache(2 * _KEPT, idle_seconds=math.inf)

    def note(self, batch: Batch) -> None:
        peer = batch.origin.get("client.address", "")
        for resource, _ in batch.parts:
            host, part = resource.author
            if not host and (known := self._peers.get(part)) != peer:
                self._peers.put(part, peer if known is None else "")

    def origin_of(self, resource: Resource) -> Mapping[str, str]:
        """Empty if several peers use its name, since the wrong one must not be blamed."""
        peer = self._peers.get(resource.author[1])
        return {"client.address": peer} if peer else {}


@dataclass(slots=True)
class _Losses:
    dropped: Counter[str] = field(default_factory=Counter)  # items, by reason
    refused: Counter[str] = field(default_factory=Counter)  # requests, by reason
    last_at: float = 0.0
    last_error: str = ""

    def weight(self) -> int:
        return self.dropped.total() + self.refused.total()


class SenderLosses:
    """Drops and refusals by sender. Those who lost least end up in OTHERS, so totals stay true."""

    def __init__(self) -> None:
        self._senders: dict[str, _Losses] = {}

    def dropped(self, sender: str, reason: str, items: int, detail: str) -> None:
        self._of(sender, detail).dropped[reason] += items

    def refused(self, sender: str, reason: str, detail: str) -> None:
        self._of(sender, detail).refused[reason] += 1

    def _of(self, sender: str, detail: str) -> _Losses:
        name = printable(sender)
        if name not in self._senders:
            if len(self._senders) >= 2 * _KEPT:
                self._forget_least()
            self._senders[name] = _Losses()
        losses = self._senders[name]
        losses.last_at, losses.last_error = time.time(), printable(detail, 300)
        return losses

    def _forget_least(self) -> None:
        others = self._senders.pop(OTHERS, _Losses())
        for name in sorted(self._senders, key=lambda n: -self._senders[n].weight())[_KEPT:]:
            losses = self._senders.pop(name)
            others.dropped.update(losses.dropped)
            others.refused.update(losses.refused)
            others.last_at = max(others.last_at, losses.last_at)
        self._senders[OTHERS] = others

    def worst(self, most: int) -> list[dict[str, Any]]:
        """Those who lost most, and those who lost last: an old fault must not hide a new one."""
        senders = self._senders
        heaviest = sorted(senders, key=lambda name: -senders[name].weight())
        latest = sorted(heaviest[most // 2 :], key=lambda name: -senders[name].last_at)
        return [
            {
                "sender": name,
                "dropped": dict(senders[name].dropped),
                "refused": dict(senders[name].refused),
                "last_at": senders[name].last_at,
                "last_error": senders[name].last_error,
            }
            for name in heaviest[: most // 2] + latest[: most - most // 2]
        ]


class SenderRates:
    """Items a second from the busiest senders, over the last 30 to 60 seconds."""

    def __init__(self) -> None:
        self._earlier: Counter[str] = Counter()
        self._current: Counter[str] = Counter()
        self._earlier_since = self._current_since = time.monotonic()

    def add_batch(self, batch: Batch) -> None:
        self._turn()
        counts, named, sender = self._current, None, ""
        for resource, chunk in batch.parts:
            if resource is not named:
                named, sender = resource, sender_of(resource, batch.origin)
            counts[sender] = counts.get(sender, 0) + chunk.items
        if len(counts) > 2 * _KEPT:
            self._current = Counter(dict(counts.most_common(_KEPT)))

    def _turn(self) -> float:
        now = time.monotonic()
        if (age := now - self._current_since) >= _RATE_SECONDS:
            is_stale = age >= 2 * _RATE_SECONDS
            self._earlier = Counter() if is_stale else self._current
            self._earlier_since = now - _RATE_SECONDS if is_stale else self._current_since
            self._current, self._current_since = Counter(), now
        return now

    def busiest(self, most: int) -> list[dict[str, Any]]:
        seconds = max(self._turn() - self._earlier_since, 1)
        counts = (self._earlier + self._current).most_common(most)
        return [{"sender": printable(name), "rate": items / seconds} for name, items in counts]
