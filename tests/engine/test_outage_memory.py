"""An outage does not keep series in memory while that is short. Its size is simulated."""

import gc
import weakref

from racktel.caching import shrink_caches
from racktel.component.budget import BUDGET
from racktel.component.headroom import MIB
from tests.component.test_budget import memory  # noqa: F401
from tests.engine.test_disk_queue import until
from tests.engine.test_overtaking import Short
from tests.engine.test_parallel import Distant, sending, tick


class Down(Distant):
    is_down = True

    async def send(self, batch):
        if self.is_down:
            raise OSError("down")  # a new one, since an old one's traceback keeps what was sent
        await super().send(batch)


async def test_what_waits_lets_go_of_its_layouts_and_still_arrives(tmp_path, memory):  # noqa: F811
    async with sending(Down, folder=tmp_path) as (router, to):
        layouts = weakref.WeakSet()
        for value in range(10):
            batch = tick("n1", value, scope=f"outage {value}")
            layouts.update(frame.layout for _, frame in batch.frames())
            await router.deliver(batch, 60)
        del batch
        tries = to.stats.errors["send_failed"]
        await until(lambda: to.stats.errors["send_failed"] > tries + 1)  # so all have been tried
        shrink_caches(0)
        gc.collect()
        assert len(layouts) == 10
        memory[0] = 400 * MIB
        BUDGET.status()
        # The first was tried alone, and stays as it is.
        await until(lambda: gc.collect() >= 0 and len(layouts) <= 1)
        to.is_down = False
        await until(lambda: not to.sender.queue)
        assert to.got == {("n1", n): [*range(10)] for n in range(20)}
        assert not any(lane.window_memory for lane in to.sender.queue._lanes)


async def test_a_flooder_that_is_asked_to_wait_keeps_few_layouts_in_memory(tmp_path, memory):  # noqa: F811
    async with sending(Short, folder=tmp_path) as (router, to):
        layouts, series = weakref.WeakSet(), range(6000)
        for value in range(12):
            batch = tick("greedy", value, series, scope=f"flood {value}")
            layouts.update(frame.layout for _, frame in batch.frames())
            await router.deliver(batch, 60)
        del batch
        shrink_caches(0)
        gc.collect()
        assert len(layouts) <= 5  # each takes 5 MB, and a sixteenth of the room is 19
        to.refuses = False
        await until(lambda: not to.sender.queue)
        assert to.got == {("greedy", n): [*range(12)] for n in series}
        assert not any(lane.window_memory for lane in to.sender.queue._lanes)


async def test_a_destination_that_comes_and_goes_does_not_fill_the_log(tmp_path, caplog):
    caplog.set_level("INFO")
    async with sending(Down, folder=tmp_path) as (router, to):
        for value in range(5):
            to.is_down, tries = True, to.stats.errors["send_failed"]
            await router.deliver(tick("n1", value), 60)
            await until(lambda tries=tries: to.stats.errors["send_failed"] > tries)
            to.is_down = False
            await until(lambda: not to.sender.queue)
    said = [line.partition(":")[0] for line in caplog.messages if " metrics" in line]
    assert said == ["cannot send metrics", "sending metrics again"]
