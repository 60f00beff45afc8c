"""The `job_labels` processor, on a node and in the cluster tier."""

import time
from types import SimpleNamespace

import pytest

from racktel.exporters.prometheus import PrometheusExporter
from racktel.jobs.identity import Origin, jobs_sharing, origin_of
from racktel.model.points import points
from racktel.processors.job_labels import JobLabelsProcessor
from racktel.processors.rollup.processor import RollupProcessor
from racktel.testing import build
from tests.otlp_data import gauge, metrics, point
from tests.support import parse_exposition, sample

SECOND = 10**9


@pytest.fixture
def on_node(monkeypatch):
    monkeypatch.setenv("RACKTEL_HOST", "n1.site.example")
    labels, source = build(JobLabelsProcessor), SimpleNamespace(local_jobs=frozenset({"7"}))
    labels.context.components = [source]
    labels.validate()
    return labels, source


def through(labels, resource, time=1):
    """(job, shared, value) for each point that comes out."""
    batch = labels.process(metrics(gauge("x", point(5, time * SECOND)), resource=resource))
    return [
        (p.resource.get("job.id"), p.resource.get("job.shared"), p.value) for p in points(batch)
    ]


def tell(labels, job, time, start, end=None, share=None, **resource):
    values = {"job.info": 1, "job.start_time": start} | ({"job.end_time": end} if end else {})
    values |= {} if share is None else {"job.node.share": share}
    gauges = [gauge(name, point(value, time * SECOND)) for name, value in values.items()]
    resource = {"host.name": "n1.site.example", "job.id": job} | resource
    batch = metrics(*gauges, resource=resource, scope={"name": "racktel.jobs"})
    assert labels.process(batch).encode() == batch.encode()


@pytest.mark.parametrize(
    ("resource", "alone", "shared"),
    [
        ({"host.name": "n1"}, "7", (None, True)),
        ({"service.name": "app", "process.pid": 9}, "7", (None, None)),
        ({"job.id": "dfuse", "process.pid": 9}, "7", ("dfuse", True)),
        ({"job.id": "ior", "daos.job.id": "n1-9", "process.pid": 9}, "7", ("ior", None)),
        ({"job.id": "6", "daos.job.id": "n1-9", "process.pid": 9}, "6", ("6", None)),
        ({"job.id": "my-run", "process.pid": 9}, "my-run", ("my-run", None)),
        ({"host.name": "n2"}, None, (None, None)),
        ({"host.name": "n1.other.example"}, None, (None, None)),
    ],
)
def test_what_gets_the_label(on_node, resource, alone, shared):
    labels, source = on_node
    assert through(labels, resource) == [(alone, None, 5)]
    source.local_jobs = frozenset({"7", "8"})
    assert through(labels, resource, 2)[-1] == (*shared, 5)


def test_series_under_the_old_label_end_just_before_the_new_begin(on_node):
    labels, source = on_node
    through(labels, {})
    source.local_jobs = frozenset({"8"})
    old, new = points(labels.process(metrics(gauge("x", point(5, 2 * SECOND)))))
    assert (old.resource["job.id"], old.value, new.resource["job.id"]) == ("7", None, "8")
    assert SECOND < old.time_ns < new.time_ns
    source.local_jobs = frozenset()
    assert through(labels, {}, 3) == [("8", None, None), (None, None, 5)]
    source.local_jobs = frozenset({"1", "2"})
    assert through(labels, {}, 4) == [(None, None, None), (None, True, 5)]


def test_a_bmc_polled_elsewhere_joins_its_hosts_job():
    labels = build(JobLabelsProcessor)
    bmc = {"host.name": "N1", "service.instance.id": "admin/redfish/bmc1", "cluster.name": "a"}
    assert through(labels, bmc, 90) == [(None, None, 5)]
    tell(labels, "7", 101, start=100)
    tell(labels, "9", 101, start=100, **{"cluster.name": "b"})
    assert through(labels, bmc, 110) == [(None, None, None), ("7", None, 5)]
    assert through(labels, bmc, 95) == [(None, None, 5)], "late, and from before the job"
    own = {"host.name": "n1.site.example", "service.instance.id": "n1.site.example/host"}
    assert through(labels, own, 110) == [(None, None, 5)]
    tell(labels, "8", 120, start=120)
    assert through(labels, bmc, 125) == [("7", None, None), (None, True, 5)]
    tell(labels, "7", 131, start=100, end=130)
    tell(labels, "7", 110, start=100)  # a retry of an old report
    assert through(labels, bmc, 135)[-1] == ("8", None, 5)


def test_a_silent_hosts_job_is_forgotten():
    labels = build(JobLabelsProcessor, {"expiration": "1ns"})
    tell(labels, "7", 101, start=100)
    assert through(labels, {"host.name": "n1"}, 110) == [(None, None, 5)]


def test_prometheus_serves_only_the_present_labels(on_node):
    labels, source = on_node
    exporter = build(PrometheusExporter, {"endpoint": "127.0.0.1:0"})
    resource = {"host.name": "n1", "service.instance.id": "n1/host"}
    pages = []
    for second, jobs in enumerate(["7", "78", "", "9"], 1):
        source.local_jobs = frozenset(jobs)
        batch = metrics(gauge("x", point(5, second * SECOND)), resource=resource)
        exporter.consume(labels.process(batch))
        pages.append(b"".join(exporter.store.render(time.monotonic(), False)).decode())
        assert sample(parse_exposition(pages[-1]), "x") == 5
    assert ['jobid="7"' in page for page in pages] == [True, False, False, False]


def test_series_that_come_in_other_batches_end_too(on_node):
    labels, source = on_node
    labels.process(metrics(gauge("slow", point(1, SECOND)), gauge("x", point(1, SECOND))))
    through(labels, {}, 2)
    source.local_jobs = frozenset({"8"})
    found = points(labels.process(metrics(gauge("x", point(5, 3 * SECOND)))))
    assert sorted((p.resource["job.id"], p.metric.name, p.value) for p in found) == [
        ("7", "slow", None),
        ("7", "x", None),
        ("8", "x", 5),
    ]


def test_a_shared_nodes_readings_name_its_jobs_but_prometheus_is_not_told(on_node):
    labels, source = on_node
    exporter = build(PrometheusExporter, {"endpoint": "127.0.0.1:0"})
    for second, jobs in enumerate(["78", "789"], 1):
        source.local_jobs = frozenset(jobs)
        batch = labels.process(metrics(gauge("x", point(5, second * SECOND))))
        assert jobs_sharing(batch.parts[-1][0].attributes) == tuple(jobs)
        exporter.consume(batch)
    page = b"".join(exporter.store.render(time.monotonic(), False)).decode()
    assert sample(parse_exposition(page), "x") == 5 and page.count("target_info{") == 1


def test_a_suspended_job_leaves_the_bmc_to_its_neighbour():
    labels = build(JobLabelsProcessor)
    tell(labels, "7", 101, start=100, share=0)
    tell(labels, "8", 101, start=100, share=1)
    assert through(labels, {"host.name": "n1"}, 110) == [("8", None, 5)]


@pytest.mark.parametrize("jobs", ["", "78"])
def test_a_daos_client_outside_any_job_is_no_job_after_a_rollup_either(on_node, jobs):
    labels, source = on_node
    source.local_jobs = frozenset(jobs)
    client = {"job.id": "python", "daos.job.id": "n1-9", "process.pid": 9}
    batch = labels.process(metrics(gauge("x", point(5, SECOND)), resource=client))
    [(resource, _)] = build(RollupProcessor, {"scopes": ["*"]}).process(batch).parts
    assert "process.pid" not in resource.attributes
    assert origin_of(resource.attributes) is Origin.COMMAND
