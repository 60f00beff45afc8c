"""Takes a batch through its pipelines' processors to their exporters."""

import asyncio
import time
from dataclasses import dataclass, field
from functools import reduce
from operator import attrgetter
from typing import Any

from racktel.component import Component, Processor, Rejected, Sink
from racktel.component.budget import TRIFLE, Claim, current_claim
from racktel.component.deadlines import Deadline
from racktel.component.senders import DEFAULT_HOST, TARGET, peer_of, sender_of, source_of_polled
from racktel.component.slicing import Needs, Slices, sliced
from racktel.component.stats import Stats
from racktel.engine.delivery.clocks import Clocks
from racktel.engine.delivery.losses import add_rejected, count_rejected, worse
from racktel.engine.delivery.queue import Receipt
from racktel.engine.delivery.sender import Sender
from racktel.engine.delivery.shares import QueueFull
from racktel.errors import BadData, TryAgain, describe
from racktel.model.batch import Batch, Part
from racktel.model.signal import Signal
from racktel.system.turns import Steps

_ROOM_POLL_SECONDS = 0.02
_FEW_ITEMS = 32
_has_stopped = attrgetter("dispatcher.has_stopped")


@dataclass
class Route:
    """A pipeline, or the rest of one after a processor."""

    processors: list[Processor[Any]]
    senders: list[Sender]
    sinks: list[Sink[Any]]

    def __post_init__(self) -> None:
        self._exporters: list[Component[Any]] = [*(s.exporter for s in self.senders), *self.sinks]
        self.needs = Needs.of(self.processors, self._exporters)
        self.required = [sender for sender in self.senders if sender.required]
        self.best_effort = [sender for sender in self.senders if not sender.required]
        for sender in self.senders:
            has_company = len(self.senders) + len(self.sinks) > 1
            sender.gives_way = has_company and sender.exporter.gives_way and sender.queue.durable
        for processor in self.processors:
            if processor.max_batch_items:
                for sender in self.senders:
                    if not sender.exporter.needs_whole_scopes:
                        sender.dispatcher.sizes.limit_items(processor.max_batch_items, processor.id)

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
            if processor.stats.taps:
                processor.stats.show_taps(batch)
        for sender in self.senders:
            sender.exporter.stats.peers.note(batch)
        for exporter in self._exporters:
            if exporter.stats.taps:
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
    offers_under_way: int = field(default=0, init=False)  # a reload waits for them

    def accepts(self, signal: Signal) -> bool:
        return signal in self.routes

    @property
    def is_open(self) -> bool:
        """If not, what lies behind it is being replaced, and `offer` holds data back."""
        return True

    def offer(self, batch: Batch) -> None:
        for route, result in self._processed(self._with_default_host(batch)):
            for sender in route.senders:
                sender.offer(result)

    def _with_default_host(self, batch: Batch) -> Batch:
        """So that a sender has one name, before and after the processor that names its host."""
        for route in self.routes.get(batch.signal, ()) if source_of_polled(batch.origin) else ():
            for processor in route.processors:
                if host := processor.default_host:
                    return Batch(batch.signal, batch.parts, {**batch.origin, DEFAULT_HOST: host})
        return batch

    def _processed(self, batch: Batch) -> list[tuple[Route, Batch]]:
        """What is left for each route's queues of a batch that has no sender to refuse."""
        self.stats.count("accepted", batch.signal, batch.items)
        self.stats.rates.add_batch(batch)
        self.stats.show_taps(batch)
        results = []
        for route in self.routes.get(batch.signal, ()) if batch.items else ():
            try:
                result = route.process(batch)
            except (BadData, TryAgain) as error:
                self.stats.drop("refused", batch.signal, batch.items, describe(error))
                continue
            if result:
                route.show_sinks(result)
                results.append((route, result))
        return results

    async def offer_foreign(self, batch: Batch, sender: str) -> None:
        if not (batch.items and self.accepts(batch.signal)):
            return
        batch = Batch(batch.signal, batch.parts, {**batch.origin, TARGET: sender})
        batch = self._with_default_host(batch)
        with Claim(sender) as claim:
            try:
                slices = await sliced(batch, self._needs(batch.signal), claim)
            except (BadData, TryAgain) as error:
                small = batch.with_parts(
                    part for part in batch.parts if part[1].items <= _FEW_ITEMS
                )
                self.stats.drop(
                    "memory", batch.signal, batch.items - small.items, str(error), sender
                )
                slices = Slices([small])  # such as whether the target is up
            self.offers_under_way += 1
            try:
                await self._offer_slices(slices, claim)
            finally:
                self.offers_under_way -= 1

    async def _offer_slices(self, slices: Slices, claim: Claim) -> None:
        passed: dict[Sender, list[Batch]] = {}
        for one in slices.batches:
            await slices.turn(claim)
            if not self.is_open:
                self.offer(one)
                continue
            for route, result in self._processed(one):
                for sender in route.senders:
                    passed.setdefault(sender, []).append(result)
        await _offer_together(passed, claim)
        slices.mark_compiled()

    def _needs(self, signal: Signal) -> Needs:
        routes = self.routes[signal]
        if len(routes) == 1:
            return routes[0].needs
        return reduce(Needs.joined, [route.needs for route in routes])

    async def deliver(self, batch: Batch, timeout: float) -> Rejected | None:
        if not batch.items:
            return None
        if (claim := current_claim()) is None:
            with Claim(peer_of(batch.origin)):
                return await Router.deliver(self, batch, timeout)
        batch = self._with_default_host(batch)
        # A relay's request has many senders. The one with the most in it answers for its cost,
        # unless another turns out to bring new series.
        parts = batch.parts
        largest = parts[0] if len(parts) == 1 else max(parts, key=lambda part: part[1].items)
        claim.sender = sender_of(largest[0], batch.origin)
        if self.stats.taps:
            self.stats.show_taps(batch)
        mistimed, timely = None, []
        try:
            if batch.signal not in self.routes:
                raise BadData(f"no pipeline here takes {batch.signal}")
            slices = await sliced(batch, self._needs(batch.signal), claim)
            for one in slices.batches:
                if claim.cost > TRIFLE:
                    await claim.turn()
                kept, refused = self.clocks.judge(one, self.stats)
                if refused:
                    mistimed = add_rejected(mistimed, refused)
                if kept.items:
                    timely.append(kept)
            if timely != slices.batches:
                slices = slices._replace(batches=timely)
            rejected = await self._hand_over(slices, claim, timeout) if timely else None
        except (BadData, TryAgain):
            self.stats.count("refused", batch.signal, batch.items)
            raise
        for one in timely:
            self.stats.count("accepted", batch.signal, one.items)
            self.stats.rates.add_batch(one)
        if mistimed and mistimed.items:  # only now, or a request that is sent again counts twice
            count_rejected(self.stats, batch, mistimed)
        return add_rejected(mistimed, rejected) if mistimed else rejected

    async def _hand_over(self, slices: Slices, claim: Claim, timeout: float) -> Rejected | None:
        """Processors and sinks get a slice at a time. Queues get all or nothing."""
        table = self.routes
        results: list[tuple[Route, list[Batch], list[Rejected]]] = []
        required: dict[Sender, list[Batch]] = {}
        for route in table.get(slices.batches[0].signal, ()):
            told: list[Rejected] = []
            passed: list[Batch] = []
            for one in slices.batches:
                if claim.cost > TRIFLE or slices.growth:
                    await slices.turn(claim)
                if result := route.process(one, told):
                    passed.append(result)
            results.append((route, passed, told))
            for sender in route.required if passed else ():
                if len(passed) == 1:
                    chosen = sender.select(passed[0])
                else:
                    chosen = await claim.run(_selecting(sender, passed))
                if chosen.size:  # which lays out templates
                    required.setdefault(sender, []).append(chosen)
        deadline = time.monotonic() + timeout
        while not _has_room(required, deadline):
            await asyncio.sleep(_ROOM_POLL_SECONDS)
        if not results or self.routes is not table or any(map(_has_stopped, required)):
            raise TryAgain("the collector is reloading", 1)
        # Nothing awaits between the check and this, so the room is still there.
        receipts = [sender.submit(one) for sender, batches in required.items() for one in batches]
        worst = None
        try:
            for route, passed, told in results:
                refused = None
                if route.best_effort and passed:
                    await _offer_together(dict.fromkeys(route.best_effort, passed), claim)
                for result in passed if route.sinks else ():
                    await slices.turn(claim)
                    refused = add_rejected(refused, route.show_sinks(result))
                if told or refused:
                    worst = worse(worst, reduce(add_rejected, told, refused))
            if slices.new:
                slices.mark_compiled()
            outcome = await _outcome(receipts, max(deadline - time.monotonic(), 0.01))
            return worse(worst, outcome) if worst else outcome
        except BaseException:
            for receipt in receipts:
                if not receipt.cancel() and not receipt.cancelled():
                    receipt.exception()  # marks it as seen, or asyncio logs it
            raise


def _selecting(sender: Sender, slices: list[Batch]) -> Steps[Batch]:
    """A queue gets one batch for all slices, so that the pieces of a scope travel together."""
    parts: list[Part] = []
    for one in slices:
        yield
        if one.items and (chosen := sender.select(one)).size:  # which lays out templates
            parts += chosen.parts
            for resource, _ in chosen.parts:  # they are kept: a queue would find all in one step
                resource.author, resource.order_key  # noqa: B018
    return slices[0].with_parts(parts)


async def _offer_together(passed: dict[Sender, list[Batch]], claim: Claim) -> None:
    for sender, slices in passed.items():
        if len(slices) == 1:
            sender.offer(slices[0])
        else:
            sender.offer_selected(await claim.run(_selecting(sender, slices)))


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
        with Deadline(timeout):
            for receipt in receipts:
                try:
                    result = await receipt
                except BadData as error:
                    bad = error
                    continue
                if result:
                    rejected = worse(rejected, result)
    except TimeoutError:
        raise TryAgain("the data could not be made safe in time", 1) from None
    if bad:
        raise bad
    return rejected
