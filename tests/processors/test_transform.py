"""`transform`: refusals, errors, limits, and what is compiled once."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from racktel.api import BadData, ConfigError, Signal
from racktel.processors.transform.groups import Program
from racktel.processors.transform.processor import TransformProcessor
from racktel.testing import build, points
from tests import otlp_data as data


def on_logs(*statements, **settings):
    return build(TransformProcessor, {"log_statements": list(statements), **settings})


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("set(log.body, ParseXML(log.body))", "`ParseXML` is not supported, and stays with the Go"),
        ('set(body, "a")', "needs a prefix such as `log.`"),
        ('set(span.name, "a")', "the path `span.name` is not supported here"),
        ('set(log.bdy, "a")', "did you mean `log.body`"),
        ("set(log.body)", "also needs `value`"),
        ("set(log.body, 1, 2)", "takes only: target, value"),
        ("set(1, 2)", "must be a path that can be set"),
        ("set(log.body, 'a')", "double quotes"),
        ("set(log.body, 1) where log.body", "a comparison"),
        ('replace_pattern(log.body, "(", "")', "not a regular expression"),
        ('replace_pattern(log.body, log.body, "")', "written out in quotes"),
        ('merge_maps(log.attributes, log.body, "all")', "insert, update, upsert"),
        ("convert_sum_to_gauge()", "needs `context: metric`"),
        ("set(log.body, " + "(" * 99 + "1" + ")" * 99 + ")", "nested more than 50"),
        ("set(log.body, " + "1+" * 6000 + "1)", "longer than 10,000"),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_not_supported_is_refused_by_name(statement, message):
    with pytest.raises(ConfigError, match=message):
        on_logs(statement)


def test_every_wrong_statement_is_named_at_once():
    with pytest.raises(ConfigError, match="(?s)`first`.*`second`.*`third`"):
        on_logs("first()", "second()", trace_statements=["third()"])


def test_error_modes_and_messages_without_the_data():
    statements = (
        'set(log.body, Concat([Double(log.body)], ""))',
        'replace_pattern(log.body, "s", "")',
    )
    batch = data.logs("1.5", "secret")
    for mode, errors in ("ignore", 1), ("silent", 0):
        processor = on_logs(*statements, error_mode=mode)
        assert data.log_texts(processor.process(batch)) == ["1.5", "ecret"]
        assert processor.stats.errors.total() == errors
        assert "secret" not in processor.stats.last_error
    with pytest.raises(BadData, match="Double"):
        on_logs(*statements, error_mode="propagate").process(batch)


def test_deep_json_costs_only_its_record():
    processor = on_logs("set(log.body, ParseJSON(log.body))")
    bodies = ["[" * n + "]" * n for n in (24, 60, 100_000)]
    assert data.log_texts(processor.process(data.logs(*bodies))) == ["", *bodies[1:]]


def test_flattened_records_get_resources_of_their_own():
    processor = on_logs('set(resource.attributes["a"], log.body)', flatten={"log": True})
    parts = processor.process(data.logs("x", "y")).parts
    assert [resource.attributes["a"] for resource, _ in parts] == ["x", "y"]


def test_series_work_is_compiled_once_a_layout(monkeypatch):
    statements = [
        'set(datapoint.attributes["rack"], resource.attributes["rack"])',
        "set(datapoint.value_double, Double(datapoint.value_int) * 1.5)",
    ]
    processor, runs, run = (
        build(TransformProcessor, {"metric_statements": statements}),
        [],
        Program.run,
    )
    monkeypatch.setattr(Program, "run", lambda *arguments: runs.append(run(*arguments)))
    ((_, frame),) = data.metrics(data.gauge("a", *(data.point(n, n=n) for n in range(3)))).frames()
    results = []
    for number, rack in enumerate("aaab"):
        batch = data.metrics(
            data.gauge("a", data.point(0)), resource={"rack": rack, "host.name": f"n{number}"}
        )
        own = frame.layout.frame(frame.values + number, 5)
        results.append(processor.process(batch.with_parts([(batch.parts[0][0], own)])))
    assert len(runs) == 2 * 3
    assert len({batch.parts[0][1].layout for batch in results}) == 2
    last = [(one.attributes["rack"], one.value) for one in points(results[-1])]
    assert last == [("b", 4.5), ("b", 6), ("b", 7.5)]


def test_statements_that_copy_their_copies_end():
    processor = build(TransformProcessor, {"metric_statements": ["copy_metric()"]})
    with pytest.raises(BadData, match="give them a `where`"):
        processor.process(data.metrics(data.gauge("a", data.point(1))))


WORDS = r"""log.body log.attributes log.attributes["k"] log.cache["c"][0] log.time log.flags 1 0 2.5
    "a" "" nil true [] {} {"a":[1]} 0x01 Now() Duration("1s") 9223372036854775807""".split()
CALLS = (
    "Int Double String Len Bool Log ParseJSON ParseKeyValue SHA1 Keys UnixNano TraceID -".split()
)
VALUES = st.recursive(
    st.sampled_from(WORDS),
    lambda inner: (
        st.builds("{}({})".format, st.sampled_from(CALLS), inner)
        | st.builds("({} {} {})".format, inner, st.sampled_from("+-*/"), inner)
        | st.builds("[{}, {}]".format, inner, inner)
    ),
    max_leaves=3,
)


@given(st.lists(st.builds("set({}, {})".format, st.sampled_from(WORDS[:6]), VALUES), max_size=4))
def test_any_statement_is_refused_or_leaves_valid_data(statements):
    with contextlib.suppress(ConfigError):
        result = on_logs(*statements).process(data.logs("1", '{"a":1}'))
        assert result.signal is Signal.LOGS and len(data.log_texts(result)) == 2
