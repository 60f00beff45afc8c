"""A real Slurm with slurmdbd. The right answers are those of sreport and sacct."""

import time
from collections import Counter
from types import SimpleNamespace

import pytest

from racktel.jobs.model import JobFilter
from racktel.jobs.storage.schema import capacities
from racktel.jobs.store import JobStore
from tests.jobs.test_slurm_cgroups import seconds
from tests.slurm_with_cgroups import slurm_with_cgroups
from tests.support import RACKTEL, eventually

REASON = "fan 3|failed, see <ticket>"
_SPIN = "timeout 3 sh -c 'while :; do :; done'; true"
_FIELDS = "User Account Partition State CPUTimeRAW TotalCPU AllocCPUS Submit Start".split()


def table(slurm, *command):
    return [line.split("|") for line in slurm.run(*command).splitlines()]


def run_jobs(slurm, store):
    """Among them an array, a requeued, a suspended and a held one. Returns a poll of the state."""

    def wait_for(state, *jobs):
        query = "squeue", "-h", "-t", "all", "-j", ",".join(jobs), "-o", "%T"
        eventually(lambda: {*slurm.run(*query).split()} == {state}, 100)

    def has_in_service(cpus, queue=""):
        with store.database.reading() as connection:
            return connection.execute(capacities.select().filter_by(queue=queue, cpus=cpus)).first()

    slurm.run("sacctmgr", "-i", "add", "account", "physics,biology")
    slurm.run("sacctmgr", "-i", "add", "user", "root,daemon", "account=physics,biology")
    slurm.run("scontrol", "create", "PartitionName=small", "Nodes=node1")
    eventually(lambda: "daemon" in slurm.run("scontrol", "show", "assoc_mgr", "flags=assoc"))
    eventually(lambda: has_in_service(16) and has_in_service(8, "small"), 60)
    other = "--uid=daemon", "--chdir=/", "--output=/dev/null"
    busy = slurm.submit(_SPIN, "-Aphysics", "-c2", "-wnode1")
    failing = slurm.submit("sleep 2; exit 1", "-Abiology", "-psmall", "--array=1-2", *other)
    paused = slurm.submit("sleep 1000", "-Abiology", "-c3", "-wnode2")
    again = slurm.submit("sleep 1000", "-Aphysics", "-N2", "--requeue", *other)
    held = slurm.submit("true", "-Aphysics", "--hold", "-psmall,normal", "-c2", "--array=1-3")
    wait_for("RUNNING", paused, again)
    wait_for("COMPLETED", busy)
    wait_for("FAILED", failing)
    slurm.run("scontrol", "update", "NodeName=node2", "State=drain", f"Reason={REASON}")
    (slurm.folder / "state.yaml").write_text("receivers: {slurm: }")
    polled = slurm.run(*RACKTEL, "collect", "state.yaml", "--format=prometheus")
    eventually(lambda: has_in_service(12), 60)
    slurm.run("scontrol", "update", "NodeName=node2", "State=resume")
    slurm.run("scontrol", "suspend", paused)
    slurm.run("scontrol", "requeue", again)
    wait_for("PENDING", again)
    slurm.run("scontrol", "update", f"JobId={again}", "StartTime=now")
    wait_for("RUNNING", again)
    time.sleep(2)  # so that the second run and the suspension have a length
    slurm.run("scontrol", "resume", paused)
    slurm.run("scancel", paused, again, held)
    wait_for("CANCELLED", paused, again)
    return polled


def accounted(slurm):
    """The runs that started, once all have ended."""
    query = "sacct", "-aDnP", "-S", "now-1hour", "-o", ",".join(_FIELDS)
    found = table(slurm, "env", "SLURM_TIME_FORMAT=%s", *query)
    rows = [dict(zip(_FIELDS, row, strict=True)) for row in found]
    assert not any(row["State"] in ("RUNNING", "SUSPENDED") for row in rows)
    runs = [row for row in rows if row["User"] and int(row["CPUTimeRAW"])]
    assert len(runs) == 6, rows
    return runs


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    # If an hour ends among the jobs, sreport counts less than sacct does.
    if (left := 3600 - time.time() % 3600) < 150:
        time.sleep(left + 5)
    folder, began = tmp_path_factory.mktemp("slurm"), time.time()
    with slurm_with_cgroups(folder) as slurm, JobStore(str(folder / "all.db")) as store:
        polled = run_jobs(slurm, store)
        runs = eventually(lambda: accounted(slurm), 60)
        # sreport knows only the hours that were rolled up, and this one is not over.
        hours = [time.strftime("%FT%H:00", time.localtime(t)) for t in (began, time.time() + 3600)]
        slurm.run("sacctmgr", "-i", "rollup", *hours)
        query = "cluster", "AccountUtilizationByUser", f"start={hours[0]}", f"end={hours[1]}"
        rows = table(slurm, "sreport", "-nP", "-t", "seconds", *query, "format=Account,Login,Used")
        used = {(account.strip(), user): int(cpu) for account, user, cpu in rows if user}

        def is_stored():
            ran = [job for job in store.each() if job.runtime]
            found = [(job.id, job.state, job.start, job.end, job.nodelist) for job in ran]
            assert len(ran) == 6 and all(job.end and job.state != "ENDED" for job in ran), found
            return True

        eventually(is_stored, 60)
        yield SimpleNamespace(store=store, polled=polled, runs=runs, used=used)


def test_core_hours_are_sreports(site):
    rows = site.store.report(by=["account", "user"]).rows
    found = {(row["account"], row["user"]): row["core_hours"] * 3600 for row in rows}
    assert len(site.used) == 4 and found == pytest.approx(site.used, abs=0.01)


def test_each_queues_hours_failures_and_waiting_are_saccts(site):
    rows = {row["queue"]: row for row in site.store.report(by=["queue"]).rows}
    for queue in "normal", "small":
        own = Counter()
        for run in (run for run in site.runs if run["Partition"] == queue):
            own.update(given=int(run["CPUTimeRAW"]), used=seconds(run["TotalCPU"]), runs=1)
            own.update(wait=int(run["Start"]) - int(run["Submit"]), failed=run["State"] == "FAILED")
        row = rows[queue]
        assert (row["jobs"], row["failed_jobs"]) == (own["runs"], own["failed"]), site.runs
        assert row["core_hours"] * 3600 == pytest.approx(own["given"], abs=0.01)
        assert row["wait_hours"] * 3600 == pytest.approx(own["wait"], abs=0.01)
        wasted, unmeasured = (row[f"{n}_core_hours"] * 3600 for n in ("wasted", "unmeasured"))
        # A job's cgroup also holds the start of its steps, which sacct leaves out.
        unused, slack = own["given"] - own["used"], 1 + 0.02 * own["given"]
        assert wasted <= unused + slack and unused - slack <= wasted + unmeasured


def test_nodes_and_queues_are_as_they_were_made(site):
    def value(name, *labels):
        lines = (line for line in site.polled.splitlines() if line.startswith(f"{name}{{"))
        [line] = (line for line in lines if all(f'"{label}"' in line for label in labels))
        return float(line.rpartition("} ")[2].split()[0])

    assert [value("slurm_cluster_nodes", s) for s in ("mixed", "draining", "idle")] == [1, 1, 0]
    cpus = [value("slurm_cluster_cpus", s, "test") for s in ("allocated", "idle", "unavailable")]
    assert cpus == [5, 7, 4]
    assert value("slurm_queue_cpus", "small", "idle") == 7
    drained = value("slurm_node_reason_time_seconds", "node2", "draining", REASON)
    assert drained >= min(int(run["Start"]) for run in site.runs)
    for queue, state, jobs, cpus in (
        ("normal", "running", 2, 5),
        ("normal", "pending", 3, 6),
        ("small", "running", 0, 0),
        ("small", "pending", 3, 6),
    ):
        assert [value(f"slurm_queue_{n}", queue, state) for n in ("jobs", "job_cpus")] == [
            jobs,
            cpus,
        ]
    assert value("slurm_queue_pending_jobs", "small", "JobHeldUser") == 3
    assert value("slurm_queue_longest_wait_seconds", "small") > 0


def test_utilisation_is_of_the_cpus_that_were_in_service(site):
    since = min(int(run["Start"]) for run in site.runs)
    until = max(job.end for job in site.store.each() if job.runtime)

    def report():
        found = site.store.report(JobFilter(since=since, until=until), ["queue"])
        return found.total["utilisation"] and found

    found = eventually(report, 60)
    available = found.total["available_core_hours"] * 3600
    assert 12 < available / (until - since) < 16  # four CPUs were drained for a part of the time
    assert found.total["utilisation"] == pytest.approx(
        sum(site.used.values()) / available, rel=1e-4
    )
    [small] = (row for row in found.rows if row["queue"] == "small")
    assert small["available_core_hours"] * 3600 == pytest.approx(8 * (until - since), rel=1e-4)
