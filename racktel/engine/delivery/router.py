"""Takes a batch through its pipelines' processors to their exporters."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from racktel.component import Processor, Rejected, Sink
from racktel.component.stats import Stats
from racktel.engine.delivery.queue import Receipt
from racktel.engine.delivery.sender import Sender
from racktel.errors import BadData, TryAgain, describe
from racktel.model.batch import Batch
from racktel.model.signal import Signal


@dataclass
class Route:
    """A pipeline, or the rest of one after a processor."""

    processors: list[Processor[Any]]
    senders: list[Sender]
    sinks: list[Sink[Any]]

    def __post_init__(self) -> None:
        for processor in self.processors:
            if processor.max_batch_items:
                for sender in self.senders:
                    sender.limit_items(processor.max_batch_items, processor.id)

    def process(self, batch: Batch) -> Batch | None:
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
            if result is None or not result.items:
                return None
            batch = result
            processor.stats.count("outgoing", batch.signal, batch.items)
            processor.stats.show_taps(batch)
        for exporter in (*(sender.exporter for sender in self.senders), *self.sinks):
            exporter.stats.show_taps(batch)
        return batch

    def show_sinks(self, batch: Batch) -> None:
        for sink in self.sinks:
            try:
                sink.consume(batch)
            except Exception as error:
                sink.log.debug("failed", exc_info=True)
                sink.stats.drop("internal", batch.signal, batch.items, describe(error))
            else:
                sink.stats.count("sent", batch.signal, batch.items)


@dataclass
class Router:
    """The outlet of one component."""

    routes: dict[Signal, list[Route]] = field(default_factory=dict)
    stats: Stats = field(init=False)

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
                    sender.queue.offer(result)
                route.show_sinks(result)

    async def deliver(self, batch: Batch, timeout: float) -> Rejected | None:
        if not batch.items:
            return None
        self.stats.show_taps(batch)
        try:
            if not self.accepts(batch.signal):
                raise BadData(f"no pipeline here takes {batch.signal}")
            rejected = await _outcome(self._hand_over(batch), timeout)
        except (BadData, TryAgain):
            self.stats.count("refused", batch.signal, batch.items)
            raise
        self.stats.count("accepted", batch.signal, batch.items)
        return rejected

    def _hand_over(self, batch: Batch) -> list[Receipt]:
        """Nothing here awaits, so the room that was checked is still there when it is used."""
        results = list(self._processed(batch))
        required: dict[Sender, list[Batch]] = {}
        for route, result in results:
            for sender in route.senders:
                if sender.required:
                    required.setdefault(sender, []).append(result)
        for sender, batches in required.items():
            sender.check_room(batches)
        for route, result in results:
            for sender in route.senders:
                if not sender.required:
                    sender.queue.offer(result)
            route.show_sinks(result)
        return [sender.submit(one) for sender, batches in required.items() for one in batches]

    def _processed(self, batch: Batch) -> Iterator[tuple[Route, Batch]]:
        for route in self.routes[batch.signal]:
            if result := route.process(batch):
                yield route, result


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
                if result and (rejected is None or result.items > rejected.items):
                    rejected = result
    except TimeoutError:
        raise TryAgain("the data could not be made safe in time", 1) from None
    finally:
        for receipt in receipts:
            if not receipt.cancel() and not receipt.cancelled():
                receipt.exception()  # marks it as seen, or asyncio logs it
    if bad:
        raise bad
    return rejected
