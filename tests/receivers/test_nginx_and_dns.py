"""`nginx` against the real server, and `dns_query` against a resolver of the test's own."""

import socket
import threading

import dns.message
import dns.rcode
import pytest

from racktel.errors import ConfigError
from racktel.receivers.dns_query import DnsQuerySource
from racktel.receivers.nginx import NginxSource
from racktel.testing import build, poll, value
from tests.support import fetch, free_port, program


def test_nginx_with_wrong_pages_beside_it(processes, tmp_path, caplog):
    port = free_port()
    kinds = "client_body proxy fastcgi uwsgi scgi".split()
    (tmp_path / "nginx.conf").write_text(
        "daemon off; master_process off; pid pid; events {} http { access_log off;"
        + "".join(f"{kind}_temp_path {tmp_path};" for kind in kinds)
        + f"server {{ listen 127.0.0.1:{port}; location = /status {{ stub_status; }}"
        + "location = /home { return 200 welcome; } location / { return 403; } } }"
    )
    processes.start(program("nginx"), "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf", port=port)
    base = f"http://127.0.0.1:{port}"
    for _ in range(5):
        fetch(f"{base}/home")
    found = poll(NginxSource, {"urls": [f"{base}/status", f"{base}/home?key=hush"]})
    assert value(found, "nginx_requests", server="127.0.0.1", port=str(port)) in (6, 7)
    assert value(found, "nginx_writing") == 1 and value(found, "nginx_accepts") >= 6
    assert value(found, "racktel.source.up", target=f"{base}/home") == 0
    assert "not a stub_status page" in caplog.text and "hush" not in caplog.text
    poll(NginxSource, {"urls": [f"{base}/closed"]})
    assert "HTTP 403" in caplog.text


@pytest.fixture
def resolver():
    listener = socket.socket(type=socket.SOCK_DGRAM)
    listener.bind(("127.0.0.1", 0))

    def serve():
        while (received := listener.recvfrom(512))[0]:
            query = dns.message.from_wire(received[0])
            name, reply = str(query.question[0].name), dns.message.make_response(query)
            if name == "missing.test.":
                reply.set_rcode(dns.rcode.NXDOMAIN)
            if name != "silent.test.":
                listener.sendto(b"junk" if name == "junk.test." else reply.to_wire(), received[1])

    thread = threading.Thread(target=serve)
    thread.start()
    yield f"127.0.0.1:{listener.getsockname()[1]}"
    listener.sendto(b"", listener.getsockname())
    thread.join()
    listener.close()


def test_each_outcome_of_a_query_is_a_reading(resolver):
    domains = [".", "missing.test", "silent.test", "junk.test"]
    found = poll(DnsQuerySource, {"servers": [resolver], "domains": domains})
    code = "dns_query_result_code"
    assert [value(found, code, domain=domain) for domain in domains] == [0, 2, 1, 2]
    assert value(found, code, server="127.0.0.1", record_type="NS", rcode="NOERROR") == 0
    assert value(found, "dns_query_rcode_value", rcode="NXDOMAIN", result="error") == 3
    times = [p for p in found if p.metric.name == "dns_query_query_time_ms"]
    assert [p.attributes["domain"] for p in times if p.value > 0] == domains[:2]
    assert value(found, "racktel.source.up") == 1


def test_a_closed_tcp_port_is_an_error_reading():
    found = poll(DnsQuerySource, {"servers": "localhost", "port": free_port(), "network": "tcp"})
    assert value(found, "dns_query_result_code", result="error") == 2


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"servers": [":53"]}, "names no host"),
        ({"servers": ["udp://127.0.0.1"]}, "not an address"),
        ({"servers": ["127.0.0.1"], "domains": ["a..b"]}, "not a domain name"),
    ],
)
def test_wrong_dns_settings(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        build(DnsQuerySource, settings)
