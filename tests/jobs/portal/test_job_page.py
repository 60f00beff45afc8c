"""A job's page in Chromium, behind nginx."""

import time

from playwright.sync_api import expect

from racktel.jobs.records import Record
from tests.job_data import GIB, job_batches, record, stored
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
        page = visit(either_site, "job/8201", visitor)
        for number in 1, 2, 3:
            page.goto(f"job/820{number}")
            shown = f"Job 820{number}" if number <= theirs else "Not found"
            expect(page.locator("h1")).to_contain_text(shown)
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
