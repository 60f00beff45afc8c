"""The `zipkin` and `jaeger` receivers, beside the Go Collector and on their own."""

import contextlib
import json
import socket
import struct
from functools import partial
from pathlib import Path

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from thrift.protocol.TBinaryProtocol import TBinaryProtocol
from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TType
from thrift.transport.TTransport import TMemoryBuffer

from racktel.api import BadData, Batch, Signal, TooLarge
from racktel.formats.spans import jaeger, zipkin_v1, zipkin_v2
from racktel.model.wire import delimited, text, varint
from tests.collector import collecting, expected, items, post
from tests.support import eventually, free_port

T0 = 1_700_000_000_000_000
TYPES = {"I16": TType.I16, "I32": TType.I32, "I64": TType.I64, "Bool": TType.BOOL}
TYPES |= {"Double": TType.DOUBLE, "Binary": TType.STRING}


def thrift(value, protocol_class=TBinaryProtocol, call=None):
    """A dict is a struct by field ids, a list holds structs, and a pair is a type and a number."""

    def typed(one):
        names = {str: "Binary", bytes: "Binary", int: "I64", bool: "Bool", float: "Double"}
        return one if isinstance(one, tuple) else (names.get(type(one), type(one)), one)

    def write(one):
        kind, one = typed(one)
        if kind is list:
            protocol.writeListBegin(TType.STRUCT, len(one))
            for item in one:
                write(item)
            protocol.writeListEnd()
        elif kind is dict:
            protocol.writeStructBegin("")
            for number, field in one.items():
                code = (TYPES | {list: TType.LIST, dict: TType.STRUCT})[typed(field)[0]]
                protocol.writeFieldBegin("", code, number)
                write(field)
                protocol.writeFieldEnd()
            protocol.writeFieldStop()
            protocol.writeStructEnd()
        else:
            getattr(protocol, f"write{kind}")(one.encode() if isinstance(one, str) else one)

    protocol = protocol_class(buffer := TMemoryBuffer())
    if call:
        protocol.writeMessageBegin(call, 4, 1)
    write(value)
    return buffer.getvalue()


def number(field, value):
    return varint(field << 3) + varint(value % 2**64)


def fixed(field, form, value):
    return varint(field << 3 | 1) + struct.pack(form, value)


V2 = [
    {
        "traceId": "0102030405060708090a0b0c0d0e0f10",
        "id": "00000000000000a1",
        "parentId": "00000000000000a0",
        "name": "GET /Users",
        "kind": "CLIENT",
        "timestamp": T0,
        "duration": 1500,
        "localEndpoint": {"serviceName": "web", "ipv4": "10.0.0.1", "port": 80},
        "remoteEndpoint": {"serviceName": "db", "ipv6": "2001:db8::1", "port": 5432},
        "annotations": [
            {"timestamp": T0 + 1, "value": "sent"},
            {"timestamp": T0 + 2, "value": 'retry|{"n":2,"why":"a|b","x":0.5}|3'},
        ],
        "tags": {
            "http.status_code": "503",
            "error": "timed out",
            "ratio": "0.5",
            "host.name": "n1",
            "otel.library.name": "lib",
            "otel.library.version": "2",
            "w3c.tracestate": "a=b",
            "otlp.link.0": f'{"ab" * 16}|{"cd" * 8}|c=d|{{"k":true}}|0',
        },
    },
    {"traceId": "a1", "id": "a2", "tags": {"span.kind": "internal", "error": "true"}},
    {
        "traceId": "00000000000000a1",
        "id": "00000000000000a3",
        "shared": True,
        "timestamp": T0,
        "localEndpoint": {"serviceName": "other"},
        "tags": {"otel.status_code": "Ok", "otel.status_description": "fine", "yes": "true"},
    },
]
V2_PROTOBUF = delimited(
    1,
    delimited(1, b"\x01" * 16) + delimited(2, b"\x02" * 8) + delimited(3, b"\x03" * 8)
    + number(4, 4) + text(5, "take") + fixed(6, "<Q", T0) + number(7, 9)
    + delimited(8, text(1, "queue") + delimited(2, bytes([10, 0, 0, 2])) + number(4, 5672))
    + delimited(10, fixed(1, "<Q", T0) + text(2, "got"))
    + delimited(11, text(1, "k") + text(2, "v")),
)  # fmt: skip
END = {"serviceName": "old", "ipv4": "10.0.0.3", "port": 81}
V1 = [
    {
        "traceId": "00000000000000b1",
        "id": "00000000000000b2",
        "name": "call",
        "annotations": [
            {"timestamp": T0 + at, "value": word, "endpoint": END}
            for at, word in enumerate(("sr", "note", "ss"))
        ],
        "binaryAnnotations": [{"key": "http.status_code", "value": "404"}],
    },
    {
        "traceId": "00000000000000b1",
        "id": "00000000000000b3",
        "parentId": "00000000000000b2",
        "timestamp": T0,
        "duration": 5,
        "binaryAnnotations": [{"key": "lc", "value": "cache"}, {"key": "error", "value": "x"}],
    },
]
HOST = {1: ("I32", -1062731775), 2: ("I16", 80), 3: "older"}
V1_THRIFT = [
    {
        1: -2,
        3: "rpc",
        4: 7,
        5: 6,
        6: [{1: T0, 2: "cs", 3: HOST}, {1: T0 + 9, 2: "cr", 3: HOST}],
        8: [
            {1: key, 2: value, 3: ("I32", kind)}
            for kind, (key, value) in enumerate(
                {"ok": b"\1", "raw": b"ab", "a": b"\0\7", "b": b"\0\0\1\0", "c": bytes(8),
                 "d": struct.pack(">d", 1.5), "e": "text"}.items()
            )
        ],
        12: 3,
    }
]  # fmt: skip

PROCESS = {"hostname": "n1", "jaeger.version": "Go-2", "ip": "10.0.0.1"}
SPAN_TAGS = [
    {"span.kind": "server", "http.status_code": 404, "ratio": 0.5, "raw": b"\xff",
     "otel.scope.name": "lib"},
    {"span.kind": "client", "http.status_code": "404", "http.status_message": "gone"},
    {"error": True, "otel.status_description": "broke", "w3c.tracestate": "a=b"},
    {"otel.status_code": "ok", "error": False},
]  # fmt: skip
LOG = {"event": "retry", "n": 2}


def jaeger_batch(name):
    def tags(pairs):
        kinds = {str: 0, float: 1, bool: 2, int: 3, bytes: 4}
        return [{1: k, 2: ("I32", kinds[type(v)]), 3 + kinds[type(v)]: v} for k, v in pairs.items()]

    references = [{1: ("I32", 1), 2: -5, 3: 1, 4: 8}, {1: ("I32", 0), 2: -5, 3: 1, 4: 9}]
    spans = [
        {1: -5, 2: 1, 3: n + 1, 4: 0, 5: name, 6: references[:n], 7: ("I32", n), 8: T0, 9: 20,
         10: tags(own), 11: [{1: T0 + 1, 2: tags(LOG)}], 30: "a field of the future"}
        for n, own in enumerate(SPAN_TAGS)
    ]  # fmt: skip
    return {1: {1: "app", 2: tags(PROCESS)}, 2: spans}


def post_spans():
    def tags(field, pairs):
        values = {
            str: lambda v: text(3, v),
            bool: lambda v: number(2, 1) + number(4, v),
            int: lambda v: number(2, 2) + number(5, v),
            float: lambda v: number(2, 3) + fixed(6, "<d", v),
            bytes: lambda v: number(2, 4) + delimited(7, v),
        }
        return b"".join(delimited(field, text(1, k) + values[type(v)](v)) for k, v in pairs.items())

    trace, start = delimited(1, b"\x01" * 16), number(1, T0 // 10**6) + number(2, 5)
    references = [trace + delimited(2, bytes([8 + n] * 8)) + number(3, 1 - n) for n in (0, 1)]
    spans = (
        trace + delimited(2, bytes([n + 1] * 8)) + text(3, "grpc") + number(5, n)
        + b"".join(delimited(4, one) for one in references[:n])
        + delimited(6, start) + delimited(7, number(2, 999)) + tags(8, own)
        + delimited(9, delimited(1, start) + tags(2, LOG))
        + delimited(10, text(1, "own")) * (n == 3)
        for n, own in enumerate(SPAN_TAGS)
    )  # fmt: skip
    process = delimited(2, text(1, "app") + tags(2, PROCESS))
    return delimited(1, b"".join(delimited(1, span) for span in spans) + process)


def through(binary):
    names = "grpc", "thrift_http", "thrift_compact", "thrift_binary", "zipkin", "parsing"
    ports = {name: free_port() for name in names}
    at = {name: {"endpoint": f"127.0.0.1:{port}"} for name, port in ports.items()}
    receivers = {"zipkin": at["zipkin"], "zipkin/2": at["parsing"] | {"parse_string_tags": True}}
    receivers["jaeger"] = {"protocols": {name: at[name] for name in names[:4]}}
    with collecting(binary, Signal.TRACES, receivers) as received:
        for name, path, body, kind in (
            ("zipkin", "api/v2/spans", json.dumps(V2).encode(), "json"),
            ("parsing", "api/v2/spans", json.dumps(V2).encode(), "json"),
            ("zipkin", "api/v2/spans", V2_PROTOBUF, "x-protobuf"),
            ("zipkin", "api/v1/spans", json.dumps(V1).encode(), "json"),
            ("zipkin", "api/v1/spans", thrift(V1_THRIFT), "x-thrift"),
            (
                "thrift_http",
                "api/traces?format=jaeger.thrift",
                thrift(jaeger_batch("http")),
                "x-thrift",
            ),
        ):
            url = f"http://127.0.0.1:{ports[name]}/{path}"
            assert post(url, body[:-2], f"application/{kind}") == 400
            assert post(url, body, f"application/{kind}") == 202
        with grpc.insecure_channel(
            at["grpc"]["endpoint"], [("grpc.enable_http_proxy", 0)]
        ) as channel:
            call = channel.unary_unary("/jaeger.api_v2.CollectorService/PostSpans")
            assert call(post_spans(), timeout=60) == b""
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            for name, protocol in zip(names[2:4], (TCompactProtocol, TBinaryProtocol), strict=True):
                for packet in b"nonsense", thrift({1: jaeger_batch(name)}, protocol, "emitBatch"):
                    sender.sendto(packet, ("127.0.0.1", ports[name]))
        eventually(lambda: len(items(Signal.TRACES, received)) == 26)
    return sorted(
        items(Signal.TRACES, received), key=lambda one: (one["spanId"], one.get("name", ""))
    )


def test_spans_are_the_collectors():
    assert through(None) == expected(Path(__file__).parent / "expected/spans.json", through)


def test_each_zipkin_span_keeps_its_own_host_and_text():
    note = {"annotations": [{"timestamp": T0, "value": "a|b|c"}]}
    spans = [V2[0] | note | {"tags": {"host.name": host}} for host in "ab"]
    request = zipkin_v2.v2_from_json(json.dumps(spans).encode(), False)
    found = items(Signal.TRACES, [Batch.decode(Signal.TRACES, request).message()])
    assert [one["resource"]["attributes"]["host.name"] for one in found] == ["a", "b"]
    assert found[0]["events"][0]["name"] == "a|b|c"


def test_thrift_that_claims_much_is_refused_at_once():
    with pytest.raises(BadData, match="nested more than"):
        jaeger.from_thrift_body(b"\x0c\x00\x01" * 10_000)
    with pytest.raises(TooLarge, match="Thrift values"):
        jaeger.from_thrift_body(b"\x0f\x00\x02\x0c" + (2_500_000).to_bytes(4) + bytes(2_500_000))


READERS = [
    (partial(zipkin_v2.v2_from_json, parse_tags=True), json.dumps(V2).encode()),
    (partial(zipkin_v2.v2_from_protobuf, parse_tags=True), V2_PROTOBUF),
    (partial(zipkin_v1.v1_from_json, parse_tags=True), json.dumps(V1).encode()),
    (partial(zipkin_v1.v1_from_thrift, parse_tags=True), thrift(V1_THRIFT)),
    (jaeger.from_thrift_body, thrift(jaeger_batch("a"))),
    (
        partial(jaeger.from_thrift_packet, compact=True),
        thrift({1: jaeger_batch("a")}, TCompactProtocol, "emitBatch"),
    ),
    (jaeger.from_post_spans, post_spans()),
]


@pytest.mark.parametrize(("read", "body"), READERS, ids=range(len(READERS)))
@given(
    changes=st.lists(st.tuples(st.floats(0, 0.999), st.binary(max_size=3)), min_size=1, max_size=3)
)
def test_a_damaged_body_is_bad_data_or_valid_otlp(read, body, changes):
    damaged = bytearray(body)
    for place, junk in changes:
        at = int(place * len(damaged))
        damaged[at : at + max(len(junk), 1)] = junk
    with contextlib.suppress(BadData):
        assert Batch.decode(Signal.TRACES, read(bytes(damaged))).message() is not None
