"""Takes a batch through its pipelines' processors to their exporters."""

import asyncio
import time
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from racktel.component import Processor, Rejected, Sink
from racktel.component.stats import Stats
from racktel.engine.delivery.clocks import Clocks
from racktel.engine.delivery.losses import add_rejected, count_rejected, worse
from racktel.engine.delivery.queue import QueueFull, Receipt
from racktel.engine.delivery.sender import Sender
from racktel.errors import BadData, TryAgain, describe
from racktel.model.batch import Batch
from racktel.model.signal import Signal

_ROOM_POLL_SECONDS = 0.02


@dataclass
class Route:
    """A pipeline, or the rest of one after a processor."""

    processors: list[Processor[Any]]
    senders: list[Sender]
    sinks: list[Sink[Any]]

    def __post_init__(self) -> None:
        for sender in self.senders:
            has_company = len(self.senders) + len(self.sinks) > 1
            sender.gives_way = has_company and sender.exporter.gives_way and sender.queue.durable
        for processor in self.processors:
            if processor.max_batch_items:
                for sender in self.senders:
                    sender.limit_items(processor.max_batch_items, processor.id)

    def process(self, batch: Batch, told: list[Rejected] | None = None) -> Batch | None:
        """What processors want the sender to know is added to `told`."""
        for processor in self.processors:
            processor.stats.count("incoming", batch.signal, batch.items)
            try:
                result = processor.process(batch)
            except (BadData, TryAgain):
                raise
            except Exception as error:
                # The sender keeps its data, and the fault does not pass as the sender's.
                processor.log.debug("failed", exc_info=True)
                processor.stats.error("internal", describe(error))
                raise TryAgain(f"the processor `{processor.id}` failed", 5) from error
            if isinstance(processor.rejected, Rejected):
                if told is not None:
                    told.append(processor.rejected)
                processor.rejected = None
            if result is None or not result.items:
                return None
            batch = result
            processor.stats.count("outgoing", batch.signal, batch.items)
            processor.stats.show_taps(batch)
        for exporter in (*(sender.exporter for sender in self.senders), *self.sinks):
            exporter.stats.show_taps(batch)
        return batch

    def show_sinks(self, batch: Batch) -> Rejected | None:
        worst = None
        for sink in self.sinks:
            try:
                rejected = sink.consume(batch)
            except Exception as error:
                sink.log.debug("failed", exc_info=True)
                sink.stats.drop("internal", batch.signal, batch.items, describe(error))
            else:
                lost = rejected.items if rejected else 0
                sink.stats.count("sent", batch.signal, batch.items - lost)
                worst = worse(worst, rejected)
        return worst


@dataclass
class Router:
    """The outlet of one component."""

    routes: dict[Signal, list[Route]] = field(default_factory=dict)
    stats: Stats = field(init=False)
    clocks: Clocks = field(default_factory=Clocks)

    def accepts(self, signal: Signal) -> bool:
        return signal in self.routes

    def offer(self, batch: Batch) -> None:
        self.stats.count("accepted", batch.signal, batch.items)
        self.stats.show_taps(batch)
        for route in self.routes.get(batch.signal, ()) if batch.items else ():
            try:
                result = route.process(batch)
            except (BadData, TryAgain) as error:
                self.stats.drop("refused", batch.signal, batch.items, describe(error))
                continue
            if result:
                for sender in route.senders:
                    sender.offer(result)
                route.show_sinks(result)

    async def deliver(self, batch: Batch, timeout: float) -> Rejected | None:
        if not batch.items:
            return None
        self.stats.show_taps(batch)
        try:
            if not self.accepts(batch.signal):
                raise BadData(f"no pipeline here takes {batch.signal}")
            timely, mistimed = self.clocks.judge(batch, self.stats)
            rejected = await self._hand_over(timely, timeout) if timely.items else None
        except (BadData, TryAgain):
            self.stats.count("refused", batch.signal, batch.items)
            raise
        self.stats.count("accepted", batch.signal, timely.items)
        if mistimed and mistimed.items:  # only now, or a request that is sent again counts twice
            count_rejected(self.stats, batch, mistimed)
        return add_rejected(mistimed, rejected)

    async def _hand_over(self, batch: Batch, timeout: float) -> Rejected | None:
        deadline = time.monotonic() + timeout
        results: list[tuple[Route, Batch | None, list[Rejected]]] = []
        required: dict[Sender, list[Batch]] = {}
        for route in self.routes[batch.signal]:
            told: list[Rejected] = []
            result = route.process(batch, told)
            results.append((route, result, told))
            for sender in route.senders:
                if result and sender.required and (selected := sender.select(result)).items:
                    required.setdefault(sender, []).append(selected)
        while not _has_room(required, deadline):
            await asyncio.sleep(_ROOM_POLL_SECONDS)
        # Nothing awaits from here until all is queued, so the room that was checked is still there.
        worst = None
        for route, result, told in results:
            refused = None
            if result:
                for sender in route.senders:
                    if not sender.required:
                        sender.offer(result)
                refused = route.show_sinks(result)
            worst = worse(worst, reduce(add_rejected, told, refused))
        receipts = [sender.submit(one) for sender, batches in required.items() for one in batches]
        return worse(worst, await _outcome(receipts, deadline - time.monotonic()))


def _has_room(required: dict[Sender, list[Batch]], deadline: float) -> bool:
    """False if a full queue is worth waiting for. Otherwise it raises TryAgain."""
    for sender, batches in required.items():
        try:
            sender.check_room(batches)
        except QueueFull:
            if sender.blocks and time.monotonic() + _ROOM_POLL_SECONDS < deadline:
                return False
            raise
    return True


async def _outcome(receipts: list[Receipt], timeout: float) -> Rejected | None:
    """The worst result wins, and a retry outranks a rejection: another exporter still needs it."""
    rejected: Rejected | None = None
    bad: BadData | None = None
    try:
        async with asyncio.timeout(timeout):
            for receipt in receipts:
                try:
                    result = await receipt
                except BadData as error:
                    bad = error
                    continue
                rejected = worse(rejected, result)
    except TimeoutError:
        raise TryAgain("the data could not be made safe in time", 1) from None
    finally:
        for receipt in receipts:
            if not receipt.cancel() and not receipt.cancelled():
                receipt.exception()  # marks it as seen, or asyncio logs it
    if bad:
        raise bad
    return rejected
