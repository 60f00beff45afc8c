"""A simulated DAOS client: the metrics that a real 2.8 client registers, in real shared memory."""

import threading
import time

from racktel.shm import Publisher

POOL = "51ab1a7e-d000-4000-8000-000000000001"
CONTAINER = "51ab1a7e-d000-4000-8000-000000000002"

_OPERATIONS = """update fetch dkey_enum akey_enum recx_enum obj_enum obj_punch dkey_punch akey_punch
    key_query obj_sync tgt_update tgt_punch tgt_dkey_punch tgt_akey_punch migrate ec_agg ec_rep
    compound key2anchor obj_coll_punch obj_coll_query""".split()
_FILE_OPERATIONS = """CHMOD CHOWN CREATE GETSIZE GETXATTR LSXATTR MKDIR OPEN OPENDIR READ READDIR
    READLINK RENAME RMXATTR SETATTR SETXATTR STAT SYMLINK SYNC TRUNCATE UNLINK WRITE""".split()
_SIZES = ["256B", "512B", *(f"{2**n}KB" for n in range(10)), "1MB", "2MB", "4MB", "GT4MB"]
_POOL_EVENTS = "restarted resent retry EC_update/full_stripe EC_update/partial EC_agg/blocked"
_NETWORK = "bulks mr_copies extra_bulk_req extra_bulk_resp req_sent resp_recv req_recv resp_sent"


class SimulatedClient:
    def __init__(self, publisher: Publisher) -> None:
        thread, pool = threading.get_ident(), f"pool/{POOL}"
        dfs = f"{pool}/container/{CONTAINER}/dfs"
        for name in _NETWORK.split():
            publisher.counter(f"net/ofi+tcp/hg/{name}/ctx_0", "Simulated network count")
        publisher.gauge("net/ofi+tcp/hg/active_rpcs/ctx_0", "Simulated RPCs in flight")
        for name in _OPERATIONS:
            publisher.counter(f"{pool}/ops/{name}", "Simulated object RPCs")
            path = f"{thread}/io/ops/{name}"
            publisher.gauge(f"{path}/active", "Simulated RPCs in flight", "ops", stats=True)
            if name not in ("update", "fetch", "tgt_update"):
                publisher.gauge(f"{path}/latency", "Simulated RPC latency", "us", stats=True)
        for name in _POOL_EVENTS.split():
            publisher.counter(f"{pool}/{name}", "Simulated pool events")
        mounted = publisher.gauge(f"{pool}/container/{CONTAINER}/mount_time", "Simulated mount")
        mounted.set(int(time.time()))
        self.calls = {
            n: publisher.counter(f"{dfs}/ops/{n}", "Simulated calls") for n in _FILE_OPERATIONS
        }
        self._directions = {
            call: (
                publisher.counter(f"{pool}/xferred/{rpc}", "Simulated bytes moved", "bytes"),
                publisher.histogram(f"{dfs}/{call.lower()}_bytes", "Simulated I/O sizes", "bytes"),
                [
                    publisher.gauge(
                        f"{thread}/io/latency/{rpc}/{size}", "Simulated latency", "us", stats=True
                    )
                    for size in _SIZES
                ],
            )
            for call, rpc in (("READ", "fetch"), ("WRITE", "update"))
        }

    def transfer(self, call: str, size: int, microseconds: int) -> None:
        """Count one READ or WRITE."""
        moved, sizes, latencies = self._directions[call]
        self.calls[call].add()
        moved.add(size)
        sizes.observe(size)
        latencies[min(max((size - 1).bit_length() - 8, 0), len(_SIZES) - 1)].set(microseconds)
