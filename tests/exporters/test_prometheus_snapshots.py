import asyncio
import contextlib
import itertools

import pytest

from racktel.exporters import prometheus_snapshots
from racktel.exporters.prometheus_snapshots import Snapshots
from racktel.formats.prometheus.store import render_batch
from tests.otlp_data import gauge, metrics, point


@pytest.fixture
def snapshots():
    """The text of each is its number."""
    numbers = itertools.count()

    def take():
        number = next(numbers)
        for _ in range(3):
            yield
        return lambda: iter([number])

    return Snapshots(take)


async def scrape(snapshots):
    async with snapshots.reading(lambda: pytest.fail("a quick reader was closed")) as chunks:
        return next(chunks)


async def test_scrapes_that_wait_together_share_one_and_a_later_one_is_fresh(snapshots):
    async with snapshots._taking:
        together = [asyncio.create_task(scrape(snapshots)) for _ in range(50)]
        await asyncio.sleep(0)
    assert await asyncio.gather(*together) == [0] * 50
    assert await scrape(snapshots) == 1


async def test_readers_that_stall_hold_three_and_then_make_way(snapshots, monkeypatch):
    monkeypatch.setattr(prometheus_snapshots, "_STALE_SECONDS", 3600)
    closed, got = [], []
    async with contextlib.AsyncExitStack() as stalled:
        for reader in range(5):
            reading = snapshots.reading(lambda reader=reader: closed.append(reader))
            got.append(next(await stalled.enter_async_context(reading)))
        assert (got, closed) == ([0, 1, 2, 2, 2], [])
        monkeypatch.setattr(prometheus_snapshots, "_STALE_SECONDS", 0)
        assert (await scrape(snapshots), closed) == (3, [0])


def test_a_stalled_reader_holds_little_however_long_a_neighbours_labels_are():
    readings = [point(1, n=n) for n in range(20_000)] + [point(1, n="x" * 50_000)]
    chunks = list(render_batch(metrics(gauge("g", *readings))))
    assert b"".join(chunks).count(b"\ng{") == 20_001
    assert max(map(len, chunks)) < 200_000 and len(chunks) < 30
