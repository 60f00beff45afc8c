import base64
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from racktel.model.points import points
from racktel.receivers.spdk.source import SpdkSource
from racktel.testing import build, poll, value
from tests.fake_spdk import FakeSpdk


def target(*names):
    stats = [{"name": n, "bytes_read": 512, "read_latency_ticks": 50} for n in names]
    return {
        "bdev_get_iostat": {"tick_rate": 100, "bdevs": stats},
        "bdev_get_bdevs": [{"name": name, "num_blocks": 8} for name in names],
    }


@pytest.fixture(params=["socket", "proxy"])
async def spdk(request, tmp_path):
    with FakeSpdk(target("é"), tmp_path / "s" if request.param == "socket" else None) as fake:
        settings = {"endpoint": fake.endpoint, "username": "user", "password": "pä$s"}
        source = build(SpdkSource, settings | {"histogram_interval": "0"})

        async def once():
            return [p for p in points(await source.poll_now()) if p.value is not None]

        fake.poll = once
        yield fake
        await source.close()


async def test_only_listed_methods_are_asked_and_costly_ones_only_when_bdevs_change(spdk):
    await spdk.poll()
    found = await spdk.poll()
    assert value(found, "dpu_num_blocks", name="é", url=spdk.endpoint) == 8
    assert value(found, "spdk.bdev.operation_time", operation="read") == 0.5
    assert spdk.calls == ["rpc_get_methods", "bdev_get_iostat", "bdev_get_bdevs", "bdev_get_iostat"]
    spdk.results = target("new")
    assert {p.attributes.get("name") for p in await spdk.poll()} == {"new", None}


async def test_a_restart_is_survived_and_the_new_methods_are_learnt(spdk):
    await spdk.poll()
    spdk.results["bdev_get_iostat"] = b""
    found = await spdk.poll()
    assert value(found, "racktel.source.up") == 0
    assert not any(p.metric.name.startswith("dpu") for p in found)
    mirror = {"name": "m", "state": "online", "num_base_bdevs": 2, "num_base_bdevs_discovered": 1}
    spdk.results = target("é") | {"bdev_raid_get_bdevs": [mirror], "thread_get_stats": {"odd": 1}}
    found = await spdk.poll()
    assert (value(found, "spdk.raid.degraded"), value(found, "spdk.raid.online")) == (1, 1)
    assert value(found, "racktel.source.problems", reason="bad_reply") == 1
    assert value(found, "dpu_bytes_read") == 512


async def test_a_histogram_does_not_fall_when_a_channel_closes(spdk):
    def histogram(count):
        counts = base64.b64encode(np.array([0, count, 0, 0], "<u8").tobytes()).decode()
        return {"histogram": counts, "bucket_shift": 1, "tsc_rate": 1000}

    totals = []
    for count in 10, 3, 5:
        spdk.results["bdev_get_histogram"] = histogram(count)
        found = value(await spdk.poll(), "spdk.bdev.latency")
        totals.append(found.buckets[found.bounds.index(0.002)])
    assert totals == [10, 10, 12]


def test_a_wrong_password_is_named_but_not_shown(caplog):
    with FakeSpdk(target("a")) as fake:
        found = poll(SpdkSource, {"endpoint": fake.endpoint, "username": "u", "password": "hush"})
    assert value(found, "racktel.source.up") == 0
    assert "refused the login" in caplog.text and "hush" not in caplog.text


async def test_geometry_outlasts_a_failed_inventory_and_is_asked_for_again(spdk, monkeypatch):
    monkeypatch.setattr("racktel.receivers.spdk.source._INVENTORY_RETRY_SECONDS", 0)
    spdk.results |= target("a", "gone")
    await spdk.poll()
    spdk.results |= target("a", "b") | {"bdev_get_bdevs": None}
    found = await spdk.poll()
    assert [p.attributes["name"] for p in found if p.metric.name == "dpu_num_blocks"] == ["a"]
    spdk.results |= target("a", "b")
    assert value(await spdk.poll(), "dpu_num_blocks", name="b") == 8


async def test_one_odd_drive_does_not_hide_the_others_health(spdk):
    replies = {"odd": ["unexpected"], "well": {"temperature_celsius": 40}}
    spdk.results["bdev_nvme_get_controllers"] = [{"name": name} for name in replies]
    spdk.results["bdev_nvme_get_controller_health_info"] = lambda params: replies[params["name"]]
    assert value(await spdk.poll(), "spdk.nvme.temperature", controller="well") == 40


def test_a_socket_path_that_is_too_long_is_named(caplog):
    poll(SpdkSource, {"endpoint": "unix:///" + "x" * 200})
    assert "too long" in caplog.text


def test_collect_prints_every_digit_of_a_byte_count(tmp_path):
    results = target("a")
    results["bdev_get_iostat"]["bdevs"][0]["bytes_read"] = 123456789012345
    with FakeSpdk(results, tmp_path / "s") as fake:
        (tmp_path / "c.yaml").write_text(f"receivers:\n  spdk:\n    endpoint: {fake.endpoint}\n")
        command = [Path(sys.executable).with_name("racktel"), "collect", tmp_path / "c.yaml"]
        assert b" 123456789012345 " in subprocess.check_output(command)
