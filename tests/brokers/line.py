"""A stand-in for a broker's line, and floods for it. All data is simulated."""

import asyncio
import contextlib
import random
import time
from collections import deque
from functools import partial

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from racktel.brokers import (
    backlogs,
    crowding,
    floods,
    intake,
    known_hosts,
    settings,
    siding_feed,
)
from racktel.brokers.unsettled import Envelope
from racktel.extensions.file_storage import FileStorage
from racktel.model.signal import Signal
from racktel.testing import Recorder, build
from receivers.mqtt import MqttReceiver
from tests.otlp_data import log_texts, logs


def make_quick(monkeypatch):
    monkeypatch.setattr(crowding, "_WATCH_SECONDS", 0.02)
    monkeypatch.setattr(crowding, "_CALM_SECONDS", 0.1)
    monkeypatch.setattr(crowding, "_PERIOD_SECONDS", 0.02)
    monkeypatch.setattr(crowding, "_STARTING_SECONDS", 0)
    monkeypatch.setattr(settings, "LEAST_SIDING_BYTES", 1)
    monkeypatch.setattr(floods, "_LEAST_EXCESS_BYTES", 0)
    monkeypatch.setattr(backlogs, "_WATCH_SECONDS", 0.01)
    monkeypatch.setattr(known_hosts, "LASTING_SECONDS", 0)
    monkeypatch.setattr(intake, "_LOOK_SECONDS", 0.01)
    monkeypatch.setattr(intake, "_PARTING_SECONDS", 0.2)
    monkeypatch.setattr(siding_feed, "_LONGEST_REST", 0.01)


class Line:
    """A broker's queue: one order, a window, and what is unsettled comes again."""

    def __init__(self):
        self.waiting, self.out, self.rejected = deque(), {}, 0
        self.hand_out, self.waited_ns = None, 0

    def publish(self, *bodies):
        self.waiting.extend(bodies)
        self.pump()

    def pump(self):
        while self.hand_out and self.waiting and len(self.out) < 32:
            self.out[tag := object()] = self.waiting.popleft()
            self.hand_out(self.out[tag], partial(self.settle, tag))

    async def settle(self, tag, was_taken):
        self.rejected += self.out.pop(tag, None) is not None and not was_taken
        self.pump()

    @property
    def is_empty(self):
        return not (self.waiting or self.out)


class Slow(Recorder):
    """It takes the texts that begin with `bad` slowly, and only `allowance` of them."""

    def __init__(self, allowance):
        super().__init__()
        self.texts, self.allowance, self.seconds = [], allowance, 0.002

    async def deliver(self, batch, timeout):
        texts = log_texts(batch)
        bad = sum(text.startswith("bad") for text in texts)
        await asyncio.sleep(self.seconds * bad)
        while bad and len(self.texts) > self.allowance and not self.is_from_the_broker():
            await asyncio.sleep(0.01)
        self.texts += texts

    def is_from_the_broker(self):
        return asyncio.current_task() not in self.of_the_siding


@contextlib.asynccontextmanager
async def receiving(line, outlet, folder, kind=MqttReceiver, **settings):
    outlet.of_the_siding = set()

    class Fed(kind):
        @contextlib.asynccontextmanager
        async def session(self, inbox):
            self.inbox = inbox

            def make(body):
                """It may come with the name of its collector."""
                named = body if isinstance(body, tuple) else (body,)
                return Envelope(Signal.LOGS, "a/v1/logs", time.time_ns() - line.waited_ns, *named)

            line.hand_out = lambda body, settle: inbox.put(self.message_of(make(body), settle))
            line.pump()
            try:
                yield
            finally:
                line.hand_out = None
                line.waiting.extendleft(reversed(line.out.values()))
                line.out.clear()

        async def _pass_on(self, group, inbox, unsettled):
            if inbox is not getattr(self, "inbox", None):
                outlet.of_the_siding.add(asyncio.current_task())
            await super()._pass_on(group, inbox, unsettled)

    storage = build(FileStorage, {"directory": str(folder)}, "file_storage")
    storage.context.section = "extensions"
    receiver = build(Fed, settings)
    receiver.context.outlet, receiver.context.components = outlet, [storage]
    await receiver.start()
    try:
        yield receiver
    finally:
        await receiver.stop()
        await storage.stop()


def one(host, text, job="", padding="", age=0):
    resource = {"host.name": host, "padding": padding} | ({"job.id": job} if job else {})
    request = ExportLogsServiceRequest.FromString(logs(text, resource=resource).encode())
    request.resource_logs[0].scope_logs[0].log_records[0].time_unix_nano = (
        0 if age is None else time.time_ns() - age * 10**9
    )
    return request.SerializeToString()


def good(number):
    return one("n1", f"good {number}", "7")


PADDING = random.Random(0).randbytes(2000).hex()
FLOODS = {
    "one sender": lambda n: one("n2", f"bad {n}"),
    "a job's ranks": lambda n: one(f"r{n % 50}", f"bad {n}", "8"),
    "new names": lambda n: one(f"x{n}", f"bad {n}", padding=PADDING),
    "three senders": lambda n: one(f"y{n % 3}", f"bad {n}"),
}


def of(outlet, word):
    return [int(text.split()[1]) for text in outlet.texts if text.startswith(word)]


def flooded(flood, count=1000):
    return [b for n in range(count) for b in [good(n // 50)] * (n % 50 == 0) + [flood(n)]]
