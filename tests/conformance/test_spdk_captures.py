import json
import re

import pytest

from racktel.receivers.spdk import histogram
from racktel.receivers.spdk.source import SpdkSource
from racktel.testing import poll, value
from tests.conformance.reference import spdk_replies
from tests.fake_spdk import FakeSpdk
from tests.support import shared

RELEASES = ["v23.09", "v26.09-pre"]


def collected(capture, path=None, replies=None):
    with FakeSpdk(replies or spdk_replies(capture), path, "u:p") as fake:
        settings = {"endpoint": fake.endpoint, "username": "u", "password": "p", "timeout": "60s"}
        found = poll(SpdkSource, settings)
    assert all(re.search("_get_", method) for method in fake.calls)
    return found


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("kind", ["minimal", "target", "initiator", "scale1000"])
def test_every_number_of_iostat_is_there_under_its_opi_name(kind, release, tmp_path):
    replies = spdk_replies(f"{kind}-{release}")
    found = collected(f"{kind}-{release}", tmp_path / "s" if kind == "target" else None)
    ours = {(p.metric.name, p.attributes.get("name")): p.value for p in found}
    for bdev in json.loads(replies["bdev_get_iostat"](None))["result"]["bdevs"]:
        for field, number in bdev.items():
            if isinstance(number, int):
                assert ours[f"dpu_{field}", bdev["name"]] == number
    for bdev in json.loads(replies["bdev_get_bdevs"](None))["result"]:
        assert ours["dpu_num_blocks", bdev["name"]] == bdev["num_blocks"]
    reasons = {p.attributes.get("reason") for p in found}
    assert value(found, "racktel.source.up") == 1 and not reasons & {"bad_reply", "duplicate"}


@pytest.mark.parametrize("release", RELEASES)
def test_the_target_and_its_host(release):
    found = collected(f"target-{release}")
    assert value(found, "spdk.bdev.errors", name="EE_Malloc6") == 5
    assert [value(found, "spdk.raid.degraded", name=n) for n in ("Raid1", "RaidWaiting")] == [0, 1]
    assert value(found, "spdk.lvstore.size") > value(found, "spdk.lvstore.free") > 0
    assert 0 < value(found, "spdk.reactor.time", core="0", state="busy") < 60
    assert value(found, "spdk.nvmf.subsystem.namespaces", nqn="nqn.2016-06.io.spdk:cnode1") == 2
    assert value(found, "spdk.bdev.latency", name="Delay0").observations > 0
    found = collected(f"initiator-{release}")
    assert value(found, "spdk.nvme.media_errors", controller="Nvme0") == 0
    assert not any(point.metric.name == "spdk.nvme.temperature" for point in found)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("which", ["", ".Delay0", ".t2"])
def test_histograms_agree_with_spdks_own_script(release, which):
    folder = shared(f"spdk/captures/target-{release}")
    ours = histogram.fold(
        json.loads((folder / f"bdev_get_histogram{which}.json").read_text())["result"]
    )
    rows = re.findall(
        r"- +([\d.]+):.*\( *(\d+)\)", (folder / f"oracle.histogram{which}.txt").read_text()
    )
    for index, bound in enumerate(histogram.BOUNDS):
        assert ours[: index + 1].sum() == sum(
            int(n) for end, n in rows if float(end) <= bound * 1e6
        )


@pytest.mark.parametrize("release", RELEASES)
def test_a_target_that_has_not_started_is_down(release, caplog):
    reply = shared(f"spdk/captures/errors-{release}/bdev_get_iostat.before_init.json").read_bytes()
    assert value(collected("", replies={"bdev_get_iostat": reply}), "racktel.source.up") == 0
    assert "framework_start_init" in caplog.text
