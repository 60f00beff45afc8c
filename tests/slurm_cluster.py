"""A real Slurm with no accounting, in namespaces of its own. It needs root.

with slurm_cluster(tmp_path, hook_settings={"RACKTEL_STATE_DIR": ...}) as slurm:
    job = slurm.submit("sleep 1", "--cpus-per-task=2")
    slurm.wait(job)
"""

import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT, eventually, program, unavailable

_CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
# Short, since it holds Unix sockets. The file system is private to the namespace.
SlurmdSpoolDir=/run/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
Prolog={folder}/prolog.sh
Epilog={folder}/epilog.sh
PartitionName=normal Nodes=ALL Default=YES
"""

_BOOT = """
set -e
mount -t tmpfs spool /run
ip link set lo up
ip address add 127.0.1.2/8 dev lo
hostname localhost
head -c 128 /dev/urandom > munge.key
chmod 600 munge.key
munged -F -f --key-file=$PWD/munge.key --socket=$PWD/munge.socket --pid-file=$PWD/munge.pid \\
    --seed-file=$PWD/munge.seed &
until [ -S munge.socket ]; do sleep 0.05; done
slurmctld -D &
for node in {nodes}; do slurmd -D -N $node & done
touch booted
wait
"""

_HEALTH_CHECK = """#!/bin/sh
cd {folder} && [ -e check-$SLURMD_NODENAME ] && /bin/mkdir checking || exit 0
SLURM_CONF={folder}/slurm.conf RACKTEL_HOOK_SETTINGS={folder}/hooks.env \\
    {root}/deploy/slurm/healthcheck.sh
/bin/rmdir checking
"""


class Slurm:
    def __init__(self, folder, process, namespaces=("net", "uts")):
        self.folder = folder
        self._namespaces = namespaces
        self._process = process

    @property
    def entering(self):
        """Begins a command that runs on the cluster."""
        entering = ["nsenter", f"--target={self._process.pid}", f"--wdns={self.folder}"]
        return entering + [f"--{kind}" for kind in self._namespaces]

    @property
    def joining(self):
        """The same for a daemon that needs /proc/self. It ends with the cluster."""
        return [*self.entering, f"--pid=/proc/{self._process.pid}/ns/pid_for_children"]

    def run(self, *command):
        """A Slurm command's output."""
        result = subprocess.run(
            [*self.entering, *map(str, command)],
            env={"PATH": "/usr/bin:/bin", "SLURM_CONF": self.folder / "slurm.conf"},
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert result.returncode == 0, result.stderr + self.log()
        return result.stdout.strip()

    def log(self):
        return (self.folder / "daemons.log").read_text()[-4000:]

    def submit(self, script, *options):
        return self.run("sbatch", "--parsable", *options, "--wrap", script)

    def wait(self, job):
        """Returns what it printed, once it and its epilog are over."""
        states = ["squeue", "-h", "-t", "all", "-j", job, "-o", "%T"]
        eventually(lambda: not self.run(*states).endswith("ING"), 100)
        assert self.run(*states) == "COMPLETED", self.log()
        return (self.folder / f"slurm-{job}.out").read_text()


@contextlib.contextmanager
def own_cgroup():
    """A real v2 cgroup below ours, with Slurm's scope in it. Yields both folders."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    try:
        top = next(mount[1] for mount in mounts if mount[2] == "cgroup2")
        root = Path(top, own, f"racktel-test-{os.getpid()}")
        # Deeper than a collector searches, so that no other test's collector sees these jobs.
        inner = root.joinpath(*"abcdef")
        (scope := inner / "system.slice" / "slurmstepd.scope").mkdir(parents=True)
    except (StopIteration, OSError):
        unavailable("a writable cgroup v2 hierarchy")

    def remove():
        for folder, _, _ in os.walk(root, topdown=False):
            os.rmdir(folder)
        return True

    try:
        yield inner, scope
    finally:
        eventually(remove)


def in_cgroup(scope, job, command):
    """A script that does as slurmstepd does: make the job's cgroup, run in it, remove it."""
    inner = shlex.quote(f'echo $$ > "$0/cgroup.procs" && exec {command}')
    return f"f={scope}/job_{job}; mkdir -p $f/step_0 && sh -c {inner} $f/step_0; rmdir $f/step_0 $f"


@contextlib.contextmanager
def slurm_cluster(parent, hook_settings, nodes=("node001",), cpus=4, health_check=False):
    """It runs the hooks of deploy/slurm. It makes no cgroups; see `in_cgroup`.

    With `health_check` it runs that too, on each node for which its folder has a file check-NODE.
    """
    for name in "munged", "slurmctld", "slurmd", "sbatch", "ip", "nsenter":
        program(name)
    namespaces = ["unshare", "--net", "--uts", "--mount-proc", "--pid", "--kill-child"]
    if os.geteuid() or subprocess.run([*namespaces, "true"]).returncode:
        unavailable("root, to run Slurm in namespaces")
    folder = parent / "slurm"
    (folder / "state").mkdir(parents=True)
    config = _CONFIG.format(folder=folder)
    for port, node in enumerate(nodes, 17001):
        config = f"NodeName={node} NodeAddr=127.0.0.1 Port={port} CPUs={cpus}\n" + config
    if health_check:
        config += f"HealthCheckProgram={folder}/healthcheck.sh\nHealthCheckInterval=1\n"
        (folder / "healthcheck.sh").write_text(_HEALTH_CHECK.format(folder=folder, root=ROOT))
        (folder / "healthcheck.sh").chmod(0o755)
    (folder / "slurm.conf").write_text(config)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2's would need systemd
    settings = {"RACKTEL": Path(sys.executable).with_name("racktel")} | hook_settings
    lines = (f"{name}={shlex.quote(str(value))}\n" for name, value in settings.items())
    (folder / "hooks.env").write_text("".join(lines))
    for hook in "prolog.sh", "epilog.sh":
        shipped = ROOT / "deploy" / "slurm" / hook
        script = f"#!/bin/sh\nRACKTEL_HOOK_SETTINGS={folder}/hooks.env exec {shipped}\n"
        (folder / hook).write_text(script)
        (folder / hook).chmod(0o755)

    boot = _BOOT.format(nodes=" ".join(nodes))
    with (folder / "daemons.log").open("wb") as log:
        process = subprocess.Popen(
            [*namespaces, "bash", "-c", boot],
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "SLURM_CONF": folder / "slurm.conf"},
            cwd=folder,
            stdout=log,
            stderr=log,
        )
    slurm = Slurm(folder, process)
    try:
        eventually(lambda: process.poll() is not None or (folder / "booted").exists())
        assert process.poll() is None, slurm.log()

        def is_up():
            assert slurm.run("sinfo", "-h", "-o", "%T") == "idle", slurm.log()
            return True

        eventually(is_up, 40)
        yield slurm
    finally:
        process.kill()  # the end of its pid namespace takes every daemon and job along
        process.wait()
