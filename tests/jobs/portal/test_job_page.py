"""A job's page in Chromium, behind nginx."""

import json
import time
from dataclasses import replace

from playwright.sync_api import expect

from racktel.jobs.events.kinds import event_of
from racktel.jobs.model import Severity
from racktel.jobs.portal.formats import exact_moment
from racktel.jobs.portal.job_page import MOST_RUNS
from racktel.jobs.records import Record
from tests.job_data import GIB, START, job_batches, record, stored
from tests.jobs.advice.runs import ran
from tests.jobs.portal.browsing import Fetched
from tests.jobs.portal.site import assert_fits, drawn, followed, look

HOSTILE = '<img src=x onerror="alert(1)">&amp; {{7*7}}'


def fact(page, name):
    return page.locator(f"#fact-{name} dd")


def time_range(page, id):
    return page.evaluate(f"document.querySelector('#{id} .graph').layout.xaxis.range")


def test_one_page_is_left_open_through_a_jobs_whole_life(either_site, visit):
    store, start = either_site.store, float(int(time.time()) - 1200)
    asked = {"user": "user1", "name": "relax", "submit": start - 300, "exact_times": True}
    asked |= {"time_limit": 7200, "nodes": 2, "cpus": 32, "memory": 64 * GIB}
    samples = job_batches("8001", ("a1", "a2"), start=start, steps=40)
    early = [one for n, one in enumerate(samples) if n % 41 <= 35]

    def account(**fields):
        store.add_records([Record("8001", "8001", **asked | fields)])
        store.settle()

    account(state="PENDING")
    page = visit(either_site, "?q=8001", "user1", clock=True)
    page.get_by_role("link", name="8001", exact=True).click()
    expect(page.locator("#findings")).to_contain_text("The job has not started")
    page.evaluate("location.hash = 'facts'; window.isSamePage = true")
    page.get_by_role("searchbox").press_sequentially("half a wo")

    stored(store, early, "8001")
    followed(page, "h1", "running")
    expect(page.locator("#seen")).to_contain_text("Last sample")
    expect(page.get_by_role("searchbox")).to_be_focused()
    drawn(page, "cpu").focus()
    whole = time_range(page, "cpu")
    page.keyboard.press("+")
    page.wait_for_function(
        "whole => document.querySelector('#cpu .graph').layout.xaxis.range[0] > whole[0]", arg=whole
    )
    zoomed, place = time_range(page, "cpu"), page.locator("#cpu").bounding_box()["y"]

    stored(store, samples, "8001")
    followed(page, "h1", "ended")
    ran = {"start": start, "end": start + 1200, "nodelist": "a[1-2]"}
    account(state="REQUEUED", exit_code="0:9", **ran)
    followed(page, "h1", "requeued")
    expect(fact(page, "how-it-exited")).to_have_text("Killed by signal 9 (SIGKILL)")
    expect(page.locator("#findings .well")).to_have_count(0)
    expect(page.locator("#cpu .canvas")).to_be_focused()
    assert time_range(page, "cpu") == zoomed
    box = page.locator("#cpu").bounding_box()
    assert 0 < box["y"] + box["height"] / 2 < 900, (place, box)

    account(state="PENDING", submit=start + 1201)
    followed(page, "h1", "pending")
    expect(page.locator("#runs dd")).to_have_text("Run 1 requeued Run 2 pending")
    again = {"submit": start + 1201, "start": start + 1202, "end": start + 1203, "nodelist": "a1"}
    account(state="FAILED", exit_code="3:0", **again)
    followed(page, "#findings > .critical", "The job failed")
    assert page.evaluate("window.isSamePage") and page.url.endswith("#facts")
    expect(page.get_by_role("searchbox")).to_have_value("half a wo")

    page.go_back()
    followed(page, "#seen", "This is an earlier run")
    expect(page.locator("h1")).to_contain_text("requeued")


def test_its_address_holds_when_accounting_names_it_a_task_of_an_array(either_site, visit):
    store = either_site.store
    job = stored(store, job_batches("8103", ["b1"], ended=False, steps=1), "8103")
    page = visit(either_site, f"job/8103?run={job.key}", "user1", clock=True)
    own = {"user": "user1", "nodelist": "b1"}
    store.add_records(
        [
            record("8100_10", raw_id="8103", **own),
            record("8100_9", 2000, 2100, raw_id="8102", state="FAILED", **own),
            record("81000_1", 2200, 2300, raw_id="81001", **own),
            record("8100_8", 2400, 2500, raw_id="8101", user="user2"),
        ]
    )
    store.settle()
    followed(page, "h1", "Job 8100_10")
    expect(fact(page, "raw-id")).to_have_text("8103")
    expect(page.locator("#parts dd")).to_have_text("8100_9 failed 8100_10 completed As a list")
    page.get_by_role("link", name="8100_9").click()
    expect(page.locator("h1 .state.critical")).to_have_text("failed")


def test_it_says_when_it_has_lost_the_server_and_then_carries_on(new_site, visit):
    site = new_site()
    site.store.add_records([record("1", end=None, state="RUNNING")])
    page = visit(site, "job/1", clock=True)
    site.stop_portal()
    followed(page, "#connection", "The server cannot be reached. This page is from")
    expect(page.locator("h1")).to_contain_text("running")
    site.store.add_records([record("1")])
    site.start_portal()
    followed(page, "h1", "completed")
    expect(page.locator("#connection")).to_be_empty()


def test_a_user_a_leader_and_an_administrator_see_what_is_theirs(either_site, visit):
    either_site.store.add_records(
        [
            record("8201", user="user1", account="physics"),
            record("8202", user="user2", account="physics"),
            record("8203", user="user2", account="biology"),
        ]
    )
    for visitor, theirs in ("user1", 1), ("leader", 2), ("admin", 3):
        page = visit(either_site, f"job/820{theirs}", visitor)
        expect(page.locator("h1")).to_contain_text(f"Job 820{theirs}")
        statuses = [page.request.get(f"job/820{number}").status for number in (1, 2, 3)]
        assert statuses == [200] * theirs + [404] * (3 - theirs)
        is_refused = page.request.get("job/7003?csv=cpu").status == 404
        assert is_refused == (visitor == "user1")


def test_it_says_in_plain_words_what_was_asked_for_and_how_it_ended(site, visit):
    asked = {"submit": 1772360400, "start": 1772360490, "end": 1772364090, "time_limit": 7200}
    given = {"nodes": 40, "nodelist": "c[01-40]", "memory": 160 * GIB, "exit_code": "0:9"}
    site.store.add_records([Record("8300", "8300", name=HOSTILE, state="FAILED", **asked, **given)])
    page = visit(site, "job/8300", width=360)
    expect(page.locator("h1")).to_contain_text(HOSTILE)
    expect(page.locator("h1 + #findings > .critical:first-child")).to_contain_text("The job failed")
    for name, text in {
        "submitted": "2026-03-01 10:20:00",
        "ended": "2026-03-01 11:21:30",
        "time-limit": "2 h 00 min",
        "memory-requested": "160 GiB in all",
        "how-it-exited": "Killed by signal 9 (SIGKILL)",
    }.items():
        expect(fact(page, name)).to_have_text(text)
    page.locator("#hosts summary").press("Enter")
    expect(page.locator("#hosts a:visible")).to_have_count(40)
    assert_fits(page)
    look(page, "failed")
    page.goto("?q=8300")
    expect(page.locator("tbody")).to_contain_text(HOSTILE)


def test_the_sbatch_lines_can_be_copied(site, visit):
    given = {"cpus": 16, "tasks": 1, "memory": 64 * GIB, "time_limit": 86400, "user": "user2"}
    used = {"cpu_seconds": 1200.0, "used_memory": GIB, "max_rss": GIB}
    site.store.add_records([record("8400", name="serial", **given, **used)])
    lines = site.store.guidance(site.store.job("8400")).advice.lines
    page = visit(site, "job/8400", "user2", permissions=["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy").press("Enter")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert lines and page.evaluate("navigator.clipboard.readText()") == "\n".join(lines) + "\n"
    look(page, "advice")


def test_an_arrays_own_id_leads_to_all_its_tasks(either_site):
    tasks = [
        record(f"8500_{n}", 10 * n, raw_id=f"850{n}", user="user1", state=state)
        for n, state in enumerate(["COMPLETED", "REQUEUED", "FAILED"], 1)
    ]
    waiting = Record("8500_2", "8502", state="PENDING", user="user1", submit=START + 1201)
    either_site.store.add_records(tasks)
    either_site.store.add_records([waiting])
    ids = sorted(Fetched(either_site, "job/8500", "user1").ids)
    assert ids == ["8500_1", "8500_2", "8500_2", "8500_3"]
    task = Fetched(either_site, "job/8500_1")
    assert "8500_2 pending" in task["parts"].text and sorted(task.follow("As a list").ids) == ids
    assert Fetched(either_site, "job/8500", "user2").status == 404
    assert Fetched(either_site, "api/job/8500").status == 404


def test_the_oldest_run_of_a_job_that_was_often_requeued_has_a_page(site):
    own = {"user": "user1", "state": "REQUEUED"}
    runs = [record("8600", 900 * n, 900 * n + 600, **own) for n in range(MOST_RUNS + 2)]
    site.store.add_records([*runs, record("8601", user="user1")])
    first = min(site.store.runs("8600"), key=lambda run: run.start)
    page = Fetched(site, f"job/8600?run={first.key}", "user1")
    assert page["fact-started"].text.endswith(exact_moment(START))
    assert "Run 1" not in page["runs"].text and "All of them" in page["runs"].text
    assert Fetched(site, f"job/8600?run={first.key}", "user2").status == 404
    for wrong in site.store.job("8601").key, "x", "9" * 30:
        assert Fetched(site, f"job/8600?run={wrong}").status == 404


def test_a_flood_of_events_hides_neither_a_grave_one_nor_the_limit_nor_one_that_holds(site):
    noise = [event_of("disk_timeout", START + 100 + n, "e1", f"disk:d{n}") for n in range(210)]
    noise = [replace(event, severity=Severity.WARNING) for event in noise]
    site.store.add_events([event_of("gpu_lost", START - 500, "e1", "gpu:0"), *noise])
    site.store.add_records([record("8700", nodelist="e1", time_limit=1200)])
    stored(site.store, job_batches("8700", ["e1"]), "8700")
    page = Fetched(site, "job/8700")
    assert "A GPU no longer answers still holds" in page["events"].rows()[0]["What"].text
    assert "These are the 200 gravest" in page["events"].text
    drawn_marks = json.loads(page["cpu"].attributes["data-plot"])["marks"]
    ends = {mark["label"]: mark["until"] - START for mark in drawn_marks}
    assert ends["Time limit"] == ends["e1: A GPU no longer answers"] == 1200


def test_it_sets_the_job_beside_what_is_usual_for_its_application(site, visit):
    others = [ran(8801 + n, name="wrf", user=f"other{n}", hours=2, cores=3.6) for n in range(5)]
    site.store.add_records([ran(8800, name="wrf", cores=1), *others])
    page = visit(site, "job/8800", "user1", width=360)
    expect(page.locator("#usual h2")).to_have_text("Usual for WRF, among 5 or more other users")
    figures = page.locator("#usual tr")
    expect(figures.filter(has_text="CPU").locator(".number")).to_have_text(["25%", "90%"])
    expect(figures.filter(has_text="Run time").locator(".number")).to_have_text(
        ["1 h 00 min", "2 h 00 min"]
    )
    assert "other0" not in page.content()
    assert_fits(page)
    look(page, "usual")
