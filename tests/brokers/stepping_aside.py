"""One publisher's messages find no memory or take long, on either broker. All data is simulated."""

import asyncio

from racktel.brokers.intake import Inbox
from racktel.component.headroom import InVain, Misfit
from racktel.testing import Recorder
from tests.brokers.servers import started, texts, until
from tests.otlp_data import log_texts, logs

_NOT_BRIEF_BYTES = 2**20


class Short(Recorder):
    def __init__(self, will_last):
        super().__init__()
        self.is_short, self._will_last = True, will_last

    async def deliver(self, batch, timeout):
        if self.is_short and any(text.startswith("large") for text in log_texts(batch)):
            refusal = Misfit("memory is short", 1)
            refusal.will_last = self._will_last
            raise refusal
        self.offer(batch)


def _of(host, text):
    return logs(text, resource={"host.name": host})


async def others_pass_and_its_own_follow(receiving, exporting, settings):
    async with started(receiving, settings) as receiver, started(exporting, settings) as exporter:
        outlet = receiver.context.outlet = Short(will_last=True)
        good = [f"good {number}" for number in range(100)]  # more than the broker sends at once
        for batch in _of("a", "large"), _of("a", "small"), *(_of("b", text) for text in good):
            await exporter.send(batch)
        await until(lambda: texts(receiver) == good, receiver)
        outlet.is_short = False
        await until(lambda: texts(receiver) == [*good, "large", "small"], receiver)
        assert not receiver.stats.dropped
    async with started(receiving, settings) as again, started(exporting, settings) as exporter:
        await exporter.send(_of("b", "last"))
        await until(lambda: texts(again), again)
        assert texts(again) == ["last"]  # the broker took the acknowledgements out of turn


async def others_pass_one_that_takes_long(receiving, exporting, settings):
    class Slow(Recorder):
        may_end = asyncio.Event()

        async def deliver(self, batch, timeout):
            if batch.items > 1000:
                await self.may_end.wait()
            self.offer(batch)

    async with started(receiving, settings) as receiver, started(exporting, settings) as exporter:
        receiver.context.outlet = Slow()
        await exporter.send(logs(*["long"] * 30_000, resource={"host.name": "a"}))
        for batch in _of("a", "after it"), _of("b", "good"):
            await exporter.send(batch)
        await until(lambda: texts(receiver) == ["good"], receiver)
        Slow.may_end.set()
        await until(lambda: texts(receiver) == ["good", *["long"] * 30_000, "after it"], receiver)


def sizes_that_arrive(monkeypatch):
    sizes, put = [], Inbox.put
    monkeypatch.setattr(Inbox, "put", lambda inbox, one: sizes.append(one.size) or put(inbox, one))
    return sizes


def hold_decoding(receiver, is_held):
    """Decoding such a batch does not end until the event is set."""
    decode, may_end = receiver._decode, asyncio.Event()

    async def held(*given):
        if is_held(batch := await decode(*given)):
            await may_end.wait()
        return batch

    receiver._decode = held
    return may_end


def _names(receiver):
    return [text.rstrip(".") for text in texts(receiver)]


async def others_pass_many_that_take_long_to_decode(receiving, exporting, settings):
    """They fill most of what the broker sends at once, and another's is as large as they are."""
    async with started(receiving, settings) as receiver, started(exporting, settings) as exporter:
        may_end = hold_decoding(receiver, lambda batch: log_texts(batch)[0].startswith("slow"))
        bad = [f"{'quick' if number % 4 else 'slow'} {number}" for number in range(24)]
        good = ["large", *(f"good {number}" for number in range(40))]
        for host, text in [("a", text) for text in bad] + [("b", text) for text in good]:
            is_large = text.startswith(("slow", "large"))
            await exporter.send(_of(host, text + "." * _NOT_BRIEF_BYTES * is_large))
        await until(lambda: _names(receiver) == good, receiver)
        may_end.set()
        await until(lambda: _names(receiver) == good + bad, receiver)
        assert not receiver.stats.errors


async def others_pass_one_that_is_taken_in_parts(receiving, exporting, settings):
    class Narrow(Recorder):
        may_end = asyncio.Event()

        async def deliver(self, batch, timeout):
            if batch.size > 50_000:
                raise InVain("only smaller requests fit")
            if batch.size > 5000:
                await self.may_end.wait()
            self.offer(batch)

    async with started(receiving, settings) as receiver, started(exporting, settings) as exporter:
        receiver.context.outlet, parts = Narrow(), [f"part {number}" for number in range(8)]
        await exporter.send(
            logs(*(one + "." * 20_000 for one in parts), resource={"host.name": "a"})
        )
        for batch in _of("a", "after it"), _of("b", "good"):
            await exporter.send(batch)
        await until(lambda: texts(receiver) == ["good"], receiver)
        Narrow.may_end.set()
        await until(lambda: _names(receiver) == ["good", *parts, "after it"], receiver)


async def a_flood_loses_only_its_own(receiving, exporting, settings, will_last):
    async with started(receiving, settings) as receiver, started(exporting, settings) as exporter:
        outlet = receiver.context.outlet = Short(will_last)
        for number in range(100):
            await exporter.send(_of(f"bad-{number}", f"large {number}"))
        await exporter.send(_of("good", "good"))
        if will_last:
            await until(lambda: texts(receiver) == ["good"], receiver)
        else:
            await until(lambda: receiver.stats.errors["held"] > 40, receiver)
        outlet.is_short = False
        dropped = receiver.stats.dropped
        await until(lambda: len(texts(receiver)) + dropped.total() == 101, receiver)
        assert bool(dropped) is will_last and "good" in texts(receiver)
        assert all(one["sender"].startswith("bad") for one in receiver.stats.losses.worst(200))


def collectors_that_arrive(monkeypatch):
    monkeypatch.setenv("RACKTEL_HOST", "nœud-1")
    names, put = [], Inbox.put
    monkeypatch.setattr(
        Inbox, "put", lambda inbox, one: names.append(one.envelope.collector) or put(inbox, one)
    )
    return names
