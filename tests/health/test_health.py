"""`racktel health` against scripted DAOS commands, and servers that the tests start."""

import asyncio
import datetime
import json
import os
import random
import socket
import time

import pytest
import trustme
from aiohttp import web

from racktel.demo import bmc_tree
from racktel.health.commands import Answer
from racktel.health.members import members_finding
from racktel.health.pools import container_finding, pool_finding
from racktel.health.results import HealthLevel
from racktel.health.run import load_components, run_checks
from racktel.health.settings import CheckSettings, NetTest
from racktel.health.versions import versions_finding
from racktel.model.points import points
from racktel.receivers.health import HealthSource
from racktel.testing import build, running, value
from tests.fake_daos import FakeDaos, failure, pool, success
from tests.fake_spdk import FakeSpdk
from tests.support import eventually, free_port, racktel

pytestmark = pytest.mark.usefixtures("private_ipc")


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Every default that could reach outside the test points into its folder."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("DAOS_AGENT_DRPC_DIR", str(tmp_path / "run"))
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("D_CLIENT_METRICS")]:
        monkeypatch.delenv(name)
    return tmp_path


@pytest.fixture(params=["2.6.5", "2.8.0"])
def daos(request, node):
    return FakeDaos(node / "bin", request.param)


@pytest.fixture
def agent_socket(node):
    (node / "run").mkdir()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind("run/daos_agent.sock")
        listener.listen()
        yield listener


@pytest.fixture
async def serve():
    runners = []

    async def start(handle):
        runners.append(web.ServerRunner(web.Server(handle), shutdown_timeout=0.1))
        await runners[-1].setup()
        await web.TCPSite(runners[-1], "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runners[-1].addresses[0][1]}"

    yield start
    for runner in runners:
        await runner.cleanup()


async def check(test=None, **given):
    settings = CheckSettings(**{"ask_servers": True, "agent_config": "agent.yml"} | given)
    findings = await run_checks(settings, load_components(settings.configs), test=test)
    for one in findings:
        assert one.seen and (one.severity is HealthLevel.OK or (one.causes and one.next)), one
    assert [one.severity for one in findings] == sorted(
        (f.severity for f in findings), reverse=True
    )
    return findings


def faults(findings):
    return {(f.check, f.subject, f.state) for f in findings if f.severity >= HealthLevel.WARNING}


def only(findings, name):
    [found] = [one for one in findings if one.check == name]
    return found


async def test_a_healthy_system_without_dmg(daos):
    findings = await check()
    assert not faults(findings)
    assert only(findings, "daos.pool").seen == "64/64 targets up, SCM 50% free"
    assert only(findings, "daos.container").state == "Healthy"
    assert f"client {daos.version} (abc123" in only(findings, "daos.versions").seen


@pytest.mark.parametrize(
    ("status", "name", "state", "advice"),
    [
        (-2034, "daos.agent", "Down", "not started"),
        (-1025, "daos.agent", "Failed", "internal error"),
        (-1001, "daos.agent", "No Permission", "closed to this user"),
        (-1006, "daos.servers", "Unreachable", "access points"),
        (-1011, "daos.servers", "Unreachable", "cache"),
        (-1020, "daos.servers", "Unreachable", "cache"),
        (-1003, "daos.agent", "Wrong System", "another system"),
        (-2038, "daos.servers", "Wrong System", "daos_server.yml"),
        (-2044, "daos.agent", "Bad Certificate", "expired"),
        (-2029, "daos.agent", "Incompatible", "upgrade"),
        (-9999, "daos.command", "Failed", "log"),
    ],
)
async def test_each_error_has_its_diagnosis(daos, agent_socket, status, name, state, advice):
    daos.fail(status)
    findings = await check()
    assert faults(findings) == {(name, "", state)}
    assert advice in " ".join(findings[0].causes)


async def test_a_stale_socket_is_told_from_an_internal_failure(daos, agent_socket):
    agent_socket.close()
    daos.fail(-1025)
    assert faults(await check()) == {("daos.agent", "", "Stale Socket")}


async def test_a_hung_command_is_a_finding_and_is_killed(daos, node):
    daos.say("daos", "health*", "", first="/bin/sleep 600 & echo $! > sleeper; wait")
    findings = await check(deadline=3, pools=["tank"])
    assert faults(findings) == {("daos.servers", "", "Unreachable")}
    assert "hangs" in findings[0].seen and only(findings, "daos.pool").state == "Healthy"
    stat = node / f"/proc/{(node / 'sleeper').read_text().strip()}/stat"
    eventually(lambda: not stat.exists() or ") Z" in stat.read_text())


@pytest.mark.parametrize(
    ("changes", "state", "severity"),
    [
        ({"rebuild": "done"}, "Healthy", HealthLevel.OK),
        ({"rebuild": "busy", "disabled": 16}, "Rebuilding", HealthLevel.WARNING),
        ({"rebuild": "done", "disabled": 16}, "Degraded", HealthLevel.WARNING),
        ({"rebuild": "stopped", "disabled": 16}, "Degraded", HealthLevel.WARNING),
        ({"rebuild": "failed", "disabled": 16}, "Degraded", HealthLevel.CRITICAL),
        ({"dead_ranks": [3]}, "Degraded", HealthLevel.WARNING),
        ({"free": 256}, "Low Space", HealthLevel.WARNING),
        ({"least": 0}, "Low Space", HealthLevel.CRITICAL),
        ({"state": "Creating"}, "Unreachable", HealthLevel.WARNING),
        ({"state": "Destroying"}, "Unreachable", HealthLevel.WARNING),
        ({"state": "Unknown"}, "Unreachable", HealthLevel.CRITICAL),
    ],
)
async def test_each_pool_state_though_health_check_reports_success(daos, changes, state, severity):
    daos.say("daos", "pool query tank*", success(pool(daos.version, **changes)))
    found = only(await check(), "daos.pool")
    assert (found.subject, found.state, found.severity) == ("tank", state, severity)


def test_a_rebuild_error_counts_whatever_its_state():
    answer = pool("2.6.5") | {"rebuild": {"state": "done", "status": -1007}}
    assert "failed with status -1007" in pool_finding("p", Answer("", 0, "", answer), 10).seen


@pytest.mark.parametrize(
    ("status", "of_pool", "of_container"),
    [
        (-1011, "Unreachable", "Unhealthy"),
        (-1005, "Not Found", "Not Found"),
        (-1001, "No Permission", "No Permission"),
    ],
)
async def test_a_named_pool_or_container_fails(daos, status, of_pool, of_container):
    daos.say("daos", "*mine*", failure(status), 1)
    assert faults(await check(containers=["mine/c"], pools=["mine"])) == {
        ("daos.pool", "mine", of_pool),
        ("daos.container", "mine/c", of_container),
    }


@pytest.mark.parametrize(
    "answer", [success([{"name": "status", "value": "UNCLEAN"}]), failure(-2031), None]
)
async def test_an_unclean_container(daos, answer):
    unknown = "" if daos.version == "2.8.0" else "Unknown (DER_RF(-2031))"
    daos.say("daos", "health*", success(daos.overview(unknown if answer else "UNCLEAN")))
    daos.say("daos", "container get-prop tank data status*", answer or "")
    findings = await check()
    assert faults(findings) == {("daos.container", "tank/data", "Unhealthy")}
    assert "redundancy" in findings[0].causes[0]


async def test_failures_that_go_only_to_stderr_are_found(daos):
    name = '"tank"' if daos.version < "2.8" else "tank"
    said = f"ERROR: failed to connect to pool {name}: DER_TIMEDOUT(-1011): Time out\n"
    daos.say("daos", "health*", success(daos.overview(pools={})), stderr=said)
    daos.say("daos", "pool query*", failure(-1011), 1)
    assert faults(await check()) == {
        ("daos.servers", "", "Unreachable"),
        ("daos.pool", "tank", "Unreachable"),
    }


async def test_a_dead_pool_is_named_though_it_hangs_the_health_check(daos):
    daos.lists("tank", "dead")
    daos.say("daos", "health*", "", first="exec /bin/sleep 600")
    daos.say("daos", "pool query dead*", failure(-1011), 1)
    findings = await check(deadline=3)
    assert faults(findings) == {
        ("daos.servers", "", "Incomplete"),
        ("daos.pool", "dead", "Unreachable"),
    }
    assert ("tank", "Healthy") in [(one.subject, one.state) for one in findings]


async def test_no_pools_is_told_from_no_answer(daos):
    logged = "2026/05/04 10:00:00.5 n1 DAOS[7/7/0] rpc  ERR  a.c:1 f() DER_HG(-1020): 'failed'\n"
    daos.say("daos", "health*", success(daos.overview(pools={})), stderr=logged)
    assert faults(await check()) == {("daos.servers", "", "Unreachable")}
    daos.lists()  # so the library recovered
    assert not faults(await check())
    daos.say("daos", "health*", success(daos.overview(pools={})))
    daos.say("daos", "pool list*", failure(-1011), 1)
    assert faults(await check()) == {("daos.servers", "", "Unreachable")}


async def test_servers_too_old_to_tell_their_version_are_no_fault(daos):
    said = "failed to get server build info: DER_UNINIT(-1015): not initialized"
    daos.say("daos", "server-version*", failure(-1015, said), 1)
    daos.say("daos", "health*", success(daos.overview()), stderr=f"ERROR: {said}\n")
    assert not faults(await check())


async def test_2_6_0_has_no_health_command(node, agent_socket):
    daos = FakeDaos(node / "bin", "2.6.0")
    for unknown in "health*", "server-version*", "pool list*":
        daos.say("daos", unknown, "", 1, "ERROR: daos: Unknown command")
    findings = await check(pools=["tank"])
    assert not faults(findings) and only(findings, "daos.pool").state == "Healthy"
    daos.say("daos", "system*", failure(-2034, "daos_init() failed"), 1)
    assert faults(await check()) == {("daos.agent", "", "Down")}


async def test_engines_are_counted_where_dmg_may_be_used(daos):
    members = [{"rank": n, "state": "joined", "fault_domain": f"/n{n}"} for n in range(25)]
    members[3]["state"] = "excluded"
    daos.say("dmg", "*", success({"members": members}))
    found = only(await check(), "daos.system")
    assert found.seen == "24/25 joined, 1 excluded; excluded: rank 3 on n3"
    daos.say("dmg", "*", failure(-1025, "open /etc/daos/certs/admin.key: permission denied"), 1)
    assert not faults(await check())
    daos.say("dmg", "*", failure(-1025, "unable to contact the DAOS Management Service"), 1)
    daos.fail(-1006)
    assert ("daos.system", "", "Unreachable") in faults(await check())


async def test_versions_that_differ(daos):
    daos.say("daos_agent", "*", success({"version": "2.4.2"}))
    findings = await check()
    assert faults(findings) == {("daos.versions", "", "Mismatch")}
    assert "agent 2.4.2" in findings[0].seen


@pytest.mark.parametrize(
    ("client", "libdaos", "state"),
    [
        ("2.6.5", "2.7.0", "Matching"),
        ("2.8.1", "2.8.0", "Matching"),
        ("2.4.2", "2.7.0", "Matching"),
        ("2.7.101", "2.7.0", "Matching"),
        ("2.7.105", "2.8.0", "Matching"),
        ("2.9.100", "2.8.0", "Matching"),
        ("2.10.0", "2.9.0", "Matching"),
        ("2.7.105", "2.7.0", "Mismatch"),
        ("2.10.0", "2.7.0", "Mismatch"),
        ("2.6.5", "2.8.0", "Mismatch"),
        ("2.8.0", "2.7.0", "Mismatch"),
    ],
)
def test_libdaos_is_judged_by_its_api_version(client, libdaos, state):
    components = {"client": {"version": client}, "libdaos": {"version": libdaos}}
    assert versions_finding(components).state == state


@pytest.mark.parametrize(
    ("config", "environment", "old", "new"),
    [
        ("name: x", "", "Off", "Off"),
        ("telemetry_enabled: true", "", "Unreadable", "Unreadable"),
        ("telemetry_port: 9192\ntelemetry_enabled: true", "", "Unreadable", "On"),
        ("telemetry_port: 9192\ntelemetry_retain: 1m", "", "Off", "Unreadable"),
        (
            "\ufefftelemetry_port: 1\r\ntelemetry_enabled: True\r\ntelemetry_retain: 1m",
            "",
            "On",
            "On",
        ),
        ("telemetry_port: 1\ntelemetry_enabled_procs: ior", "", "Unreadable", "Unreadable"),
        ("name: $x", "ENABLE", "On", "Unreadable"),
        ("name: x", "ENABLE RETAIN", "Unreadable", "On"),
        ("name: x", "DUMP_DIR", "On", "Dumps Only"),
    ],
)
async def test_telemetry_settings(daos, node, monkeypatch, config, environment, old, new):
    (node / "agent.yml").write_text(config)
    for name in environment.split():
        monkeypatch.setenv(f"D_CLIENT_METRICS_{name}", "1")
    assert only(await check(), "daos.telemetry").state == (new if daos.version >= "2.8" else old)


async def test_the_wrong_ipc_namespace(daos, node, agent_socket):
    (node / "agent.yml").write_text("telemetry_port: 9192")
    assert "--ipc=host" in only(await check(), "daos.telemetry").causes[0]


async def test_net_test_names_the_outlier_and_the_failing(daos):
    for rank, (speed, failed) in enumerate([(900, 0), (200, 0), (1000, 0), (950, 3)]):
        latency = {"avg": 1e9 / speed, "fail_count": failed}
        result = {"rpc_bytes_per_second": speed * 2**20, "target_latencies": {f"{rank}:0": latency}}
        daos.say("daos", f"health net-test --ranks {rank} *", success({"results": [result]}))
        lines = f"\tRPC Bandwidth (MB/sec): {speed}.00\n\t\tAverage: {10**6 // speed}\n"
        daos.say("self_test", f"*--endpoint {rank}:0*", f"{lines}\tRPC Failures: {failed}\n")
    findings = await check(NetTest())
    bad = {("daos.network", "rank 1", "Outlier"), ("daos.network", "rank 3", "Failing")}
    assert faults(findings) == bad
    assert findings[1].seen.startswith("200 MiB/s, 5,000 us to ofi+tcp://192.0.2.2")
    assert ("self_test" in daos.calls.read_text()) == (daos.version < "2.8")
    assert faults(await check(NetTest(ranks=[0, 9], min_bandwidth=2**30))) == {
        ("daos.network", "rank 0", "Slow"),
        ("daos.network", "rank 9", "Unreachable"),
    }


async def test_output_that_is_not_json_or_has_no_end(daos):
    daos.say("daos", "server-version*", "Segmentation fault")
    daos.say("daos", "pool query*", "", first="/usr/bin/yes")
    findings = await check()
    assert "no JSON" in only(findings, "daos.command").seen
    assert "more than" in only(findings, "daos.pool").seen


def test_fields_of_any_type_give_a_finding():
    rng = random.Random(5)
    keys = [*pool("2.8.0"), "members", "status", "total", "free", "min", "mean", "name", "value"]

    def junk(depth):
        if depth and rng.random() < 0.7:
            items = {rng.choice(keys): junk(depth - 1) for _ in range(6)}
            return items if rng.random() < 0.6 else list(items.values())
        return rng.choice([None, 0, -1, 10**400, float("nan"), "", "busy", "status", True])

    for _ in range(500):
        answer = Answer("daos", 0, "", junk(3))
        assert pool_finding("p", answer, 10).seen and members_finding(answer, True).seen
        assert container_finding("p", "c", answer).state == "Unhealthy"


async def test_certificates(node):
    authority, now = trustme.CA(), datetime.datetime.now(datetime.UTC)
    for name, days in ("old", -1), ("soon", 5), ("fine", 40_000):
        issued = authority.issue_cert("a.example", not_after=now + datetime.timedelta(days))
        issued.cert_chain_pems[0].write_to_path(node / name)
    (node / "cut").write_text("-----BEGIN CERTIFICATE-----\nMIIB\n-----END CERTIFICATE-----")
    assert faults(await check(certificates=["old", "soon", "fine", "cut", "none"])) == {
        ("certificate", "old", "Expired"),
        ("certificate", "soon", "Expiring"),
        ("certificate", "cut", "Unreadable"),
        ("certificate", "none", "Unreadable"),
    }


async def test_spdk_the_bmc_and_the_next_tier(node, serve):
    tree = bmc_tree.resources()
    sensor = tree["/redfish/v1/Chassis/1/Thermal"]["Temperatures"][0]
    sensor |= {"ReadingCelsius": 101, "UpperThresholdCritical": 95}

    async def bmc(request):
        body = tree.get(request.path.rstrip("/"))
        return web.json_response(body or {}, status=200 if body else 404)

    async def behind(request):
        date = time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime(time.time() - 600))
        return web.Response(status=404, headers={"Date": date})

    raid = {"name": "r", "state": "online", "num_base_bdevs": 2, "num_base_bdevs_discovered": 1}
    replies = {"bdev_get_iostat": {"tick_rate": 1, "bdevs": []}, "bdev_get_bdevs": []}
    with FakeSpdk(replies | {"bdev_raid_get_bdevs": [raid]}, "spdk.sock") as spdk:
        good, dead, tier = await serve(bmc), f"http://127.0.0.1:{free_port()}", await serve(behind)
        (node / "node.yaml").write_text(f"""
            receivers:
              spdk: {{endpoint: "unix://{node}/spdk.sock"}}
              redfish: {{targets: [{{endpoint: "{good}"}}, {{endpoint: "{dead}"}}]}}
            exporters: {{otlp_http: {{endpoint: "{tier}"}}}}
            service:
              pipelines: {{metrics: {{receivers: [spdk, redfish], exporters: [otlp_http]}}}}
        """)
        findings = await check(configs=["node.yaml"])
        assert spdk.calls
    assert {(name, state) for name, _, state in faults(findings)} == {
        ("spdk", "Degraded"),
        ("bmc", "Out of Range"),
        ("bmc", "Unreachable"),
        ("clock", "Skewed"),
    }
    [hot] = [one for one in findings if one.state == "Out of Range"]
    assert good in hot.subject and sensor["Name"] in hot.subject


async def test_a_collector_that_runs_and_one_that_does_not(node):
    up, down = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    async with running(f"""
        extensions: {{health_check: {{endpoint: "{up}"}}}}
        receivers: {{daos: }}
        exporters: {{debug: }}
        service:
          extensions: [health_check]
          pipelines: {{metrics: {{receivers: [daos], exporters: [debug]}}}}
    """):
        findings = await check(collectors=[up, down])
    states = {one.subject: one.state for one in findings if one.check == "collector"}
    assert states == {up: "Healthy", down: "Down"}


async def test_the_receiver_leaves_the_servers_alone_unless_told(daos):
    daos.say("daos", "pool query*", success(pool(daos.version, disabled=16)))
    found = list(points(await build(HealthSource, {"agent_config": "none"}).poll_now()))
    assert value(found, "racktel.health.status", check="daos.agent", state="Down") == 2
    assert daos.calls.read_text() == "daos version --json\n"
    source = build(HealthSource, {"agent_config": "none", "ask_servers": True})
    found = list(points(await source.poll_now()))
    assert value(found, "racktel.health.status", subject="tank", state="Degraded") == 1
    assert value(found, "racktel.health.worst") == 1


async def test_the_command(node, serve):
    daos = FakeDaos(node / "bin", "2.8.0")
    (node / "empty.yaml").write_text("receivers: {daos: }")
    ok = {"health": {"status": "ok", "ready": True}, "version": "1"}

    async def status(request):
        return web.json_response(ok)

    command = "health", "empty.yaml", "--agent-config", "none", "--collector", await serve(status)

    async def run(*more):
        return await asyncio.to_thread(racktel, *command, *more)

    well = await run("--json")
    assert well.returncode == 0 and json.loads(well.stdout)["healthy"], well
    daos.fail(-2034, "no agent \x1b[2J")
    sick = await run()
    assert sick.returncode == 1 and "\x1b" not in sick.stdout
    assert sick.stdout.split("\n")[2].startswith("CRITICAL daos.agent: Down.")
    assert "next:  systemctl status daos_agent" in sick.stdout
    wrong = await run("--container", "tank")
    assert wrong.returncode == 2 and "pool/name" in wrong.stderr
