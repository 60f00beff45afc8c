"""Real captures through sidecar, node and cluster, into a real Prometheus."""

import json

import pytest

from tests.conformance.reference import ServedTree, load_daos_capture, read, spdk_replies
from tests.fake_spdk import FakeSpdk
from tests.support import eventually, free_port, parse_exposition, shared


@pytest.mark.usefixtures("private_ipc")
def test_queries_return_the_captured_values(processes, tmp_path):
    load_daos_capture("2.8.0-two-jobs")
    bmc = ServedTree(processes, "dmtf-rackmount1", "--auth", "both")
    replies = spdk_replies("target-v23.09")

    def tier(name, *overrides, **variables):
        http, scrape = free_port(), free_port()
        variables |= {"OTLP_GRPC": "127.0.0.1:0", "OTLP_HTTP": f"127.0.0.1:{http}"}
        variables |= {"PROMETHEUS": f"127.0.0.1:{scrape}", "INTERVAL": "1s", "HOST": "n1"}
        processes.racktel(name, *overrides, env={f"RACKTEL_{k}": v for k, v in variables.items()})
        return f"http://127.0.0.1:{http}", f"127.0.0.1:{scrape}"

    with FakeSpdk(replies, login="u:p") as spdk:
        cluster, scrape = tier("cluster")
        job = {"job_name": "racktel", "static_configs": [{"targets": [scrape]}]}
        query = processes.prometheus({"scrape_configs": [job | {"scrape_interval": "2s"}]})
        # The sidecar does all the reading here, so that every value crosses all three tiers.
        node, _ = tier("node", "receivers: {daos: {only_if: false}}\n", CLUSTER=cluster)
        sources = {"spdk": {"endpoint": spdk.endpoint, "username": "u", "password": "p"}}
        sources["redfish"] = bmc.settings
        pipelines = {"metrics": {"receivers": ["daos", *sources]}}
        overrides = json.dumps({"receivers": sources, "service": {"pipelines": pipelines}}) + "\n"
        tier("sidecar", overrides, NODE=node, SIDECAR_DAOS="true")

        def by(label, expression):
            return {labels[label]: number for labels, number in query(expression)}

        def captured(method):
            return json.loads(replies[method](None))["result"]

        bytes_read = {b["name"]: b["bytes_read"] for b in captured("bdev_get_iostat")["bdevs"]}
        eventually(lambda: by("name", 'dpu_bytes_read{host="n1"}') == bytes_read)
        blocks = {bdev["name"]: bdev["num_blocks"] for bdev in captured("bdev_get_bdevs")}
        assert by("name", "dpu_num_blocks") == blocks
        fans = {"BaseBoard System Fan": 2100, "BaseBoard System Fan Backup": 2050}
        eventually(lambda: by("name", "redfish_thermal_fans_reading_rpm") == fans)
        written = {}
        oracle = read(shared("daos/captures/2.8.0-two-jobs/agent.prom.gz")).decode()
        for (name, labels), number in parse_exposition(oracle).items():
            if name == "client_pool_xferred_update":
                written[dict(labels)["jobid"]] = written.get(dict(labels)["jobid"], 0) + number
        assert len(written) == 2
        eventually(lambda: by("jobid", "sum by (jobid) (client_pool_xferred_update)") == written)
