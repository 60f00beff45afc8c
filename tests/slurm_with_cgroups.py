"""A real Slurm with accounting and its cgroup v1 plugins, in namespaces of its own. It needs root.

Each node has a cgroup tree, a host name and the shipped node tier of its own. They send to one
collector, whose store `nodes.db` has only what they saw, and `all.db` sacct's records too.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from tests.slurm_cluster import Slurm
from tests.support import ROOT, eventually, program, unavailable

NODES = "node1", "node2"
_CONTROLLERS = "cpuacct", "cpuset", "memory", "devices", "freezer"

_SLURM = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool-%n
SlurmdPidFile=/run/slurmd-%n.pid
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerNode=400
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
JobAcctGatherFrequency=1
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=localhost
AccountingStoragePass=/run/munge.socket
NodeName=node1 NodeAddr=127.0.0.1 Port=17001 CPUs=8 RealMemory=4000
NodeName=node2 NodeAddr=127.0.0.1 Port=17002 CPUs=8 RealMemory=4000
PartitionName=normal Nodes=ALL Default=YES
"""
_SLURMDBD = """
DbdHost=localhost
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""
# ConstrainCores stays off, as Slurm ships it.
_CGROUP = "CgroupPlugin=cgroup/v1\nConstrainRAMSpace=yes\nConstrainSwapSpace=yes\n"
_COLLECTOR = """
receivers:
  otlp: {protocols: {http: {endpoint: "127.0.0.1:4338"}}}
  slurm: {collection_interval: 2s}
exporters:
  file: {path: sent.json, flush_interval: 100ms}
  job_store/nodes: {url: nodes.db}
  job_store/all: {url: all.db}
service:
  pipelines:
    metrics: {receivers: [otlp], exporters: [file, job_store/nodes, job_store/all]}
    metrics/accounting: {receivers: [slurm], exporters: [job_store/all]}
"""
_BOOT = """
set -e
mount -t tmpfs run /run
mkdir /run/state
ip link set lo up
ip address add 127.0.1.2/8 dev lo
hostname localhost
listens() { until (: </dev/tcp/127.0.0.1/$1) 2>/dev/null; do sleep 0.1; done; }
head -c 128 /dev/urandom > /run/munge.key
chmod 600 /run/munge.key slurmdbd.conf
munged -F -f --key-file=/run/munge.key --socket=/run/munge.socket --pid-file=/run/munge.pid \\
    --seed-file=/run/munge.seed &
# With no system tables there are no stored procedures, and adding an account ruins the others.
mariadb-install-db --no-defaults --datadir=/run/mariadb --skip-test-db --skip-name-resolve \\
    --innodb-log-file-size=8M > /dev/null
mariadbd --no-defaults --user=root --datadir=/run/mariadb --socket=/run/mariadb.socket \\
    --bind-address=127.0.0.1 --skip-grant-tables --innodb-log-file-size=8M &
listens 3306
slurmdbd -D &
listens 6819
slurmctld -D &
RACKTEL_STATE_DIR=$PWD/state racktel run collector.yaml &
for node in "$@"; do
    (
        while read -r folder; do echo $BASHPID > "$folder/$node/cgroup.procs"; done < cgroups
        exec unshare --mount --uts --cgroup bash node.sh "$node"
    ) &
done
touch booted
wait
"""
_NODE = f"""
set -e
hostname "$1"
mount -t tmpfs cgroups /sys/fs/cgroup
for controller in {" ".join(_CONTROLLERS)}; do
    mkdir /sys/fs/cgroup/$controller
    mount -t cgroup -o "$(awk -F: "/[:,]$controller[:,]/ {{print \\$2}}" /proc/self/cgroup)" \\
        cgroup /sys/fs/cgroup/$controller
done
export RACKTEL_CLUSTER=http://127.0.0.1:4338 RACKTEL_INTERVAL=2s RACKTEL_SEND_JITTER=0s
for listener in OTLP_GRPC OTLP_HTTP PROMETHEUS STATUS; do export RACKTEL_$listener=127.0.0.1:0; done
RACKTEL_STATE_DIR=$PWD/state-$1 RACKTEL_SPDK=unix://$PWD/no-spdk racktel run node 2> "$1.log" &
until grep -q ready: "$1.log"; do sleep 0.1; done
exec slurmd -D -N "$1"
"""


@contextlib.contextmanager
def _node_cgroups():
    """In each controller, a folder below our own cgroup that has a child for each node."""
    own = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    places = {name: path for _, names, path in own for name in names.split(",")}
    made, tops = [], []
    try:
        try:
            for controller in _CONTROLLERS:
                top = Path(f"/sys/fs/cgroup/{controller}{places[controller]}")
                # Deeper than a collector searches, so that no other test's sees these jobs.
                names = f"racktel-test-{os.getpid()}", *"abcde"
                chain = [top.joinpath(*names[: depth + 1]) for depth in range(len(names))]
                for folder in *chain, *(chain[-1] / node for node in NODES):
                    folder.mkdir()
                    made += [folder] * (folder == chain[0])
                    for file in ("cpuset.cpus", "cpuset.mems") * (controller == "cpuset"):
                        (folder / file).write_text((top / file).read_text())
                tops.append(chain[-1])
        except (KeyError, OSError):
            unavailable("writable cgroup v1 controllers")
        yield tops
    finally:

        def remove():
            for top in made:
                for folder, _, _ in os.walk(top, topdown=False):
                    os.rmdir(folder)
            return True

        eventually(remove)


@contextlib.contextmanager
def slurm_with_cgroups(folder):
    """With the hooks and the lines for slurm.conf that deploy/slurm has."""
    for name in "munged", "slurmctld", "slurmd", "slurmdbd", "mariadbd", "ip", "nsenter":
        program(name)
    namespaces = ["unshare", "--net", "--ipc", "--uts", "--mount-proc", "--pid", "--kill-child"]
    if os.geteuid() or subprocess.run([*namespaces, "true"]).returncode:
        unavailable("root, to run Slurm in namespaces")
    shipped = (ROOT / "deploy/slurm/slurm.conf").read_text().replace("/etc/racktel", str(folder))
    programs = Path(sys.executable).parent
    files = {
        "slurm.conf": f"{_SLURM}{shipped}MailProg={folder}/mail.sh\n",
        "slurmdbd.conf": _SLURMDBD,
        "cgroup.conf": _CGROUP,
        "collector.yaml": _COLLECTOR,
        "node.sh": _NODE,
        "hooks.env": f"RACKTEL={programs}/racktel\n"
        f"RACKTEL_STATE_DIR={folder}/state-$SLURMD_NODENAME",
    }
    for hook in "prolog.sh", "epilog.sh", "mail.sh":
        real = ROOT / "deploy/slurm" / hook
        files[hook] = f'#!/bin/sh\nRACKTEL_HOOK_SETTINGS={folder}/hooks.env exec {real} "$@"\n'
    for name, text in files.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755 if name.endswith(".sh") else 0o644)

    with _node_cgroups() as tops, (folder / "daemons.log").open("wb") as log:
        (folder / "cgroups").write_text("".join(f"{top}\n" for top in tops))
        path = f"{programs}:/usr/sbin:/usr/bin:/sbin:/bin"
        process = subprocess.Popen(
            [*namespaces, "bash", "-c", _BOOT, "boot", *NODES],
            env={"PATH": path, "SLURM_CONF": folder / "slurm.conf"},
            cwd=folder,
            stdout=log,
            stderr=log,
        )
        slurm = Slurm(folder, process, namespaces=("net", "uts", "mount"))

        def is_up():
            assert (folder / "booted").exists(), slurm.log()
            assert slurm.run("sinfo", "-h", "-o", "%T") == "idle", slurm.log()
            return True

        try:
            eventually(is_up, 100)
            yield slurm
        finally:
            process.kill()  # the end of its pid namespace takes every daemon and job along
            process.wait()
