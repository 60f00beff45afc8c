"""Verdicts from events and failed jobs, in both kinds of database."""

import pytest

from racktel.jobs.events.kinds import event_of
from tests.job_data import START, record
from tests.jobs.nodes.jobs import accused, run, spinning
from tests.jobs.test_job_store import new_postgres, new_url, store  # noqa: F401

HOUR, DAY = 3600, 86400


def at(seconds, kind, host, part="host", **more):
    return event_of(kind, START + seconds, host, part, **more)


def faulty(store, seconds):  # noqa: F811
    return sorted(accused(store, now=START + seconds))


def test_a_fault_holds_until_it_is_over(store):  # noqa: F811
    store.add_events(
        [
            at(10, "part_failed", "fan", "fan:1/0"),
            at(3 * DAY, "part_recovered", "fan", "fan:1/0"),
            at(10, "memory_error", "left", "memory:mc0"),
            at(10, "memory_error", "restarted", "memory:mc0"),
            at(HOUR, "reboot", "restarted"),
            at(10, "memory_error_corrected", "worn", "memory:mc0", count=4000),
            at(10, "gpu_program_error", "misused", "gpu:0"),
            at(10, "lustre_evicted", "evicted"),
        ]
    )
    assert [faulty(store, seconds) for seconds in (5, 20, 2 * HOUR, 2 * DAY, 4 * DAY)] == [
        [],
        ["fan", "left", "restarted"],
        ["fan", "left"],
        ["fan"],
        [],
    ]
    said = {one.host: one.evidence for one in store.nodes(now=START + 20)}
    assert "health critical (fan:1/0), since" in said["fan"] and "(4,000 times)" in said["worn"]


def test_a_node_that_keeps_breaking_down_must_prove_itself(store):  # noqa: F811
    def crash(id, day, host, user):
        ends = {"start": day * DAY - 60, "end": day * DAY, "state": "NODE_FAIL"}
        return record(id, user=user, nodelist=f"{host},peer", failed_node=host, **ends)

    crashes = [crash(f"1{day}", day, "frail", f"user{day}") for day in (1, 2, 3)]
    crashes += [crash(f"2{day}", day + 0.3, "abused", "one") for day in (1, 2, 3)]
    crashes += [
        crash(f"3{n}{d}", d + 0.6, f"rack{n}", f"u{d}") for d in (1, 2, 3) for n in range(4)
    ]
    good = [record(f"4{n}", 5 * DAY + n, 5 * DAY + n + 1, nodelist="frail") for n in range(5)]
    store.add_records(crashes + good)
    assert [faulty(store, days * DAY) for days in (2.9, 4, 6)] == [[], ["frail"], []]


@pytest.mark.parametrize("elsewhere, expected", [("COMPLETED", ["n1"]), ("FAILED", [])])
def test_a_node_that_fails_every_job_unless_all_do(store, elsewhere, expected):  # noqa: F811
    def jobs(first, host, state, users):
        return [
            record(
                str(first + n), 10 * n, 10 * n + 5, nodelist=host, state=state, user=f"u{n % users}"
            )
            for n in range(24)
        ]

    store.add_samples([], {(f"n{n}", ""): START for n in (1, 2, 3)})
    store.add_records(jobs(100, "n1", "FAILED", 6) + jobs(200, "n2", elsewhere, 6))
    store.add_records(jobs(300, "n3", "FAILED", 1))
    assert faulty(store, HOUR) == expected
    store.add_records([record("400", HOUR, HOUR + 60, nodelist="n1")])
    assert faulty(store, 2 * HOUR) == []


def test_a_faulty_node_comes_before_a_slow_one_and_a_silent_one_is_not_ok(store):  # noqa: F811
    for number in range(6):
        run(store, number, spinning)
    store.add_events([at(10, "gpu_lost", "n6", "gpu:0"), at(5000, "host_silent", "n5")])
    store.settle()
    assert [(one.host, one.verdict) for one in store.nodes(now=START + DAY)] == [
        ("n6", "faulty"),
        ("n4", "slow"),
        ("n5", "unknown"),
        ("n1", "unknown"),
        ("n2", "ok"),
        ("n3", "ok"),
    ]


@pytest.mark.parametrize("part, expected", [("power:1", []), ("fan:1", ["n1"])])
def test_work_on_the_rooms_power_is_no_breakdown_of_a_node(store, part, expected):  # noqa: F811
    for day in 1, 2, 3:
        store.add_events([at(day * DAY, "part_failed", "n1", part)])
        store.add_events([at(day * DAY + HOUR, "part_recovered", "n1", part)])
    assert faulty(store, 4 * DAY) == expected
