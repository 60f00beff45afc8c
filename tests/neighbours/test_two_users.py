"""Two users of one node run the same program, and one's changes its name. The data is simulated."""

import contextlib
import os
import re
import socket
import threading

import pytest

from racktel.system.socket_owners import owner_of
from tests.neighbours import requests as otlp
from tests.neighbours.tier import Server, Tier
from tests.support import eventually, fetch

_OTHER_UID = 12_345


@contextlib.contextmanager
def as_other_user():
    if os.geteuid():
        pytest.skip("only root can be two users")
    os.seteuid(_OTHER_UID)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_the_kernel_names_a_local_client_and_no_other(address):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        server = socket.create_server((address, 0), family=family)
    except OSError:
        pytest.skip(f"this machine has no {address}")
    with server, as_other_user(), socket.create_connection(server.getsockname()[:2]) as client:
        ours, theirs = server.getsockname()[1], client.getsockname()[1]
        assert owner_of(address, theirs, ours) == _OTHER_UID
        assert owner_of("192.0.2.1", theirs, ours) is None
        assert owner_of(address, ours, 1) is None  # the kernel answers with the listener


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_one_users_invented_names_cost_the_other_nothing(processes, protocol):
    node = Tier(processes, "node", 400, {}, {}, KERNEL_LOG="", EVENTS="")
    node.wait_until_ready()

    def send(name):
        body = otlp.many_series("n1", 2000, f"{name}.", service_name=name)
        return (
            node.post("/v1/metrics", body) if protocol == "http" else node.export("metrics", body)
        )

    def losers():
        (own,) = (one for one in node.get("/status")["components"] if one["id"] == "prometheus")
        return own["losses"]

    assert send("warm") == "ok"  # so that the client has loaded all that it needs
    with as_other_user():
        assert send("honest") == "ok"
    for number in range(1000):
        send(f"bad{number}")
        if len(losers()) >= 10:
            break
    page = fetch(f"http://127.0.0.1:{node.ports['prometheus']}/metrics")
    assert len(re.findall(r'id="honest\.', page)) == 2000
    assert all("uid 0" in one["last_error"] for one in losers()) and losers()


def test_the_cluster_tier_tells_a_nodes_users_apart_and_makes_no_label_of_it(processes):
    cluster = Tier(processes, "cluster", 400, {}, {})
    cluster.wait_until_ready()
    onward = {"CLUSTER": f"http://127.0.0.1:{cluster.ports['http']}", "SEND_JITTER": "0s"}
    node = Tier(processes, "node", 1000, {}, {}, HOST="n1", KERNEL_LOG="", EVENTS="", **onward)
    node.wait_until_ready()

    def send(name):
        return node.post("/v1/metrics", otlp.many_series("n1", 2000, f"{name}.", service_name=name))

    def exporter():
        (own,) = (one for one in cluster.get("/status")["components"] if one["id"] == "prometheus")
        return own

    assert send("warm") == "ok"
    with as_other_user():
        assert send("honest") == "ok"
        for number in range(10):  # names that the other user will have too
            body = otlp.many_series("n1", 1, "own.", service_name=f"bad{number}")
            assert node.post("/v1/metrics", body) == "ok"
    for number in range(1000):
        send(f"bad{number}")
        if len(exporter()["losses"]) >= 10:
            break
    eventually(lambda: len(exporter()["losses"]) >= 10, 120)
    page = fetch(f"http://127.0.0.1:{cluster.ports['prometheus']}/metrics")
    assert len(re.findall(r'id="honest\.', page)) == 2000
    assert not re.search(rf'="{_OTHER_UID}"', page)
    assert all("uid 0 on n1" in one["last_error"] for one in exporter()["losses"])


def test_the_cluster_tier_takes_series_from_a_greedy_page_and_not_from_the_one_beside_it(processes):
    limit = {"exporters": {"prometheus": {"max_series": 20_000}}}
    cluster = Tier(processes, "cluster", 400, limit, {})
    cluster.wait_until_ready()
    is_full = threading.Event()

    def lines(name, count):
        return "".join(f'{name}{{n="{n}"}} 1\n' for n in range(count)).encode()

    def served():
        return fetch(f"http://127.0.0.1:{cluster.ports['prometheus']}/metrics")

    greedy = Server(lambda *_: lines("greedy", 19_000))
    modest = Server(lambda *_: lines("modest", 2000 * is_full.is_set()))
    with contextlib.closing(greedy), contextlib.closing(modest):
        variables = {
            "CLUSTER": f"http://127.0.0.1:{cluster.ports['http']}",
            "SCRAPE": f"{greedy.url},{modest.url}",
            "SEND_JITTER": "0s",
            "INTERVAL": "1s",
        }
        lean = {"service": {"pipelines": {"metrics": {"receivers": ["prometheus"]}}}}
        Tier(processes, "node", 400, lean, {}, KERNEL_LOG="", EVENTS="", **variables)
        eventually(lambda: served().count("\ngreedy{") == 19_000, 60)
        is_full.set()
        eventually(lambda: served().count("\nmodest{") == 2000, 60)
    (own,) = (one for one in cluster.get("/status")["components"] if one["id"] == "prometheus")
    assert all(one["sender"].endswith(f":{greedy.server_port}") for one in own["losses"])
