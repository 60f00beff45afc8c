"""`racktel jobs mail`, called as slurmctld calls it."""

import email
import email.policy
import os
import ssl
import subprocess
import time
from collections import Counter
from types import SimpleNamespace

import pytest
from aiosmtpd.smtp import AuthResult
from click.testing import CliRunner

from racktel.cli.main import main
from racktel.jobs.mail import slurm_notice
from racktel.jobs.remote import ending
from racktel.jobs.store import JobStore
from racktel.net import smtp as sending
from tests.brokers.servers import certificates
from tests.job_data import START, job_batches, record, stored
from tests.jobs.mail.conftest import MailServer
from tests.support import ROOT, eventually, free_port, unavailable

ENDED = "Slurm Job_id=7 Name=md Ended, Run time 00:20:00, COMPLETED, ExitCode 0"
OWN = {"user": "user1", "name": "md", "nodelist": "n[1-2]", "cpus": 32, "time_limit": 86400}


@pytest.fixture
def store(tmp_path):
    with JobStore(str(tmp_path / "jobs.db")) as store:
        store.database.prepare()
        yield store


@pytest.fixture
def call(store, smtp):
    def call(subject=ENDED, address="user1@example.org", more=(), **variables):
        usual = {"RACKTEL_JOBS_DB": store.database.name, "RACKTEL_SMTP": smtp.url}
        usual |= {"RACKTEL_MAIL_WAIT": "0", "SLURM_JOB_USER": "user1"}
        words = ["jobs", "mail", *more, "-s", subject, "--", address]
        return CliRunner().invoke(main, words, env=usual | variables)

    return call


def test_the_mail_holds_what_show_prints_with_its_advice(store, smtp, call):
    store.add_records([record(**OWN)])
    stored(store, job_batches())
    shown = CliRunner().invoke(main, ["jobs", "show", "7", "--db", store.database.name]).stdout
    assert call(RACKTEL_MAIL_FROM="HPC Hilfe ü <help@example.org>").exit_code == 0
    [mail] = smtp.mails
    assert (mail.recipients, mail["Subject"]) == (["user1@example.org"], ENDED)
    assert mail.text.startswith(shown) and "\n#SBATCH --time=" in shown
    assert mail["From"] == "HPC Hilfe ü <help@example.org>"


def test_it_waits_for_the_sources_that_the_cluster_has_and_no_others(
    store, smtp, call, monkeypatch
):
    store.add_records([record("6", start=-9000, end=-8000, **OWN)])
    monkeypatch.setattr(ending, "time", SimpleNamespace(time=lambda: START + 1205))
    arrivals = [lambda: stored(store, job_batches()), lambda: store.add_records([record(**OWN)])]
    monkeypatch.setattr(slurm_notice.time, "sleep", lambda _: arrivals.pop(0)())
    assert call(RACKTEL_MAIL_WAIT="80").stderr == "" and not arrivals
    assert "of 1 d 0 h" in smtp.mails[0].text  # the limit, which only accounting knows


def test_time_in_a_queue_of_mails_counts_as_waiting(store, smtp, call, monkeypatch):
    monkeypatch.setattr(slurm_notice.time, "sleep", lambda _: pytest.fail("it waited"))
    assert "not in" in call(more=["--waited=80"], RACKTEL_MAIL_WAIT="80").stderr
    store.add_records([record("6", start=-9000, end=-8000, **OWN)])
    stored(store, job_batches())  # it ended long ago, and accounting is down
    call(RACKTEL_MAIL_WAIT="80")
    call(more=["--plain"])
    assert [mail.text[:5] for mail in smtp.mails] == ["", "Job 7", ""]


@pytest.mark.parametrize(
    "other",
    [
        {"user": "user2"},
        {"cluster": "other"},
        {"start": -100_000, "end": -98_800},
        {"state": "REQUEUED"},
        {"end": 300},
    ],
    ids=str,
)
def test_another_run_with_that_id_is_never_reported(store, smtp, call, other):
    store.add_records([record(**OWN | other)])
    assert call(SLURM_CLUSTER_NAME="own").exit_code == 0
    assert [mail.text for mail in smtp.mails] == [""]


def test_a_jobs_name_cannot_choose_the_report(store, smtp, call):
    store.add_records([record(**OWN), record("8", **OWN | {"user": "user2", "name": "x"})])
    posing = ENDED.replace("Job_id=7 Name=md", "Job_id=8 Name=x")
    call(f"Slurm Job_id=9 Name={posing} Ended, Run time 00:20:00, COMPLETED, ExitCode 0")
    call(f"Slurm Job_id=7 Name={ENDED} Began, Queued time 00:00:01")
    call(ENDED.replace("=md", "=other"), SLURM_JOB_USER=None)  # as an old Slurm calls it
    call(ENDED, SLURM_JOB_USER=None)
    assert [mail.text[:8] for mail in smtp.mails] == ["", "", "", "Job 7 md"]


def test_a_failure_that_only_slurm_knows_is_not_called_healthy_or_advised(store, smtp, call):
    stored(store, job_batches())
    call(ENDED.replace("Ended", "Failed").replace("COMPLETED", "TIMEOUT"))
    call()
    failed, completed = (mail.text for mail in smtp.mails)
    assert "It ended as TIMEOUT" in failed and "#SBATCH" not in failed
    assert "Nothing looks wrong" in completed and "Nothing looks wrong" not in failed


def test_a_report_that_lacks_the_end_says_so(store, smtp, call):
    stored(store, job_batches(ended=False, start=max(START, time.time() - 1200)))
    call()
    assert smtp.mails[0].text.startswith("The job's last readings had not arrived")


@pytest.mark.parametrize("url", ["http://127.0.0.1:{}", "no URL", ""])
def test_with_no_tier_slurms_plain_mail_goes(smtp, call, url):
    done = call(RACKTEL_JOBS_DB=None, RACKTEL_JOBS_URL=url.format(free_port()))
    assert done.exit_code == 0 and done.stderr
    assert [(mail["Subject"], mail.text) for mail in smtp.mails] == [(ENDED, "")]


@pytest.mark.parametrize(
    "name", ["a\r\nBcc: x@example.org\n\n.\n", "=?utf-8?q?=0ABcc:_x?=", "模拟 " * 200, "x" * 1024]
)
def test_a_jobs_name_stays_text_in_the_subject(smtp, call, name):
    subject = ENDED.replace("md", name)
    assert call(subject).exit_code == 0
    [mail] = smtp.mails
    assert mail["Subject"] == subject.replace("\r", " ").replace("\n", " ")
    assert (mail["Bcc"], mail.text) == (None, "")


def test_only_plain_addresses_are_written_to(smtp, call):
    for address in "-oQ/tmp", "|id", "/tmp/file", "a@b>", "a%b@c", "", "a@b," * 9 + "@":
        assert call(address=address).exit_code == (0 if address.startswith("a@b,") else 2)
    smtp.refusals["gone"] = "550 no such user"
    assert "550 no such user" in call(address="gone, o'neil+hpc@example.org").stderr
    assert call(address="gone").exit_code == 1
    assert smtp.recipients() == ["a@b", "o'neil+hpc@example.org"]


@pytest.mark.filterwarnings("ignore:Session.login_data", "ignore:Requiring AUTH")
@pytest.mark.parametrize("scheme", ["smtps", "smtp+starttls"])
def test_a_server_with_tls_and_a_login(call, tmp_path, scheme):
    certificates(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    options = {"ssl_context": context, "auth_require_tls": False}
    options = options if scheme == "smtps" else {"tls_context": context}

    def check(*given):
        return AuthResult(success=given[-1] == (b"hpc", b"secret"), handled=False)

    with MailServer().running(authenticator=check, auth_required=True, **options) as server:
        login = {"RACKTEL_SMTP_USERNAME": "hpc", "RACKTEL_SMTP_PASSWORD": "secret"}
        assert call(**login).exit_code == 2  # never in plain text
        login["RACKTEL_SMTP"] = f"{scheme}://localhost:{server.port}"
        assert "CERTIFICATE_VERIFY_FAILED" in call(**login).stderr
        login["RACKTEL_SMTP_CA_FILE"] = str(tmp_path / "ca.pem")
        assert "535" in call(**login | {"RACKTEL_SMTP_PASSWORD": "wrong"}).stderr
        assert call(**login).exit_code == 0 and len(server.mails) == 1


def recorder(path):
    path.write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" >> {path}.words; cat > {path}.input\n')
    path.chmod(0o755)
    return path.with_suffix(".words")


def test_by_default_it_goes_through_sendmail(call, tmp_path, monkeypatch):
    monkeypatch.setattr(sending, "SENDMAIL", str(tmp_path / "sendmail"))
    assert "RACKTEL_SMTP" in call(RACKTEL_SMTP=None).stderr
    words = recorder(tmp_path / "sendmail")
    assert call(address="a,b", RACKTEL_SMTP=None).exit_code == 0
    assert words.read_text().split() == ["-i", "--", "a", "b"]
    given = words.with_suffix(".input").read_bytes()
    assert email.message_from_bytes(given, policy=email.policy.default)["Subject"] == ENDED


def hook_variables(folder):
    return {"RACKTEL_HOOK_SETTINGS": folder / "hooks.env", "TMPDIR": folder}


def test_a_burst_of_mails_runs_few_at_once_and_holds_up_no_other_kind(tmp_path):
    (tmp_path / "hooks.env").write_text(f"RACKTEL={tmp_path}/racktel")
    (tmp_path / "racktel").write_text(
        f"#!/bin/sh\ncd {tmp_path}; echo $3 >> calls\n"
        '[ "$3" = --plain ] || until [ -e arrived ]; do sleep 0.1; done'
    )
    (tmp_path / "racktel").chmod(0o755)

    def hook(subject):
        command = [ROOT / "deploy/slurm/mail.sh", "-s", subject, "user1"]
        return subprocess.Popen(command, env=hook_variables(tmp_path))

    def calls():
        return Counter((tmp_path / "calls").read_text().split())

    ends = [hook(ENDED) for _ in range(20)]
    try:
        assert hook("Slurm Job_id=8 Name=md Began, Queued time 00:00:01").wait() == 0
        eventually(lambda: calls()["--waited"])
        assert calls()["--waited"] <= 3
    finally:
        (tmp_path / "arrived").touch()
    assert [end.wait() for end in ends] == [0] * 20
    assert calls() == {"--waited": 20, "--plain": 1}


@pytest.mark.parametrize("settings", ["RACKTEL=/nonexistent", "RACKTEL=true; (", "RACKTEL=true"])
def test_if_racktel_cannot_run_the_hook_calls_mail(tmp_path, settings):
    if os.geteuid():
        unavailable("root, to put a `mail` on the hook's PATH")
    words = recorder(tmp_path / "mail")
    (tmp_path / "hooks.env").write_text(settings)
    script = f'mount --bind {tmp_path} /usr/local/bin && exec {ROOT}/deploy/slurm/mail.sh "$@"'
    for address in "user1@example.org", "|id", "-t":
        command = ["unshare", "--mount", "sh", "-c", script, "sh", "-s", "a\nb", address]
        subprocess.run(command, env=hook_variables(tmp_path))
    sent = words.read_text() if words.exists() else ""
    assert sent == "-s\na b\nuser1@example.org\n" * (settings != "RACKTEL=true")
