"""OPI's own files, and the event logs of the captured BMCs."""

import gzip
import json

import pytest
import yaml

from racktel.formats.influx.parser import LineConverter, parse_lines
from racktel.formats.prometheus.store import render_batch
from racktel.receivers.redfish.source import RedfishSource
from racktel.testing import build
from tests.conformance.reference import ServedTree
from tests.log_records import records, until
from tests.support import parse_exposition, racktel, sample, shared

TREES = sorted(path.stem for path in shared("redfish/expected").iterdir())


def test_opis_configuration_converts_and_validates(tmp_path):
    """It names a public resolver, so it is never run."""
    result = racktel("convert", shared("telegraf/opi/telegraf.conf"))
    converted = yaml.safe_load(result.stdout)
    assert list(converted["receivers"]) == ["redfish", "spdk", "nginx", "host", "dns_query"]
    assert list(converted["exporters"]) == ["debug", "otlp_grpc", "influxdb"]
    parts = "cpu mem net disk netstat ethtool kernel pressure".split()
    assert converted["receivers"]["host"]["parts"] == parts
    assert "`include_fields` is not carried over" in result.stderr
    (tmp_path / "racktel.yaml").write_text(result.stdout)
    assert racktel("validate", tmp_path / "racktel.yaml").returncode == 0


def test_opis_lines_answer_its_queries():
    lines, errors = parse_lines(shared("telegraf/opi/sample.lp").read_bytes(), "", 0)
    assert len(lines) == 19 and not errors
    series = parse_exposition(b"".join(render_batch(LineConverter("in").batch(lines))).decode())
    assert sample(series, "net_bytes_recv_total", host="52ee5c75df01") == 13986
    assert sample(series, "mem_free") == 100370612224
    assert sample(series, "nginx_requests") == 2
    assert sample(series, "dpu_bytes_read", name="Malloc0") == 36864
    assert sample(series, "redfish_thermal_fans_reading_rpm", name="BaseBoard System Fan") == 2100


@pytest.mark.parametrize("tree", TREES)
async def test_each_captured_log_entry_comes_once(processes, tmp_path, tree):
    captured = json.loads(gzip.decompress(shared(f"redfish/trees/{tree}.json.gz").read_bytes()))
    logs = {
        path: body.get("Members", [])
        for path, body in captured.get("resources", captured).items()
        if "/LogServices/" in path and path.endswith("/Entries")
    }
    expected = sorted((path[12:-8], entry["Id"]) for path in logs for entry in logs[path])
    bmc = ServedTree(processes, tree, "--auth", "session", "--page-size", "3")
    settings = bmc.settings | {"event_logs": {"directory": str(tmp_path), "interval": "20ms"}}

    def fewest_reads():
        asked = bmc.stats()["by_path"]
        return min((asked.get(f"GET {path}", 0) for path in logs if logs[path]), default=None)

    sent = []
    for _ in range(2):
        source, before = build(RedfishSource, settings), fewest_reads()
        source.context.outlet.accepts = lambda signal: signal == "logs"
        await source.start()
        await until(lambda before=before: before is None or fewest_reads() >= before + 5)
        await source.stop()
        sent += [r.attributes for r in records(source)]
    assert sorted((one["redfish.log"], one["redfish.entry_id"]) for one in sent) == expected
    assert bmc.stats()["open_sessions"] == 0
