"""`validate` on files that need the Go Collector."""

import subprocess
import sys

import pytest

from racktel.config.document import parse_document
from racktel.engine.checking import check_config
from racktel.errors import ConfigError

FILE = """
receivers: {otlp: {protocols: {http: }}, kubeletstats: {a: b}, otpl: }
processors:
  tail_sampling:
  transform: {log_statements: ["set(log.body, ParseXML(log.body))"]}
connectors: {spanmetrics: }
exporters: {nop: , datadog/eu: }
service:
  pipelines:
    traces: {receivers: [otlp], processors: [tail_sampling], exporters: [spanmetrics]}
    metrics: {receivers: [spanmetrics, kubeletstats], exporters: [datadog/eu]}
    profiles: {receivers: [otlp], exporters: [nop]}
"""


def check(text):
    return check_config(parse_document(text, "file"))


def test_every_obstacle_is_listed_with_the_way_round_it():
    with pytest.raises(ConfigError) as refusal:
        check(FILE)
    lines = [line for line in str(refusal.value).splitlines() if line.startswith("file:")]
    stay = "spanmetrics kubeletstats tail_sampling ParseXML datadog profiles".split()
    assert [
        n for n in stay if any(f"`{n}`" in one and "stays with" in one for one in lines)
    ] == stay
    assert len(lines) == len(stay) + 1 and "`otpl`; did you mean `otlp`" in str(lines)
    assert str(refusal.value).count("run the Go Collector beside racktel") == 1


def test_an_undefined_processor_is_left_out_only_if_it_cannot_be_a_slip():
    text = """
        receivers: {nop: }
        exporters: {nop: }
        processors: {%s}
        service: {pipelines: {logs: {receivers: [nop], processors: [%s], exporters: [nop]}}}
    """
    config = check(text % ("batch: ", "resource, batch"))
    assert [one.id for one in config.pipelines[0].processors] == ["batch"]
    assert "`resource` is not defined, so it has no action" in config.unhonoured[0]
    slips = ("resource/id: {attributes: []}", "resource"), ("", "redaction"), ("", "attributes")
    for defined, listed in slips:
        with pytest.raises(ConfigError, match="is not defined under") as refusal:
            check(text % (defined, listed))
        assert "Go Collector" not in str(refusal.value)


def test_an_unset_variable_is_empty_and_named_once(monkeypatch, caplog):
    monkeypatch.delenv("POD", raising=False)
    config = check("""
        receivers:
          zipkin: {endpoint: "${env:POD}:9411"}
          prometheus:
            config: {scrape_configs: [{job_name: a, static_configs: [{targets: ["${POD}:8888"]}]}]}
        exporters: {nop: }
        service: {pipelines: {metrics: {receivers: [prometheus], exporters: [nop]}}}
    """)
    (page,) = config.pipelines[0].receivers[0].settings.pages()
    assert page.url == "http://localhost:8888/metrics"
    assert caplog.messages == [
        "file:3: receivers.zipkin.endpoint: the variable POD is not set, so it is empty in 2 places"
    ]


def test_components_that_are_not_configured_are_not_loaded():
    code = """if True:
        import sys
        from racktel.engine.checking import check_config
        from racktel.engine.loading import read_configs
        for tier in "sidecar", "node", "cluster":
            check_config(read_configs([tier]))
        print(*sys.modules)
    """
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    parts = {part for module in loaded for part in module.split(".")}
    assert parts.isdisjoint(
        "transform kubernetes cumulative hostmetrics spans telegraf thrift".split()
    )
