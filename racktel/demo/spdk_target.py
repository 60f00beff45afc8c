"""The replies of a simulated SPDK target. Its counters grow with the clock."""

import time
from typing import Any

_TICK_RATE = 2_000_000_000
_BDEVS = {"Simulated0": 9000, "Simulated1": 4000, "SimulatedMirror": 1500}  # reads a second
_IO_BYTES = 4096


class SimulatedSpdk:
    def __init__(self) -> None:
        self._began = time.monotonic()

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        results = self._results(time.monotonic() - self._began + 1)
        results["rpc_get_methods"] = [*results, "rpc_get_methods"]
        reply = {"jsonrpc": "2.0", "id": request.get("id")}
        if request.get("method") in results:
            return reply | {"result": results[request["method"]]}
        return reply | {"error": {"code": -32601, "message": "Method not found"}}

    def _results(self, seconds: float) -> dict[str, Any]:
        ticks = int(seconds * _TICK_RATE)
        load = {"busy": ticks // 3, "idle": ticks - ticks // 3}
        thread = {"name": "app_thread", "id": 1, "active_pollers_count": 2, **load}
        group = {"name": "poll_group_0", "current_admin_qpairs": 1, "current_io_qpairs": 4}
        group["completed_nvme_io"] = int(seconds * sum(_BDEVS.values()))
        mirror = {"name": "SimulatedMirror", "raid_level": "raid1", "state": "online"}
        store = {"name": "simulated", "total_data_clusters": 4096, "free_clusters": 1300}
        return {
            "spdk_get_version": {"version": "simulated"},
            "bdev_get_bdevs": [
                {
                    "name": name,
                    "product_name": _product(name),
                    "block_size": 512,
                    "num_blocks": 2**24,
                }
                for name in _BDEVS
            ],
            "bdev_get_iostat": {
                "tick_rate": _TICK_RATE,
                "bdevs": [_iostat(name, int(rate * seconds)) for name, rate in _BDEVS.items()],
            },
            "framework_get_reactors": {
                "tick_rate": _TICK_RATE,
                "reactors": [{"lcore": 0, "lw_threads": [thread], **load}],
            },
            "thread_get_stats": {"tick_rate": _TICK_RATE, "threads": [thread]},
            "nvmf_get_stats": {"tick_rate": _TICK_RATE, "poll_groups": [group]},
            "bdev_raid_get_bdevs": [mirror | {"num_base_bdevs": 2, "num_base_bdevs_discovered": 2}],
            "bdev_nvme_get_controllers": [{"name": "SimulatedNvme"}],
            "bdev_nvme_get_controller_health_info": {
                "temperature_celsius": 41,
                "critical_warning": 0,
                "percentage_used": 7,
                "available_spare_percentage": 100,
                "media_errors": 0,
            },
            "bdev_lvol_get_lvstores": [store | {"cluster_size": 2**22}],
        }


def _product(name: str) -> str:
    return "Raid Volume" if name.endswith("Mirror") else "Simulated"


def _iostat(name: str, reads: int) -> dict[str, Any]:
    writes = reads // 3
    return {
        "name": name,
        "num_read_ops": reads,
        "bytes_read": reads * _IO_BYTES,
        "read_latency_ticks": reads * 180_000,
        "num_write_ops": writes,
        "bytes_written": writes * _IO_BYTES,
        "write_latency_ticks": writes * 60_000,
        "io_error": {},
    }
