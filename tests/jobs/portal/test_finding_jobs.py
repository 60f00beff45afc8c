"""The list: its address, what can be typed, its order, its histograms and its pages."""

import re
import time
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from racktel.errors import ConfigError
from racktel.jobs.model import JobFilter
from racktel.jobs.reports.filters import parse_value
from racktel.jobs.storage import names, queries
from racktel.jobs.storage.schema import hosts
from tests.jobs.portal.browsing import Fetched
from tests.jobs.portal.centre import DAY, NOW, ODD_NAME, RECORDS, VISIBLE, runtime, waste
from tests.jobs.portal.site import PASSWORD, look
from tests.support import racktel

FIGURES = {
    "start": lambda one: one.start,
    "runtime": runtime,
    "node_hours": lambda one: one.nodes * runtime(one) / 3600,
    "wasted_core_hours": waste,
    "avg_cpi": lambda one: None,
}
BY_ID = {one.id: one for one in RECORDS}


def all_ids(page):
    later = page.all("a", rel="next")
    return page.ids + (all_ids(page.follow(later[0])) if later else [])


def assert_sorted(ids, order, records):
    assert sorted(ids) == sorted(one.id for one in records), order
    values = [FIGURES[order.lstrip("-")](BY_ID[id]) for id in ids]
    known = sorted((one for one in values if one is not None), reverse=order[0] == "-")
    assert values[: len(known)] == pytest.approx(known, rel=1e-3), order


@pytest.mark.parametrize("visitor", VISIBLE)
def test_sorting_drops_no_job_and_puts_those_without_the_figure_last(centre, visitor):
    page = Fetched(centre, "", visitor)
    for title, order in ("Wasted core", "-wasted_core_hours"), ("Node hours", "-node_hours"):
        page = page.follow(title)
        assert_sorted(all_ids(page), order, VISIBLE[visitor])
    assert_sorted(all_ids(page.follow("Node hours")), "node_hours", VISIBLE[visitor])


@pytest.mark.parametrize("order", [sign + name for name in FIGURES for sign in ("", "-")])
def test_the_ways_for_large_stores_give_the_same_pages(centre, monkeypatch, order):
    monkeypatch.setattr(queries, "_FEW", 5)
    monkeypatch.setattr(queries, "MAX_COUNT", 50)
    monkeypatch.setattr(names, "_FEW_NAMES", 3)
    lattices = [one for one in RECORDS if "Lattice" in one.name and one.nodes >= 2]
    some = JobFilter(words=("lATT",), ranges={"nodes": (2, None)})
    for wanted, records in (JobFilter(), RECORDS), (some, lattices):
        surveys = [centre.store.survey(wanted, 40, at, order) for at in range(0, 201, 40)]
        ids = [job.id for one in surveys for job in one.page.jobs]
        assert_sorted(ids, order, records)
        assert {sum(one.counts) for one in surveys[0].histograms} == {len(records)}
        pages = [centre.store.search(wanted, 40, at, order) for at in range(0, 201, 40)]
        assert [job.id for page in pages for job in page.jobs] == ids
        assert [job.id for job in centre.store.each(wanted, order)] == ids


def test_the_command_drops_no_job_when_it_sorts(centre):
    listed = "jobs", "list", "--db", centre.database, "--sort", "-wasted_core_hours"
    lines = racktel(*listed, "-n", "1000").stdout.splitlines()[1:]
    assert_sorted([line.split()[0] for line in lines], "-wasted_core_hours", RECORDS)


def test_every_control_keeps_the_rest_of_the_address(centre):
    terms = {"application": "x", "order": "-nodes", "min_wait": "1", "since": "30d", "q": "lat"}
    page = Fetched(centre, "?" + "&".join(map("=".join, terms.items())))
    assert page.ids == []
    page, _ = page.follow("Application: x"), terms.pop("application")
    page = page.submit(page["filters"], user="USER1", metric="runtime", min="1h")
    page = page.submit(page["filters"], metric="cpu_efficiency", max="60%")
    page = page.submit(page.all("form", role="search")[0], q="REND")
    terms |= {"user": "USER1", "min_runtime": "1h", "max_cpu_efficiency": "60%", "q": "REND"}
    assert page.query == terms
    wanted = [one for one in VISIBLE["user1"] if "render" in one.name and runtime(one) >= 3600]
    wanted = [
        one for one in wanted if one.cpu_seconds and one.cpu_seconds < 0.6 * one.cpus * runtime(one)
    ]
    assert sorted(page.ids) == sorted(one.id for one in wanted) != []
    assert "Run time: at least 1 h" in page["conditions"].text
    removed = [terms.keys() - page.follow(one).query.keys() for one in page["conditions"].all("a")]
    assert sorted(map(list, removed)) == sorted([key] for key in terms if key != "order")
    assert Fetched(centre, "?user=user1&q=user2").ids == []


def test_what_people_type_is_understood(centre):
    def ids(terms, visitor="admin"):
        return sorted(all_ids(Fetched(centre, f"?{terms}", visitor)))

    def those(test):
        return sorted(one.id for one in RECORDS if test(one))

    assert ids("q=12") == ["12_1", "12_10", "12_2"] and ids("q=13") == ["13+0", "13+1"]
    assert ids("q=21") == ["12_2"] and ids("q=12_1") == ["12_1"]
    assert ids("q=12", "user1") == those(lambda one: one.user == "user1" and "12" in one.name)
    assert ids("user=ann") == ["31"] and ids("user=ANN") == those(lambda j: j.user.lower() == "ann")
    assert ids("q=Physics+DEBUG") == those(lambda j: (j.account, j.queue) == ("physics", "debug"))
    assert ids("state=Out+of+memory") == those(lambda one: one.state == "OUT_OF_MEMORY")
    assert ids("state=out+of+time") == ids("state=timeout") != []
    for part in "%_", "GRÖß", "größe</B>", ODD_NAME:
        assert ids(f"name={quote(part)}") == ["30"], part
    assert Fetched(centre, "?q=30")["list"].rows()[0]["Name"].text == ODD_NAME
    assert ids("metric=nodes&min=9") == those(lambda one: one.nodes == 9)


@pytest.mark.parametrize(
    "name, text, value",
    [
        ("cpu_efficiency", "20 %", 20),
        ("runtime", "2H", 7200),
        ("runtime", "1 h 30 min", 5400),
        ("runtime", "2 days", 172800),
        ("runtime", "1-12:00:00", 129600),
        ("node_hours", "1,500", 1500),
        ("node_hours", "30m", 0.5),
        ("mem_hwm", "512 MiB", 0.5),
        ("mem_hwm", "4G", 4),
        ("avg_ethbw", "1GiB/s", 1024),
        ("avg_mdcwait", "2ms", 2000),
        ("nodes", "1,5", None),
        ("nodes", "2h", None),
        ("runtime", "inf", None),
    ],
)
def test_a_bound_takes_units(name, text, value):
    if value is None:
        with pytest.raises(ConfigError, match="not a number"):
            parse_value(name, text)
    else:
        assert parse_value(name, text) == pytest.approx(value)


def test_a_slip_is_named_and_costs_no_other_term(centre):
    page = Fetched(centre, "?user=user2&min_runtime=soon")
    assert page.status == 400 and "`soon` is not a number" in page["error"].text
    page = page.follow("Run time: at least soon")
    assert (page.status, page.query) == (200, {"user": "user2"})
    for terms in "min=3", "min_x=1", "since=soon", "page=0", "without=x", "q=a+b+c+d+e+f+g+h+i":
        assert Fetched(centre, f"?{terms}").status == 400, terms


@pytest.mark.parametrize("visitor, terms", [("admin", "min_cpu_efficiency=10%25"), ("leader", "")])
def test_histograms_cover_the_selection_and_each_bar_leads_to_its_jobs(centre, visitor, terms):
    records = [one for one in VISIBLE[visitor] if one.cpu_seconds or not terms]
    first = Fetched(centre, f"?{terms}", visitor)

    def bars_lead_to_their_jobs(page, id):
        bars = page[id].all("a")
        counts = [int(re.search(r"(\d+) jobs?$", bar.text)[1]) for bar in bars]
        found = [page.follow(bar) for bar in bars]
        assert [int(one.position.split()[-2]) for one in found] == counts, id
        return sum(counts), found[counts.index(max(counts))], max(counts)

    for figure in first["histograms"].all("figure"):
        total, tallest, count = bars_lead_to_their_jobs(first, figure.attributes["id"])
        assert total == len(records)
        if figure.attributes["id"] == "histogram-runtime":
            assert bars_lead_to_their_jobs(tallest, "histogram-runtime")[0] == count
    hours = sum(3600 <= runtime(one) < 7200 for one in records)
    assert f"1 h to under 2 h: {hours} jobs" in first["histogram-runtime"].text
    assert f"3 to 4 nodes: {sum(one.nodes in (3, 4) for one in records)} jobs" in first.text
    # Of the bars for 1, 2, 3 to 4, 5 to 8 and 9 to 16 nodes, the third begins at 40%.
    (middle,) = first["histogram-nodes"].all("text")
    assert (middle.text, middle.attributes["x"]) == ("3", "40.0%")


def test_paging_has_both_ends_and_a_position(centre):
    last = Fetched(centre, "jobs/?order=start").follow("Last")
    assert last.position == "151 to 168 of 168 jobs" and last.ids[-1] == "40"
    assert last.follow("Previous").position == "101 to 150 of 168 jobs"
    assert last.follow("First").query == {"order": "start"}
    assert Fetched(centre, "?page=9").follow("Last").query == {"page": "4"}


def test_a_running_job_that_only_accounting_knows_has_a_run_time(centre):
    (row,) = Fetched(centre, "?min_runtime=13h&min_node_hours=27&state=running")["list"].rows()
    assert (
        row["Run time"].text.startswith(("13 h", "14 h")) and row["Wasted core hours"].text == "–"
    )
    (job,) = Fetched(centre, "api/jobs?q=40").json["jobs"]
    assert 50_000 <= job["runtime"] <= time.time() - NOW + 50_000


def test_a_hosts_name_leads_to_it_however_it_is_spelt(centre):
    spellings = [
        ("C9.Example.org", "", DAY),
        ("c9", "Main", 0),
        ("c9", "main", DAY),
        ("c9", "", DAY),
    ]
    with centre.store.database.writing() as connection:  # as earlier releases left them
        connection.execute(
            hosts.insert().values([(n, c, time.time() - t) for n, c, t in spellings])
        )
    for path in "host/C9", "host/c9.example.ORG/", "?q=C9.example.org":
        page = Fetched(centre, path, "user1")
        assert page.all("h1")[0].text == "c9" and "Last reported" in page["reported"].text
        assert sorted(page.ids) == sorted(one.id for one in VISIBLE["user1"] if one.nodes == 9)
    overview = Fetched(centre, "api/overview").json
    assert ([host["name"] for host in overview["reporting"]], overview["silent"]) == (["c9"], [])
    assert Fetched(centre, "host/c10").status == 404


def test_a_leader_narrows_a_search_in_a_browser(centre, visit):
    page = visit(centre, "?since=2020-01&order=-node_hours", "leader")
    page.get_by_label("State").select_option(label="completed")
    page.get_by_label("Add a range").select_option("cpu_efficiency")
    page.get_by_label("At most").fill("20%")
    page.keyboard.press("Enter")
    page.wait_for_url("**max_cpu_efficiency=20%25*")
    page.get_by_role("link", name="1 node:").click()
    page.wait_for_url("**max_nodes=1*")
    look(page, "narrowed")
    wanted = [one for one in VISIBLE["leader"] if one.state == "COMPLETED" and one.nodes == 1]
    wanted = [one for one in wanted if one.cpu_seconds == 2 * runtime(one)]
    assert_sorted(page.locator("#list td:first-child").all_inner_texts(), "-node_hours", wanted)
    page.get_by_role("link", name="Remove State: completed").click()
    expect(page.locator("#conditions a")).to_have_count(3)


def test_signing_out_makes_the_browser_forget_the_password(site, chromium):
    with chromium.new_context() as context:
        page = context.new_page()
        page.goto(site.url.replace("//", f"//user1:{PASSWORD}@"))
        assert page.goto(site.url + "overview").status == 200
        page.get_by_role("link", name="Sign out").click()
        expect(page.locator("h1")).to_have_text("You are signed out")
        # The browser now asks for a password, and this presses Cancel.
        devtools = context.new_cdp_session(page)

        def answer(method, asked, **more):
            devtools.send(f"Fetch.{method}", {"requestId": asked["requestId"], **more})

        cancel = {"authChallengeResponse": {"response": "CancelAuth"}}
        devtools.on("Fetch.requestPaused", lambda asked: answer("continueRequest", asked))
        devtools.on("Fetch.authRequired", lambda asked: answer("continueWithAuth", asked, **cancel))
        devtools.send("Fetch.enable", {"handleAuthRequests": True})
        asking = "fetch('api/jobs', {signal: AbortSignal.timeout(30000)}).then(one => one.status)"
        assert page.evaluate(asking) == 401


def test_a_sites_own_way_out_is_linked(new_site):
    page = Fetched(new_site(sign_out_url="/oauth2/sign_out"), "job/none")
    assert page.all("a", href="/oauth2/sign_out")[0].text == "Sign out"
