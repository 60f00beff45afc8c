"""The report, a user's page, a host's, Nodes and Storage, each under its visitor's rights."""

import csv
import io
import json
from collections import Counter

import pytest
from playwright.sync_api import expect

from racktel.jobs.events.kinds import event_of
from racktel.jobs.records import Record
from tests.job_data import record
from tests.jobs.causes import test_storage as storm
from tests.jobs.portal.browsing import Fetched
from tests.jobs.portal.centre import DAY, NOW, RECORDS, VISIBLE, runtime, waste
from tests.jobs.portal.site import assert_fits, drawn, look


def number(cell):
    return float(cell.text.split()[0].replace(",", ""))


def count_in(page):
    return int(page.position.split()[-2])


@pytest.mark.parametrize("visitor", VISIBLE)
def test_the_report_sums_what_its_visitor_may_see_and_its_rows_lead_to_their_jobs(centre, visitor):
    records, page = VISIBLE[visitor], Fetched(centre, "report", visitor)
    *rows, total = page["totals"].rows()
    counts = {row["User"].all("a")[0].text: number(row["Jobs"]) for row in rows}
    assert counts == Counter(one.user or "unknown" for one in records)
    given = sum(one.cpus * runtime(one) for one in records) / 3600
    wasted = sum(waste(one) or 0 for one in records)
    assert number(total["Core hours"]) == pytest.approx(given, rel=0.01)
    assert number(total["Wasted core hours"]) == pytest.approx(wasted, abs=1)
    _, *days = csv.reader(io.StringIO(Fetched(centre, "report?csv=core-hours", visitor).body))
    assert len(days) == 30 and sum(float(day[2]) for day in days) == pytest.approx(wasted, rel=1e-4)
    for key in "User", "Finding", "Application", "Week":
        by_key = page.follow(next(one for one in page["totals"].all("a") if one.text == key))
        for row in by_key["totals"].rows()[:-1]:
            assert count_in(by_key.follow(row[key])) == number(row["Jobs"]), row[key].text


def test_the_reports_controls_keep_the_rest_and_its_links_keep_the_dates(centre):
    page = Fetched(centre, "report?by=account,month&zone=Asia/Kolkata&min_nodes=2")
    page = page.submit(page["filters"], queue="DEBUG").follow("7 days").follow("Compare")
    page = page.follow("Wasted core hours")
    assert page.query.keys() == {"by", "zone", "min_nodes", "queue", "since", "compare", "order"}
    rows = [row for row in page["totals"].rows()[:-1] if row["Jobs"].all("a")]
    listed = [id for row in rows for id in page.follow(row["Account"]).ids]
    assert len(listed) == sum(number(row["Jobs"].all("a")[0]) for row in rows) > 0
    assert {one.queue for one in RECORDS if one.id in listed} == {"debug"}
    table = page.follow(page.all("a", **{"aria-label": "The table as CSV"})[0]).body
    assert table.startswith("account,month,jobs,")
    for terms in "by=x", "since=soon", "order=x", "zone=Mars", "page=x":
        assert Fetched(centre, f"report?{terms}").status == 400, terms
    for terms in "since=0001-01-01&until=9000-12", "until=1960-01", "since=2200-01", "user=nobody":
        for path in "report", "user/user1", "host/c1":
            assert Fetched(centre, f"{path}?{terms}").status == 200, (path, terms)


def test_waste_that_nobody_measured_is_not_shown_as_none(centre):
    page = Fetched(centre, "report?user=ann")
    assert page["totals"].rows()[0]["Wasted core hours"].text == "–"
    assert "No use was measured" in page["total-wasted_core_hours"].text


def test_a_users_page_says_what_they_waste_and_what_to_change(centre):
    page, own = Fetched(centre, "", "user1").follow("My jobs"), VISIBLE["user1"]
    wasted = sum(waste(one) or 0 for one in own)
    assert number(page["total-wasted_core_hours"].all("b")[0]) == pytest.approx(wasted, abs=1)
    killed = page.follow(page["finding-out_of_memory"])
    assert sorted(killed.ids) == sorted(one.id for one in own if one.state == "OUT_OF_MEMORY")
    assert "#SBATCH" in page["sbatch-1"].text and page.follow("1 running").ids == ["40"]
    assert page.follow("The most wasteful").ids[0] == max(own, key=lambda j: waste(j) or 0).id


def test_a_user_is_not_told_to_change_what_the_machine_did(site):
    states = {"8901": "NODE_FAIL", "8902": "TIMEOUT"}
    given = {"user": "unlucky", "cpus": 4, "cpu_seconds": 4000.0}
    site.store.add_records([record(id, state=state, **given) for id, state in states.items()])
    page = Fetched(site, "user/unlucky")
    assert [one.text for one in page["habits"].all("h3")] == ["The job ran out of time"]
    troubles = page["machine-troubles"]
    assert "A node failed" in troubles.text and "unused" not in troubles.text


def test_a_users_page_is_for_them_their_leaders_and_administrators(centre):
    for visitor, records in VISIBLE.items():
        found = Fetched(centre, "api/user/USER1", visitor).json
        ids = {one.id for one in records if one.user == "user1"}
        assert (found["user"], found["report"]["total"]["jobs"]) == ("user1", len(ids))
        named = [one["example"] for one in found["habits"]] + [s["job"] for s in found["scripts"]]
        assert named and {job["id"] for job in named} <= ids
    for visitor, user in ("user1", "user2"), ("leader", "Ann"), ("user1", "nobody"):
        assert Fetched(centre, f"user/{user}", visitor).status == 404
    assert "No job ran" in Fetched(centre, "me", "leader").text


def test_a_host_shows_each_visitor_their_jobs_and_the_events_of_those(centre):
    mine = next(one for one in VISIBLE["user1"] if one.id == "40")
    centre.store.add_events(
        [
            event_of("disk_error", mine.start + 60, "c2", "disk:sda", "while pid 77 (secret) read"),
            event_of("memory_error_corrected", NOW - 2 * DAY, "c2", "memory:mc0"),
            event_of("machine_check", NOW - 2 * DAY, "c3", "cpu:1"),
        ]
    )
    for visitor, parts in ("admin", ["memory:mc0", "disk:sda"]), ("user1", ["disk:sda"]):
        page = Fetched(centre, "host/c2?since=5d", visitor)
        events = Fetched(centre, "api/host/c2?since=5d", visitor).json["events"]
        assert [event["part"] for event in events] == parts
        assert ("secret" in page.body) == (visitor == "admin")
        plot = json.loads(page["time"].attributes["data-plot"])
        there = [
            j for j in VISIBLE[visitor] if j.nodes > 1 and j.start + runtime(j) > NOW - 5 * DAY
        ]
        assert {span["label"] for span in plot["spans"]} == {f"{j.id} {j.name}" for j in there}
        assert len(plot["marks"]) == len(parts)


def test_from_a_trend_to_its_jobs_and_from_a_host_to_a_job_in_a_browser(centre, visit):
    page = visit(centre, "report?since=10d", "leader")
    look(page, "report-leader")
    drawn(page, "core-hours").focus()
    for key in "Home", "ArrowRight", "Enter":
        page.keyboard.press(key)
    page.wait_for_url("**/?since=*&until=*")
    expect(page.locator("#conditions a")).to_have_count(2)
    page.get_by_role("link", name="Remove To").click()
    page.goto("host/c1")
    look(page, "host-leader")
    drawn(page, "time").focus()
    page.keyboard.press("End")
    page.keyboard.press("Enter")
    page.wait_for_url("**/job/40?run=*")


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_storage_and_nodes_name_the_cause_only_to_those_who_may_know(new_site, visit, kind):
    site, since = new_site(kind), storm.SINCE
    site.store.add_records(
        [
            Record(
                id,
                raw_id=id,
                user=user,
                account=account,
                state="COMPLETED",
                nodelist=f"n{id}",
                start=since,
                end=since + 2400,
                exact_times=True,
            )
            for id, user, account in (("1", "user1", "art"), ("31337", "eve", "physics"))
        ]
    )
    slowed = [*storm.run("1", "user1", (300, 45), (16, 1)), *storm.VICTIMS[41:]]
    storm.take(site.store, slowed, storm.HOG)
    site.store.add_events([event_of("part_failed", since + 2500, "n31337", "fan:1")])
    seen = {"admin": ["31337", "1", "2"], "leader": ["31337"], "user1": ["1"]}
    for visitor, ids in seen.items():
        page = Fetched(site, "storage?since=6h", visitor)
        assert [row["Job"].text for row in page["loads"].rows()] == ids
        assert "took 20 ms" in page["slowdowns"].text and "2 jobs slowed" in page["slowdowns"].text
        assert ("Caused by: 31337 (eve)" in page.text) == ("31337" in ids)
        assert ("31337" in page.text) == ("31337" in ids)
        nodes = page.follow("Nodes")
        assert [row["Host"].text for row in nodes["nodes"].rows()] == [f"n{id}" for id in ids]
    faulty = Fetched(site, "nodes").follow("1faulty")
    (row,) = faulty["nodes"].rows()
    assert faulty.follow(row["Host"])["verdicts"].text.startswith("Faulty")
    assert "No job reported" in Fetched(site, "storage").text
    page = visit(site, width=360 if kind == "sqlite" else 1200, dark=kind == "postgres")
    for path in "storage?since=6h", "nodes", "host/n31337":
        page.goto(path)
        look(page, f"cause-{path[:4]}-{kind}")
        assert_fits(page)
