"""From a node's kernel and BMC to the job store, through the tiers as they are shipped."""

import time

from racktel.jobs.events.kinds import event_of
from racktel.jobs.events.model import EventFilter
from racktel.jobs.events.records import as_batch
from racktel.jobs.store import JobStore
from tests import collector
from tests.receivers.events.rig import boot
from tests.support import eventually, free_port, racktel

QUIET = {"RACKTEL_OTLP_GRPC": "127.0.0.1:0", "RACKTEL_PROMETHEUS": "127.0.0.1:0"}
# As the first release's node, or a site's file that leaves out `log_labels`.
UNCHECKED = "service: {pipelines: {logs: {processors: [memory_limiter]}}}\n"


def test_the_kernels_events_arrive_and_no_senders_do(processes, tmp_path):
    database, cluster = tmp_path / "jobs.db", f"127.0.0.1:{free_port()}"
    env = {"RACKTEL_OTLP_HTTP": cluster, "RACKTEL_JOBS_DB": database}
    env |= {"RACKTEL_PORTAL": "127.0.0.1:0", "RACKTEL_STATUS": "127.0.0.1:0"}
    processes.racktel("cluster", "exporters: {job_store: {silent_after: 3s}}\n", env=QUIET | env)

    def node(name, *overlay):
        root, address = tmp_path / name, f"127.0.0.1:{free_port()}"
        boot(root, "a", age=60)
        (root / "dev").mkdir()
        (root / "dev/kmsg").touch()
        env = {"RACKTEL_OTLP_HTTP": address, "RACKTEL_ROOT": root, "RACKTEL_HOST": name}
        env |= {"RACKTEL_CLUSTER": f"http://{cluster}", "RACKTEL_CLUSTER_NAME": "alpha"}
        env |= {"RACKTEL_STATE_DIR": root / "state", "RACKTEL_STATUS": "127.0.0.1:0"}
        env |= {"RACKTEL_KERNEL_LOG": "on", "RACKTEL_EVENTS": "on"}
        env |= {"RACKTEL_INTERVAL": "200ms", "RACKTEL_SEND_JITTER": "0s"}
        process = processes.racktel("node", *overlay, env=QUIET | env)
        forged = as_batch([event_of("gpu_fault", time.time(), name, text="forged")], 1).encode()
        assert collector.post(f"http://{address}/v1/logs", forged) == 200
        return process

    first, _ = node("n1"), node("n2", UNCHECKED)
    eventually(lambda: racktel("logs", "--text=forged").stdout.count("forged") == 2)
    line = "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus."
    (tmp_path / "n1/dev/kmsg").write_text(f"11,6,1,-;{line.replace('3b', '5e')}\n4,7,1,-;{line}\n")
    with JobStore(str(database)) as store:
        (lost,) = eventually(lambda: store.events(EventFilter(part="gpu")))
        assert (lost.host, lost.cluster, lost.kind, lost.text) == ("n1", "alpha", "gpu_lost", line)
        first.kill()
        eventually(lambda: store.events(EventFilter(["n1"], kinds=["host_silent"], standing=True)))
        others = {(e.host, e.kind) for e in store.events() if not e.kind.startswith("host_")}
        assert others == {("n1", "boot"), ("n1", "gpu_lost")}
