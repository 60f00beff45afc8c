import asyncio
import json
from collections import Counter, defaultdict

import pytest

from racktel.model.points import points
from racktel.receivers.redfish.metrics import MEASUREMENTS
from racktel.receivers.redfish.source import RedfishSource
from racktel.testing import build, poll, value
from tests.conformance.reference import ServedTree
from tests.support import shared

TREES = sorted(path.stem for path in shared("redfish/expected").iterdir())
READINGS = "reading_", "power_consumed", "power_input", "power_output", "last_power", "line_input"


def readings(found):
    """{(chassis, kind): Counter of values}"""
    groups = defaultdict(Counter)
    for point in found:
        for kind, prefix in MEASUREMENTS.items():
            if point.metric.name.removeprefix(f"{prefix}_").startswith(READINGS):
                groups[point.attributes["chassis"], kind][point.value] += 1
    return groups


def assert_expected(found, tree):
    rows = json.loads(shared(f"redfish/expected/{tree}.json").read_text())["readings"]
    expected = defaultdict(lambda: defaultdict(Counter))
    for row in rows:
        # A Sensor in RPM may repeat its Reading as SpeedRPM.
        if row["live"] and "/Chassis/" in row["path"] and row["pointer"] != "/SpeedRPM":
            expected[row["path"].split("/")[4], row["kind"]][row["source"]][row["value"]] += 1
    ours = readings(found)
    for (chassis, kind), sources in expected.items():
        wanted = sources["legacy"] or sources["sensor"]
        if wanted and kind != "untyped":
            assert ours.pop((chassis, kind)) == wanted, (chassis, kind)
    for key, left in ours.items():
        assert left <= expected[key]["excerpt"], key


@pytest.mark.parametrize("tree", TREES)
async def test_each_sensor_once_with_one_session_and_little_polling(processes, tree):
    bmc = ServedTree(processes, tree, "--auth", "session")
    source = build(RedfishSource, bmc.settings | {"collection_interval": "100s"})
    assert_expected(list(points(await source.poll_now())), tree)
    discovery = bmc.stats()["requests"]
    found = list(points(await source.poll_now()))
    assert_expected(found, tree)
    assert value(found, "redfish.health", kind="system", member_id=_first_system(found)) in (
        0,
        1,
        2,
    )
    assert not source.stats.errors.keys() - {"skipped_resource"}
    polled = bmc.stats()["requests"] - discovery
    await source.close()
    stats = bmc.stats()
    assert (stats["logins"], stats["open_sessions"]) == (1, 0) and stats["max_in_flight"] <= 2
    assert polled < discovery / 2


def _first_system(found):
    return next(p.attributes["member_id"] for p in found if p.attributes.get("kind") == "system")


@pytest.mark.parametrize(
    "switches",
    [
        "--auth basic --page-size 3",
        "--auth both --redirect-slash --expand partial",
        "--expand reject --busy-every 40",
        "--expand ignore --page-size 7",
    ],
)
def test_awkward_servers(processes, switches):
    bmc = ServedTree(processes, "dmtf-liquid-cooled", *switches.split())
    assert_expected(poll(RedfishSource, bmc.settings), "dmtf-liquid-cooled")


async def test_expired_and_exhausted_sessions(processes):
    bmc = ServedTree(processes, "dmtf-rackmount1", *"--auth both --max-sessions 1".split())
    brief = ServedTree(processes, "dmtf-rackmount1", *"--auth session --session-ttl 2".split())
    sources = [build(RedfishSource, served.settings) for served in (bmc, bmc, brief)]
    for pause in 0, 2.1:
        await asyncio.sleep(pause)
        for source in sources:
            assert_expected(list(points(await source.poll_now())), "dmtf-rackmount1")
    for source in sources:
        await source.close()
    assert bmc.stats()["logins"] == 1 and brief.stats()["logins"] >= 2


@pytest.mark.parametrize("auth", ["session", "basic"])
async def test_a_wrong_password_is_not_tried_again_at_once(processes, auth):
    bmc = ServedTree(processes, "dmtf-rackmount1", "--auth", auth, "--password", "other")
    source = build(RedfishSource, bmc.settings)
    for _ in range(3):
        assert value(list(points(await source.poll_now())), "racktel.source.up") == 0
    await source.close()
    assert "refused the login" in source.stats.last_error
    assert bmc.stats()["by_status"]["401"] <= 2
