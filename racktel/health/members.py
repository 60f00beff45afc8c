"""How many of the system's engines have joined. Only administrators may ask."""

import re
from collections import defaultdict

from racktel.health.commands import HUNG, Answer
from racktel.health.results import CheckResult, HealthLevel, listing, mapping, mappings, text

_CHECK, _VERBOSE = "daos.system", "dmg system query --verbose"
_NOT_ALLOWED = re.compile(r"certificate|permission|\.crt|\.key|config|access denied", re.IGNORECASE)
_CAUSES = {
    "excluded": "an engine crashed or lost the fabric, and the others excluded it",
    "adminexcluded": "an administrator excluded it",
    "stopped": "it was stopped (dmg system start)",
    "errored": "an engine exited with an error; its log says why",
    "unresponsive": "its host or daos_server is down",
    "awaitformat": "its storage is not formatted",
}


def members_finding(answer: Answer, servers_answer: bool) -> CheckResult:
    if answer.status:
        return _failed(answer, servers_answer)
    members = mappings(mapping(answer.response).get("members"))
    by_state: dict[str, list[str]] = defaultdict(list)
    for member in members:
        host = text(member.get("fault_domain")).rpartition("/")[2] or text(member.get("addr"))
        state = text(member.get("state")).lower() or "unknown"
        by_state[state].append(f"rank {member.get('rank')} on {host}")
    joined = len(by_state.pop("joined", []))
    counts = (f"{len(ranks)} {state}" for state, ranks in by_state.items())
    seen = ", ".join((f"{joined}/{len(members)} joined", *counts))
    if members and not by_state:
        return CheckResult(_CHECK, "", HealthLevel.OK, "Healthy", seen)
    seen += "".join(f"; {state}: {listing(ranks, 6)}" for state, ranks in by_state.items())
    causes = tuple(_CAUSES[state] for state in by_state if state in _CAUSES)
    severity = HealthLevel.WARNING if 2 * joined > len(members) else HealthLevel.CRITICAL
    causes = causes or ("the system is starting or stopping",)
    return CheckResult(_CHECK, "", severity, "Degraded", seen, causes, _VERBOSE, dict(by_state))


def _failed(answer: Answer, servers_answer: bool) -> CheckResult:
    said = f"`{answer.command}`: {answer.error}"
    is_cut_off = answer.status == HUNG or "unable to contact" in answer.error
    if not is_cut_off or _NOT_ALLOWED.search(answer.error):
        cause = "dmg is for administrators: it needs daos_control.yml and the admin certificate"
        seen = f"engines were not counted ({said})"
        return CheckResult(
            _CHECK, "", HealthLevel.NOTE, "Not Checked", seen, (cause,), f"sudo {_VERBOSE}"
        )
    causes = (
        "`hostlist` in daos_control.yml is wrong or not set on this node",
        "daos_server is down on the access points, or a firewall blocks port 10001",
    )
    # Where the agent reaches the servers, it is only dmg that is not set up.
    severity = HealthLevel.NOTE if servers_answer else HealthLevel.CRITICAL
    seen, command = (
        f"dmg reaches no server ({said})",
        "grep -A3 hostlist /etc/daos/daos_control.yml",
    )
    return CheckResult(_CHECK, "", severity, "Unreachable", seen, causes, command)
