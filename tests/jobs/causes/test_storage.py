"""Slowdowns of a file system: who is named, who is spared, and who may learn of it."""

import json

import pytest
from click.testing import CliRunner

from racktel.cli.main import main
from racktel.errors import BadData
from racktel.extensions.portal import json_routes
from racktel.extensions.portal.visit import Visit
from racktel.jobs.access import Visitor
from racktel.jobs.analysis.rules_file import read_rules
from racktel.jobs.events.kinds import event_of
from racktel.jobs.model import JobFilter, Rights
from racktel.jobs.remote.question import decode_answer, decode_question, encode
from racktel.jobs.remote.storage import WhoLoadsStorage
from racktel.jobs.storage import digest, surveying
from racktel.jobs.store import JobStore
from racktel.model.batch import Batch
from tests.job_data import START, batch
from tests.jobs.test_job_store import new_postgres, new_url, store  # noqa: F401

SINCE = START // 60 * 60
STORM = range(15, 30)  # minutes
WHOLE = JobFilter(since=SINCE, until=SINCE + 2400)
MDC = ("filesystem", "scratch"), ("service", "mdc")


def run(
    id,
    user,
    calls,
    cores=(16, 16),
    latency=(0.001, 0.02),
    busy=STORM,
    slow=STORM,
    minutes=range(41),
    shared="false",
):
    """On a node of its own. Each pair is for calm minutes, and for the others."""
    batches, used, asked, waited = [], 0.0, 0.0, 0.0
    for minute in minutes:
        values = {
            (
                "job.info",
                ("user", user),
                ("name", f"{user}-job"),
                ("uid", 1000),
                ("shared", shared),
            ): 1,
            "job.start_time": SINCE + 60 * minutes[0],
            "job.cpu.time": used,
            "job.cpu.count": 16,
            ("lustre.rpc.requests", *MDC): asked,
            ("lustre.rpc.wait_time", *MDC): waited,
        } | ({"job.end_time": SINCE + 60 * minute} if minute == minutes[-1] else {})
        batches.append(batch({"host.name": f"n{id}", "job.id": id}, SINCE + 60 * minute, values))
        used += 60 * cores[minute in busy]
        asked += 60 * calls[minute in busy]
        waited += 60 * calls[minute in busy] * latency[minute in slow]
    return batches


VICTIMS = [*run("1", "ann", (300, 45), (16, 1)), *run("2", "bob", (200, 45), (16, 1))]
HOG = run("31337", "eve", (10, 9000))


def take(store, *batches):  # noqa: F811
    for own in batches:
        store.add_batch(Batch.join(own))
    store.settle()
    return {job.id: [one.code for one in job.findings] for job in store.each() if job.findings}


def causes(store):  # noqa: F811
    return [
        (one.cause, [job.id for job in one.aggressors]) for one in store.storage(WHOLE).slowdowns
    ]


@pytest.fixture
def quick(tmp_path):
    with JobStore(str(tmp_path / "quick.db")) as opened:
        yield opened


def test_findings_follow_neighbours_that_come_late_or_twice(store):  # noqa: F811
    assert take(store, VICTIMS[:41]) == {"1": ["stall"]}
    suffered = {"1": ["storage_contention"], "2": ["storage_contention"]}
    assert take(store, VICTIMS[41:]) == suffered and causes(store) == [("unknown", [])]
    for _ in range(2):
        assert take(store, HOG[::-1]) == suffered | {"31337": ["storage_overload"]}
        assert causes(store) == [("job", ["31337"])]
    report = store.storage(WHOLE, "scratch")
    [slowdown], [load] = report.slowdowns, report.file_systems
    assert (slowdown.since, slowdown.until) == (SINCE + 900, SINCE + 1800)
    assert slowdown.latency == pytest.approx(0.02) and slowdown.victim_count == 2
    assert [job.id for job in load.jobs] == ["31337", "1", "2"]
    assert load.jobs[0].metadata_rate == pytest.approx((15 * 9000 + 25 * 10) / 40)
    assert not any(step.changes for step in store.reanalyse(store.keys()))
    store.expire(0, SINCE + 10**6)
    assert causes(store) == [("job", ["31337"])]
    store.expire(SINCE + 10**6, 0)
    assert causes(store) == []


@pytest.mark.parametrize(
    "suspect",
    [
        run("9", "eve", (900, 900)),
        run("9", "eve", (10, 900), busy=range(8, 30)),
        run("9", "eve", (10, 900), busy=range(15, 40)),
        run("9", "eve", (10, 900), busy=range(15, 18)),
    ],
    ids=["always busy", "began long before", "went on after", "only at first"],
)
def test_the_heaviest_job_is_not_named_for_that_alone(quick, suspect):
    assert "9" not in take(quick, VICTIMS, suspect) and causes(quick) == [("unknown", [])]


def test_a_job_that_slows_only_itself_or_harms_nobody_is_not_named(quick):
    calm = [*run("1", "ann", (300, 300), slow=()), *run("2", "bob", (200, 200), slow=())]
    assert take(quick, calm, run("8", "eve", (10, 900))) == {} and causes(quick) == []
    light = [*run("3", "cy", (2, 2)), *run("4", "di", (2, 2))]
    assert take(quick, light) == {} and causes(quick) == [("unknown", [])]


def test_a_short_job_is_found_by_its_victims_thinned_samples(quick):
    times = {"busy": range(-600, -560), "slow": range(-600, -560)}
    days = [run(id, id, (300, 45), (16, 1), minutes=range(-1200, 1), **times) for id in "12"]
    found = take(quick, *days, run("9", "eve", (10, 9000), minutes=range(-603, -558), **times))
    suffered = ["storage_contention"]
    assert found == {"1": suffered, "2": suffered, "9": ["storage_overload"]}


def test_a_storm_is_told_while_it_lasts(quick):
    found = take(quick, VICTIMS[:23], VICTIMS[41:64], HOG[:22])
    assert found["1"] == ["storage_contention"] and found["31337"] == ["storage_overload"]
    [load] = quick.storage(JobFilter(since=SINCE + 960), now=SINCE + 1500).file_systems
    assert load.jobs[0].metadata_rate == pytest.approx(9000)


def test_a_servers_late_event_clears_the_job(tmp_path):
    rules = tmp_path / "rules.yaml"
    rules.write_text(
        "findings: {storage_contention: {thresholds: {servers: {scratch: 'mds[1-2]'}}}}"
    )
    with JobStore(str(tmp_path / "jobs.db"), rules=read_rules(str(rules))) as own:
        own.add_events([event_of("disk_failed", SINCE + 880, "elsewhere", "disk:sda")])
        assert take(own, VICTIMS, HOG)["31337"] == ["storage_overload"]
        own.add_events([event_of("disk_failed", SINCE + 880, "mds2", "disk:sda")])
        assert "31337" not in take(own) and causes(own) == [("device", [])]
        assert "A disk stopped working" in own.job("1").findings[0].evidence
        assert own.storage(WHOLE).slowdowns[0].host == "mds2"
        assert "mds2" not in repr(own.storage(JobFilter(since=SINCE, rights=Rights("ann"))))


def test_a_server_that_does_not_answer_explains_a_stall(quick):
    assert take(quick, run("1", "ann", (300, 0), (16, 0))) == {"1": ["stall"]}
    target = {"part": "target:scratch-MDT0000", "aliases": ("file_system:scratch",)}
    said = ("server_lost", 960), ("server_back", 1790)
    quick.add_events([event_of(kind, SINCE + at, "n1", **target) for kind, at in said])
    assert take(quick) == {"1": ["storage_contention"]}


def test_a_victim_learns_no_other_name(quick):
    take(quick, VICTIMS, HOG)
    dates = {"since": "2020-01-01"}

    def get(visitor, **query):
        return json_routes.answer(Visit(quick, visitor, ["storage"], dates | query)).body.decode()

    claimed = WhoLoadsStorage(filter=JobFilter(since=SINCE, rights=Rights("eve")))
    asked = decode_question(WhoLoadsStorage, encode(claimed), Rights("ann"))
    remote = decode_answer(claimed, encode(asked.answer(quick)))
    for text in get(Visitor("ann")), repr(remote), repr(quick.job("1")):
        assert "ann-job" in text and not any(
            word in text for word in ("eve-", "bob", "'31337'", '"31337"')
        )
    assert "eve" not in repr(quick.job("1").findings).replace("severity", "").replace(
        "Severity", ""
    )
    assert "ann" not in repr(quick.job("31337").findings)
    for nothing in get(Visitor("ann"), user="eve"), get(Visitor("stranger")):
        assert json.loads(nothing)["slowdowns"] == json.loads(nothing)["file_systems"] == []
    for visitor in Visitor("eve"), Visitor("root", sees_all=True):
        assert json.loads(get(visitor))["slowdowns"][0]["aggressors"][0]["user"] == "eve"
    with pytest.raises(BadData):
        get(Visitor("ann"), limit="many")


def test_the_command(quick):
    take(quick, VICTIMS, HOG)

    def command(*words):
        return CliRunner().invoke(main, ["jobs", "storage", "--db", quick.database.name, *words])

    rows = [line.split() for line in command("--since=1d", "scratch").stdout.splitlines()]
    assert [(row[0], row[-2]) for row in rows[-3:]] == [
        ("31337", "aggressor"),
        ("1", "victim"),
        ("2", "victim"),
    ]
    assert json.loads(command("--json", "-n1").stdout)["slowdowns"][0]["cause"] == "job"
    assert "None was seen" in command("home").stdout
    assert [command(one).exit_code for one in ("-n0", "--since=2999-01-01")] == [2, 2]


@pytest.mark.parametrize(
    ("busy", "named"), [(range(15, 75), ["9"]), (range(24, 75), []), (range(15, 65), [])]
)
def test_a_load_must_come_and_go_with_a_long_slowdown(quick, busy, named):
    times = {"slow": range(15, 75), "minutes": range(-60, 100)}
    victims = [run(id, id, (300, 45), (16, 1), busy=times["slow"], **times) for id in "12"]
    take(quick, *victims, run("9", "eve", (10, 9000), busy=busy, **times))
    assert causes(quick) == [("job" if named else "unknown", named)]


def test_a_load_that_no_server_would_notice_is_not_named(quick):
    victims = [run(id, id, (20, 6), (16, 1), (0.001, 0.1)) for id in "12"]
    found = take(quick, *victims, run("9", "eve", (1, 80)))
    assert found == {"1": ["storage_contention"], "2": ["storage_contention"]}


@pytest.mark.parametrize(("calls", "named"), [((10, 10), []), ((10, 9000), ["9"])])
def test_servers_count_against_a_job_only_what_its_nodes_sent(quick, calls, named):
    """Lustre takes the id from a process's environment, which a shell on a login node may have."""
    server = {"host.name": "mds1", "service.instance.id": "mds1/lustre_jobs"}
    series = "lustre_job_stats_total", ("component", "mdt"), ("filesystem", "scratch")
    series += ("jobid", "9"), ("operation", "open"), ("target", "MDT0000"), ("uid", "1000")
    served = [
        batch(server, SINCE + 60 * minute, {series: 540_000 * min(max(minute - 15, 0), 15)})
        for minute in range(41)
    ]
    take(quick, VICTIMS, run("9", "eve", calls, shared="true"), served)
    assert causes(quick) == [("job" if named else "unknown", named)]


def test_a_new_victim_does_not_wait_its_turn_to_be_cleared(quick):
    rules = quick.rules
    quick.add_batch(Batch.join(VICTIMS))
    digest.digest(quick.database, ["1", "2"], rules, SINCE + 2400)
    surveying.survey_due(quick.database, rules)
    assert digest.waiting(quick.database) == {"1": True, "2": True}


def test_a_victim_on_a_shared_node(quick):
    found = take(quick, VICTIMS, run("3", "cy", (300, 45), (16, 9), shared="true"))
    assert found["3"] == ["storage_contention"]
