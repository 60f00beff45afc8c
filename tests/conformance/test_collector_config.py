"""A file written for the Go Collector."""

from tests.support import racktel, shared


def test_the_opi_configuration_validates_unchanged():
    result = racktel("validate", shared("telegraf", "opi", "otel-collector-config.yaml"))
    assert result.returncode == 0, result.stderr
    assert "metrics: otlp -> batch -> logging, prometheus" in result.stdout
