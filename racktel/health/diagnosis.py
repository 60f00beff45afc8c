"""From a failed DAOS command to what it means."""

import errno
import shlex
import socket
from dataclasses import replace

from racktel.health.commands import HUNG, MISC, NOT_RUN, UNREADABLE, UNSUPPORTED, Answer
from racktel.health.results import CheckResult, HealthLevel
from racktel.shm.format import agent_socket

AGENT_COMM, NO_PERM, NONEXIST, LOST_REDUNDANCY = -2034, -1001, -1005, -2031
SILENT = -1006, -1011, -1020, HUNG  # no server answered
_AGENT_LOG = "journalctl -u daos_agent -n 50"


def _fault(check: str, state: str, seen: str, next_command: str, *causes: str) -> CheckResult:
    return CheckResult(check, "", HealthLevel.CRITICAL, state, seen, causes, next_command)


AGENT_DOWN = _fault(
    "daos.agent",
    "Down",
    "daos_agent is not running",
    "systemctl status daos_agent",
    "it was not started, or failed to start",
    "DAOS_AGENT_DRPC_DIR is not its runtime_dir, or that folder is not mounted in this container",
)
STALE_SOCKET = _fault(
    "daos.agent",
    "Stale Socket",
    "daos_agent has died and left its socket",
    f"{_AGENT_LOG}; sudo systemctl restart daos_agent",
    "it crashed, or was killed when memory ran out",
)
SOCKET_DENIED = _fault(
    "daos.agent",
    "No Permission",
    "this user may not open daos_agent's socket",
    "id",
    "the socket or its folder is closed to this user",
)
_SILENT_ENGINES = _fault(
    "daos.servers",
    "Unreachable",
    "the DAOS engines do not answer",
    "dmg system query --verbose",
    "engines are down, while the agent answers from its cache",
    "the fabric is down, or the agent chose the wrong interface (daos_agent net-scan)",
)
_WRONG_SYSTEM = _fault(
    "daos.servers",
    "Wrong System",
    "the servers reject this system name",
    "grep -n name: /etc/daos/daos_agent.yml",
    "`name` in daos_agent.yml differs from that in daos_server.yml",
    "the agent's version is too far from the servers'",
)
_AGENT_FAILED = _fault(
    "daos.agent",
    "Failed",
    "daos_agent failed or died",
    _AGENT_LOG,
    "it met an internal error",
    "it died and left its socket",
)
_BY_STATUS = {
    AGENT_COMM: AGENT_DOWN,
    MISC: _AGENT_FAILED,
    NO_PERM: SOCKET_DENIED,
    -1006: _fault(
        "daos.servers",
        "Unreachable",
        "the agent cannot reach the management service",
        "grep -n -A3 access_points /etc/daos/daos_agent.yml",
        "daos_server is down on the access points",
        "`access_points` or `port` is wrong, or a firewall blocks it",
    ),
    -1011: _SILENT_ENGINES,
    -1020: _SILENT_ENGINES,
    HUNG: replace(
        _SILENT_ENGINES,
        seen="a DAOS command hangs",
        causes=(*_SILENT_ENGINES.causes, "the agent is waiting for the management service"),
    ),
    -1003: replace(
        _WRONG_SYSTEM,
        check="daos.agent",
        seen="the agent does not know this system name",
        causes=("the client asks for another system than `name` in daos_agent.yml",),
    ),
    -2038: _WRONG_SYSTEM,
    -2044: _fault(
        "daos.agent",
        "Bad Certificate",
        "the agent's certificate is not accepted",
        "openssl verify -CAfile /etc/daos/certs/daosCA.crt /etc/daos/certs/agent.crt",
        "it has expired, or comes from another authority",
        "`allow_insecure` differs between agent and servers, or a clock is wrong",
    ),
    -2029: _fault(
        "daos.agent",
        "Incompatible",
        "the agent and libdaos do not match",
        "daos version; daos_agent version",
        "the agent was not restarted after an upgrade",
        "LD_LIBRARY_PATH or a container brings another libdaos",
    ),
    NONEXIST: _fault(
        "daos.servers",
        "Not Found",
        "no such pool or container",
        "daos pool list",
        "the name is misspelt, or it was destroyed",
    ),
    LOST_REDUNDANCY: _fault(
        "daos.servers",
        "Unhealthy",
        "a container has lost more than its redundancy",
        "dmg system query --verbose",
        "more engines failed at once than its redundancy factor allows, so data may be lost",
    ),
    NOT_RUN: CheckResult(
        "daos.command",
        "",
        HealthLevel.WARNING,
        "Not Checked",
        "the deadline passed",
        ("other commands hung, or there is too much to check in the time",),
        "racktel health --deadline 2m",
    ),
}


def socket_fault() -> CheckResult | None:
    """What connecting to the agent shows. It sends nothing, and no server hears of it."""
    path = agent_socket()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
            return None
        except OSError as error:
            code, why = error.errno or 0, error.strerror or str(error)
    fault = {
        errno.ENOENT: AGENT_DOWN,
        errno.ENOTDIR: AGENT_DOWN,
        errno.ECONNREFUSED: STALE_SOCKET,
        errno.EACCES: _socket_denied(),
        errno.EPERM: _socket_denied(),
    }.get(code, _AGENT_FAILED)
    return replace(fault, seen=f"{fault.seen}: {path}: {why}")


def diagnose(answer: Answer) -> CheckResult:
    fault = _BY_STATUS.get(answer.status)
    if answer.status == NO_PERM:
        fault = _socket_denied()
    elif answer.status == MISC and (probed := socket_fault()):
        fault = STALE_SOCKET if probed.state == STALE_SOCKET.state else fault
    elif fault is None:
        is_ours = answer.status in (UNREADABLE, UNSUPPORTED)
        cause = "the command is broken, or of a version that racktel does not know"
        causes = cause if is_ours else "an error that racktel has no advice for; the log may say"
        next_command = f"D_LOG_MASK=DEBUG D_LOG_FILE=daos.log {answer.command}"
        fault = _fault("daos.command", "Failed", "a DAOS command failed", next_command, causes)
    assert fault
    details = {"command": answer.command, "status": min(answer.status, 0), "error": answer.error}
    return replace(
        fault, seen=f"{fault.seen} (`{answer.command}`: {answer.error})", details=details
    )


def _socket_denied() -> CheckResult:
    return replace(SOCKET_DENIED, next=f"id; namei -l {shlex.quote(agent_socket())}")
