"""Decoding in steps must give what protobuf's own parser gives."""

import json
import logging
import tracemalloc

import numpy as np
import pytest
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import load
from racktel.component.budget import TRIFLE, Claim
from racktel.component.slicing import Needs, slicing
from racktel.component.stats import Stats
from racktel.errors import BadData, TooLarge
from racktel.formats.labels import Labeller, MappingSettings
from racktel.formats.prometheus.store import SeriesStore
from racktel.model.batch import Batch
from racktel.model.decoding import decoding
from racktel.model.large_json import json_to_protobuf
from racktel.model.layout import Layout
from racktel.model.pieces import scope_pieces
from racktel.model.recognise import Recogniser
from racktel.model.schema import newest_of, request_class, scope_class, survey_points
from racktel.model.series import Scope
from racktel.model.signal import Signal
from racktel.system.turns import finish
from tests import otlp_data
from tests.neighbours import requests as otlp


def decoded(signal, body):
    return finish(decoding(Signal(signal), body, {}, lambda _: None))


def items(signal, *bodies):
    """Each item with all that stands above it, however they are grouped."""
    found = []
    for body in bodies:
        for entry in request_class(Signal(signal)).FromString(body).ListFields()[0][1]:
            for scope in entry.scope_metrics if signal == "metrics" else entry.scope_logs:
                above = str(entry.resource), scope.scope.name
                if signal == "logs":
                    found += [(above, one.SerializeToString()) for one in scope.log_records]
                for metric in scope.metrics if signal == "metrics" else ():
                    points = getattr(metric, metric.WhichOneof("data")).data_points
                    found += [(above, metric.name, one.SerializeToString()) for one in points]
    return found


@pytest.mark.parametrize("shape", ["buckets", "exponential", "new series", "large logs"])
def test_slices_hold_the_same_items_in_the_same_order(shape):
    signal, body = otlp.COSTLY[shape]("n1", 0.15)
    with Claim("peer") as claim:
        slices = finish(slicing(decoded(signal, body), Needs(True, True, False), claim)).batches
    assert len(slices) > 3
    assert items(signal, *(one.encode() for one in slices)) == items(signal, body)


@pytest.mark.parametrize(
    "scope, points, is_cut",
    [("racktel.hpc", 6000, False), ("racktel.hpc", 30_000, True), ("app", 6000, True)],
)
def test_a_large_hosts_own_scope_is_not_cut(scope, points, is_cut):
    layout = Layout(Scope(scope), load.layout(points).series)
    frame = layout.frame(np.zeros(points, np.uint64), 1)
    batch = Batch(Signal.METRICS, [(load.host(1), frame)])
    with Claim("peer") as claim:
        slices = finish(slicing(batch, Needs(True, True, False), claim)).batches
    assert (sum(len(one.parts) for one in slices) > 1) == is_cut


def test_exponential_histograms_take_no_more_memory_than_they_are_charged():
    store = SeriesStore(Labeller(MappingSettings(), {}), Stats(logging.getLogger()), 300, 10**6)
    batch = decoded(*otlp.COSTLY["exponential"]("n1", 0.2))
    with Claim("peer") as claim:
        slices = finish(slicing(batch, Needs(True, True, False), claim)).batches
    tracemalloc.start()
    try:
        for one in slices:
            store.update(one, 0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert store.series == 300 * 65
    assert peak < claim.cost < 300 * 25_000


def test_a_large_frame_is_charged_before_its_first_pause_so_that_it_takes_turns():
    layout = load.layout(5000)
    batch = Batch(Signal.METRICS, [(load.host(1), layout.frame(0, 1))])
    with Claim("target") as claim:
        next(slicing(batch, Needs(True, True, False), claim))
        assert claim.cost > TRIFLE


def test_a_relay_alters_no_byte_and_a_merging_processor_gets_whole_metrics():
    body = otlp.many_series("n1", 9000)
    for needs in Needs(False, False, False), Needs(True, True, True):
        with Claim("peer") as claim:
            (whole,) = finish(slicing(decoded("metrics", body), needs, claim)).batches
        assert whole.encode() == body


@pytest.mark.parametrize(
    ("shape", "size", "cause"),
    [
        ("one endless point", 0.1, "a data point is larger than 262,144 bytes"),
        ("empty attributes", 0.1, "more than 20,000 values"),
        ("crowded resource", 1, "more than 4,096 keys and values"),
        ("empty scopes", 0.1, "more than 100,000 resources or scopes"),
        ("empty spans", 0.12, "more than 1,000,000 spans"),
    ],
)
def test_what_is_over_a_limit_is_refused_by_name(shape, size, cause):
    with pytest.raises(TooLarge, match=cause):
        decoded(*otlp.COSTLY[shape]("n1", size))


SCOPE = otlp.metric("a", *(otlp.number_point(n, 1, id=n) for n in range(12))) * 2


@given(st.integers(0, len(SCOPE) - 1), st.integers(0, 255))
def test_damage_is_refused_or_read_as_protobuf_reads_it(at, byte):
    def points(scope):
        metrics = scope_class(Signal.METRICS).FromString(scope).metrics
        return [(m.name, p.SerializeToString()) for m in metrics for p in m.gauge.data_points]

    damaged = SCOPE[:at] + bytes([byte]) + SCOPE[at + 1 :]
    try:
        pieces = [one for one in scope_pieces(Signal.METRICS, damaged, 100) if one is not None]
        for piece in pieces:
            Batch.decode(Signal.METRICS, otlp.nested(1, otlp.nested(2, piece)))
    except BadData:
        return
    assert [point for piece in pieces for point in points(piece)] == points(damaged)


TIMED = b"".join(
    [
        otlp.metric("g", otlp.number_point(1, 5), otlp.nested(1), otlp.number_point(1, 9, a="b")),
        otlp.metric(
            "h", otlp.nested(1, otlp.fixed(3, 7), otlp.nested(8, otlp.fixed(2, 99))), kind=9
        ),
        otlp.metric("e", otlp.nested(1, otlp.fixed(3, 8), otlp.nested(15, b"new")), kind=10),
        otlp.metric("s", otlp.nested(1, otlp.fixed(3, 6)), kind=11),
    ]
)


@given(st.integers(0, len(TIMED) - 1), st.integers(0, 255))
def test_points_are_counted_and_dated_as_protobufs_parser_has_them(at, byte):
    scope = TIMED[:at] + bytes([byte]) + TIMED[at + 1 :]
    try:
        metrics = scope_class(Signal.METRICS).FromString(scope).metrics
    except DecodeError:
        with pytest.raises(BadData):
            survey_points(scope)
        return
    bodies = [getattr(one, name) for one in metrics if (name := one.WhichOneof("data"))]
    times = [point.time_unix_nano for body in bodies for point in body.data_points]
    try:
        items, packed = survey_points(scope)
    except BadData as error:
        assert "a time is not" in str(error)
        return
    assert items == len(times) and newest_of(packed) >= max(times, default=0)
    assert newest_of(survey_points(TIMED)[1]) == 9


@pytest.mark.parametrize("snake_case", [False, True])
def test_large_json_reads_as_small_json_does(snake_case):
    points = [otlp_data.point(n, 5, id=f'é"],{n}') for n in range(400)]
    wide = {"bucketCounts": list(range(9000)), "explicitBounds": [0.5] * 8999}
    metrics = (
        otlp_data.gauge("g", *points),
        {"name": "x" * 40_000, "histogram": {"dataPoints": [wide]}},
    )
    message = otlp_data.request(Signal.METRICS, metrics, {"host.name": "n1"}, {"name": "s"})
    document = json_format.MessageToDict(message, preserving_proto_field_name=snake_case)
    text = json.dumps(document | {"unknown": [{}] * 9000}, indent=1).encode()
    encoded = finish(json_to_protobuf(b"\xef\xbb\xbf" + text, type(message), lambda _: None))
    assert type(message).FromString(encoded) == message
    with pytest.raises(BadData, match="invalid OTLP/JSON"):
        finish(json_to_protobuf(text[:-9], type(message), lambda _: None))


def scope_of(name, value):
    points = [otlp_data.point(value + n, cpu=str(n)) for n in range(3000)]
    return bytes(otlp_data.metrics(otlp_data.gauge(name, *points)).parts[0][1].encode())


def test_hosts_that_bring_a_layout_together_learn_it_once_and_keep_their_own_values():
    def pauses(*scopes):
        recogniser, frames, count = Recogniser(), {}, 0
        begun = {place: recogniser.decoding(scope) for place, scope in enumerate(scopes)}
        while len(frames) < len(scopes):
            for place in begun.keys() - frames.keys():
                try:
                    next(begun[place])
                    count += 1
                except StopIteration as end:
                    frames[place] = end.value
        said = (frames[place] for place in begun)
        return count, [(one.layout.series[0].metric.name, one.numbers()[-1]) for one in said]

    alone, _ = pauses(scope_of("a", 1))
    together, found = pauses(scope_of("a", 1), scope_of("a", 2), scope_of("b", 3), scope_of("a", 4))
    assert found == [("a", 3000), ("a", 3001), ("b", 3002), ("a", 3003)]
    assert together == 2 * alone


def test_a_layout_is_learnt_though_the_request_that_began_on_it_was_given_up():
    recogniser = Recogniser()
    first, second = (recogniser.decoding(scope_of("a", value)) for value in (1, 2))
    next(first), next(second)
    first.close()
    assert finish(second).numbers()[0] == 2
