"""What a disk queue takes in: by its bound, its senders' shares, and what waits for the disk."""

from collections.abc import Sequence
from operator import gt

from racktel.component.stats import Stats
from racktel.engine.delivery.holdings import WHOLE, QueueHoldings, weigh
from racktel.engine.delivery.lane import Lane, Staged
from racktel.engine.delivery.lane_set import LaneSet
from racktel.engine.delivery.payloads import pack
from racktel.engine.delivery.queue import Receipt
from racktel.engine.delivery.records import Mark
from racktel.engine.delivery.shares import PolledShares, QueueFull, Room, SenderShares
from racktel.errors import TryAgain
from racktel.model.batch import Batch

MAX_STAGED_BYTES = 32 * 2**20  # in memory, of each kind of data, while the disk is slow or full


class QueueAdmission:
    """It stages each batch in its owners' names, and does no I/O."""

    def __init__(self, name: str, stats: Stats, sets: Sequence[LaneSet], bound: Mark) -> None:
        self._name = name
        self._acknowledged, self._polled = sets
        self._bound = bound
        self.shares, self._polled_shares = SenderShares(), PolledShares(stats)
        self._full = f"the queue of `{name}` is full"

    def check(self, batches: list[Batch]) -> None:
        """Raises QueueFull, or a plain TryAgain if the disk is only slow."""
        lanes = self._acknowledged
        if lanes.ordinary.staged_holdings or lanes.staged_memory > MAX_STAGED_BYTES:
            self._check_staging(batches)
        if not (held := lanes.held).batches:
            return  # or a batch above the bound could never pass
        new, taken = _extent(batches), self._taken(held, batches)
        if holdings := lanes.holdings:
            self.shares.check(batches, self._room(holdings, new, taken), self._full)
        if any(map(gt, taken.plus(new), self._bound)):
            raise QueueFull(self._full, 1)

    def _check_staging(self, batches: list[Batch]) -> None:
        lanes, slow = self._acknowledged, f"the disk under the queue of `{self._name}` is too slow"
        if (free := MAX_STAGED_BYTES - lanes.staged_memory) < 0:
            raise TryAgain(slow, 1)
        try:
            self.shares.check(batches, Room(lanes.ordinary.staged_holdings, 0, free), slow)
        except QueueFull:
            raise TryAgain(slow, 1) from None  # it passes, so nothing may be dropped for it

    def _taken(self, held: Mark, batches: list[Batch]) -> Mark:
        """With the polled data that does not give way, as most must or it would shut senders out.

        It keeps half of what the largest other sender leaves.
        """
        polled, kept = self._polled.held, 0.5
        if not polled.batches:
            return held
        if holdings := self._acknowledged.holdings:
            kept *= max(1 - holdings.largest_beside(self.shares.owners(batches)) / WHOLE, 0)
        floors = (min(own, int(most * kept)) for own, most in zip(polled, self._bound, strict=True))
        return held.plus(Mark(*floors))

    def _room(self, holdings: QueueHoldings, new: Mark, taken: Mark) -> Room:
        return Room(holdings, weigh(new, self._bound), WHOLE - weigh(taken, self._bound))

    def divide(self, batch: Batch) -> tuple[Batch, Batch]:
        """What there is room for, sender by sender, and the rest."""
        lanes = self._acknowledged
        room = self._room(lanes.holdings, _extent([batch]), self._taken(lanes.held, [batch]))
        kept, lost = self.shares.divide(batch, room)
        if kept.items and not any(
            map(gt, self._taken(lanes.held, [kept]).plus(_extent([kept])), self._bound)
        ):
            return kept, lost
        return batch.with_parts(()), batch

    def stage(self, lane: Lane, batch: Batch, note: str, receipt: Receipt | None) -> None:
        """For a sender's batch that has passed `check`."""
        lanes, payload = self._acknowledged, pack(batch, note)
        is_crowded = lanes.staged_memory > MAX_STAGED_BYTES // 16
        owners = self.shares.take(batch, is_crowded or not lanes.is_nearly_empty(payload))
        lane.stage(Staged(batch, payload, receipt, owners))

    def stage_moved(self, lane: Lane, batch: Batch, time_ns: int, receipt: Receipt | None) -> None:
        """For data that is in the queue already, and so needs no room."""
        payload = pack(batch, time_ns=time_ns)
        owners = self._polled_shares.owners(batch) if lane.polled else self.shares.owners([batch])
        lane.stage(Staged(batch, payload, receipt, owners))

    def stage_polled(self, lane: Lane, batch: Batch, note: str) -> None:
        """What is over its source's share is dropped, and counted."""
        lanes, payload = self._polled, pack(batch, note)
        if (owners := self._polled_shares.owners(batch)) and lanes.held.batches:
            room = self._room(lanes.holdings, payload.extent, self._acknowledged.held)
            if (kept := self._polled_shares.keep(batch, owners, room)) is not batch:
                if not kept.items:
                    return
                batch, payload, owners = kept, pack(kept, note), self._polled_shares.owners(kept)
        lane.stage(Staged(batch, payload, None, owners))


def _extent(batches: list[Batch]) -> Mark:
    """Before compression."""
    return Mark(sum(b.size for b in batches), len(batches), sum(b.items for b in batches))
