"""OTLP written byte by byte, and the most costly requests that are still legal."""

import json
import struct
import time

MIB = 2**20


def varint(number):
    low = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(byte | 128 for byte in low[:-1]), low[-1]])


def nested(number, *contents):
    data = b"".join(one.encode() if isinstance(one, str) else one for one in contents)
    return varint(8 * number + 2) + varint(len(data)) + data


def fixed(number, value):
    return bytes([8 * number + 1]) + struct.pack("<d" if isinstance(value, float) else "<Q", value)


def labels(number, pairs):
    return b"".join(
        nested(number, nested(1, key), nested(2, nested(1, str(value))))
        for key, value in pairs.items()
    )


def number_point(value, at=None, **pairs):
    return nested(1, fixed(3, at or time.time_ns()), fixed(4, float(value)), labels(7, pairs))


def metric(name, *points, kind=5):
    cumulative = b"\x10\x02" if kind in (9, 10) else b""
    return nested(2, nested(1, name), nested(kind, *points, cumulative))


def scope(*items, name="app"):
    return nested(2, nested(1, nested(1, name)), *items)


def request(host, *scopes, **more):
    attributes = {"host.name": host} | {key.replace("_", "."): v for key, v in more.items()}
    return nested(1, nested(1, labels(1, attributes)), *scopes)


def log_record(text):
    return nested(2, nested(5, nested(1, text)))


def span(name):
    return nested(2, nested(1, b"t" * 16), nested(2, b"s" * 8), nested(5, name))


def histogram_point(buckets, **pairs):
    counts = nested(6, struct.pack("<Q", 1) * (buckets + 1))
    bounds = nested(7, struct.pack(f"<{buckets}d", *range(buckets)))
    return nested(
        1, fixed(3, time.time_ns()), fixed(4, buckets + 1), counts, bounds, labels(9, pairs)
    )


def exponential_point(**pairs):
    counted = fixed(4, 3) + fixed(5, 3.0) + nested(8, nested(2, b"\1\2"))
    return nested(1, labels(1, pairs), fixed(3, time.time_ns()), counted)


def many_series(host, count, tag="", **more):
    points = (number_point(1, id=f"{tag}{n}") for n in range(count))
    return request(host, scope(metric("exploded", *points)), **more)


def _empty(count, number=2):
    return nested(number) * count


def _json_logs(host, records):
    resource = {"attributes": [{"key": "host.name", "value": {"stringValue": host}}]}
    entry = {"resource": resource, "scopeLogs": [{"logRecords": records}]}
    return json.dumps({"resourceLogs": [entry]}, separators=(",", ":")).encode()


def _syslog(host, rest):
    return b"<14>1 - %b a - - %b\n" % (host.encode(), rest)


def _one_metric(host, name, kind, points):
    return "metrics", request(host, scope(metric(name, *points, kind=kind)))


# Each gives a signal and a body, from a host and a size: 1 is about the largest that is taken.
COSTLY = {
    "buckets": lambda host, n: _one_metric(
        host, "wide", 9, (histogram_point(200, op=i) for i in range(int(500 * n)))
    ),
    "buckets times labels": lambda host, n: _one_metric(
        host, "both", 9, [histogram_point(4000, **{f"l{i}": i for i in range(int(3000 * n))})]
    ),
    "one endless point": lambda host, n: _one_metric(
        host, "endless", 9, [histogram_point(int(10**6 * n))]
    ),
    "exponential": lambda host, n: _one_metric(
        host, "folded", 10, (exponential_point(url=i) for i in range(int(1500 * n)))
    ),
    "empty exponential": lambda host, n: _one_metric(host, "e", 10, [_empty(int(90_000 * n), 1)]),
    "empty points": lambda host, n: _one_metric(host, "void", 5, [_empty(int(5e6 * n), 1)]),
    "long name": lambda host, n: _one_metric(
        host, "n" * 50_000, 5, (number_point(1, id=i) for i in range(int(2000 * n)))
    ),
    "long labels": lambda host, n: _one_metric(
        host, "long", 5, (number_point(1, id=f"{i}{'x' * 60_000}") for i in range(int(200 * n)))
    ),
    "new series": lambda host, n: ("metrics", many_series(host, int(60_000 * n))),
    "tiny scopes": lambda host, n: (
        "metrics",
        request(
            host, *(scope(metric("g", number_point(1)), name=f"s{i}") for i in range(int(4000 * n)))
        ),
    ),
    "tiny resources": lambda host, n: (
        "metrics",
        b"".join(many_series(host, 1, process_pid=i) for i in range(int(8000 * n))),
    ),
    "empty metrics": lambda host, n: (
        "metrics",
        request(host, scope(metric("g", number_point(1)), _empty(int(900_000 * n)))),
    ),
    "empty resources": lambda host, n: ("logs", _empty(int(9e6 * n), 1)),
    "empty scopes": lambda host, n: ("traces", request(host, _empty(int(9e6 * n)))),
    "empty logs": lambda host, n: ("logs", request(host, scope(_empty(int(900_000 * n))))),
    "empty spans": lambda host, n: ("traces", request(host, scope(_empty(int(9e6 * n))))),
    "empty attributes": lambda host, n: (
        "logs",
        request(host, scope(nested(2, _empty(int(5e6 * n), 6)))),
    ),
    "crowded resource": lambda host, n: (
        "logs",
        nested(1, nested(1, _empty(int(100_000 * n), 1)), scope(log_record("x"))),
    ),
    "large resource, many scopes": lambda host, n: (
        "logs",
        request(host, scope(log_record("x")) * int(50_000 * n), note="x" * 200_000),
    ),
    "one-record scopes": lambda host, n: (
        "logs",
        request(host, scope(log_record("x")) * int(99_000 * n)),
    ),
    "large logs": lambda host, n: (
        "logs",
        request(host, scope(log_record("x" * 1000) * int(15_000 * n))),
    ),
    "bomb": lambda host, n: ("logs", bytes(int(200 * MIB * n))),
}
COSTLY_JSON = {
    "empty objects": lambda host, n: _json_logs(host, [{}] * int(2e5 * n)),
    "unknown key": lambda host, n: b'{"x":[%b{}]}' % (b"{}," * int(2e6 * n)),
    "one deep record": lambda host, n: _json_logs(
        host, [{"body": {"arrayValue": {"values": [{"intValue": 1}] * int(1e5 * n)}}}]
    ),
}
COSTLY_LINES = {
    "new series": lambda host, n: "".join(
        f"m,host={host},id={i} v=1\n" for i in range(int(5e4 * n))
    ),
    "one series' history": lambda host, n: "".join(
        f"m,host={host} v=1 {time.time_ns() - i * 10**6}\n" for i in range(int(2e4 * n))
    ),
    "one endless line": lambda host, n: (
        f"m,host={host} " + ",".join(f"f{i}=1" for i in range(int(1e5 * n)))
    ),
    "nonsense": lambda host, n: 'a "\n' * int(9e4 * n),
}
COSTLY_SYSLOG = {
    "escapes": lambda host, n: _syslog(host, b'[a b="%b"]' % (b"\\]" * int(5e5 * n))) * 3,
    "not text": lambda host, n: _syslog(host, b"- " + b"\xff" * int(1e6 * n)) * 3,
    "escaped not text": lambda host, n: _syslog(host, b'[a b="%b"]' % (b"\xff" * int(1e6 * n))) * 3,
    "elements": lambda host, n: (
        _syslog(host, b"".join(b"[%d]" % i for i in range(1000))) * int(200 * n)
    ),
    "new hosts": lambda host, n: b"".join(
        _syslog(f"{host}.{i}", b"-") for i in range(int(2e4 * n))
    ),
    "spaces": lambda host, n: (b"<14>%b%%\n" % (b" " * int(1e6 * n))) * 3,
    "nonsense": lambda host, n: b"<\n" * int(1e5 * n),
}
COSTLY_PAGES = {
    "new series": lambda turn, n: "".join(f'p{{id="{turn}.{i}"}} 1\n' for i in range(int(5e4 * n))),
    "too many series": lambda turn, n: "".join(f"p{i} 1\n" for i in range(int(45e4 * n))),
    "endless": lambda turn, n: "# " + "x" * int(60 * MIB * n),
}
