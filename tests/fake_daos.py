"""Scripted `daos`, `dmg` and `self_test` commands, in the shapes of DAOS 2.6 and 2.8."""

import json
import shlex

POOL = "0a1b2c3d-0000-4000-8000-000000000001"
NAMES = {-2034: "AGENT_COMM", -1001: "NO_PERM", -1006: "UNREACH", -1011: "TIMEDOUT"}


def success(response):
    return json.dumps({"response": response, "error": None, "status": 0}, indent=2)


def failure(status, text=None):
    text = text or f"failed: DER_{NAMES.get(status, 'OTHER')}({status}): it went wrong"
    return json.dumps({"response": None, "error": text, "status": status}, indent=2)


def pool(version, disabled=0, rebuild="idle", free=2400, least=None, **changes):
    is_new = version.startswith("2.8")
    degraded = "TargetsExcluded" if is_new else "Degraded"
    tier = {"total": 4800, "free": free, "min": free // 64, "max": 75, "mean": free // 64}
    tier |= {} if least is None else {"min": least}
    return {
        "state": degraded if disabled else "Ready",
        "uuid": POOL,
        "total_targets": 64,
        "active_targets": 64 - disabled,
        "disabled_targets": disabled,
        "rebuild": {"status": 0, "state": rebuild, "objects": 12}
        | ({"derived_state": rebuild, "degraded": bool(disabled)} if is_new else {}),
        "tier_stats": [tier | {"media_type": "scm"}, {"total": 0, "free": 0, "media_type": "nvme"}],
    } | changes


class FakeDaos:
    """A healthy system, until `say` changes an answer. The last matching one wins."""

    def __init__(self, folder, version):
        self.folder, self.version, self._cases = folder, version, {}
        self.calls = folder / "calls"
        folder.mkdir()
        self.say("daos", "*", failure(-1025, "Unknown command"), 1)
        own = {"version": version, "build_time": "2026-05-04T10:00:00Z", "revision": "abc123"}
        self.say("daos", "version*", success(own))
        self.say("daos", "server-version*", success({"version": version}))
        self.say("daos", "health check*", success(self.overview()))
        self.say("daos", "system query*", success(self.overview()["system_info"]))
        self.say("daos", "pool query*", success(pool(version)))

    def overview(self, health="HEALTHY", **changes):
        ranks = [{"rank": n, "uri": f"ofi+tcp://192.0.2.{n + 1}:31416"} for n in range(4)]
        unfilled = {"state": "Ready", "total_targets": 0, "rebuild": None, "tier_stats": None}
        entry = unfilled if self.version.startswith("2.8") else pool(self.version)
        api = "2.8.0" if self.version.startswith("2.8") else "2.7.0"
        return {
            "system_info": {
                "system_name": "daos_server",
                "fabric_provider": "ofi+tcp",
                "rank_uris": ranks,
            },
            "component_build_info": {"libdaos": {"version": api}, "mercury": None},
            "pools": {POOL: entry | {"uuid": POOL, "label": "tank"}},
            "pool_containers": {POOL: [{"container_label": "data", "health": health}]},
        } | changes

    def lists(self, *labels):
        pools = [{"uuid": POOL[:-1] + str(n), "label": one} for n, one in enumerate(labels, 1)]
        self.say("daos", "pool list --no-query --json", success({"pools": pools}))

    def say(self, program, pattern, stdout, code=0, stderr="", first=":"):
        """`first` is shell to run before the answer."""
        prints = f"printf %s {shlex.quote(stdout)}; printf %s {shlex.quote(stderr)} >&2"
        case = pattern.replace(" ", "\\ ") + f") {first}; {prints}; exit {code};;"
        self._cases.setdefault(program, []).insert(0, case)
        log = f'echo "{program} $*" >> {shlex.quote(str(self.calls))}'
        lines = ["#!/bin/sh", log, 'case "$*" in', *self._cases[program], "esac", ""]
        (self.folder / program).write_text("\n".join(lines))
        (self.folder / program).chmod(0o755)

    def fail(self, status, text=None):
        """As when the library cannot start: all but `version` fails alike."""
        self.say("daos", "[!v]*", failure(status, text), 1)
