"""`hardware_fault`: when it is given, what it lifts, and what it counts as lost."""

import pytest

from racktel.jobs.analysis.rules_file import read_rules
from racktel.jobs.events.kinds import event_of
from racktel.jobs.model import Severity
from racktel.jobs.store import JobStore
from tests.job_data import START, job_batches, reports, stored, working
from tests.jobs.test_job_store import new_postgres, new_url, record, store  # noqa: F401

WHOLE_RUN = 32 * 1200 / 3600


@pytest.fixture
def quick(tmp_path):
    with JobStore(str(tmp_path / "quick.db")) as opened:
        yield opened


def at(seconds, kind, part="host", host="n2", **fields):
    return event_of(kind, START + seconds, host, part, **fields)


def failed(**fields):
    return record(**{"state": "FAILED", "exit_code": "1:0", "cpus": 32} | fields)


def verdict(store):  # noqa: F811
    store.settle()
    codes = [finding.code for finding in store.job("7").findings]
    return codes, store.report(by=()).total["lost_core_hours"]


def with_gpu(host, elapsed):
    return {
        "job.gpu.count": 1,
        ("job.gpu.info", ("gpu", "1"), ("uuid", f"GPU-{host}")): 1,
        ("job.gpu.utilization", ("gpu", "1")): 0.9,
    }


@pytest.mark.parametrize("sampled", [True, False])
def test_a_late_or_repeated_event_lifts_the_blame_once(store, sampled):  # noqa: F811
    if sampled:
        stored(store, job_batches())
    store.add_records([failed()])
    assert verdict(store) == (["failed"], 0)
    for _ in range(2):
        store.add_events([at(1170, "memory_error", "memory:mc0", text="killing secret-app")])
        assert verdict(store) == (["hardware_fault"], pytest.approx(WHOLE_RUN))
    [finding] = store.job("7").findings
    assert (finding.hosts, finding.part, finding.since) == (("n2",), "memory:mc0", START + 1170)
    assert finding.explains == ("failed",) and "secret" not in repr(finding)
    assert not any(step.changes for step in store.reanalyse(store.keys()))
    store.expire(0, START + 10**6)
    assert not any(step.changes for step in store.reanalyse(store.keys()))


def test_accounting_that_comes_after_the_event_finds_it(quick):
    quick.add_events([at(1170, "machine_check", "cpu:3")])
    quick.add_records([failed(state="NODE_FAIL", failed_node="n2")])
    assert verdict(quick) == (["node_failed", "hardware_fault"], pytest.approx(WHOLE_RUN))


@pytest.mark.parametrize(
    ("events", "codes"),
    [
        ([at(1230, "memory_error", "memory")], ["failed"]),
        ([at(1170, "memory_error", "memory", "n3")], ["failed"]),
        ([at(1170, "memory_error", "memory", cluster="other")], ["failed"]),
        ([at(1170, "memory_error", "memory", job="8")], ["failed"]),
        (
            [at(1170, "memory_error_corrected", "memory"), at(1170, "link_down", "port:ib0")],
            ["failed"],
        ),
        ([at(1170, "gpu_program_error", "gpu:GPU-n2", job="7")], ["failed"]),
        ([at(1170, "gpu_lost", "gpu:GPU-other", aliases=("gpu:1",))], ["failed"]),
        ([at(1170, "raid_member_failed", "disk:sdb")], ["failed"]),
        ([at(100, "memory_error", "memory")], ["failed", "hardware_fault"]),
        ([at(1170, "part_failed", "power:1")], ["failed", "hardware_fault"]),
        (
            [at(1100, "gpu_program_error", "gpu", job="7"), at(1170, "gpu_fault", "gpu:GPU-n2")],
            ["failed", "hardware_fault"],
        ),
    ],
)
def test_a_programs_own_failure_stays_its_own(quick, events, codes):
    quick.add_records([failed(gpus=2, cluster="ours")])
    quick.add_events(events)
    stored(quick, job_batches(more=with_gpu))
    assert verdict(quick) == (codes, 0)
    assert all(one.severity is Severity.NOTE for one in quick.job("7").findings[1:])


def test_a_hosts_wrong_clock_is_corrected(quick):
    quick.add_records([failed()])
    stored(quick, job_batches(hosts=["n1"]) + job_batches(hosts=["n2"], start=START + 2000))
    quick.add_events([at(3170, "memory_error", "memory")])
    assert verdict(quick) == (["hardware_fault"], pytest.approx(WHOLE_RUN))


def test_a_late_recovery_takes_the_note_back(quick):
    stored(quick, job_batches())
    quick.add_events([at(-900, "part_failed", "fan:1")])
    assert verdict(quick) == (["hardware_fault"], 0)
    quick.add_events([at(-300, "part_recovered", "fan:1")])
    assert verdict(quick) == ([], 0)


def test_a_slowed_node_costs_all_cores_its_lag(quick):
    def cores(host, share):
        return 15.5 * (0.4 if host == "n2" and share > 0.4 else 1)

    stored(quick, job_batches(cores=cores))
    assert verdict(quick) == (["imbalance"], 0)
    quick.add_events([at(480, "part_failed", "fan:1")])
    assert verdict(quick) == (["hardware_fault"], pytest.approx(WHOLE_RUN * 0.6 * 0.6))


def test_a_node_that_gets_less_work_long_after_a_fault_is_not_slowed_by_it(quick):
    def cores(host, share):
        return 15.5 if host == "n1" else 15.4 if share < 0.15 else 15.3 if share < 0.5 else 3

    stored(quick, job_batches(cores=cores))
    quick.add_events([at(240, "part_failed", "power:1")])
    assert verdict(quick)[1] == 0 and quick.job("7").findings[-1].severity is Severity.NOTE


def test_a_stall_that_passed_costs_only_its_time(quick):
    stored(quick, job_batches(cores=lambda host, share: 0 if 0.3 < share < 0.7 else 15.5))
    quick.add_events([at(355, "adapter_error", "pci:0000:3b:00")])
    assert verdict(quick) == (["hardware_fault"], pytest.approx(WHOLE_RUN * 0.4))


def test_the_site_sets_the_window(tmp_path):
    (tmp_path / "rules.yaml").write_text("findings: {hardware_fault: {thresholds: {window: 20m}}}")
    with JobStore(str(tmp_path / "jobs.db"), rules=read_rules(str(tmp_path / "rules.yaml"))) as own:
        own.add_events([at(100, "memory_error", "memory")])
        own.add_records([failed()])
        assert verdict(own) == (["hardware_fault"], pytest.approx(WHOLE_RUN))


def test_a_job_that_worked_on_without_a_gpu_fails_by_itself(quick):
    def two_gpus(host, elapsed):
        own = with_gpu(host, elapsed) | {"job.gpu.count": 2}
        own[("job.gpu.info", ("gpu", "2"), ("uuid", f"GPU-dead-{host}"))] = 1
        return own | {("job.gpu.utilization", ("gpu", "2")): 0.9 * (elapsed < 120)}

    quick.add_records([failed(gpus=2, nodelist="n2")])
    quick.add_events([at(120, "gpu_lost", "gpu:GPU-dead-n2")])
    stored(quick, job_batches(hosts=["n2"], more=two_gpus))
    codes, lost = verdict(quick)
    assert "failed" in codes and lost == pytest.approx(WHOLE_RUN * 0.9 / 2)


@pytest.mark.parametrize(("job", "lost"), [("", 0), ("7", WHOLE_RUN)])
def test_errors_that_the_job_kept_surviving_do_not_explain_its_failure(quick, job, lost):
    quick.add_records([failed()])
    quick.add_events([at(when, "disk_error", "disk:sdb") for when in range(50, 1000, 200)])
    quick.add_events([at(1150, "disk_error", "disk:sdb", job=job)])
    assert verdict(quick)[1] == pytest.approx(lost)


@pytest.mark.parametrize(("exit_code", "lost"), [("1:0", 0), ("0:7", WHOLE_RUN)])
def test_on_a_shared_node_bad_memory_explains_only_a_bus_error(quick, exit_code, lost):
    quick.add_records([failed(exit_code=exit_code, nodelist="n2")])
    quick.add_events([at(1150, "memory_error", "memory:mc0")])
    shared = working(15.5, 16, shared=lambda elapsed: True)
    stored(quick, reports("7", "n2", range(0, 1201, 60), shared, end=1200))
    assert verdict(quick)[1] == pytest.approx(lost)


def test_a_spare_power_supply_hangs_no_program(quick):
    quick.add_records([failed(state="CANCELLED")])
    stored(quick, job_batches(cores=lambda host, share: 0 if share > 0.5 else 15.5))
    quick.add_events([at(550, "part_failed", "power:1")])
    codes, lost = verdict(quick)
    assert "stall" in codes and lost == 0


@pytest.mark.parametrize(
    ("part", "light", "clock", "lost"),
    [
        ("power:1", "n2", None, 0),
        ("fan:1", "n1", None, 0),
        ("fan:1", "n2", 3000, 0),
        ("fan:1", "n2", None, 0.4),
        ("power:1", "n1", 1800, 0.4),
    ],
)
def test_an_uneven_program_on_a_node_with_an_old_fault(quick, part, light, clock, lost):
    quick.add_records([record(nodelist="n[1-4]", cpus=32)])
    quick.add_events([at(-900, "part_failed", part, light)])
    batches = job_batches(
        hosts=["n1", "n2", "n3", "n4"],
        cores=lambda host, share: 15.5 * (0.6 if host == light else 1),
        more=lambda host, _: (
            {("clock", ("type", "node")): clock if host == light else 3000} if clock else {}
        ),
    )
    stored(quick, batches)
    codes, hours = verdict(quick)
    assert ("straggler" in codes) == (not lost) and hours == pytest.approx(WHOLE_RUN * lost, 0.01)


def test_a_first_node_that_kept_up_until_an_early_fault(quick):
    def cores(host, share):
        return 15.5 * (0.6 if host == "n1" and share > 0.15 else 1)

    quick.add_events([at(180, "part_failed", "fan:1", "n1")])
    stored(quick, job_batches(hosts=["n1", "n2", "n3", "n4"], cores=cores))
    assert verdict(quick) == (["hardware_fault"], pytest.approx(2 * WHOLE_RUN * 0.85 * 0.4))
