"""The one plot, in Chromium: what it draws, and what it says under the cursor."""

import base64
import csv
import io
import time

import numpy as np
import pytest
from matplotlib.image import imread
from playwright.sync_api import expect

from racktel.jobs.catalog import SIGNALS
from racktel.jobs.events.kinds import event_of
from racktel.jobs.model import Timeline
from racktel.jobs.portal import assets, formats, plots, render
from racktel.jobs.portal.crowd import crowd_of
from racktel.jobs.portal.plots import Plot, PlotMark
from racktel.jobs.portal.views import View
from racktel.jobs.storage import rows, schema
from tests.job_data import GIB, START, record, reports, stored, working
from tests.jobs.portal.site import assert_fits, drawn, look


def graph(page, id, expression):
    return page.evaluate(f"(graph => {expression})(document.querySelector('#{id} .graph'))")


def place(page, id, across, down=0.5):
    """On the screen, from shares of the area of its lines."""
    box = page.locator(f"#{id} .nsewdrag").first.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def clock_time(seconds):
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds))


def test_cursor_zoom_limits_marks_gaps_and_csv(either_site, visit):
    store, moments = either_site.store, range(0, 3001, 30)
    more = {"job.memory.usage": 3 * GIB, "job.memory.limit": 8 * GIB}
    more |= {("job.gpu.utilization", ("gpu", "0")): 0.9, ("job.gpu.utilization", ("gpu", "1")): 0}
    holed = [at for at in moments if not 900 < at < 1500]
    batches = reports("9001", "p1", moments, working(15, 16, more=lambda _: more), end=3000)
    batches += reports("9001", "p2", holed, working(12, 16, more=lambda _: more), end=3000)
    store.add_events([event_of("disk_timeout", START + 2400, "p2", "disk:sda")])
    stored(store, batches, "9001")
    page = visit(either_site, "job/9001")
    drawn(page, "gpu"), drawn(page, "memory"), drawn(page, "cpu")
    look(page, "two-nodes")
    gpus = page.locator("#gpu .legend .line")
    expect(gpus).to_have_text(["p1 GPU 0", "p1 GPU 1", "p2 GPU 0", "p2 GPU 1"])
    expect(page.locator("#gpu .scatterlayer .trace")).to_have_count(4)
    assert graph(page, "cpu", "graph.layout.shapes.find(one => one.name == 'limit').y0") == 16
    marked = graph(page, "cpu", "graph.layout.shapes.map(one => `${one.x0}`.slice(0, 19))")
    assert {clock_time(START + 2400), clock_time(START + 900)} <= set(marked)  # event, finding
    assert page.locator("#cpu .trace").nth(1).locator(".js-line").count() == 2

    readout = page.locator("#cpu .readout")
    drawn(page, "cpu")
    page.mouse.move(*place(page, "cpu", 0.195, 0.3))
    expect(readout.locator(".chosen")).to_have_text("p212 cores")
    expect(readout).to_contain_text(clock_time(START + 600))
    expect(page.locator("#memory .readout")).to_have_text("p23 GiB")
    page.mouse.move(*place(page, "cpu", 0.4))
    expect(readout).to_contain_text("p2no reading")
    page.mouse.move(*place(page, "cpu", 0.8))
    expect(readout).to_contain_text("p2: A disk did not answer in time")
    expect(page.locator("#events")).to_contain_text("p2 disk sda")

    whole = graph(page, "cpu", "graph.layout.xaxis.range")
    page.mouse.down()
    page.mouse.move(*place(page, "cpu", 0.5), steps=3)
    page.mouse.up()
    is_whole = "at => document.querySelector('#memory .graph').layout.xaxis.range[0] == at"
    page.wait_for_function(f"at => !({is_whole})(at)", arg=whole[0])
    since, until = graph(page, "memory", "graph.layout.xaxis.range")
    assert clock_time(START + 1480) < since < clock_time(START + 1520)
    assert clock_time(START + 2380) < until < clock_time(START + 2420)
    page.get_by_role("button", name="Reset").click()
    page.wait_for_function(is_whole, arg=whole[0])
    page.get_by_role("button", name="Zoom in").click()
    page.wait_for_function(f"at => !({is_whole})(at)", arg=whole[0])
    drawn(page, "cpu")
    page.mouse.dblclick(*place(page, "cpu", 0.5))
    page.wait_for_function(is_whole, arg=whole[0])

    page.locator("#cpu .canvas").focus()
    for key in "Home", "ArrowRight", "ArrowUp", "ArrowDown":
        page.keyboard.press(key)
    expect(readout).to_have_text(f"{clock_time(START + 60)}p212 coresp115 cores")

    with page.expect_download() as download:
        page.get_by_role("link", name="CPU in use as CSV").click()
    assert download.value.suggested_filename == "job-9001-cpu.csv"
    head, *table = csv.reader(io.StringIO(download.value.path().read_text()))
    assert head == ["time", "p1 (cores)", "p2 (cores)"] and len(table) == 100
    assert table[0] == [clock_time(START + 30).replace(" ", "T") + "Z", "15.0", "12.0"]
    assert [row[2] for row in table].count("") == 20


def test_the_one_bad_node_among_4000_is_visible_and_named(site, visit):
    hosts = tuple(f"big{number:04}" for number in range(4000))
    site.store.add_records([record("9002", end=3000, nodelist="big[0000-3999]", cpus=256_000)])
    # Half of the time lies in one interval, in which no node reported.
    times = START + np.array([*range(30, 751, 30), *range(2250, 3001, 30)], float)
    values = np.random.default_rng(1).normal(60, 1, (4000, len(times))).astype(np.float32)
    values[2718, 30:], values[:, 25] = 5, np.nan
    data = rows.pack_timeline(Timeline(SIGNALS["cpu"], hosts, START, times, values))
    with site.store.database.writing() as connection:  # its analysis would take many seconds
        row = {"job": site.store.job("9002").key, "signal": "cpu", "data": data}
        connection.execute(schema.timelines.insert(), row)
    page = visit(site, "job/9002", width=360, dark=True)
    drawn(page, "cpu")
    look(page, "4000-nodes")
    assert_fits(page)
    expect(page.locator("#cpu .legend .line a")).to_have_text(["big2718"])
    expect(page.locator("#cpu .y2tick text").first).to_have_text("big2718")
    expect(page.locator("#cpu .scale")).to_contain_text("0 cores")

    image = page.locator("#cpu .hm image")
    pixels = imread(io.BytesIO(base64.b64decode(image.get_attribute("href").split(",")[1])))
    early, gap, late = (pixels[:, int(share * pixels.shape[1])] for share in (0.1, 0.5, 0.9))
    assert not gap[:, 3].any() and early[:, 3].mean() > 0.9
    assert (np.abs(late - early)[:, :3].max(axis=1) > 0.25).sum() >= 12  # rows of pixels
    assert pixels[..., :3].mean(axis=2).max() < 0.8  # nothing white in the dark
    box = image.bounding_box()
    page.mouse.move(box["x"] + 0.9 * box["width"], box["y"] + 6)
    expect(page.locator("#cpu .readout .chosen")).to_have_text("big27185 cores")
    page.mouse.move(box["x"] + 0.9 * box["width"], box["y"] + box["height"] - 2)
    expect(page.locator("#cpu .readout")).to_contain_text("to big3999")
    assert page.request.get("job/9002?csv=cpu").text().split("\n")[0].count(",") == 4000


@pytest.mark.parametrize(
    "fault, named",
    [
        (lambda row: row, []),
        (lambda row: 0.85 * row, [77]),
        (lambda row: np.where(np.arange(128) == 60, 0, row), [77]),
        (lambda row: np.where(np.arange(128) > 100, np.nan, row), [77]),
    ],
    ids=["none", "slow", "one dip", "falls silent"],
)
def test_who_stands_out(fault, named):
    values = np.random.default_rng(2).normal(60, 1, (4000, 128))
    values[77] = fault(values[77])
    assert crowd_of([f"n{number}" for number in range(4000)], values, []).named == named


@pytest.mark.parametrize("hosts, times", [(1, 1), (17, 1), (4000, 3)])
@pytest.mark.parametrize("value", [0, np.nan, np.inf, 3e38, 1e-40])
def test_odd_values_give_no_warning_and_no_false_outlier(hosts, times, value, recwarn):
    values = np.full((hosts, times), value, np.float32)
    plot = Plot("p", "P", "", [*map(str, range(hosts))], values, np.arange(times) + 1.0, 0.0)
    assert len(plots.drawing(plot).lines) == (hosts == 1)
    assert plots.as_csv(plot).count(b"\n") == times + 1 and not recwarn.list


def test_trends_lanes_and_numbers(site, visit):
    hostile = "<a href='x'>=b</a>"
    hours = np.array([[1200, np.nan, 900], [300, np.nan, 40]])
    periods, links = ["2026-02", "2026-03", "2026-04"], ["overview", "", ""]
    trend = Plot("use", "Use", "h", ["Used", hostile], hours, periods=periods, period_links=links)
    spans = [
        PlotMark(START, START + 2000, hostile, "active"),
        PlotMark(START + 1000, START + 3000, "second", "critical", "job/none"),
    ]
    marks = [PlotMark(START + 500, START + 500, "Fan")]
    marks += [PlotMark(START + 600, START + 900, f"n{n}: lost", "warning") for n in range(50)]
    lanes = Plot("time", "Time", spans=spans, marks=marks)
    template = render._environment.from_string(
        "{% extends 'base.html' %}{% import 'parts.html' as parts with context %}"
        "{% block main %}{{ parts.figures(plots) }}{% endblock %}"
    )
    body = render.html(View(template, {}, plots=[trend, lanes]), "./", {}, "")
    page = visit(site, "job/none")
    headers = {"Content-Type": "text/html", "Content-Security-Policy": assets.POLICY}
    page.route("**/made-up", lambda route: route.fulfill(body=body, headers=headers))
    page.goto("made-up")
    drawn(page, "use"), drawn(page, "time")
    look(page, "trend-and-lanes")
    expect(page.locator("#time .bartext")).to_have_text([hostile, "second"])
    fills = graph(page, "time", "graph.layout.shapes.flatMap(one => one.fillcolor ?? [])")
    assert len(fills) == 50 and sum(float(fill[:-1].split(",")[3]) for fill in fills) < 0.3
    assert_fits(page)
    page.mouse.move(*place(page, "use", 0.15, 0.9))
    expect(page.locator("#use .readout")).to_contain_text("Used1,200 h")
    expect(page.locator("#use .readout")).to_contain_text(f"{hostile}300 h")

    cases = [
        [value, unit]
        for value in (0, 0.0004, 0.0123, 0.7, 1, 12.34, 99.96, 1023, 1536, 123_456_789, -5)
        for unit in {"", "B", *(signal.unit for signal in SIGNALS.values())}
    ]
    script = "async ([url, all]) => { const { amount } = await import(url);"
    script += "return all.map(one => amount(...one)) }"
    written = page.evaluate(script, [site.url + assets.link("plots.js"), cases])
    assert written == [formats.amount(*case) for case in cases]

    page.mouse.click(*place(page, "time", 0.9, 0.75))
    page.wait_for_url("**/job/none")
