"""Relabelling and `file_sd_configs`, beside a real Prometheus."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from racktel.api import ConfigError
from racktel.receivers.prometheus.source import PrometheusSource
from racktel.testing import build, points, poll
from tests.support import eventually

PAGE = """# TYPE rpc_total counter
rpc_total{code="200",Path="/A",tmp_x="1"} 3
rpc_total{code="500",Path="/b",peer="500"} 4
go_threads 9
old_name{rack="own"} 5
request{line="%s"} 1
"""


@pytest.fixture
def port():
    class Exporter(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write((PAGE % unquote(self.path)).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Exporter) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server.server_port
        server.shutdown()


def rule(sources, target="", **keys):
    return {
        "source_labels": sources.split(),
        **({"target_label": target} if target else {}),
        **keys,
    }


def test_series_are_those_of_prometheus(port, processes, tmp_path):
    (tmp_path / "a.json").write_text(
        json.dumps([{"targets": ["http://a.invalid/x", "skip:1"], "labels": {"rack": "r1"}}])
    )
    (tmp_path / "b.yml").write_text(
        "- targets: ['b.invalid:9']\n  labels: {__meta_row_n: 7, __metrics_path__: /own, job: j2}\n"
    )
    job = {
        "job_name": "probe",
        "scrape_interval": "1s",
        "params": {"module": ["m", "n"]},
        "static_configs": [{"targets": ["c.invalid:9"], "labels": {"__param_size": "64"}}],
        "file_sd_configs": [{"files": [f"{tmp_path}/*.json", f"{tmp_path}/b*.yml"]}],
        "relabel_configs": [
            rule("__address__", action="drop", regex="skip:.*"),
            rule("__address__", "__param_target"),
            rule("__param_target", "instance"),
            rule("__address__", "shard", action="hashmod", modulus=1000),
            {"target_label": "__address__", "replacement": f"127.0.0.1:{port}"},
            rule(
                "__meta_filepath __scheme__",
                "file",
                regex=r".*/(?P<n>\w+)\..*;(.*)",
                replacement="${n}-$2$9",
            ),
            rule("__scrape_interval__", "every"),
            {"action": "labelmap", "regex": "__meta_row_(.+)", "replacement": "row_$1"},
        ],
        "metric_relabel_configs": [
            rule("__name__", action="keep", regex="rpc.*|old_name|request"),
            rule("shard", "peer", action="dropequal"),
            rule("__name__", "__name__", regex="old_(.*)", replacement="new_$1"),
            rule("Path", "path", action="lowercase"),
            rule("job instance", "whose", action="uppercase"),
            rule("code", "code", regex="2..", replacement=""),
            rule("code", "class_$1", regex="(5).*", replacement="yes"),
            {"action": "labeldrop", "regex": "tmp_.*|Path"},
        ],
    }
    ours = {
        frozenset(
            {
                "__name__": one.metric.name,
                "job": one.resource["service.name"],
                "instance": one.resource["service.instance.id"],
                **one.attributes,
            }.items()
        ): one.value
        for one in poll(PrometheusSource, {"config": {"scrape_configs": [job]}})
        if not one.metric.name.startswith("racktel")
    }
    assert len(ours) == 15
    query = processes.prometheus({"scrape_configs": [job]})
    eventually(lambda: len(query("up")) == 3)
    rows = query('{job!="",__name__!~"scrape_.*"}')
    assert ours == {frozenset(labels.items()): value for labels, value in rows}


async def test_files_are_followed_and_a_bad_entry_costs_only_itself(port, tmp_path):
    def group(name):
        return {"targets": [f"127.0.0.1:{port}"], "labels": {"instance": name}}

    def save(name, text):
        (tmp_path / "next").write_bytes(text.encode())
        (tmp_path / "next").replace(tmp_path / name)

    async def until(check):
        async with asyncio.timeout(60):
            while not check():
                await asyncio.sleep(0.02)

    def names():
        return {target.attributes["service.instance.id"] for target in source.targets()}

    bad = [{"targets": ["a/b", 5]}, {"target": "x"}, "text"]
    save("a.json", "\ufeff" + json.dumps([*bad, group("a")], indent="\t").replace("\n", "\r\n"))
    job = {
        "job_name": "j",
        "scrape_interval": "50ms",
        "file_sd_configs": [{"files": [f"{tmp_path}/*.json"]}],
    }
    source = build(PrometheusSource, {"config": {"scrape_configs": [job]}})
    await source.start()
    try:
        assert names() == {"a"} and "group 1 is left out" in source.stats.last_error
        (first,) = source.targets()
        save("a.json", '[{"targets": [')
        save("b.json", json.dumps([group("b")]))
        await until(lambda: names() == {"a", "b"} and "not JSON" in source.stats.last_error)
        assert first in source.targets()

        def values_of_a():
            found = (one for batch in source.context.outlet.batches for one in points(batch))
            own = (one for one in found if one.resource["service.instance.id"] == "a")
            return [one.value for one in own if one.metric.name == "go_threads"]

        await until(values_of_a)
        (tmp_path / "a.json").unlink()
        await until(lambda: values_of_a()[-1] is None)
        assert names() == {"b"}
    finally:
        await source.stop()


def test_the_sample_limit_counts_what_is_kept(port):
    job = {
        "job_name": "j",
        "static_configs": [{"targets": [f"127.0.0.1:{port}"]}],
        "sample_limit": 1,
    }
    job["metric_relabel_configs"] = [
        rule("code", "peer", action="keepequal"),
        rule("code", action="keep", regex=".+"),
    ]
    found = poll(PrometheusSource, {"config": {"scrape_configs": [job]}})
    assert [one.value for one in found if one.metric.name in ("rpc_total", "up")] == [4, 1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"relabel_configs": [rule("a")]}, "needs a `target_label`"),
        ({"relabel_configs": [rule("a", "b", action="hashmod")]}, "`modulus`"),
        ({"metric_relabel_configs": [rule("a", action="drop", regex="(")]}, "regular expression"),
        ({"file_sd_configs": [{"files": ["targets.txt"]}]}, "must end in .json"),
    ],
)
def test_wrong_rules_are_refused(keys, message):
    job = {"job_name": "j", "static_configs": [{"targets": ["localhost:1"]}], **keys}
    with pytest.raises(ConfigError, match=message):
        build(PrometheusSource, {"config": {"scrape_configs": [job]}})
