"""Sends entries once, finds those that the destination rejects, and settles each of them."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from racktel.component import Rejected
from racktel.engine.delivery.disk_queue import DiskQueue
from racktel.engine.delivery.exporter import Exporter
from racktel.engine.delivery.halving import halves_by_sender, halves_by_size, split_off_loop
from racktel.engine.delivery.line_choice import SIDE_LINES
from racktel.engine.delivery.losses import add_rejected, count_dropped, shares_of
from racktel.engine.delivery.planning import Plan
from racktel.engine.delivery.queue import Entry, MemoryQueue
from racktel.engine.delivery.recall import Recall
from racktel.errors import BadData, TooLarge, TryAgain, describe
from racktel.model.batch import Batch, Part

_REJECTIONS_IN_A_ROW = 3  # from here on the destination is at fault, more likely than the data
# Of one batch, in search of the sender at fault or of a size that fits. While the destination
# rejects everything there are fewer, but enough to save the neighbours of one bad sender.
_MOST_HALVINGS, _MOST_HALVINGS_IF_REJECTING = 32, 8
_SMALL_BYTES = 2**14  # if so little is too large, it is not for its size


class RequestLimits(NamedTuple):
    bytes: int
    items: int  # 0 for any number
    recall: Recall | None


@dataclass(eq=False, slots=True)
class _Share(Entry):
    """The parts of an entry that travel in one request."""

    whole: Entry = field(kw_only=True)
    is_done: bool = False


class Attempts:
    def __init__(self, exporter: Exporter[Any], queue: DiskQueue | MemoryQueue) -> None:
        self._stats = exporter.stats
        self._endpoints = exporter.all_endpoints
        self._queue = queue
        self._rejections, self._first_rejection = 0, 0.0  # since it last took a batch

    @property
    def rejecting_since(self) -> float | None:
        return self._first_rejection if self._rejections >= _REJECTIONS_IN_A_ROW else None

    def requests_of(self, plan: Plan) -> list[list[Entry]]:
        """An entry that goes whole in one request stands for itself. Call `land` for each."""
        counts = Counter(entry for request in plan.requests for entry in request)
        divided = {e for e, count in counts.items() if count > 1 or e.shares or e in plan.left}
        for entry in divided:
            entry.shares, entry.left = entry.shares + counts[entry], plan.left.get(entry, [])
        for entry in counts:
            entry.sending = True

        def share(entry: Entry, parts: list[Part]) -> Entry:
            if entry not in divided:
                return entry
            return _Share(entry.batch.with_parts(parts), None, whole=entry)

        return [[share(*pair) for pair in request.items()] for request in plan.requests]

    def land(self, entries: list[Entry]) -> list[Entry]:
        """Call when a request is over. Returns the queue's entries that are not in another."""
        landed = []
        for entry in entries:
            if isinstance(entry, _Share):
                share, entry = entry, entry.whole
                entry.shares -= 1
                entry.rejected = add_rejected(entry.rejected, share.rejected)
                if not share.is_done:
                    entry.left = share.refused + share.unsent_parts + entry.left
                    entry.failing_since = entry.failing_since or time.monotonic()
                if entry.shares:
                    continue
                entry.pieces, entry.left = [entry.batch.with_parts(entry.left)], []
                if not entry.pieces[0].parts:
                    self._finish(entry)
            entry.sending = False
            landed.append(entry)
        return landed

    async def move_aside(self, plan: Plan, line: int) -> None:
        """The plan's one request goes to that side line. Raises TryAgain if the disk fails."""
        assert isinstance(self._queue, DiskQueue)
        [request] = self.requests_of(plan)
        try:
            await self._queue.copy_aside(
                line, ((source_of(e), Batch.join(e.unsent)) for e in request)
            )
            for entry in request:
                self._finish(entry)
        finally:
            self.land(request)

    async def send(self, entries: list[Entry], limits: RequestLimits) -> Exception | None:
        """Returns the failure, if there is one to retry after."""
        if len(entries) <= 1:
            return await self._send_alone(entries[0], limits) if entries else None
        merged = Batch.join([piece for entry in entries for piece in entry.unsent])
        again = any(map(self._may_have_arrived, entries))
        rejected, error, unsent = await self._endpoints.send(merged, again, limits.recall)
        if unsent is None or unsent.items < merged.items:
            entries = self._settle_all_but(entries, unsent, rejected)
        if not isinstance(error, BadData):
            return error
        # One bad batch must not take along those that were merged with it.
        middle = len(entries) // 2
        failure = await self.send(entries[:middle], limits)
        return failure or await self.send(entries[middle:], limits)

    def _may_have_arrived(self, entry: Entry) -> bool:
        entry = source_of(entry)
        return entry.is_inherited or entry.failing_since is not None or entry.line in SIDE_LINES

    def _settle_all_but(
        self, entries: list[Entry], unsent: Batch | None, rejected: Rejected | None
    ) -> list[Entry]:
        """Spread over endpoints, a request can arrive in part. Returns the entries not yet done."""
        self._rejections = 0
        if rejected:
            told = shares_of(rejected, [entry.unsent for entry in entries])
            for entry, own in zip(entries, told, strict=True):
                entry.rejected = add_rejected(entry.rejected, own)
        left = {id(part) for part in unsent.parts} if unsent else ()
        unfinished = []
        for entry in entries:
            if parts := left and [part for part in entry.unsent_parts if id(part) in left]:
                entry.pieces = [entry.batch.with_parts(parts)]
                unfinished.append(entry)
            else:
                self._finish(entry)
        return unfinished

    async def _send_alone(self, entry: Entry, limits: RequestLimits) -> Exception | None:
        entry.pieces = [
            one
            for batch in entry.unsent
            for one in await split_off_loop(batch, limits.bytes, limits.items)
        ]
        failure, why = await self._send_pieces(entry, limits.recall)
        if why:
            lost = entry.batch.with_parts(entry.refused)
            await self._queue.bury(lost, describe(why))
            entry.refused = []
            count_dropped(self._stats, "rejected", lost, describe(why))
            entry.rejected = add_rejected(entry.rejected, Rejected(lost.items, describe(why)))
            if lost.items == entry.batch.items:
                if not self._rejections:
                    self._first_rejection = time.time()
                self._rejections += 1
                self._finish(entry, why)
                return None
        if not failure:
            self._rejections = 0
            self._finish(entry)
        return failure

    async def _send_pieces(
        self, entry: Entry, recall: Recall | None
    ) -> tuple[Exception | None, BadData | None]:
        """The failure that stopped it, and why any parts were refused before that."""
        halvings = _MOST_HALVINGS if self.rejecting_since is None else _MOST_HALVINGS_IF_REJECTING
        size_matters, again = True, self._may_have_arrived(entry)
        why = None
        while entry.pieces:
            rejected, error, unsent = await self._endpoints.send(entry.pieces[0], again, recall)
            entry.rejected = add_rejected(entry.rejected, rejected)
            if unsent:
                entry.pieces[0] = unsent
                if not isinstance(error, BadData):
                    return error, why
                halves = halves_by_sender(unsent) if halvings else []
                if halvings and not halves and isinstance(error, TooLarge) and unsent.items > 1:
                    size_matters &= unsent.size > _SMALL_BYTES
                    halves = await halves_by_size(unsent) if size_matters else []
                if halves:
                    entry.pieces[:1], halvings = halves, halvings - 1
                    continue
                entry.refused += unsent.parts
                why = error
            del entry.pieces[0]
        return None, why

    def _finish(self, entry: Entry, error: BadData | TryAgain | None = None) -> None:
        if isinstance(entry, _Share):
            entry.is_done = True
            return
        self._queue.remove(entry)
        if entry.receipt and not entry.receipt.done():
            if error:
                entry.receipt.set_exception(error)
            else:
                entry.receipt.set_result(entry.rejected)

    def give_up(self, entry: Entry, reason: str, error: TryAgain) -> None:
        """A sender that still waits keeps its data; any other is counted as lost."""
        self._finish(entry, error)
        if not entry.receipt:
            count_dropped(self._stats, reason, Batch.join(entry.unsent), describe(error))


def source_of(entry: Entry) -> Entry:
    """The queue's own entry."""
    return entry.whole if isinstance(entry, _Share) else entry
