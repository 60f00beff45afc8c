"""Whose totals of deltas are kept, as a real Prometheus shows. The senders are simulated."""

import itertools
import json
import time
from types import SimpleNamespace

import pytest

from racktel.component.headroom import MIB
from racktel.formats.prometheus import kept_totals
from racktel.model.batch import Batch
from tests.component.test_passing_names import job_begins, labels, memory, nodes_own  # noqa: F401
from tests.exporters.test_remote_write import exporters  # noqa: F401
from tests.exporters.test_remote_write_faults import NOW, SECOND
from tests.exporters.test_remote_write_repeats import front  # noqa: F401
from tests.otlp_data import counter, metrics, point
from tests.support import fetch

# ruff: noqa: F811

NEIGHBOURS = {
    "job": ("work", {"host.name": "n1", "job.id": "8"}),
    "other_node": ("work", {"host.name": "n2", "service.name": "backup"}),
    "other_program": ("other_work", {"host.name": "n1", "service.name": "backup"}),
    "other_user": ("work", {"host.name": "n1", "service.name": "twin"}),
}


def ten_more(who, metric, resource, turn):
    at = NOW + turn * SECOND
    sums = counter(metric, point(10, at, at - SECOND, who=who), delta=True)
    batch, user = metrics(sums, resource=resource), 1001 if who == "other_user" else 1000
    return batch.with_parts((whose.sent_by(user), chunk) for whose, chunk in batch.parts)


@pytest.mark.parametrize("silence", [100, 3600])
@pytest.mark.parametrize("reports", [1, 2], ids=["passing", "lasting"])
@pytest.mark.parametrize("invented", ["host.name", "job.id"])
async def test_a_flood_of_names_resets_no_slow_neighbours_total(
    front, memory, labels, monkeypatch, invented, reports, silence
):
    clock = SimpleNamespace(now=time.monotonic(), monotonic=lambda: clock.now)
    monkeypatch.setattr(kept_totals, "time", clock)
    monkeypatch.setattr(kept_totals, "_CAPACITY", 2 * MIB)
    for batch in nodes_own("n1"), nodes_own("n2"), job_begins("n1", "8"):
        labels.process(batch)
    exporter, numbers = front.exporter(), itertools.count()
    for turn in 0, 10, 20:
        await exporter.send(
            Batch.join([ten_more(who, *one, turn) for who, one in NEIGHBOURS.items()])
        )
        names = [{"host.name": "n1", invented: f"bad{next(numbers)}"} for _ in range(700)]
        for again in range(reports):
            await exporter.send(Batch.join([ten_more("bad", "work", one, again) for one in names]))
            clock.now += 61
        clock.now += silence
    page = json.loads(
        fetch(f'{front.base}/api/v1/query?query=last_over_time({{who=~"job|other.*"}}[1d])')
    )
    totals = {one["metric"]["who"]: one["value"][1] for one in page["data"]["result"]}
    assert totals == dict.fromkeys(NEIGHBOURS, "30")
    culprit = "uid 1000 on n1 has" if invented == "job.id" else "uid 1000 has"
    assert culprit in exporter.stats.last_error and "`/work`" in exporter.stats.last_error
