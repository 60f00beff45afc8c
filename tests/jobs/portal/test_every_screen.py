"""What holds on all pages: narrow screens, dark mode, the keyboard, assets and a hung store."""

import contextlib
import socket
import subprocess
import sys
import time
from importlib import resources

import pytest
import sqlalchemy as sa
from playwright.sync_api import expect

from racktel.jobs.portal import assets
from racktel.jobs.storage.database import StoreError
from racktel.jobs.store import JobStore
from tests.job_data import record
from tests.jobs.portal.site import Site, assert_fits, drawn, followed, look

PAGES = ["", "job/7003", "job/7005", "job/none", "host/sim302", "overview"]
PAGES += ["report", "nodes", "storage", "user/sim-user3", "?q=mesh&min_runtime=1m"]
# WCAG's ratio for each text, against the first background behind it.
LEAST_CONTRAST = """() => {
  const parts = colour => colour.match(/[\\d.]+/g).map(Number);
  const linear = part => part <= 10 ? part / 3294 : ((part / 255 + 0.055) / 1.055) ** 2.4;
  const light = ([r, g, b]) => 0.05 + 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
  const behind = one => {
    const own = parts(getComputedStyle(one).backgroundColor);
    return own[3] === 0 ? behind(one.parentElement) : own;
  };
  return [...document.querySelectorAll("body *")]
    .filter(one => [...one.childNodes].some(node => node.nodeValue?.trim()))
    .filter(one => one.checkVisibility())
    .map(one => {
      const ink = getComputedStyle(one)[one instanceof SVGElement ? "fill" : "color"];
      const ratio = light(parts(ink)) / light(behind(one));
      return [Math.max(ratio, 1 / ratio), one.textContent];
    }).sort((one, other) => one[0] - other[0])[0];
}"""


@pytest.mark.parametrize("width, dark", [(360, True), (1200, False)])
def test_every_page_fits_and_can_be_read(site, visit, width, dark):
    page = visit(site, width=width, dark=dark)
    for path in PAGES:
        page.goto(path or ".")
        for id in page.locator("[data-plot]").evaluate_all("all => all.map(one => one.id)")[:1]:
            drawn(page, id)
        look(page, f"{path.replace('/', '-') or 'jobs'}-{width}")
        assert_fits(page)
        contrast, text = page.evaluate(LEAST_CONTRAST)
        assert contrast >= 4.5, (path, text)


def test_a_user_finds_a_job_and_reads_what_is_wrong_by_keyboard(site, visit):
    page = visit(site, visitor="sim-user3")

    def tab_to(target):
        for _ in range(80):
            page.keyboard.press("Tab")
            if target.evaluate("one => one === document.activeElement"):
                assert target.evaluate("one => getComputedStyle(one).outlineStyle") != "none"
                return
        pytest.fail(f"Tab never reaches {target}")

    tab_to(page.get_by_role("searchbox"))
    page.keyboard.type("mesh-refine\n")
    page.wait_for_url("**/?q=*")
    tab_to(page.get_by_role("link", name="7003"))
    page.keyboard.press("Enter")
    expect(page.locator("#findings")).to_contain_text("Memory grew steadily")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_be_focused()
    tab_to(page.locator("#memory .canvas"))
    drawn(page, "memory")
    page.keyboard.press("End")
    expect(page.locator("#memory .readout .reading .value")).to_have_count(6)
    tab_to(page.locator("#memory").get_by_role("link", name="sim302"))
    page.keyboard.press("Enter")
    page.wait_for_url("**/host/sim302")


def test_the_plot_library_is_the_installed_one_compressed_and_kept_by_browsers(site, visit):
    page = visit(site, "job/none")
    installed = resources.files("plotly").joinpath("package_data/plotly.min.js").read_bytes()
    assert not page.evaluate("'Plotly' in window")
    reply = page.request.get(assets.link(assets.LIBRARY))
    assert reply.body() == installed and int(reply.headers["content-length"]) < len(installed) / 3
    assert "immutable" in reply.headers["cache-control"]
    unchanged = {"If-None-Match": reply.headers["etag"]}
    again = page.request.get(f"static/{assets.LIBRARY}?v=older", headers=unchanged)
    assert (again.status, again.headers["cache-control"]) == (304, "no-cache")
    assert page.request.get("static/views.py").status == 404
    headers = page.request.get("job/7003").headers
    assert (
        headers["content-encoding"] == "gzip" and "unsafe" not in headers["content-security-policy"]
    )


def test_plotlys_python_is_never_loaded():
    code = "import racktel.extensions.portal.extension, racktel.jobs.portal.assets as a, sys;"
    code += "a.asset(a.LIBRARY); sys.exit('plotly' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_locked_store_gives_a_clear_page_which_mends_itself(new_site, visit):
    site = new_site("postgres", store_timeout="1s")
    site.store.add_records([record("1")])
    with site.store.database.writing() as connection:
        connection.exec_driver_sql("LOCK TABLE jobs")
        page = visit(site, "job/1", clock=True)
        expect(page.locator("#error")).to_have_text("The job store gave no answer within 1 s.")
        look(page, "hung")
    followed(page, "h1", "Job 1")


def test_a_store_that_holds_every_worker_for_good_still_gives_an_answer(processes, visit):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://u@127.0.0.1:{silent.getsockname()[1]}/x?connect_timeout=3600"
        page = visit(Site(processes, url, store_timeout="0.2s"))
        for _ in range(3):
            reply = page.request.get("api/jobs")
            assert reply.status == 503 and "no answer" in reply.json()["error"]
        expect(page.locator("#error")).to_contain_text("no answer")


def test_a_read_past_its_deadline_is_stopped(either_site):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT count(*) FROM n"
    with contextlib.closing(JobStore(either_site.database)) as store:
        with pytest.raises(StoreError), store.database.reading_until(time.monotonic() + 0.05):
            with store.database.reading() as connection:
                connection.execute(sa.text(endless))
        assert store.job("7001")
