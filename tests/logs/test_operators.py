"""What the comparison with the Go Collector cannot show: limits, messages and short cuts."""

import json
from datetime import UTC, datetime, timedelta
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from racktel.component import Context
from racktel.errors import ConfigError
from racktel.logs.operators.entry import LogEntry, ReadFrom
from racktel.logs.operators.times import time_reader
from racktel.logs.parsing import Parsing
from racktel.model.batch import Batch
from racktel.receivers.filelog.receiver import FilelogReceiver
from racktel.testing import Recorder, build
from tests.log_records import records

POD = {"log.file.path": "/var/log/pods/ns_pod_ab12/main/0.log"}


@cache
def settings_with(operators):
    return build(FilelogReceiver, {"include": "a", "operators": json.loads(operators)}).settings


def parsed(operators, *lines):
    receiver = FilelogReceiver(settings_with(json.dumps(operators)), Context("", "", Recorder()))
    parsing, resource = Parsing("filelog", receiver.settings, receiver.stats), {}
    entries = [LogEntry(line, POD, resource, ReadFrom("a", 0, None)) for line in lines]
    for batch in parsing.batches(entries) + parsing.released(everything=True):
        receiver.context.outlet.offer(Batch.decode(batch.signal, batch.encode()))
    return records(receiver)


STAMPS = st.builds(
    "2026-03-01T10:20:{}{}{}".format,
    st.sampled_from(["30", "31", "61"]),
    st.sampled_from(["", ".", ".5", ".123456789", ".1234567891", ".-1", ".1_0", ",5", ".٣"]),
    st.sampled_from(["Z", "+01:00", "-01:00", ""]),
)
STREAMS, TEXTS = st.sampled_from(["stdout", "stderr", "x"]), st.sampled_from(["", "a b", "{"])
CRI = st.builds("{} {} {} {}".format, STAMPS, STREAMS, st.sampled_from("FFP"), TEXTS)
DOCKER = st.fixed_dictionaries({"log": TEXTS, "stream": STREAMS, "time": STAMPS}).map(json.dumps)


@given(st.lists(CRI | DOCKER, max_size=8), st.sampled_from(["", "docker", "crio"]))
def test_the_container_operators_short_cut_changes_no_result(lines, form):
    quick = {"type": "container", "format": form, "on_error": "send_quiet"}
    assert parsed([quick], *lines) == parsed([quick | {"if": "true"}], *lines)


@given(st.datetimes(datetime(1970, 1, 2), datetime(2068, 1, 1)))
def test_times_that_strftime_wrote_are_read_back(moment):
    exact = (moment.replace(tzinfo=UTC) - datetime.fromtimestamp(0, UTC)) // timedelta(0, 0, 1)
    for layout in "%Y%m%d %H%M%S.%f", "%A, %e %B %y %I:%M:%S,%f %p":
        assert time_reader("strptime", layout, "UTC")(moment.strftime(layout)) == exact * 1000


@pytest.mark.parametrize("days", [-100, 3])
def test_a_time_without_a_year_is_a_recent_one(days):
    moment = datetime.now(UTC).replace(microsecond=0) + timedelta(days)
    read = time_reader("strptime", "%b %e %T", "UTC")
    assert read(moment.strftime("%b %e %T")) == int(moment.timestamp()) * 10**9


def test_hostile_json_still_makes_valid_records():
    lines = ['{"a":' * 80 + "1" + "}" * 80, "[" * 100_000, '{"n": 1e999, "m": ' + "9" * 5000 + "}"]
    lines.append('{"\\ud800": "\\ud800"}')
    found = parsed([{"type": "json_parser", "parse_ints": True}], *lines)
    assert [record.body for record in found] == lines
    assert "nested too deeply" in str(found[0].attributes)


def test_a_group_that_never_ends_is_cut():
    joining = {"type": "recombine", "combine_field": "body", "is_last_entry": "false"}
    joining |= {"max_batch_size": 0, "max_unmatched_batch_size": 0, "combine_with": ""}
    found = parsed([joining], *["x" * 2**20] * 4)
    assert [len(record.body) // 2**20 for record in found] == [3, 1]


def test_routes_that_meet_again_keep_the_order_and_copies_are_apart():
    routes = [{"expr": "int(body) % 2 == 0", "output": ["even", "end"]}]
    operators = [
        {"type": "router", "routes": routes, "default": "end"},
        {"type": "add", "id": "even", "field": "body", "value": "EXPR(body + '!')"},
        {"type": "noop", "id": "end"},
    ]
    assert [record.body for record in parsed(operators, *"123")] == ["1", "2", "2!", "3"]


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        ({"type": "regex_parse"}, r"settings:\d+: .*operators\[0\].*did you mean `regex_parser`"),
        ({"field": "body"}, "`type` is required"),
        ({"type": "move", "form": "body", "to": "body"}, "unknown key `form`; did you mean `from`"),
        ({"type": "remove", "field": "level"}, "`level` is not a field"),
        ({"type": "regex_parser", "regex": "(a)"}, "needs a named group"),
        ({"type": "noop", "output": "gone"}, "`gone`, which is no operator's id"),
        ({"type": "noop", "output": "noop"}, "make a circle"),
        ({"type": "noop", "if": "now() > 1"}, "`now` is not supported"),
        ({"type": "noop", "if": "body =="}, "ends too soon"),
        ({"type": "noop", "if": "(" * 500}, "more than 400"),
        ({"type": "noop", "if": r"body matches '\d'"}, "double the backslash"),
        ({"type": "time_parser", "parse_from": "body", "layout": "2006-01"}, "layout_type: gotime"),
        ({"type": "time_parser", "parse_from": "body", "layout": "%Q"}, "`%Q` is not a directive"),
        (
            {"type": "severity_parser", "parse_from": "body", "mapping": {"loud": 1}},
            "`loud` is not",
        ),
    ],
)
def test_a_wrong_operator_is_named(operator, message):
    with pytest.raises(ConfigError, match=message):
        parsed([operator])
