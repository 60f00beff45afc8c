"""The portal as a site runs it: behind nginx, which signs visitors in, under a path prefix."""

import json
import os
import time

from playwright.sync_api import expect

from racktel.demo import jobs as simulated
from racktel.jobs.store import JobStore
from tests.support import eventually, free_port, program

PREFIX = "/hpc/jobs/"
# The demo's jobs are sim-user1's, sim-user2's and sim-user3's, all in the account `demo`.
# Those of tests.job_data are user1's.
VISITORS = "user1", "user2", "sim-user1", "sim-user2", "sim-user3", "leader", "admin"
LEADERS = {"demo": ["leader"], "physics": ["leader"]}
PASSWORD = "secret"


class Site:
    def __init__(self, processes, database, **settings):
        self.database, self.store = database, JobStore(database)
        self._processes, self._port, self._settings = processes, free_port(), settings
        self.start_portal()
        folder, port = processes.folder, free_port()
        (folder / "logins").write_text("".join(f"{v}:{{PLAIN}}{PASSWORD}\n" for v in VISITORS))
        kinds = "client_body proxy fastcgi uwsgi scgi".split()
        (folder / "nginx.conf").write_text(
            "daemon off; master_process off; pid pid; events {} http { access_log off;"
            + "".join(f"{kind}_temp_path {folder};" for kind in kinds)
            + f"server {{ listen 127.0.0.1:{port}; location {PREFIX} {{"
            + "auth_basic jobs; auth_basic_user_file logins; proxy_buffering off;"
            + "proxy_set_header X-Remote-User $remote_user;"
            + f"proxy_pass http://127.0.0.1:{self._port}/; }} }} }}"
        )
        nginx = program("nginx"), "-e", "stderr", "-p", folder, "-c", "nginx.conf"
        processes.start(*nginx, port=port)
        self.url = f"http://127.0.0.1:{port}{PREFIX}"

    def start_portal(self):
        portal = {
            "endpoint": f"127.0.0.1:{self._port}",
            "url": self.database,
            "user_header": "X-Remote-User",
            "administrators": ["admin"],
            "leaders": LEADERS,
        }
        config = {
            "receivers": {"nop": None},
            "exporters": {"nop": None},
            "extensions": {"portal": portal | self._settings},
            "service": {
                "extensions": ["portal"],
                "pipelines": {"logs": {"receivers": ["nop"], "exporters": ["nop"]}},
            },
        }
        state = {"RACKTEL_STATE_DIR": self._processes.folder, "RACKTEL_CONFIG_DIR": ""}
        self._portal = self._processes.racktel(json.dumps(config) + "\n", env=state)

    def stop_portal(self):
        self._portal.terminate()
        self._portal.wait(60)

    def add_demo_jobs(self):
        """7001 to 7007 of racktel.demo.jobs, up to now."""
        now = float(int(time.time()))
        cluster = simulated.Cluster(now)
        for minute in range(-45, 1):
            self.store.add_batch(cluster.sample(now + 60 * minute))
        self.store.settle()


def drawn(page, id):
    """A plot's drawing area, scrolled into view and drawn."""
    canvas = page.locator(f"#{id} .canvas")
    canvas.scroll_into_view_if_needed()
    expect(canvas.locator(".xtick").first).to_be_attached()
    return canvas


def followed(page, selector, text):
    """Lets the page's clock run until it shows that. It needs `clock=True`."""

    def shows():
        page.clock.fast_forward(6000)
        expect(page.locator(selector)).to_contain_text(text, timeout=400)
        return True

    eventually(shows)


def assert_fits(page):
    """Nothing reaches past the screen's edge, and no text is too small to read."""
    assert page.evaluate("document.documentElement.scrollWidth - innerWidth") <= 0, page.url
    sizes = page.evaluate(
        """[...document.querySelectorAll("body *")]
        .filter(one => [...one.childNodes].some(node => node.nodeValue?.trim()))
        .filter(one => one.checkVisibility())
        .map(one => parseFloat(getComputedStyle(one).fontSize) * (one.getScreenCTM?.()?.a ?? 1))"""
    )
    assert min(sizes) >= 11, page.url


def look(page, name):
    """With SCREENSHOTS set to a folder, it keeps a picture of the whole page there."""
    if folder := os.environ.get("SCREENSHOTS"):
        for id in page.locator("[data-plot]").evaluate_all("all => all.map(one => one.id)"):
            drawn(page, id)
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)
