"""However a host's reading is cut on its way, a job's figure is right or absent."""

import random
from itertools import pairwise

import numpy as np
import pytest

from racktel.exporters.job_store import JobStoreExporter
from racktel.jobs.ingest import cut_scopes
from racktel.jobs.storage.schema import tracks
from racktel.jobs.store import JobStore
from racktel.jobs.tracks import Track
from racktel.model.batch import Batch
from racktel.model.layout import Frame, Layout, Selection
from racktel.model.signal import Signal
from racktel.model.split import split
from racktel.testing import build, running
from tests.job_data import START, batch
from tests.support import free_port

JOB = {"host.name": "n1", "job.id": "7"}


MIB, STEP = 2**20, 30
RIGHT = {"cpu_efficiency": 60, "avg_ethbw": 3, "avg_blockbw": 5, "energy_rate": 400}


def reading(step, cpus=8, about=JOB, nics=(1, 2)):
    """What belongs together stands far apart. The host does what RIGHT says."""
    seconds = 10**6 + step * STEP
    values = {
        ("net_bytes_recv", ("interface", "trunk")): sum(nics) * MIB * seconds,
        ("net_bytes_recv", ("interface", "eth0")): nics[0] * MIB * seconds,
        ("job.io", ("direction", "read")): 4 * MIB * step * STEP,
        ("redfish_power_powercontrol_power_consumed_watts", ("member_id", "cpu")): 150,
    }
    for mode, share in ("user", 40), ("idle", 40), ("system", 15), ("steal", 0), ("nice", 5):
        names = ["cpu-total", *(f"cpu{n}" for n in range(cpus))]
        values |= {(f"cpu_usage_{mode}", ("cpu", name)): share for name in names}
    for number, rate in enumerate(nics[1:], 1):
        values["net_bytes_recv", ("interface", f"eth{number}")] = rate * MIB * seconds
    values |= {
        ("job.io", ("direction", "write")): MIB * step * STEP,
        ("redfish_power_powercontrol_power_consumed_watts", ("member_id", "all")): 400,
        ("system.network.stacked", ("interface", "trunk")): 1,
    }
    return batch(about, START + step * STEP, values)


def cut(whole, *places):
    [(resource, frame)] = whole.parts
    spans = pairwise(sorted({0, *(place % frame.items for place in places), frame.items}))
    pieces = (Selection(frame.layout, range(*span)).apply(frame) for span in spans)
    return [whole.with_parts([(resource, piece)]) for piece in pieces]


def figures(store):
    """Those of RIGHT that it shows, as shares of the truth."""
    store.settle()
    job = store.job("7")
    found = dict(job.metrics)
    if "energy_kwh" in found:
        covered = job.coverage["energy_kwh"].sampled * job.runtime
        found["energy_rate"] = found["energy_kwh"] * 3.6e6 / covered
    assert not job.findings
    return {name: round(found[name] / RIGHT[name], 2) for name in RIGHT if name in found}


ALL_RIGHT = dict.fromkeys(RIGHT, 1)


@pytest.fixture
def replicas(tmp_path):
    path = str(tmp_path / "jobs.db")
    with JobStore(path) as one, JobStore(path) as other:
        yield one, other


@pytest.fixture
def store(replicas):
    return replicas[0]


@pytest.mark.parametrize("seed", range(4))
def test_pieces_in_any_order_and_repeated_give_the_whole_figures(store, seed):
    rng, requests = random.Random(seed), []
    for step in range(40):
        for _ in range(rng.choice([1, 1, 2])):  # a retry may be cut elsewhere
            pieces = cut(reading(step), *rng.sample(range(99), 3))
            requests += [(step + rng.uniform(0, 3), piece) for piece in pieces]
    for _, request in sorted(requests, key=lambda pair: pair[0]):
        store.add_batch(request)
        if rng.random() < 0.05:
            store.settle()
    assert figures(store) == ALL_RIGHT
    assert store.job("7").coverage["cpu_efficiency"].sampled == 1
    with store.database.reading() as connection:
        track = Track.unpack(connection.execute(tracks.select()).one().data)
    assert len(track.channels) < 20  # the pieces are not kept


@pytest.mark.parametrize("place", [1, 2, 3, 4, 9, 20, 35, -4, -3, -2, -1])
def test_pieces_that_always_go_to_two_replicas_give_no_wrong_figure(replicas, place):
    for step in range(12):
        for replica, piece in zip(replicas, cut(reading(step), place), strict=True):
            replica.add_batch(piece)
    found = figures(replicas[0])
    assert set(found.values()) <= {1} and "avg_ethbw" not in found
    assert ("cpu_efficiency" in found) == (place in (1, 2, 3, 4, -4, -3, -2, -1))


@pytest.mark.parametrize("seed", range(4))
def test_pieces_that_stray_or_are_lost_leave_gaps(replicas, seed):
    """As at a restart between two pieces. The first and the last reading are among them."""
    rng = random.Random(seed)
    for step in range(40):
        pieces = cut(reading(step), rng.randint(10, 35))
        is_whole = step not in (0, 39) and rng.random() < 0.6
        rng.shuffle(pieces)
        for piece in pieces if is_whole else [pieces.pop()]:
            replicas[0].add_batch(piece)
        if not is_whole and rng.random() < 0.5:
            replicas[1].add_batch(pieces[0])
    assert figures(replicas[0]) == ALL_RIGHT
    assert replicas[0].job("7").coverage["avg_ethbw"].sampled < 1


@pytest.mark.parametrize("nics", [((1, 2), (3,)), ((3,), (1, 2))], ids=["goes", "comes"])
def test_a_device_that_comes_or_goes_is_no_cut(store, nics):
    for step in range(200):
        store.add_batch(reading(step, nics=nics[step >= 100]))
    assert figures(store)["avg_ethbw"] == pytest.approx(1, abs=0.02)


async def test_a_scope_past_the_limit_is_counted_and_gives_no_partial_figure(tmp_path, monkeypatch):
    monkeypatch.setattr(cut_scopes, "MOST_SERIES", 20)
    exporter = build(JobStoreExporter, {"url": str(tmp_path / "jobs.db")})
    for step in range(6):
        for piece in split(reading(step, 30), 2**20, 9):
            await exporter.send(exporter.select(piece))
    assert set(figures(exporter.store).values()) <= {1}
    assert {one["sender"] for one in exporter.stats.recent_losses()} == {"n1/7"}
    await exporter.stop()


@pytest.mark.parametrize("way", ["pushed", "best effort", "scraped", "relayed"])
async def test_a_host_of_2000_cpus_keeps_its_figures_through_the_tiers(tmp_path, store, way):
    port = free_port()
    rewriting = "{metrics: {exclude: {match_type: strict, metric_names: [cpu_usage_steal]}}}"
    cluster = f"""
receivers: {{otlp: {{protocols: {{http: {{endpoint: "127.0.0.1:{port}"}}}}}}}}
processors: {{filter: {rewriting}, batch: {{send_batch_size: 50, send_batch_max_size: 50}}}}
exporters: {{job_store: {{url: {tmp_path}/jobs.db, best_effort: {way == "best effort"}}}}}
service:
  pipelines: {{metrics: {{receivers: [otlp], processors: [filter, batch], exporters: [job_store]}}}}
"""
    node = f"""
receivers: {{otlp: {{protocols: {{http: {{endpoint: "127.0.0.1:{free_port()}"}}}}}}}}
processors: {{filter: {rewriting}, batch: {{send_batch_size: 1500, send_batch_max_size: 1500}}}}
exporters: {{otlp_http: {{endpoint: "http://127.0.0.1:{port}"}}}}
service:
  pipelines: {{metrics: {{receivers: [otlp], processors: [filter, batch], exporters: [otlp_http]}}}}
"""
    async with running(cluster) as upper, running(node) as lower:
        tier = lower if way in ("scraped", "relayed") else upper
        outlet = tier.section("receivers")[0].context.outlet
        for step in range(3):
            sent = Batch.decode(Signal.METRICS, reading(step, 2000).encode())
            await (
                outlet.offer_foreign(sent, "n1") if way == "scraped" else outlet.deliver(sent, 60)
            )
    assert figures(store) == ALL_RIGHT and store.job("7").cpus == 2000


def traffic(step, counts, stacked=()):
    """`counts` are MiB by interface."""
    values = {("net_bytes_recv", ("interface", name)): n * MIB for name, n in counts.items()}
    values |= {("system.network.stacked", ("interface", name)): 1 for name in stacked}
    return batch(JOB, START + step * STEP, values)


def ethernet(store):
    store.settle()
    job = store.job("7")
    return round(job.metrics["avg_ethbw"], 2), job.coverage["avg_ethbw"].sampled


def test_containers_that_come_and_go_cost_no_figure(store):
    for step in range(40):
        counts = {"eth0": 3 * step * STEP, f"veth{step // 2}": 50}
        store.add_batch(traffic(step, counts, [f"veth{step // 2}"]))
    assert ethernet(store) == (3, 1)


def test_a_cut_just_before_a_new_device_does_not_undo_the_time_without_it(store):
    for step in range(101):
        counts = {"eth0": 3 * step * STEP} | ({"eth1": 0} if step >= 90 else {})
        for piece in cut(traffic(step, counts), 1):
            store.add_batch(piece)
    assert ethernet(store) == (3, 0.99)


@pytest.mark.parametrize("steps", [40, 400])
@pytest.mark.parametrize("away", [0, 5])
def test_a_device_that_counts_afresh_does_not_give_the_job_the_others_past(store, steps, away):
    """As when a driver is loaded again, or one of two file systems is mounted again."""
    for step in range(steps + 1):
        counts = {"eth0": 10**7 + 2 * step * STEP}
        if not 20 <= step < 20 + away:
            counts["eth1"] = 10**6 + step * STEP if step < 20 else (step - 19 - away) * STEP
        store.add_batch(traffic(step, counts))
    assert ethernet(store) == (3, pytest.approx(1 - (1 + away) / steps, abs=0.001))


def packed(steps, rng):
    """One scope with all those readings, each series' points together and in any order."""
    [(resource, first)], *_ = (every := [reading(step).parts for step in steps])
    table = np.stack([frame.row.reshape(3, -1) for [(_, frame)] in every], axis=2)
    table = table[:, :, rng.sample(range(len(steps)), len(steps))]
    layout = Layout(first.layout.scope, (one for one in first.layout.series for _ in steps))
    return Batch(Signal.METRICS, [(resource, Frame(layout, table.ravel()))])


@pytest.mark.parametrize("most_points", [10_000, 100])
async def test_several_readings_in_one_scope_are_not_added_up(tmp_path, most_points):
    exporter, rng = build(JobStoreExporter, {"url": str(tmp_path / "jobs.db")}), random.Random(1)
    for first in range(0, 40, 5):
        for piece in split(packed(range(first, first + 5), rng), 2**20, most_points):
            await exporter.send(exporter.select(piece))
    assert figures(exporter.store) == ALL_RIGHT
    assert exporter.store.job("7").coverage["cpu_efficiency"].sampled == 1
    exporter.store.close()
