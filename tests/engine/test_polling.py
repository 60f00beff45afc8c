import asyncio
import gc
import threading
import time
import weakref

import numpy as np
import pytest

from racktel.engine.polling.blocking import BlockingCalls, StillBlocked
from racktel.engine.polling.source import Source, SourceSettings
from racktel.errors import Absent
from racktel.model.points import points
from racktel.model.series import Metric
from racktel.testing import build, value

BYTES = Metric.counter("bytes")
LOAD = Metric.gauge("load")


class Scripted(Source[SourceSettings]):
    async def collect(self, readings):
        self.script(readings)


class Target:
    attributes = {}

    def __init__(self, name, seconds):
        self.name, self.seconds = name, seconds

    async def collect(self, readings):
        await asyncio.sleep(self.seconds)
        readings.add(LOAD, 1.5)


async def run(source, script):
    source.script = script
    return list(points(await source.poll_now()))


async def test_a_poll_that_a_hang_made_late_bears_its_true_time():
    source = build(Scripted, {"collection_interval": "2s"})
    source.targets = lambda: [Target("quick", 0)]
    await source.start()
    await asyncio.sleep(0.05)
    time.sleep(2 - time.time() % 2 + 1.2)
    woke, batches = time.time_ns(), source.context.outlet.batches
    seen = len(batches)
    while len(batches) == seen:
        await asyncio.sleep(0.05)
    await source.stop()
    times = [p.time_ns for batch in batches for p in points(batch) if p.metric.name == "load"]
    assert not [at for at in times if woke - 1.3e9 < at < woke - 1.1e9 and at % 10**9 == 0]


async def test_polls_fall_on_the_wall_clock_and_a_hung_target_costs_only_itself():
    source = build(Scripted, {"collection_interval": "200ms", "timeout": "500ms"})
    targets = [Target("quick", 0), Target("hung", 1000)]
    source.targets = lambda: targets
    await source.start()
    found = []
    while not any(p.attributes.get("target") == "hung" for p in found):
        await asyncio.sleep(0.1)
        found = [p for batch in source.context.outlet.batches for p in points(batch)]
    await source.stop()
    times = [p.time_ns for p in found if p.metric.name == "load"]
    assert len(times) >= 2 and any(time % 200_000_000 == 0 for time in times[1:])
    assert value(found, "racktel.source.up", target="hung") == 0
    assert value(found, "racktel.source.errors", target="hung") == 1


async def test_series_begin_reset_and_end():
    source = build(Scripted)

    def devices(**counts):
        return lambda out: [out.add(BYTES, n, device=name) for name, n in counts.items()]

    def of(found, device):
        [point] = [p for p in found if p.attributes == {"device": device}]
        return point

    first = await run(source, devices(a=5, b=5, missing=None))
    second = await run(source, devices(a=2**63, b=1))
    third = await run(source, devices(b=2, c=1))
    assert len([p for p in first if p.metric == BYTES]) == 2
    assert of(first, "a").start_ns == of(first, "a").time_ns
    assert of(second, "a").value == 2.0**63
    assert of(third, "a").value is None
    assert of(third, "b").start_ns == of(second, "b").start_ns == of(first, "b").time_ns
    assert of(third, "c").start_ns == of(third, "c").time_ns


async def test_tables_histograms_and_other_resources():
    def script(out):
        out.add_table([BYTES, LOAD], [(("cpu", "0"),), (("cpu", "1"),)], np.array([[1, 2], [3, 4]]))
        out.about({"job.id": "7"}).add_histogram(Metric.histogram("h"), (1.0,), [2, 3], 9.5)

    source = build(Scripted)
    source.script = script
    batches = [await source.poll_now(), await source.poll_now()]
    found = list(points(batches[1]))
    assert (value(found, "bytes", cpu="1"), value(found, "load", cpu="0")) == (3, 2)
    assert value(found, "h") == (5, 9.5, (1.0,), (2, 3))
    layouts = [[frame.layout for _, frame in batch.frames()] for batch in batches]
    assert layouts[0] == layouts[1]
    assert len({p.resource["service.instance.id"] for p in found}) == 2


async def test_absent_hardware_is_quiet():
    def script(out):
        raise Absent("no such card")

    source = build(Scripted)
    assert await run(source, script) == [] and not source.stats.errors


async def test_what_was_never_there_is_looked_for_less_often():
    class Card(Target):
        looks = 0

        async def collect(self, readings):
            self.looks += 1
            if self.name == "missing" or self.looks > 1:
                raise Absent("no such card")

    source = build(Scripted, {"collection_interval": "10ms"})
    missing, lost = Card("missing", 0), Card("lost", 0)
    source.absent_seconds, source.targets = 3600, lambda: [missing, lost]
    await source.start()
    await eventually(source, lambda _: lost.looks > 4)
    await source.stop()
    assert missing.looks == 1


async def test_no_second_call_starts_behind_a_hung_one():
    calls, release = BlockingCalls("mount"), threading.Event()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(calls.run(release.wait), 0.01)
    with pytest.raises(StillBlocked):
        await calls.run(int)
    release.set()
    while calls.busy:
        await asyncio.sleep(0.01)
    assert await calls.run(int, "4") == 4
    calls.close()


async def eventually(source, wanted):
    async with asyncio.timeout(20):
        while True:
            found = [p for batch in source.context.outlet.batches for p in points(batch)]
            if wanted(found):
                return found
            await asyncio.sleep(0.01)


async def test_readings_that_cannot_be_laid_out_mark_the_target_as_down():
    found = await run(build(Scripted), lambda out: out.add(LOAD, 1, device=["a", "list"]))
    assert value(found, "racktel.source.up") == 0


async def test_a_cancellation_from_inside_a_source_is_a_failed_poll():
    def script(out):
        raise asyncio.CancelledError

    assert value(await run(build(Scripted), script), "racktel.source.up") == 0


async def test_the_clock_outlives_a_faulty_target():
    source, faulty, good = (
        build(Scripted, {"collection_interval": "20ms"}),
        Target("a", 0),
        Target("b", 0),
    )
    faulty.attributes = None
    source.targets = lambda: [faulty, good]
    await source.start()
    await eventually(source, lambda found: sum(p.metric == LOAD for p in found) >= 2)
    await source.stop()
    assert source.stats.errors["targets"]


async def test_a_target_removed_during_its_poll_leaves_no_live_series():
    source = build(Scripted, {"collection_interval": "20ms", "timeout": "60s"})
    leaving, entered, release = Target("leaving", 0), asyncio.Event(), asyncio.Event()
    targets = [leaving]
    source.targets = lambda: targets

    async def slow(readings):
        entered.set()
        await release.wait()
        readings.add(LOAD, 2.5)

    await source.start()
    await eventually(source, bool)
    leaving.collect = slow
    await entered.wait()
    targets.clear()
    await eventually(source, lambda found: found[-1].value is None)
    release.set()
    await asyncio.sleep(0.05)
    await source.stop()
    loads = [p for p in await eventually(source, bool) if p.metric == LOAD]
    assert loads[-1].value is None and loads[-1].time_ns > loads[-2].time_ns


async def test_times_follow_a_clock_that_was_set_back(monkeypatch):
    source, real = build(Scripted), time.time_ns
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: real() + 86400 * 10**9)
        await run(source, lambda out: out.add(BYTES, 1))
    found = await run(source, lambda out: out.add(BYTES, 2))
    assert found and all(p.start_ns <= p.time_ns <= real() for p in found)


async def test_a_polls_frames_are_freed_without_the_cycle_collector():
    source = build(Scripted)
    source.script = lambda readings: readings.add(LOAD, 1.5)
    gc.disable()
    try:
        row = weakref.ref((await source.poll_now()).parts[0][1].row)
        for _ in range(2):
            await source.poll_now()
        assert row() is None
    finally:
        gc.enable()
