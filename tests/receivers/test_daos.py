"""The `daos` source on segments made by `racktel.shm`, whole and damaged."""

import os
import random

import pytest

from racktel.formats.prometheus.store import render_batch
from racktel.model.points import points
from racktel.receivers.daos.source import DaosSource
from racktel.shm import Publisher
from racktel.shm.format import AARCH64, AGENT_KEY, ENGINE_KEY, X86_64, NodeType
from racktel.shm.segment import SegmentFull, SegmentWriter
from racktel.testing import build, value
from tests.support import parse_exposition, sample

pytestmark = pytest.mark.usefixtures("private_ipc")


@pytest.fixture
async def source():
    source = build(DaosSource)
    yield source
    await source.close()


async def scrape(source):
    return parse_exposition(b"".join(render_batch(await source.poll_now())).decode())


def client(pid, count=1, **options):
    segment = SegmentWriter(pid, str(pid), **options)
    segment.slots = segment.metric(("io", "count"), NodeType.COUNTER)
    segment.words[segment.slots.value] = count
    return segment


async def test_what_a_program_publishes_is_exported(source):
    with Publisher('a/b "é"') as publisher:
        written = publisher.counter("io/written", "Bytes written", "bytes")
        written.add(2**64 - 1)
        latency = publisher.gauge("latency", stats=True)
        for microseconds in 2, 4, 9:
            latency.set(microseconds)
        series = await scrape(source)
        labels = {"jobid": 'a/b \\"é\\"', "pid": str(os.getpid())}
        assert sample(series, "client_io_written", **labels) == 2.0**64
        statistics = "", "_min", "_max", "_mean", "_samples", "_sum", "_sumsquares"
        assert [sample(series, f"client_latency{s}") for s in statistics] == [
            9,
            2,
            9,
            5,
            3,
            15,
            101,
        ]
        assert sample(series, "client_latency_stddev") == pytest.approx(13**0.5)

        sizes = publisher.histogram("sizes", bounds=[10, 100])
        for size in 10, 11, 500:
            sizes.observe(size)
        written.add(8)
        found = list(points(await source.poll_now()))
        assert value(found, "client_sizes") == (3, 521, (10, 100), (1, 1, 1))
        assert value(found, "client_io_written") == 7


def test_the_writer_names_mistakes():
    with Publisher(size=4096) as publisher:
        counter = publisher.counter("a")
        for wrong in "a", "a/b", "x//y", "n" * 256:
            with pytest.raises(ValueError):
                publisher.counter(wrong)
        with pytest.raises(ValueError, match="whole number"):
            counter.add(-1)
        with pytest.raises(FileExistsError, match="key_offset"):
            Publisher()
        with pytest.raises(SegmentFull):
            for n in range(100):
                publisher.counter(f"c{n}")


@pytest.mark.parametrize("architecture", [X86_64, AARCH64])
async def test_jobs_come_from_the_agent_and_links_are_followed(source, architecture):
    agent, job = SegmentWriter(AGENT_KEY, "ID: 256"), SegmentWriter(0xF000_0001, "42")
    agent.link(("team", "42"), job.key)
    process = client(100, architecture=architecture)
    job.link(("100",), process.key)
    pool = SegmentWriter(0xF000_0002, "tank")
    pool.words[pool.metric(("xferred", "update"), NodeType.COUNTER).value] = 5
    pool.link(("back",), process.key)
    link = process.link(("pool", "tank"), pool.key)
    process.link(("pool", "gone"), 0xF000_0003)
    series = await scrape(source)
    assert sample(series, "client_pool_xferred_update", jobid="team/42", pool="tank") == 5
    process.words[link.value] = 0
    assert not any(name == "client_pool_xferred_update" for name, _ in await scrape(source))


async def test_changes_after_quiet_polls_are_in_the_next(source):
    async def quiet_polls():
        for _ in range(4):
            await source.poll_now()

    first = client(100)
    await quiet_polls()
    first.words[first.metric(("late",), NodeType.COUNTER).value] = 3
    assert sample(await scrape(source), "client_late") == 3
    await quiet_polls()
    second = client(101, count=8)
    assert sample(await scrape(source), "client_io_count", pid=str(second.key)) == 8


async def test_an_engine_has_its_rank(source):
    engine = SegmentWriter(ENGINE_KEY + 1, "ID: 1")
    engine.words[engine.metric(("rank",), NodeType.GAUGE).value] = 7
    engine.words[engine.metric(("nvme", "d0", "temp", "tgt_2"), NodeType.GAUGE).value] = 310
    assert (
        sample(await scrape(source), "engine_nvme_temp", rank="7", device="d0", target="2") == 310
    )


def loop(segment):
    node = segment.directory(("io",))
    segment.words[node // 8 + 1] = segment.words[0] + node


def wild_pointer(segment):
    segment.words[segment.directory(("io",)) // 8] = 2**63


def half_built(segment):
    segment.memory[segment.directory(("new",)) + 24] = 0


def too_deep(segment):
    segment.directory(("d",) * 40)


def too_wide(segment):
    for n in range(20_001):
        segment.directory((str(n),))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (loop, "malformed_segment"),
        (too_deep, "malformed_segment"),
        (too_wide, "malformed_segment"),
        (wild_pointer, "unfinished_node"),
        (half_built, "unfinished_node"),
    ],
)
async def test_a_bad_segment_costs_only_itself_and_is_counted(source, damage, reason):
    client(100, 5)
    bad = client(101, size=2**22)
    await source.poll_now()
    damage(bad)
    series = await scrape(source)
    assert sample(series, "client_io_count", pid="100") == 5
    assert sample(series, "racktel_source_problems_total", reason=reason) == 1
    assert sample(series, "racktel_source_up") == 1


async def test_random_damage_never_fails_a_poll(source):
    client(100, 5)
    rng = random.Random(1)
    for pid in range(200, 400):
        segment = client(pid, size=8192)
        segment.metric(("7", "h"), NodeType.STATS_GAUGE, "text", "us", [1, 2])
        for _ in range(3):
            nearby = segment.words[0] + 8 * rng.randrange(250)
            segment.words[rng.randrange(250)] = rng.choice([nearby, rng.getrandbits(64), 0, 2])
    series = await scrape(source)
    assert sample(series, "client_io_count", pid="100") == 5
    assert sample(series, "racktel_source_up") == 1


async def test_a_reused_key_is_another_process(source):
    first = client(100, 5)
    assert sample(await scrape(source), "client_io_count") == 5
    first.remove()
    client(100, 1)
    del first
    found = [p for p in points(await source.poll_now()) if p.metric.name == "client_io_count"]
    assert sorted(point.value for point in found) == [1, 5]
    assert len({point.resource["service.instance.id"] for point in found}) == 2
