"""The `nvidia` source, through the real pynvml and a stand-in for the driver's library."""

import ctypes.util
import json
import os

import pytest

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
