"""Has the installed racktel write a release's folder. Run it once, in a checkout of the release:

python -m tests.released.record tests/released/COMMIT
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from racktel.jobs.ingest.tacc_messages import TaccMessages
from racktel.jobs.records import Record
from racktel.jobs.store import JobStore
from racktel.model.batch import Batch
from racktel.receivers.redfish.log_position import Position
from racktel.shm import Publisher
from tests.job_data import GIB, job_batches, postgres
from tests.released import interface, scenes
from tests.support import Processes, eventually, fetch, free_port, racktel

START = scenes.START


def every_series(host, elapsed):
    """Something for each signal, so that each figure has a value to compare."""
    per_second = {
        "job.io": 1e5,
        "net_bytes_recv": 3e6,
        ("diskio_read_bytes", ("name", "sda")): 2e6,
        "infiniband.io": 9e7,
        "infiniband.packets": 4e4,
        ("lnet.io", ("direction", "transmit")): 5e6,
        ("lnet.messages", ("direction", "receive")): 70,
        ("lustre.client.io", ("direction", "read")): 1e6,
        ("lustre.client.io", ("direction", "write")): 2e6,
        ("lustre.client.operations", ("operation", "open")): 1500,
        ("lustre.rpc.requests", ("service", "mdc")): 20,
        ("lustre.rpc.wait_time", ("service", "mdc")): 0.01,
        ("lustre.rpc.requests", ("service", "osc")): 30,
        ("lustre.rpc.wait_time", ("service", "osc")): 0.03,
        "node_rapl_package_joules_total": 180,
        "node_cpu_core_throttles_total": 0.1,
        "perf.cycles": 3e10,
        "perf.instructions": 4e10,
        "client_pool_xferred_fetch": 1e6,
        "client_pool_xferred_update": 4e5,
        ("client_io_latency_update_samples", ("size", "4KB")): 100,
        ("client_io_latency_update_sum", ("size", "4KB")): 9000,
        "client_dfs_ops_stat": 5,
    }
    return {name: rate * elapsed for name, rate in per_second.items()} | {
        ("job.gpu.utilization", ("gpu", "0")): 0.8,
        ("job.gpu.utilization", ("gpu", "1")): 0.01,
        "job.gpu.memory.usage": 3 * GIB,
        "system_load15": 14.5,
        "node_hwmon_temp_celsius": 92,
        "node_hwmon_temp_crit_celsius": 90,
        ("flops_dp", ("type", "node")): 5000,
        ("flops_sp", ("type", "node")): 700,
        ("mem_bw", ("type", "node")): 20000,
        ("clock", ("type", "node")): 2400,
    }


def fill(url, scratch):
    times = {"submit": START - 90, "start": START, "end": START + 1200, "exact_times": True}
    with JobStore(url) as store:
        for batches in (
            job_batches("101", more=every_series, start=START, memory=lambda _, t: 31 * GIB * t),
            job_batches("102", ("n3",), start=START, ended=False),
            job_batches("103", ("n4", "n5"), lambda _, share: 16 * (share < 0.5), start=START),
        ):
            store.add_batch(Batch.join(batches))
        ended = {"state": "TIMEOUT", "nodelist": "n[1-2]", "nodes": 2, "time_limit": 1200.0}
        store.add_records(
            [
                Record("101", "101", name="wrf ü", user="user1", account="a1", **ended, **times),
                Record("102", "102", state="RUNNING", start=START, nodelist="n3", nodes=1),
            ]
        )
        (scratch / "sacct.txt").write_text(scenes.ACCOUNTING)
        (scratch / "raw").write_text(scenes.TACC_HEADER + "".join(map(scenes.tacc, range(11))))
        files = scratch / "sacct.txt", scratch / "raw"
        racktel("jobs", "import", "--db", url, "--nominal-ghz", "2", *files, check=True)
        store.settle()
        # Acknowledged, but not yet summarised when the tier stopped.
        store.add_batch(Batch.join(job_batches("104", ("n6",), start=START, steps=10)))
        return scenes.contents(store)


def record_stores(folder, scratch):
    found = {"sqlite": fill(str(scratch / "jobs.db"), scratch)}
    (folder / "jobs.db.gz").write_bytes(gzip.compress((scratch / "jobs.db").read_bytes()))
    with postgres() as new_database:
        found["postgresql"] = fill(url := new_database(), scratch)
        dump = subprocess.check_output(["pg_dump", "--no-owner", url])
        (folder / "jobs.sql.gz").write_bytes(gzip.compress(dump))
    (folder / "jobs.json.gz").write_bytes(gzip.compress(json.dumps(found).encode()))


def record_queue(folder, processes):
    port = free_port()
    with scenes.Backend(400) as backend:
        tier = processes.racktel(scenes.queue_config(folder / "queue", port, backend.port))
        for signal in scenes.SIGNALS:
            scenes.post(port, signal, scenes.message(signal, "dead"))
        eventually(lambda: len(backend.received) == len(scenes.SIGNALS))
        backend.status = 503
        for name in scenes.UNSENT:
            for signal in scenes.SIGNALS:
                scenes.post(port, signal, scenes.message(signal, name))
        tier.terminate()
        tier.wait()
    for name in "racktel.lock", "racktel.sock":
        (folder / "queue" / name).unlink(missing_ok=True)


def record_state(folder, scratch, processes):
    state = folder / "state"
    os.environ["RACKTEL_STATE_DIR"] = str(state)
    slurm = {"SLURM_JOB_CPUS_PER_NODE": "4", "SLURM_JOB_GPUS": "1,3"}
    for kind, job in ("begin", "41"), ("end", "41"), ("begin", "42"):
        labels = "--user", "user1", "--uid", "1001", "--account", "a1", "--name", "run ü"
        racktel("jobs", kind, job, *labels, env=os.environ | slurm, check=True)
    with Publisher(job="ior", dump_dir=str(scratch / "dumps")) as publisher:
        publisher.counter("io/ops").add(7)
    shutil.copytree(scratch / "dumps", folder / "dumps")
    tier = processes.racktel(scenes.state_config(scratch / "dumps", port := free_port()))
    eventually(lambda: "job_info" in fetch(f"http://127.0.0.1:{port}/metrics"))
    eventually(lambda: list(state.glob("dumps-*.json")))
    tier.terminate()
    tier.wait()
    dumps = next(state.glob("dumps-*.json"))
    dumps.write_text(dumps.read_text().replace(str(scratch / "dumps"), "DUMPS"))
    TaccMessages().decode((scenes.TACC_HEADER + scenes.tacc(0)).encode())
    (state / "redfish").mkdir()
    position = Position(state / "redfish", "redfish", scenes.BMC)
    position.advance(scenes.BMC_LOG, scenes.BMC_ENTRIES, 10)
    position.save()


def main(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as name:
        scratch, processes = Path(name), Processes(Path(name))
        os.environ["RACKTEL_STATE_DIR"] = name
        try:
            record_stores(folder, scratch)
            record_queue(folder, processes)
            record_state(folder, scratch, processes)
            lines = interface.static() | interface.served(folder, processes)
            (folder / "interface.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))
        finally:
            processes.stop_all()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
