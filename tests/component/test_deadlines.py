import asyncio
import math

import pytest

from racktel.component.deadlines import Deadline


async def hang(deadline):
    with deadline:
        await asyncio.Event().wait()


async def test_each_limit_ends_only_its_own_task():
    patient, *hasty = (asyncio.create_task(hang(Deadline(s))) for s in (600, 0.06, 0.01))
    for task in hasty:
        with pytest.raises(TimeoutError):
            await task
        assert not task.cancelling()
    assert not patient.done()
    patient.cancel()
    with pytest.raises(asyncio.CancelledError):
        await patient


async def test_a_limit_that_was_left_or_lifted_has_no_effect():
    with Deadline(0.01):
        pass
    with Deadline(0.01) as lifted:
        lifted.move(math.inf)
        assert await asyncio.sleep(0.1, "undisturbed") == "undisturbed"


async def test_another_task_can_bring_a_limit_forward():
    deadline = Deadline()
    task = asyncio.create_task(hang(deadline))
    await asyncio.sleep(0)
    deadline.move(0)
    with pytest.raises(TimeoutError):
        await task


async def test_a_cancellation_that_coincides_is_not_swallowed():
    async def cancelled_as_well():
        with Deadline(0):
            try:
                await asyncio.Event().wait()
            finally:
                asyncio.current_task().cancel()

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(cancelled_as_well())
