import asyncio

from racktel.net import gathering


async def test_a_lone_request_never_waits_and_a_crowd_goes_together(monkeypatch):
    monkeypatch.setattr(gathering, "_LONGEST_WAIT", 600)
    await gathering.gather()
    crowd = [asyncio.create_task(gathering.gather()) for _ in range(19)]
    assert not (await asyncio.wait(crowd, timeout=0.01))[0]
    crowd.pop().cancel()
    await asyncio.gather(gathering.gather(), *crowd)


async def test_a_few_go_once_the_time_is_up():
    async with asyncio.timeout(60):
        await asyncio.gather(*(gathering.gather() for _ in range(3)))
