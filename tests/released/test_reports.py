"""Totals over a release's job store, whose rows have no hours and no codes."""

from collections import Counter

import pytest

from racktel.jobs.model import JobFilter
from racktel.jobs.store import JobStore
from tests.released import RELEASES

pytestmark = pytest.mark.parametrize("release", RELEASES[:1], ids=lambda folder: folder.name)


def test_its_hours_are_unmeasured_until_it_is_reanalysed(old_store):
    url, released = old_store
    runs = [*released.values()]
    now = max(job["last_seen"] or 0 for job in runs if job["state"] == "RUNNING")
    hours = sum((job["cpus"] or 0) * (job["runtime"] or 0) / 3600 for job in runs)
    codes = Counter(
        code for job in runs for code in {one["code"] for one in job["findings"]} or [""]
    )
    assert hours and len(codes) > 1
    with JobStore(url) as store:
        for _ in "as it was left", "migrated":
            report = store.report(by=["finding", "month"], now=now)
            assert {row["finding"]: row["jobs"] for row in report.rows} == codes
            assert report.total["core_hours"] == pytest.approx(hours)
            assert report.total["unmeasured_core_hours"] == report.total["core_hours"]
            assert "reanalyse --outdated" in report.notes[-1]
            for code in filter(None, codes):
                assert store.search(JobFilter(finding=code)).total == codes[code]
            store.database.prepare()
        list(store.reanalyse(store.keys(outdated=True)))
        report = store.report(now=now)
    assert report.total["wasted_core_hours"] > 0
    assert not any("reanalyse" in note for note in report.notes)
