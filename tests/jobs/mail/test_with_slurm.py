"""A real Slurm with accounting, its MUNGE, the shipped tiers and hooks, and a real SMTP server."""

import email
import email.policy
import json
import sys

from tests.slurm_with_cgroups import slurm_with_cgroups
from tests.support import RACKTEL, eventually
from tests.unix_users import as_user

ODD_NAME = "é $(id) =?utf-8?q?=0ABcc:_x@example.org?= Began"
CLIENT = {"RACKTEL_JOBS_URL": "http://127.0.0.1:8080", "RACKTEL_MUNGE_SOCKET": "/run/munge.socket"}


def test_slurms_mail_arrives_and_its_users_and_coordinators_see_their_jobs(processes, tmp_path):
    def mail_about(job, event):
        for path in (tmp_path / "box" / "new").iterdir():
            mail = email.message_from_bytes(path.read_bytes(), policy=email.policy.default)
            if f"Job_id={job} " in mail["Subject"] and f" {event}, " in mail["Subject"]:
                return mail
        raise AssertionError(slurm.log())

    def submit(user, script, *options):
        return slurm.submit(script, f"--uid={user}", "-D/", "-o/dev/null", *options)

    def seen_by(user):
        variables = (f"{name}={value}" for name, value in CLIENT.items())
        listed = slurm.run("env", *variables, *as_user(user), *RACKTEL, "jobs", "list", "--json")
        return {job["id"] for job in json.loads(listed)}

    with slurm_with_cgroups(tmp_path) as slurm:
        with (tmp_path / "hooks.env").open("a") as file:
            settings = CLIENT | {"RACKTEL_SMTP": "smtp://127.0.0.1:2525"}
            file.writelines(f"\n{name}={value}" for name, value in settings.items())
        server = "-m aiosmtpd -n -l 127.0.0.1:2525 -c aiosmtpd.handlers.Mailbox box".split()
        processes.start(*slurm.entering, sys.executable, *server)
        for words in (
            "account science,art",
            "account physics parent=science",
            "user daemon,bin account=physics",
            "user bin,games account=art",
            "coordinator account=science names=games",
        ):
            slurm.run("sacctmgr", "-i", "add", *words.split())
        eventually((tmp_path / "box").exists)

        early = submit("bin", "true", "-Aart", "--mail-type=END")
        plain = eventually(lambda: mail_about(early, "Ended"))
        assert (plain["X-RcptTo"], plain.get_content()) == ("bin", "")  # the tier is down

        variables = {"RACKTEL_MUNGE": "true", "RACKTEL_MUNGE_SOCKET": "/run/munge.socket"}
        variables |= {"RACKTEL_JOBS_DB": "all.db", "SLURM_CONF": tmp_path / "slurm.conf"}
        variables |= {"RACKTEL_PORTAL": "0.0.0.0:8080", "RACKTEL_OTLP_HTTP": "127.0.0.1:0"}
        tier = processes.start(*slurm.joining, *RACKTEL, "run", "cluster", env=variables)
        eventually(lambda: tier.poll() is not None or "ready:" in tier.log.read_text())
        assert tier.poll() is None, tier.log.read_text()
        addresses = "one@example.org,two@example.org"
        options = "-Aphysics", "--mail-type=BEGIN,END,FAIL", f"--mail-user={addresses}"
        failing = submit("daemon", "sleep 3; exit 3", "-J", ODD_NAME, *options)
        array = submit("bin", "sleep 1", "-Aphysics", "--array=1-2", "--mail-type=END")

        report = eventually(lambda: mail_about(failing, "Failed"), 100)
        assert report["X-RcptTo"].replace(" ", "") == addresses and "Bcc" not in report
        assert f"Name={ODD_NAME} Failed" in report["Subject"]
        for part in f"Job {failing} {ODD_NAME}", "FAILED, exit code 3:0", "Over time":
            assert part in report.get_content()
        assert mail_about(failing, "Began").get_content() == ""
        summary = eventually(lambda: mail_about(f"{array}_*", "Ended"), 100)
        assert summary["X-RcptTo"] == "bin"
        assert summary.get_content().startswith("This array has 2 known tasks: 2 COMPLETED.")

        tasks = {f"{array}_1", f"{array}_2"}
        assert seen_by("daemon") == {failing}
        assert seen_by("bin") == {early, *tasks}
        assert seen_by("games") == {failing, *tasks}  # through the account above theirs
