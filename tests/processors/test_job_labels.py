"""The `job_labels` processor, on a node and in the cluster tier."""

import time
from types import SimpleNamespace

import pytest

from racktel.exporters.prometheus import PrometheusExporter
from racktel.model.points import points
from racktel.processors.job_labels import JobLabelsProcessor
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


def tell(labels, job, time, start, end=None, **resource):
    values = {"job.info": 1, "job.start_time": start} | ({"job.end_time": end} if end else {})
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
