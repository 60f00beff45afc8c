"""One Chromium, and one site on each kind of database, for all tests of pages."""

import contextlib
import os

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.job_data import postgres
from tests.jobs.portal.centre import RECORDS
from tests.jobs.portal.site import PASSWORD, Site
from tests.support import Processes, program

_PATIENCE = 60_000 if os.environ.get("CI") else 20_000  # ms
_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="package")  # no wider: Playwright's loop would be in the way of async tests
def chromium():
    expect.set_options(timeout=_PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=_FLAGS)
        yield browser
        browser.close()


@pytest.fixture(scope="package")
def new_site(tmp_path_factory):
    """From "sqlite" or "postgres", and any of the portal's settings, to an empty Site."""
    with contextlib.ExitStack() as stack:
        servers = []

        def new_site(kind="sqlite", **settings):
            processes = Processes(tmp_path_factory.mktemp("site"))
            if kind == "postgres" and not servers:
                servers.append(stack.enter_context(postgres()))
            stack.callback(processes.stop_all)
            database = servers[0]() if kind == "postgres" else str(processes.folder / "jobs.db")
            site = Site(processes, database, **settings)
            stack.callback(site.store.close)
            return site

        yield new_site


@pytest.fixture(scope="package")
def demo_site(new_site):
    """From a kind of database to the shared site. Jobs that a test adds need ids of their own."""
    sites = {}

    def demo_site(kind):
        if kind not in sites:
            sites[kind] = new_site(kind)
            sites[kind].add_demo_jobs()
        return sites[kind]

    return demo_site


@pytest.fixture
def site(demo_site):
    return demo_site("sqlite")


@pytest.fixture(params=["sqlite", "postgres"])
def either_site(demo_site, request):
    return demo_site(request.param)


@pytest.fixture
def visit(chromium):
    """Opens a page. The test fails on a script's error, a refusal by the page's security policy,
    or a request that leaves the site's prefix.
    """
    contexts, faults = [], []

    def visit(site, path="", visitor="admin", width=1200, dark=False, clock=False, **options):
        context = chromium.new_context(
            base_url=site.url,
            http_credentials={"username": visitor, "password": PASSWORD},
            viewport={"width": width, "height": 900},
            color_scheme="dark" if dark else "light",
            timezone_id="Asia/Kolkata",  # which must change nothing
            **options,
        )
        contexts.append(context)
        context.set_default_timeout(_PATIENCE)
        page = context.new_page()
        if clock:
            page.clock.install()

        def heard(message):
            if message.type in ("error", "warning") and "Failed to load" not in message.text:
                faults.append(message.text)

        def asked(request):
            if not request.url.startswith((site.url, "data:")):
                faults.append(request.url)

        page.on("console", heard)
        page.on("request", asked)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.goto(site.url + path)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture(scope="package", params=["sqlite", "postgres"])
def centre(new_site, request):
    """A site with the jobs of centre.py, to which tests add none."""
    site = new_site(request.param)
    site.store.add_records(RECORDS)
    return site
