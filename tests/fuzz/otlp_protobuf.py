"""A request is refused as bad data, or else survives all that a pipeline does with it.

The first byte picks the signal.
"""

from google.protobuf.message import DecodeError

from racktel.errors import BadData
from racktel.model import wire
from racktel.model.batch import Batch
from racktel.model.layout import Frame
from racktel.model.otlp_json import to_json
from racktel.model.points import points
from racktel.model.schema import request_class
from racktel.model.signal import Signal
from racktel.model.split import split
from racktel.processors.attributes import AttributesProcessor
from racktel.processors.cardinality import CardinalityProcessor
from racktel.processors.filter import FilterProcessor
from racktel.processors.metricstransform import MetricsTransformProcessor
from racktel.processors.redaction import RedactionProcessor
from racktel.processors.resource import ResourceProcessor
from racktel.processors.rollup.processor import RollupProcessor
from racktel.testing import build
from tests.otlp_data import attributes, counter, gauge, point, request

SIGNALS = list(Signal)
_BODIES = ("gauge", "sum", "histogram", "exponential_histogram", "summary")
_ACTIONS = [
    {"action": "convert", "key": "n", "converted_type": "int"},
    {"action": "extract", "key": "s", "pattern": "(?P<first>.)"},
    {"action": "hash", "pattern": "^[a-s]"},
]
_CONDITIONS = {
    "metric_conditions": ['datapoint.value_int > 7 or datapoint.attributes["n"] < 1'],
    "log_conditions": ['IsMatch(log.body, "^x") or log.body["s"] == "y"'],
    "trace_conditions": ["span.kind == 3", 'spanevent.attributes["n"] > 1'],
}
_SCALING = {"include": "[a-l]", "match_type": "regexp", "action": "update"}
_SCALING["operations"] = [{"action": "experimental_scale_value", "experimental_scale": 3}]
PROCESSORS = [
    build(ResourceProcessor, {"attributes": _ACTIONS}),
    build(AttributesProcessor, {"actions": _ACTIONS}),
    build(FilterProcessor, _CONDITIONS),
    build(RedactionProcessor, {"allow_all_keys": True, "blocked_values": ["t.?"]}),
    build(MetricsTransformProcessor, {"transforms": [_SCALING]}),
    build(CardinalityProcessor, {"max_series_per_metric": 50}),
    build(RollupProcessor, {"scopes": ["*"], "min_interval": "0s", "max_values": 20_000}),
]


def messages():
    pairs = attributes({"s": "text", "n": 1.5, "i": 3, "b": True})
    nested = {"kvlistValue": {"values": [*pairs, {"key": "k", "value": {"bytesValue": "AAE="}}]}}
    pairs = [*pairs, {"key": "list", "value": {"arrayValue": {"values": [nested]}}}]
    spread = {"count": 3, "sum": 4.5, "timeUnixNano": 9, "attributes": pairs[:2]}
    buckets = spread | {"min": 1, "max": 2, "bucketCounts": [1, 2], "explicitBounds": [1.5]}
    powers = spread | {"scale": 1, "zeroCount": 1, "positive": {"offset": -1, "bucketCounts": [2]}}
    quantiles = spread | {"quantileValues": [{"quantile": 0.5, "value": 2}]}
    statistics = ("", "_min", "_mean", "_stddev", "_sum", "_sumsquares", "_samples")
    ids = {"traceId": "A" * 22 + "==", "spanId": "A" * 11 + "=", "attributes": pairs}
    items = [
        [gauge("g", point(1, n=2), point(2.5) | {"flags": 1}), counter("c", point(5, 9, 2))],
        [counter("d", point(1) | {"exemplars": [{"asInt": 1}]}, delta=True, metadata=pairs)],
        [gauge(f"latency{suffix}", point(2)) for suffix in statistics],
        [{"name": "h", "histogram": {"aggregationTemporality": 2, "dataPoints": [buckets]}}],
        [{"name": "e", "exponentialHistogram": {"dataPoints": [powers]}}],
        [{"name": "a", "summary": {"dataPoints": [quantiles]}}],
    ]
    cases = [(Signal.METRICS, some) for some in items]
    cases.append((Signal.LOGS, [ids | {"body": nested, "severityNumber": 9}, {}]))
    cases.append((Signal.TRACES, [ids | {"events": [{"attributes": pairs}], "links": [ids]}]))
    about = {"process.pid": 1, "s": "text"}, {"name": "app", "attributes": pairs[:1]}
    return [(signal, request(signal, some, *about)) for signal, some in cases]


def seeds():
    return [bytes([SIGNALS.index(s)]) + message.SerializeToString() for s, message in messages()]


def mutate(data, rng):
    return data[:1] + _mutated(data[1:], rng)


def _mutated(message, rng):
    """Drop, repeat, renumber or change one field at some depth, with lengths kept right."""
    try:
        fields = [(key, message[start:end]) for key, start, end in wire.fields(message)]
    except (IndexError, wire.Irregular):
        return message
    if not fields:
        return message
    key, payload = fields.pop(rng.randrange(len(fields)))
    if key & 7 == wire.DELIMITED and rng.random() < 0.8:
        new = [(key, _mutated(payload, rng))]
    else:
        other = rng.randrange(1, 14) << 3 | key & 7
        odd = rng.choice([bytes(8), b"\xff" * 8, b"\xff" * 7 + b"\x7f", rng.randbytes(8)])
        changed = (key, odd[: len(payload)])
        same = key, payload
        new = rng.choice(
            [[], [same, same], [(other, payload)], [same, (other, payload)], [changed]]
        )
    for field in new:
        fields.insert(rng.randint(0, len(fields)), field)
    return b"".join(wire.whole_field(value, key, 0, len(value)) for key, value in fields)


def check(data):
    if data:
        check_request(SIGNALS[data[0] % 3], data[1:])


def check_request(signal, encoded):
    try:
        batch = Batch.decode(signal, encoded)
    except BadData:
        return
    try:
        reference = request_class(signal).FromString(encoded)
    except DecodeError:
        assert len(encoded) > 200, "accepted what protobuf refuses"  # or it is only nested deeply
        return
    to_json(batch.message())
    # Of a metric with several bodies protobuf keeps the last, but `items` may count them all.
    items = _items(signal, reference.SerializeToString())
    assert items <= batch.items and (items == batch.items or signal is Signal.METRICS)
    assert items <= sum(piece.items for piece in split(batch, 200)) <= batch.items
    assert _items(signal, batch.encode()) == items
    if signal is Signal.METRICS:
        _check_frames(batch, reference)
    for processor in PROCESSORS:
        if signal in processor.signals:
            result = processor.process(batch)
            assert _items(signal, result.encode()) <= result.items, type(processor)


def _items(signal, encoded):
    plain = request_class(signal).FromString(encoded).SerializeToString()
    return Batch.decode(signal, plain).items


def _check_frames(batch, reference):
    """Layouts must see the points that protobuf sees, and lay them out again alike."""
    scopes = [scope for entry in reference.resource_metrics for scope in entry.scope_metrics]
    expected = [
        (metric.name, one.time_unix_nano)
        for scope in scopes
        for metric in scope.metrics
        for body in _BODIES
        for one in getattr(metric, body).data_points
    ]
    found = list(points(batch))
    assert [(one.metric.name, one.time_ns) for one in found] == expected
    afresh = batch.with_parts((r, Frame(frame.layout, frame.row)) for r, frame in batch.frames())
    assert repr(list(points(Batch.decode(Signal.METRICS, afresh.encode())))) == repr(found)
