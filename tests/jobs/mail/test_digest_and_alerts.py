"""Mail that racktel sends by itself, to a real SMTP server, from SQLite and PostgreSQL."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web
from click.testing import CliRunner

from racktel.cli.main import main
from racktel.errors import ConfigError, TryAgain
from racktel.extensions.job_mail import JobMail
from racktel.jobs.mail import alerts
from racktel.jobs.mail.waste_digest import send_digests
from racktel.jobs.store import JobStore
from racktel.testing import build
from tests.job_data import job_batches, postgres, record, stored
from tests.support import eventually, free_port

HOUR, DAY = 3600, 86400


def add_week(store):
    """Each job has 10 hours on 100 cores, and used the share given."""
    shares = {"idle": [0.1, 0.2], "small": [0.1], "big": [0.8] * 6, "unseen": [None] * 3}
    shares |= {"patchy": [0.1, 0.1, None, None, None], "": [0.0] * 2}
    records = [
        record(
            f"{user}.{index}",
            start=-20 * HOUR,
            end=-10 * HOUR,
            user=user,
            name=f"{user}\x1b\nwork",
            nodelist=f"{user}w{index}",
            cpus=100,
            time_limit=3 * DAY,
            cpu_seconds=None if share is None else share * 1000 * HOUR,
        )
        for user, own in shares.items()
        for index, share in enumerate(own)
    ]
    long_ago = {"start": -30 * DAY, "end": -20 * DAY, "cpus": 100, "cpu_seconds": 1}
    store.add_records([*records, record("old", user="small", **long_ago)])
    store.settle()


def add_running(store, id, cores=0.0, ago=0):
    start = time.time() - 1200 - ago
    batches = job_batches(id, (f"n{id}",), lambda *_: cores, start=start, ended=False)
    return stored(store, batches, id)


@pytest.fixture
def store(tmp_path):
    with JobStore(str(tmp_path / "jobs.db")) as store:
        yield store


def settings_for(smtp, /, **more):
    usual = {"sender": "HPC <help@example.org>", "smtp": {"url": smtp.url}}
    return build(JobMail, usual | more).settings


@pytest.fixture
def command(store, smtp):
    variables = {"RACKTEL_JOBS_DB": store.database.name, "RACKTEL_SMTP": smtp.url}
    variables["RACKTEL_MAIL_FROM"] = "help@example.org"
    return lambda *words: CliRunner().invoke(main, ["jobs", *words], env=variables)


def test_the_preview_is_what_is_sent_and_only_known_waste_counts(store, smtp, command):
    add_week(store)
    preview = command("digest")
    assert "2 mails would be sent" in preview.stderr and not smtp.mails
    assert command("digest", "--send").exit_code == 0
    assert [mail.recipients for mail in smtp.mails] == [
        ["patchy@example.org"],
        ["idle@example.org"],
    ]
    patchy, idle = smtp.mails
    assert idle["Subject"] == "Your jobs left 1,700 core hours unused"
    assert idle.text.index("Unused: 900 of its 1,000") < idle.text.index("Unused: 800 of its")
    assert "\n#SBATCH --time=" in idle.text and "patchy" not in idle.text
    assert "\x1b" not in idle.text and "use of 3,000 is not known" in " ".join(patchy.text.split())
    assert idle.text.partition("\n\n")[2] in preview.stdout
    again = command("digest", "--send")
    assert "Not to idle: was written to" in again.stderr and len(smtp.mails) == 2


def test_opting_out_and_the_quiet_period(store, smtp, command):
    add_week(store)
    settings, now = (
        settings_for(smtp, digest={"quiet_period": "2d"}, opted_out=["patchy"]),
        time.time(),
    )
    command("opt-out", "--user", "idle")
    assert {draft.why_not for draft in send_digests(store, settings, now)} == {"has opted out"}
    command("opt-out", "--user", "idle", "--undo")
    sent = [
        any(draft.letter for draft in [*send_digests(store, settings, now + days * DAY)])
        for days in (0, 1, 2, 3, 10)
    ]
    assert sent == [True, False, True, False, False]
    assert smtp.recipients() == ["idle@example.org"] * 2


def test_gpus_have_their_own_threshold(store, smtp):
    def idle_gpu(host, elapsed):
        return {("job.gpu.utilization", ("gpu", "0")): 0.0}

    store.add_records([record(user="user1", cpus=16, gpus=1)])
    assert stored(store, job_batches(hosts=("n1",), more=idle_gpu)).metrics["gpu_efficiency"] == 0
    [*send_digests(store, settings_for(smtp, digest={"wasted_gpu_hours": 0.3}), time.time())]
    assert [mail["Subject"] for mail in smtp.mails] == ["Your jobs left 0.333 GPU hours unused"]


def test_what_surely_did_not_go_is_tried_again_and_what_may_have_is_not(store, smtp):
    add_week(store)

    def attempt(**more):
        return [
            d.user for d in send_digests(store, settings_for(smtp, **more), time.time()) if d.letter
        ]

    down = settings_for(smtp, smtp={"url": f"smtp://127.0.0.1:{free_port()}"})
    with pytest.raises(TryAgain):
        [*send_digests(store, down, time.time())]
    smtp.refusals = {"DATA": "451 later"}
    assert attempt() == []
    smtp.refusals = {"patchy@example.org": "550 unknown", "DATA": "hang up"}
    assert attempt() == [] and smtp.recipients() == ["idle@example.org"]
    smtp.refusals = {}
    assert attempt(addresses={"patchy": "pat@example.com"}) == ["patchy"]
    assert smtp.recipients() == ["idle@example.org", "pat@example.com"]


def test_a_users_name_cannot_lead_mail_elsewhere(store, smtp):
    users = "x@example.com", "a,b", "-oQ", "a>\r\nRCPT TO:<b", "ann@EXAMPLE.org"
    wasteful = {"start": -DAY, "end": 0, "cpus": 100, "cpu_seconds": 1}
    store.add_records([record(str(n), user=user, **wasteful) for n, user in enumerate(users)])
    store.settle()
    drafts = [*send_digests(store, settings_for(smtp), time.time())]
    assert sum(draft.is_problem for draft in drafts) == 4
    assert smtp.recipients() == ["ann@example.org"]


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_replicas_send_each_mail_once(tmp_path, smtp, kind):
    settings, together = settings_for(smtp), threading.Barrier(4)

    def replica(url):
        with JobStore(url) as own:
            own.database.prepare()
            together.wait(60)
            [*send_digests(own, settings, time.time())]
            together.wait(60)
            return alerts.tell_owners(own, settings, time.time())

    with contextlib.ExitStack() as stack:
        url = stack.enter_context(postgres())() if kind == "postgresql" else str(tmp_path / "j.db")
        with JobStore(url) as store:
            add_week(store)
            add_running(store, "1")
        pool = stack.enter_context(ThreadPoolExecutor(4))
        assert [*pool.map(replica, [url] * 4)] == [[]] * 4
    assert smtp.recipients() == [f"{user}@example.org" for user in ("idle", "patchy", "user1")]


def test_an_owner_hears_once_of_each_job_and_of_many_in_one_mail(store, smtp, command):
    settings, now = settings_for(smtp, alerts={"quiet_period": "5m"}), time.time()
    add_running(store, "1")
    add_running(store, "2", cores=15.5)
    assert add_running(store, "3", ago=3000).findings  # by now it may be over
    stored(store, job_batches("4", ("n4",), lambda *_: 0.0))
    command("opt-out", "--user", "user1")
    assert alerts.tell_owners(store, settings, now) == [] == smtp.mails
    command("opt-out", "--user", "user1", "--undo")
    alerts.tell_owners(store, settings, now)
    assert [mail["Subject"] for mail in smtp.mails] == ["Job 1: The job did almost no work"]
    for id in range(10, 17):
        add_running(store, str(id))
    for later, count in (60, 1), (300, 2), (700, 2):
        alerts.tell_owners(store, settings, now + later)
        assert len(smtp.mails) == count
    assert smtp.mails[1]["Subject"] == "7 of your running jobs need a look"
    assert "critical findings too: 15, 16." in smtp.mails[1].text


async def test_the_webhook_hears_once_despite_an_outage_and_its_url_stays_secret(store, caplog):
    posts, statuses, port = [], [503], free_port()

    async def hook(request):
        posts.append((request.headers["X-Key"], await request.json()))
        return web.Response(status=statuses.pop() if statuses else 204)

    async def until(check):
        await asyncio.to_thread(eventually, check)

    add_running(store, "1")
    wanted = {"webhook": f"http://127.0.0.1:{port}/secret-path", "headers": {"X-Key": "k"}}
    settings = {"url": store.database.name, "alerts": wanted | {"interval": "20ms"}}
    async with contextlib.AsyncExitStack() as stack:
        for replica in build(JobMail, settings), build(JobMail, settings):
            await replica.start()
            stack.push_async_callback(replica.stop)
        await until(lambda: "cannot be reached" in caplog.text)
        await (runner := web.ServerRunner(web.Server(hook, access_log=None))).setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", port).start()
        await until(lambda: len(posts) >= 2)
        await asyncio.to_thread(add_running, store, "2")
        await until(lambda: len(posts) >= 3)
    assert [(key, sent["job"]["id"]) for key, sent in posts] == [("k", "1"), ("k", "1"), ("k", "2")]
    assert posts[0][1]["text"] == "Running job 1 has a critical finding: idle_nodes"
    assert "secret-path" not in caplog.text


def test_the_shipped_tier_sends_only_what_is_switched_on(store, smtp, processes):
    add_week(store)
    add_running(store, "1")
    variables = {f"RACKTEL_{n}": "127.0.0.1:0" for n in ("OTLP_GRPC", "OTLP_HTTP", "PROMETHEUS")}
    variables |= {"RACKTEL_JOBS_DB": store.database.name, "RACKTEL_SMTP": smtp.url}
    variables |= {"RACKTEL_MAIL_FROM": "help@example.org", "RACKTEL_MAIL_DOMAIN": "example.com"}
    often = "extensions: {job_mail: {digest: {interval: 50ms}, alerts: {interval: 50ms}}}\n"
    for switch, users in ("ALERTS", ["user1"]), ("DIGEST", ["idle", "patchy", "user1"]):
        variables[f"RACKTEL_MAIL_{switch}"] = "true"
        processes.racktel("cluster", often, env=variables)
        eventually(lambda users=users: len(smtp.mails) >= len(users))
        processes.stop_all()
        assert smtp.recipients() == [f"{user}@example.com" for user in users]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"digest": {"enabled": True}}, "RACKTEL_MAIL_FROM"),
        ({"sender": "a@b\nBcc: c@d"}, "not a mail address"),
        ({"domain": "@example.org"}, "not a mail address"),
        ({"smtp": {"url": "relay:25"}}, "such as smtp://"),
        ({"smtp": {"url": "smtps://a:hidden@relay"}}, "`username`"),
        ({"alerts": {"webhook": "chat.example/hidden"}}, "`webhook`"),
        ({"digest": {"quiet_period": "0"}}, "above 0"),
    ],
)
def test_wrong_settings_name_the_cause_and_no_secret(settings, cause):
    with pytest.raises(ConfigError, match=cause) as error:
        build(JobMail, settings)
    assert "hidden" not in str(error.value)
