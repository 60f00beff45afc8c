"""Jobs submitted to a real Slurm, from the shipped hooks to `racktel jobs show`."""

import json
import shlex
import sys

import pytest

from racktel.jobs.node.notes import node_cpu_seconds
from tests.slurm_cluster import in_cgroup, own_cgroup, slurm_cluster
from tests.support import eventually, racktel


def python(code):
    """It prints the CPU time that it used."""
    program = f"import time\n{code}\nprint(time.process_time())"
    return shlex.join([sys.executable, "-Sc", program])


def last_report(path, job):
    """The values of the report in which the job has ended."""
    for line in path.read_text().split("\n")[:-1]:
        for entry in json.loads(line)["resourceMetrics"]:
            if {"key": "job.id", "value": {"stringValue": job}} in entry["resource"]["attributes"]:
                values = {
                    metric["name"]: point.get("asDouble", point.get("asInt"))
                    for scope in entry["scopeMetrics"]
                    for metric in scope["metrics"]
                    for point in (metric.get("gauge") or metric["sum"])["dataPoints"]
                    if not point.get("flags")
                }
                if "job.end_time" in values:
                    return values
    return None


def test_submitted_jobs_show_their_cpu_time_and_findings(processes, tmp_path):
    state, out, database = tmp_path / "state", tmp_path / "out.json", f"sqlite:///{tmp_path}/j.db"
    with (
        own_cgroup() as (root, scope),
        slurm_cluster(tmp_path, {"RACKTEL_STATE_DIR": state}) as slurm,
    ):
        # No poll falls within the jobs but those that their begins and ends cause.
        config = f"""
            receivers:
              jobs: {{collection_interval: 24h, cgroup_root: {root}, job_id_file: ""}}
            processors:
              job_labels:
            exporters:
              file: {{path: {out}, flush_interval: 50ms}}
              job_store: {{url: "{database}"}}
            service:
              pipelines:
                metrics:
                  receivers: [jobs]
                  processors: [job_labels]
                  exporters: [file, job_store]
        """
        processes.racktel(config, env={"RACKTEL_STATE_DIR": state})

        # With no cgroup it is the node's CPU time, which includes whatever else runs here.
        before = node_cpu_seconds()
        alone = slurm.submit(python("while time.process_time() < 1: pass"), "--exclusive")
        used = float(slurm.wait(alone))
        most = node_cpu_seconds() - before
        report = eventually(lambda: last_report(out, alone))
        assert used * 0.8 <= report["job.cpu.time"] <= most
        assert int(report["job.cpu.count"]) == 4

        # It outlasts the other: the CPU time of jobs that end together is only estimated.
        over = tmp_path / "over"
        spin = python(
            "import os\nend = time.time() + 7\n"
            f"while time.time() < end or not os.path.exists({str(over)!r}): pass"
        )
        busy = slurm.submit(in_cgroup(scope, "$SLURM_JOB_ID", spin), "-c3", "-J", "spin")
        idle = slurm.submit(in_cgroup(scope, "$SLURM_JOB_ID", python("time.sleep(5.5)")), "-c1")
        used = {idle: float(slurm.wait(idle))}
        eventually(lambda: last_report(out, idle))
        over.touch()
        used[busy] = float(slurm.wait(busy))

    def shown(job):
        result = racktel("jobs", "show", job, "--json", "--db", database)
        assert result.returncode == 0, result.stderr
        found = json.loads(result.stdout)
        return found["end"] and found

    reports = {job: eventually(lambda job=job: last_report(out, job)) for job in used}
    for job, seconds in used.items():
        assert reports[job]["job.cpu.time"] == pytest.approx(seconds, abs=0.15)
    spun, slept = eventually(lambda: shown(busy)), eventually(lambda: shown(idle))
    assert (spun["user"], spun["queue"], spun["cpus"]) == ("root", "normal", 3)
    assert spun["metrics"]["cpu_seconds"] == pytest.approx(used[busy], abs=0.15)
    assert spun["shared"] and spun["memory"] is None
    assert [finding["code"] for finding in slept["findings"]] == ["idle_nodes"]
    # On a crowded machine the loop gets only part of its one core.
    starved = {"low_cpu", "idle_nodes"} if used[busy] / spun["runtime"] < 0.3 else set()
    assert {finding["code"] for finding in spun["findings"]} & {"one_core", *starved}
