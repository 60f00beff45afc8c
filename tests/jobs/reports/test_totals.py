"""`JobStore.report`, on SQLite and on a real PostgreSQL."""

import random
from collections import defaultdict
from dataclasses import replace
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from racktel.errors import ConfigError
from racktel.jobs.model import Finding, JobFilter, Rights, Severity
from racktel.jobs.storage import queries, writing
from racktel.jobs.storage.schema import jobs
from tests.job_data import START, job_batches, stored
from tests.jobs.reports.runs import at, figures, run

HOURS = "core_hours", "wasted_core_hours", "unmeasured_core_hours"


def test_a_job_is_divided_at_an_edge_and_waits_and_fails_once(store):
    waited = {"submit": at("2026-03-31T16:00"), "energy_joules": 8 * 3.6e6, "gpus": 2}
    store.add_records([run(1, "2026-03-31T18:00", 24, 0.25, state="FAILED", **waited)])
    names = *HOURS, "unmeasured_gpu_hours", "energy_kwh", "jobs", "mean_wait_hours", "failed_jobs"
    march, april = [60, 45, 0, 12, 2, 1, 2, 0], [180, 135, 0, 36, 6, 1, None, 1]
    assert figures(store, "month", *names) == {"2026-03": march, "2026-04": april}
    assert figures(store, "user", *names, since=at("2026-04-01")) == {"user1": april}
    assert figures(store, "user", *names, until=at("2026-04-01")) == {"user1": march}
    total = store.report(by=["day"], zone=UTC).total
    assert [total[name] for name in names] == [240, 180, 0, 48, 8, 1, 2, 1]


def test_what_nobody_measured_is_neither_wasted_nor_zero(store):
    store.add_records([run(1, "2026-03-01", 2), run(2, "2026-03-01", 1, 0.0, user="user2")])
    assert figures(store, "user", *HOURS, "energy_kwh") == {
        "user1": [20, 0, 20, None],
        "user2": [10, 10, 0, None],
    }


def test_a_job_that_ends_or_begins_at_midnight_is_of_one_day(store):
    cancelled = run(3, "2026-03-04", 0, state="CANCELLED")
    cancelled.start = None
    store.add_records([run(1, "2026-03-01", 24), run(2, "2026-03-03", 0), cancelled])
    days = {"2026-03-01": [1, 240], "2026-03-03": [1, 0], "2026-03-04": [1, 0]}
    assert figures(store, "day", "jobs", "core_hours") == days
    assert figures(store, "user", "jobs", since=at("2026-03-02"), until=at("2026-03-03")) == {}


@pytest.mark.parametrize(
    ("zone", "day", "hours"),
    [
        ("America/Chicago", "2024-03-10", 23),
        ("Australia/Lord_Howe", "2024-04-07", 24.5),
        ("America/Santiago", "2024-09-08", 23),  # it has no midnight
        ("America/Havana", "2024-11-03", 25),  # it has two
    ],
)
def test_a_day_is_as_long_as_the_clocks_made_it(store, zone, day, hours):
    store.add_records([run(1, at(day) - 3 * 86400, 6 * 24, cpus=1)])
    days = figures(store, "day", "core_hours", zone=ZoneInfo(zone))
    assert days.pop(day) == hours and [*days.values()][1:-1] == [24] * 4


def test_suspended_time_is_not_given_and_each_run_of_a_requeued_job_counts(store):
    paused = run(1, "2026-03-01T22:00", 4, 0.5, suspended=3600)
    first, again = run(2, "2026-03-05", 1, state="REQUEUED"), run(2, "2026-03-06", 2)
    store.add_records([paused, first, again])
    assert figures(store, "week", "jobs", "failed_jobs", *HOURS) == {
        "2026-W09": [1, 0, 15, 7.5, 0],
        "2026-W10": [3, 0, 45, 7.5, 30],
    }


def test_a_running_job_counts_up_to_now_and_is_unmeasured_after_its_last_sample(store):
    job = stored(store, job_batches(hosts=["n1"])[:21])
    assert (job.running, job.runtime, job.cpus) == (True, 600, 16)
    [row] = figures(store, "user", *HOURS, now=START + 3600).values()
    assert row == pytest.approx([16, 0.5 * 600 / 3600, 16 * 3000 / 3600])
    [later] = figures(store, "user", *HOURS, now=START + 3600, since=START + 1800).values()
    assert later == [8, 0, 8]


def test_a_job_whose_end_never_came_stops_at_its_time_limit(store):
    store.add_records(
        [
            run(1, "2026-03-01T23:00", None, time_limit=7200),
            run(2, "2026-03-01T23:00", None, user="user2", state="SUSPENDED", suspended=3600),
        ]
    )
    assert figures(store, "user", "core_hours", now=at("2026-03-02T03:00")) == {
        "user1": 40,
        "user2": 30,
    }
    days = figures(store, "day", "core_hours", now=at("2026-06-01"), user="user1")
    assert days == {"2026-03-01": 10, "2026-03-02": 10}
    [note] = store.report(now=at("2026-06-01")).notes
    assert "no time limit and no recent sample: 1 of 2 jobs" in note
    assert not store.report(now=at("2026-03-02T03:00")).notes


@pytest.mark.parametrize("has_codes", [True, False])
def test_a_job_is_in_the_row_of_each_finding_and_once_in_the_total(store, has_codes):
    records = [run(1, "2026-03-01", 1), run(2, "2026-03-01", 2), run(3, "2026-03-01", 4)]
    store.add_records(records)
    for record, codes in zip(records, (["low_cpu", "io", "io"], ["io", "lowxcpu"]), strict=False):
        job = store.job(record.id)
        found = tuple(Finding(code, Severity.NOTE, "", "", "") for code in codes)
        with store.database.writing() as connection:
            writing.save(connection, replace(job, findings=found), record, job)
            if not has_codes:  # as a replica of the first release writes them
                connection.execute(jobs.update().values(finding_codes=None))
    rows = {"": 40, "io": 30, "lowxcpu": 20, "low_cpu": 10}
    assert figures(store, "finding", "core_hours") == rows
    assert store.report(by=["finding"]).total["core_hours"] == 70
    assert figures(store, "user", "core_hours", finding="low_cpu") == {"user1": 10}
    assert [job.id for job in store.each(JobFilter(finding="IO"))] == ["2", "1"]
    assert not store.search(JobFilter(finding="cpu")).jobs


def test_a_cluster_is_one_however_it_is_spelt(store):
    store.add_records(
        [run(1, "2026-03-01", 2, cluster="Big"), run(2, "2026-03-01", 1, cluster="BIG")]
    )
    assert figures(store, "cluster", "core_hours") == {"Big": 30}


def test_the_period_before_is_a_whole_one_and_keeps_those_who_stopped(store):
    store.add_records(
        [
            run(1, "2026-01-31T23:00", 3),
            run(2, "2026-02-10", 4, user="user2"),
            run(3, "2026-03-31T20:00", 5),
        ]
    )
    both = "core_hours", "previous_core_hours"
    march = {"since": at("2026-03-01"), "until": at("2026-04-01")}
    assert figures(store, "user", *both, compare=True, **march) == {
        "user1": [40, 20],
        "user2": [0, 40],
    }
    later = {"since": at("2026-02-05"), "until": at("2026-05-01")}
    assert figures(store, "month", *both, compare=True, **later) == {
        "2026-02": [40, 10],
        "2026-03": [40, 60],
        "2026-04": [10, 40],
    }


def test_rows_are_sorted_by_any_column_and_the_unknown_come_last(store):
    energies = {"user1": None, "user2": 7.2e6, "user3": 3.6e6}
    store.add_records(
        [run(n, "2026-03-01", 1, user=n, energy_joules=joules) for n, joules in energies.items()]
    )
    for order, users in ("-energy_kwh", "231"), ("energy_kwh", "321"), ("-user", "321"):
        assert "".join(row["user"][-1] for row in store.report(order=order).rows) == users
    assert store.report().notes == ["Energy is known for 2 of 3 jobs."]


def test_an_empty_store_and_wrong_questions(store):
    assert store.report(by=["day"], compare=True).rows == []
    assert [row["jobs"] for row in store.report(by=[]).rows] == [0]
    store.add_records([run(1, "2001-03-01", 1)])
    for arguments, message in (
        ({"by": ["usr"]}, "did you mean `user`"),
        ({"by": ["day", "month"]}, "not by both"),
        ({"by": ["day"]}, "more than 5,000 days"),
        ({"order": "-account"}, "no column `account`"),
        ({"compare": True}, "needs a start"),
        ({"filter": JobFilter(since=9, until=8)}, "must be before"),
    ):
        with pytest.raises(ConfigError, match=message):
            store.report(**arguments)
    for far in -1e15, 1e15:
        rows = store.report(JobFilter(since=far), ["month"], compare=True).rows
        assert sum(row["jobs"] for row in rows) == (far < 0)


def test_totals_are_those_of_counting_each_quarter_of_an_hour(store, monkeypatch):
    chance, zone, first = random.Random(18), ZoneInfo("Europe/Berlin"), at("2026-03-20")
    now, records = first + 20 * 86400, []
    for id in range(150):
        start, hours = first + 900 * chance.randrange(1600), chance.choice((0.25, 1, 7.5, 60, None))
        names = {"user": f"user{id % 3}", "queue": chance.choice("pq"), "account": f"a{id % 2}"}
        busy = chance.choice((None, 0.25, 1.0)) if hours else None
        records.append(
            run(id, start, hours, busy, chance.randrange(1, 9), name=f"n{id % 4}", **names)
        )
    store.add_records(records)
    forms = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}

    def counted(by, since, until, chosen):
        hours, ids = defaultdict(lambda: [0, 0, 0]), defaultdict(set)
        for one in filter(chosen, records):
            used = one.end and one.cpu_seconds and one.cpu_seconds / (one.end - one.start)
            for moment in range(int(max(one.start, since)), int(min(one.end or now, until)), 900):
                clock = datetime.fromtimestamp(moment, zone)
                key = ",".join(
                    clock.strftime(forms[k]) if k in forms else getattr(one, k) for k in by
                )
                ids[key].add(one.id)
                for at_place, cpus in enumerate(
                    (one.cpus, used and one.cpus - used, not used and one.cpus)
                ):
                    hours[key][at_place] += (cpus or 0) / 4
        return {key: pytest.approx([len(ids[key]), *own]) for key, own in hours.items()}

    choices = (
        ({}, lambda one: True),
        ({"name": "n1"}, lambda one: one.name == "n1"),
        ({"ranges": {"nodes": (1, None)}, "queue": "p"}, lambda one: one.queue == "p"),
        (
            {"rights": Rights("user1", None, ("a0",))},
            lambda one: one.user == "user1" or one.account == "a0",
        ),
    )
    for by in "user", "day", "account,week", "month,queue,user":
        for conditions, chosen in choices:
            since, until = first + 900 * chance.randrange(800), now - 900 * chance.randrange(800)
            expected = counted(by.split(","), since, until, chosen)
            for few in 1, 1000:  # SQLite takes one way for a filter that leaves many jobs
                monkeypatch.setattr(queries, "_FEW", few)
                options = conditions | {"since": since, "until": until, "zone": zone, "now": now}
                assert figures(store, by, "jobs", *HOURS, **options) == expected
