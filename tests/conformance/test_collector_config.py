"""Files written for the Go Collector and for Telegraf. They name outside hosts, so none is run."""

import re

import pytest

from racktel.config.document import parse_document
from racktel.convert.telegraf import Conversion
from racktel.engine.checking import check_config
from racktel.engine.loading import read_configs
from tests.support import racktel, shared


def test_the_opi_configuration_validates_unchanged():
    result = racktel("validate", shared("telegraf", "opi", "otel-collector-config.yaml"))
    assert result.returncode == 0, result.stderr
    assert "metrics: otlp -> batch -> logging, prometheus" in result.stdout


@pytest.mark.parametrize("is_in_pod", [True, False])
@pytest.mark.parametrize("number", [1, 2, 3, 4, 5, 6, 11, 12, 18, 19, 27, 29])
def test_public_files_validate_unchanged(number, is_in_pod, monkeypatch):
    (path,) = shared("configs", "collector").glob(f"{number:02}-*")
    for name in re.findall(r"\$\{env:(\w+)", path.read_text()):
        monkeypatch.setenv(name, "127.0.0.1")  # the chart's pod sets them
        if not is_in_pod:
            monkeypatch.delenv(name)
    assert check_config(read_configs([str(path)])).pipelines


def test_public_telegraf_files_keep_their_inputs(monkeypatch):
    monkeypatch.setenv("LISTENER_PORT", "udp://127.0.0.1:8094")
    kept = set("nstat file infiniband swap internal docker processes temp socket_listener".split())
    found = set()
    for path in shared("configs", "telegraf").iterdir():
        text = path.read_text()
        config = check_config(parse_document(Conversion({path.name: text}).as_yaml(), path.name))
        own = {one.id for pipeline in config.pipelines for one in pipeline.receivers} & kept
        assert own == set(re.findall(r"^ *\[\[inputs\.(\w+)", text, re.M)) & kept
        found |= own
    assert found == kept
