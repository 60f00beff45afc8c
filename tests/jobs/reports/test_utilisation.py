"""The scheduler's state, from sinfo's and squeue's rows to a report's utilisation."""

import asyncio

import pytest

from racktel.jobs.ingest.live import Extractor
from racktel.jobs.model import JobFilter, Rights
from racktel.jobs.records import Capacity
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.receivers.slurm import SlurmSource
from racktel.testing import build, poll, value
from tests.jobs.reports.runs import at, figures, run

DAY = {"since": at("2026-03-01"), "until": at("2026-03-02")}


def readings(queue, first_hour, hours, cpus, gpus=0, cluster="C"):
    times = (
        DAY["since"] + 1800 * half for half in range(2 * first_hour, 2 * (first_hour + hours) + 1)
    )
    return [Capacity(cluster, queue, time, cpus, gpus) for time in times]


def test_queues_that_share_nodes_and_nodes_that_go_down(store):
    sent = [
        *readings("", 0, 12, 20, 4)[:-1],
        *readings("", 12, 12, 10, 4),
        *readings("q", 0, 24, 10),
    ]
    sent += readings("idle", 0, 24, 10)
    store.add_capacities(sent)
    store.add_capacities(sent[::-3])  # as after a retry
    store.add_records(
        [run(1, "2026-02-28T20:00", 22, gpus=1), run(2, "2026-03-01", 0, queue="a,b")]
    )
    names = "available_core_hours", "utilisation", "gpu_utilisation"
    assert figures(store, "day", *names, **DAY) == {"2026-03-01": [360, 0.5, 18 / 96]}
    assert figures(store, "queue", "utilisation", **DAY) == {"q": 0.75, "idle": 0, "a,b": None}
    assert figures(store, "cluster", "utilisation", queue="q", **DAY) == {"c": 0.75}
    assert store.report(JobFilter(**DAY), ["queue"]).total["utilisation"] == 0.5
    for by, some in (["user"], {}), (["day"], {"user": "user1"}), ([], {"rights": Rights("user1")}):
        assert "utilisation" not in store.report(JobFilter(**some), by).total


def test_none_is_given_for_a_time_or_a_cluster_that_was_not_seen(store):
    store.add_capacities([*readings("", 0, 6, 20), *readings("", 12, 36, 20)])
    store.add_records([run(1, "2026-03-01", 36, cluster="")])
    assert figures(store, "day", "utilisation") == {"2026-03-01": None, "2026-03-02": 0.25}
    assert "recorded for 90%" in store.report(by=["day"]).notes[-1]
    store.add_records([run(2, "2026-03-02", 1, cluster="other")])
    assert figures(store, "day", "utilisation")["2026-03-02"] is None


def test_a_day_whose_jobs_have_expired_is_not_called_idle(store):
    store.add_capacities(readings("", 0, 48, 20))
    store.add_records([run(1, "2026-03-01", 12), run(2, "2026-03-02", 12)])
    store.expire(at("2026-03-02"), 0)
    assert figures(store, "day", "utilisation", since=DAY["since"]) == {"2026-03-02": 0.25}


@pytest.fixture
def settings(tmp_path):
    """Stand-ins for what one machine's Slurm cannot show: GPUs, other clusters, odd nodes."""
    answers = {
        "sacct": "",
        "squeue": "CLUSTER: big\n~gpu~PENDING~20000~N/A~ReqNodeNotAvail, UnavailableNodes:g2~\n",
        "sinfo": "CLUSTER: big\n"
        "~g1~gpu~mixed-~4/60/0/64~gpu:a100:4(S:0,1),gpu:3g.20gb:2,shard:a100:8~Unknown~none~\n"
        "~g2~gpu~down*~0/0/64/64~gpu:4~1700000000~two\nlines~\n"
        "~g1~all~mixed-~4/60/0/64~gpu:a100:4(S:0,1),gpu:3g.20gb:2,shard:a100:8~Unknown~none~\n"
        "~~empty~n/a~0/0/0/0~~Unknown~none~\n",
    }
    for name, text in answers.items():
        (tmp_path / f"{name}.txt").write_text(text)
        (tmp_path / name).write_text(
            "#!/bin/sh\nfor word; do case $word in --format=*) m=${word#*=};; esac; done\n"
            '[ -z "$SQUEUE_USERS" ] && sed "s/~/${m%%>*}>/g" "$0.txt"\n'
        )
        (tmp_path / name).chmod(0o755)
    return {"sacct": str(tmp_path / "sacct"), "clusters": ["big"]}


def test_gpus_and_odd_rows(settings, monkeypatch):
    monkeypatch.setenv("SQUEUE_USERS", "me")
    found = poll(SlurmSource, settings)
    assert value(found, "slurm.cluster.nodes", state="mixed") == 1
    assert value(found, "slurm.cluster.gpus", state="unavailable") == 4
    assert value(found, "slurm.node.reason_time", node="g2", reason="two lines") == 1_700_000_000
    assert value(found, "slurm.queue.job_cpus", queue="gpu", state="pending") == 20000
    assert value(found, "slurm.queue.pending_jobs", reason="ReqNodeNotAvail") == 1
    sent = asyncio.run(build(SlurmSource, settings).poll_now()).encode()
    queued, _ = Extractor().relevant(Batch.decode(Signal.METRICS, sent))
    stored = {(c.cluster, c.queue, c.cpus, c.gpus) for c in Extractor().extract(queued).capacities}
    assert stored == {("big", q, 64, 6) for q in ("", "gpu", "all")} | {("big", "empty", 0, 0)}


def test_a_controller_that_is_down_costs_only_the_state(settings, tmp_path):
    (tmp_path / "sinfo").write_text("#!/bin/sh\necho no controller >&2; exit 1\n")
    source = build(SlurmSource, settings)
    asyncio.run(source.poll_now())
    errors = [poller.error for poller in source.pollers.values()]
    assert errors[0] == "" and "sinfo ended with status 1: no controller" in errors[1]
