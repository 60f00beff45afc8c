"""Signals and findings of another package, in a process that has imported nothing else."""

import os
import subprocess
import sys

import pytest

PLUGIN = """
from racktel.api import Evidence, Feed, Figure, FindingRule, JobSignal, Settings, level, peak
from racktel.jobs.model import Finding, Severity

SEATS = JobSignal(
    "seats", "Seats", "",
    quantities=[level("seats", Feed("seats_held"))],
    figures=[Figure("max_seats", "Most seats", "", peak("seats"))],
)

class Hoarding(FindingRule[Settings]):
    def findings(self, run: Evidence):
        yield Finding("hoarding", Severity.WARNING, "Held seats", "Nine.", "Return them.")

class Broken(FindingRule[Settings]):
    def findings(self, run: Evidence):
        yield 1 / 0
"""
ENTRY_POINTS = """
[racktel.signals]
seats = seats:SEATS
[racktel.findings]
hoarding = seats:Hoarding
broken = seats:Broken
"""
ONE_JOB = """
from racktel.jobs.store import JobStore
from racktel.testing import simulate_job

with JobStore("jobs.db") as store:
    job = simulate_job(store, lambda host, seconds: {"seats_held": 9})
print(job.metrics["max_seats"], *(finding.code for finding in job.findings))
"""


@pytest.mark.parametrize("first", ["", "import seats"])
def test_a_signal_and_rules_share_a_module_and_a_broken_rule_costs_only_itself(tmp_path, first):
    (tmp_path / "seats.py").write_text(PLUGIN)
    (about := tmp_path / "seats-1.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: seats\nVersion: 1\n")
    (about / "entry_points.txt").write_text(ENTRY_POINTS)
    done = subprocess.run(
        [sys.executable, "-c", first + ONE_JOB],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "9.0 hoarding\n", done.stderr
    assert done.stderr.count("seats.Broken failed on job 1") == 1
