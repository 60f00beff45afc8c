"""deploy/slurm/healthcheck.sh, run by a real Slurm, with both tiers and a simulated BMC."""

import shlex
import sys
import time

from racktel.jobs.events.kinds import event_of
from racktel.jobs.store import JobStore
from tests.slurm_cluster import slurm_cluster
from tests.support import RACKTEL, ROOT, eventually

SCRIPT = ROOT / "deploy/slurm/healthcheck.sh"
# The demo's BMC, whose second fan fails once a file exists.
BMC = """
import os
from aiohttp import web
from racktel.demo import bmc_tree, devices

def resources(well=bmc_tree.resources):
    tree = well()
    if os.path.exists("fan-fails"):
        fan = tree["/redfish/v1/Chassis/1/Thermal"]["Fans"][1]
        fan |= {"Reading": 0, "Status": {"State": "Enabled", "Health": "Critical"}}
    return tree

bmc_tree.resources = resources
web.run_app(devices.application(), host="127.0.0.1", port=8000)
"""
FETCH = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"


def test_a_failed_fan_drains_its_node_and_nothing_else_is_touched(processes, tmp_path):
    log, database = tmp_path / "health.log", tmp_path / "jobs.db"
    settings = {"RACKTEL_STATE_DIR": tmp_path / "notes", "RACKTEL_HEALTH_LOG": log}
    with slurm_cluster(tmp_path, settings, ("n1", "n2", "n3"), health_check=True) as slurm:
        hooks = slurm.folder / "hooks.env"

        def start(*command, **env):
            return processes.start(*slurm.joining, *command, env=env)

        def states():
            rows = slurm.run("sinfo", "-hN", "-o", "%N|%T|%E").splitlines()
            return {
                name: (state.rstrip("*"), why)  # a resumed node has that until its next ping
                for name, state, why in (row.split("|") for row in rows)
            }

        def check(node, **given):
            """As Slurm runs it."""
            log.write_text("")
            variables = {"RACKTEL_HOOK_SETTINGS": hooks, "SLURMD_NODENAME": node} | url | given
            slurm.run("env", *(f"{name}={value}" for name, value in variables.items()), SCRIPT)
            return log.read_text()

        url = {"RACKTEL_JOBS_URL": "http://127.0.0.1:8080"}
        assert "does not answer" in check("n1", RACKTEL_DRAIN="true")
        start(sys.executable, "-c", BMC)
        (tmp_path / "often.yaml").write_text(
            "receivers: {node_verdicts: {collection_interval: 1s}}"
        )
        tier = start(
            *(*RACKTEL, "run", "cluster", tmp_path / "often.yaml"),
            RACKTEL_JOBS_DB=database,
            RACKTEL_PORTAL="127.0.0.1:8080",
            RACKTEL_NODE_VERDICTS="on",
            RACKTEL_MUNGE="true",
            RACKTEL_MUNGE_SOCKET=slurm.folder / "munge.socket",
            SLURM_CONF=slurm.folder / "slurm.conf",
        )
        url["RACKTEL_MUNGE_SOCKET"] = slurm.folder / "munge.socket"
        (tmp_path / "root").mkdir()
        (slurm.folder / "fan-fails").touch()
        start(
            *(*RACKTEL, "run", "node"),
            RACKTEL_HOST="n1",
            RACKTEL_ROOT=tmp_path / "root",
            RACKTEL_CLUSTER="http://localhost:4338",
            RACKTEL_CLUSTER_NAME="test",
            RACKTEL_EVENTS="on",
            RACKTEL_BMC="http://127.0.0.1:8000",
            RACKTEL_BMC_INTERVAL="500ms",
        )
        eventually(lambda: "ready:" in tier.log.read_text(), 120)

        def metric():
            lines = slurm.run(sys.executable, "-c", FETCH, "http://localhost:8889/metrics")
            return [line for line in lines.splitlines() if line.startswith("racktel_node_verdict")]

        (line,) = eventually(lambda: [one for one in metric() if '"faulty"' in one], 120)
        assert 'cluster="test"' in line and 'host="n1"' in line and len(metric()) == 1

        assert "RACKTEL_DRAIN is not set" in check("n1")
        assert check("n2", RACKTEL_DRAIN="true") == ""
        assert set(states().values()) == {("idle", "none")}

        # From here Slurm itself runs the check.
        before, given = hooks.read_text(), url | {"RACKTEL_DRAIN": "true"}
        hooks.write_text(before + "".join(f"{k}={shlex.quote(str(v))}\n" for k, v in given.items()))
        (slurm.folder / "check-n1").touch()
        eventually(lambda: "Drained." in log.read_text(), 120)
        (slurm.folder / "check-n1").unlink()
        state, reason = states()["n1"]
        assert state == "drained" and reason.startswith("racktel: faulty: The BMC calls a part's")
        assert "fan:1/1" in reason
        eventually(lambda: not (slurm.folder / "checking").exists(), 120)

        with JobStore(str(database)) as store:
            store.add_events([event_of("gpu_lost", time.time(), one) for one in ("n2", "n3")])
        slurm.run("scontrol", "update", "NodeName=n3", "State=DRAIN", "Reason=new cables")
        assert "Left as it is" in check("n3")
        assert "over the limit of 1" in check("n2", RACKTEL_DRAIN_LIMIT=1)
        slurm.run("scontrol", "update", "NodeName=n1", "State=RESUME")
        assert "put back in service" in check("n1")
        in_service = "idle", "none"
        assert states() == {"n1": in_service, "n2": in_service, "n3": ("drained", "new cables")}
