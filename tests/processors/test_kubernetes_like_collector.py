"""`k8s_attributes` on a simulated API, beside the Go Collector and on its own."""

import asyncio
import copy
from pathlib import Path
from typing import get_args

import pytest

from racktel.api import Batch, ConfigError, RacktelError, Signal
from racktel.processors.kubernetes.processor import KubernetesProcessor
from racktel.processors.kubernetes.settings import MetadataName
from racktel.testing import build
from tests import otlp_data as data
from tests.collector import collecting, expected, items, post
from tests.standins.kubernetes_api import KubernetesApi
from tests.support import free_port

MADE = "2026-03-01T10:00:00Z"  # minute 29539320
DIGEST = "sha256:" + "ab" * 32


def thing(name, owner="", **meta):
    kind, _, parent = owner.partition("/")
    owners = [{"apiVersion": "v1", "kind": kind, "name": parent, "uid": f"uid-{parent}"}]
    owners[0]["controller"] = True
    own = {"name": name, "uid": f"uid-{name}", "namespace": "hpc", "creationTimestamp": MADE}
    return {"metadata": own | ({"ownerReferences": owners} if owner else {}) | meta}


def pod(name, address, owner="", images=("reg:5000/app:1.2",), started=MADE, spec=None, **meta):
    containers = [{"name": f"c{n}", "image": image} for n, image in enumerate(images)]
    running = {"restartCount": 2, "imageID": f"reg:5000/app@{DIGEST}"}
    statuses = [
        one | running | {"containerID": f"containerd://{name}-{one['name']}"} for one in containers
    ]
    return "pods", thing(name, owner, **meta) | {
        "spec": {"nodeName": "n1", "hostname": "h", "containers": containers, **(spec or {})},
        "status": {"podIP": address, "startTime": started, "containerStatuses": statuses},
    }


NOTES = {"resource.opentelemetry.io/service.name": "named", "team": "io", "other": "x"}
OBJECTS = [
    pod(
        "web-5d-a",
        "127.0.0.1",
        "ReplicaSet/web-5d",
        labels={"pod-template-hash": "5d", "tier": "t"},
    ),
    pod("db-0", "10.0.0.2", "StatefulSet/db", ("db", f"side:2@{DIGEST}"), annotations=NOTES),
    pod("tidy-x", "10.0.0.3", "Job/tidy-29539319", labels={"app.kubernetes.io/version": "9"}),
    pod(
        "agent-x",
        "10.0.0.4",
        "DaemonSet/agent",
        spec={"hostNetwork": True},
        labels={"app.kubernetes.io/name": "a"},
    ),
    pod("old", "10.0.0.2", started="2026-01-01T00:00:00Z"),
    pod("jaeger-agent-1", "10.0.0.5"),
    ("replicasets", thing("web-5d", "Deployment/web")),
    ("deployments", thing("web", labels={"release": "r"})),
    ("jobs", thing("tidy-29539319", "CronJob/tidy")),
    ("namespaces", thing("hpc", namespace="", labels={"cost": "c"})),
    ("namespaces", thing("kube-system", namespace="")),
    ("nodes", thing("n1", namespace="", labels={"rack": "r7"})),
]
SENDERS = [
    {},
    {"k8s.pod.ip": "10.0.0.2", "k8s.container.name": "c1", "k8s.node.name": ""},
    {"k8s.pod.ip": "10.0.0.2", "container.id": "db-0-c0"},
    {"k8s.pod.ip": "10.0.0.2"},
    {"k8s.pod.ip": "10.0.0.3", "k8s.container.restart_count": "1", "k8s.pod.name": "claimed"},
    {"k8s.pod.ip": "10.0.0.5"},
    {"k8s.pod.ip": "10.9.9.9", "k8s.namespace.name": "hpc"},
    {"k8s.pod.uid": "uid-agent-x"},
    {"ip": "10.0.0.4"},
]
WAYS = [
    {"sources": [{"from": "resource_attribute", "name": "k8s.pod.ip"}]},
    {"sources": [{"from": "resource_attribute", "name": "k8s.pod.uid"}]},
    {"sources": [{"from": "connection"}]},
]
ALL = [name for name in get_args(MetadataName) if name != "container.image.tag"]
CASES = {
    "defaults": {},
    "passthrough": {"passthrough": True},
    "names": {
        "pod_association": WAYS,
        "extract": {"metadata": ["k8s.cronjob.name", "service.name"]},
    },
    "everything": {
        "pod_association": WAYS,
        "extract": {
            "metadata": ALL,
            "otel_annotations": True,
            "annotations": [{"key": "team", "tag_name": "owner"}],
            "labels": [
                {"key": "tier"},
                {"key_regex": "app.kubernetes.io/(.*)", "tag_name": "app.$1"},
                {"key_regex": ".*", "from": "node"},
                {"key": "cost", "from": "namespace"},
                {"key": "release", "from": "deployment"},
            ],
        },
    },
}
LOGIN = {"auth_type": "kubeConfig", "wait_for_metadata": True, "wait_for_metadata_timeout": "60s"}


@pytest.fixture
def api(tmp_path, monkeypatch):
    with KubernetesApi(tmp_path, copy.deepcopy(OBJECTS)) as server:
        monkeypatch.setenv("KUBECONFIG", str(server.kubeconfig))
        yield server
        server.shutdown()


def request(resource, number=0):
    records = [{"timeUnixNano": number + 1}]
    return data.request(Signal.LOGS, records, resource).SerializeToString()


def processed(processor, resource, number=0):
    origin = {"client.address": "127.0.0.1"}
    return processor.process(Batch.decode(Signal.LOGS, request(resource, number), origin))


def by_sender(requests):
    return sorted(items(Signal.LOGS, requests), key=lambda item: item["timeUnixNano"])


@pytest.mark.parametrize("name", CASES)
async def test_attributes_are_the_collectors(api, name):
    def produce(binary):
        endpoint = f"127.0.0.1:{free_port()}"
        receivers = {"otlp": {"protocols": {"http": {"endpoint": endpoint}}}}
        processors = {"k8s_attributes": LOGIN | CASES[name]}
        with collecting(binary, Signal.LOGS, receivers, processors) as received:
            for number, resource in enumerate(SENDERS):
                assert post(f"http://{endpoint}/v1/logs", request(resource, number)) == 200
        return by_sender(received)

    right = expected(Path(__file__).parent / f"expected/kubernetes_{name}.json", produce)
    processor = build(KubernetesProcessor, LOGIN | CASES[name])
    await processor.start()
    found = [processed(processor, one, number).message() for number, one in enumerate(SENDERS)]
    await processor.stop()
    assert by_sender(found) == right


async def test_pods_are_followed_as_they_come_and_go(api):
    async def until(address, name):
        async with asyncio.timeout(60):
            while True:
                ((resource, _),) = processed(processor, {"k8s.pod.ip": address}).parts
                if resource.attributes.get("k8s.pod.name") == name:
                    return
                await asyncio.sleep(0.02)

    settings = LOGIN | {
        "pod_delete_grace_period": "0",
        "filter": {"node": "n1", "namespace": "hpc"},
    }
    processor, twin = build(KubernetesProcessor, settings), build(KubernetesProcessor, settings)
    twin.context.components = [processor, twin]
    await processor.start()
    await twin.start()
    await twin.stop()
    try:
        await until("10.0.0.3", "tidy-x")
        assert {path for path, _ in api.requests} == {"/api/v1/namespaces/hpc/pods"}
        assert {query["fieldSelector"] for _, query in api.requests} == {"spec.nodeName=n1"}
        assert sum(query.keys().isdisjoint({"watch", "continue"}) for _, query in api.requests) == 1
        api.put(*pod("heir", "10.0.0.3", started="2026-03-02T00:00:00Z"), "ADDED")
        await until("10.0.0.3", "heir")
        api.put(*pod("jaeger-agent-1", "10.0.0.5"), "DELETED")
        api.delete_unseen("pods", "uid-db-0")
        await until("10.0.0.2", "old")
    finally:
        await processor.stop()


async def test_a_refusal_names_its_cause_and_data_still_flows(api):
    api.forbidden.add("pods")
    processor = build(KubernetesProcessor, {"auth_type": "kubeConfig"})
    await processor.start()
    async with asyncio.timeout(60):
        while not processor.stats.errors:
            await asyncio.sleep(0.02)
    assert processed(processor, {"a": "b"}).parts[0][0].attributes == {"a": "b"}
    assert "HTTP 403 pods is forbidden" in processor.stats.last_error
    await processor.stop()
    waiting = build(KubernetesProcessor, LOGIN | {"wait_for_metadata_timeout": "50ms"})
    with pytest.raises(RacktelError, match="`wait_for_metadata` timed out"):
        await waiting.start()
    await waiting.stop()


async def test_outside_a_pod_the_start_says_what_to_do(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(ConfigError, match="auth_type: kubeConfig"):
        await build(KubernetesProcessor).start()
