"""The fast data path against plain protobuf as the oracle."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from racktel.errors import BadData, TooLarge
from racktel.model import wire
from racktel.model.batch import Batch, Encoded
from racktel.model.layout import Frame, Layout, Selection
from racktel.model.points import points
from racktel.model.recognise import Recogniser
from racktel.model.resource import Resource
from racktel.model.schema import request_class, scope_class
from racktel.model.series import Metric, Scope, Series
from racktel.model.signal import Signal
from racktel.model.split import split
from racktel.model.varying import selected, steadied, steady_frame
from tests import otlp_data as data

words = st.text('abcé\n"', max_size=4)
unsigned = st.integers(0, 2**64 - 1)
values = st.recursive(
    st.one_of(
        st.fixed_dictionaries({"stringValue": words}),
        st.fixed_dictionaries({"intValue": st.integers(-(2**63), 2**63 - 1)}),
        st.fixed_dictionaries({"boolValue": st.booleans()}),
        st.fixed_dictionaries({"doubleValue": st.floats(-1e9, 1e9)}),
    ),
    lambda inner: st.lists(inner, max_size=2).map(lambda items: {"arrayValue": {"values": items}}),
    max_leaves=3,
)
pairs = st.lists(st.fixed_dictionaries({"key": words, "value": values}), max_size=2)
finite = st.floats(-1e300, 1e300)


def point_of(required, optional=None):
    common = {"attributes": pairs, "startTimeUnixNano": unsigned, "flags": st.integers(0, 1)}
    required = {"timeUnixNano": unsigned, **required}
    return st.fixed_dictionaries(required, optional=common | (optional or {}))


exemplar = st.fixed_dictionaries(
    {"asInt": st.integers(0, 9)}, optional={"timeUnixNano": unsigned, "filteredAttributes": pairs}
)
exemplars = {"exemplars": st.lists(exemplar, max_size=3)}
numbers = point_of({"asInt": st.integers(-(2**63), 2**63 - 1)}, exemplars) | point_of(
    {"asDouble": finite}
)
extremes = {"sum": finite, "min": finite, "max": finite}
histograms = st.integers(0, 3).flatmap(
    lambda n: point_of(
        {
            "count": unsigned,
            "explicitBounds": st.just(list(range(n))),
            "bucketCounts": st.lists(unsigned, min_size=n + 1, max_size=n + 1),
        },
        extremes | exemplars,
    )
)
buckets = st.fixed_dictionaries({"offset": st.integers(-9, 9), "bucketCounts": st.lists(unsigned)})
exponentials = point_of(
    {"count": unsigned, "zeroCount": unsigned, "scale": st.integers(-4, 8), "positive": buckets},
    extremes | exemplars | {"negative": buckets, "zeroThreshold": finite},
)
quantile = st.fixed_dictionaries({"quantile": st.floats(0, 1), "value": finite})
summaries = point_of({"count": unsigned, "sum": finite, "quantileValues": st.lists(quantile)})
temporality = {"aggregationTemporality": st.integers(1, 2)}


def body(kind, point, **fields):
    inner = st.fixed_dictionaries({"dataPoints": st.lists(point, min_size=1, max_size=3), **fields})
    return st.fixed_dictionaries({kind: inner, "unit": words, "metadata": pairs})


scopes = st.lists(
    body("gauge", numbers)
    | body("sum", numbers, isMonotonic=st.booleans(), **temporality)
    | body("histogram", histograms, **temporality)
    | body("exponentialHistogram", exponentials, **temporality)
    | body("summary", summaries),
    min_size=1,
    max_size=4,
).map(lambda found: [{"name": f"m{i}", **metric} for i, metric in enumerate(found)])


def parsed(encoded):
    return scope_class(Signal.METRICS).FromString(bytes(encoded))


def scope_bytes(metrics):
    request = data.request(Signal.METRICS, metrics, scope={"name": "s", "version": "1"})
    return request.resource_metrics[0].scope_metrics[0].SerializeToString()


@given(scopes)
def test_a_frame_laid_out_afresh_equals_the_message_it_was_learnt_from(metrics):
    encoded = scope_bytes(metrics)
    frame = Recogniser().decode(encoded)
    assert parsed(Frame(frame.layout, frame.row).encode()) == parsed(encoded)
    assert frame.encode() is encoded


@given(scopes, st.data())
def test_any_selection_of_a_steady_frame_has_its_exemplars_and_buckets_back(metrics, draw):
    encoded = scope_bytes(metrics)
    frame = Recogniser().decode(encoded)
    chunk = steadied(Encoded(encoded, frame.items))
    assert steady_frame(chunk).layout.can_recur
    assert chunk.encode() is encoded
    keep = draw.draw(st.lists(st.booleans(), min_size=frame.items, max_size=frame.items))
    layout = steady_frame(chunk).layout
    part = selected(chunk, Selection(layout, np.flatnonzero(keep).tolist()))
    wanted, each = parsed(encoded), iter(keep)
    for metric in list(wanted.metrics):
        own = getattr(metric, metric.WhichOneof("data")).data_points
        for at in reversed([at for at in range(len(own)) if not next(each)]):
            del own[at]
        if not own:
            wanted.metrics.remove(metric)
    assert parsed(part.encode()) == wanted
    assert part.size >= len(part.encode())


@given(scopes, st.data())
def test_a_changed_byte_is_refused_or_read_as_protobuf_reads_it(metrics, draw):
    request = data.request(Signal.METRICS, metrics).SerializeToString()
    list(Batch.decode(Signal.METRICS, request).frames())
    changed = bytearray(request)
    changed[draw.draw(st.integers(0, len(request) - 1))] = draw.draw(st.integers(0, 255))
    try:
        batch = Batch.decode(Signal.METRICS, bytes(changed))
    except BadData:
        with pytest.raises(Exception, match="Error parsing"):
            request_class(Signal.METRICS).FromString(bytes(changed))
        return
    for (_, chunk), (_, frame) in zip(batch.parts, batch.frames(), strict=True):
        steady = steady_frame(Encoded(bytes(chunk.encode()), chunk.items))
        assert steady.row.tolist() == frame.row.tolist()
        assert repr([s[:-1] for s in steady.layout.series]) == repr(
            [s[:-1] for s in frame.layout.series]
        )
        fresh = Recogniser().decode(bytes(frame.encode()))
        assert repr(frame.layout.series) == repr(fresh.layout.series)
        assert frame.row.tolist() == fresh.row.tolist()


@given(scopes, st.integers(60, 400), st.integers(0, 3))
def test_splitting_keeps_every_point_in_order_within_the_limits(metrics, max_bytes, max_items):
    batch = data.metrics(*metrics, resource={"host.name": "a"})
    pieces = split(batch, max_bytes, max_items)
    assert [p for piece in pieces for p in points(piece)] == list(points(batch))
    for piece in pieces:
        assert len(piece.encode()) <= piece.size
        assert piece.items == 1 or piece.size <= max_bytes
        assert piece.items <= (max_items or batch.items)


def test_a_layout_is_learnt_on_second_sight_and_other_labels_are_not_mistaken_for_it():
    recogniser = Recogniser()

    def message(value, device):
        return scope_bytes([data.gauge("g", data.point(value, device=device))])

    assert recogniser.notice(message(1, "sda"), 1) is None
    layout = recogniser.notice(message(2, "sda"), 1).layout
    again = recogniser.recognise(message(-7, "sda"))
    assert again.layout is layout and again.numbers().tolist() == [-7]
    assert recogniser.recognise(message(2, "sdb")) is None
    other = recogniser.decode(message(2, "sdb")).layout
    assert recogniser.recognise(message(3, "sdb")).layout is other
    assert recogniser.recognise(message(3, "sda")).layout is layout


def test_the_memory_of_layouts_is_bounded():
    recogniser = Recogniser(capacity_bytes=30_000)
    for n in range(200):
        recogniser.decode(scope_bytes([data.gauge("g" * n, data.point(1))]))
    assert 0 < len(recogniser.cache) < 15
    assert len(recogniser._shapes) == len(recogniser.cache)


def test_an_unsigned_value_from_2_to_the_63_travels_as_a_double():
    metric = Metric.counter("c")
    layout = Layout(Scope(), [Series.number(metric, (("n", n),)) for n in range(3)])
    frame = layout.unsigned_frame(np.array([2**63 - 1, 2**63, 2**64 - 1], np.uint64), 1)
    found = [p.value for p in points(Batch(Signal.METRICS, [(Resource.of({}), frame)]))]
    assert found == [2**63 - 1, 2.0**63, 2.0**64] and type(found[0]) is int


def test_a_selection_takes_whole_series():
    histogram = {"count": 3, "explicitBounds": [1], "bucketCounts": [1, 2], "timeUnixNano": 5}
    batch = data.metrics(
        data.gauge("a", data.point(1)),
        {"name": "b", "histogram": {"dataPoints": [histogram], "aggregationTemporality": 2}},
        data.gauge("c", data.point(2.5, time=7)),
    )
    [(resource, frame)] = batch.frames()
    chosen = Batch(Signal.METRICS, [(resource, Selection(frame.layout, [2, 1]).apply(frame))])
    assert list(points(chosen)) == list(points(batch))[:0:-1]


def test_joined_batches_are_one_valid_request():
    joined = Batch.join([data.logs("a", resource={"n": 1}), data.logs("b", "c")])
    assert data.log_texts(Batch.decode(Signal.LOGS, joined.encode())) == ["a", "b", "c"]


def test_invalid_text_deep_nesting_and_a_flood_of_scopes_are_refused():
    with pytest.raises(BadData, match="UTF-8"):
        Batch.decode(Signal.LOGS, data.logs("abc").encode().replace(b"abc", b"a\xffc"))
    value = b""
    for _ in range(200):
        value = wire.delimited(5, wire.delimited(1, value))
    record = wire.delimited(2, wire.delimited(5, value))
    with pytest.raises(BadData, match="nested"):
        Batch.decode(Signal.LOGS, wire.delimited(1, wire.delimited(2, record)))
    with pytest.raises(TooLarge):
        Batch.decode(Signal.LOGS, wire.delimited(1, b"\x12\x00" * 100_001))
