"""`transform` beside the Go Collector: the same statements on the same data."""
# ruff: noqa: E501

from pathlib import Path

import pytest

from racktel.api import Batch, Signal
from racktel.errors import ConfigError
from racktel.processors.transform.processor import TransformProcessor
from racktel.testing import build
from tests import otlp_data as data
from tests.collector import collecting, expected, items, post
from tests.support import free_port

RESOURCE = {"host.name": "n1.example", "rack": 7, "secret.key": "s"}
SCOPE = {"name": "lib", "version": "1"}
TAGS = {"path": "/api/users/42/orders/7", "n": 7, "ratio": 2.5, "ok": True, "empty": ""}
TAGS |= {
    "user.email": "a@example.org",
    "code": "503",
    "long": "aééééé",
    "camel": "HTTPServerName2x",
}
IDS = {"traceId": "AQIDBAUGBwgJCgsMDQ4PEA==", "spanId": "AQIDBAUGBwg="}
BODIES = [
    '{"level":"warn","n":3,"at":"2026-03-01T10:20:30.123456789+0100","in":{"a":[1,{"b":null}]}}',
    'level=error msg="disk is full" dev=sda',
    "{broken",
]
HISTOGRAM = {"count": 6, "sum": 7.5, "explicitBounds": [0.5, 2], "bucketCounts": [1, 2, 3]}
HISTOGRAM |= {"timeUnixNano": 20, "startTimeUnixNano": 10, "min": 0.25}
SUMMARY = {"count": 4, "sum": 2, "quantileValues": [{"quantile": 0.5, "value": 3}]}
INPUTS = {
    Signal.LOGS: [
        {"body": {"stringValue": body}, "attributes": data.attributes(TAGS), "timeUnixNano": 5}
        for body in BODIES
    ],
    Signal.TRACES: [
        {
            "name": "GET /users/42",
            "kind": 2,
            "startTimeUnixNano": 10**9,
            "endTimeUnixNano": 35 * 10**8,
            "attributes": data.attributes(TAGS),
            "events": [{"name": "retry", "attributes": data.attributes({"n": 1})}, {"name": "x"}],
            **IDS,
        },
        {"name": "child", "kind": 3, "parentSpanId": "AQIDBAUGBwk=", **IDS},
    ],
    Signal.METRICS: [
        data.gauge("load", data.point(0.5, 20, cpu="0"), data.point(1.5, 20, cpu="1"), unit="1"),
        data.gauge("free_kb", data.point(-7, 20, dev="a"), data.point(900, 20, dev="b")),
        data.counter("io", data.point(15, 20, 10, dev="a", junk="x"), unit="ms"),
        {"name": "wait", "histogram": {"dataPoints": [HISTOGRAM], "aggregationTemporality": 2}},
        {"name": "rtt", "summary": {"dataPoints": [SUMMARY | {"timeUnixNano": 20}]}},
    ],
}
EXPRESSIONS = r"""
Concat([attributes["n"], attributes["ratio"], attributes["ok"], attributes["none"], "x"], "-")
Split(attributes["path"], "/")[2]
Split(attributes["path"], "/")[20]
Substring(attributes["path"], 1, 3)
Substring(attributes["path"], 20, 30)
[Int(attributes["code"]), Int(attributes["ratio"]), Int(attributes["ok"]), Double(attributes["code"])]
Int(attributes["path"])
Double(attributes["path"])
attributes["none"]
[String(attributes["n"]), String(attributes["ratio"]), String({"b": 1, "a": [true]})]
[attributes["n"] / 2, -7 / 2, attributes["n"] * 1.5, 1 + 2 * 3 - (4 - 1), attributes["ratio"] / 2]
attributes["n"] / 0
[Len(attributes["long"]), Len([1, 2]), Len(resource.attributes)]
[SHA256(attributes["user.email"]), SHA1("a"), MD5("a"), FNV("racktel"), Len(SHA512("a"))]
[ConvertCase(attributes["camel"], "snake"), ToCamelCase("a_b.c"), ToUpperCase("é"), ToSnakeCase("a.bC")]
[IsString(body), IsMap(body), IsInt(attributes["n"]), IsDouble(attributes["n"]), IsList([1]), IsBool(body)]
[IsMatch(attributes["n"], "^7$"), IsMatch(attributes["none"], ""), HasPrefix("ab", "a"), HasSuffix("ab", "a")]
ExtractPatterns(attributes["path"], "users/(?P<user>\\d+)(?P<no>x)?")
Format("%s has %03d (%.2f) %v%%", ["a", attributes["n"], attributes["ratio"], true])
[Trim("  a "), Trim("--a-", "-"), TrimPrefix("ab", "a"), TrimSuffix("ab", "b"), Base64Encode("a")]
[ParseInt("ff", 16), Bool("true"), Bool(0), Log(1), ContainsValue([1, "a"], "a")]
[IsInCIDR("10.1.2.3", ["10.0.0.0/8"]), IsInCIDR("x", ["10.0.0.0/8"]), Coalesce([attributes["none"], 2])]
[UnixSeconds(Time("2026-03-01 10:20", "%Y-%m-%d %H:%M", "Europe/Berlin")), UnixMilli(Unix(3, 5000000))]
[Seconds(Duration("1m30s")), Milliseconds(Duration("1.5s")), UnixNano(TruncateTime(Unix(3700), Duration("1h")))]
[trace_id.string, instrumentation_scope.name, resource.attributes["rack"], body.string]
Format("%q %t %x", ["a", true, "ab"])
[ParseInt("017", 0), ParseInt("0x1f", 0), Seconds(Duration("-5s"))]
ParseInt(Concat(["9999999999", attributes["code"], "9999999"], ""), 10)
UnixSeconds(TruncateTime(Unix(1700000000), Duration("168h")))
UnixMilli(Time("2024-03-05T01:02:03.123Z", "%Y-%m-%dT%H:%M:%SZ"))
UnixMilli(Time("2024-03-05 01:02:03,5 CET", "%Y-%m-%d %H:%M:%S %Z", "Europe/Berlin"))
HasPrefix(attributes["none"], "a")
HasSuffix(attributes["n"], "7")
HasPrefix(attributes, "{")
""".strip().splitlines()  # fmt: skip


def group(context, text, **more):
    return [{"context": context, "statements": text.strip().splitlines(), **more}]


CASES = {
    "expressions": (
        Signal.LOGS,
        group(
            "log",
            "\n".join(f'set(cache["{n:02}"], {text})' for n, text in enumerate(EXPRESSIONS))
            + "\nset(attributes, cache)",
            conditions=['body == "{broken"'],
        ),
    ),
    "parsing": (
        Signal.LOGS,
        r"""
        merge_maps(log.cache, ParseJSON(log.body), "upsert") where IsMatch(log.body, "^\\{")
        merge_maps(log.cache, ParseKeyValue(log.body), "insert") where IsMatch(log.body, "^level=")
        set(log.severity_text, log.cache["level"]) where log.cache["level"] != nil
        set(log.severity_number, SEVERITY_NUMBER_WARN) where log.severity_text == "warn"
        set(log.time, Time(log.cache["at"], "%Y-%m-%dT%H:%M:%S.%s%z"))
        set(log.body, log.cache) where Len(log.cache) > 0 and not (log.cache["dev"] == "sdb")
        keep_keys(log.attributes, ["n"])
        set(log.attributes["deep"]["er"], log.body["in"]["a"][1])
        set(log.attributes["flat"], log.body) where IsMap(log.body)
        flatten(log.attributes["flat"], "p")
        append(log.attributes["n"], values=["x", 2])
        set(log.trace_id.string, "000102030405060708090a0b0c0d0e0f")
        set(log.span_id, SpanID(0x0102030405060708))
        set(resource.attributes["seen"], true)
        """.strip().splitlines(),
    ),
    "editors": (
        Signal.TRACES,
        group(
            "span",
            r"""
            replace_pattern(name, "/\\d+", "/{id}")
            replace_pattern(attributes["path"], "(users|orders)/(\\d+)", "${2}_$1$3")
            replace_pattern(attributes["user.email"], "^(.*)@", "$1", SHA1, "hash=%s ")
            replace_pattern(attributes["code"], "0*", "-")
            replace_all_patterns(attributes, "key", "\\.", "_")
            replace_all_patterns(attributes, "value", "Name", "")
            replace_match(attributes["camel"], "HTTP*2?", "matched")
            replace_all_matches(attributes, "", "was empty")
            delete_key(attributes, "ratio")
            set(name, attributes["none"]) where name == "child"
            set(kind, attributes["none"]) where kind == SPAN_KIND_CLIENT
            delete_matching_keys(attributes, "^o")
            set(attributes["cut"], {"long": attributes["long"], "n": 12345})
            truncate_all(attributes["cut"], 4)
            set(status.code, STATUS_CODE_ERROR) where kind == SPAN_KIND_SERVER and IsRootSpan()
            set(attributes["slow"], kind.string) where end_time - start_time > Duration("2s")
            """,
        )
        + group("spanevent", 'set(attributes["of"], span.name) where name == "retry"')
        + group("scope", 'set(name, Concat([name, version], "@"))\nset(attributes["a"], 1)')
        + group("resource", 'limit(attributes, 2, ["secret.key"])'),
    ),
    "series": (
        Signal.METRICS,
        group(
            "datapoint",
            r"""
            set(attributes["host"], Split(resource.attributes["host.name"], ".")[0])
            delete_key(attributes, "junk")
            set(value_double, value_double * 100) where metric.name == "load"
            set(value_int, value_int / 2) where metric.name == "free_kb"
            set(value_double, Double(value_int) / 1000) where metric.unit == "ms"
            set(start_time_unix_nano, time_unix_nano - 5) where metric.type == METRIC_DATA_TYPE_GAUGE
            set(metric.description, "second") where attributes["cpu"] == "1"
            """,
        ),
    ),
    "by_value": (
        Signal.METRICS,
        r"""
        set(datapoint.attributes["high"], true) where datapoint.value_double > 1 or datapoint.count > 5
        set(datapoint.value_int, 0) where datapoint.value_int < 0
        set(datapoint.attributes["mean"], datapoint.sum / Double(datapoint.count)) where datapoint.count != nil
        """.strip().splitlines(),
    ),
    "metrics": (
        Signal.METRICS,
        group(
            "metric",
            r"""
            extract_count_metric(true) where name == "wait" or name == "rtt"
            scale_metric(0.5, "s") where name == "wait" or name == "rtt" or name == "io"
            extract_sum_metric(false, ".total") where name == "wait"
            copy_metric(name="load_percent", unit="%") where name == "load"
            scale_metric(100.0) where name == "load_percent"
            convert_gauge_to_sum("cumulative", false) where name == "free_kb"
            convert_sum_to_gauge() where name == "io"
            replace_pattern(name, "_kb$", ".kilobytes")
            """,
        ),
    ),
}


@pytest.mark.parametrize(
    ("call", "why"),
    [
        ('Format("%U", [1])', "%U is not supported"),
        ('Time(log.body, "2006-01-02")', "holds no digits"),
        ('Time(log.body, "%F", "Europe/Nowhere")', "not a time zone"),
    ],
)
def test_what_could_never_work_is_refused_at_the_start(call, why):
    with pytest.raises(ConfigError, match=why):
        build(TransformProcessor, {"log_statements": [f"set(log.cache, {call})"]})


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_the_collectors(name):
    signal, statements = CASES[name]
    settings = {f"{signal[:-1]}_statements": statements}
    request = data.request(signal, INPUTS[signal], RESOURCE, SCOPE).SerializeToString()

    def produce(binary):
        endpoint = f"127.0.0.1:{free_port()}"
        receivers = {"otlp": {"protocols": {"http": {"endpoint": endpoint}}}}
        with collecting(binary, signal, receivers, {"transform": settings}) as received:
            assert post(f"http://{endpoint}/v1/{signal}", request) == 200
        return items(signal, received)

    right = expected(Path(__file__).parent / f"expected/transform_{name}.json", produce)
    processor, batch = build(TransformProcessor, settings), Batch.decode(signal, request)
    for _ in "compiled", "from its plan":
        assert items(signal, [processor.process(batch).message()]) == right
