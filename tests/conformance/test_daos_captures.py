"""Names, labels, types and values against DAOS's own exporter, on every capture."""

import math
import re

import pytest

from racktel.formats.prometheus.store import render_batch
from racktel.receivers.daos import read_clients, read_dumps
from racktel.receivers.daos.source import DaosSource
from racktel.testing import build
from tests.conformance.reference import load_daos_capture, read
from tests.support import parse_exposition, sample, shared

CAPTURES = sorted(path.name for path in shared("daos/captures").iterdir())
pytestmark = pytest.mark.usefixtures("private_ipc")


async def exported(capture):
    load_daos_capture(capture)
    source = build(DaosSource, {"names": capture[:3]})
    text = b"".join(render_batch(await source.poll_now())).decode()
    await source.close()
    assert not source.stats.errors
    return "\n".join(line for line in text.split("\n") if "racktel_" not in line)


@pytest.mark.parametrize("capture", [c for c in CAPTURES if not re.search("aarch64|unreg", c)])
async def test_equal_to_the_real_exporter(capture):
    [oracle] = shared("daos/captures", capture).glob("*.prom.gz")
    theirs, ours = read(oracle).decode(), await exported(capture)
    added = {"host", "instance", "daos_jobid", *(["jobid"] if capture.startswith("2.6") else [])}
    expected = {k: 0 if math.isnan(v) else v for k, v in parse_exposition(theirs).items()}
    assert parse_exposition(ours, added) == pytest.approx(expected, rel=1e-12)
    assert set(re.findall("^# TYPE.*", ours, re.M)) == set(re.findall("^# TYPE.*", theirs, re.M))


@pytest.mark.parametrize("capture", [c for c in CAPTURES if "aarch64" in c])
async def test_aarch64_equals_daos_metrics(capture):
    series = parse_exposition(await exported(capture))
    rows = [line.split(",") for line in shared("daos/captures", capture, "clients.csv").open()]
    values = {row[0]: row[2] for row in rows[1:] if row[1:2] in (["counter"], ["gauge"])}
    checked = 0
    for path, number in values.items():
        if found := re.search(
            r"/(xferred/\w+|dfs/ops/\w+|demo/(counter|gauge|linked/counter))$", path
        ):
            name = found[1].replace("xferred", "pool_xferred").replace("/", "_").lower()
            assert sample(series, f"client_{name}") == int(number)
            checked += 1
        elif found := re.search(r"/io/latency/(\w+)/(\w+)$", path):
            assert sample(series, f"client_io_latency_{found[1]}", size=found[2]) == int(number)
    assert checked >= 3


@pytest.mark.parametrize("capture", [c for c in CAPTURES if "unreg" in c])
async def test_unlinked_clients_are_found(capture):
    series = parse_exposition(await exported(capture))
    assert len([1 for name, _ in series if name == "client_pool_xferred_update"]) == 2


@pytest.mark.parametrize(
    "dump", sorted(shared("daos/captures").glob("*/dump")), ids=lambda p: p.parts[-2]
)
def test_a_real_dump_has_the_metrics_and_types_of_a_real_segment(dump):
    load_daos_capture(dump.parent.name)
    [live], [dumped] = read_clients(), read_dumps(dump)

    def shape(client):
        return {
            re.sub(r"^\d+|[0-9a-f-]{36}", "", path): (one.type, [high for high, _ in one.buckets])
            for path, one in client.metrics.items()
        }

    assert shape(dumped) == shape(live)
    assert (dumped.jobid, dumped.pid) == ("ior-dump", 41002)
    row = re.search(r"xferred/update,(\d+)", next(dump.iterdir()).read_text())
    assert dumped.bytes_written == int(row[1])
