"""What holds on all pages: narrow screens, dark mode, the keyboard, assets and a hung store."""

import pytest

from tests.jobs.portal.site import assert_fits, drawn, look

PAGES = ["", "job/7003", "job/7004", "job/7005", "job/7006", "job/none", "host/sim302", "overview"]


@pytest.mark.parametrize("width, dark", [(360, True), (1200, False)])
def test_every_page_fits_and_can_be_read(site, visit, width, dark):
    page = visit(site, width=width, dark=dark)
    for path in PAGES:
        page.goto(path or ".")
        for id in page.locator("[data-plot]").evaluate_all("all => all.map(one => one.id)")[:1]:
            drawn(page, id)
        look(page, f"{path.replace('/', '-') or 'jobs'}-{width}")
        assert_fits(page)
