"""`racktel jobs nodes` and /api/nodes."""

import json

import pytest
from click.testing import CliRunner

from racktel.cli.main import main
from racktel.errors import ConfigError
from racktel.extensions.portal import json_routes
from racktel.extensions.portal.visit import Visit
from racktel.jobs.access import Visitor
from racktel.jobs.events.kinds import event_of
from racktel.jobs.model import JobFilter, Rights
from racktel.jobs.remote.nodes import WhichNodes
from racktel.jobs.remote.question import decode_answer, decode_question, encode
from racktel.jobs.store import JobStore
from tests.job_data import START
from tests.jobs.nodes.jobs import run, spinning


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with JobStore(str(tmp_path_factory.mktemp("nodes") / "jobs.db")) as opened:
        for number in range(6):
            run(opened, number, spinning)
        lost = event_of("gpu_lost", START, "n6", "gpu:\x1b[2J", "name=secret", job="1")
        opened.add_events([lost, event_of("gpu_lost", START, "apart", "gpu:0")])
        opened.settle()
        yield opened


def test_the_command(store):
    def nodes(*words):
        return CliRunner().invoke(main, ["jobs", "nodes", "--db", store.database.name, *words])

    rows = json.loads(nodes("--json").stdout)
    assert [(row["host"], row["verdict"], row["jobs"]) for row in rows[:3]] == [
        ("apart", "faulty", 0),
        ("n6", "faulty", 6),
        ("n4", "slow", 6),
    ]
    assert "CPU clock was 90%" in rows[2]["evidence"] and len(rows) == 7
    shown = nodes("--host=n[4-6]", "--verdict=Slow, faulty", "-n1")
    assert r"(gpu:\x1b[2J)" in shown.stdout and "1 of 2 (1 faulty, 1 slow)" in shown.stderr
    wrong = "--verdict=bad", "--host=n[1", "--since=never", "--since=2020-02-01 --until=2020-01-01"
    assert [nodes(*words.split()).exit_code for words in wrong] == [2] * 4
    with pytest.raises(ConfigError, match="not by `user`"):
        store.nodes(JobFilter(user="user1"))


def test_a_user_learns_of_their_own_nodes_and_of_no_other_job(store):
    def get(visitor, **query):
        return json_routes.answer(Visit(store, visitor, ["nodes"], query)).body

    own = json.loads(body := get(Visitor("user1")))
    assert sorted(row["host"] for row in own["nodes"]) == ["n2", "n3", "n4", "n5", "n6"]
    assert [job["id"] for row in own["nodes"] for job in row["examples"]] == ["2"]
    assert own["counts"] == {"faulty": 1, "slow": 1, "unknown": 0, "ok": 3}
    assert b"secret" not in body and b"user0" not in body
    assert json.loads(get(Visitor("user1"), host="apart,n1"))["nodes"] == []
    assert len(json.loads(get(Visitor("root", True), verdict="faulty"))["nodes"]) == 2
    claimed = WhichNodes(filter=JobFilter(rights=Rights("user1")))
    asked = decode_question(WhichNodes, encode(claimed), Rights("stranger"))
    assert decode_answer(claimed, encode(asked.answer(store))) == []
