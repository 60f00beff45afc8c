"""`racktel jobs` on a login node: real users and MUNGE, and the cluster tier as it is shipped."""

import asyncio
import base64
import contextlib
import http.client
import json
import os
import subprocess
import time
from dataclasses import dataclass, replace

import msgspec
import pytest
from click.testing import CliRunner

from racktel.cli.main import main
from racktel.demo import jobs as simulated
from racktel.errors import BadData, ConfigError, TryAgain
from racktel.extensions.portal import Portal
from racktel.extensions.portal.turns import MAX_WAITING_OF_ONE, VisitorTurns
from racktel.jobs.access import AccessRule, Visitor
from racktel.jobs.model import JobFilter, Rights
from racktel.jobs.remote import handshake, reading
from racktel.jobs.remote.client import RemoteJobs
from racktel.jobs.remote.opting_out import OptOut
from racktel.jobs.remote.question import CONTENT_TYPE, encode
from racktel.jobs.remote.totals import TotalsOf
from racktel.jobs.storage import mailings
from racktel.jobs.store import JobStore
from racktel.system import munge
from racktel.testing import build
from tests.brokers.servers import certificates
from tests.job_data import record
from tests.support import RACKTEL, Processes, eventually, free_port
from tests.unix_users import as_user, munged, uid_of

NAMELESS, NAMELESS_LEADER, TIER = 54321, 54322, 54323
OWNERS = {
    "1": {"user": "daemon", "account": "physics"},
    "2": {"user": "bin", "uid": uid_of("bin"), "account": "physics"},
    "3": {"user": "bin", "uid": uid_of("bin"), "account": "biology"},
    "4": {"user": "far", "uid": NAMELESS, "account": "biology"},
    "5": {"uid": uid_of("daemon")},  # its node could not name the user
    "6": {"user": "namesake", "uid": uid_of("daemon")},  # the uid's earlier holder
    "7": {},
}
SITE = f"""
extensions:
  basicauth: {{htpasswd: {{inline: "games:secret"}}}}
  portal:
    auth: {{authenticator: basicauth}}
    slurm_coordinators: false
    leaders: {{Physics: [games], biology: ["uid:{NAMELESS_LEADER}"]}}
service:
  extensions: [file_storage, basicauth, portal]
"""


@dataclass
class Site:
    database: str
    login_node: str  # its munged
    ports: list[int]  # of two replicas, each with a munged of its own; the second has SITE

    def url(self, replica=0):
        return f"http://127.0.0.1:{self.ports[replica]}"

    def jobs(self, user, *words, replica=0):
        variables = {"RACKTEL_JOBS_URL": self.url(replica), "RACKTEL_MUNGE_SOCKET": self.login_node}
        command = [*as_user(user), *RACKTEL, "jobs", *words]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    def ids(self, user, *words, replica=0):
        done = self.jobs(user, "list", "--json", *words, replica=replica)
        assert done.returncode == 0, done.stderr
        return sorted(job["id"] for job in json.loads(done.stdout))

    def send(self, target, login="MUNGE", body=None, replica=0):
        connection = http.client.HTTPConnection("127.0.0.1", self.ports[replica], timeout=60)
        with contextlib.closing(connection):
            headers = {"Authorization": login, "Content-Type": CONTENT_TYPE}
            connection.request("POST" if body else "GET", target, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.getheader("WWW-Authenticate", ""), reply.read()

    def login(self, user, target, body=b"", replica=0):
        """Made by MUNGE's own command, as a script would."""
        challenge = handshake.challenge_in(self.send("/api/jobs", replica=replica)[1])
        payload = handshake.payload(challenge.nonce, "POST" if body else "GET", target, body)
        command = ["munge", "-S", self.login_node, "-u", str(challenge.reader)]
        credential = subprocess.check_output([*as_user(user), *command], input=payload)
        return f"MUNGE {challenge.nonce} {credential.decode().strip()}"

    def get(self, user, target, body=b"", replica=0):
        status, _, data = self.send(target, self.login(user, target, body, replica), body, replica)
        return status, data


def fill(path):
    now = float(int(time.time()))
    with JobStore(path) as store:
        store.add_records([record(id, cpus=4, cpu_seconds=60, **own) for id, own in OWNERS.items()])
        store.add_records([record("1", start=-90_000, end=-80_000, user="bin")])  # a reused id
        cluster = simulated.Cluster(now)
        for minute in range(-45, 1):
            store.add_batch(cluster.sample(now + 60 * minute))
        store.settle()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    fill(str(folder / "jobs.db"))
    (folder / "site.yaml").write_text(SITE)
    with contextlib.ExitStack() as stack:
        site = Site(str(folder / "jobs.db"), stack.enter_context(munged()), [])
        stack.callback((processes := Processes(folder)).stop_all)
        for overlay in [], ["site.yaml"]:
            site.ports.append(free_port())
            variables = {
                f"RACKTEL_{n}": "127.0.0.1:0" for n in ("OTLP_GRPC", "OTLP_HTTP", "STATUS")
            }
            variables |= {
                "PATH": "/nonexistent",  # so that no sacctmgr looks for a Slurm
                "RACKTEL_PROMETHEUS": "off",
                "RACKTEL_STATE_DIR": folder / f"state{len(overlay)}",
                "RACKTEL_JOBS_DB": site.database,
                "RACKTEL_PORTAL": f"127.0.0.1:{site.ports[-1]}",
                "RACKTEL_MUNGE": "true",
                "RACKTEL_MUNGE_SOCKET": stack.enter_context(munged()),
                "RACKTEL_ADMINISTRATORS": "man, lp",
            }
            processes.start(*as_user(TIER), *RACKTEL, "run", "cluster", *overlay, env=variables)
        for tier in processes.started:
            eventually(lambda log=tier.log: "ready:" in log.read_text())
        yield site


@pytest.fixture
def here(site, monkeypatch):
    """Runs `racktel jobs` in this process, as root."""
    monkeypatch.setenv("RACKTEL_MUNGE_SOCKET", site.login_node)
    return lambda *words: CliRunner().invoke(main, ["jobs", *words])


def ids_in(reply):
    assert reply[0] == 200, reply
    return sorted(job["id"] for job in json.loads(reply[1])["jobs"])


def test_two_users_each_see_only_their_own_jobs(site):
    assert site.ids("daemon") == ["1", "5"]
    assert site.ids("bin") == ["1", "2", "3"]
    assert site.ids("daemon", "--user", "bin") == []
    own = site.jobs("daemon", "show", "1")
    assert "physics" in own.stdout and own.stderr == ""  # no word of the other run
    others, missing = site.jobs("daemon", "show", "2"), site.jobs("daemon", "show", "9")
    assert (others.returncode, others.stdout) == (1, "")
    assert others.stderr == missing.stderr.replace("'9'", "'2'")


def test_leaders_administrators_and_uids_with_no_name(site):
    def seen_by(user):
        return ids_in(site.get(user, "/api/jobs", replica=1))

    assert site.ids(NAMELESS) == ["4"]
    assert seen_by("games") == ["1", "2"]
    assert seen_by(NAMELESS_LEADER) == ["3", "4"]
    assert seen_by("nobody") == seen_by(TIER) == []
    assert seen_by("lp") == seen_by("root") and {*OWNERS, "7001"} <= {*seen_by("root")}
    password = "Basic " + base64.b64encode(b"games:secret").decode()
    assert ids_in(site.send("/api/jobs", password, replica=1)[::2]) == ["1", "2"]
    assert site.send("/api/jobs", "", replica=1)[0] == site.send("/", "")[0] == 401


def test_no_question_gives_more_than_the_askers_rights(site):
    with JobStore(site.database) as store:
        keys, sampled = store.keys(), store.job("7001").key

    def ask(question):
        status, data = site.get("daemon", f"/api/ask/{question.name}", encode(question))
        assert status == 200, data
        return msgspec.msgpack.decode(data)

    claimed = JobFilter(rights=Rights("bin", accounts=("physics",)))
    assert len(ask(reading.WhichJobs(filter=claimed))) == 2
    assert sorted(job["id"] for job in ask(reading.JobsByKey(keys=keys))) == ["1", "5"]
    assert ask(reading.TimelinesOf(key=sampled, signals=["cpu"])) == {}
    assert ask(reading.ShowJob(filter=replace(claimed, id="2"))) is None


def test_totals_count_only_what_the_asker_may_see(site):
    rows = json.loads(site.jobs("games", "report", "--by", "user", "--json", replica=1).stdout)
    assert {row["user"]: row["jobs"] for row in rows} == {"daemon": 1, "bin": 1}
    for user, count in ("daemon", 2), (NAMELESS, 1), ("nobody", 0):
        assert json.loads(site.get(user, "/api/report?by=month")[1])["total"]["jobs"] == count


def test_users_opt_out_for_themselves_only(site):
    def ask(asker, **fields):
        return site.get(asker, "/api/ask/opt-out", encode(OptOut(**fields)))[0]

    assert site.jobs("daemon", "opt-out").returncode == 0
    assert ask("bin", user="daemon", is_own=False, is_out=False) == 400
    assert ask("bin", user="daemon", is_own=True, is_out=False) == 200
    assert ask(NAMELESS, user="far", is_own=True) == ask("root", user="lp", is_own=False) == 200
    with JobStore(site.database) as store:
        assert mailings.opted_out(store.database) == {"daemon", f"uid:{NAMELESS}", "lp"}


def test_periods_are_never_cut_in_another_zone_than_the_askers(site, here):
    with RemoteJobs(site.url()) as tier:
        assert tier.ask(TotalsOf(by=("user",), offsets=(1, 1))).rows
        with pytest.raises(ConfigError, match="--timezone"):
            tier.ask(TotalsOf(by=("day",), offsets=(1, 1)))


def test_a_credential_serves_once_and_for_one_request_only(site):
    login = site.login("bin", "/api/jobs")
    assert site.send("/api/jobs", login, replica=1)[0] == 401  # whose munged has not seen it
    assert site.send("/api/jobs", login)[0] == 200
    assert site.send("/api/jobs", login)[0] == 401
    assert site.send("/api/jobs?account=biology", site.login("bin", "/api/jobs"))[0] == 403
    one, other = (encode(reading.ShowJob(filter=JobFilter(id=id))) for id in "23")
    assert site.send("/api/ask/show", site.login("bin", "/api/ask/show", one), other)[0] == 403

    def with_credential(credential):
        nonce = handshake.challenge_in(site.send("/api/jobs")[1]).nonce
        return site.send("/api/jobs", f"MUNGE {nonce} {credential(nonce)}")[0]

    assert with_credential(lambda _: munge.encode(b"", site.login_node)) == 403  # another service's
    assert with_credential(lambda _: "MUNGE:junk:") == with_credential(lambda _: "é") == 403
    with munged(b"another cluster's key" * 3) as foreign:

        def foreign_root(nonce):
            return munge.encode(handshake.payload(nonce, "GET", "/api/jobs", b""), foreign)

        assert with_credential(foreign_root) == 403


def test_only_the_tier_can_decode_the_commands_credential(site, here, monkeypatch):
    made, real = [], munge.encode
    monkeypatch.setattr(munge, "encode", lambda *given: made.append(real(*given)) or made[-1])
    assert here("show", "1", "--url", site.url()).exit_code == 0
    with pytest.raises(BadData, match="Unauthorized"):
        munge.decode(made[0], site.login_node)


def test_a_challenge_expires():
    nonces = handshake.Nonces()
    nonce = nonces.new(100)
    assert nonces.is_open(nonce, 159) and not nonces.is_open(nonce, 160)
    assert not nonces.is_open(nonce.replace("100.", "150.", 1), 159)


@pytest.mark.parametrize(
    "words",
    [
        "list",
        "list --json -n 0",
        "list -n 3 -w nodes>=1 --sort -cpu_efficiency --since 2020-01-01",
        "list --sort nonsense",
        *(f"show {id}{form}" for id in simulated.JOBS for form in ("", " --json")),
        "show 1 --run 1",
        "show 1 --run 3",
        "export 7001 7002",
        "nodes",
        "nodes --json --verdict unknown,ok --since 2020-01-01",
        "report --state completed",
        "report --by account,finding --json --user bin",
        "report --by day --compare --csv --timezone Asia/Tokyo --user bin",
        "report --sort nonsense",
        "storage --since 2020-01-01 --until 2020-01-02",
    ],
)
def test_remote_output_is_local_output(site, here, monkeypatch, words):
    monkeypatch.setattr(reading, "JOBS_AT_ONCE", 4)
    local = here(*words.split(), "--db", site.database)
    remote = here(*words.split(), "--url", site.url())
    assert (remote.exit_code, remote.output) == (local.exit_code, local.output)
    assert local.exit_code == 2 * words.endswith(("nonsense", "--run 3")) and local.output


def test_a_named_database_wins_and_a_dead_replica_is_passed_over(site, here, monkeypatch):
    dead = f"http://127.0.0.1:{free_port()}"
    monkeypatch.setenv("RACKTEL_JOBS_URL", dead)
    failed = here("list")
    assert failed.exit_code == 1 and f"does not answer: {dead}" in failed.stderr
    assert here("list", "--url", f"{dead}, {site.url()}/").exit_code == 0
    assert here("list", "--db", site.database).exit_code == 0
    assert here("list", "--url", "collector:8080").exit_code == 2
    monkeypatch.setenv("RACKTEL_MUNGE_SOCKET", "/nonexistent")
    assert "MUNGE: " in here("list", "--url", site.url()).stderr
    monkeypatch.setenv("RACKTEL_JOBS_DB", site.database)
    assert here("list").exit_code == 0


def test_bad_and_newer_questions_are_refused_with_the_cause(site, here):
    with RemoteJobs(site.url()) as tier:
        for sent, status, cause in [
            (b"\xc1", 400, "cannot read"),
            (encode({"filter": {"colour": "red"}}), 400, "`colour`; upgrade"),
            (encode({"filter": {"colour": ""}}), 200, ""),
            (encode({"limit": 2**63}), 400, "limit"),
            (encode({"order": "x" * 2**18}), 413, "at most"),
        ]:
            reply = tier.request("POST", "/api/ask/keys", sent)
            assert reply.status == status and cause in reply.cause


async def test_over_tls_the_portals_certificate_is_verified(site, here, tmp_path, monkeypatch):
    certificates(tmp_path)
    tls = {"cert_file": str(tmp_path / "cert.pem"), "key_file": str(tmp_path / "key.pem")}
    settings = {"endpoint": "127.0.0.1:0", "url": site.database, "tls": tls}
    portal = build(Portal, settings | {"munge": {"enabled": True, "socket": site.login_node}})
    await portal.start()
    try:
        with RemoteJobs(f"https://localhost:{portal.listener.port}") as tier:
            with pytest.raises(TryAgain, match="CERTIFICATE_VERIFY_FAILED"):
                await asyncio.to_thread(tier.ask, reading.WhichJobs())
            monkeypatch.setenv("RACKTEL_JOBS_CA_FILE", str(tmp_path / "ca.pem"))
            assert len(await asyncio.to_thread(tier.ask, reading.WhichJobs(limit=3))) == 3
    finally:
        await portal.stop()


def test_munge_counts_as_a_login():
    assert build(Portal, {"endpoint": "0.0.0.0:8080", "munge": {"enabled": True}})
    with pytest.raises(ConfigError, match="all visitors"):
        build(Portal, {"leaders": {"physics": ["games"]}})
    rule = AccessRule(checks_logins=True, administrators=["uid:0"], unix_administrators=["root"])
    assert not rule.visitor("127.0.0.1", "root", []).sees_all
    with pytest.raises(BadData):
        rule.visitor("127.0.0.1", "uid:0", [])


async def test_one_visitors_requests_leave_room_for_others():
    turns, done, working = VisitorTurns(), asyncio.Event(), []

    async def visit(name):
        async with turns.turn(Visitor(name)):
            working.append(name)
            await done.wait()

    visits = [asyncio.create_task(visit(n)) for n in (*["a"] * (MAX_WAITING_OF_ONE + 1), "b")]
    await asyncio.sleep(0)
    assert working == ["a", "b"]
    done.set()
    outcomes = await asyncio.gather(*visits, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes if outcome] == [TryAgain]
