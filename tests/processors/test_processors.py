import hashlib
import random

import pytest

from racktel.errors import BadData, ConfigError
from racktel.model.batch import Batch
from racktel.model.points import points
from racktel.model.signal import Signal
from racktel.processors.attributes import AttributesProcessor
from racktel.processors.batch import BatchProcessor
from racktel.processors.filter import FilterProcessor
from racktel.processors.metricstransform import MetricsTransformProcessor
from racktel.processors.ottl import parse
from racktel.processors.redaction import RedactionProcessor
from racktel.processors.resource import ResourceProcessor
from racktel.processors.resourcedetection import ResourceDetectionProcessor
from racktel.processors.scopes import read_pairs
from racktel.testing import build
from tests.otlp_data import attributes, counter, gauge, log_texts, logs, metrics, point, request


def run(kind, settings, batch):
    """The result as the next tier would read it. The input must stay as it was."""
    processor, before = build(kind, settings), batch.encode()
    first, second = processor.process(batch).encode(), processor.process(batch).encode()
    assert (second, batch.encode()) == (first, before)
    return Batch.decode(batch.signal, first)


def batch_of(signal, *items, **about):
    return Batch.decode(signal, request(signal, items, **about).SerializeToString())


def spans_of(batch):
    return [s for r in batch.message().resource_spans for c in r.scope_spans for s in c.spans]


def resource_after(actions, given, origin=None):
    batch = Batch(Signal.LOGS, logs("x", resource=given).parts, origin or {})
    return dict(run(ResourceProcessor, {"attributes": actions}, batch).parts[0][0].attributes)


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ({"action": "insert", "key": "host", "value": "x"}, {"host": "r12n3"}),
        ({"action": "insert", "key": "n", "value": 0}, {"host": "r12n3", "n": 0}),
        ({"action": "update", "key": "n", "value": 1}, {"host": "r12n3"}),
        ({"action": "upsert", "key": "host", "value": ""}, {"host": "r12n3"}),
        ({"action": "upsert", "key": "n", "value": None}, {"host": "r12n3"}),
        (
            {"action": "upsert", "key": "n", "from_attribute": "host"},
            {"host": "r12n3", "n": "r12n3"},
        ),
        (
            {"action": "upsert", "key": "host", "from_attribute": "n", "default_value": 2},
            {"host": 2},
        ),
        ({"action": "delete", "pattern": "^ho"}, {}),
        ({"action": "hash", "key": "host"}, {"host": hashlib.sha256(b"r12n3").hexdigest()}),
        (
            {"action": "extract", "key": "host", "pattern": r"(?P<rack>r\d+)"},
            {"host": "r12n3", "rack": "r12"},
        ),
        ({"action": "convert", "key": "host", "converted_type": "int"}, {"host": "r12n3"}),
    ],
)
def test_actions(action, expected):
    assert resource_after([action], {"host": "r12n3"}) == expected


def test_the_authenticated_identity_replaces_the_claimed_one():
    stamp = [{"action": "upsert", "key": "host.name", "from_context": "auth.username"}]
    processor, parts = (
        build(ResourceProcessor, {"attributes": stamp}),
        logs("x", resource={"host.name": "n9"}).parts,
    )
    for origin, expected in (
        ({"auth.username": "n1"}, "n1"),
        ({"auth.username": "n2"}, "n2"),
        ({}, None),
    ):
        result = processor.process(Batch(Signal.LOGS, parts, origin))
        assert result.parts[0][0].attributes.get("host.name") == expected
    header = [{"action": "insert", "key": "tenant", "from_context": "metadata.X-Tenant"}]
    assert resource_after(header, {}, {"metadata.x-tenant": "a"}) == {"tenant": "a"}


def test_a_claim_made_twice_does_not_survive_stamping():
    message = request(Signal.LOGS, [{}], {"host.name": "claimed"})
    pairs = message.resource_logs[0].resource.attributes
    pairs.add(key="host.name").value.string_value = "n1"
    batch = Batch.decode(Signal.LOGS, message.SerializeToString(), {"auth.subject": "n1"})
    stamp = [{"action": "upsert", "key": "host.name", "from_context": "auth.subject"}]
    assert b"claimed" not in run(ResourceProcessor, {"attributes": stamp}, batch).encode()


def test_attributes_change_only_what_matches():
    actions = [
        {"action": "convert", "key": "cpu", "converted_type": "double"},
        {"action": "delete", "key": "user"},
    ]
    batch = metrics(gauge("a", point(1, cpu=3)), gauge("b", point(2, cpu=3, user="u")))
    include = {"match_type": "regexp", "metric_names": ["^a"]}
    found = points(run(AttributesProcessor, {"actions": actions, "include": include}, batch))
    assert [(repr(p.attributes), p.value) for p in found] == [
        ("{'cpu': 3.0}", 1),
        ("{'cpu': 3, 'user': 'u'}", 2),
    ]
    spans = [{"name": name, "attributes": attributes({"user": "u"})} for name in "ab"]
    settings = {"actions": actions, "exclude": {"span_names": ["b"]}}
    result = run(AttributesProcessor, settings, batch_of(Signal.TRACES, *spans))
    assert [len(span.attributes) for span in spans_of(result)] == [0, 1]


HISTOGRAM = {
    "name": "size",
    "histogram": {
        "aggregationTemporality": 2,
        "dataPoints": [{"count": 3, "sum": 30, "bucketCounts": [1, 2], "explicitBounds": [8]}],
    },
}


def sample_metrics():
    return metrics(
        gauge("cpu", point(5, core=0), point(90, core=1)),
        counter("bytes", point(2.5, host="dpu1")),
        HISTOGRAM,
        resource={"host.name": "dpu1"},
        scope={"name": "app"},
    )


@pytest.mark.parametrize(
    ("condition", "dropped"),
    [
        ('metric.name == "cpu"', [0, 1]),
        ('metric.name != "cpu" and IsMatch(resource.attributes["host.name"], "^dpu")', [2, 3]),
        ('attributes["core"] >= 1 or metric.type == METRIC_DATA_TYPE_HISTOGRAM', [1, 3]),
        ('attributes["core"] == "1"', []),
        ('not (datapoint.attributes["core"] == nil)', [0, 1]),
        ('attributes["host"] == resource.attributes["host.name"]', [2]),
        ('IsMatch(attributes["core"], "\\\\d") == false', [2, 3]),
        ("value_int > 10 or 3 > value_double", [1, 2]),
        ("count == 3 and sum < 31", [3]),
        ('true or false and instrumentation_scope.name == "x"', [0, 1, 2, 3]),
        ('not resource.attributes["host.name"] == "dpu1"', []),
    ],
)
def test_conditions_on_points(condition, dropped):
    batch = sample_metrics()
    expected = [p for index, p in enumerate(points(batch)) if index not in dropped]
    result = run(FilterProcessor, {"metrics": {"datapoint": [condition]}}, batch)
    assert list(points(result)) == expected


def test_include_and_exclude():
    include = {
        "match_type": "regexp",
        "resource_attributes": [{"key": "host.name", "value": "^dpu"}],
    }
    exclude = {"match_type": "strict", "metric_names": ["cpu", "siz"]}
    result = run(
        FilterProcessor, {"metrics": {"include": include, "exclude": exclude}}, sample_metrics()
    )
    assert [p.metric.name for p in points(result)] == ["bytes", "size"]


@pytest.mark.parametrize(
    "settings",
    [
        {"logs": {"log_record": ["severity_number < SEVERITY_NUMBER_WARN"]}},
        {"log_conditions": ['IsMatch(log.body, "^(debug|info)")']},
        {"log_conditions": [{"context": "log", "conditions": ['body != "error"']}]},
        {"logs": {"include": {"severity_number": {"min": "warn"}}}},
    ],
)
def test_logs_are_filtered(settings):
    levels = {"debug": 5, "error": 17, "info": 9}
    records = [{"body": {"stringValue": k}, "severityNumber": v} for k, v in levels.items()]
    assert log_texts(run(FilterProcessor, settings, batch_of(Signal.LOGS, *records))) == ["error"]


def test_spans_and_their_events_are_filtered():
    spans = [{"name": n, "events": [{"name": "noise"}, {"name": "real"}]} for n in ("ping", "read")]
    settings = {"trace_conditions": ['span.name == "ping"', 'spanevent.name == "noise"']}
    (span,) = spans_of(run(FilterProcessor, settings, batch_of(Signal.TRACES, *spans)))
    assert (span.name, [event.name for event in span.events]) == ("read", ["real"])


def condition(text):
    return FilterProcessor, {"metrics": {"metric": [text]}}


def action(**keys):
    return ResourceProcessor, {"attributes": [keys]}


@pytest.mark.parametrize(
    ("component", "message"),
    [
        (condition('HasAttrKeyOnDatapoint("a")'), "function `HasAttrKeyOnDatapoint` is not supp"),
        (condition('nmae == "a"'), "did you mean `metric.name`"),
        (condition("type + 1 == 2"), "arithmetic"),
        (condition("name == 'a'"), "double quotes"),
        (condition('IsMatch(name, "(?=a)")'), "not a regular expression"),
        (condition('IsMatch(name, "\\d")'), "backslash"),
        (condition("(" * 500), "nested"),
        ((FilterProcessor, {"metrics": {"include": {"match_type": "expr"}}}), "expr"),
        ((FilterProcessor, {"logs": {"include": {"metric_names": ["a"]}}}), "keys for metrics"),
        (action(action="upsert", key="a", from_context="auth.name"), "auth.username"),
        (action(action="upsert", key="a", value=1, from_attribute="b"), "only one of"),
        (action(action="extract", key="a", pattern="(a)"), "named groups"),
        ((ResourceDetectionProcessor, {"detectors": ["ec2"]}), "found `ec2`"),
        (
            (MetricsTransformProcessor, {"transforms": [{"include": "a", "action": "combine"}]}),
            "combine",
        ),
        ((RedactionProcessor, {"hash_function": "hmac-sha256"}), "hmac_key"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(component, message):
    with pytest.raises(ConfigError, match=message):
        build(*component)


def test_random_conditions_parse_and_run_or_are_refused():
    words = """( ) ( ) not and or == != < >= , [ ] "a" "(" " \\ 1 -1.5 1e999 nil true IsMatch( é
        metric.name attributes["core"] attributes value_int count resource.attributes["a"][0]
        99999999999999999999999""".split()
    rng, parsed = random.Random(0), 0
    resource, frame = next(sample_metrics().frames())
    for _ in range(20_000):
        try:
            found, _ = parse(" ".join(rng.choices(words, k=rng.choice((3, 3, 4, 7)))), "datapoint")
        except ValueError:
            continue
        found.over(resource, frame)
        parsed += 1
    assert parsed > 50


def test_redaction_reaches_every_place_that_holds_text():
    settings = {
        "allow_all_keys": True,
        "blocked_values": [r"tok_\w+"],
        "blocked_key_patterns": ["(?i)password"],
        "ignored_keys": ["public"],
    }
    pairs = attributes({"url": "/x?t=tok_hidden&é", "Password": "hidden", "public": "tok_shown"})
    about = {"resource": {"cmd": "run tok_hidden"}, "scope": {"attributes": pairs}}
    nested = {"arrayValue": {"values": [{"kvlistValue": {"values": pairs}}]}}
    span = {"name": "tok_hidden", "status": {"message": "tok_hidden"}, "attributes": pairs}
    span |= {"events": [{"attributes": pairs}], "links": [{"attributes": pairs}]}
    reading = point(1) | {"attributes": pairs, "exemplars": [{"filteredAttributes": pairs}]}
    for batch in (
        batch_of(Signal.LOGS, {"body": nested}, {"body": {"stringValue": "tok_hidden"}}, **about),
        batch_of(Signal.TRACES, span, **about),
        metrics(gauge("g", reading), **about),
    ):
        result = run(RedactionProcessor, settings, batch)
        assert b"hidden" not in result.encode()
        assert b"tok_shown" in result.encode() and "/x?t=****&é".encode() in result.encode()
        assert result.items == batch.items


def test_redaction_keeps_only_allowed_keys_and_can_hash():
    settings = {"allowed_keys": ["user"], "blocked_key_patterns": ["user"]}
    settings |= {"hash_function": "sha1", "summary": "debug"}
    batch = batch_of(Signal.TRACES, {"attributes": attributes({"user": "u", "other": 1})})
    found = dict(read_pairs(spans_of(run(RedactionProcessor, settings, batch))[0].attributes))
    assert found["user"] == hashlib.sha1(b"u").hexdigest()
    assert ("other" in found, found["redaction.redacted.keys"]) == (False, "other")


def scale(factor):
    return [{"action": "experimental_scale_value", "experimental_scale": factor}]


def transformed(batch, *transforms):
    return list(points(run(MetricsTransformProcessor, {"transforms": list(transforms)}, batch)))


def test_metrics_are_renamed_copied_and_relabelled():
    exact = {"metadata": attributes({"prometheus.name": "io_read"})}
    batch = metrics(counter("io_read", point(1, disk="a"), point(2, disk="loop"), **exact))
    operations = [
        {"action": "delete_label_value", "label": "disk", "label_value": "loop"},
        {"action": "update_label", "label": "disk", "new_label": "device"},
        {"action": "add_label", "new_label": "tier", "new_value": "fast"},
    ]
    copy = {"include": "^io_(.*)$", "match_type": "regexp", "action": "insert"}
    *kept, new = transformed(batch, copy | {"new_name": "disk.${1}", "operations": operations})
    assert kept == list(points(batch))
    assert (new.metric.name, new.metric.metadata) == ("disk.read", ())
    assert (new.attributes, new.value) == ({"device": "a", "tier": "fast"}, 1)


@pytest.mark.parametrize(
    ("given", "factor", "expected"),
    [(2**53 + 1, 2, 2**54 + 2), (2**62, 4, 2.0**64), (1500, 0.001, 1.5), (1.5, 2, 3.0)],
)
def test_scaling_neither_truncates_nor_wraps(given, factor, expected):
    change = {"include": "a", "action": "update", "operations": scale(factor)}
    (found,) = transformed(metrics(gauge("a", point(given))), change)
    assert (found.value, type(found.value)) == (expected, type(expected))


def test_a_histogram_scales_its_bounds_and_sum_only():
    change = {"include": "size", "action": "update", "new_unit": "bit", "operations": scale(8)}
    (found,) = transformed(metrics(HISTOGRAM), change)
    assert (found.value, found.metric.unit) == ((3, 240, (64,), (1, 2)), "bit")


@pytest.fixture
def detected(monkeypatch):
    for name in ("RACKTEL_CLUSTER_NAME", "SLURM_CLUSTER_NAME", "OTEL_RESOURCE_ATTRIBUTES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("RACKTEL_HOST", "n1")

    def detect(settings=None, given=None):
        result = run(ResourceDetectionProcessor, settings, logs("x", resource=given))
        return dict(result.parts[0][0].attributes)

    return detect


def test_detection_adds_only_what_is_known_and_missing(detected, monkeypatch):
    assert detected() == {"host.name": "n1"}
    assert detected(given={"host.name": "bmc"}) == {"host.name": "bmc"}
    assert detected({"override": True}, {"host.name": "bmc"}) == {"host.name": "n1"}
    monkeypatch.setenv("SLURM_CLUSTER_NAME", "slurm")
    assert detected()["cluster.name"] == "slurm"
    monkeypatch.setenv("RACKTEL_CLUSTER_NAME", "own")
    assert detected()["cluster.name"] == "own"
    assert detected({"cluster_name": "set"})["cluster.name"] == "set"
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", " site = a%2Cb ,, empty=")
    assert detected({"detectors": ["env"]}) == {"site": "a,b"}
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "a=1,b")
    with pytest.raises(BadData, match="entry 2"):
        detected()


def test_the_downward_api(detected, monkeypatch, tmp_path):
    monkeypatch.setenv("K8S_NODE_NAME", "n1")
    (tmp_path / "uid").write_text("u-1\n")
    (tmp_path / "labels").write_bytes(b'app="ior"\r\n\r\nnote="a \\"b\\""')
    found = detected({"detectors": ["kubernetes"], "kubernetes": {"pod_info": str(tmp_path)}})
    expected = {"k8s.node.name": "n1", "k8s.pod.uid": "u-1", "k8s.pod.label.note": 'a "b"'}
    assert found.items() >= expected.items()


def test_batch_only_sets_a_size():
    batch = logs("x")
    assert build(BatchProcessor).process(batch) is batch
    assert build(BatchProcessor).max_batch_items == 0
    assert build(BatchProcessor, {"send_batch_max_size": 10, "timeout": "1s"}).max_batch_items == 10
