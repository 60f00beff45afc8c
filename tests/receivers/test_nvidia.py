"""The `nvidia` source, through the real pynvml and a stand-in for the driver's library."""

import ctypes.util
import json
import os

import pytest

from racktel.jobs.store import JobStore
from racktel.receivers.nvidia import NvidiaSource
from racktel.testing import poll
from tests.standins import compile_library
from tests.support import eventually, fetch, free_port, parse_exposition, racktel, sample


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compile_library("nvml.c", tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1")


def test_gpus_are_read_and_one_that_is_lost_fails_alone(library, processes, tmp_path):
    (tmp_path / "proc/4242").mkdir(parents=True)
    (tmp_path / "proc/4242/comm").write_text('lmp "gpu"\n')
    port, fault = free_port(), tmp_path / "fault"
    source = {"library": library, "root_path": str(tmp_path), "collection_interval": "100ms"}
    config = {
        "receivers": {"nvidia": source},
        "exporters": {"prometheus": {"endpoint": f"127.0.0.1:{port}"}},
        "service": {"pipelines": {"metrics": {"receivers": "nvidia", "exporters": "prometheus"}}},
    }
    processes.racktel(json.dumps(config) + "\n", env={"STANDIN_FAULT": fault})

    def scrape(first_is_up):
        series = parse_exposition(fetch(f"http://127.0.0.1:{port}/metrics"))
        return sample(series, "gpu_up", gpu="0") == first_is_up and series

    series = eventually(lambda: scrape(1))
    # `sample` wants exactly one series, so these also show that GPU 1 has no made-up zeros.
    assert sample(series, "gpu_utilization_ratio") == 0.87
    assert sample(series, "gpu_memory_activity_ratio") == 0
    assert sample(series, "gpu_power_watts") == 312.5
    assert sample(series, "gpu_energy_joules_total") == 9000000.5
    assert sample(series, "gpu_clock_hertz", domain="sm") == 1e9
    assert sample(series, "gpu_ecc_errors_total", type="uncorrected") == 1
    assert sample(series, "gpu_memory_usage_bytes", gpu="1", uuid="GPU-2") == 5 * 2**30
    assert sample(series, "gpu_processes", gpu="0") == 2
    assert sample(series, "gpu_process_memory_usage_bytes") == 2**30
    assert sample(series, "gpu_process_info", pid="4242", command='lmp \\"gpu\\"') == 1
    assert sample(series, "gpu_process_info", pid="4243") == 1
    assert not [name for name, _ in series if "problems" in name or "power_limit" in name]

    assert sample(series, "DCGM_FI_DEV_ECC_DBE_AGG_TOTAL", pci_bus_id="00000000:3B:00.0") == 1
    assert sample(series, "DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS", UUID="GPU-1") == 3
    assert sample(series, "DCGM_FI_DEV_RETIRED_SBE", gpu="1", device="nvidia2") == 2
    assert sample(series, "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS") == 0x44
    assert sample(series, "DCGM_FI_DEV_THERMAL_VIOLATION") == 5001
    assert sample(series, "DCGM_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL") == 52
    assert not [name for name, _ in series if "NVLINK_RECOVERY" in name]
    assert sample(series, "gpu_nvlink_io_bytes_total", direction="receive") == 139 * 1024
    assert [sample(series, "gpu_nvlink_up", link=link) for link in "01"] == [1, 0]
    assert sample(series, "DCGM_FI_DEV_FB_USED", gpu="0") == 5 * 1024
    assert sample(series, "DCGM_FI_DEV_FB_USED", GPU_I_ID="9", GPU_I_PROFILE="3g.40gb") == 1024

    fault.write_text("lost")
    series = eventually(lambda: scrape(0))
    assert sample(series, "gpu_up", gpu="1") == sample(series, "racktel_source_up") == 1
    assert sample(series, "racktel_source_problems_total", reason="gpu_failed") >= 1


def test_a_library_without_a_driver_is_quiet(library, tmp_path):
    (tmp_path / "fault").write_text("driver")
    (tmp_path / "c.yaml").write_text(f"receivers: {{nvidia: {{library: {library}}}}}")
    environment = os.environ | {"STANDIN_FAULT": str(tmp_path / "fault")}
    result = racktel("collect", tmp_path / "c.yaml", "--format", "prometheus", env=environment)
    assert (result.returncode, parse_exposition(result.stdout)) == (0, {})
    assert "not loaded" in result.stderr and "WARNING" not in result.stderr


def test_a_machine_without_the_library_is_quiet():
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has NVML")
    assert poll(NvidiaSource) == []


def test_failed_remapping_and_an_xid_are_events_of_the_gpus_uuid(library, processes, tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/kmsg").touch()
    port, fault, database = free_port(), tmp_path / "fault", tmp_path / "jobs.db"
    processes.racktel(
        f"""
receivers:
  nvidia: {{library: {library}, collection_interval: 100ms}}
  kernel_log: {{root_path: {tmp_path}}}
  events: {{root_path: {tmp_path}}}
exporters: {{prometheus: {{endpoint: "127.0.0.1:{port}"}}, job_store: {{url: {database}}}}}
service:
  pipelines:
    metrics: {{receivers: [nvidia], exporters: [prometheus]}}
    logs: {{receivers: [kernel_log, events], exporters: [job_store]}}
""",
        env={"STANDIN_FAULT": fault},
    )
    eventually(lambda: "ROW_REMAP_FAILURE" in fetch(f"http://127.0.0.1:{port}/metrics"))
    fault.write_text("worn")
    (tmp_path / "dev/kmsg").write_text("4,1,1,-;NVRM: Xid (PCI:0000:3c:00): 48, DBE\n")
    with JobStore(str(database)) as store:
        eventually(lambda: len(store.events()) == 3)
        assert sorted((event.kind, event.part, event.stands) for event in store.events()) == [
            ("gpu_memory_error", "gpu:GPU-2", False),
            ("gpu_memory_wear", "gpu:GPU-1", False),
            ("gpu_remap_failed", "gpu:GPU-1", True),
        ]
