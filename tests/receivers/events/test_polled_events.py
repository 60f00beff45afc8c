"""Events of BMCs, SPDK and DAOS: the real sources, against stand-ins for those."""

import os
import time
from datetime import UTC, datetime

import pytest

from racktel.receivers.events import folding
from racktel.receivers.health import HealthSource
from racktel.receivers.spdk.source import SpdkSource
from racktel.testing import build
from tests.fake_daos import POOL, FakeDaos, failure, pool, success
from tests.fake_spdk import FakeSpdk
from tests.log_records import records, until
from tests.receivers.events.rig import brief, poll, sent, watching
from tests.receivers.test_redfish import link, status, world  # noqa: F401
from tests.receivers.test_redfish_logs import bmc  # noqa: F401

# ruff: noqa: F811

THERMAL = "/redfish/v1/Chassis/1/Thermal"


def set_fan(machine, health):
    machine.tree[THERMAL]["Fans"][1] |= status(health)


async def test_a_fan_fails_on_its_own_host_and_recovers_across_a_restart(
    world, tmp_path, monkeypatch
):
    first, second = await world.bmc(), await world.bmc()
    targets = [{"endpoint": first.url, "host": "n1"}, {"endpoint": second.url, "host": "n2"}]
    source = world.source(targets=targets)
    async with watching(tmp_path, source) as receiver:
        for health in "OK", "Warning", "Critical", "Critical":
            set_fan(second, health)
            await poll(source)
    assert [(e.host, e.kind, e.nature, e.part, e.count) for e in sent(receiver)] == [
        ("n2", "part_degraded", "wear", "fan:1/1", 1),
        ("n2", "part_failed", "hardware", "fan:1/1", 1),
    ]
    failed = sent(receiver)[1]
    assert failed.summary.endswith("(Simulated fan 2)") and failed.ends == ("part_degraded",)
    monkeypatch.setattr(folding, "CONFIRM_SECONDS", 0)
    async with watching(tmp_path, source) as receiver:
        await poll(source)
        tree, second.tree = second.tree, {}  # a BMC that does not answer ends nothing
        await poll(source)
        second.tree = tree
        set_fan(second, "OK")
        await poll(source)
        await poll(source)
    confirmed, recovered = sent(receiver)
    assert confirmed.id == failed.id and confirmed.until > failed.until
    assert (recovered.host, recovered.kind, recovered.part) == ("n2", "part_recovered", "fan:1/1")


@pytest.mark.parametrize("others", [0, 1])
async def test_only_a_single_bmc_is_this_machines(world, tmp_path, monkeypatch, others):
    monkeypatch.setenv("RACKTEL_HOST", "head")
    machines = [await world.bmc() for _ in range(1 + others)]
    set_fan(machines[0], "Critical")
    source = world.source(*machines)
    async with watching(tmp_path, source) as receiver:
        await poll(source)
    host = machines[0].url.removeprefix("http://") if others else "head"
    assert [event.host for event in sent(receiver)] == [host]


@pytest.mark.parametrize("is_blade", [False, True])
async def test_a_rollup_or_a_part_of_a_blade_proves_no_fault(world, tmp_path, is_blade):
    machine = await world.bmc()
    if is_blade:
        machine.tree["/redfish/v1/Systems"]["Members"] += [link("/redfish/v1/Systems/2")]
        machine.tree["/redfish/v1/Systems/2"] = status()
        set_fan(machine, "Critical")
    else:
        machine.tree["/redfish/v1/Chassis/1"] |= status(HealthRollup="Critical")
    source = world.source(machine)
    async with watching(tmp_path, source) as receiver:
        await poll(source)
    assert [(event.kind, event.nature) for event in sent(receiver)] == [("part_failed", "unclear")]


async def test_new_entries_of_a_bmcs_log_are_events_at_our_time(bmc, tmp_path):
    (tmp_path / "site.yaml").write_text("- {log: bmc, match: 'Acme.1.Hot: ', kind: bmc_fault}")
    bmc.add("long ago", Severity="Critical", SensorType="Memory")
    source, began = bmc.source(), time.time()
    wrong_zone = datetime.fromtimestamp(began - 7200, UTC).isoformat()
    critical = {"Severity": "Critical", "Created": wrong_zone}
    async with watching(tmp_path, source, patterns_file=str(tmp_path / "site.yaml")) as receiver:
        await source.start()
        await until(lambda: records(source))
        bmc.add("Multi-bit error at DIMM_A1", MessageId="IDRAC.2.8.MEM0001", **critical)
        bmc.add("Correctable ECC logging limit reached", SensorType="Memory", **critical)
        bmc.add("Export failed", MessageId="IDRAC.2.7.SWC9005", **critical)
        bmc.add("Fan 2", SensorType="Fan", EntryCode="Deassert", **critical)
        bmc.add("root logged in", Severity="OK")
        bmc.add("whatever", MessageId="Acme.1.Hot")
        await until(lambda: len(records(source)) == 7)
        await source.stop()
    assert brief(receiver) == [
        ("bmc_fault", "memory"), ("bmc_warning", "memory"), ("bmc_warning", "bmc"),
        ("bmc_fault", "host"),
    ]  # fmt: skip
    assert all(event.host == "n1" and event.time >= began for event in sent(receiver))


async def test_spdk_devices(tmp_path):
    bdevs = {"Nvme0n1": "NVMe disk", "Nvme1n1": "NVMe disk", "volume": "Logical Volume"}
    errors, health = {"aborted": 5}, {"critical_warning": 0, "media_errors": 2}
    array = {"name": "r", "num_base_bdevs": 2, "num_base_bdevs_discovered": 2}
    results = {
        "bdev_get_iostat": lambda _: {
            "tick_rate": 1,
            "bdevs": [{"name": n, "io_error": errors if n == "Nvme0n1" else {}} for n in bdevs],
        },
        "bdev_get_bdevs": lambda _: [{"name": n, "product_name": p} for n, p in bdevs.items()],
        "bdev_raid_get_bdevs": [array],
        "bdev_nvme_get_controllers": [{"name": "Nvme0"}],
        "bdev_nvme_get_controller_health_info": health,
    }
    with FakeSpdk(results | {"rpc_get_methods": [*results]}) as spdk:
        login = {"username": "user", "password": "pä$s"}
        source = build(SpdkSource, {"endpoint": spdk.endpoint, "health_interval": 0} | login)
        async with watching(tmp_path, source) as receiver:
            await poll(source)  # the errors so far are of no known time
            errors["aborted"], array["num_base_bdevs_discovered"] = 8, 1
            health |= {"critical_warning": 8, "media_errors": 3}
            del bdevs["Nvme1n1"], bdevs["volume"]
            await poll(source)
            errors["aborted"], array["num_base_bdevs_discovered"] = 0, 2  # a reset is no error
            bdevs["Nvme1n1"] = "NVMe disk"
            await poll(source)
        await source.close()
    assert sorted((event.kind, event.part, event.count) for event in sent(receiver)) == [
        ("device_back", "bdev:Nvme1n1", 1),
        ("device_back", "raid:r", 1),
        ("device_error", "bdev:Nvme0n1", 3),
        ("device_failed", "disk:Nvme0", 1),
        ("device_removed", "bdev:Nvme1n1", 1),
        ("disk_error", "disk:Nvme0", 1),
        ("raid_degraded", "raid:r", 1),
    ]


async def test_daos_ranks_and_rebuilds(tmp_path, monkeypatch):
    daos = FakeDaos(tmp_path / "bin", "2.8.0")
    monkeypatch.setenv("PATH", f"{daos.folder}:{os.environ['PATH']}")
    monkeypatch.setenv("RACKTEL_HOST", "head")
    source = build(HealthSource, {"ask_servers": True})

    async def check(state, rebuild):
        members = [{"rank": n, "state": "joined", "fault_domain": f"/r/s{n}.x"} for n in range(4)]
        members[3]["state"] = state
        daos.say(
            "dmg", "*", success({"members": members}) if state else failure(-1025), int(not state)
        )
        daos.say("daos", "pool query*", success(pool("2.8.0", 16, rebuild)))
        await poll(source)

    async with watching(tmp_path, source) as receiver:
        for states in ("joined", "idle"), ("excluded", "busy"), ("", "busy"), ("starting", "done"):
            await check(*states)
        assert [fault.kind for fault in receiver._folder.faults()] == ["rank_down"]
        await check("joined", "done")
    assert sorted((event.kind, event.host, event.part) for event in sent(receiver)) == [
        ("rank_down", "s3", "daos_rank:3"),
        ("rank_up", "s3", "daos_rank:3"),
        ("rebuild", "head", "daos_pool:tank"),
        ("rebuild_ended", "head", "daos_pool:tank"),
    ]
    assert any(event.concerns(f"daos_pool:{POOL}") for event in sent(receiver))
