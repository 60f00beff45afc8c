"""`racktel jobs events` and /api/events."""

import json

import pytest
from click.testing import CliRunner

from racktel.cli.main import main
from racktel.extensions.portal import json_routes
from racktel.extensions.portal.visit import Visit
from racktel.jobs.access import Visitor
from racktel.jobs.model import Rights
from racktel.jobs.portal.views import NotFound
from racktel.jobs.remote.events import WhichEvents
from racktel.jobs.remote.question import decode_answer, decode_question, encode
from racktel.jobs.reports.events import event_filter
from racktel.jobs.store import JobStore
from tests.jobs.events.test_stored_events import at
from tests.jobs.test_job_store import record


@pytest.fixture
def store(tmp_path):
    with JobStore(str(tmp_path / "jobs.db")) as opened:
        opened.add_records([record("7"), record("8", user="other", nodelist="n[1,3]")])
        opened.add_events(
            [
                at(1, "out_of_memory", text="task=secret", job="8"),
                at(2, "gpu_lost", "gpu:0", text="Xid 79, name=secret\x1b[2J"),
                at(3, "disk_error", "disk:sda", "n3"),
            ]
        )
        yield opened


def test_the_command(store):
    def run(*arguments):
        return CliRunner().invoke(main, ["jobs", "events", "--db", store.database.name, *arguments])

    def kinds(*arguments):
        return [event["kind"] for event in json.loads(run("--json", *arguments).stdout)]

    assert kinds("7") == ["out_of_memory", "gpu_lost"]
    assert kinds("7", "--host=n3") == []
    assert kinds("--host=n[2-3]") == kinds("-n1") == ["disk_error"]
    assert kinds("8", "--nature=Hardware", "--standing") == ["gpu_lost"]
    _, line = run("--part=gpu").stdout.splitlines()
    assert line.split()[2:8] == ["n1", "gpu:0", "gpu_lost", "hardware", "1", "still"]
    assert line.endswith(r"secret\x1b[2J")
    assert [run(one).exit_code for one in ("9", "--nature=bad", "--host=n[1")] == [1, 2, 2]


def test_the_api_and_the_remote_command_keep_to_the_visitors_rights(store):
    def get(**query):
        reply = json_routes.answer(Visit(store, Visitor("user1"), ["events"], query))
        return json.loads(reply.body)["events"]

    assert get() == get(job="7") == get(severity="critical")
    assert [(e["text"], e["severity"]) for e in get()] == [("A GPU no longer answers", "critical")]
    with pytest.raises(NotFound):
        get(job="8")
    claimed = WhichEvents(events=event_filter(host="n[1-3]", rights=Rights("other")))
    asked = decode_question(WhichEvents, encode(claimed), Rights("user1"))
    (event,) = decode_answer(claimed, encode(asked.answer(store)))
    assert event.text == "A GPU no longer answers"
