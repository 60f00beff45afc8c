"""Data that was not kept, and whose it was."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from racktel.component import Rejected
from racktel.component.senders import sender_of
from racktel.component.stats import Stats
from racktel.model.batch import Batch, Part


class Loss(NamedTuple):
    part: Part  # the very tuple that the batch holds
    reason: str
    items: int
    message: str
    blames_sender: bool = True


class Itemised(Rejected):
    """A partial success that knows whose items it lost, so that each sender hears of its own."""

    losses: Sequence[Loss]

    @staticmethod
    def of(losses: Sequence[Loss]) -> "Itemised | None":
        if not losses:
            return None
        result = Itemised(sum(loss.items for loss in losses), losses[-1].message)
        result.losses = losses
        return result


def add_rejected(first: Rejected | None, second: Rejected | None) -> Rejected | None:
    if not (first and second):
        return first or second
    if isinstance(first, Itemised) and isinstance(second, Itemised):
        return Itemised.of([*first.losses, *second.losses])
    message = second.message if second.items or not first.items else first.message
    return Rejected(first.items + second.items, message)


def worse(first: Rejected | None, second: Rejected | None) -> Rejected | None:
    """For two destinations of the same data, whose losses may be the same items."""
    return second if second and (first is None or second.items > first.items) else first


def shares_of(
    rejected: Rejected | None, batches: Sequence[Sequence[Batch]]
) -> list[Rejected | None]:
    """What to tell each of several senders whose batches went in one request."""
    if not isinstance(rejected, Itemised):
        return [Rejected(0, rejected.message) if rejected else None] * len(batches)
    by_part: dict[int, list[Loss]] = {}
    for loss in rejected.losses:
        by_part.setdefault(id(loss.part), []).append(loss)
    return [
        Itemised.of([loss for b in own for part in b.parts for loss in by_part.get(id(part), ())])
        for own in batches
    ]


def count_rejected(stats: Stats, batch: Batch, rejected: Rejected) -> None:
    if isinstance(rejected, Itemised):
        for loss in rejected.losses:
            resource = loss.part[0]
            origin = batch.origin or stats.peers.origin_of(resource)
            sender = sender_of(resource, origin) if loss.blames_sender else ""
            stats.drop(loss.reason, batch.signal, loss.items, loss.message, sender)
        return
    senders = _items_by_sender(batch, stats)
    only = next(iter(senders)) if len(senders) == 1 else ""  # OTLP does not say whose they were
    stats.drop("rejected", batch.signal, min(rejected.items, batch.items), rejected.message, only)


def count_dropped(stats: Stats, reason: str, batch: Batch, detail: str) -> None:
    """One line in the log, however many senders the batch holds."""
    senders = _items_by_sender(batch, stats)
    if len(senders) == 1:
        stats.drop(reason, batch.signal, batch.items, detail, *senders)
        return
    stats.drop(reason, batch.signal, batch.items, detail)
    for sender, items in senders.items():
        stats.losses.dropped(sender, reason, items, detail)


def _items_by_sender(batch: Batch, stats: Stats) -> Counter[str]:
    counts: Counter[str] = Counter()
    for resource, chunk in batch.parts:
        origin = batch.origin or stats.peers.origin_of(resource)
        is_known = origin or any(resource.author)
        counts[sender_of(resource, origin) if is_known else ""] += chunk.items
    return counts
