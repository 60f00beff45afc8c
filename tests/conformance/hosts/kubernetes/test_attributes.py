"""`k8s_attributes` in a pod, with its service account. With OTELCOL, beside the Go Collector."""

import json
import os

import pytest

from racktel.api import Signal
from racktel.model.otlp_json import parse_json
from racktel.model.schema import request_class
from racktel.receivers.telegraf.docker import DockerSource
from racktel.testing import poll, value
from tests.collector import items
from tests.conformance.hosts.host import patiently

pytestmark = pytest.mark.thorough

NAMES = """k8s.namespace.name k8s.pod.name k8s.pod.uid k8s.pod.start_time k8s.node.name k8s.node.uid
    k8s.cluster.uid k8s.deployment.name k8s.deployment.uid k8s.replicaset.name k8s.container.name
    container.id container.image.name container.image.tags service.name""".split()
CONFIG = {
    "receivers": {"otlp": {"protocols": {"http": {"endpoint": "0.0.0.0:4318"}}}},
    "processors": {
        "k8s_attributes": {
            "filter": {"node_from_env_var": "NODE", "namespace": "attributes"},
            "extract": {"metadata": NAMES, "labels": [{"key": "tier"}], "otel_annotations": True},
        }
    },
    "exporters": {"file": {"path": "/out/logs.json"}},
    "service": {
        "pipelines": {
            "logs": {"receivers": ["otlp"], "processors": ["k8s_attributes"], "exporters": ["file"]}
        }
    },
}
ACCOUNT = """
kubectl create namespace attributes
kubectl -n attributes create serviceaccount reader
kubectl create clusterrole attributes --verb get,list,watch \
    --resource pods,namespaces,nodes,replicasets.apps
kubectl create clusterrolebinding attributes --clusterrole attributes \
    --serviceaccount attributes:reader
"""
COLLECTOR = """
apiVersion: v1
kind: Pod
metadata: {name: %s, namespace: attributes}
spec:
  serviceAccountName: reader
  terminationGracePeriodSeconds: 1
  volumes: [{name: files, hostPath: {path: /attributes}}, {name: out, emptyDir: {}}]
  containers:
    - name: collector
      image: racktel:local
      command: %s
      env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
      volumeMounts: [{name: files, mountPath: /attributes}, {name: out, mountPath: /out}]
"""
APPLICATION = """
apiVersion: apps/v1
kind: Deployment
metadata: {name: solver, namespace: attributes}
spec:
  selector: {matchLabels: {app: solver}}
  template:
    metadata:
      labels: {app: solver, tier: first}
      annotations: {resource.opentelemetry.io/team: io}
    spec:
      terminationGracePeriodSeconds: 1
      containers: [{name: main, image: "racktel:local", command: [sleep, infinity]}]
"""
SEND = """
import sys, urllib.request as web
body = b'{"resourceLogs":[{"scopeLogs":[{"logRecords":[{"body":{"stringValue":"a"}}]}]}]}'
url = f"http://{sys.argv[1]}:4318/v1/logs"
web.urlopen(web.Request(url, body, {"Content-Type": "application/json"}))
"""


def test_a_senders_pod_is_found_by_its_connection(kubernetes):
    def kubectl(words, **options):
        return kubernetes.sh(f"kubectl -n attributes {words}", **options)

    def get(what):
        return json.loads(kubectl(f"get -o json {what}"))

    def attributes(collector):
        address = get(f"pod {collector}")["status"]["podIP"]
        kubectl(f"exec -i deployment/solver -- python3 - {address}", input=SEND)
        last = kubectl(f"exec {collector} -- tail -1 /out/logs.json")
        request = parse_json(last.encode() or b"{}", request_class(Signal.LOGS))
        found = items(Signal.LOGS, [request])
        return found[0]["resource"].get("attributes", {}) if found else {}

    commands = {"racktel": ["racktel", "run"]}
    kubernetes.write("/attributes/config.yaml", json.dumps(CONFIG))
    if binary := os.environ.get("OTELCOL"):
        kubernetes.copy(binary, "/attributes/otelcol")
        commands["peer"] = ["/attributes/otelcol", "--config"]
    try:
        kubernetes.sh(ACCOUNT)
        for name, command in commands.items():
            kubernetes.apply(COLLECTOR % (name, [*command, "/attributes/config.yaml"]))
        for name in commands:
            patiently(
                lambda name=name: (
                    "4318" in kubernetes.attempt(f"kubectl -n attributes logs {name}").stdout
                )
            )
        kubernetes.apply(APPLICATION)  # after the first list, so it is learnt by watching
        kubectl("rollout status deployment/solver --timeout 300s")
        (pod,) = get("pods -l app=solver")["items"]
        node, meta = get("nodes")["items"][0]["metadata"], pod["metadata"]
        right = {
            "k8s.namespace.name": "attributes",
            "k8s.pod.name": meta["name"],
            "k8s.pod.uid": meta["uid"],
            "k8s.pod.start_time": meta["creationTimestamp"],
            "k8s.pod.label.tier": "first",
            "k8s.node.name": node["name"],
            "k8s.node.uid": node["uid"],
            "k8s.cluster.uid": get("namespace kube-system")["metadata"]["uid"],
            "k8s.deployment.name": "solver",
            "k8s.deployment.uid": get("deployment solver")["metadata"]["uid"],
            "k8s.replicaset.name": meta["ownerReferences"][0]["name"],
            "k8s.container.name": "main",
            "container.id": pod["status"]["containerStatuses"][0]["containerID"].split("//")[1],
            "container.image.name": "racktel",
            "container.image.tags": {"arrayValue": {"values": ["local"]}},
            "service.name": "solver",
            "team": "io",
        }

        def agree():
            assert {name: attributes(name) for name in commands} == dict.fromkeys(commands, right)
            return True

        patiently(agree, 60)
        kubectl(f"label pod {meta['name']} tier=second --overwrite")
        right["k8s.pod.label.tier"] = "second"
        patiently(agree, 60)
    finally:
        kubernetes.attempt(
            "kubectl delete --wait=false namespace/attributes clusterrole{,binding}/attributes;"
            " rm -r /attributes"
        )


def test_the_docker_source_reads_a_real_engine(kubernetes, engine):
    found = poll(DockerSource, {"endpoint": engine["DOCKER_HOST"], "timeout": "60s"})
    (described,) = json.loads(kubernetes.docker("inspect", kubernetes.name))
    own = {"container_name": kubernetes.name}
    assert value(found, "docker_container_status_pid", **own) == described["State"]["Pid"]
    assert value(found, "docker_container_mem_usage", **own) > 2**20
    assert value(found, "docker_container_cpu_usage_total", cpu="cpu-total", **own) > 0
