"""TLS, logins and connection limits, on loopback with certificates made here."""

import asyncio
import base64
import contextlib
import json
import logging
import random
import re
import socket
import ssl
import subprocess
import time

import aiohttp
import bcrypt
import pytest
import trustme
from aiohttp import web

from racktel.config.document import parse_document
from racktel.engine.loading import load_config
from racktel.engine.service import Service
from racktel.errors import BadData, ConfigError, TryAgain
from racktel.exporters.otlp_grpc import OtlpGrpcExporter
from racktel.exporters.otlp_http import OtlpHttpExporter
from racktel.extensions.basicauth import BasicAuth
from racktel.extensions.bearertokenauth import BearerTokenAuth
from racktel.model.attributes import encode_attributes
from racktel.model.batch import Batch
from racktel.model.layout import Layout
from racktel.model.resource import Resource
from racktel.model.series import Metric, Scope, Series
from racktel.model.signal import Signal
from racktel.net.auth import AuthSettings
from racktel.net.htpasswd import matches, parse_htpasswd
from racktel.net.http_server import HttpListener, ListenerSettings
from racktel.net.tls import ClientTls, ServerTls, client_context, server_context
from racktel.testing import Recorder, build, running
from tests.otlp_data import logs
from tests.support import ROOT, fetch, free_port, parse_exposition, program, sample

both_protocols = pytest.mark.parametrize("protocol", ["http", "grpc"])


def issue(folder, name, authority=None, hosts=("127.0.0.1",), common_name=None):
    """Writes the files, and returns their settings. With no authority it makes one."""
    authority = authority or trustme.CA()
    certificate = authority.issue_cert(*hosts, common_name=common_name)
    files = {key: str(folder / f"{name}.{key}") for key in ("cert_file", "key_file", "ca_file")}
    certificate.cert_chain_pems[0].write_to_path(files["cert_file"])
    certificate.private_key_pem.write_to_path(files["key_file"])
    authority.cert_pem.write_to_path(files["ca_file"])
    return files | {"reload_interval": "0s"}


def tier(receiver, exporters, extensions):
    pipeline = {"receivers": ["otlp"], "exporters": list(exporters)}
    service = {"extensions": list(extensions), "pipelines": {"logs": pipeline}}
    parts = {"receivers": {"otlp": {"protocols": receiver}}, "exporters": exporters}
    return json.dumps(parts | {"extensions": extensions, "service": service}).replace("$", "$$")


@contextlib.asynccontextmanager
async def link(protocol, server, clients, extensions=None):
    """A listener, and exporters that point at it. Yields what arrives, and the exporters."""
    address = f"127.0.0.1:{free_port()}"
    url = f"{'https' if 'tls' in server else 'http'}://{address}"
    exporters = {f"otlp_{protocol}/{n}": {"endpoint": url} | one for n, one in enumerate(clients)}
    config = tier({protocol: {"endpoint": address} | server}, exporters, extensions or {})
    async with running(config) as service:
        recorder, receiver = Recorder(), service.section("receivers")[0]
        receiver.context.outlet.deliver = recorder.deliver
        recorder.stats = receiver.stats
        yield recorder, *service.section("exporters")


async def until_sent(exporter):
    async with asyncio.timeout(30):
        while True:
            with contextlib.suppress(TryAgain):
                return await exporter.send(logs("x"))
            await asyncio.sleep(0.05)


@both_protocols
async def test_mutual_tls_names_the_sender_and_shuts_out_others(tmp_path, protocol):
    authority = trustme.CA()
    server = issue(tmp_path, "server", authority)
    node = issue(tmp_path, "node", authority, ["c1.example"], "c401-101")
    nameless = issue(tmp_path, "nameless", authority, ["c2.example"])
    foreign = issue(tmp_path, "foreign") | {"ca_file": server["ca_file"]}
    distrustful = node | {"ca_file": issue(tmp_path, "other")["ca_file"]}
    misnamed = node | {"server_name_override": "other.example"}
    bare = {"ca_file": server["ca_file"]}
    clients = [{"tls": tls} for tls in (node, nameless, foreign, distrustful, misnamed, bare)]
    listening = {"tls": server | {"client_ca_file": server["ca_file"]}}
    async with link(protocol, listening, clients) as (arrived, first, second, *refused):
        await first.send(logs("a"))
        await second.send(logs("b"))
        for exporter in refused:
            with pytest.raises(TryAgain):
                await exporter.send(logs("c"))
    assert [b.origin["auth.subject"] for b in arrived.batches] == ["c401-101", "c2.example"]
    if protocol == "http":
        assert arrived.stats.errors["tls"] >= 2


@both_protocols
async def test_certificates_are_renewed_on_both_sides_without_a_restart(tmp_path, protocol):
    def issue_all(name):
        authority = trustme.CA()
        server = issue(tmp_path, "server", authority, ["collector.example"])
        return server, issue(tmp_path, "node", authority, common_name=name)

    server, node = issue_all("before")
    node["server_name_override"] = "collector.example"
    client = {"tls": node} | ({"disable_keep_alives": True} if protocol == "http" else {})
    listening = {"tls": server | {"client_ca_file": server["ca_file"]}}
    async with link(protocol, listening, [client]) as (arrived, exporter):
        await exporter.send(logs("a"))
        (tmp_path / "server.cert_file").write_text("half written")
        await exporter.send(logs("b"))
        issue_all("after")
        await until_sent(exporter)
    assert [b.origin["auth.subject"] for b in arrived.batches] == ["before", "before", "after"]


@both_protocols
async def test_logins_and_tokens(tmp_path, protocol):
    hashed = bcrypt.hashpw("pä:ss".encode(), bcrypt.gensalt(4)).decode()
    (tmp_path / "tokens").write_text("\ufeff# nodes\r\n\r\nt0p c401-102  # rack 4\r\n")
    extensions = {
        "basicauth/in": {"htpasswd": {"inline": f"c401-101:{hashed}"}},
        "basicauth/right": {"client_auth": {"username": "c401-101", "password": "pä:ss"}},
        "basicauth/wrong": {"client_auth": {"username": "c401-102", "password": "pä:ss"}},
        "bearertokenauth/in": {"filename": str(tmp_path / "tokens")},
        "bearertokenauth/right": {"token": "t0p"},
        "bearertokenauth/wrong": {"token": "t0"},
    }
    for kind, name in ("basicauth", "c401-101"), ("bearertokenauth", "c401-102"):
        server = {"auth": {"authenticator": f"{kind}/in"}, "include_metadata": True}
        clients = [
            {"auth": {"authenticator": f"{kind}/right"}, "headers": {"X-Rack": "4"}},
            {"auth": {"authenticator": f"{kind}/wrong"}},
            {},
        ]
        async with link(protocol, server, clients, extensions) as (arrived, right, *others):
            await right.send(logs("a"))
            for exporter in others:
                with pytest.raises(TryAgain, match="credentials"):
                    await exporter.send(logs("b"))
        [origin] = [batch.origin for batch in arrived.batches]
        assert origin["auth.username"] == origin["auth.subject"] == name
        assert origin["metadata.x-rack"] == "4"
        assert "metadata.authorization" not in origin
        assert arrived.stats.errors["unauthenticated"] == 2


async def test_a_changed_file_revokes_and_a_damaged_one_changes_nothing(tmp_path):
    users, tokens = tmp_path / "users", tmp_path / "tokens"
    users.write_text("a:one\n")
    tokens.write_text("one a\n")
    basic = build(BasicAuth, {"htpasswd": {"file": str(users)}})
    bearer = build(BearerTokenAuth, {"filename": str(tokens)})
    await bearer.start()

    async def verdicts():
        login = "Basic " + base64.b64encode(b"a:one").decode()
        return await basic.authenticate(login), await bearer.authenticate("bearer one")

    users.write_text("no colon\n")
    tokens.write_text("one a\none b\n")
    await asyncio.sleep(1.1)
    assert await verdicts() == ("a", "a")
    users.write_text("a:two\n")
    tokens.write_text("")
    await asyncio.sleep(1.1)
    assert await verdicts() == (None, None)


@pytest.mark.parametrize("password", ["x", "sixteen-letters!", "pässword with more than 16 bytes"])
def test_md5_hashes_agree_with_openssl(password):
    for options in "-apr1", "-1", "-apr1 -salt a+b=c", "-1 -salt a+b=c":
        command = [program("openssl"), "passwd", *options.split(), password]
        stored = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        assert parse_htpasswd(f"u:{stored}", "f") == {"u": stored}
        assert matches(password.encode(), stored)
        assert not matches(stored.encode(), stored)


async def test_odd_password_files_and_headers_never_crash():
    with pytest.raises(BadData, match="f:2: .*unsupported"):
        parse_htpasswd("\nu:$6$salt$secret", "f")
    chance = random.Random(1)
    basic = build(BasicAuth, {"htpasswd": {"inline": "u:{SHA}W6ph5Mm5Pz8GgiULbPgzG37mj9g="}})
    bearer = build(BearerTokenAuth, {"token": "secret"})
    assert await basic.authenticate("Basic dTpwYXNzd29yZA==") == "u"
    pieces = [
        "u",
        ":",
        "$2y$",
        "$apr1$",
        "{SHA}",
        "\n",
        " ",
        "é",
        "Basic ",
        "Bearer ",
        "dTo=",
        "\0",
    ]
    for _ in range(500):
        text = "".join(chance.choices(pieces, k=chance.randrange(6)))
        with contextlib.suppress(BadData):
            assert not any(matches(b"?", one) for one in parse_htpasswd(text, "f").values())
        assert await basic.authenticate(text + "\udcff") is await basic.authenticate(text) is None
        assert await bearer.authenticate(text + "\udcff") is None


@pytest.mark.parametrize(
    ("listener", "message"),
    [
        ({"http": {"auth": {"authenticator": "nothing"}}}, "not listed under service.extensions"),
        ({"grpc": {"auth": {"authenticator": "basicauth"}}}, "needs `htpasswd`"),
        ({"http": {"tls": {"client_ca_file": "ca"}}}, "needs `cert_file`"),
        ({"http": {"tls": {"cert_file": "/none", "key_file": "/none"}}}, "cannot read /none"),
        ({"grpc": {"tls": {"cert_file": __file__, "key_file": "/dev/null"}}}, "is not PEM"),
        ({"grpc": {"tls": {"min_version": "1.3"}}}, "grpcio always offers"),
    ],
)
def test_mistakes_are_found_by_validation(listener, message):
    extensions = {"basicauth": {"client_auth": {"username": "u"}}}
    with pytest.raises(ConfigError, match=message):
        Service(load_config(parse_document(tier(listener, {"debug": {}}, extensions), "config")))


async def test_empty_settings_mean_plain_text_and_auth_is_never_skipped():
    assert server_context(ServerTls(cert_file="", key_file="", client_ca_file="")) is None
    settings = ListenerSettings(endpoint="127.0.0.1:0", auth=AuthSettings(authenticator="x"))
    with pytest.raises(ConfigError, match="cannot check `auth`"):
        await HttpListener(settings, {}, logging.getLogger("test")).start()


async def test_raw_tcp_with_windows_files_and_the_collectors_cipher_names(tmp_path):
    files = issue(tmp_path, "server")
    for path in tmp_path.iterdir():
        path.write_text("\ufeff# Főtanúsítvány\n" + path.read_text(), newline="\r\n")
    cipher = ["TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256"]
    pair = {key: files[key] for key in ("cert_file", "key_file")}
    context = server_context(ServerTls(**pair, max_version="1.2", cipher_suites=cipher))
    server = await asyncio.start_server(lambda _, w: w.write(b"hi"), "127.0.0.1", 0, ssl=context)
    address = server.sockets[0].getsockname()
    trust = client_context(ClientTls(ca_file=files["ca_file"]))
    reader, writer = await asyncio.open_connection(*address, ssl=trust)
    assert await reader.read(2) == b"hi"
    assert writer.get_extra_info("cipher")[0] == "ECDHE-ECDSA-AES128-GCM-SHA256"
    with pytest.raises(ssl.SSLCertVerificationError):
        await asyncio.open_connection(*address, ssl=client_context(ClientTls()))
    writer.close()
    server.close()


@contextlib.asynccontextmanager
async def listening(**settings):
    async def answer(request):
        return web.Response(body=bytes(int(request.query.get("size", 0))))

    settings = ListenerSettings(endpoint="127.0.0.1:0", **settings)
    listener = HttpListener(settings, {"/": answer}, logging.getLogger("test"))
    await listener.start()
    yield "127.0.0.1", listener.port
    await listener.stop()


async def get(connection):
    connection[1].write(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
    return (await connection[0].readuntil(b"\r\n\r\n")).split()[1]


async def closed(connection):
    with contextlib.suppress(ConnectionResetError):
        return await connection[0].read() == b""
    return True


async def test_silent_slow_and_idle_connections_are_closed(caplog):
    async with listening(read_header_timeout=1, idle_timeout=1.5, write_timeout=0.3) as address:
        idle = await asyncio.open_connection(*address)
        assert await get(idle) == b"200"
        silent, slow = [await asyncio.open_connection(*address) for _ in range(2)]
        slow[1].write(b"GET / HTTP/1.1\r\nHo")
        with socket.create_connection(address) as deaf:
            deaf.sendall(b"GET /?size=30000000 HTTP/1.1\r\nHost: x\r\n\r\n")
            assert [await closed(one) for one in (idle, silent, slow)] == [True] * 3
            while "stopped reading" not in caplog.text:
                await asyncio.sleep(0.05)


async def test_past_the_limit_silent_connections_make_room_for_working_ones():
    async with listening(max_connections=3) as address:
        working = await asyncio.open_connection(*address)
        assert await get(working) == b"200"
        silent = [await asyncio.open_connection(*address) for _ in range(10)]
        assert await get(await asyncio.open_connection(*address)) == b"200"
        assert await get(working) == b"200"
        assert all([await closed(one) for one in silent[:9]])


async def test_cors_and_the_collectors_other_keys():
    port = free_port()
    keepalive = {"server_parameters": {"max_connection_age": "1m"}, "enforcement_policy": {}}
    cors = {"allowed_origins": ["https://*.site.example"], "allowed_headers": ["X-A"], "max_age": 7}
    protocols = {
        "grpc": {"endpoint": "127.0.0.1:0", "keepalive": keepalive, "read_buffer_size": 524288},
        "http": {
            "endpoint": f"127.0.0.1:{port}",
            "cors": cors,
            "response_headers": {"X-Tier": "node"},
            "compression_algorithms": ["", "zstd"],
            "auth": {"authenticator": "bearertokenauth"},
        },
    }

    async def ask(method, headers):
        url = f"http://127.0.0.1:{port}/v1/logs"
        async with aiohttp.request(method, url, headers=headers, json={}) as reply:
            return reply.status, reply.headers

    async with running(tier(protocols, {"debug": {}}, {"bearertokenauth": {"token": "t"}})):
        page, login = {"Origin": "https://app.site.example"}, {"Authorization": "Bearer t"}
        status, headers = await ask("OPTIONS", page)
        assert (status, headers["Access-Control-Max-Age"]) == (204, "7")
        assert "X-A" in headers["Access-Control-Allow-Headers"]
        status, headers = await ask("POST", page | login)
        assert (status, headers["X-Tier"]) == (200, "node")
        assert headers["Access-Control-Allow-Origin"] == page["Origin"]
        status, headers = await ask("OPTIONS", {"Origin": "https://site.example.net"})
        assert status == 401 and "Access-Control-Allow-Origin" not in headers
        assert (await ask("POST", login | {"Content-Encoding": "gzip"}))[0] == 400


async def test_the_manuals_overlay_stops_a_node_posing_as_another(processes, tmp_path):
    manual = (ROOT / "docs/security.md").read_text()
    authority = trustme.CA()
    server = issue(tmp_path, "server", authority)
    node = issue(tmp_path, "node", authority, common_name="n1")
    addresses = {
        key: f"127.0.0.1:{free_port()}" for key in ("OTLP_HTTP", "OTLP_GRPC", "PROMETHEUS")
    }
    files = {f"TLS_{part.upper()}": server[f"{part}_file"] for part in ("ca", "cert", "key")}
    env = {f"RACKTEL_{key}": value for key, value in (addresses | files).items()}
    processes.racktel("cluster", re.search(r"# over: cluster.*?(?=```)", manual, re.S)[0], env=env)
    claims = [(), (("host", "n2"),), (("host", "n1"), ("host", "n2")), (("host ", "n2"),)]
    for protocol, kind in ("HTTP", OtlpHttpExporter), ("GRPC", OtlpGrpcExporter):
        series = [Series.number(Metric.gauge(f"{protocol}{n}"), c) for n, c in enumerate(claims)]
        frame = Layout(Scope("app", "", (("host", "n2"),)), series).frame(1, time.time_ns())
        twice = encode_attributes(1, (("host.name", "n1"), ("host.name", "n2"), ("host", "n2")))
        settings = {"endpoint": f"https://{addresses[f'OTLP_{protocol}']}", "tls": node}
        exporter = build(kind, settings)
        await exporter.start()
        await exporter.send(Batch(Signal.METRICS, [(Resource.parse(twice), frame)]))
        await exporter.stop()
    served = parse_exposition(fetch(f"http://{addresses['PROMETHEUS']}/metrics"))
    assert len(served) >= 8 and {dict(labels)["host"] for _, labels in served} == {"n1"}
    assert sample(served, "GRPC1", claimed_host="n2") == 1
