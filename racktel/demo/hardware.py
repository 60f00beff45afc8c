"""A simulated node with GPUs, InfiniBand, Lustre and NFS: `python -m racktel.demo.hardware URL`."""

import asyncio
import contextlib
import logging
import math
import sys
import time
from collections.abc import Mapping

from racktel.api import ClientTls, HttpClient, Readings, TryAgain
from racktel.component.stats import Stats
from racktel.engine.polling.poller import Poller
from racktel.model import resource as keys
from racktel.model.attributes import Value
from racktel.model.series import Kind
from racktel.system import registry

_INTERVAL = 5
_PORT = {"device": "mlx5_0", "port": "1"}
_SCRATCH = {"filesystem": "scratch"}
_HOME = {"export": "files:/home", "protocol": "tcp"}
_READS = _HOME | {"operation": "READ"}
_GPU = {"gpu": "0", "uuid": "GPU-simulated"}
_DCGM = {"gpu": "0", "UUID": "GPU-simulated"}
_SERVED = _SCRATCH | {"component": "ost", "jobid": "simulated-reader"}

# A gauge's usual value, or a counter's rise in a second. The sources' own declarations apply.
_READINGS: list[tuple[str, float, dict[str, str]]] = [
    ("infiniband.io", 4e9, _PORT | {"link_layer": "InfiniBand", "direction": "receive"}),
    ("infiniband.io", 3e9, _PORT | {"link_layer": "InfiniBand", "direction": "transmit"}),
    ("node_infiniband_state_id", 4, _PORT),
    ("node_infiniband_port_transmit_wait_total", 2e4, _PORT),
    ("node_infiniband_symbol_error_total", 0, _PORT),
    ("node_infiniband_port_errors_received_total", 0, _PORT),
    ("node_infiniband_link_downed_total", 0, _PORT),
    ("lustre.client.io", 8e8, _SCRATCH | {"direction": "read"}),
    ("lustre.client.io", 3e8, _SCRATCH | {"direction": "write"}),
    ("lustre.client.operations", 120, _SCRATCH | {"operation": "open"}),
    ("lustre.rpc.requests", 900, _SCRATCH | {"service": "ost"}),
    ("lustre.rpc.wait_time", 1.8, _SCRATCH | {"service": "ost"}),
    ("lustre_job_read_bytes_total", 8e8, _SERVED),
    ("lustre_job_write_bytes_total", 3e8, _SERVED),
    ("lustre_job_write_samples_total", 75, _SERVED),
    ("lustre_job_stats_total", 120, _SERVED | {"component": "mdt", "operation": "open"}),
    ("lnet.io", 8e8, {"direction": "receive"}),
    ("lnet.errors", 0, {}),
    ("node_mountstats_nfs_total_read_bytes_total", 2e6, _HOME),
    ("node_mountstats_nfs_total_write_bytes_total", 4e5, _HOME),
    ("node_mountstats_nfs_operations_requests_total", 60, _READS),
    ("node_mountstats_nfs_operations_request_time_seconds_total", 0.1, _READS),
    ("node_mountstats_nfs_operations_major_timeouts_total", 0, _READS),
    ("node_edac_correctable_errors_total", 0, {"controller": "0"}),
    ("node_edac_uncorrectable_errors_total", 0, {"controller": "0"}),
    ("gpu.info", 1, _GPU | {"model": "Simulated GPU"}),
    ("gpu.up", 1, _GPU),
    ("gpu.utilization", 0.8, _GPU),
    ("gpu.memory.usage", 52 * 2**30, _GPU),
    ("gpu.memory.limit", 80 * 2**30, _GPU),
    ("gpu.power", 480, _GPU),
    ("gpu.temperature", 61, _GPU),
    ("gpu.clock", 1.7e9, _GPU | {"domain": "sm"}),
    ("gpu.ecc.errors", 0, _GPU | {"type": "uncorrected"}),
    ("gpu.ecc.errors", 0, _GPU | {"type": "corrected"}),
    ("DCGM_FI_DEV_POWER_VIOLATION", 5e7, _DCGM),
    ("DCGM_FI_DEV_THERMAL_VIOLATION", 0, _DCGM),
    ("DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS", 0, _DCGM),
    ("DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS", 0, _DCGM),
    ("DCGM_FI_DEV_ROW_REMAP_PENDING", 0, _DCGM),
    ("DCGM_FI_DEV_ROW_REMAP_FAILURE", 0, _DCGM),
]


class SimulatedHardware:
    name = ""
    attributes: Mapping[str, Value] = {
        keys.HOST: "node3",
        keys.INSTANCE: "node3/hpc",
        keys.SIMULATED: True,
    }

    def __init__(self) -> None:
        sources = [registry.load("receivers", name) for name in ("hpc", "nvidia", "lustre_jobs")]
        self._metrics = {metric.name: metric for one in sources for metric in one.metrics}
        self._began = time.monotonic()

    async def collect(self, readings: Readings) -> None:
        seconds = time.monotonic() - self._began
        for name, usual, labels in _READINGS:
            metric = self._metrics[name]
            if metric.kind is Kind.GAUGE:
                value = usual if metric.integer else usual * (1 + math.sin(seconds / 40) / 10)
            else:
                value = usual * (seconds + 10 * math.sin(seconds / 40))
            readings.add(metric, int(value) if metric.integer else value, **labels)


async def main(endpoint: str) -> None:
    log = logging.getLogger("racktel.demo")
    poller, client = Poller("hpc", SimulatedHardware(), Stats(log), log), HttpClient(ClientTls())
    url, headers = f"{endpoint.rstrip('/')}/v1/metrics", {"Content-Type": "application/x-protobuf"}
    while True:
        batch = await poller.poll(time.time_ns(), _INTERVAL)
        with contextlib.suppress(TryAgain):  # the next totals make up for it
            await client.request("POST", url, headers, batch.encode())
        await asyncio.sleep(_INTERVAL)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
