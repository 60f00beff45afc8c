"""Overlapping jobs under Slurm's own cgroup plugins. The right answers are sacct's."""

import json
import shlex
import sys

import pytest

from racktel.jobs.store import JobStore
from tests.jobs.test_slurm_jobs import last_report
from tests.slurm_with_cgroups import slurm_with_cgroups
from tests.support import eventually

MIB = 2**20
_PRELUDE = """
import os, time
def spin(seconds):
    while time.process_time() < seconds: pass
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.01)
def done():
    open(f"done-{os.environ['SLURM_JOB_NAME']}", "w").close()
"""
# By name: sbatch's options, and the program. All are there until the file `go` appears.
JOBS = {
    "light": ("-w node1 -c1", "held = b'x' * 2**25; spin(0.5); done(); wait_for('go'); spin(0.7)"),
    "heavy": ("-w node1 -c2", "held = b'x' * 2**26; spin(3); done(); wait_for('go'); spin(3.2)"),
    "wide": ("-N2 -c1", "held = b'x' * 2**26; spin(1.5); time.sleep(3); done(); wait_for('go')"),
    "spike": (
        "-w node1 -c1",
        "held = b'x' * 300 * 2**20; time.sleep(3); del held; done(); wait_for('go'); os._exit(3)",
    ),
    "cache": (
        "-w node2 -c1",
        "held = b'x' * 2**25; file = open('big', 'wb', 0)\n"
        "for _ in range(250): file.write(memoryview(held)[: 2**20])\n"
        "time.sleep(3); done(); wait_for('go')",
    ),
    "paused": ("-w node2 -c2", "held = b'x' * 2**25; spin(1); done(); time.sleep(1000)"),
    # Only its child is killed, so that its cgroup is still there when a busy collector looks.
    "greedy": (
        "-w node2 -c1 --mem=100",
        "held = os.fork() or b'x' * 2**28; os.wait(); done(); wait_for('go'); os._exit(1)",
    ),
}
STATES = {"spike": "FAILED", "paused": "CANCELLED", "greedy": "OUT_OF_MEMORY"}


def seconds(text):
    return sum(float(part) * 60**place for place, part in enumerate(reversed(text.split(":"))))


def accounting(slurm, job):
    """Its own row, with the largest MaxRSS of its steps."""
    fields = "State", "ExitCode", "TotalCPU", "AllocCPUS", "Suspended", "MaxRSS"
    text = slurm.run("sacct", "-nP", "--noconvert", "-j", job, "-o", ",".join(fields))
    rows = [dict(zip(fields, line.split("|"), strict=True)) for line in text.splitlines()]
    assert rows and not any(row["State"].endswith(("ING", "SUSPENDED")) for row in rows)
    return rows[0] | {"MaxRSS": max(int(row["MaxRSS"] or 0) for row in rows)}


def reasons_for_ending(path, job):
    return {
        attribute["value"]["stringValue"]
        for line in path.read_text().split("\n")[:-1]
        if '"job.ended"' in line
        for entry in json.loads(line)["resourceMetrics"]
        if {"key": "job.id", "value": {"stringValue": job}} in entry["resource"]["attributes"]
        for scope in entry["scopeMetrics"]
        for metric in scope["metrics"]
        if metric["name"] == "job.ended"
        for point in metric["gauge"]["dataPoints"]
        for attribute in point["attributes"]
    }


def run_jobs(folder):
    """By name: sacct's row, a last report, and the job without and with accounting."""
    with slurm_with_cgroups(folder) as slurm:
        ids = {}
        for name, (options, code) in JOBS.items():
            command = shlex.join([sys.executable, "-Sc", _PRELUDE + code])
            script = f"srun {command}" if name == "wide" else f"exec {command}"
            ids[name] = slurm.submit(script, "-J", name, *options.split())
        eventually(lambda: all((folder / f"done-{name}").exists() for name in JOBS), 100)

        def has_seen_a_suspension():
            lines = (folder / "sent.json").read_text().split("\n")[:-1]
            return any(
                metric["name"] == "job.suspended.time"
                and metric["sum"]["dataPoints"][0].get("asDouble", 0) > 4
                for line in lines
                if "job.suspended.time" in line
                for entry in json.loads(line)["resourceMetrics"]
                for scope in entry["scopeMetrics"]
                for metric in scope["metrics"]
            )

        slurm.run("scontrol", "suspend", ids["paused"])
        eventually(has_seen_a_suspension)
        slurm.run("scontrol", "resume", ids["paused"])
        (folder / "go").touch()
        slurm.run("scancel", ids["paused"])
        rows = {
            name: eventually(lambda job=job: accounting(slurm, job)) for name, job in ids.items()
        }

        def stored(database, job):
            with JobStore(str(folder / database), create=False) as store:
                [found] = store.runs(job) or [None]
            assert found and found.end and not found.running, slurm.log()
            assert database == "nodes.db" or found.state != "ENDED"
            return found

        return {
            name: (
                rows[name],
                eventually(lambda job=job: last_report(folder / "sent.json", job)),
                eventually(lambda job=job: stored("nodes.db", job)),
                eventually(lambda job=job: stored("all.db", job)),
            )
            for name, job in ids.items()
        }


def test_cpu_time_peak_memory_and_state_agree_with_sacct(tmp_path):
    for name, (row, report, seen, full) in run_jobs(tmp_path).items():
        about = name, row, report
        assert row["State"].split()[0] == full.state == STATES.get(name, "COMPLETED"), about
        assert row["ExitCode"] == full.exit_code
        assert seen.application == full.application == "Python", about
        assert (seen.cpus, seen.shared) == (int(row["AllocCPUS"]), True), about
        assert (seen.user, seen.queue) == ("root", "normal"), about
        assert reasons_for_ending(tmp_path / "sent.json", seen.id) == {"epilog"}, about
        slack = 0.15 + report.get("job.cpu.estimated_time", 0)
        cpu = pytest.approx(seconds(row["TotalCPU"]), rel=0.02, abs=slack)
        assert seen.metrics["cpu_seconds"] == cpu, about
        # The greedy one's child is killed at the limit, too soon for sacct to see.
        peak = 100 if name == "greedy" else row["MaxRSS"] / MIB
        assert seen.metrics["mem_hwm"] * 1024 == pytest.approx(peak, rel=0.02, abs=8), about
        # Slurm gives a job two seconds before it freezes it.
        suspended = pytest.approx(seconds(row["Suspended"]), abs=6 * (name == "paused"))
        assert report["job.suspended.time"] == suspended, about
        if name == "cache":  # of the 250 MiB that it wrote, the kernel may reclaim some
            assert int(report["job.memory.kernel_peak"]) > (peak + 32) * MIB
