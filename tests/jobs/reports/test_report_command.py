"""`racktel jobs report`, and the same under /api/report."""

import csv
import io
import json

import pytest
from click.testing import CliRunner

from racktel.cli.jobs import jobs
from racktel.errors import BadData, ConfigError
from racktel.extensions.portal import json_routes
from racktel.extensions.portal.visit import Visit
from racktel.jobs.access import Visitor
from racktel.jobs.store import JobStore
from tests.jobs.reports.runs import run
from tests.support import racktel

FORMULA = '=cmd|"x",\r\x1b[2J'


@pytest.fixture
def path(tmp_path):
    with JobStore(str(tmp_path / "jobs.db")) as store:
        store.add_records(
            [
                run(1, "2026-03-31T20:00", 12, 0.5),
                run(2, "2026-04-10", 1, 0.0, user="user2", account=FORMULA, state="TIMEOUT"),
            ]
        )
    return str(tmp_path / "jobs.db")


def report(path, *words):
    arguments = ["report", "--db", path, "--timezone=UTC", *words]
    return CliRunner().invoke(jobs, arguments, catch_exceptions=False).stdout_bytes.decode()


def test_months_are_those_of_the_machines_zone(path):
    arguments = "jobs", "report", "--db", path, "--by", "month,user", "--json"
    rows = json.loads(racktel(*arguments, env={"TZ": "America/Chicago"}, check=True).stdout)
    assert [(row["month"], row["user"], row["core_hours"]) for row in rows] == [
        ("2026-03", "user1", 90),
        ("2026-04", "user1", 30),
        ("2026-04", "user2", 10),
    ]
    wrong = racktel("jobs", "report", "--db", path, "--by", "usr")
    assert wrong.returncode == 2 and "did you mean `user`" in wrong.stderr


def test_the_table_has_a_total_and_the_month_before(path):
    shown = report(path, "--since=2026-04", "--until=2026-04", "--compare", "--sort=-failed_jobs")
    assert shown.splitlines() == [
        "USER    JOBS  FAILED   CORE-H   WASTED  UNMEASURED  MEAN-WAIT",
        "user2  1 (0)   1 (0)   10 (0)   10 (0)       0 (0)        0 s",
        "user1  1 (1)   0 (0)  80 (40)  40 (20)       0 (0)    - (0 s)",
        "TOTAL  2 (1)   1 (0)  90 (40)  50 (20)       0 (0)  0 s (0 s)",
    ]


def test_a_name_steers_neither_a_spreadsheet_nor_a_terminal(path):
    text = report(path, "--by=account", "--csv", "--finding=timeout")
    [row] = csv.DictReader(io.StringIO(text, newline=""))
    assert row["account"] == r"""'=cmd|"x",\r\x1b[2J"""
    assert (row["core_hours"], row["energy_kwh"]) == ("10.0", "")
    assert r"\r\x1b[2J" in report(path, "--by=account")


def test_the_route_gives_the_commands_rows_within_the_visitors_rights(path):
    def get(visitor, **query):
        with JobStore(path) as store:
            return json.loads(json_routes.answer(Visit(store, visitor, ["report"], query)).body)

    everyone, one = Visitor("root", sees_all=True), Visitor("user2")
    expected = json.loads(report(path, "--by=user,week", "--until=2026-W15", "--json"))
    assert get(everyone, by="user,week", until="2026-W15")["rows"] == expected != []
    assert get(one, by="account")["total"]["core_hours"] == 10
    assert get(one, user="user1")["rows"] == []
    assert get(everyone, since="2026-04", zone="America/Chicago")["total"]["core_hours"] == 40
    for query in {"since": "soon"}, {"until": "9999-12"}, {"zone": "Mars"}, {"order": "x"}:
        with pytest.raises((BadData, ConfigError)):
            get(everyone, **query)
