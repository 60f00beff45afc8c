"""The PostgreSQL overlay, which includes TLS and the base, applied by the manual's commands."""

import json
import shlex

import pytest
import yaml

from tests.conformance.hosts.host import manual, patiently
from tests.support import ROOT

# What a site has already: a Prometheus, and storage.
SITE = """
{apiVersion: v1, kind: Namespace, metadata: {name: monitoring}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: prometheus, namespace: monitoring}
spec:
  selector: {matchLabels: {app: prometheus}}
  template:
    metadata: {labels: {app: prometheus}}
    spec:
      containers:
        - name: prometheus
          image: racktel:local
          workingDir: /tmp
          command: [sh, -c]
          args:
            - >-
              echo 'storage: {tsdb: {out_of_order_time_window: 6h}}' >prometheus.yml;
              exec prometheus --config.file prometheus.yml --storage.tsdb.path data
              --web.enable-remote-write-receiver
---
apiVersion: v1
kind: Service
metadata: {name: prometheus, namespace: monitoring}
spec: {selector: {app: prometheus}, clusterIP: 10.96.0.90, ports: [{port: 9090}]}
"""
DISK = """
apiVersion: v1
kind: PersistentVolume
metadata: {name: diskN}
spec: {capacity: {storage: 20Gi}, accessModes: [ReadWriteOnce], hostPath: {path: /srv/diskN}}
"""
# It counts ten a second by the clock, however slow the machine, and names no instance.
APPLICATION = """
import time
from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter
from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
reader = PeriodicExportingMetricReader(OTLPMetricExporter(), export_interval_millis=1000)
meter = MeterProvider([reader], Resource({"service.name": "solver"})).get_meter("solver")
began = time.time()
meter.create_observable_counter("steps", [lambda _: [Observation(10 * (time.time() - began))]])
time.sleep(3600)
"""
# As Slurm would run it: as root on the host, with no settings.
PROLOG = """
apiVersion: v1
kind: Pod
metadata: {name: prolog, namespace: racktel}
spec:
  restartPolicy: OnFailure
  securityContext: {runAsUser: 0}
  volumes: [{name: lib, hostPath: {path: /var/lib}}]
  containers:
    - name: hook
      image: racktel:local
      command: [sh, -c, "racktel jobs begin 4711 --user user1; ls /var/lib/racktel/*/*4711*"]
      volumeMounts: [{name: lib, mountPath: /var/lib}]
"""
CLUSTER_PODS = "-n racktel -l app.kubernetes.io/component=cluster"


def rolled_out(host, *names):
    for name in names:
        host.sh(f"kubectl rollout status --timeout 10m {name}")


@pytest.fixture(scope="module")
def site(kubernetes):
    host = kubernetes
    host.sh("install -d -m 777 /srv/disk{0,1,2}")
    host.apply("---".join([SITE, *(DISK.replace("diskN", f"disk{n}") for n in range(3))]))
    host.sh(manual("deployment.md", "Kubernetes", 0))
    example = yaml.safe_load((ROOT / "deploy/kubernetes/sidecar.yaml").read_text())
    example["spec"]["replicas"] = 0
    example["spec"]["template"]["spec"]["containers"][0]["command"] = ["python", "-c", APPLICATION]
    host.write("/source/deploy/kubernetes/sidecar.yaml", json.dumps(example))
    host.sh(manual("deployment.md", "Kubernetes", 1))
    host.sh("kubectl scale deployment simulated-solver --replicas 2")
    tiers = "sts/racktel-postgres", "sts/racktel-cluster", "ds/racktel-node"
    rolled_out(host, *(f"-n racktel {name}" for name in tiers), "deploy/simulated-solver")
    yield host
    print(
        host.attempt("kubectl logs -n racktel --prefix --tail 30 -l app.kubernetes.io/name").stdout
    )
    host.sh("kubectl delete --wait=false deploy/simulated-solver namespace/{racktel,monitoring}")


def query(host, expression):
    asked = shlex.quote(f"query={expression}")
    reply = host.sh(f"curl -sSf http://10.96.0.90:9090/api/v1/query --data-urlencode {asked}")
    return json.loads(reply)["data"]["result"]


def pods(host, selector):
    """Their addresses, by name."""
    found = json.loads(host.sh(f"kubectl get pods {selector} -o json"))["items"]
    staying = [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]
    return {pod["metadata"]["name"]: pod["status"]["podIP"] for pod in staying}


def rate_is_right_up_to_now(host):
    """Each present pod is one series, and no series has ever held anything but its own count."""
    wanted, now = pods(host, "-l app.kubernetes.io/name=simulated-solver"), host.sh("date +%s")
    caught_up = f"timestamp(steps_total) > {now}"
    instances = {f"default.{name}" for name in wanted}
    patiently(lambda: {row["metric"]["instance"] for row in query(host, caught_up)} == instances)
    total = f"sum(rate(steps_total[15s]) and {caught_up})"
    patiently(lambda: [round(float(row["value"][1])) for row in query(host, total)] == [20])
    for series in query(host, "steps_total[1h]"):
        starts = [at - float(count) / 10 for at, count in series["values"]]
        assert max(starts) - min(starts) < 2, series


def test_two_replicas_give_the_right_rate_also_across_rolling_restarts(site):
    rate_is_right_up_to_now(site)
    site.sh("kubectl -n racktel rollout restart sts/racktel-cluster ds/racktel-node")
    rolled_out(site, "-n racktel sts/racktel-cluster", "-n racktel ds/racktel-node")
    rate_is_right_up_to_now(site)
    assert len(query(site, "steps_total[1h]")) == 2


@pytest.mark.thorough
def test_the_rate_is_right_after_the_application_is_replaced(site):
    site.sh("kubectl rollout restart deploy/simulated-solver")
    rolled_out(site, "deploy/simulated-solver")
    site.sh("kubectl wait --for=jsonpath={.status.replicas}=2 deploy/simulated-solver")
    rate_is_right_up_to_now(site)


def secret(name, key):
    template = shlex.quote('{{index .data "' + key + '" | base64decode}}')
    return f"kubectl -n racktel get secret {name} -o go-template={template}"


def to_replica(address, port):
    name = "racktel-cluster.racktel.svc"
    trust = "--cacert ~/racktel-authority/ca.crt"
    return f"{trust} --connect-to ::{address}: https://{name}:{port}"


def job_is_whole(host, id):
    """From the portal of each replica."""
    login = f"-u admin:$({secret('racktel-jobs', 'portal-password')})"
    replicas = pods(host, CLUSTER_PODS).values()
    for address in replicas:
        page = host.sh(f"curl -sSf {login} {to_replica(address, 8080)}/api/job/{id}")
        job = json.loads(page)["job"]
        assert job["nodes"] == 2
        assert job["metrics"].get("cpu_seconds") == pytest.approx(2 * 15.5 * 1200)
    return len(replicas) == 2


def send_job(host, id):
    """Each of its two nodes reports to another replica."""
    for key in "tls.crt", "tls.key":
        host.sh(f"{secret('racktel-node-tls', key)} >/root/{key}")
    for node, address in zip(("n1", "n2"), pods(host, CLUSTER_PODS).values(), strict=True):
        options = "--retry 20 --retry-delay 2 --cert /root/tls.crt --key /root/tls.key"
        host.send_job(id, f"{options} {to_replica(address, 4338)}/v1/metrics", [node])


def run_job(host, id):
    send_job(host, id)
    patiently(lambda: job_is_whole(host, id))


def test_a_job_is_whole_from_either_replica(site):
    run_job(site, "101")


def test_no_tier_takes_data_without_a_certificate_nor_the_portal_visitors_without_a_login(site):
    post = "curl -sSf -H Content-Type:application/json -d {}"
    replica = min(pods(site, CLUSTER_PODS).values())
    node = "--cacert ~/racktel-authority/ca.crt --connect-to ::10.99.0.1: https://racktel-node:4328"
    for target in to_replica(replica, 4338), node, f"http://{replica}:4338", "10.99.0.1:4328":
        done = site.attempt(f"{post} {target}/v1/metrics")
        assert done.returncode in (35, 52, 55, 56), done.stderr  # connected, and was thrown out
    assert "401" in site.attempt(f"curl -sSf {to_replica(replica, 8080)}/api/jobs").stderr


def test_the_node_tier_is_quiet_without_spdk_and_sees_the_hosts_hooks(site):
    status = json.loads(site.sh("curl -sSf http://10.99.0.1:13133/status"))
    targets = {one["id"]: one["targets"] for one in status["components"] if "targets" in one}
    assert targets["spdk"]["absent"] == 1
    assert {name: one["why_failing"] for name, one in targets.items() if one["failing"]} == {}
    site.apply(PROLOG)
    patiently(lambda: query(site, 'job_info{jobid="4711", user="user1"}'))


@pytest.mark.thorough
def test_a_dump_restores_the_job_store(site):
    run_job(site, "102")
    site.sh(manual("upgrading.md", "On Kubernetes", 0))
    site.sh("kubectl -n racktel exec racktel-postgres-0 -- psql -U racktel -c 'DELETE FROM jobs'")
    site.sh(manual("upgrading.md", "On Kubernetes", 1))
    site.sh("kubectl apply -k deploy/overlays/postgres")
    rolled_out(site, "-n racktel sts/racktel-cluster")
    patiently(lambda: job_is_whole(site, "102"))
    run_job(site, "103")


@pytest.mark.thorough
def test_without_the_database_metrics_go_on_and_jobs_wait_even_through_a_restart(site):
    site.sh("kubectl -n racktel scale sts/racktel-postgres --replicas 0")
    site.sh("kubectl -n racktel wait --for=delete pod/racktel-postgres-0 --timeout 2m")
    send_job(site, "104")
    rate_is_right_up_to_now(site)
    site.sh("kubectl -n racktel delete pod racktel-cluster-0")
    site.sh("kubectl -n racktel scale sts/racktel-postgres --replicas 1")
    rolled_out(site, "-n racktel sts/racktel-postgres", "-n racktel sts/racktel-cluster")
    patiently(lambda: job_is_whole(site, "104"))


@pytest.mark.thorough
def test_a_replica_with_sqlite_does_not_start_and_the_other_runs_on(site):
    site.sh("kubectl -n racktel set env sts/racktel-cluster RACKTEL_JOBS_DB=/var/lib/racktel/j.db")
    patiently(
        lambda: "own part of every job" in site.sh("kubectl -n racktel logs racktel-cluster-1")
    )
    rate_is_right_up_to_now(site)
