"""The `perf` source, on the kernel's software events."""

import errno
import mmap
import os

import numpy as np
import pytest

from racktel.model.points import points
from racktel.receivers import perf
from racktel.testing import build, poll, value
from tests.support import unavailable


@pytest.fixture
def permitted():
    try:
        os.close(perf.open_event("page_faults", perf.online_cpus()[0]))
    except OSError as error:
        unavailable(f"perf_event_open on a CPU ({error})")


async def test_page_faults_are_counted(permitted):
    source = build(perf.PerfSource, {"events": ["page_faults", "cycles"]})
    before = list(points(await source.poll_now()))
    for _ in range(2000):
        with mmap.mmap(-1, 1) as page:
            page[0] = 1
    after = list(points(await source.poll_now()))
    await source.close()
    assert value(after, "perf.page_faults") - value(before, "perf.page_faults") >= 2000
    assert value(after, "perf.coverage", event="page_faults") == 1


def test_each_cpu_can_have_its_series(permitted):
    found = poll(perf.PerfSource, {"events": "cpu_clock", "per_cpu": True})
    assert all(value(found, "perf.cpu_clock", cpu=str(cpu)) > 0 for cpu in perf.online_cpus())


def test_each_interval_is_scaled_by_its_own_share_of_the_counter():
    scaled, seen = perf.Scaled(1), []
    for reading in (100, 1000, 250), (110, 2000, 1250), (110, 3000, 1250), (160, 4000, 2250):
        scaled.advance(np.array([reading]))
        seen.append((scaled.totals[0], scaled.coverage))
    assert seen == [(400, 0.25), (410, 1), (410, 0), (510, 0.5)]


async def test_a_missing_privilege_is_named_and_missing_hardware_is_quiet(monkeypatch):
    async def outcome(code):
        def refuse(name, cpu):
            raise OSError(code, os.strerror(code))

        monkeypatch.setattr(perf, "open_event", refuse)
        source = build(perf.PerfSource)
        items = (await source.poll_now()).items
        await source.close()
        return items, source.stats.last_error

    assert "CAP_PERFMON" in (await outcome(errno.EACCES))[1]
    assert await outcome(errno.ENOENT) == (0, "")
