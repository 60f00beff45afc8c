import json

import pytest

from racktel.formats.names import Naming
from racktel.model.batch import Batch
from racktel.model.otlp_json import parse_json, to_json
from racktel.model.schema import request_class
from racktel.model.series import Kind, Metric
from racktel.model.signal import Signal
from tests.support import shared

TABLE = json.loads(shared("otlp/prometheus_names.json").read_text())


@pytest.mark.parametrize("row", TABLE["metrics"], ids=lambda row: row["name"])
def test_metric_names(row):
    kind = Kind.GAUGE if row["type"] == "gauge" else Kind.SUM
    metric = Metric(row["name"], kind, row["unit"], monotonic=row["type"] == "monotonic_sum")
    assert Naming(row["strategy"], row["namespace"]).metric(metric) == (row["expected_name"] or "")


@pytest.mark.parametrize("row", TABLE["labels"])
def test_label_names(row):
    given, escaped, _, untouched = row.values()
    assert Naming().label(given) == (escaped or "")
    assert Naming("NoTranslation").label(given) == (untouched or "")


@pytest.mark.parametrize(
    ("name", "signal"),
    [("metrics", "metrics"), ("logs", "logs"), ("events", "logs"), ("trace", "traces")],
)
def test_the_specifications_examples_pass_through_unchanged(name, signal):
    kind = request_class(Signal(signal))
    message = parse_json(shared(f"otlp/examples/{name}.json").read_bytes(), kind)
    batch = Batch.decode(Signal(signal), message.SerializeToString())
    assert batch.items and parse_json(to_json(batch.message()), kind) == message
