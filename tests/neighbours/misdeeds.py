"""What bad neighbours do. Each misdeed is a function of a tier, the culprit's name and a size."""

import contextlib
import gzip
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.neighbours import requests as otlp
from tests.support import eventually

_HOLD_SECONDS = 2.5


def _over_http(shape, tier, host, size):
    signal, body = otlp.COSTLY[shape](host, size)
    return [tier.post(f"/v1/{signal}", gzip.compress(body, 1), encoding="gzip")]


def _over_grpc(shape, tier, host, size):
    return [tier.export(*otlp.COSTLY[shape](host, size), gzip=True)]


def _as_json(shape, tier, host, size):
    return [tier.post("/v1/logs", otlp.COSTLY_JSON[shape](host, size), "application/json")]


def _as_lines(shape, tier, host, size):
    return [tier.post("/write", otlp.COSTLY_LINES[shape](host, size).encode(), port="influx")]


def _as_page(shape, tier, host, size):
    tier.bad_page.serve(partial(otlp.COSTLY_PAGES[shape], n=size), scrapes=2)
    return []


def _as_syslog(shape, tier, host, size):
    with socket.create_connection(("127.0.0.1", tier.ports["syslog"]), 300) as sender:
        sender.sendall(otlp.COSTLY_SYSLOG[shape](host, size))
        sender.shutdown(socket.SHUT_WR)
        sender.recv(1)  # the tier closes its end once it has worked through all of it
    return []


def _by_broker(shape, broker, tier, host, size):
    signal, body = otlp.COSTLY[shape](host, size)
    tier.publish(broker, signal, gzip.compress(body, 1), times=3)

    def malformed():
        (own,) = (one for one in tier.get("/status")["components"] if one["id"] == broker)
        return own["errors"].get("malformed", 0)

    def in_flight():
        return tier.get("/status")["memory"]["in_flight_bytes"]

    before = malformed()
    tier.publish(broker, signal, b"\xff")  # once it is counted, all before it have been fetched
    eventually(lambda: time.sleep(0.2) or malformed() > before, 300)
    for _ in range(3):  # and now they are done, or wait for memory
        eventually(lambda: time.sleep(0.1) or in_flight() < otlp.MIB, 300)
    return []


def repeat(tier, host, size):
    at = time.time_ns()
    twice = otlp.metric("twice", otlp.number_point(1, at), otlp.number_point(2, at))
    return [tier.post("/v1/metrics", otlp.request(host, otlp.scope(twice))) for _ in range(5)]


def mistime(tier, host, size):
    answers = []
    for hours in 24, -24, -24 * 365 * 50:
        point = otlp.number_point(1, time.time_ns() + hours * 3600 * 10**9)
        body = otlp.request(host, otlp.scope(otlp.metric("mistimed", point)))
        answers.append(tier.post("/v1/metrics", body))
    return answers


def explode(tier, host, size):
    bodies = (otlp.many_series(host, 5000, f"{turn}.") for turn in range(int(40 * size)))
    return [tier.post("/v1/metrics", body) for body in bodies]


def invent_hosts(tier, host, size):
    """Kept until they expire, these would take more than a tier's memory."""
    bodies = (otlp.many_series(f"{host}.{n}", 2000, f"{n}.") for n in range(int(150 * size)))
    return [tier.post("/v1/metrics", body) for body in bodies]


def invent_services(tier, host, size):
    def body(turn):
        return b"".join(otlp.many_series(host, 5, service_name=f"{turn}.{n}") for n in range(100))

    return [tier.post("/v1/metrics", body(turn)) for turn in range(int(200 * size))]


def _flood(send, tier, host, size):
    signal, body = otlp.COSTLY["large logs"](host, size)
    with ThreadPoolExecutor(24) as senders:
        return list(senders.map(lambda _: send(tier, signal, body), range(24)))


def _hold(port, opening, count, tier, host, size):
    """Connections that say their opening, and then neither send nor read."""
    with contextlib.ExitStack() as held:
        for _ in range(count):
            with contextlib.suppress(OSError):
                address = "127.0.0.1", tier.ports[port]
                held.enter_context(socket.create_connection(address, 5)).sendall(opening(size))
        time.sleep(_HOLD_SECONDS)
    return []


def _most_of_a_body(size):
    head = b"POST /v1/logs HTTP/1.1\r\nHost: x\r\nContent-Type: application/x-protobuf\r\n"
    return head + b"Content-Length: 20000000\r\n\r\n" + bytes(int(15e6 * size))


def stall_grpc(tier, host, size):
    with tier.channel() as channel:
        export = channel.stream_unary(tier.method("logs"))
        calls = [export.future(iter(lambda: time.sleep(_HOLD_SECONDS), None)) for _ in range(30)]
        for call in calls:
            call.exception()
    return []


def flood_syslog(tier, host, size):
    address, line = ("127.0.0.1", tier.ports["syslog"]), f"<14>1 - {host} a - - - x\n".encode()
    with socket.create_connection(address) as sender:
        sender.sendall(line * int(50_000 * size) + b"x\n" * int(100_000 * size))
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        for _ in range(int(300 * size)):
            sender.sendto(line[:-4] + b'[a b="c"]' * 999, address)
    return []


_GET = b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n"

# What can be done to either tier.
EVERYWHERE = {
    "repeat": repeat,
    "mistime": mistime,
    "explode": explode,
    "invent: hosts": invent_hosts,
    "invent: services": invent_services,
    **{f"http: {shape}": partial(_over_http, shape) for shape in otlp.COSTLY},
    **{f"grpc: {shape}": partial(_over_grpc, shape) for shape in otlp.COSTLY},
    **{f"json: {shape}": partial(_as_json, shape) for shape in otlp.COSTLY_JSON},
    "flood: http": partial(_flood, lambda tier, signal, body: tier.post(f"/v1/{signal}", body)),
    "flood: grpc": partial(_flood, lambda tier, signal, body: tier.export(signal, body)),
    "stall: bodies": partial(_hold, "http", _most_of_a_body, 12),
    "stall: grpc": stall_grpc,
    "stall: readers": partial(_hold, "prometheus", lambda _: _GET, 100),
    "idle: http": partial(_hold, "http", lambda _: b"", 1200),
    "idle: prometheus": partial(_hold, "prometheus", lambda _: b"GET /", 1200),
}
ON_THE_NODE = {
    **{f"lines: {shape}": partial(_as_lines, shape) for shape in otlp.COSTLY_LINES},
    **{f"page: {shape}": partial(_as_page, shape) for shape in otlp.COSTLY_PAGES},
    **{f"syslog: {shape}": partial(_as_syslog, shape) for shape in otlp.COSTLY_SYSLOG},
    "syslog: flood": flood_syslog,
    "syslog: unfinished": partial(_hold, "syslog", lambda size: b"x" * int(10**6 * size), 200),
    "idle: syslog": partial(_hold, "syslog", lambda _: b"", 1200),
}


def _invent_by_broker(broker, tier, host, size):
    for number in range(int(300 * size)):
        tier.publish(broker, "metrics", otlp.many_series(f"{host}.{number}", 2000, f"{number}."))
    return []


def through(broker):
    costly = {f"{broker}: {shape}": partial(_by_broker, shape, broker) for shape in otlp.COSTLY}
    return costly | {f"{broker}: invented hosts": partial(_invent_by_broker, broker)}
